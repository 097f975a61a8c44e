import math

import pytest
import torch
from torch import nn

from lightning_gradkit import GradientAccumulation, GradientGuard, GradKitPrecision
from tests.helpers import (
    Applied,
    Given,
    Module,
    Regressor,
    Tagger,
    adamw,
    assert_same_training,
    fit,
    pack_warnings,
    plain_torch,
    poisoned,
    regression,
    rows,
    scheduler_steps,
    stock_fp16,
    token_batches,
    weights,
)
from tests.ranks import on_ranks, parallel, whole_weights

PRECISIONS = {
    "fp32": dict,
    "bf16": lambda: {"precision": "bf16-mixed"},
    "fp16": lambda: {"plugins": stock_fp16(256.0)},
    "our-fp16": lambda: {"plugins": GradKitPrecision(init_scale=256)},
}


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_nan_batch_is_as_if_absent(precision, fused):
    batches = regression(4)
    model, wanted = (Regressor(norm=True).using(adamw(fused=fused), scheduled=True) for _ in range(2))
    with pack_warnings() as texts:
        trainer = fit(
            model, [*batches[:2], poisoned(batches[0]), *batches[2:]], GradientGuard(), **PRECISIONS[precision]()
        )
    if precision.endswith("fp16"):  # the skip halves the scale, which changes the rounding of tiny values
        assert trainer.precision_plugin.scaler.get_scale() == 128
    stock = fit(wanted, batches, **PRECISIONS[precision]())
    exact = {"rtol": 0, "atol": 1e-5 if precision.endswith("fp16") else 0}
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), **exact)
    torch.testing.assert_close(trainer.optimizers[0].state_dict(), stock.optimizers[0].state_dict(), **exact)
    assert (trainer.global_step, scheduler_steps(trainer)) == (5, 4)
    assert len(texts) == 1
    assert "skipped step 2" in texts[0]


def test_a_bad_micro_batch_skips_its_window_and_restores_the_buffers():
    batches = regression(6)
    model, wanted = Regressor(norm=True), Regressor(norm=True)
    with pack_warnings():
        fit(model, [*batches[:2], poisoned(batches[2]), *batches[3:]], GradientGuard(), GradientAccumulation(2))
    fit(wanted, batches[:2] + batches[4:], accumulate_grad_batches=2)
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("diagnose", [False, True])
@pytest.mark.parametrize("make", [stock_fp16, lambda scale: GradKitPrecision(init_scale=scale)])
def test_a_scalers_early_overflows_raise_no_alarm(make, diagnose, tmp_path):
    trainer = fit(
        Regressor().using(scheduled=True), regression(30), GradientGuard(2, diagnose=diagnose), plugins=make(2.0**30)
    )
    skipped = trainer.callback_metrics["grad/skipped_overflow"]
    assert skipped > 10
    assert scheduler_steps(trainer) == 30 - skipped
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_run_stops_with_its_good_weights(precision):
    batches = regression(2)
    model, wanted = Regressor(norm=True), Regressor(norm=True)
    with pack_warnings() as texts, pytest.raises(RuntimeError, match="max_consecutive=20"):
        fit(model, batches + [poisoned(batches[0])] * 170, GradientGuard(), **PRECISIONS[precision]())
    fit(wanted, batches, **PRECISIONS[precision]())
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)
    assert len(texts) <= 6


def noisy(count, level=1.0):
    return (level * (1 + 0.05 * torch.randn(count))).tolist()


def test_spikes_are_skipped_once_enough_norms_are_known():
    values = [*noisy(30), 3.0, *noisy(140), 50.0, 1.0, 5.0, *noisy(5)]
    applied = Applied()
    with pack_warnings() as texts:
        trainer = fit(Given(), rows(*values), GradientGuard(spike_sigmas=6), applied)
    assert applied.values == pytest.approx([value for value in values if value < 4])
    assert trainer.callback_metrics["grad/skipped_spike"] == 2
    assert "norm of 50 is a spike" in texts[0]


@pytest.mark.parametrize("most", [3, 20])
def test_a_lasting_change_of_level_is_accepted(most):
    with pack_warnings():
        trainer = fit(Given(), rows(*noisy(100), *noisy(100, 10)), GradientGuard(most, spike_sigmas=6))
    assert trainer.callback_metrics["grad/skipped_spike"] == min(5, most - 1)


def test_the_spike_statistics_survive_a_checkpoint():
    fit(Given(), rows(*noisy(70)), GradientGuard(spike_sigmas=6)).save_checkpoint("a.ckpt")
    applied = Applied()
    with pack_warnings():
        fit(Given(), rows(9, 1), GradientGuard(spike_sigmas=6), applied, max_epochs=2, ckpt_path="a.ckpt")
    assert applied.values == [1]


def with_spare():
    model = Regressor()
    model.spare, model.frozen = nn.Linear(1, 1, bias=False), nn.Linear(1, 1).requires_grad_(False)
    return model


