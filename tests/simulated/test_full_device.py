"""A run that just fits on the device without the pack still fits with it."""

import gc
import math
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn
from torchmetrics import Metric

import lightning_gradkit as kit
from tests.callbacks.rollbacks import run
from tests.diagnosis.marked import dropping, lines, spoiled
from tests.healing import Classifier, Damage, blobs
from tests.helpers import (
    MemoryLogger,
    Module,
    Regressor,
    adamw,
    assert_same_training,
    fit,
    in_windows,
    loader,
    make_trainer,
    pack_warnings,
    plain_torch,
    regression,
    short_at,
    weights,
)
from tests.simulated import device
from tests.simulated.test_costs import PerBatch
from tests.simulated.trainers import on_sim

MEGABYTE = 1 << 20
# The values in 10 MB, which is more than the pack takes without asking.
LARGE = 10 * MEGABYTE // 4


def just_fitting(make_model, batches, spare=1, **options):
    """A limit of `spare` MB more than stock Lightning needs."""
    model = make_model()
    gc.collect()
    device.native.sim_take_peak()
    before = device.native.sim_used()
    fit(model, batches, **options, **on_sim())
    needed = device.native.sim_peak() - before
    del model
    gc.collect()
    return device.memory_limit(needed + spare * MEGABYTE)


@contextmanager
def says_host_takes(*names):
    """The run says so once for each. Its other warnings are left in the list."""
    with pack_warnings() as said:
        yield said
    about_room = [text for text in said if "sim:0 is nearly full" in text]
    assert len(about_room) == len(names)
    assert all(name in text for name, text in zip(names, about_room, strict=True))
    said[:] = [text for text in said if text not in about_room]


class Roomy(Regressor):
    """A pass takes 40 MB. A batch may carry a picture that the loss does not read."""

    def loss(self, batch):
        assert all(tensor.device == self.device for tensor in batch)
        torch.empty(40 * MEGABYTE, dtype=torch.uint8, device=self.device)
        return super().loss(batch[:2])


def with_pictures(batches):
    picture = torch.zeros(LARGE)
    return [(x, y, picture.view(len(x), -1)) for x, y in batches]


