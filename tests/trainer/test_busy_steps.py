"""Steps that do more than compute a loss: they switch modes, collect losses in attributes, or run backward."""

from collections import deque
from contextlib import nullcontext

import pytest
import torch
from torch import nn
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
    joined,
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


def in_list(pool, loss):
    pool.append(loss)
    return pool


def in_dict(pool, loss):
    pool["kl"] = pool["kl"] + loss
    return pool


def in_place(pool, loss):
    pool += loss
    return pool


POOLS = {
    "list": (list, in_list, lambda pool: torch.stack(pool).mean()),
    "deque": (deque, in_list, lambda pool: torch.stack(list(pool)).mean()),
    "buffer": (lambda: torch.zeros(()), in_place, lambda pool: pool),
    "number": (int, in_place, lambda pool: pool),
    "tensor": (lambda: torch.zeros(()), in_place, lambda pool: pool),
    "vector": (lambda: torch.zeros(2), in_place, torch.mean),
    "tuple": (tuple, lambda pool, loss: (*pool, loss), lambda pool: torch.stack(pool).mean()),
    "none": (lambda: None, lambda pool, loss: loss if pool is None else pool + loss, lambda pool: pool),
    "dict": (lambda: {"kl": 0.0}, in_dict, lambda pool: pool["kl"]),
}
UNREAD = pytest.mark.filterwarnings("ignore:The loss has terms with different denominators")


class Penalised(nn.Tanh):
    """Collects a loss until someone takes it."""

    def __init__(self, kind):
        super().__init__()
        if kind == "buffer":
            self.register_buffer("pool", None)
        self.kind, self.pool = kind, POOLS[kind][0]()

    def forward(self, x):
        self.pool = POOLS[self.kind][1](self.pool, x.square().mean())
        return super().forward(x)

    def take(self):
        pool, self.pool = self.pool, POOLS[self.kind][0]()
        return POOLS[self.kind][2](pool)


class Collecting(Regressor):
    def __init__(self, kind):
        super().__init__()
        self.norm, self.reported = Penalised(kind), []

    def loss(self, batch):
        return super().loss(batch) + self.norm.take()

    def on_train_batch_end(self, outputs, *_):
        self.reported += [float(outputs["loss"])] if outputs else []


@pytest.mark.parametrize("piece", [kit.OOMSkip, kit.OOMSplit])
@pytest.mark.parametrize("kind", [pytest.param(kind, marks=UNREAD if kind == "vector" else ()) for kind in POOLS])
def test_a_loss_that_a_failed_pass_collected_is_not_added_to_the_next(kind, piece):
    batches, model, stock = regression(3), Collecting(kind), Collecting(kind)
    short_at(model, {1: "forward"}, model.last, fits=2)
    fit(model, batches, piece())
    fit(stock, batches[::2] if piece is kit.OOMSkip else batches)
    assert_same_training(weights(model), weights(stock), Regressor())
    assert model.reported == pytest.approx(stock.reported)


class Distilling(Regressor):
    """Pairs two lists of features, of which the teacher's have no graph."""

    def __init__(self):
        super().__init__()
        self.wanted, self.found = [], []

    def loss(self, batch):
        self.wanted.append(self.first(batch[0]).detach().sin())
        self.found.append(self.first(batch[0]))
        loss = super().loss(batch) + sum(map(F.mse_loss, self.found, self.wanted))
        self.wanted.clear(), self.found.clear()
        return loss


@pytest.mark.parametrize("piece", [kit.OOMSkip, kit.OOMSplit])
def test_a_failed_pass_leaves_no_teachers_features_to_be_paired_with_the_next_batch(piece):
    batches, model = regression(3), Distilling()
    short_at(model, {1: "forward"}, model.last, fits=2)
    fit(model, batches, piece())
    kept = batches[::2] if piece is kit.OOMSkip else batches
    assert_same_training(weights(model), plain_torch(Distilling(), in_windows(kept, 1)), Regressor())


class Caching(Regressor):
    """Builds its tables whenever what they are for has changed."""

    def __init__(self, key_of, in_place, key):
        super().__init__()
        self.key_of, self.in_place, self.key, self.tables = key_of, in_place, key, []

    def loss(self, batch):
        x, y = batch
        if self.key != self.key_of(x):
            self.key, self.tables = self.key_of(x), self.tables if self.in_place else []
            self.tables.append(torch.linspace(0, 1, x.shape[1]))
        return super().loss((x + sum(self.tables), y))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("key_of", [lambda x: x.shape[1], lambda x: x.shape[1:], lambda x: x.device, lambda x: x.dtype])
@pytest.mark.parametrize("key", [None, (0,), torch.Size()])
def test_a_cache_that_a_failed_pass_has_built_stays(key_of, in_place, key):
    batches, model = regression(2), Caching(key_of, in_place, key)
    short_at(model, {0: "forward"}, model.last, fits=2)
    fit(model, batches, kit.OOMSplit())
    wanted = plain_torch(Caching(key_of, in_place, key), in_windows(batches, 1))
    assert_same_training(weights(model), wanted, Regressor())


