"""Each verdict is held against the gradient itself: does the mean over two halves give that of the whole batch?"""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_gradkit import GradientAccumulation
from lightning_gradkit.ops.pooling import bends_pooled_rows
from tests.helpers import Regressor, fit, pack_warnings, regression

CLASSES = 3


def dice(p, y, dims=None):
    return 1 - (2 * (p * y).sum(dims) + 1) / ((p + y).sum(dims) + 1).clamp_min(1e-7)


def correlation(p, y):
    p, y = p - p.mean(), y - y.mean()
    return (p * y).sum() / (p.square().sum().sqrt() * y.square().sum().sqrt())


def over_their_sum(x):
    return (x.square() / x.sum()).mean()


def masks(y):
    return [(y > 0.3) & row.view(-1, 1, 1, 1) for row in torch.eye(len(y), dtype=torch.bool)]


def placed(x):
    out, is_finite = torch.zeros_like(x), x.isfinite()
    out[is_finite] = x[is_finite]
    return out


def by_class(x):
    return x.transpose(0, 1).flatten(1)


# Each takes predictions and targets of shape (rows, classes, 4, 4), and the model.
LOSSES = {
    "dice over the batch": lambda p, y, m: dice(p, y),
    "flattened dice": lambda p, y, m: dice(p.view(-1), y.view(-1)),
    "dice by class": lambda p, y, m: dice(p, y, (0, 2, 3)).mean(),
    "dice by present class": lambda p, y, m: (dice(p, y, (0, 2, 3)) * (y.sum((0, 2, 3)) > 0)).mean(),
    "dice in a loop over classes": lambda p, y, m: sum(dice(p[:, c], y[:, c]) for c in range(CLASSES)) / CLASSES,
    "log dice beside cross entropy": lambda p, y, m: F.binary_cross_entropy(p, y) + dice(p, y).log(),
    "rmse": lambda p, y, m: (F.mse_loss(p, y) + 1e-8).sqrt(),
    "rmse by class": lambda p, y, m: (p - y).square().mean((0, 2, 3)).sqrt().mean(),
    "norm of the residual": lambda p, y, m: (p - y).norm(),
    "correlation": lambda p, y, m: correlation(p, y),
    "matched means": lambda p, y, m: (p.mean((0, 2, 3)) - y.mean((0, 2, 3))).square().sum(),
    "matched features": lambda p, y, m: F.mse_loss(p.mean((0, 2, 3)), y.mean((0, 2, 3))) if len(p) > 1 else p.norm(),
    "mse of each row's means": lambda p, y, m: F.mse_loss(p.mean((2, 3)), y.mean((2, 3))),
    "over a root of the masked sum": lambda p, y, m: (p[y > 0.3] / p[y > 0.3].sum().sqrt()).mean(),
    "over the sum of a masked class": lambda p, y, m: over_their_sum(p.movedim(1, -1)[y[:, 0] > 0.3][:, 0]),
    "rmse that is written into place": lambda p, y, m: placed((p - y).square().mean((0, 2, 3)).sqrt()).mean(),
    "a root of each row's masked sum": lambda p, y, m: (
        sum(p[i][y[i] > 0.3].sum().sqrt() for i in range(len(p))) / len(p)
    ),
    "norms of rows that are masked out": lambda p, y, m: torch.stack([p[each].norm() for each in masks(y)]).mean(),
    "an L1 norm over its size": lambda p, y, m: (p - y).norm(p=1) / p.numel(),
    "a squared norm over its size": lambda p, y, m: (p - y).norm().square() / p.numel(),
    "a root of an L1 norm": lambda p, y, m: (p - y).norm(p=1).sqrt(),
    "product of losses": lambda p, y, m: F.mse_loss(p, y) * F.l1_loss(p, y),
    "mse": lambda p, y, m: F.mse_loss(p, y),
    "dice by row": lambda p, y, m: dice(p, y, (1, 2, 3)).mean(),
    "dice by flattened row": lambda p, y, m: dice(p.flatten(1), y.flatten(1), 1).mean(),
    "dice by row and class": lambda p, y, m: dice(p, y, (2, 3)).mean(),
    "dice of rows folded with classes": lambda p, y, m: dice(p.view(-1, 16), y.view(-1, 16), -1).mean(),
    "dice in a loop over rows": lambda p, y, m: sum(dice(p[i], y[i]) for i in range(len(p))) / len(p),
    "dice in a zip of rows": lambda p, y, m: torch.stack([dice(a, b) for a, b in zip(p, y, strict=True)]).mean(),
    "rmse by row": lambda p, y, m: (p - y).square().mean((1, 2, 3)).sqrt().mean(),
    "norm by row": lambda p, y, m: (p - y).flatten(1).norm(dim=1).mean(),
    "an ensemble's mean": lambda p, y, m: (torch.stack([p, p * p]).mean(0) - y).square().mean(),
    "a learned weight": lambda p, y, m: F.mse_loss(p, y) * m.bias[0].exp() + p.mean() / m.bias[1].square(),
    "a penalty": lambda p, y, m: F.mse_loss(p, y) + m.weight.norm() + m.weight.square().sum().sqrt(),
}


def verdict_and_truth(loss_of, rows):
    model = nn.Conv2d(2, CLASSES, 1).double()
    x, y = torch.randn(2 * rows, 2, 4, 4).double(), torch.rand(2 * rows, CLASSES, 4, 4).double()
    halves = [loss_of(model(a).sigmoid(), b, model) for a, b in zip(x.chunk(2), y.chunk(2), strict=True)]
    verdict = bends_pooled_rows(halves[0], rows)
    losses = sum(halves) / 2, loss_of(model(x).sigmoid(), y, model)
    parts, whole = (torch.autograd.grad(loss, model.weight)[0] for loss in losses)
    return verdict, not torch.allclose(parts, whole, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("rows", [1, 2, CLASSES, 4, 5])
@pytest.mark.parametrize("name", LOSSES)
def test_the_verdict_is_the_truth(name, rows):
    verdict, truth = verdict_and_truth(LOSSES[name], rows)
    assert verdict == truth


def test_classes_may_come_first():
    assert verdict_and_truth(lambda p, y, m: dice(by_class(p), by_class(y), 1).mean(), 2) == (True, True)


@pytest.mark.parametrize(("dim", "count"), [(0, 1), (1, 0)])
def test_accumulation_says_so_once(dim, count):
    class Overlap(Regressor):
        def loss(self, batch):
            return dice(self(batch[0]).sigmoid(), batch[1].sigmoid(), dim).mean()

    with pack_warnings() as found:
        fit(Overlap(), regression(4), GradientAccumulation(2))
    assert sum("as Dice and RMSE do" in message for message in found) == count
    assert count or not found
