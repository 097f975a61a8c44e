"""Every way to call backward gives the fp32 gradient under a loss scale."""

import math

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_gradkit import GradientNormClipping, GradKitPrecision, unscaled_grad
from tests.helpers import (
    Applied,
    Given,
    assert_same_training,
    fit,
    rows,
    scale_of,
    scheduler_steps,
    stock_fp16,
    weights,
)


class Manual(pl.LightningModule):
    """Two weights, each with SGD at rate 1, and a `training_step` given as a function."""

    def __init__(self, step, shared=False):
        super().__init__()
        self.automatic_optimization, self.step, self.shared = False, step, shared
        self.a, self.b = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))

    def configure_optimizers(self):
        return [torch.optim.SGD([self.a], lr=1), torch.optim.SGD([self.b, self.a][: 1 + self.shared], lr=1)]

    def training_step(self, batch, batch_idx):
        self.batch_idx = batch_idx
        self.step(self, *self.optimizers())


def one_backward_two_optimizers(self, first, second):
    self.zero_grad()
    self.manual_backward((self.a * self.b).sum() / 8)
    first.step()
    second.step()


def retained_graph(self, first, second):
    self.zero_grad()
    loss = (self.a * self.b).sum() / 16
    self.manual_backward(loss, retain_graph=True)
    self.manual_backward(loss, inputs=[self.b])
    first.step()
    second.step()


def created_graph(self, first, second):
    self.zero_grad()
    self.manual_backward((self.a**2 * self.b).sum() / 16, create_graph=True)
    first.step()
    second.step()


def vector_output(self, first, second):
    self.zero_grad()
    self.manual_backward(self.a * self.b, gradient=torch.tensor([0.125, -0.25]))
    second.step()
    first.step()


def several_steps(self, first, second):
    for _ in range(3):
        first.zero_grad()
        self.manual_backward(self.a.square().sum() / 32)
        first.step()


def one_gradient_stepped_twice(self, first, second):
    first.zero_grad()
    self.manual_backward(self.a.sum() / 32)
    first.step()
    first.step()


def gradient_kept_over_batches(self, first, second):
    first.zero_grad()
    self.manual_backward((self.a.sum() + self.b.sum()) / 32)
    first.step()
    if self.batch_idx % 3 == 2:
        second.step()
        second.zero_grad()


def clipped(self, first, second):
    self.zero_grad()
    self.manual_backward((3 * self.a.sum() + 4 * self.b.sum()) / 8)
    self.clip_gradients(first, 0.125)
    self.clip_gradients(second, 0.25, "value")
    first.step()
    second.step()


def optimizer_without_gradients(self, first, second):
    second.step()
    first.zero_grad()
    self.manual_backward(self.a.sum() / 8)
    first.step()


def closure(self, first, second):
    def evaluate():
        first.zero_grad()
        self.manual_backward(self.a.square().sum() / 16)

    first.step(evaluate)


def penalty(self, first, second):
    self.zero_grad()
    x = torch.ones(2, requires_grad=True)
    (slope,) = unscaled_grad(self, (self.a * x).sum(), x, create_graph=True)
    self.manual_backward(slope.square().sum() / 16)
    first.step()


def gradient_set_by_hand(self, first, second):
    self.a.grad = torch.autograd.grad(self.a.square().sum() / 16, self.a)[0]
    first.step()


def scaler_called_by_hand(self, first, second):
    first.zero_grad()
    loss = self.a.sum() / 8
    (self.trainer.scaler.scale(loss) if self.trainer.scaler else loss).backward()
    first.step()


FORMS = [
    one_backward_two_optimizers,
    retained_graph,
    created_graph,
    vector_output,
    several_steps,
    one_gradient_stepped_twice,
    gradient_kept_over_batches,
    clipped,
    optimizer_without_gradients,
    closure,
    penalty,
    gradient_set_by_hand,
    scaler_called_by_hand,
]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("16-mixed", 1e-6), ("16-true", 5e-3), ("bf16-true", 3e-2)])
@pytest.mark.parametrize("step", FORMS)
def test_every_form_of_backward_equals_fp32_while_the_scale_moves(step, precision, tolerance, shared):
    model, wanted = Manual(step, shared), Manual(step, shared)
    trainer = fit(model, rows(*[0] * 6), plugins=GradKitPrecision(precision, 2, growth_interval=1, max_scale=1024))
    fit(wanted, rows(*[0] * 6))
    assert_same_training(weights(model), weights(wanted), Manual(step), tolerance)
    assert trainer.scaler is None or scale_of(trainer) >= 64


def test_one_overflow_of_a_shared_backward_halves_the_scale_once():
    def step(self, first, second):
        self.zero_grad()
        self.manual_backward((self.a.sum() + self.b.sum()) * math.inf)
        first.step()
        second.step()

    assert scale_of(fit(Manual(step), rows(0), plugins=GradKitPrecision(init_scale=8))) == 4


def test_an_overridden_backward_and_a_none_step():
    class Doubling(Given):
        def training_step(self, batch):
            return None if batch.sum() < 0 else self.loss(batch)

        def backward(self, loss):
            (2 * loss).backward()

    applied = Applied()
    trainer = fit(Doubling().using(scheduled=True), rows(-1, 1, -1, 3), applied, plugins=GradKitPrecision())
    assert applied.values == [2, 6]
    assert scheduler_steps(trainer) == 2


def test_unscaled_grad_keeps_what_fp16_would_flush_to_zero():
    def step(self, *_):
        x = torch.ones(1, 2, requires_grad=True)
        output = (x @ self.a.view(2, 1)).float().sum() * 1e-9
        self.plain = torch.autograd.grad(output, x, retain_graph=True)[0]
        self.found = unscaled_grad(self, output, x)[0]

    fit(model := Manual(step), rows(0), plugins=GradKitPrecision())
    assert not model.plain.any()
    assert model.found.view(-1).tolist() == pytest.approx([1e-9] * 2, rel=1e-3)


class ClipsEachMicroBatch(Given):
    def on_after_backward(self):
        if isinstance(self.trainer.precision_plugin, GradKitPrecision):
            self.clip_gradients(self.optimizers(), 100.0)
        elif self.trainer.fit_loop.epoch_loop.batch_idx == 0:
            self.trainer.scaler.unscale_(self.trainer.optimizers[0])


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_unscaling_in_mid_window_is_right_or_refused(precision):
    applied = Applied()
    fit(
        ClipsEachMicroBatch(),
        rows(1, 3, 2, 4),
        applied,
        plugins=GradKitPrecision(precision, 256),
        accumulate_grad_batches=2,
    )
    assert applied.values == [2, 3]
    with pytest.raises(RuntimeError, match="already been called"):
        fit(ClipsEachMicroBatch(), rows(1, 3), GradientNormClipping(9), plugins=stock_fp16(), accumulate_grad_batches=2)
