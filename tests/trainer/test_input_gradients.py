"""A step that sets `requires_grad` on its input and differentiates by it, as a physics-informed network does."""

import pytest
import torch

import lightning_gradkit as kit
from tests.diagnosis.marked import dropping, spoiled
from tests.helpers import (
    Regressor,
    assert_same_training,
    fit,
    pack_warnings,
    plain_torch,
    regression,
    short_at,
    weights,
)
from tests.ranks import on_ranks, parallel, whole_weights


class Informed(Regressor):
    def loss(self, batch):
        x, y = batch
        x.requires_grad = True
        out = self(x)
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        return slope.square().mean() + (out - y).square().mean()


class Gathering(Informed):
    def training_step(self, batch):
        self.all_gather(torch.zeros(9))
        return self.loss(batch)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_it_is_split(phase):
    short_at(model := Informed(), {0: phase, 1: phase}, fits=2)
    with pack_warnings() as said:
        fit(model, regression(2), kit.OOMSplit())
    assert all("ran in 4 chunks" in text for text in said)
    assert_same_training(weights(model), plain_torch(Informed(), [[each] for each in regression(2)]), Informed())


def test_it_is_split_by_all_ranks_together():
    def run(rank):
        short_at(model := Gathering(), {1: "forward"} if rank else {}, fits=4)
        with pack_warnings():
            return whole_weights(fit(model, regression(2, seed=rank), kit.OOMSplit(), **parallel("ddp")))

    windows = list(zip(regression(2), regression(2, seed=1), strict=True))
    for found in on_ranks(2, run):
        assert_same_training(found, plain_torch(Informed(), windows), Informed())


def test_its_bad_rows_are_dropped():
    batches, clean = spoiled(regression(2), {1: [3]})
    with pack_warnings():
        fit(model := Informed(), batches, dropping())
    assert_same_training(weights(model), plain_torch(Informed(), [[each] for each in clean]), Informed())
