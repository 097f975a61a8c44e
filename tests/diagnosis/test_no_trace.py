"""A bad step leaves nothing behind, whatever made it bad."""

import copy
import math
from pathlib import Path

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn

from lightning_gradkit import GradientAccumulation, GradientGuard, GradientNormClipping, GradKitPrecision, OOMSplit
from tests.diagnosis.marked import spoiled
from tests.helpers import (
    Given,
    Regressor,
    adamw,
    assert_same_training,
    fit,
    loader,
    pack_warnings,
    poisoned,
    regression,
    rows,
    weights,
)
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.filterwarnings("ignore:GradientGuard (skipped|dropped)")


def with_nan(batches, at):
    return [*batches[:at], poisoned(batches[0]), *batches[at:]]


class Logging(Regressor):
    def __init__(self):
        super().__init__()
        self.error, self.late = torchmetrics.MeanSquaredError(), torchmetrics.MeanSquaredError()
        self.targets = torchmetrics.CatMetric(nan_strategy="ignore")

    def training_step(self, batch):
        output = self(batch[0])
        loss = nn.functional.mse_loss(output, batch[1])
        self.error(output, batch[1])
        self.targets.update(batch[1][0])
        self.log("loss", loss, on_epoch=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("error", self.error, on_step=False, on_epoch=True)
        return {"loss": loss, "output": output.detach()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.late.update(outputs["output"], batch[1])
        self.log("late", (outputs["output"] - batch[1]).square().mean(), on_step=False, on_epoch=True)


@pytest.mark.parametrize(("window", "at"), [(1, 0), (1, 2), (1, 4), (2, 2)])
def test_epoch_means_and_metrics_are_those_of_the_good_batches(window, at):
    def run(batches, *callbacks):
        model = Logging()
        stopping = EarlyStopping("loss_epoch", check_on_train_epoch_end=True)
        trainer = fit(model, batches, stopping, *callbacks, accumulate_grad_batches=window, max_epochs=2)
        logged = {key: trainer.callback_metrics[key] for key in ("loss_epoch", "worst", "error", "late")}
        return trainer.current_epoch, logged, model.targets.compute(), model.late.compute()

    batches = regression(4)
    bad = [*batches[:at], *[poisoned(batches[0])] * window, *batches[at:]]
    torch.testing.assert_close(run(bad, GradientGuard()), run(batches))


def test_validation_in_mid_window_sees_finite_buffers_and_keeps_its_metrics():
    class Validating(Regressor):
        def __init__(self):
            super().__init__(norm=True)
            self.runs, self.losses = torchmetrics.SumMetric(), []

        def validation_step(self, batch):
            self.losses.append(float(self.loss(batch)))
            self.runs.update(1)

    model, batches = Validating(), with_nan(regression(7), 4)
    fit(
        model,
        batches,
        GradientGuard(),
        GradientAccumulation(4, "samples"),
        val=loader(regression(1)),
        val_check_interval=2,
    )
    assert all(map(math.isfinite, model.losses))
    assert model.runs.compute() == len(model.losses) == 4


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("fused", [False, True])
def test_the_precision_plugin_alone_restores_statistics_after_a_forward_overflow(fused):
    batches = regression(3)
    model, wanted = (Regressor(norm=True).using(adamw(fused=fused)) for _ in range(2))
    fit(model, [batches[0], poisoned(batches[0], 1e6), *batches[1:]], plugins=GradKitPrecision(init_scale=256))
    fit(wanted, batches, plugins=GradKitPrecision(init_scale=256))
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=1e-4)


def test_a_large_bank_and_a_late_batch_norm_are_restored():
    class Growing(Regressor):
        def __init__(self):
            super().__init__()
            self.register_buffer("bank", torch.zeros(32768, 4), persistent=False)

        def training_step(self, batch, batch_idx):
            if batch_idx == 1:
                self.norm = nn.BatchNorm1d(8, affine=False)
            self.bank[:8] += batch[0]
            return self.loss(batch)

    batches, model, wanted = regression(3), Growing(), Growing()
    fit(model, with_nan(batches, 2), GradientGuard())
    fit(wanted, batches)
    torch.testing.assert_close(dict(model.named_buffers()), dict(wanted.named_buffers()), rtol=0, atol=0)


class SharpnessAware(torch.optim.SGD):
    """Climbs along the gradient that it finds, evaluates there, and steps from where it was."""

    through_data = False

    @torch.no_grad()
    def step(self, closure):
        parameters = self.param_groups[0]["params"]
        moves = [torch.full_like(p, 0.05) if p.grad is None else 0.05 * p.grad.sign() + 0 * p.grad for p in parameters]
        targets = [p.data if self.through_data else p for p in parameters]
        torch._foreach_add_(targets, moves)
        with torch.enable_grad():
            closure()
        torch._foreach_sub_(targets, moves)
        super().step()


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("at", [0, 1, 5])
def test_weights_that_moved_before_the_closure_are_put_back(at, through_data, monkeypatch):
    monkeypatch.setattr(SharpnessAware, "through_data", through_data)
    batches = regression(6)
    model, wanted = (Regressor().using(lambda p: SharpnessAware(p, lr=0.1, momentum=0.9)) for _ in range(2))
    fit(model, with_nan(batches, at), GradientGuard())
    fit(wanted, batches)
    assert torch.equal(weights(model), weights(wanted))


class Breaking(torch.optim.SGD):
    steps = 0

    def step(self, closure):
        super().step(closure)
        self.steps += 1
        if self.steps == 3:
            self.param_groups[0]["params"][0].data[0, 0] = math.nan


@pytest.mark.parametrize(("count", "saves"), [(30, False), (30, True), (3, False)])
def test_an_update_that_writes_nan_stops_the_run_before_a_checkpoint_has_it(count, saves):
    model = Regressor().using(Breaking)
    saving = [ModelCheckpoint("saved", every_n_train_steps=1)] * saves
    with pytest.raises(RuntimeError, match=r"into first\.weight.*Breaking's update, at step 2"):
        fit(model, regression(count), GradientGuard(), *saving, enable_checkpointing=saves)
    assert model.global_step <= 4
    if saves:
        (path,) = Path("saved").iterdir()
        assert torch.load(path)["state_dict"]["first.weight"].isfinite().all()


def test_weights_that_are_infinite_on_purpose_stop_nothing():
    model = Regressor()
    model.table = nn.Parameter(torch.tensor([0.0, -math.inf]))
    trainer = fit(model, with_nan(regression(2), 1), GradientGuard(missing_gradients="ignore"))
    assert trainer.callback_metrics["grad/skipped_steps"] == 1


@pytest.mark.parametrize("clips", [False, True])
def test_a_gradient_whose_square_overflows_does_not_freeze_adam(clips):
    model, wanted = Given().using(adamw()), Given().using(adamw())
    with pack_warnings() as texts:
        fit(model, rows(1, 1e22, -1, -1), GradientGuard(), *[GradientNormClipping(1)] * clips)
    fit(wanted, rows(1, 1, -1, -1) if clips else rows(1, -1, -1))
    torch.testing.assert_close(weights(model), weights(wanted), rtol=1e-4, atol=0)
    assert ["would overflow AdamW's state" in text for text in texts] == [True] * (not clips)


def solved(state):
    """An adaptive solver shrinks its step until the error is small, as torchdiffeq's does."""
    assert state.abs().max() < 1e9, "underflow in dt 0.0"
    return state


def checked_boxes(boxes):
    if not (boxes[:, 2:] >= boxes[:, :2]).all():
        raise ValueError(f"boxes1 must be in [x0, y0, x1, y1] (corner) format, but got {boxes}")
    return boxes


LOSSES = {
    "boxes": lambda output, y: checked_boxes(torch.cat([output, output + 1], 1)).square().mean(),
    "solver": lambda output, y: solved(output).square().mean(),
    "normal": lambda output, y: -torch.distributions.Normal(output, 1.0).log_prob(y).mean(),
    "categorical": lambda output, y: -torch.distributions.Categorical(logits=output).log_prob(y.argmax(1)).mean(),
    "bce": lambda output, y: nn.functional.binary_cross_entropy(output.sigmoid(), y.sigmoid()),
    "multinomial": lambda output, y: (lambda p: output.square().mean() + 0 * p.multinomial(1).sum())(output.softmax(1)),
    "cholesky": lambda output, y: torch.linalg.cholesky(output.T @ output + torch.eye(2)).sum(),
}


class Checked(Regressor):
    def __init__(self, kind="normal"):
        super().__init__()
        self.kind = kind

    def loss(self, batch):
        return LOSSES[self.kind](self(batch[0]), batch[1])


@pytest.mark.parametrize("kind", LOSSES)
def test_an_error_that_nan_causes_is_a_bad_step(kind):
    batches, model, wanted = regression(3), Checked(kind), Checked(kind)
    with pack_warnings() as texts:
        fit(model, with_nan(batches, 1), GradientGuard())
    fit(wanted, batches)
    assert torch.equal(weights(model), weights(wanted))
    assert "the fault is in the input: batch[0] holds NaN, which ends in" in texts[0]


@pytest.mark.parametrize("drops", [False, True])
def test_such_an_error_on_one_rank_leaves_no_rank_waiting(drops):
    data = [spoiled(regression(4, seed=rank), {2: [5]} if rank else {}) for rank in range(2)]

    def run(rank):
        model, wanted, (bad, clean) = Checked(), Checked(), data[rank]
        fit(model, bad, GradientGuard(drop_bad_samples=drops), GradientAccumulation(2), **parallel("ddp"))
        fit(wanted, clean if drops else clean[:2], GradientAccumulation(2), **parallel("ddp"))
        assert_same_training(weights(model), weights(wanted), Checked())

    on_ranks(2, run)


class Syncing(Checked):
    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch), sync_dist=True)
        return loss


