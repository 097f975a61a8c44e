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
