"""Steps that keep things in their modules: what a failed pass collected is taken back, and a cache stays."""

from collections import deque

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lightning_gradkit as kit
from tests.helpers import (
    Regressor,
    assert_same_training,
    fit,
    in_windows,
    plain_torch,
    regression,
    short_at,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")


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
