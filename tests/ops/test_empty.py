"""A loss of exactly 0 may have counted something."""

import pytest
import torch
from torch import nn

import lightning_gradkit as kit
from lightning_gradkit.ops.denominator import DenominatorReader, Doubt
from tests.helpers import Module, fit, out_of_memory, pack_warnings, sgd

REWARDS = torch.tensor([0.0, 0, 4, 0, 0, 8, 0, 0], dtype=torch.float64)


class Rewarded(Module):
    def __init__(self, fits=8):
        super().__init__()
        self.weight, self.fits = nn.Parameter(torch.ones((), dtype=torch.float64)), fits
        self.using(sgd(1.0))

    def loss(self, batch):
        if len(batch) > self.fits:
            raise out_of_memory()
        return (self.weight * batch).sum() / len(batch)


class AtItsStart(Rewarded):
    """Its loss is 0 and its gradient is not, as a policy's ratio to itself gives."""

    def loss(self, batch):
        return ((self.weight - self.weight.detach()) * (batch + 1)).sum() / len(batch)


@pytest.mark.parametrize("sizes", [[1] * 8, [7, 1], [1, 3, 1, 3]])
@pytest.mark.parametrize(("make", "gradient"), [(Rewarded, 1.5), (AtItsStart, 2.5)])
def test_a_row_with_a_loss_of_zero_counts_in_a_window(make, gradient, sizes):
    with pack_warnings() as said:
        fit(model := make(), list(REWARDS.split(sizes)), kit.GradientAccumulation(len(sizes)))
    assert len(said) == (sizes[0] == 1)
    assert model.weight.item() == pytest.approx(1 - gradient)


def test_and_in_a_split():
    with pack_warnings():
        fit(model := Rewarded(fits=1), [REWARDS], kit.OOMSplit())
    assert model.weight.item() == pytest.approx(1 - 1.5)


def read(batches):
    """Each is the number of rows, the value of their sum, and its divisor."""
    reader, weight = DenominatorReader(), torch.ones((), requires_grad=True)
    found = [reader.read((weight * torch.full((rows, 2), value)).sum() / by, rows) for rows, value, by in batches]
    return [each.count for each in found], {each.doubt for each in found} - {None}


def test_a_python_count_of_items_is_empty_at_its_guard():
    assert read([(1, 1.0, 5), (1, 0.0, 1)]) == ([5, 0], set())
    assert read([(4, 1.0, 4), (4, 0.0, 1)]) == ([4, 0], set())


def test_nor_is_a_small_sum_of_weights():
    assert read([(1, 1.0, torch.tensor(2.0)), (1, 0.0, torch.tensor(0.25))]) == ([2, 0.25], set())


def test_a_tensor_that_has_always_been_one_is_doubted():
    one = torch.tensor(1.0)
    assert read([(1, 1.0, one), (1, 0.0, one)]) == ([1, 0], {Doubt.EMPTY})
    assert read([(1, 0.0, one), (1, 1.0, 5 * one), (1, 0.0, one)]) == ([0, 5, 0], set())


def test_a_python_number_that_has_always_been_one_is_doubted():
    assert read([(1, 1.0, 1), (1, 0.0, 1)]) == ([1, 1], {Doubt.ZERO})
    assert read([(4, 1.0, 1), (4, 0.0, 1)]) == ([1, 0], {Doubt.EMPTY})
