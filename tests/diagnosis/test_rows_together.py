"""Rows that are good or bad only with regard to the others of their batch."""

import math

import pytest
import torch
from torch.nn import functional as F

from tests.diagnosis.marked import dropping, lines, spoiled
from tests.helpers import Regressor, fit, pack_warnings, regression, weights


class TwoHeads(Regressor):
    """The second head has a label where the target is over 1."""

    def loss(self, batch):
        out, y = self(batch[0]), batch[1]
        return F.mse_loss(out, y) + F.cross_entropy(out, torch.where(y[:, 0] > 1, 1, -100))


@pytest.mark.parametrize("size", [1, 4])
def test_rows_without_a_label_for_one_head_are_not_bad(size):
    batches, model, stock = regression(12, size), TwoHeads(), TwoHeads()
    assert 0 < sum(stock.loss(batch).isnan() for batch in batches) < 12
    fit(model, batches, dropping(), accumulate_grad_batches=4)
    fit(stock, batches, accumulate_grad_batches=4)
    torch.testing.assert_close(weights(model), weights(stock))


def test_a_bad_row_among_them_is_still_found():
    batches, clean = spoiled([(x, y.clamp(max=0)) for x, y in regression(2, 4)], {1: [2]})
    with pack_warnings():
        fit(model := TwoHeads(), batches, dropping())
    fit(stock := TwoHeads(), clean)
    assert [(line["batch_index"], line["row"]) for line in lines()] == [(1, 2)]
    torch.testing.assert_close(weights(model), weights(stock))


@pytest.mark.parametrize("halves", [lambda out: out.chunk(2), lambda out: (out[::2], out[1::2])])
def test_rows_that_are_paired_by_their_place_are_not_dropped(halves):
    class Preferring(Regressor):
        def loss(self, batch):
            chosen, rejected = halves(self(batch[0]))
            return -F.logsigmoid(chosen - rejected).mean()

    batches = regression(2)
    batches[0][0][[1, 2]] = math.nan
    with pack_warnings() as said:
        fit(model := Preferring(), batches, dropping())
    fit(stock := Preferring(), batches[1:])
    assert "halves of its batch" in said[0]
    assert torch.equal(weights(model), weights(stock))


def of_each_task(out, tasks):
    members = F.one_hot(tasks, 4).float()
    return ((out[:, :1].square() * members).sum(0) / members.sum(0)).mean()


def to_its_class(out, classes):
    others = (classes[:, None] == classes).float() - torch.eye(len(out))
    return ((out @ out.T * others).sum(1) / others.sum(1)).mean()


@pytest.mark.parametrize(("loss", "size"), [(of_each_task, 8), (to_its_class, 16), (to_its_class, 32)])
@pytest.mark.parametrize("seed", range(3))
def test_a_row_that_fails_only_among_few_is_not_dropped(loss, size, seed):
    class Normalising(Regressor):
        def loss(self, batch):
            return loss(self(batch[0] / batch[0].norm(dim=1, keepdim=True)), batch[1])

    generator = torch.Generator().manual_seed(seed)
    batches = [(x, torch.randperm(size, generator=generator) % 4) for x, _ in regression(4, size, seed)]
    batches[0][0][3] = 0
    with pack_warnings():
        fit(Normalising(), batches, dropping(), accumulate_grad_batches=4)
    assert [(line["batch_index"], line["row"]) for line in lines()] == [(0, 3)]


@pytest.mark.parametrize("spoilt", [[], [5]])
@pytest.mark.parametrize("seed", range(4))
def test_a_row_with_no_second_of_its_class_is_dropped(seed, spoilt):
    class Contrasting(Regressor):
        def loss(self, batch):
            return to_its_class(self(batch[0]), batch[1])

    x, classes = regression(1, 32, seed)[0][0], torch.randint(14, (32,), generator=torch.Generator().manual_seed(seed))
    x[spoilt] = math.nan
    kept = x.isfinite().all(1)
    kept &= classes[kept].bincount(minlength=14)[classes] > 1
    with pack_warnings():
        fit(model := Contrasting(), [(x, classes)], dropping())
    fit(stock := Contrasting(), [(x[kept], classes[kept])])
    assert [line["row"] for line in lines()] == (~kept).nonzero().flatten().tolist() != []
    torch.testing.assert_close(weights(model), weights(stock))


@pytest.mark.parametrize("spoilt", [5, 16])
def test_the_other_row_of_a_pair_goes_with_a_bad_one(spoilt):
    model, (x, _) = Regressor(), regression(1, 32)[0]
    model.loss = lambda batch: to_its_class(model(batch[0]), batch[1])
    x[spoilt] = math.nan
    with pack_warnings():
        fit(model, [(x, torch.arange(32) % 16)], dropping())
    assert [line["row"] for line in lines()] == [spoilt % 16, spoilt % 16 + 16]


@pytest.mark.parametrize("size", [2, 4])
def test_a_small_batch_may_be_wholly_bad_in_two_ways(size):
    class Normalising(Regressor):
        def loss(self, batch):
            return super().loss((batch[0] / batch[0].norm(dim=1, keepdim=True), batch[1]))

    batches = regression(4, size)
    batches[0][0][0], batches[0][0][1:] = 0, torch.nan
    with pack_warnings():
        fit(model := Normalising(), batches, dropping(), accumulate_grad_batches=4)
    fit(stock := Normalising(), batches[1:], accumulate_grad_batches=3)
    assert [(line["batch_index"], line["row"]) for line in lines()] == [(0, row) for row in range(size)]
    torch.testing.assert_close(weights(model), weights(stock))