class Gathering(Checked):
    def training_step(self, batch):
        return self.all_gather(self.loss(batch), sync_grads=True).mean()


@pytest.mark.parametrize("drops", [False, True])
def test_such_an_error_ahead_of_a_synced_log_leaves_no_rank_waiting(drops):
    def run(rank):
        model, wanted, (bad, clean) = Syncing(), Syncing(), spoiled(regression(4, seed=rank), {3: [5]} if rank else {})
        fit(model, bad, GradientGuard(drop_bad_samples=drops), GradientAccumulation(2), **parallel("ddp"))
        fit(wanted, clean if drops else clean[:2], GradientAccumulation(2), **parallel("ddp"))
        assert_same_training(weights(model), weights(wanted), Syncing())

    on_ranks(2, run)


@pytest.mark.parametrize("index", [0, 2])
@pytest.mark.parametrize(("kind", "beside"), [(Syncing, ()), (Gathering, ()), (Gathering, (OOMSplit,))])
def test_such_an_error_ends_the_run_where_other_ranks_would_wait(kind, beside, index):
    def run(rank):
        batches = spoiled(regression(4, seed=rank), {index: [5]} if rank else {})[0]
        with pytest.raises(ValueError if rank else RuntimeError) as caught:
            fit(kind(), batches, GradientGuard(), *(make() for make in beside), **parallel("ddp"))
        return str(caught.value)

    assert "invalid values" in on_ranks(2, run)[1]


