"""Each verdict is held against the gradient itself, as in `test_pooling`."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_gradkit import GradientAccumulation
from lightning_gradkit.ops.coupling import PAIRS, POOLED, coupling, needs_other_rows
from tests.helpers import Regressor, fit, pack_warnings, regression

STEPS, CLASSES = 4, 3


def errors(out, y):
    return F.cross_entropy(out.transpose(1, 2), y.argmax(-1), reduction="none")


def cox(out, y, total):
    risks = out[:, 0, 0][y[:, 0, 0].argsort()]
    return -(risks - total(risks)).mean()


def in_pairs(x):
    return x[:, 0, 0, None] - x[:, 0, 0]


def in_place(scores, step=1):
    return F.cross_entropy(scores, torch.arange(len(scores)) * step)


def balance(logits, dims):
    return CLASSES * (F.one_hot(logits.argmax(-1), CLASSES).double().mean(dims) * logits.softmax(-1).mean(dims)).sum()


# Each takes outputs and targets of shape (rows, steps, classes).
LOSSES = {
    "the hardest of the batch": lambda out, y: errors(out, y).flatten().topk(len(y)).values.mean(),
    "the hardest by a sort": lambda out, y: errors(out, y).reshape(-1).sort(descending=True)[0][: len(y)].mean(),
    "cox": lambda out, y: cox(out, y, lambda risks: risks.logcumsumexp(0)),
    "cox by hand": lambda out, y: cox(out, y, lambda risks: risks.exp().cumsum(-1).log()),
    "a list": lambda out, y: -(out[:, 0, 0].log_softmax(0) * y[:, 0, 0]).mean(),
    "pairs": lambda out, y: F.binary_cross_entropy_with_logits(in_pairs(out), (in_pairs(y) > 0).double()),
    "pairs with a margin": lambda out, y: (1 - in_pairs(out) * in_pairs(y).sign()).relu().mean(),
    "balanced experts": lambda out, y: errors(out, y).mean() + 0.01 * balance(out, (0, 1)),
    "balanced experts of flat tokens": lambda out, y: errors(out, y).mean() + balance(out.flatten(0, 1), 0),
    "cosines": lambda out, y: in_place(F.cosine_similarity(out[:, None, 0], out[None, :, 1], dim=-1) / 0.1),
    "cosines straight from a layer": lambda out, y: in_place(
        F.cosine_similarity(out.sum(1)[:, None], y[None, :, 0], -1)
    ),
    "an einsum": lambda out, y: in_place(torch.einsum("id,jd->ij", out[:, 0], out[:, 1])),
    "an einsum without labels": lambda out, y: torch.einsum("id,jd->ij", out[:, 0], out[:, 1]).logsumexp(1).mean(),
    "attention in a loop": lambda out, y: sum((x @ x.mT).softmax(-1)[..., 0].mean() for x in out.split(1)) / len(y),
    "an einsum in each row": lambda out, y: torch.einsum("id,id->i", out[:, 0], out[:, 1]).sigmoid().mean(),
    "a frozen tower": lambda out, y: in_place(out[:, 0] @ y[:, 0].T),
    "hard negatives": lambda out, y: in_place(out[:, 0] @ out[:, 1:3].flatten(0, 1).T, 2),
    "cross entropy": lambda out, y: F.cross_entropy(out.flatten(0, 1), y.argmax(-1).flatten()),
    "the hardest of each row": lambda out, y: errors(out, y).topk(2).values.mean(),
    "the hardest in a loop": lambda out, y: sum(row.topk(2).values.mean() for row in errors(out, y)) / len(y),
    "a list in each row": lambda out, y: -(out[..., 0].log_softmax(1) * y[..., 0]).mean(),
    "running sums in each row": lambda out, y: (out.softmax(-1).cumsum(-1) - y.cumsum(-1)).square().mean(),
    "pairs in each row": lambda out, y: (out[..., 0, None] - out[:, None, :, 0]).sigmoid().mul(y[..., :1]).mean(),
    "a preference": lambda out, y: -F.logsigmoid(out[:, 0, 0] - out[:, 1, 0]).mean(),
    "experts balanced in each row": lambda out, y: balance(out, 1) / len(y),
    "an expected cost": lambda out, y: (out.softmax(-1) * torch.arange(CLASSES)).mean(),
}


@pytest.mark.parametrize("rows", [2, CLASSES, STEPS, 7])
@pytest.mark.parametrize("name", LOSSES)
def test_the_verdict_is_the_truth(name, rows):
    model, loss_of = nn.Linear(2, CLASSES).double(), LOSSES[name]
    x, y = torch.randn(2 * rows, STEPS, 2).double(), torch.rand(2 * rows, STEPS, CLASSES).double()
    x[rows:] *= 5  # so that the halves differ in how hard they are
    halves = [loss_of(model(a), b) for a, b in zip(x.chunk(2), y.chunk(2), strict=True)]
    verdict = needs_other_rows(halves[0], rows) is not None
    parts, whole = (torch.autograd.grad(loss, model.weight)[0] for loss in (sum(halves) / 2, loss_of(model(x), y)))
    assert verdict != torch.allclose(parts, whole, rtol=1e-9, atol=1e-12)


def test_a_lone_row_that_is_set_against_itself_is_contrastive():
    out = nn.Linear(2, 3)(torch.ones(1, 2))
    assert "contrastive" in needs_other_rows(in_place(out @ out.T), 1)


def test_so_is_one_whose_einsum_leaves_no_negatives_but_not_its_own_dot_product():
    out = nn.Linear(2, 3)(torch.ones(1, 2))
    table = torch.einsum("id,jd->ij", out, out)
    assert coupling(table[~torch.eye(1, dtype=torch.bool)].sum() - table.mean(), single_row=True) == PAIRS
    assert coupling(torch.einsum("id,id->i", out, out).mean(), single_row=True) is None


@pytest.mark.parametrize(
    "other", [lambda out: out.square().sum() / 1, lambda out: torch.stack([out.abs().mean()]).sum()]
)
def test_a_term_that_may_be_a_loop_of_one_row_excuses_no_other(other):
    out = nn.Linear(2, 3)(torch.ones(1, 4, 2)).sigmoid()
    dice = (out.square().sum((0, 1)) / out.sum((0, 1))).mean()
    assert coupling(dice + other(out), single_row=True) == POOLED
    assert coupling(other(out), single_row=True) is None


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [1, 2, 4])
def test_classes_that_happen_to_be_in_order_are_not(rows, bias):
    assert needs_other_rows(in_place(nn.Linear(2, 4, bias)(torch.ones(rows, 2)) / 2), rows) is None


@pytest.mark.parametrize("sizes", [[8] * 4, [1, 1, 6, 4]])
def test_accumulation_says_so_once(sizes):
    class Mining(Regressor):
        def loss(self, batch):
            return (self(batch[0]) - batch[1]).square().flatten().topk(2).values.mean()

    with pack_warnings() as said:
        fit(Mining(), regression(0, sizes), GradientAccumulation(2))
    assert ["hard-example mining" in text for text in said] == [True]
