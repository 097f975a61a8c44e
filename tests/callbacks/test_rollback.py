import copy
import math
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torchmetrics import SumMetric

import lightning_gradkit as kit
from lightning_gradkit import DivergenceRollback
from lightning_gradkit.diagnosis.rollback import alarm
from tests.callbacks.rollbacks import clean_accuracy, run
from tests.callbacks.test_manual_accumulation import GAN
from tests.healing import Classifier, Damage, States, accuracy, blobs, changed, shifted
from tests.helpers import (
    Given,
    MemoryLogger,
    ReadsPerBatch,
    adamw,
    fit,
    out_of_memory,
    pack_warnings,
    rows,
    scheduler_steps,
    sgd,
    stock_fp16,
)
from tests.ranks import on_ranks, parallel


def test_a_nan_weight_costs_only_the_steps_since_the_snapshot():
    model, batches, logger = Classifier(norm=True), blobs(60), MemoryLogger()
    events, (text,) = run(model, batches, Damage(45), logger=logger)
    assert events == [(46, 40)]
    assert "from step 46 to the weights of step 40: `first.weight` is not finite" in text
    assert logger.values("grad/rollbacks") == [0] * 45 + [1] * 15
    wanted = Classifier(norm=True)
    optimizer = adamw(0.03)(wanted.parameters())
    for batch in batches[:40] + batches[46:]:
        optimizer.zero_grad()
        wanted.loss(batch).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)


class Burst(pl.Callback):
    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        trainer.optimizers[0].param_groups[0]["lr"] = 30 if 70 <= batch_idx < 74 else 0.03


