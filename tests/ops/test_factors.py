"""A factor that follows the batch gets a warning, and one that follows a schedule gets none."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F

import lightning_gradkit as kit
from lightning_gradkit.ops.denominator import Doubt
from tests.helpers import Module, fit, pack_warnings
from tests.ops.test_denominator import MEANS, SCALED_SUMS, read_all

SIZES = (4, 4, 3, 2, 5)


def longest(b):
    return int(b.mask.sum(1).max())


FOLLOWERS = {
    "numel, then the count": lambda b: (b.errors * b.mask).mean() * b.mask.numel() / b.mask.sum(),
    "numel over the count": lambda b: (b.errors * b.mask).mean() * (b.mask.numel() / b.mask.sum()),
    "the same in Python": lambda b: (b.errors * b.mask).mean() * (b.mask.numel() / b.mask.sum().item()),
    "over channels": lambda b: F.l1_loss(b.out * b.mask[..., None], b.target) * (1 / b.mask.float().mean()),
    "tokens for each row": lambda b: b.tokens() * b.mask.sum() / len(b.x),
    "rows": lambda b: 0.3 * b.errors.mean() * len(b.x),
    "steps": lambda b: b.errors[:, : longest(b)].mean() * longest(b),
    "rows and their mean length": lambda b: b.masked() / len(b.x) / b.mask.sum(1).double().mean(),
}


@pytest.mark.parametrize("name", FOLLOWERS)
def test_a_factor_that_follows_the_batch_is_doubted_once(name):
    found, _, _ = read_all(FOLLOWERS[name], SIZES)
    assert [each.doubt for each in found].count(Doubt.FACTOR) == 1


@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize(
    "factor_at",
    [
        lambda _: 3.0,
        lambda step: step + 1.0,
        lambda step: (step + 1) / 100,
        lambda step: 5 * 0.99**step,
        lambda step: math.cos(step),
    ],
)
@pytest.mark.parametrize("name", ["labels", "mse", "mask"])
def test_a_schedule_is_not(name, factor_at, kind):
    steps = itertools.count()
    found, _, _ = read_all(lambda b: kind(factor_at(next(steps))) * MEANS[name](b), SIZES)
    assert not any(each.doubt for each in found)


@pytest.mark.parametrize("name", [*MEANS, *SCALED_SUMS])
def test_nor_is_any_loss_that_is_read_exactly(name):
    draw = random.Random(name)
    found, _, _ = read_all({**MEANS, **SCALED_SUMS}[name], [draw.randint(2, 5) for _ in range(4)])
    assert Doubt.FACTOR not in {each.doubt for each in found}


class Padded(Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.using(lambda parameters: torch.optim.SGD(parameters, lr=1.0))

    def loss(self, batch):
        mask = batch != 0
        return (self.weight * batch).mean() * mask.numel() / mask.sum()


BATCHES = [torch.tensor([[1.0, 1.0, 1.0], [1.0, 0.0, 0.0]]), torch.tensor([[6.0]])]


def test_the_run_warns():
    with pack_warnings() as said:
        fit(Padded(), BATCHES, kit.GradientAccumulation(2))
    assert ["changes with the batch" in text for text in said] == [True]


def test_it_warns_of_a_division_by_the_padded_width():
    class ByWidth(Padded):
        def loss(self, batch):
            return (self.weight * batch).sum(1).mean() / batch.size(1)

    with pack_warnings() as said:
        fit(ByWidth(), [torch.ones(2, 7), torch.ones(3, 5)], kit.GradientAccumulation(2))
    assert ["changes with the batch" in text for text in said] == [True]


def test_the_remedy_is_exact_and_is_not_called_wrong():
    fit(model := Padded(), BATCHES, kit.GradientAccumulation(2, weight_by=lambda batch: batch.count_nonzero()))
    assert model.weight.item() == pytest.approx(-2)
