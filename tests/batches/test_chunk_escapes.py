from collections import deque
from contextvars import ContextVar
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import lightning_gradkit as kit
from tests.batches.test_chunk_inputs import Calling, Stepping, assert_exact
from tests.helpers import fit, pack_warnings, regression

ESCAPES = "runs `encoder` on the whole batch.* elsewhere than in the output"
COLLECTED = ContextVar("collected", default=None)


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def tapping(keep, from_call=0):
    """A step whose loss uses what a hook has stored on a helper object."""

    def step(self, x):
        self.calls = getattr(self, "calls", -1) + 1
        if self.calls == from_call:
            self.tap = tap = SimpleNamespace()
            self.encoder[1].register_forward_hook(lambda module, inputs, output: setattr(tap, "kept", keep(output)))
        return x + self.encoder(x) + (self.tap.kept.mean(0) if self.calls >= from_call else 0)

    return step


@pytest.mark.parametrize("from_call", [0, 2])
@pytest.mark.parametrize("keep", [lambda y: y, lambda y: y.T @ y, lambda y: y.square().mean(), lambda y: y.max(0)[0]])
def test_a_feature_that_a_hook_keeps_is_that_of_the_whole_batch(keep, from_call):
    with pytest.warns(kit.GradKitWarning, match=ESCAPES):
        assert_exact(layers, tapping(keep, from_call), steps=4)


def test_a_frozen_teachers_feature_is_that_of_the_whole_batch():
    def step(self, x):
        with torch.no_grad():
            target = tapping(torch.Tensor.detach)(self, x)
        return x * target

    with pytest.warns(kit.GradKitWarning, match=ESCAPES):
        assert_exact(layers, step)


def test_a_result_that_is_left_in_an_input_reaches_the_caller():
    def step(self, x):
        self.encoder(features := {"x": x})
        return features["x"]

    with pytest.warns(kit.GradKitWarning, match=ESCAPES):
        assert_exact(lambda: Calling(lambda f, features: features.update(x=f(features["x"]))), step)


def test_the_hooked_layer_itself_can_be_chunked():
    def step(self, x):
        kept = []
        with self.encoder.register_forward_hook(lambda *call: kept.append(call[2])):
            return self.encoder(x) * kept[0]

    assert_exact(layers, step)


@pytest.mark.parametrize("wrap", [lambda y: {"features": [y]}, lambda y: deque([y])])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_feature_deep_in_an_attribute_is_named(wrap, is_frozen):
    def step(self, x):
        return x * self.encoder(x.detach())

    model = Stepping(lambda: layers().requires_grad_(not is_frozen), step)
    model.encoder[1].register_forward_hook(lambda _, __, output: setattr(model, "kept", wrap(output)))
    with pytest.warns(kit.GradKitWarning, match="`kept` is not what the whole batch would leave"):
        fit(model, regression(1), kit.ChunkedForward("encoder", 2))


class Stashing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x.square()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.x * gradient


def in_a_cycle(f, x):
    cycle = [f(x)]
    cycle.append(cycle)
    return cycle[0].tanh()


def watched():
    encoder, seen = layers(), []
    encoder[1].register_forward_hook(lambda _, __, output: seen.append((output.detach(), output.detach().std())))
    return encoder


@pytest.mark.parametrize("beside", [[], [lambda: kit.ActivationStatsLogger(1), lambda: kit.GradientAccumulation(1)]])
@pytest.mark.parametrize(
    "make",
    [
        watched,
        lambda: Calling(in_a_cycle),
        lambda: Calling(lambda f, x: Stashing.apply(f(x))),
        lambda: Calling(lambda f, x: checkpoint(lambda y: f(y).tanh() * x, x, use_reentrant=False)),
        lambda: nn.Sequential(prune.identity(nn.Linear(4, 4), "weight")),
    ],
)
def test_what_the_loss_cannot_reach_raises_no_alarm(make, beside):
    with pack_warnings() as said:
        fit(Stepping(make), regression(2), kit.ChunkedForward("encoder", 2), *(each() for each in beside))
    assert said == []


def collecting(entries, use):
    def body(f, x):
        hidden = f(x).tanh()
        if (lists := COLLECTED.get()) is not None:
            lists["hidden"].extend(entries(hidden, lists["hidden"]))
        return hidden.square()

    def step(self, x):
        token = COLLECTED.set(lists := {"hidden": []})
        output = self.encoder(self.encoder(x))
        COLLECTED.reset(token)
        return output + use(lists["hidden"])

    return lambda: Calling(body), step


@pytest.mark.parametrize("chunks", [1, 3, 8])
def test_what_a_context_variable_collects_is_joined_entry_by_entry(chunks):
    def entries(hidden, earlier):
        return [hidden.flatten()] if earlier else [None, hidden]

    assert_exact(*collecting(entries, lambda found: found[1] * found[2].view(8, 4)), chunks=chunks)


def test_a_scalar_that_a_context_variable_collects_is_named():
    with pytest.warns(kit.GradKitWarning, match="averages a scalar"):
        assert_exact(*collecting(lambda hidden, _: [hidden.mean()], sum))


def test_an_entry_for_each_row_stays_one():
    assert_exact(*collecting(lambda hidden, _: hidden.unbind(), lambda found: torch.stack(found[8:])))


def test_a_collected_entry_that_mixes_rows_is_that_of_the_whole_batch():
    with pytest.warns(kit.GradKitWarning, match="cut along dimension 0"):
        assert_exact(*collecting(lambda hidden, _: [hidden.std(0, correction=0)], sum))