@pytest.mark.parametrize("kind", [list, dict, set])
def test_so_does_one_whose_keys_are_in_a_container(kind):
    class Indexed(Regressor):
        def loss(self, batch):
            if not self.known:
                self.known.append(4) if kind is list else self.known.update({4: 0})
                self.tables.append(torch.ones(4))
            return super().loss((batch[0] + self.tables[0], batch[1]))

    batches, model, plain = regression(2), Indexed(), Indexed()
    for each in (model, plain):
        each.known, each.tables = kind(), []
    short_at(model, {0: "forward"}, model.last, fits=2)
    fit(model, batches, kit.OOMSplit())
    assert_same_training(weights(model), plain_torch(plain, in_windows(batches, 1)), Regressor())


def test_a_hook_whose_handle_the_module_keeps_is_meant_to_last():
    class Tapped(Regressor):
        handle = None

        def loss(self, batch):
            self.handle = self.handle or self.last.register_forward_hook(lambda *_: None)
            return super().loss(batch)

    short_at(model := Tapped(), {0: "forward"})
    fit(model, regression(2), kit.OOMSkip())
    assert list(model.last._forward_hooks) == [model.handle.id]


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


class Adversarial(Regressor):
    """FGSM, from the batch with index `start` on."""

    def __init__(self, clears=False, start=0):
        super().__init__()
        self.clears, self.start = clears, start

    def training_step(self, batch, batch_idx):
        x, y = batch
        if batch_idx >= self.start:
            self.loss((x := x.clone().requires_grad_(), y)).backward()
            x = x.detach() + 0.1 * x.grad.sign()
        if self.clears:
            self.zero_grad()
        return self.loss((x, y))


def in_stock_lightning(windows, start=0):
    fit(model := Adversarial(start=start), [tuple(part.float() for part in joined(window)) for window in windows])
    return weights(model)


@pytest.mark.parametrize("clears", [False, True])
@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("in_attack", [False, True])
@pytest.mark.parametrize("phase", [None, "forward", "backward"])
def test_a_backward_pass_inside_the_step_adds_nothing(phase, in_attack, window, clears):
    batches, model, attacks = regression(4), Adversarial(clears), []
    model.first.register_forward_pre_hook(lambda _, inputs: attacks.append(inputs[0].requires_grad))
    Shortage(model, model.middle, lambda index, size: size > 2 and index % 2 and attacks[-1] == in_attack and phase)
    fit(model, batches, kit.OOMSplit(), kit.GradientAccumulation(window))
    assert_same_training(weights(model), in_stock_lightning(in_windows(batches, window)), Regressor())


@pytest.mark.parametrize("gathers", [False, True])
def test_a_backward_pass_inside_the_step_adds_nothing_on_several_ranks(gathers):
    class Gathering(Adversarial):
        def training_step(self, batch, batch_idx):
            self.all_gather(torch.ones(()))
            return super().training_step(batch, batch_idx)

    data = [regression(4, seed=rank) for rank in range(2)]

    def run(rank):
        model = Gathering() if gathers else Adversarial()
        short_at(model, {2 + rank: "forward"}, fits=4)
        return all_weights(fit(model, data[rank], kit.OOMSplit(), kit.GradientAccumulation(2), **parallel("ddp")))

    wanted = in_stock_lightning([data[0][:2] + data[1][:2], data[0][2:] + data[1][2:]])
    for found in on_ranks(2, run):
        assert_same_training(found, wanted, Regressor())


def test_an_attack_that_starts_later_is_left_out_or_named():
    batches, model = regression(6), Adversarial(start=2)
    fit(model, batches, kit.GradientAccumulation(2))
    assert_same_training(weights(model), in_stock_lightning(in_windows(batches, 2), start=1), Regressor())
    with pytest.warns(kit.GradKitWarning, match="written into `.grad` in mid-window"):
        fit(Adversarial(start=3), batches, kit.GradientAccumulation(2))


def test_a_step_that_only_reads_the_gradient_still_sees_it():
    class Reading(Regressor):
        def training_step(self, batch):
            seen.append(self.last.weight.grad is not None)
            return self.loss(batch)

    seen = []
    fit(Reading(), regression(4), kit.GradientAccumulation(2))
    assert seen == [False, True, True, True]


@pytest.mark.parametrize("has_shortcut", [False, True])
def test_a_count_that_the_ranks_share_is_exact_or_warned_of(has_shortcut):
    class Detector(Regressor):
        def training_step(self, batch):
            errors = (self(batch[0]) - batch[1]).square()
            count = self.all_gather(torch.tensor(float(errors.numel()))).mean()
            return errors.sum() * 0 if has_shortcut and not len(errors) else errors.sum() / count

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
