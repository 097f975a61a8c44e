"""Models that carry something from one pass to the next, when a pass is split, dropped from or skipped."""

import pytest
import torch
from torch.nn import functional as F

import lightning_gradkit as kit
from tests.diagnosis.marked import dropping, spoiled
from tests.helpers import (
    MemoryLogger,
    Regressor,
    Shortage,
    assert_same_training,
    fit,
    pack_warnings,
    regression,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:GradientGuard (dropped|skipped)", "ignore:Out of memory at step")


class Centred(Regressor):
    """Keeps a running centre in a buffer, which it may also read."""

    def __init__(self, reads):
        super().__init__()
        self.reads = reads
        self.register_buffer("centre", torch.zeros(2))

    def loss(self, batch):
        loss = F.mse_loss(self(batch[0]), batch[1] - self.reads * self.centre)
        self.centre.lerp_(batch[1].mean(dim=0), 0.5)
        return loss


@pytest.mark.parametrize("fits", [1, 4])
@pytest.mark.parametrize("reads", [False, True])
def test_a_split_is_inexact_if_a_chunk_reads_what_the_one_before_wrote(reads, fits):
    model = Centred(reads)
    Shortage(model, model.middle, lambda _, size: size > fits and "forward")
    with pack_warnings() as texts:
        fit(model, regression(1), kit.OOMSplit())
    assert ["such as a queue" in text for text in texts if "Out of memory" not in text] == [True] * reads


class Carrying(Regressor):
    """Its loss depends on a counter, and on the batches before."""

    def __init__(self):
        super().__init__()
        self.passes, self.batches, self.earlier, self.seen = 0, 0, (torch.zeros(4),), []

    def loss(self, batch):
        self.passes += 1
        self.seen.append(len(batch[0]))
        loss = F.mse_loss(self(batch[0] + self.earlier[0]), batch[1] * (-1) ** self.passes)
        self.earlier = ((self.earlier[0] + batch[0].mean(dim=0)) / 2,)
        return loss

    def on_train_batch_end(self, *_):
        self.batches += 1


@pytest.mark.parametrize("window", [1, 3])
def test_a_repaired_window_starts_from_the_attributes_that_it_had(window):
    (bad, clean), model, wanted = spoiled(regression(6), {1: [2], 5: [0, 7]}), Carrying(), Carrying()
    fit(model, bad, dropping(), kit.GradientAccumulation(window))
    fit(wanted, clean, kit.GradientAccumulation(window))
    assert_same_training(weights(model), weights(wanted), Carrying())
    assert (model.passes, model.batches, model.seen) == (6, 6, [8] * 6)
    assert torch.equal(model.earlier[0], wanted.earlier[0])


class Scheduled(Regressor):
    """Its hooks, which do not run again, set what the next batch's loss reads."""

    def __init__(self):
        super().__init__()
        self.factor, self.shift, self.task = 1.0, 0.0, "sin"

    def on_train_batch_start(self, batch, index):
        self.factor, self.task = 1.0 + index, ("sin", "cos")[index % 2]

    def loss(self, batch):
        return self.factor * F.mse_loss(self(batch[0]), getattr(batch[1], self.task)() + self.shift)

    def on_train_batch_end(self, *_):
        self.shift += 0.5


@pytest.mark.parametrize("rows", [{0: [2]}, {1: [2], 5: [0, 7]}])
def test_each_batch_of_a_repaired_window_reads_what_the_hooks_set_for_it(rows):
    (bad, clean), model, wanted = spoiled(regression(6), rows), Scheduled(), Scheduled()
    fit(model, bad, dropping(), kit.GradientAccumulation(3))
    fit(wanted, clean, kit.GradientAccumulation(3))
    assert_same_training(weights(model), weights(wanted), Scheduled())
    assert (model.factor, model.shift) == (6, 3)


def test_nan_in_a_hidden_state_is_put_back_or_named():
    batches = regression(8)
    batches[2] = batches[2][0].fill_(torch.nan), batches[2][1]
    with pytest.raises(RuntimeError, match=r"NaN is left in `self.earlier`.*register_buffer"):
        fit(Carrying(), batches, kit.GradientGuard(max_consecutive=3))
    with pack_warnings():
        trainer = fit(Carrying(), batches, dropping())
    assert trainer.callback_metrics["grad/skipped_steps"] == 1


def test_the_activations_of_a_repaired_window_are_those_of_its_good_rows():
    def logged(batches):
        logger, callbacks = MemoryLogger(), (kit.ActivationStatsLogger(1), dropping(), kit.GradientAccumulation(3))
        fit(Regressor(), batches, *callbacks, logger=logger)
        return {tag: logger.values(tag)[0] for tag in logger.tags if tag.startswith("activation")}

    bad, clean = spoiled(regression(3), {1: [2]})
    assert logged(bad) == pytest.approx(logged(clean), rel=1e-5)


@pytest.mark.parametrize("fits", [1, 2])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_bad_row_is_found_however_few_rows_fit(phase, fits):
    (bad, clean), model, wanted = spoiled(regression(2, 6), {0: [3]}), Regressor(), Regressor()
    Shortage(model, model.middle, lambda _, size: size > fits and phase)
    trainer = fit(model, bad, dropping(), kit.OOMSplit(), kit.GradientAccumulation(2))
    fit(wanted, clean, kit.GradientAccumulation(2))
    assert trainer.callback_metrics["grad/bad_samples"] == 1
    assert_same_training(weights(model), weights(wanted), Regressor())
