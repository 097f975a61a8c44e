"""Steps that do more than compute a loss: they switch modes, add hooks, share counts or log."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional as F
from torchmetrics import MeanAbsoluteError, MeanSquaredError, MetricCollection

import lightning_gradkit as kit
from tests.helpers import (
    MemoryLogger,
    Regressor,
    Shortage,
    assert_same_training,
    fit,
    in_windows,
    loader,
    pack_warnings,
    plain_torch,
    poisoned,
    regression,
    short_at,
    weights,
)
from tests.ranks import all_weights, on_ranks, parallel

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")


class Switching(Regressor):
    """Takes its targets from itself, in eval mode and frozen."""

    def loss(self, batch):
        self.eval().requires_grad_(False)
        target = torch.distributions.Normal(self(batch[0]), 1.0).mean + batch[1]
        self.train().requires_grad_(True)
        return F.mse_loss(self(batch[0]), target)


def is_all_on(model):
    return all(module.training for module in model.modules()) and all(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize("piece", [kit.OOMSkip, kit.OOMSplit])
def test_a_failure_in_the_last_batch_leaves_nothing_frozen_or_in_eval_mode(piece):
    batches, model = regression(3), Switching()
    short_at(model, {2: "forward"}, fits=2)
    fit(model, batches, piece())
    assert is_all_on(model)
    kept = batches[:2] if piece is kit.OOMSkip else batches
    assert_same_training(weights(model), plain_torch(Switching(), in_windows(kept, 1)), Switching())


def test_a_rank_that_is_stopped_by_another_is_left_as_it_was():
    class Stopped(Switching):
        def forward(self, x):
            self.all_gather(torch.ones(()))
            return super().forward(x)

    def run(rank):
        model = Stopped()
        short_at(model, {1: "forward"} if rank else {})
        fit(model, regression(2), kit.OOMSkip(), **parallel("ddp"))
        return is_all_on(model)

    assert on_ranks(2, run) == [True, True]


@pytest.mark.filterwarnings("ignore:GradientGuard skipped step")
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_library_error_on_nan_leaves_nothing_frozen(ranks, tmp_path):
    first, bad, last = regression(3)

    def run(rank):
        guard, options = kit.GradientGuard(incident_dir=tmp_path), parallel("ddp") if ranks > 1 else {}
        return all_weights(fit(Switching(), [first, poisoned(bad), last], guard, **options))

    for found in on_ranks(ranks, run):
        assert_same_training(found, plain_torch(Switching(), [[first], [last]]), Switching())


@pytest.mark.parametrize("trains", [False, True])
def test_what_a_step_freezes_or_unfreezes_once_stays_so(trains):
    class Once(Regressor):
        is_done = False

        def loss(self, batch):
            if not self.is_done:
                self.is_done = True
                self.first.requires_grad_(trains)
            return super().loss(batch)

    batches, model = regression(2), Once()
    model.first.requires_grad_(not trains)
    short_at(model, {0: "forward"}, fits=4)
    with nullcontext() if trains else pytest.warns(kit.GradKitWarning, match="after it had set `is_done`"):
        fit(model, batches, kit.OOMSplit())
    assert_same_training(weights(model), plain_torch(Once(), in_windows(batches, 1)), Regressor())


def test_what_a_metric_notes_for_itself_is_no_flag_of_the_users():
    class Measuring(Switching):
        def loss(self, batch):
            self.metrics.update(batch[1], -batch[1])
            return super().loss(batch)

    batches, model = regression(2), Measuring()
    model.metrics = MetricCollection([MeanSquaredError(), MeanAbsoluteError()])
    short_at(model, {0: "forward"})
    fit(model, batches, kit.OOMSkip())
    assert_same_training(weights(model), plain_torch(Switching(), [batches[1:]]), Switching())


@pytest.mark.parametrize("is_safe", [False, True])
def test_a_hook_that_a_failed_pass_leaves_behind_is_named(is_safe):
    class Tapping(Regressor):
        def loss(self, batch):
            handle = self.last.register_forward_hook(lambda *_: None)
            with handle if is_safe else nullcontext():
                loss = super().loss(batch)
            handle.remove()
            return loss

    short_at(model := Tapping(), {1: "forward"})
    with nullcontext() if is_safe else pytest.warns(kit.GradKitWarning, match="forward hook on a Linear"):
        fit(model, regression(2), kit.OOMSkip())
    assert len(model.last._forward_hooks) == (not is_safe)


@pytest.mark.parametrize("steps_it", [False, True])
def test_a_scheduler_that_each_chunk_steps_is_named(steps_it):
    class Stepping(Regressor):
        def loss(self, batch):
            if steps_it and self.global_step:
                self.lr_schedulers().step()
            return super().loss(batch)

    short_at(model := Stepping().using(scheduled=True), {1: "forward"}, fits=4)
    with pack_warnings() as said:
        fit(model, regression(3), kit.OOMSplit())
    assert sum("steps a scheduler" in text for text in said) == steps_it


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("decay", [1.0, 0.999])
def test_a_teacher_that_each_chunk_moves_is_named_and_the_check_does_not_move_it(decay, frozen):
    class Taught(Regressor):
        def __init__(self):
            super().__init__()
            self.teacher = torch.nn.Parameter(torch.ones(3), requires_grad=not frozen)

        def configure_optimizers(self):
            return torch.optim.SGD([*self.first.parameters(), *self.last.parameters()], 0.1)

        def loss(self, batch):
            self.teacher.data.mul_(decay)
            return super().loss(batch)

    short_at(model := Taught(), {1: "forward"}, fits=4)
    with pack_warnings() as said:
        fit(model, regression(3), kit.OOMSplit())
    assert sum("updates `Taught.teacher`" in text for text in said) == (decay < 1)
    # Three batches, of which one was tried whole and then ran in two chunks.
    torch.testing.assert_close(model.teacher.data, torch.full((3,), decay**5))


SHORTCUTS = {
    "none": None,
    "times 0": lambda errors: errors.sum() * 0,
    "None": lambda _: None,
    "a constant": lambda _: torch.zeros((), requires_grad=True),
}


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
@pytest.mark.parametrize("shortcut", SHORTCUTS)
def test_a_count_that_the_ranks_share_is_exact_or_warned_of(shortcut):
    has_shortcut = SHORTCUTS[shortcut] is not None

    class Detector(Regressor):
        def training_step(self, batch):
            errors = (self(batch[0]) - batch[1]).square()
            count = self.all_gather(torch.tensor(float(errors.numel()))).mean()
            return SHORTCUTS[shortcut](errors) if has_shortcut and not len(errors) else errors.sum() / count

    data = [regression(0, [4, 6]), regression(0, [3, 0], seed=1)]

    def run(rank):
        with pack_warnings() as said:
            return all_weights(fit(Detector(), data[rank], kit.GradientAccumulation(1), **parallel("ddp"))), said

    _, (found, said) = on_ranks(2, run)
    assert ["as DETR's does" in text for text in said] == [True] * has_shortcut
    if not has_shortcut:
        assert_same_training(found, plain_torch(Regressor(), list(zip(*data, strict=True))), Regressor())


@pytest.mark.filterwarnings("ignore:Out of memory in")
def test_a_chunk_without_labels_puts_no_nan_into_a_logged_value():
    class Logging(Regressor):
        def training_step(self, batch):
            self.log("extra", F.cross_entropy(self(batch[0]), batch[2]))
            return self.loss(batch[:2])

        def validation_step(self, batch):
            self.log("total", 2 * F.cross_entropy(self(batch[0]), batch[2]) + 1)

    def logged(fits, *callbacks):
        model, batches = Logging(), [(*regression(1)[0], torch.tensor([0, 1, 1, 0, *[-100] * 4]))]
        Shortage(model, model.first, lambda _, size: size > fits and "forward")
        metrics = fit(model, batches, *callbacks, val=loader(batches), logger=MemoryLogger()).callback_metrics
        return metrics["extra"], metrics["total"]

    torch.testing.assert_close(logged(4, kit.OOMSplit()), logged(8))
