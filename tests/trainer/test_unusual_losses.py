"""Losses whose gradient, or whose count, takes another way than the graph shows."""

import pytest
import torch
from torch.nn import functional as F

import lightning_gradkit as kit
from tests.helpers import (
    Regressor,
    Shortage,
    assert_same_training,
    fit,
    in_windows,
    pack_warnings,
    plain_torch,
    regression,
    relative_error,
    weights,
)
from tests.ranks import on_ranks, parallel


def said_by(model, batches, *callbacks, fits=None, **options):
    if fits:
        Shortage(model, model.first, lambda _, size: size > fits and "forward")
    with pack_warnings() as said:
        fit(model, batches, *callbacks, **options)
    return [text for text in said if not text.startswith("Out of memory")]


class Cached(Regressor):
    """It returns a leaf whose hook runs the real pass, as sentence-transformers' cached losses do."""

    def training_step(self, batch):
        def replay(gradient):
            with torch.enable_grad():
                (self.loss(batch) * gradient).backward()

        loss = self.loss(batch).detach().requires_grad_()
        loss.register_hook(replay)
        return loss


def test_a_cached_loss_is_accumulated():
    model, batches = Cached(), regression(0, [7, 2, 3, 5])
    assert said_by(model, batches, kit.GradientAccumulation(2, "samples")) == []
    assert_same_training(weights(model), plain_torch(Regressor(), in_windows(batches, 2)), Regressor())


def test_and_trains_under_ddp():
    def run(rank):
        return said_by(model := Cached(), data[rank], kit.OOMSplit(), **parallel("ddp")), weights(model)

    data = [regression(3, seed=rank) for rank in range(2)]
    for said, found in on_ranks(2, run):
        assert said == []
        assert_same_training(found, plain_torch(Regressor(), list(zip(*data, strict=True))), Regressor())


def test_steps_that_no_rank_has_a_loss_for_are_announced():
    class Idle(Regressor):
        def training_step(self, batch):
            return torch.zeros((), requires_grad=True)

    def run(rank):
        said = said_by(Idle(), regression(3), kit.OOMSkip(), **parallel("ddp"))
        return ["reaches no parameter" in text for text in said]

    assert on_ranks(2, run) == [[True, True], []]


class Counted(Regressor):
    def loss(self, batch):
        return F.mse_loss(self(batch["x"]), batch["y"], reduction="sum") / batch["num_items_in_batch"]


@pytest.mark.parametrize("reduction", [None, "sum"])
def test_a_count_that_the_batch_carries_is_no_row_s_own(reduction):
    (x, y), model = regression(1, 4)[0], Counted()
    batch = {"x": x, "y": y, "num_items_in_batch": torch.tensor(y.numel())}
    said = said_by(model, [batch], kit.OOMSplit(loss_reduction=reduction), fits=1)
    assert ["set `loss_reduction='sum'`" in text for text in said] == [True] * (reduction is None)
    error = relative_error(weights(model), plain_torch(Regressor(), [[(x, y)]]), weights(Regressor()))
    assert (error < 1e-5) == (reduction == "sum")


class Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, loss):
        return hidden

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones(())


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, factor):
        ctx.save_for_backward(hidden, factor)
        return hidden * factor

    @staticmethod
    def backward(ctx, gradient):
        hidden, factor = ctx.saved_tensors
        return gradient * factor, (gradient * hidden).sum()


def looked_up(model, x):
    return F.embedding((x[:, 0] > 0).long(), model.middle.weight)


ATTACHED = {
    "a norm after a layer": lambda model, x: 0.1 * model.middle(model.first(x)).norm(1) / len(x),
    "a mean with no layer": lambda model, x: (x @ model.first.weight[0]).square().mean(),
    "a norm of embeddings": lambda model, x: looked_up(model, x).norm(1) / len(x),
}
SCALES = {
    "a weight's range": lambda model, x: model.first.bias.abs().max(),
    "the range of a product of weights": lambda model, x: (model.middle.weight @ model.first.weight).abs().max(),
}


class WithFunction(Regressor):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, x):
        function, number = (Attach, ATTACHED[self.name]) if self.name in ATTACHED else (Scale, SCALES[self.name])
        return self.last(function.apply(self.middle(self.first(x)).tanh(), number(self, x)))


@pytest.mark.parametrize("name", [*ATTACHED, *SCALES])
@pytest.mark.parametrize("fits", [None, 1, 4])
def test_a_loss_that_is_attached_to_an_activation_is_named(fits, name):
    model, batches, attaches = WithFunction(name), regression(0, [8] if fits else [7, 1]), name in ATTACHED
    said = said_by(model, batches, kit.OOMSplit() if fits else kit.GradientAccumulation(2), fits=fits)
    assert ["AddAuxiliaryLoss" in text for text in said] == [True] * attaches
    error = relative_error(weights(model), plain_torch(WithFunction(name), [batches]), weights(Regressor()))
    assert (error > 1e-5) == attaches


class Relative(Regressor):
    """A plain sum of each row's relative error, as neuraloperator's `LpLoss` is."""

    def loss(self, batch):
        return ((self(batch[0]) - batch[1]).norm(dim=1) / batch[1].norm(dim=1)).sum()


@pytest.mark.parametrize("weight_by", ["auto", "samples"])
def test_a_sum_of_ratios_on_single_rows_names_its_remedy(weight_by):
    model, batches = Relative(), regression(1)
    said = said_by(Relative(), batches, kit.OOMSplit(), kit.GradientAccumulation(1, weight_by), fits=1)
    assert any("set `loss_reduction='sum'`" in text for text in said)
    assert said_by(model, batches, kit.OOMSplit(loss_reduction="sum"), fits=1) == []
    assert_same_training(weights(model), plain_torch(Relative(), [batches]), Relative())


def test_a_single_row_among_its_chunks_is_no_news():
    model, batches = Relative(), regression(0, [5, 5])
    assert said_by(model, batches, kit.OOMSplit(), fits=2) == []
    assert_same_training(weights(model), plain_torch(Relative(), in_windows(batches, 1)), Relative())