class Wide(Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ParameterList(torch.full((LARGE // 4,), index + 1.0) for index in range(8))
        self.using(lambda parameters: torch.optim.AdamW(parameters, lr=0.01, weight_decay=0, foreach=True))

    def loss(self, batch):
        return sum(part.sum() for part in self.parts)


@pytest.mark.parametrize("spare", [1, 18, 1000])
def test_the_update_ratio_is_the_same_from_the_host_the_device_or_both(spare):
    logger = MemoryLogger()
    with just_fitting(Wide, [0] * 4, spare), says_host_takes(*["update_ratio=False"] * (spare < 1000)):
        fit(Wide(), [0] * 4, kit.GradientStatsLogger(1, ["parts.0", "parts.7"]), logger=logger, **on_sim())
    for group, start in (("parts.0", 1), ("parts.7", 8)):
        wanted = [0.01 / (start - 0.01 * step) for step in range(4)]
        assert logger.values(f"update_ratio/{group}") == pytest.approx(wanted, rel=1e-3)


OPTIMIZERS = {
    "rmsprop": partial(torch.optim.RMSprop, centered=True, momentum=0.9, weight_decay=0.1, foreach=True),
    "adadelta": partial(torch.optim.Adadelta, weight_decay=0.1, foreach=True),
    "lbfgs": partial(torch.optim.LBFGS, max_iter=2, history_size=1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_update_ratio_leaves_any_optimizer_its_memory(name):
    def make():
        return Wide().using(OPTIMIZERS[name])

    with just_fitting(make, [0] * 4, spare=9), says_host_takes("update ratio"):
        fit(make(), [0] * 4, kit.GradientStatsLogger(1, ["parts.0"]), logger=(logger := MemoryLogger()), **on_sim())
    assert [ratio > 0 for ratio in logger.values("update_ratio/parts.0")] == [True] * 4


@pytest.mark.parametrize("bad", [None, 1, 13])
def test_the_guard_keeps_a_window_on_the_host(bad):
    batches, _ = spoiled(regression(16), {bad: [2]})
    batches, model, guard = with_pictures(batches), Roomy().using(adamw()), kit.GradientGuard()
    with just_fitting(Roomy, batches, accumulate_grad_batches=4), says_host_takes("diagnose=False") as said:
        fit(model, batches, guard, accumulate_grad_batches=4, **on_sim())
    assert ["micro-batch 1" in text and "batch[0] holds NaN" in text for text in said] == [True] * (bad is not None)
    windows = [w for at, w in enumerate(in_windows(regression(16), 4)) if bad is None or at != bad // 4]
    assert_same_training(weights(model), plain_torch(Regressor(), windows, None, adamw()), Regressor(), 1e-4)


def test_a_window_that_is_on_the_host_is_repaired():
    plan = {0: [1], 1: [2, 3], 2: [0], 21: [7]}
    batches, clean = spoiled(regression(24), plan)
    model = Roomy()
    gc.collect()
    with device.memory_limit(75 * MEGABYTE), pack_warnings():
        fit(model, with_pictures(batches), dropping(), kit.GradientAccumulation(6), **on_sim())
    assert [(line["batch_index"], line["row"]) for line in lines()] == [(i, row) for i in plan for row in plan[i]]
    assert_same_training(weights(model), plain_torch(Regressor(), in_windows(clean, 6)), Regressor())


def test_the_fault_is_found_in_a_batch_that_fills_the_device():
    class Plain(Regressor):
        def loss(self, batch):
            return super().loss(batch[:2]) * (1 + batch[2][0, 0])

    batches = with_pictures(regression(3))
    batches[1] = (*batches[1][:2], torch.full_like(batches[1][2], math.inf))
    with just_fitting(Plain, batches), pack_warnings() as said:
        fit(Plain(), batches, kit.GradientGuard(), **on_sim())
    assert ["batch[2] holds inf" in text for text in said] == [True]


class Table(Metric):
    full_state_update = False

    def __init__(self):
        super().__init__()
        self.add_state("counts", torch.zeros(LARGE))

    def update(self):
        self.counts += 1

    def compute(self):
        return self.counts[0]


class Stateful(Roomy):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        if kind == "metric":
            self.table = Table()
        else:
            self.register_buffer("counts", torch.zeros(LARGE))

    def loss(self, batch):
        if self.kind == "metric":
            self.table.update()
        elif self.kind == "written":
            self.counts += 1
        else:
            self.counts = self.counts + 1
        return super().loss(batch)

    @property
    def count(self):
        return float(getattr(self, "table", self).counts[-1])


@pytest.mark.parametrize("kind", ["metric", "written"])
def test_large_state_is_kept_on_the_host_and_comes_back(kind):
    batches, _ = spoiled(regression(7), {4: [0]})
    model = Stateful(kind)
    with just_fitting(lambda: Stateful(kind), batches), says_host_takes("snapshots"):
        trainer = fit(model, batches, kit.GradientGuard(), kit.OOMSplit(), **on_sim())
    assert model.count == 6
    assert trainer.callback_metrics["grad/oom_events"] == 0


@pytest.mark.parametrize("kind", ["metric", "written", "replaced"])
def test_with_room_neither_large_state_nor_a_window_makes_the_host_wait(kind):
    meter, options = PerBatch(), {"accumulate_grad_batches": 3, "log_every_n_steps": 50}
    fit(Stateful(kind), with_pictures(regression(13)), meter, kit.GradientGuard(), **options, **on_sim())
    assert len(meter.events("wait", 9, 11)) == 1


def test_a_batch_that_ran_out_of_memory_is_gone_before_the_next_comes():
    class Measuring(Regressor):
        def on_before_batch_transfer(self, batch, _):
            used.append(device.native.sim_used())
            return batch

        def loss(self, batch):
            return super().loss(batch[:2])

    model, used = Measuring(), []
    short_at(model, {1: "forward"}, fits=4)
    with pack_warnings():
        fit(model, with_pictures(regression(3)), kit.OOMSplit(), **on_sim())
    assert used[2] < used[1] + MEGABYTE


def test_a_rollback_s_trial_keeps_its_batches_on_the_host():
    class Hungry(Classifier):
        def loss(self, batch):
            torch.empty(40 * MEGABYTE, dtype=torch.uint8, device=batch[2].device)
            return super().loss(batch)

    gc.collect()
    with device.memory_limit(72 * MEGABYTE):
        damage = Damage(25, finite=True)
        events, _ = run(Hungry(), with_pictures(blobs(40)), damage, **on_sim())
    device.log.clear()  # the loss goes to the host behind an event
    assert [restored for _, restored in events] == [20]


def test_a_step_that_writes_into_its_batch_has_it_parked_too():
    class Scaling(Roomy):
        def loss(self, batch):
            batch[2].div_(255)
            return super().loss(batch)

    batches, model = with_pictures(regression(12)), Scaling()
    with just_fitting(Scaling, batches, accumulate_grad_batches=4), says_host_takes("the batches"):
        fit(model, batches, dropping(), accumulate_grad_batches=4, **on_sim())
    assert_same_training(weights(model), plain_torch(Regressor(), in_windows(regression(12), 4)), Regressor())


def test_steps_that_were_skipped_or_never_made_say_nothing_of_the_peak():
    """The optimizer builds its state only in the third window, and the metric is copied before each batch."""

    class Counting(Wide):
        def __init__(self):
            super().__init__()
            self.table = Table()

        def loss(self, batch):
            self.table.update()
            return super().loss(batch) * batch[0][0]

    def batches(bad):
        return [(torch.tensor([math.nan if index < bad else 1.0]), torch.zeros(1, LARGE)) for index in range(16)]

    model = Counting()
    with just_fitting(Counting, batches(0), accumulate_grad_batches=4), pack_warnings():
        trainer = fit(model, batches(8), kit.GradientGuard(), kit.OOMSplit(), accumulate_grad_batches=4, **on_sim())
    assert (trainer.callback_metrics["grad/skipped_steps"], trainer.callback_metrics["grad/oom_events"]) == (2, 0)
    assert model.table.counts[0] == 8


def test_copies_that_each_have_room_do_not_all_take_it():
    class Teaching(Stateful):
        def __init__(self):
            super().__init__("written")
            self.table, self.teacher = Table(), nn.Parameter(torch.zeros(LARGE), requires_grad=False)

        def loss(self, batch):
            self.table.update()
            self.teacher += 1
            return super().loss(batch)

    model = Teaching()
    with just_fitting(Teaching, regression(6), spare=27), says_host_takes("snapshots"):
        fit(model, regression(6), kit.GradientGuard(), **on_sim())
    assert model.teacher[0] == model.count == 6


def test_a_repair_that_may_not_fit_is_a_skip():
    class PerRow(Regressor):
        def loss(self, batch):
            torch.empty(len(batch[0]) * 5 * MEGABYTE, dtype=torch.uint8, device=self.device)
            return super().loss(batch[:2])

    batches, model = with_pictures(spoiled(regression(4), {1: [0]})[0]), PerRow()
    with just_fitting(PerRow, batches, spare=5, accumulate_grad_batches=2), pack_warnings() as said:
        fit(model, batches, dropping(), accumulate_grad_batches=2, **on_sim())
    assert any("Add `OOMSplit`" in text for text in said)
    assert_same_training(weights(model), plain_torch(Regressor(), [regression(4)[2:]]), Regressor())


def test_evaluation_runs_a_single_sample_that_just_fits():
    class Predicting(Roomy):
        def predict_step(self, batch):
            torch.empty(40 * MEGABYTE, dtype=torch.uint8, device=self.device)
            return float(batch[0, 0])

    gc.collect()
    with device.memory_limit(51 * MEGABYTE), says_host_takes("in evaluation"):
        batches = loader([torch.full((1, LARGE), float(index)) for index in range(4)])
        assert make_trainer(kit.OOMSplit(), **on_sim()).predict(Predicting(), batches) == [0, 1, 2, 3]


def test_an_optimizer_that_has_not_begun_does_not_keep_the_copies_on_the_host():
    class Adversarial(Stateful):
        def training_step(self, batch):
            first, _ = self.optimizers()
            first.zero_grad()
            self.manual_backward(self.loss(batch))
            first.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(layer.parameters(), 0.1) for layer in (self.first, self.last)]

    model, meter = Adversarial("written"), PerBatch()
    model.automatic_optimization = False
    fit(model, regression(6), meter, kit.GradientGuard(), log_every_n_steps=50, **on_sim())
    assert len(meter.events("wait", 4)) == 1
