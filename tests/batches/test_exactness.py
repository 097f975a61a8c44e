import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchmetrics import MeanMetric

from lightning_gradkit.batches.exactness import Exactness, check_split


class Net(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.last = nn.Linear(6, 8), middle or nn.Tanh(), nn.Linear(8, 4)

    def forward(self, x):
        return self.last(self.middle(self.first(x))).mean(1)


def data(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 5, 6, generator=generator), torch.randn(rows, 4, generator=generator)


def check(loss_of, model=None, rows=8, seed=0, summed=False, dtype=None):
    model, batch = model or Net(), data(rows, seed)
    parts = [tuple(t[cut] for t in batch) for cut in (slice(rows // 2), slice(rows // 2, None))] if rows > 1 else []

    def evaluate(batch):
        with torch.autocast("cpu", dtype=dtype, enabled=dtype is not None):
            return loss_of(model, *batch), len(batch[0])

    return check_split(model, evaluate, batch, parts, summed=summed)


def mse(model, x, y):
    return F.mse_loss(model(x).float(), y)


def vae(model, x, y):
    posterior = torch.distributions.Normal(model(x).float(), 1.0)
    return F.mse_loss(posterior.rsample().tanh(), y) + posterior.mean.pow(2).sum(1).mean()


def diffusion(model, x, y):
    level, noise = torch.randint(1000, (len(x),))[:, None, None] / 1000, torch.randn_like(x)
    return F.mse_loss(model(x * (1 - level) + noise * level).float(), noise[:, 0, :4])


def contrastive(model, x, y):
    return F.cross_entropy(model(x) @ model(x.flip(2)).T, torch.arange(len(x)))


def preference(model, x, y):
    """The policy equals its reference, so the loss is log 2 however the rows are paired."""
    scores = model(x).sum(1)
    chosen, rejected = (scores - scores.detach()).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def mixup(model, x, y):
    order = torch.randperm(len(x))
    return mse(model, 0.6 * x + 0.4 * x[order], 0.6 * y + 0.4 * y[order])


def all_pairs(model, x, y):
    z = model(x)
    return (z[:, None] - z[None]).pow(2).mean()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(8, 8, num_layers=2, dropout=0.3, batch_first=True)

    def forward(self, x):
        return self.rnn(x)[0]


EXACT = {
    "mean": (mse, nn.Tanh),
    "dropout": (mse, lambda: nn.Dropout(0.5)),
    "channel dropout": (mse, lambda: nn.Dropout1d(0.5)),
    "functional dropout": (lambda m, x, y: mse(m, F.dropout(x, 0.3), y), nn.Tanh),
    "fused dropout": (lambda m, x, y: mse(m, torch.native_dropout(x, 0.3, True)[0], y), nn.Tanh),
    "attention": (mse, lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True)),
    "recurrent": (mse, Recurrent),
    "instance norm": (mse, lambda: nn.Sequential(nn.InstanceNorm1d(5), nn.InstanceNorm1d(5, affine=True), nn.Tanh())),
    "frozen batch norm": (mse, lambda: nn.BatchNorm1d(5).eval()),
    "vae": (vae, nn.Tanh),
    "diffusion": (diffusion, nn.Tanh),
    "gumbel": (lambda m, x, y: F.mse_loss(F.gumbel_softmax(m(x).float()), y), nn.Tanh),
    "weight norm": (lambda m, x, y: mse(m, x, y) + m.last.weight.pow(2).sum().sqrt(), nn.Tanh),
    "checkpoint": (lambda m, x, y: checkpoint(mse, m, x, y, use_reentrant=False), lambda: nn.Dropout(0.5)),
    "reentrant": (lambda m, x, y: checkpoint(mse, m, x.requires_grad_(), y, use_reentrant=True), nn.Dropout),
    "edits its batch": (lambda m, x, y: mse(m, x.sub_(1), y), nn.Tanh),
}
INEXACT = {
    "batch norm": (mse, lambda: nn.BatchNorm1d(5), "BatchNorm"),
    "root": (lambda m, x, y: (mse(m, x, y) + 1e-8).sqrt(), nn.Tanh, "root"),
    "contrastive": (contrastive, nn.Dropout, "contrastive"),
    "preference": (preference, nn.Tanh, "paired"),
    "mixup": (mixup, nn.Tanh, "affect each other"),
    "all pairs": (all_pairs, nn.Tanh, "affect each other"),
    "normalized targets": (lambda m, x, y: mse(m, x, y - y.mean(0)), nn.Tanh, "statistics"),
}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", EXACT)
def test_a_mean_over_rows_is_exact(name, dtype):
    loss_of, middle = EXACT[name]
    for seed, rows in enumerate((1, 2, 7, 16)):
        verdict = check(loss_of, Net(middle()), rows, seed, dtype=dtype)
        assert verdict.exactness is Exactness.EXACT, (rows, verdict)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("name", INEXACT)
def test_a_loss_that_couples_rows_is_inexact(name, dtype):
    loss_of, middle, cause = INEXACT[name]
    for seed, rows in enumerate((4, 8, 16)):
        verdict = check(loss_of, Net(middle()), rows, seed, dtype=dtype)
        assert verdict.exactness is Exactness.INEXACT, (rows, verdict)
        assert cause in verdict.detail


@pytest.mark.parametrize(
    ("loss_of", "middle"),
    [
        *(INEXACT[name][:2] for name in ("batch norm", "root", "contrastive", "all pairs")),
        (lambda m, x, y: torch.pdist(m(x)).mean(), nn.Tanh),
        (lambda m, x, y: m(x).std(0).mean(), nn.Tanh),
        (lambda m, x, y: mse(m, x, y) + contrastive(m, x, y), nn.Tanh),
        (lambda m, x, y: F.softplus(m(x) @ m(x.flip(2)).T).mean(), nn.Tanh),
    ],
)
@pytest.mark.filterwarnings("ignore:std.*degrees of freedom")  # which is the point
def test_a_single_row_gives_away_a_loss_that_needs_more(loss_of, middle):
    assert check(loss_of, Net(middle()), rows=1).exactness is Exactness.INEXACT


def test_a_sum_taken_for_a_mean_and_the_reverse_are_named():
    def total(model, x, y):
        return F.mse_loss(model(x), y, reduction="sum")

    assert check(total, summed=True).exactness is Exactness.EXACT
    assert "is a sum over rows but is taken for a mean" in check(total).detail
    assert "is a mean over rows but is taken for a sum" in check(mse, summed=True).detail


def test_wrong_weights_are_named():
    verdict = check(lambda m, x, y: (m(x) - y)[y > 0.5].pow(2).mean(), rows=7)
    assert verdict.exactness is Exactness.INEXACT
    assert "`weight_by`" in verdict.detail


@pytest.mark.parametrize(
    ("loss_of", "provisional", "cause"),
    [
        (lambda m, x, y: mse(m, x + torch.tensor(np.random.randn(*x.shape)).float(), y), False, "each time"),  # noqa: NPY002
        (lambda m, x, y: mse(m, x + torch.tensor([random.random() for _ in x])[:, None, None], y), False, "each time"),
        (lambda m, x, y: mse(m, x.view(8, 5, 6), y), False, "RuntimeError: shape"),
        (lambda m, x, y: mse(m, x * torch.nan, y), True, "finite"),
        (lambda m, x, y: mse(m, x, y) * 0, True, "zero"),
    ],
)
def test_what_the_check_cannot_tell_is_unknown(loss_of, provisional, cause):
    verdict = check(loss_of)
    assert (verdict.exactness, verdict.provisional) == (Exactness.UNKNOWN, provisional)
    assert cause in verdict.detail


def test_sparse_gradients_are_compared():
    def embed(model, x, y):
        return model((x[:, 0, 0] * 9).long().abs())

    assert check(lambda *b: F.mse_loss(embed(*b), b[2]), nn.Embedding(99, 4, sparse=True)).exactness is Exactness.EXACT
    assert check(lambda *b: embed(*b).std(), nn.Embedding(99, 4, sparse=True)).exactness is Exactness.INEXACT


def test_running_out_of_memory_reaches_the_caller():
    def too_large(model, x, y):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(torch.OutOfMemoryError):
        check(too_large)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_check_leaves_no_trace(reentrant):
    model, calls = Net(nn.Sequential(nn.BatchNorm1d(5), nn.Dropout())), []
    model.metric, model.steps = MeanMetric(), 0
    mse(model, *data(4)).backward()
    model.last.weight.register_hook(calls.append)
    model.last.weight.register_post_accumulate_grad_hook(calls.append)
    gradients = [(parameter.grad, parameter.grad.clone()) for parameter in model.parameters()]
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    def step(model, x, y):
        loss = checkpoint(mse, model, x.requires_grad_(), y, use_reentrant=reentrant)
        model.metric.update(loss.detach())
        model.steps += 1
        return loss

    assert check(step, model).exactness is Exactness.INEXACT
    for parameter, (tensor, values) in zip(model.parameters(), gradients, strict=True):
        assert parameter.grad is tensor
        assert torch.equal(tensor, values)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert (calls, model.steps, model.metric.weight) == ([], 0, 0)
    mse(model, *data(4)).backward()
    assert len(calls) == 2
