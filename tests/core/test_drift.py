"""State that `training_step` moves, under accumulation. Each verdict is held against the big batch."""

from itertools import cycle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm

import lightning_gradkit as kit
from tests.helpers import Regressor, fit, in_windows, pack_warnings, regression, relative_error, weights
from tests.ranks import on_ranks, parallel


class Stateful(Regressor):
    def __init__(self, change, hook=None):
        super().__init__()
        self.teacher, self.change, self.hook = Regressor(seed=1).requires_grad_(False), change, hook
        self.register_buffer("centre", torch.zeros(2))
        self.register_buffer("queue", F.normalize(torch.ones(4, 2)))
        self.register_buffer("cache", torch.ones(2))
        self.register_buffer("passes", torch.zeros(()))

    def loss(self, batch):
        target = batch[1] + self.teacher(batch[0]) - self.centre + self.queue.mean(0)
        if self.hook is None:
            self.change(self)
        return F.mse_loss(self(batch[0]), target)

    def on_before_optimizer_step(self, optimizer):
        if self.hook:
            self.change(self)


def follow(model):
    model.teacher.last.bias.data = model.teacher.last.bias.lerp(model.last.bias.detach(), 0.1)


MOVING = {
    "teacher.last.bias": follow,
    "centre": lambda model: model.centre.lerp_(model.last.bias.detach(), 0.1),
    "queue": lambda model: model.queue.copy_(F.normalize(model.queue + torch.tensor([0.1, 0]))),
}
STILL = {
    "nothing": lambda model: None,
    "a counter": lambda model: model.passes.add_(1),
    "a cache that grows": lambda model: setattr(model, "cache", torch.ones(len(model.cache) + 1)),
    "the same values anew": lambda model: setattr(model, "centre", torch.zeros(2)),
}


def error_and_warnings(change, hook=None):
    model, wanted, batches = Stateful(change, hook), Stateful(change, hook), regression(10)
    with pack_warnings() as said:
        fit(model, batches, kit.GradientAccumulation(2))
    fit(wanted, [tuple(map(torch.cat, zip(*window, strict=True))) for window in in_windows(batches, 2)])
    return relative_error(weights(model), weights(wanted), weights(Stateful(None))), said


@pytest.mark.parametrize("name", MOVING)
def test_it_is_named_once_and_the_remedy_is_exact(name):
    error, (warning,) = error_and_warnings(MOVING[name])
    assert error > 1e-3
    assert f"changes {name} in each micro-batch" in warning
    assert error_and_warnings(MOVING[name], "on_before_optimizer_step") == (pytest.approx(0, abs=1e-5), [])


@pytest.mark.parametrize("name", STILL)
def test_harmless_changes_are_not(name):
    assert error_and_warnings(STILL[name]) == (pytest.approx(0, abs=1e-5), [])


@pytest.mark.parametrize("arguments", [(1,), (2, "samples")])
def test_nor_without_a_window_or_once_it_is_accepted(arguments):
    with pack_warnings() as said:
        fit(Stateful(follow), regression(10), kit.GradientAccumulation(*arguments))
    assert said == []


def test_nor_a_teacher_that_moves_once_a_window_or_a_trained_weight_that_is_clamped():
    class Tidy(Stateful):
        def on_before_zero_grad(self, optimizer):
            follow(self)

        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.step(closure=optimizer_closure)
            optimizer.zero_grad()

    with pack_warnings() as said:
        fit(Tidy(lambda model: model.first.weight.data.clamp_(-0.3, 0.3)), regression(10), kit.GradientAccumulation(2))
    assert said == []


def test_nor_one_that_the_last_pass_of_each_window_moves():
    model, wanted = Stateful(lambda model: next(turns) and follow(model)), Stateful(follow)
    turns, batches = cycle([False, True]), regression(12)
    with pack_warnings() as said:
        fit(model, batches, kit.GradientAccumulation(2))
    fit(wanted, [tuple(map(torch.cat, zip(*window, strict=True))) for window in in_windows(batches, 2)])
    assert (relative_error(weights(model), weights(wanted), weights(Stateful(None))), said) == (
        pytest.approx(0, abs=1e-5),
        [],
    )


def test_a_teacher_that_the_optimizer_holds_is_named_too():
    class Held(Stateful):
        def loss(self, batch):
            follow(self)
            return F.mse_loss(self(batch[0]), self.teacher(batch[0]).detach())

    with pytest.warns(kit.GradKitWarning, match="changes teacher.last.bias in"):
        fit(Held(None).requires_grad_(), regression(10), kit.GradientAccumulation(2))


def test_buffers_that_ddp_shares_are_not():
    class Counting(Stateful):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.cache += batch[1].sum(0)

    def run(rank):
        with pack_warnings() as said:
            fit(Counting(STILL["nothing"]), regression(10, seed=rank), kit.GradientAccumulation(2), **parallel("ddp"))
        return said

    assert on_ranks(2, run) == [[], []]


def test_nor_power_iteration():
    model = Regressor()
    spectral_norm(model.middle), nn.utils.spectral_norm(model.first)
    with pack_warnings() as said:
        fit(model, regression(10), kit.GradientAccumulation(2))
    assert said == []
