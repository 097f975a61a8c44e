import math

import lightning.pytorch as pl
import pytest
import torch

from lightning_gradkit import GradientAccumulation, GradientGuard, GradientNormClipping, GradKitPrecision, unscaled_grad
from tests.helpers import (
    MemoryLogger,
    Regressor,
    assert_same_training,
    fit,
    in_windows,
    pack_warnings,
    plain_torch,
    regression,
    rows,
    stock_fp16,
    weights,
)
from tests.ranks import on_ranks, parallel, whole_weights


class Shared(Regressor):
    """Matrices and vectors have an optimizer each, as with Muon and AdamW."""

    def __init__(self, faults=None):
        super().__init__()
        self.automatic_optimization, self.faults = False, faults or {}

    def configure_optimizers(self):
        return [torch.optim.SGD([p for p in self.parameters() if p.dim() == dim], 0.1) for dim in (2, 1)]

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        if batch_idx in self.faults:
            self.get_parameter(self.faults[batch_idx][0]).grad.mul_(self.faults[batch_idx][1])
        for optimizer in self.optimizers():
            optimizer.step()


PLUGINS = {"fp32": lambda: None, "fp16": lambda: stock_fp16(256.0), "ours": lambda: GradKitPrecision(init_scale=256)}


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("precision", PLUGINS)
def test_the_norm_is_limited_as_if_there_were_one_optimizer(precision, window):
    batches, model = regression(5, [8, 3, 5, 8, 4]), Shared()
    accumulation = [GradientAccumulation(window)] * (window > 1)
    fit(model, batches, GradientNormClipping(0.1, across_optimizers=True), *accumulation, plugins=PLUGINS[precision]())
    wanted = plain_torch(Regressor(), in_windows(batches, window), max_norm=0.1)
    assert_same_training(weights(model), wanted, Regressor(), 1e-4 if precision == "fp32" else 5e-3)


@pytest.mark.parametrize("arguments", [{"groups": ["first", "last"]}, {"norm_type": "inf"}])
def test_groups_and_other_norms_span_the_optimizers(arguments):
    model, wanted = Shared(), Regressor()
    fit(model, regression(3), GradientNormClipping(0.05, **arguments, across_optimizers=True))
    fit(wanted, regression(3), GradientNormClipping(0.05, **arguments))
    assert_same_training(weights(model), weights(wanted), Regressor())


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_on_several_ranks(kind):
    data = [regression(3, seed=rank) for rank in range(2)]

    def run(rank):
        model = Shared({1: ("last.bias", math.nan)} if rank else {})
        callbacks = GradientNormClipping(0.1, across_optimizers=True), GradientGuard(across_optimizers=True)
        with pack_warnings():
            return whole_weights(fit(model, data[rank], *callbacks, **parallel(kind, model)))

    wanted = plain_torch(Regressor(), [[data[0][i], data[1][i]] for i in (0, 2)], max_norm=0.1)
    for found in on_ranks(2, run):
        assert_same_training(found, wanted, Regressor(), 1e-4)


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("name", ["first.weight", "last.bias"])
@pytest.mark.parametrize("precision", PLUGINS)
def test_all_optimizers_skip_or_none(precision, name, window):
    batches, model = regression(6), Shared({2: (name, math.inf)})
    callbacks = [GradientGuard(across_optimizers=True), *[GradientAccumulation(window)] * (window > 1)]
    with pack_warnings():
        trainer = fit(model, batches, *callbacks, plugins=PLUGINS[precision]())
    wanted = plain_torch(Regressor(), in_windows(batches[:2] + batches[2 + window :], window))
    assert_same_training(weights(model), wanted, Regressor(), 1e-5 if precision == "fp32" else 5e-3)
    assert precision == "fp32" or trainer.precision_plugin.scaler.get_scale() == 128


def test_a_spike_in_the_second_optimizer_holds_back_the_first():
    batches, model, wanted = regression(70), Shared({69: ("last.bias", 1e4)}), Regressor()
    with pack_warnings() as texts:
        fit(model, batches, GradientGuard(spike_sigmas=8, across_optimizers=True))
    fit(wanted, batches[:69])
    assert len(texts) == 1
    assert_same_training(weights(model), weights(wanted), Regressor())


def test_the_default_keeps_its_state_key():
    assert (
        GradientNormClipping(1).state_key == "GradientNormClipping{'groups': None, 'max_norm': 1.0, 'norm_type': 2.0}"
    )
    assert GradientNormClipping(1, across_optimizers=True).state_key != GradientNormClipping(1).state_key


class Pair(pl.LightningModule):
    """One loss and two optimizers. Each weight's gradient is the batch's mean."""

    def __init__(self, assigns=False, overlaps=False):
        super().__init__()
        self.automatic_optimization, self.assigns, self.overlaps = False, assigns, overlaps
        self.one, self.other = (torch.nn.Parameter(torch.zeros(1)) for _ in range(2))

    def configure_optimizers(self):
        return [torch.optim.SGD([self.one], 1.0), torch.optim.SGD([self.other, *[self.one] * self.overlaps], 1.0)]

    def training_step(self, batch):
        self.zero_grad()
        loss = ((self.one + self.other) * batch + 5).mean()
        if self.assigns:
            self.one.grad, self.other.grad = map(torch.clone, unscaled_grad(self, loss, [self.one, self.other]))
        else:
            self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()


@pytest.mark.parametrize("assigns", [False, True])
def test_assigned_gradients_are_clipped_together_in_fp16(assigns):
    model, clipping = Pair(assigns), GradientNormClipping(1.0, across_optimizers=True)
    fit(model, rows(10), clipping, plugins=GradKitPrecision(init_scale=256))
    assert weights(model).norm() == pytest.approx(1, rel=1e-4)


def test_a_weight_in_two_optimizers_gets_the_windows_mean_from_each():
    fit(model := Pair(overlaps=True), rows(1, 9), GradientAccumulation(2))
    assert weights(model).tolist() == [-10, -5]


def test_an_edit_of_a_shared_gradient_between_two_steps_is_kept():
    class Reversing(Pair):
        def training_step(self, batch):
            self.zero_grad()
            self.manual_backward((self.one * batch).mean())
            for optimizer in self.optimizers():
                optimizer.step()
                self.one.grad.mul_(-2)

    fit(model := Reversing(overlaps=True), rows(1, 9), GradientAccumulation(2))
    assert model.one.item() == -5 + 10


@pytest.mark.parametrize(("assigns", "logged"), [(False, [5]), (True, [])])
def test_optimizers_that_share_a_loss_both_log_it(assigns, logged):
    with pack_warnings() as said:
        fit(Pair(assigns), rows(1, 9), GradientAccumulation(2), logger=(logger := MemoryLogger()))
    assert ["its loss can't be read" in text for text in said] == [True] * assigns
    assert [logger.values(f"grad/window_loss/opt{index}") for index in range(2)] == [logged] * 2
