"""A `training_step` that freezes a layer once and for all, or leaves odd tensors behind, and is cut short."""

from enum import Enum

import pytest
import torch

import lightning_gradkit as kit
from tests.helpers import Regressor, assert_same_training, fit, regression, short_at, weights

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")

Phase = Enum("Phase", ["WARMUP", "MAIN"])


class Phased(Regressor):
    def __init__(self, first, second):
        super().__init__()
        self.phase, self.phases = first, (first, second)

    def training_step(self, batch, index):
        if index == 1 and self.phase == self.phases[0]:
            self.phase = self.phases[1]
            self.first.requires_grad_(False)
        return self.loss(batch)


def split_as_it_freezes(phases):
    model = Phased(*phases)
    short_at(model, {1: "forward"}, fits=4)
    return fit(model, regression(4), kit.OOMSplit()).lightning_module


@pytest.mark.parametrize("phases", [(False, True), ("warmup", "main"), (None, "main"), tuple(Phase)], ids=str)
def test_a_layer_that_is_frozen_with_a_new_phase_stays_so(phases):
    with pytest.warns(kit.GradKitWarning, match="had set `phase`.*The layer stays so"):
        model = split_as_it_freezes(phases)
    wanted = fit(Phased(*phases), regression(4)).lightning_module
    assert_same_training(weights(model), weights(wanted), Regressor())


def test_a_phase_that_could_be_a_counter_gets_a_warning():
    with pytest.warns(kit.GradKitWarning, match="had set `phase`.*That has been undone"):
        model = split_as_it_freezes((1, 2))
    assert model.first.weight.requires_grad


def test_a_tensor_that_vmap_leaves_in_an_attribute_does_no_harm():
    class Mapped(Regressor):
        def forward(self, x):
            self.last_input = x
            return super().forward(x)

        def loss(self, batch):
            return (torch.func.vmap(self)(batch[0]) - batch[1]).square().mean()

    model = fit(Mapped(), regression(3), kit.OOMSplit(), kit.GradientGuard()).lightning_module
    assert weights(model).equal(weights(fit(Mapped(), regression(3)).lightning_module))
