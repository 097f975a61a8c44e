"""Layers whose backward pass runs passes of its own, as adjoint methods and reversible layers do."""

import pytest
import torch
from torch.nn import functional as F

import lightning_gradkit as kit
from tests.helpers import (
    MemoryLogger,
    Regressor,
    Shortage,
    assert_same_training,
    fit,
    in_windows,
    plain_torch,
    regression,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, x, *parameters):
        ctx.layer, ctx.parameters = layer, parameters
        ctx.save_for_backward(x)
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            y = ctx.layer(x)
        if not ctx.parameters:
            y.backward(gradient)
            return None, x.grad
        # A solver also tries steps that it then rejects.
        torch.autograd.grad(y, ctx.parameters, torch.ones_like(y), retain_graph=True)
        return None, *torch.autograd.grad(y, [x, *ctx.parameters], gradient)


class Nested(Regressor):
    def __init__(self, kind, coupled=False):
        super().__init__()
        self.kind, self.coupled = kind, coupled

    def loss(self, batch):
        def layer(x):
            return self.middle(x - x.mean(0) * self.coupled)

        parameters = self.middle.parameters() if self.kind == "adjoint" else ()
        hidden = Recomputed.apply(layer, self.first(batch[0]).tanh(), *parameters)
        return F.mse_loss(self.last(hidden.tanh()), batch[1])


def short(model):
    Shortage(model, model.first, lambda _, size: size > 4 and "forward")
    return model


KINDS = ["adjoint", "reversible"]


@pytest.mark.parametrize("kind", KINDS)
def test_an_exact_split_raises_no_alarm(kind):
    fit(model := short(Nested(kind)), batches := regression(2), kit.OOMSplit(on_inexact="raise"))
    assert_same_training(weights(model), plain_torch(Regressor(), in_windows(batches, 1)), Regressor())


@pytest.mark.parametrize("kind", KINDS)
def test_an_inexact_one_does(kind):
    with pytest.raises(RuntimeError, match="rows affect each other"):
        fit(short(Nested(kind, coupled=True)), regression(1), kit.OOMSplit(on_inexact="raise"))


class ByHand(Regressor):
    def backward(self, loss):
        for parameter, gradient in zip(self.parameters(), torch.autograd.grad(loss, self.parameters()), strict=True):
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient


@pytest.mark.parametrize("kind", [*KINDS, "by hand"])
def test_the_noise_scale_is_that_of_the_plain_model(kind):
    def scales(model):
        batches = [(x, y + 1) for x, y in regression(8)]
        fit(model, batches, kit.GradientNoiseScale(1), accumulate_grad_batches=4, logger=(logger := MemoryLogger()))
        return logger.values("grad/noise_scale")

    assert len(wanted := scales(Regressor())) == 2
    assert scales(Nested(kind) if kind in KINDS else ByHand()) == pytest.approx(wanted, rel=1e-4)
