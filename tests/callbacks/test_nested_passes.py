"""A batch with a count of 0 adds nothing, also through a backward pass that runs inside the loss's."""

import math
import threading

import pytest
import torch
from torch.autograd import backward
from torch.utils.checkpoint import checkpoint

from lightning_gradkit import GradientAccumulation
from lightning_gradkit.ops.graph import zero_backward
from tests.helpers import Tagger, assert_same_training, fit, plain_torch, token_batches, weights
from tests.ranks import on_ranks, parallel


class Recomputed(torch.autograd.Function):
    """As a reversible layer does."""

    @staticmethod
    def forward(ctx, block, hidden):
        ctx.block, ctx.hidden = block, hidden.detach()
        return block(hidden)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            backward(ctx.block(ctx.hidden.requires_grad_()), gradient)
        return None, ctx.hidden.grad


def reentrant(block, hidden):
    return checkpoint(block, hidden, use_reentrant=True)


def twice(block, hidden):
    return Recomputed.apply(lambda inner: Recomputed.apply(block, inner), hidden)


class Attending(Tagger):
    """Attention over nothing but padding is NaN."""

    def __init__(self, call=lambda block, hidden: block(hidden)):
        super().__init__()
        self.call = call

    def forward(self, tokens):
        def block(hidden):
            scores = (hidden @ hidden.mT).masked_fill(self.is_padding, -math.inf)
            return self.layers[1](scores.softmax(-1) @ self.layers[0](hidden))

        return self.head(self.call(block, self.embed(tokens)))

    def loss(self, batch):
        self.is_padding = (batch["labels"] == -100).all()
        return super().loss(batch)


@pytest.mark.parametrize("call", [reentrant, Recomputed.apply, twice])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_batch_of_padding_adds_no_nan(call, ranks):
    data = [token_batches(counts, rank, width=6) for rank, counts in enumerate([[7, 0], [0, 12]][:ranks])]

    def run(rank):
        options = parallel("ddp") if ranks > 1 else {}
        fit(model := Attending(call), data[rank], GradientAccumulation(2, "tokens"), **options)
        return weights(model)

    wanted = plain_torch(Attending(), [[batches[rank] for rank, batches in enumerate(data)]])
    for found in on_ranks(ranks, run):
        assert_same_training(found, wanted, Attending())


def test_a_node_still_gets_its_jacobian():
    weight, jacobians = torch.ones(2, requires_grad=True), []
    loss = (2 * weight).sum()
    loss.grad_fn.register_hook(
        lambda *_: jacobians.append(torch.autograd.functional.jacobian(torch.neg, torch.ones(2)))
    )
    with zero_backward(loss):
        loss.backward()
    torch.testing.assert_close((weight.grad, *jacobians), (torch.zeros(2), -torch.eye(2)))


def test_another_threads_pass_keeps_its_gradient():
    ours, theirs = (torch.ones((), requires_grad=True) for _ in range(2))
    other, run_pass = threading.Thread(target=(3 * theirs).backward), torch.autograd._engine_run_backward
    loss = 2 * ours
    loss.register_hook(lambda _: other.start() or other.join())
    with zero_backward(loss):
        loss.backward()
    assert (ours.grad, theirs.grad, torch.autograd._engine_run_backward) == (0, 3, run_pass)