@pytest.mark.parametrize("count", [3, 60])
def test_parameters_without_a_gradient_are_named_once(count):
    with pack_warnings() as texts:
        fit(with_spare(), regression(count), GradientGuard(), max_epochs=2)
    assert len(texts) == 1
    assert f"in {min(count, 50)} steps: spare.weight. " in texts[0]
    with pytest.raises(RuntimeError, match=r"spare\.weight"):
        fit(with_spare(), regression(count), GradientGuard(missing_gradients="raise"))
    fit(with_spare(), regression(count), GradientGuard(missing_gradients="ignore"))


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(
    ("kind", "fp16"), [("ddp", False), ("ddp", True), ("fsdp1", False), ("fsdp2", False), ("fsdp2", True)]
)
def test_all_ranks_skip_alike(kind, fp16):
    data = [regression(5, seed=rank) for rank in range(2)]

    class EditsOneRank(Regressor):
        def on_before_optimizer_step(self, optimizer):
            if self.global_step == 3 and self.global_rank == 0:
                gradient = self.middle.weight.grad
                getattr(gradient, "_local_tensor", gradient).fill_(math.inf)

    def run(rank):
        model, batches = EditsOneRank(), list(data[rank])
        if rank == 1:
            batches[1] = poisoned(batches[1])
        options = {**parallel(kind, model), "plugins": GradKitPrecision(init_scale=256) if fp16 else None}
        with pack_warnings() as texts:
            trainer = fit(model, batches, GradientGuard(), **options)
        return whole_weights(trainer), texts, fp16 and trainer.precision_plugin.scaler.get_scale()

    (first, texts, scale), (second, silence, other_scale) = on_ranks(2, run)
    assert torch.equal(first, second)
    assert scale == other_scale == 64 * fp16
    assert "on rank 1, the fault is in the input" in texts[0]
    assert not silence
    wanted = plain_torch(Regressor(), [[data[0][i], data[1][i]] for i in (0, 2, 4)])
    assert_same_training(first, wanted, Regressor(), 5e-3 if fp16 else 1e-5)


def test_in_manual_optimisation_only_the_bad_optimizer_and_its_scheduler_wait():
    class Pair(Module):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.players = nn.ModuleList([Regressor(norm=True), Regressor(norm=True)])

        def configure_optimizers(self):
            return [player.using(scheduled=True).configure_optimizers() for player in self.players]

        def training_step(self, batch):
            for player, optimizer, scheduler, part in zip(
                self.players, self.optimizers(), self.lr_schedulers(), batch, strict=True
            ):
                optimizer.zero_grad()
                self.manual_backward(player.loss(part))
                optimizer.step()
                scheduler.step()

    batches, model = regression(3), Pair()
    with pack_warnings() as texts:
        fit(model, [(b, poisoned(b) if i == 1 else b) for i, b in enumerate(batches)], GradientGuard())
    assert "step 3 of optimizer 1" in texts[0]
    for player, seen in zip(model.players, [batches, batches[::2]], strict=True):
        wanted = Regressor(norm=True).using(scheduled=True)
        fit(wanted, seen)
        torch.testing.assert_close(player.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def test_lbfgs_is_rolled_back_when_a_later_evaluation_is_bad():
    class LateFault(Regressor):
        calls = 0

        def training_step(self, batch, batch_idx):
            self.calls += batch_idx == 1
            return self.loss(batch) * (math.nan if batch_idx == 1 and self.calls == 3 else 1)

    def lbfgs(parameters):
        return torch.optim.LBFGS(parameters, lr=0.1, max_iter=5)

    batches, model, wanted = regression(3), LateFault().using(lbfgs), Regressor().using(lbfgs)
    with pack_warnings():
        fit(model, batches, GradientGuard())
    fit(wanted, batches[::2])
    assert torch.equal(weights(model), weights(wanted))


@pytest.mark.parametrize("arguments", [{"max_consecutive": 0}, {"spike_sigmas": -1}, {"missing_gradients": "error"}])
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        GradientGuard(**arguments)


class AccumulatesByItself(Regressor):
    def __init__(self):
        super().__init__(norm=True)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class ReturnsNoneOnNaN(Regressor):
    def __init__(self):
        super().__init__(norm=True)

    def training_step(self, batch):
        return loss if (loss := self.loss(batch)).isfinite() else None


@pytest.mark.parametrize("kind", [AccumulatesByItself, ReturnsNoneOnNaN])
def test_buffers_are_restored_when_the_bad_batch_takes_no_step(kind):
    batches, model, wanted = regression(4), kind(), kind()
    with pack_warnings():
        fit(model, [*batches[:2], poisoned(batches[0]), poisoned(batches[0]), *batches[2:]], GradientGuard())
    fit(wanted, batches)
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_in_mid_window_has_no_poisoned_buffers():
    class Saving(Regressor):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trainer.save_checkpoint(f"{batch_idx}.ckpt")

    with pack_warnings():
        fit(Saving(norm=True), [poisoned(regression(1)[0]), *regression(1)], GradientGuard(), GradientAccumulation(2))
    torch.testing.assert_close(torch.load("0.ckpt")["state_dict"], Regressor(norm=True).state_dict())


def test_routine_overflows_of_a_summed_loss_are_no_incident():
    batches = token_batches([100_000] * 3)
    for batch in batches:
        batch["labels"].clamp_(max=0)
    accumulation = GradientAccumulation(1, "tokens", loss_reduction="sum")
    trainer = fit(Tagger("sum"), batches, GradientGuard(), accumulation, plugins=stock_fp16(2.0**24))
    assert trainer.callback_metrics["grad/skipped_overflow"] == 3


@pytest.mark.filterwarnings("ignore:GradientGuard skipped")
def test_corrupt_batches_that_keep_coming_stay_spikes():
    values = [1 + 0.01 * (step % 5) for step in range(80)] + [50, 1] * 60
    trainer = fit(Given(), rows(*values), GradientGuard(spike_sigmas=6, diagnose=False))
    assert trainer.callback_metrics["grad/skipped_spike"] == 60


def test_a_gradient_after_a_stretch_of_zeros_is_no_spike():
    values = [1 + 0.01 * (step % 5) for step in range(80)] + [0] * 200 + [1]
    fit(model := Given(), rows(*values), GradientGuard(spike_sigmas=6))
    assert model.weight.item() == pytest.approx(-sum(values))