def test_the_same_error_from_finite_values_still_ends_the_run():
    class Wrong(Regressor):
        def loss(self, batch):
            return torch.distributions.Normal(self(batch[0]), -1.0).log_prob(batch[1]).mean()

    with pytest.raises(ValueError, match="invalid values"):
        fit(Wrong(), regression(1), GradientGuard())


class Taught(Regressor):
    def __init__(self, in_place, frozen):
        super().__init__()
        self.teacher, self.in_place = copy.deepcopy(self.first).requires_grad_(not frozen), in_place

    def configure_optimizers(self):
        return torch.optim.SGD([p for name, p in self.named_parameters() if "teacher" not in name], 0.1)

    def loss(self, batch):
        for teacher, student in zip(self.teacher.parameters(), self.first.parameters(), strict=True):
            if self.in_place:
                teacher.data.lerp_(student.data, 0.3)
            else:
                teacher.data = teacher.data.lerp(student.data, 0.3)
        return super().loss(batch) + (self.first(batch[0]) - self.teacher(batch[0]).detach()).square().mean()


@pytest.mark.parametrize(("in_place", "frozen"), [(True, True), (False, False)])
def test_neither_a_replay_nor_a_rerun_moves_a_momentum_teacher_again(in_place, frozen):
    def run(batches, *callbacks):
        fit(model := Taught(in_place, frozen), batches, *callbacks)
        return weights(model)

    bad, clean = spoiled(regression(8), {1: [0], 6: [3]})
    assert torch.equal(run(bad, GradientGuard()), run(bad, GradientGuard(diagnose=False)))
    torch.testing.assert_close(run(bad, GradientGuard(drop_bad_samples=True)), run(clean))


def test_an_optimizer_with_per_sample_gradients_gets_no_extra_pass():
    class PerSample(torch.optim.SGD):
        """Has Opacus's property, and like it refuses two backward passes for one step."""

        grad_samples, passes = (), 0

        def zero_grad(self):
            super().zero_grad()
            self.passes = 0

        def count(self, gradient):
            self.passes += 1
            assert self.passes == 1

    def make(parameters):
        optimizer = PerSample(parameters, lr=0.1)
        optimizer.param_groups[0]["params"][0].register_hook(optimizer.count)
        return optimizer

    bad, clean = spoiled(regression(3), {1: list(range(8))})
    model, wanted = Regressor().using(make), Regressor()
    fit(model, bad, GradientGuard())
    fit(wanted, clean[::2])
    assert torch.equal(weights(model), weights(wanted))
    with pytest.raises(ValueError, match="a gradient for each sample"):
        fit(Regressor().using(make), bad, GradientGuard(drop_bad_samples=True))


def test_a_bad_step_after_a_divergence_blames_the_learning_rate():
    with pack_warnings() as texts:
        fit(Given(), rows(1, math.nan, 1e3, 1e9, math.nan), GradientGuard())
    assert ["had grown from 1 to 1e+09" in text for text in texts] == [False, True]