FAULTS = {
    "mislabelled": lambda: (changed(blobs(120), range(65, 105), shifted), []),
    "one label": lambda: (changed(blobs(120), range(65, 105), lambda x, y: (x, 0 * y)), []),
    "burst": lambda: (blobs(100), [Burst()]),
    "scrambled": lambda: (blobs(100), [Damage(85, finite=True)]),
    "scrambled before a snapshot": lambda: (blobs(100), [Damage(79, finite=True)]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_finite_damage_is_healed(fault, both_paths):
    model, (batches, callbacks) = Classifier(), FAULTS[fault]()
    ((_, restored),), (text,) = run(model, batches, *callbacks)
    assert restored == (80 if fault == "scrambled" else 60)
    assert "on batches where the snapshot's is" in text
    assert accuracy(model) > 0.98 * clean_accuracy(len(batches))


class Lively(Classifier):
    """Has every kind of state that a replay could disturb, and writes into its batch."""

    def __init__(self):
        super().__init__(norm=True, dropout=0.1)
        self.seen, self.calls = SumMetric(), 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        self.seen.update(len(batch[0]))
        batch[0].mul_(0.5)
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True)
        return loss


def noisier(x, y):
    return x + 2.5 * torch.randn(x.shape, generator=torch.Generator().manual_seed(int(y.sum()))), y


HARMLESS = {
    "clean": lambda seed: blobs(120, seed),
    "new task": lambda seed: changed(blobs(120, seed), range(70, 120), shifted),
    "new task before the second snapshot": lambda seed: changed(blobs(60, seed), range(19, 60), shifted),
    "harder for good": lambda seed: changed(blobs(120, seed), range(70, 120), noisier),
    "hard bursts": lambda seed: changed(blobs(120, seed), [i for i in range(50, 120) if i % 25 < 8], noisier),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("data", HARMLESS)
def test_other_data_causes_no_rollback_and_trials_leave_no_trace(data, seed):
    def outcome(*callbacks):
        torch.manual_seed(seed)
        model, logger, passes = Lively(), MemoryLogger(), []
        model.first.register_forward_hook(lambda *_: passes.append(1))
        fit(model, HARMLESS[data](seed), *callbacks, logger=logger)
        logged = logger.values("loss_step"), logger.values("loss_epoch")
        return len(passes), (model.state_dict(), model.calls, model.seen.compute(), logged, torch.rand(1))

    (passes, found), (stock_passes, wanted) = outcome(DivergenceRollback(20)), outcome()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert passes > stock_passes or data == "clean"


def test_a_lasting_change_becomes_the_usual_level(monkeypatch):
    monkeypatch.setattr(alarm, "PATIENCE", 30)
    model, batches = Classifier(), changed(blobs(160), range(50, 160), noisier)
    ((_, restored),), _ = run(model, batches, Damage(145, finite=True))
    assert restored > 120


SETUPS = {
    "stock fp16": lambda: ([], {"plugins": stock_fp16(64, growth_interval=7)}),
    "fp16 masters": lambda: ([], {"plugins": kit.GradKitPrecision("16-true", 64)}),
    "bf16 masters": lambda: ([], {"plugins": kit.GradKitPrecision("bf16-true")}),
    "bf16 autocast": lambda: ([], {"precision": "bf16-mixed"}),
    "stock accumulation": lambda: ([], {"accumulate_grad_batches": 2}),
    "accumulation": lambda: ([kit.GradientAccumulation(2), kit.OOMSplit()], {}),
    "guard": lambda: ([kit.GradientGuard(max_consecutive=1), kit.GradientNormClipping(1)], {}),
    "guard that drops": lambda: ([kit.GradientGuard(drop_bad_samples=True)], {}),
}


@pytest.mark.parametrize("finite", [False, True])
@pytest.mark.parametrize("setup", SETUPS)
def test_with_other_pieces(setup, finite):
    def train(batches, *more):
        model, (callbacks, options) = Classifier(norm=True), SETUPS[setup]()
        with pack_warnings():
            fit(model, batches, *callbacks, *more, **options)
        return model.state_dict()

    size = 2 if "accumulation" in setup else 1
    batches, rollback, states = blobs(40 * size), DivergenceRollback(20), States()
    found = train(batches, Damage(25 * size, finite=finite), rollback, states)
    (event,) = rollback._run_state.stats.rollbacks
    if setup == "fp16 masters":  # the snapshot is from before the scaler has counted its step
        states.at[20]["scale"][1] -= 1
    states.assert_restored(event)
    torch.testing.assert_close(found, train(batches[: 20 * size] + batches[event["step"] * size :]), rtol=0, atol=0)


def test_finite_weights_with_a_nan_loss_are_rolled_back_before_the_guard_stops():
    def blow_up(trainer, model, batch, batch_idx):
        if batch_idx == 30:
            for layer in (model.first, model.last):
                layer.weight.data.mul_(1e25)

    events, _ = run(Classifier(), blobs(40), LambdaCallback(on_train_batch_start=blow_up), kit.GradientGuard(4))
    assert events == [(33, 20)]


def test_a_trial_leaves_out_the_samples_that_the_guard_drops():
    batches = blobs(35)
    for x, _ in batches:
        x[3, 0] = math.nan
    guard = kit.GradientGuard(drop_bad_samples=True)
    assert run(Classifier(), batches, Damage(25, finite=True), guard)[0] == [(32, 20)]


@pytest.mark.parametrize(("every", "window"), [(3, 1), (4, 1), (5, 2)])
def test_nan_batches_among_those_of_a_trial_do_not_hide_damage(every, window):
    batches = blobs(70 * window)
    for x, _ in batches[2::every]:
        x[0] = math.nan
    callbacks = Damage(45 * window, finite=True), kit.GradientGuard(), kit.GradientAccumulation(window)
    events, _ = run(Classifier(), batches, *callbacks, rollback=DivergenceRollback(20))
    assert len(events) == 1
    assert events[0][1] < 45 < events[0][0]


def test_nan_batches_that_the_guard_skips_cause_no_rollback():
    batches = changed(blobs(60), [25, *range(38, 48)], lambda x, y: (x * math.nan, y))
    assert run(Classifier(norm=True), batches, kit.GradientGuard())[0] == []


def test_a_moment_of_inf_and_a_nan_in_the_last_step_are_found():
    model = Given().using(adamw())
    events, (first, last) = run(model, rows(1, 1, 1e22, 1, 1, math.nan), rollback=DivergenceRollback(2))
    assert events == [(4, 2), (6, 2)]
    assert "the optimizer's `exp_avg_sq` of `weight` is not finite" in first
    assert "`weight` is not finite" in last


def test_weights_and_buffers_of_every_kind():
    class Odd(Classifier):
        def __init__(self):
            super().__init__()
            self.first = torch.nn.LazyLinear(16)
            self.forbidden = torch.nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)
            self.register_buffer("positions", torch.arange(4).expand(3, 4))
            self.register_buffer("bank", torch.zeros(1 << 15))
            self.register_buffer("count", torch.tensor(0))

        def loss(self, batch):
            self.bank += 1
            self.count = self.count + 1
            x = batch[0].requires_grad_()
            (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
            return super().loss(batch) + 1e-4 * slope.square().mean()

    model, rollback = Odd(), DivergenceRollback(20)
    with pack_warnings() as texts:
        fit(model, blobs(60), Damage(45, finite=True), rollback)
    (event,), (_,) = rollback._run_state.stats.rollbacks, texts
    assert model.bank[0] == model.count == 60 - event["step"] + 41


def test_weights_that_are_nan_from_the_start_get_a_warning():
    model = Classifier()
    model.last.bias.data[0] = math.nan
    with pack_warnings() as texts, pytest.raises(RuntimeError, match="stops the run"):
        fit(model, blobs(5), DivergenceRollback(max_rollbacks=1))
    assert "`last.bias` held NaN or inf when training began" in texts[0]


def test_a_replay_that_runs_out_of_memory_is_no_sign_of_damage():
    def short(module, inputs):
        if not torch.is_grad_enabled() and not torch.equal(module.weight, before[0]):
            raise out_of_memory()

    def remember(trainer, model, batch, batch_idx):
        if batch_idx == 20:
            before.append(model.first.weight.detach().clone())

    model, before = Classifier(), []
    model.first.register_forward_pre_hook(short)
    events, (text,) = run(
        model, changed(blobs(45), range(30, 45), shifted), LambdaCallback(on_train_batch_start=remember)
    )
    assert not events
    assert "ran `training_step` again, and it failed with OutOfMemoryError" in text


SCHEDULERS = {
    "none": None,
    "chained": lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
    "closed form": lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_the_factor_survives_schedulers_and_a_resume(scheduler):
    class Scheduled(Given):
        def configure_optimizers(self):
            optimizer, make = super().configure_optimizers(), SCHEDULERS[scheduler]
            return ([optimizer], [{"scheduler": make(optimizer), "interval": "step"}]) if make else optimizer

    def rollback():
        return DivergenceRollback(2, lr_factor=0.5)

    batches, decay = rows(1, 1, 1, math.nan, 1, 1, 1, math.nan, 1), 0.9 if SCHEDULERS[scheduler] else 1
    first = Scheduled()
    assert run(first, batches, rollback=rollback())[0] == [(4, 2), (8, 6)]
    wanted = sum(scale * decay**step for step, scale in {0: 1, 1: 1, 4: 0.5, 5: 0.5, 8: 0.25}.items())
    assert first.weight.item() == pytest.approx(-wanted)
    assert first.trainer.global_step == 9
    assert scheduler == "none" or scheduler_steps(first.trainer) == 9
    first.trainer.save_checkpoint("run.ckpt")
    torch.load("run.ckpt", weights_only=True)
    fit(second := Scheduled(), rows(1), rollback(), ckpt_path="run.ckpt", max_epochs=2)
    assert second.weight.item() == pytest.approx(-wanted - 0.25 * decay**9)


@pytest.mark.parametrize("finite", [False, True])
def test_damage_right_after_a_resume(finite):
    fit(Classifier(), blobs(50), DivergenceRollback(20), ModelCheckpoint(".", "run"), enable_checkpointing=True)
    model = Classifier()
    ((_, restored),), _ = run(model, blobs(20, 1), Damage(1, finite=finite), ckpt_path="run.ckpt", max_epochs=2)
    assert restored == 50
    assert accuracy(model) > 0.98 * clean_accuracy()


@pytest.mark.parametrize("most", [0, 2])
def test_it_stops_at_the_limit_with_good_weights(most):
    model, states = Classifier(), States()
    with pack_warnings() as texts, pytest.raises(RuntimeError, match=f"`max_rollbacks={most}`.*good ones of step 20"):
        fit(model, blobs(40), Damage(25, 28, 31), DivergenceRollback(20, max_rollbacks=most, dirpath="kept"), states)
    assert len(texts) == most
    assert torch.equal(model.last.weight, states.at[20]["last.weight"])
    assert not list(Path("kept").iterdir())


def test_a_healthy_step_does_not_read_the_device(accelerator_paths):
    def reads(*callbacks):
        fit(Classifier().using(sgd()), blobs(30), meter := ReadsPerBatch(), *callbacks, log_every_n_steps=1000)
        return meter.counts

    extra = [step for step, (a, b) in enumerate(zip(reads(DivergenceRollback(20)), reads(), strict=True), 1) if a != b]
    assert extra == [20, 30]


def test_what_cannot_work_is_refused_before_the_first_step():
    class Fetching(Classifier):
        def training_step(self, dataloader_iter):
            raise AssertionError

    with pytest.raises(ValueError, match="manual optimisation.*Use automatic optimisation"):
        fit(GAN(), blobs(1), DivergenceRollback())
    with pytest.raises(ValueError, match="`dataloader_iter`.*take a batch"):
        fit(Fetching(), blobs(1), DivergenceRollback())

    def under_fsdp1(rank):
        with pytest.raises(ValueError, match="Use FSDP2"):
            fit(Classifier(), blobs(1), DivergenceRollback(), **parallel("fsdp1"))

    on_ranks(2, under_fsdp1)


@pytest.mark.parametrize(
    "arguments", [{"every_n_steps": 0}, {"keep": 0}, {"max_rollbacks": -1}, {"lr_factor": 0}, {"dirpath": "memory://a"}]
)
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=f"`{next(iter(arguments))}` must be"):
        DivergenceRollback(**arguments)


def test_a_copy_holds_no_snapshot_and_a_new_run_starts_afresh():
    rollback = DivergenceRollback(2, lr_factor=0.5)
    run(Given(), rows(1, math.nan), rollback=rollback)
    assert copy.deepcopy(rollback).state_dict()["lr_scale"] == 0.5
    fit(model := Given(), rows(1), rollback)
    assert model.weight.item() == -1


@pytest.mark.parametrize(("step", "warnings"), [(60, 0), (75, 1)])
@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
def test_a_resume_from_a_standing_alarm_says_so(step, warnings):
    def save(trainer, *_):
        if trainer.global_step == step:
            trainer.save_checkpoint("open.ckpt")

    run(Classifier(), blobs(80), Burst(), LambdaCallback(on_train_batch_end=save))
    _, said = run(Classifier(), blobs(step + 2), ckpt_path="open.ckpt")
    assert sum("above its usual level since step 71" in text for text in said) == len(said) == warnings


class Policy(Classifier):
    def loss(self, batch):
        return -torch.distributions.Categorical(logits=self(batch[0])).log_prob(batch[1]).mean()


@pytest.mark.parametrize("others", [(), (kit.GradientGuard,), (kit.GradKit,)])
def test_a_nan_weight_that_makes_a_library_raise_is_rolled_back(others):
    events, _ = run(model := Policy(), blobs(30), Damage(25), *(each() for each in others))
    fit(wanted := Policy(), blobs(30)[:20] + blobs(30)[26:])
    assert events == [(26, 20)]
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def test_without_a_guard_that_error_stands_if_the_data_is_at_fault():
    with pytest.raises(ValueError, match="but found invalid values"):
        run(Policy(norm=True), changed(blobs(5), [3], lambda x, y: (x * math.nan, y)))


@pytest.mark.parametrize("keep", [1, 2])
def test_alarms_that_keep_coming_do_not_hold_one_snapshot_for_good(keep):
    batches = changed(blobs(1000), [i for i in range(200, 950) if i % 100 < 8], noisier)
    ((_, restored),), _ = run(
        Classifier().using(adamw(0.003)), batches, Damage(990), rollback=DivergenceRollback(20, keep)
    )
    assert restored >= 990 - 20 - 2 * alarm.PATIENCE
