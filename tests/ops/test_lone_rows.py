"""A batch that is split into single rows, whose reductions over the rows have nothing to reduce."""

import pytest
import torch

import lightning_gradkit as kit
from tests.callbacks.losses import WIDTH, Net, assert_exact, batch_of, big_batch, run
from tests.helpers import relative_error


def dice(e):
    return (e.sigmoid().sum((0, 1)) / (e.sum((0, 1)) + 1)).mean()


PLAIN_SUMS = {
    "first": lambda e: e.sum(0).mean(),
    "kept": lambda e: e.sum(0, keepdim=True).mean(),
    "scaled": lambda e: (2 * e.sum(0)).mean(),
    "sliced": lambda e: e.sum(0)[1:].mean(),
    "after another": lambda e: e.sum(-1).sum(0).mean(),
}
HIDDEN_MEANS = {
    "a factor": lambda e: (1 / len(e)) * e.sum(0).mean(),
    "divided first": lambda e: (e / len(e)).sum(0).mean(),
}
SUMS = {
    **PLAIN_SUMS,
    "a column with time first": lambda e: e[..., 0].T.sum(1).mean(),
    "time first": lambda e: e.transpose(0, 1).sum(1).mean(),
    "before another": lambda e: e.sum(0).sum(-1).mean(),
    "before a mean": lambda e: e.sum(0).mean(-1).mean() / 2,
    "one output": lambda e: e[:, 0, :1].sum(0).mean(),
    "one value": lambda e: e[:, 0, 0].sum(0).mean(),
    "flattened": lambda e: e.flatten(0, 1).sum(0).mean(),
    "a loop": lambda e: torch.stack([row[:, 0] for row in e]).sum(0).mean(),
    "einsum": lambda e: torch.einsum("btc->tc", e).mean(),
}
POOLED = {
    "a root for each column": lambda e: e.mean(0).sqrt().mean(),
    "dice": dice,
    "dice of one channel": lambda e: dice(e[..., :1]),
    "dice of all values": lambda e: e.sigmoid().sum() / (e.sum() + 1),
    "a ratio of norms": lambda e: (e - 1).norm() / e.norm(),
    "over a root of the masked sum": lambda e: (e[e > 0.01] / e[e > 0.01].sum().sqrt()).mean(),
    "squared means": lambda e: (e.mean(0) - 1).pow(2).mean(),
}
MEANS = {
    "features": lambda e: e.sum(-1).mean(),
    "one feature": lambda e: e[:, 0, :1].sum(-1).mean(),
    "time first": lambda e: e[..., 0].T.sum(0).mean(),
    "features of tokens": lambda e: e.flatten(0, 1).sum(-1).mean(),
    "heads": lambda e: torch.stack([e.flatten(), e.flatten().sqrt()]).sum(0).mean(),
    "an ensemble of one": lambda e: torch.stack([e]).mean(0).pow(2).mean(),
    "a loop": lambda e: torch.stack([row.sum(0).mean() for row in e]).mean(),
    "a loop over one channel": lambda e: torch.stack([row.mean(0).sqrt().mean() for row in e[:, :1]]).mean(),
    "over the rows": lambda e: e.sum(0).mean() / len(e),
    "over the rows, inside": lambda e: (e.sum(0) / len(e)).mean(),
    "a gathered column": lambda e: e.flatten(0, 1).gather(1, e.argmax(-1).view(-1, 1)).sum(1).mean(),
    "weighted heads": lambda e: (torch.stack([e.flatten()] * 2) * torch.tensor([[1], [0.4]])).sum(0).mean(),
    "one importance sample": lambda e: (e.flatten(0, 1) - torch.ones(1, 1, 1)).sum(-1).logsumexp(0).mean(),
    "one term": lambda e: torch.stack([e.mean()]).sum(0),
    "dice in a loop": lambda e: torch.stack([dice(row) for row in e.split(1)]).mean(),
    "dice of slices": lambda e: sum(dice(e[i : i + 1]) for i in range(len(e))) / len(e),
    "a root of each row's sum": lambda e: torch.stack([row.sum().sqrt() for row in e]).mean(),
    "columns' means": lambda e: e.mean(0).sum(),
    "dice of each row": lambda e: (e.sigmoid().sum(1) / (e.sum(1) + 1)).mean(),
}


def net(reduce, fits=1):
    return Net(lambda out, _: reduce(out.square()), fits)


def rows(count=4):
    return [batch_of(*[WIDTH] * count)]


@pytest.mark.parametrize("name", HIDDEN_MEANS)
def test_a_sum_whose_count_is_hidden_is_taken_for_a_mean(name):
    model = net(HIDDEN_MEANS[name])
    (gradient,), _, said = run(model, rows(), kit.OOMSplit())
    assert relative_error(gradient, big_batch(model, rows())[0]) < 1e-5
    assert ["a sum or a mean" in text for text in said] == [True]
    assert_exact(model, rows(), kit.OOMSplit(loss_reduction="mean"))


@pytest.mark.parametrize("name", PLAIN_SUMS)
def test_a_single_row_beside_larger_chunks_is_no_new_mean(name):
    assert_exact(net(PLAIN_SUMS[name], fits=2), rows(5), kit.OOMSplit())


@pytest.mark.parametrize("weight_by", [None, "samples"])
@pytest.mark.parametrize("name", SUMS)
def test_a_sum_that_may_run_over_the_rows_gets_a_warning_whose_remedy_works(name, weight_by):
    model, others = net(SUMS[name]), [kit.GradientAccumulation(1, weight_by=weight_by)] if weight_by else []
    assert any("loss_reduction='sum'" in text for text in run(model, rows(), kit.OOMSplit(), *others)[2])
    assert_exact(model, rows(), kit.OOMSplit(loss_reduction="sum"))


@pytest.mark.parametrize("name", POOLED)
def test_a_loss_that_bends_what_it_has_pooled_is_inexact(name):
    with pytest.raises(RuntimeError, match="as Dice and RMSE do"):
        run(net(POOLED[name]), rows(), kit.OOMSplit(on_inexact="raise"))


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_over_rows_is_exact_and_silent(name):
    assert_exact(net(MEANS[name]), rows(), kit.OOMSplit(on_inexact="raise"))
