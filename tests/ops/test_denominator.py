"""The test of a count is what it is for: batches weighted by it must give the gradient of their union."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from lightning_gradkit.ops.denominator import Denominator, DenominatorReader, Doubt, Reduction
from tests.ranks import on_ranks

WIDTH, CLASSES = 6, 5
CLASS_WEIGHTS = torch.linspace(0.2, 2, CLASSES, dtype=torch.float64)
LOG = nn.Parameter(torch.full((1,), 0.3, dtype=torch.float64))
HEADS = [tuple(nn.Linear(CLASSES, CLASSES).double().parameters()) for _ in range(3)]


def filled(losses):
    vector = torch.zeros(len(losses), dtype=torch.float64)
    for index, loss in enumerate(losses):
        vector[index] += loss
    vector[-1] *= 1
    return vector


def in_slices(losses):
    vector = torch.zeros(len(losses), dtype=torch.float64)
    for index, loss in enumerate(losses):
        vector[index : index + 1] = loss.view(1)
    return vector


def without_nan(errors):
    errors[errors.isnan()] = 0
    return errors


def by_uncertainty(losses, logs):
    return torch.exp(-logs) * torch.stack(losses) + logs


class Rows:
    """A model's output and targets for some rows of one seeded data set."""

    def __init__(self, rows=slice(0, 8), layer=None):
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(24, WIDTH, 3, generator=generator, dtype=torch.float64)
        y = torch.randint(CLASSES, (24, WIDTH), generator=generator)
        mask = torch.arange(WIDTH) < torch.randint(1, WIDTH + 1, (24, 1), generator=generator)
        self.layer = layer or nn.Linear(3, CLASSES).double()
        self.x, self.y, self.mask = x[rows], y[rows], mask[rows]
        self.labels = self.y.masked_fill(~self.mask, -100)
        self.out = self.layer(self.x)
        self.target = F.one_hot(self.y, CLASSES).double() * 0.5 + 0.1
        self.errors = (self.out - self.target).pow(2).sum(-1)

    def tokens(self, **options):
        return F.cross_entropy(self.out.flatten(0, 1), self.labels.flatten(), **options)

    def masked(self):
        return (self.errors * self.mask).sum()

    def row_means(self):
        return (self.errors * self.mask).sum(1) / self.mask.sum(1)

    def each_row(self):
        return [F.cross_entropy(out, labels) for out, labels in zip(self.out, self.labels, strict=True)]

    def normalised(self):
        return self.errors * (self.mask.double() / self.mask.double().mean())

    def heads(self, count):
        """Each has a weight of its own, on rows that are flattened far from the loss."""
        hidden, labels = self.out[self.mask].tanh(), self.y[self.mask]
        return [F.cross_entropy(F.linear(hidden, *head), labels) for head in HEADS[:count]]

    def by_row(self, values):
        return values.split(self.mask.sum(1).tolist())

    def penalty(self):
        return sum(parameter.pow(2).sum() for parameter in self.layer.parameters())


MEANS = {
    "labels": lambda b: b.tokens(),
    "terms of shape (1,)": lambda b: torch.stack([each.view(1) * 0.5 for each in b.heads(3)]).mean(),
    "terms under two views": lambda b: torch.cat([each.view(1, 1).view(1) for each in b.heads(2)]).sum(),
    "terms times weights of shape (1,)": lambda b: torch.stack([(-LOG).exp() * x + LOG for x in b.heads(2)]).mean(),
    "terms beside such a weight": lambda b: torch.cat([(-LOG).exp() * b.tokens(), LOG]).sum(),
    "rows of shape (1,)": lambda b: torch.stack([each.view(1) * 0.5 for each in b.each_row()]).mean(),
    "rows times a weight of shape (1,)": lambda b: torch.cat([each * LOG for each in b.each_row()]).mean(),
    "rows that are bent": lambda b: torch.stack([(row.sum() - 1).square() for row in b.out]).mean(),
    "bent rows of shape (1,)": lambda b: torch.stack([(row.sum() - LOG.data).square() for row in b.out]).mean(),
    "rows written into slices": lambda b: in_slices(b.each_row()).mean(),
    "rows times more than their number": lambda b: torch.stack([each * 9 for each in b.each_row()]).mean(),
    "a loop with such a factor inside": lambda b: sum(each * 9 for each in b.each_row()) / len(b.out),
    "a loop with such a factor outside": lambda b: 9 * sum(b.each_row()) / len(b.out),
    "a loop with a small factor": lambda b: 0.5 * sum(b.each_row()) / len(b.out),
    "rows that are divided before their sum": lambda b: (torch.stack(b.each_row()) / len(b.out)).sum(),
    "terms that are halved before their sum": lambda b: (torch.stack([b.errors.mean(), b.out.abs().mean()]) / 2).sum(),
    "rows that are halved before their mean": lambda b: (torch.stack(b.each_row()) / 2).mean(),
    "terms in bits": lambda b: (torch.stack([b.tokens(), b.masked() / b.mask.sum()]) / 0.693).mean(),
    "columns' means that are halved": lambda b: (b.errors.mean(0) / 2).sum(),
    "terms written into slices": lambda b: in_slices(b.heads(2)).mean(),
    "labels in two dimensions": lambda b: F.cross_entropy(b.out.transpose(1, 2), b.labels),
    "class weights": lambda b: b.tokens(weight=CLASS_WEIGHTS),
    "label smoothing": lambda b: b.tokens(label_smoothing=0.1),
    "smoothing and weights": lambda b: b.tokens(label_smoothing=0.95, weight=CLASS_WEIGHTS),
    "probabilities": lambda b: F.cross_entropy(b.out[:, 0], b.target[:, 0]),
    "summed labels over their count": lambda b: b.tokens(reduction="sum") / b.mask.sum(),
    "mask": lambda b: b.masked() / b.mask.sum(),
    "float mask": lambda b: b.masked() / b.mask.double().sum(),
    "clamped mask": lambda b: b.masked() / b.mask.sum().clamp(min=1),
    "mask and epsilon": lambda b: b.masked() / (b.mask.double().sum() + 1e-12),
    "mean over the mask's mean": lambda b: (b.errors * b.mask).mean() / b.mask.double().mean(),
    "divided before the sum": lambda b: (b.errors * b.mask / b.mask.sum()).sum(),
    "nanmean": lambda b: b.errors.masked_fill(~b.mask, torch.nan).nanmean(),
    "selection": lambda b: b.errors[b.mask].mean(),
    "loss of a selection": lambda b: F.smooth_l1_loss(b.out[b.mask], b.target[b.mask]),
    "mse": lambda b: F.mse_loss(b.out, b.target),
    "l1": lambda b: F.l1_loss(b.out, b.target),
    "bce": lambda b: F.binary_cross_entropy_with_logits(b.out, b.target),
    "margin": lambda b: F.multi_margin_loss(b.out[b.mask], b.y[b.mask]),
    "means of rows": lambda b: b.errors.mean(-1).mean(),
    "means of columns": lambda b: b.errors.mean(0).mean(),
    "sum of the columns' means": lambda b: (b.errors.mean(-2) * torch.arange(WIDTH)).sum(),
    "means of some columns": lambda b: b.errors.mean(0)[1:].mean(),
    "learned weights of some channels": lambda b: (b.out[b.mask].square().mean(0)[[0, 2]] * b.layer.bias[:2]).mean(),
    "some rows' sums over time first": lambda b: b.errors.T.sum(0)[b.mask[:, 0]].mean(),
    "rows that are joined again": lambda b: torch.cat([e[m] for e, m in zip(b.errors, b.mask, strict=True)]).mean(),
    "sums of rows": lambda b: b.errors.sum(1).mean(),
    "sums over time first": lambda b: b.errors.T.sum(0).mean(),
    "masked means of rows": lambda b: ((b.errors * b.mask).sum(1) / b.mask.sum(1)).mean(),
    "roots of rows": lambda b: b.errors.mean(1).sqrt().mean(),
    "ctc": lambda b: F.ctc_loss(
        b.out.log_softmax(-1).transpose(0, 1), b.y[:, :2] % 4 + 1, [6] * len(b.x), [2] * len(b.x)
    ),
    "scalar arithmetic": lambda b: (1 - (-b.tokens() * 3 / 7).view(1).clone()).squeeze().mean(),
    "tensor factor": lambda b: torch.tensor(0.3) * b.tokens(),
    "guarded against NaN": lambda b: b.tokens().nan_to_num(),
    "stacked heads": lambda b: torch.stack([b.tokens(), b.tokens(label_smoothing=0.2), b.tokens()]).mean(),
    "weighted heads": lambda b: (torch.stack([b.tokens(), b.tokens()]) * torch.tensor([1, 0.4])).sum(),
    "averaged heads": lambda b: sum([b.tokens(), b.masked() / b.mask.sum()]) / 2,
    "as many heads as rows": lambda b: torch.stack(b.heads(3)).mean(),
    "heads on a selection": lambda b: (
        sum(F.cross_entropy(F.linear(b.out[b.mask], *head), b.y[b.mask]) for head in HEADS[:2]) / 2
    ),
    "two columns": lambda b: sum(map(torch.mean, b.layer(b.x[b.mask]).square().T.T.unbind(1)[:2])) / 2,
    "two heads": lambda b: sum(b.heads(2)) / 2,
    "heads in a vector": lambda b: filled(b.heads(2)).mean(),
    "learned weights of heads": lambda b: by_uncertainty(b.heads(2), b.layer.bias[:2]).mean(),
    "sum with learned weights": lambda b: by_uncertainty(b.heads(2), b.layer.bias[:2]).sum(),
    "normalised mask": lambda b: b.normalised().mean(),
    "normalised mask without NaN": lambda b: without_nan(b.normalised()).mean(),
    "normalised mask through where": lambda b: torch.where(b.errors.isnan(), 0, b.normalised()).mean(),
    "normalised mask in two means": lambda b: (b.normalised() / b.target[..., 0]).mean(1).mean(),
    "masks normalised by row": lambda b: (b.errors * (b.mask / b.mask.double().mean(1, keepdim=True))).mean(),
    "normalised mask and a factor": lambda b: (b.normalised() * torch.linspace(1, 2, WIDTH) * 0.5).mean(),
    "normalised mask inside l1": lambda b: F.l1_loss(b.normalised(), b.target[..., 0] * b.normalised().detach().sign()),
    "normalised after the product": lambda b: (b.errors * b.mask / b.mask.double().mean()).mean(),
    "a temperature": lambda b: (b.errors * b.mask / torch.tensor(0.1 * len(b.x)) * len(b.x)).mean(),
    "a mean of a masked mean": lambda b: (b.masked() / b.mask.sum()).mean(),
    "a mean of a mean": lambda b: b.errors[b.mask].mean().mean(),
    "a masked mean of shape one": lambda b: (b.masked() / b.mask.sum().view(1)).mean(),
    "a masked mean and a learned weight": lambda b: (b.masked() / b.mask.sum() * b.layer.bias[:1].exp()).mean(),
    "squeezed means of rows": lambda b: b.row_means()[:, None].squeeze().mean(),
    "weighted means of rows": lambda b: (b.row_means() * b.target[:, 0, 0]).sum() / b.target[:, 0, 0].sum(),
    "means of rows over a tensor": lambda b: b.row_means().sum() / b.mask.any(1).sum(),
    "sums over the mean length": lambda b: ((b.errors * b.mask).sum(1) / b.mask.sum(1).double().mean()).mean(),
    "rows over squeezed lengths": lambda b: ((b.errors * b.mask).sum(1) / b.mask.sum(1, True).squeeze()).mean(),
    "means of squeezed rows": lambda b: b.errors.squeeze().mean(-1).mean(),
    "heads before rows": lambda b: (torch.stack([b.errors * b.mask] * 2).sum(-1) / b.mask.sum(-1)).mean(),
    "rows over their shares": lambda b: ((b.errors * b.mask).mean(1) / b.mask.double().mean(1)).mean(),
    "a count that keeps its dimensions": lambda b: (b.errors * b.mask / b.mask.sum((0, 1), keepdim=True)).sum(),
    "such a count, halved": lambda b: (b.errors * b.mask / b.mask.sum((0, 1), keepdim=True)).sum() / 2,
    "such a count over a temperature": lambda b: (b.errors * b.mask / b.mask.sum().view(1, 1)).sum() / torch.tensor(2),
    "a mean of the kept values' mean": lambda b: b.errors[b.mask].mean(-1).mean(),
    "sums over a count of shape one": lambda b: ((b.errors * b.mask).sum(1) / b.mask.sum().view(1)).sum(),
    "a loop over a temperature": lambda b: sum(row.mean() / len(b.x) for row in b.errors) / torch.tensor(0.5),
    "tokens over one rank": lambda b: b.tokens() / 1,
    "weighted loop": lambda b: sum(map(torch.mul, b.each_row(), b.mask.sum(1))) / b.mask.sum(),
    "loop over sums": lambda b: sum(row.sum() for row in b.errors * b.mask) / b.mask.sum(),
    "plain weights": lambda b: (b.errors * b.mask * b.target[..., 0]).mean(),
    "plain mask": lambda b: (b.errors * b.mask.double()).mean(),
    "rows in a vector, by index": lambda b: filled([b.errors[i][b.mask[i]].mean() for i in range(len(b.x))]).mean(),
    "rows in a vector": lambda b: filled(b.each_row()).mean(),
    "loop over rows": lambda b: sum(b.each_row()) / len(b.x),
    "stacked rows": lambda b: torch.stack(b.each_row()).mean(),
    "a pass for each row": lambda b: (
        sum(F.cross_entropy(b.layer(x), y) for x, y in zip(b.x, b.labels, strict=True)) / len(b.x)
    ),
    "a head for each row": lambda b: (
        sum(F.cross_entropy(F.linear(out, *HEADS[0]), y) for out, y in zip(b.out, b.labels, strict=True)) / len(b.x)
    ),
    "a slice for each row": lambda b: (
        sum(b.errors[i : i + 1][b.mask[i : i + 1]].mean() for i in range(len(b.x))) / len(b.x)
    ),
    "unpacked pairs": lambda b: sum(torch.mul(*b.out[b.mask][:, i : i + 2].T).mean() for i in (0, 2)),
    "multiples of the rows": lambda b: (
        F.mse_loss(b.out, b.target)
        + F.cross_entropy(b.out[:, 0], b.y[:, 0])
        + F.kl_div(b.out.log_softmax(-1), b.target, reduction="batchmean")
    ),
    "weight penalty": lambda b: 5 * b.penalty() + b.tokens() + b.layer.weight.norm() + b.layer.weight.abs().mean(),
    "learned loss weight": lambda b: torch.exp(-b.layer.bias[0]) * b.tokens() + b.layer.bias[0],
    "a term that is switched off": lambda b: b.tokens() + 0.0 * b.out.sum(),
}
SCALED_SUMS = {
    "a mean of such a loss": lambda b: (b.tokens(reduction="sum") / int(b.mask.sum())).mean(),
    "len": lambda b: b.errors.sum() / len(b.x),
    "item": lambda b: b.masked() / b.mask.sum().item(),
    "batchmean": lambda b: F.kl_div(b.out.log_softmax(-1), b.target, reduction="batchmean"),
    "rows over their lengths": lambda b: ((b.errors * b.mask).sum(1) / b.mask.sum(1)).sum() / len(b.x),
    "tokens over their rows' lengths": lambda b: (b.errors * b.mask / b.mask.sum(1, keepdim=True)).sum() / len(b.x),
    "rows over twice their number": lambda b: b.row_means().sum() / (2 * len(b.x)),
    "summed rows": lambda b: sum(row.sum() for row in b.errors) / len(b.x),
}


def read_all(loss_of, sizes):
    """The denominators of consecutive batches, their weighted gradient, and the gradient of all their rows."""
    layer, reader, start, found, total = nn.Linear(3, CLASSES).double(), DenominatorReader(), 0, [], 0
    for size in sizes:
        loss = loss_of(Rows(slice(start, start + size), layer))
        found.append(reader.read(loss, size))
        total = total + torch.autograd.grad(loss, layer.weight)[0] * (found[-1].count or 0)
        start += size
    whole = torch.autograd.grad(loss_of(Rows(slice(0, start), layer)), layer.weight)[0]
    return found, total / (sum(each.count or 0 for each in found) or 1), whole


@pytest.mark.parametrize("name", [*MEANS, *SCALED_SUMS])
def test_batches_weighted_by_their_counts_give_the_gradient_of_one_big_batch(name):
    draw = random.Random(name)
    for sizes in [(8, 3, 1, 6, 2, 4), (2, 2, 5), (3, 1), *([draw.randint(2, 5) for _ in range(4)] for _ in range(5))]:
        found, weighted, whole = read_all({**MEANS, **SCALED_SUMS}[name], sizes)
        assert {each.reduction for each in found} == {Reduction.MEAN if name in MEANS else Reduction.SCALED_SUM}
        assert not any(each.mixed for each in found), sizes
        torch.testing.assert_close(weighted, whole, msg=str(sizes))


@pytest.mark.parametrize(
    ("loss_of", "expected"),
    [
        (lambda b: b.errors.sum(), Denominator(Reduction.SUM)),
        (lambda b: 0.5 * b.tokens(reduction="sum") + b.penalty(), Denominator(Reduction.SUM)),
        (lambda b: b.errors.mean(1).sum(), Denominator(Reduction.SUM)),
        (lambda b: b.errors.sum(0).mean(), Denominator(Reduction.SUM)),
        (lambda b: b.errors.sum(0)[1:].mean(), Denominator(Reduction.SUM)),
        (lambda b: sum(b.each_row()), Denominator(Reduction.SUM)),
        (lambda b: sum(b.each_row()) * 10 / 7, Denominator(Reduction.SUM)),
        (lambda b: (torch.stack(b.each_row()) / 2).sum(), Denominator(Reduction.SUM)),
        (lambda b: b.errors.sum() / 1000, Denominator(Reduction.SCALED_SUM, 1000)),
        (lambda b: b.errors.mean().sqrt(), Denominator(Reduction.UNKNOWN)),
        (lambda b: b.errors.mean().log().mean(), Denominator(Reduction.UNKNOWN)),
        (lambda b: b.errors.mean(0).sqrt().mean(), Denominator(Reduction.UNKNOWN)),
        (lambda b: (b.errors.sum(0) / b.mask.sum(0)).mean(), Denominator(Reduction.UNKNOWN)),
        (lambda b: b.masked() / b.errors.sum(), Denominator(Reduction.UNKNOWN)),
        (lambda b: b.masked() * (1 / b.mask.sum()), Denominator(Reduction.UNKNOWN)),
        (lambda b: torch.compile(lambda e: e.mean(), backend="aot_eager")(b.errors), Denominator(Reduction.UNKNOWN)),
        (lambda b: torch.zeros((), requires_grad=True), Denominator(Reduction.UNKNOWN)),
        (lambda b: None, Denominator(Reduction.UNKNOWN)),
    ],
)
def test_a_loss_that_tells_no_count_is_not_given_one(loss_of, expected):
    assert DenominatorReader().read(loss_of(Rows()), 8) == expected


@pytest.mark.parametrize(
    "other", [lambda b: b.errors.mean(), lambda b: b.errors.sum(), lambda b: b.errors.mean().sqrt()]
)
def test_terms_with_different_denominators_follow_the_main_one(other):
    found, _, _ = read_all(lambda b: 0.01 * other(b) + b.tokens(), (4, 4, 4))
    assert [each.count for each in found] == [Rows(slice(i, i + 4)).mask.sum() for i in (0, 4, 8)]
    assert found[-1].mixed


# In one row, these have the graph of a loss that takes each row's own mean.
NEED_SEVERAL_ROWS = ("normalised", "sums over the mean length", "such a count")


@pytest.mark.parametrize("name", [name for name in (*MEANS, *SCALED_SUMS) if not name.startswith(NEED_SEVERAL_ROWS)])
def test_a_run_may_begin_with_single_rows(name):
    found, weighted, whole = read_all({**MEANS, **SCALED_SUMS}[name], (1, 1, 3))
    assert not any(each.mixed for each in found)
    torch.testing.assert_close(weighted, whole)


@pytest.mark.parametrize(
    "name", [name for name in MEANS if name.startswith(("such a count", "a count that", "sums over the"))]
)
def test_a_lone_row_s_divisor_is_doubted_until_several_have_told(name):
    found, _, _ = read_all(MEANS[name], (1, 3, 1))
    assert [each.doubt for each in found] == [Doubt.LONE_ROW, None, None]


def test_so_is_its_length_under_a_sum_that_is_not_divided():
    assert read_all(lambda b: b.row_means().sum() * (1 / len(b.x)), (1,))[0][0].doubt is Doubt.LONE_ROW


@pytest.mark.parametrize("name", ["rows over their lengths", "masked means of rows", "mask", "divided before the sum"])
def test_the_usual_losses_of_a_lone_row_are_not(name):
    assert not any(each.doubt for each in read_all({**MEANS, **SCALED_SUMS}[name], (1, 1, 1))[0])


def test_a_pass_for_each_row_is_called_mixed_if_the_first_batch_hid_the_loop():
    found, _, _ = read_all(MEANS["a pass for each row"], (WIDTH, WIDTH))
    assert found[-1].mixed


def test_the_main_term_stays_when_the_coefficients_change():
    reader, batch = DenominatorReader(), Rows()
    counts = [reader.read(weight * batch.tokens() + batch.errors.mean(), 8).count for weight in (1e-3, 1.0, 1e3)]
    assert counts == [8 * WIDTH] * 3


def test_a_loss_without_the_main_term_keeps_the_unit():
    reader, batch = DenominatorReader(), Rows()
    count = reader.read(batch.tokens(), 8).count
    assert reader.read(Rows(slice(4)).errors.mean().sqrt(), 4) == Denominator(Reduction.MEAN, count / 2, mixed=True)


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda b: b.tokens(),
        lambda b: b.tokens(label_smoothing=0.1),
        lambda b: b.errors[b.mask].mean(),
        lambda b: b.masked() / b.mask.sum(),
        lambda b: b.masked() / b.mask.sum().clamp(min=1),
        lambda b: b.masked() / max(b.mask.sum(), 1),
        lambda b: b.masked() / (b.mask.sum() + 1e-8),
        lambda b: b.tokens() if b.mask.any() else b.out.sum() * 0,
    ],
)
def test_a_batch_with_nothing_to_count_has_a_count_of_zero(loss_of):
    reader, empty, full = DenominatorReader(), Rows(), Rows()
    empty.mask, empty.labels = torch.zeros_like(empty.mask), torch.full_like(empty.labels, -100)
    found = [reader.read(loss_of(batch), 8) for batch in (empty, full, empty)]
    assert [each.count for each in found] == [0, pytest.approx(full.mask.sum().item()), 0]
    assert found[1].reduction is Reduction.MEAN
    assert not any(each.mixed for each in found)


def test_a_loop_over_the_graphs_of_a_batch_counts_its_rows():
    def loss_of(b):
        return sum(map(F.cross_entropy, b.by_row(b.layer(b.x[b.mask]).tanh()), b.by_row(b.y[b.mask]))) / len(b.x)

    found, weighted, whole = read_all(loss_of, (8, 3, 1, 6))
    assert [each.count for each in found] == [8, 3, 1, 6]
    torch.testing.assert_close(weighted, whole)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_mean_of_a_fused_loss_tells_no_more_than_that_loss(rows):
    batch = Rows(slice(rows))
    fused = checkpoint(lambda errors: (errors * batch.mask).sum() / batch.mask.sum(), batch.errors, use_reentrant=True)
    assert DenominatorReader().read(fused.mean(), rows) == Denominator(Reduction.UNKNOWN)


def test_a_checkpointed_loss_is_not_recomputed():
    batch, calls = Rows(), []

    def loss_of(out):
        calls.append(None)
        return F.cross_entropy(out.flatten(0, 1), batch.labels.flatten())

    loss = checkpoint(loss_of, batch.out, use_reentrant=False)
    assert DenominatorReader().read(loss, 8).reduction is Reduction.UNKNOWN
    assert len(calls) == 1


def test_saved_tensor_hooks_are_not_run():
    store = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: store.append(t) or len(store), lambda _: store.clear()):
        loss = Rows().tokens()
    assert DenominatorReader().read(loss, 8).reduction is Reduction.UNKNOWN
    assert store


@pytest.mark.skipif(not hasattr(torch._C._autograd.SavedTensor, "data"), reason="this torch hides packed values")
def test_a_count_that_was_offloaded_is_read():
    with torch.autograd.graph.save_on_cpu():
        batch = Rows()
        loss = batch.tokens()
    assert DenominatorReader().read(loss, 8).count == batch.mask.sum()


def test_constants_are_read_under_a_dispatch_mode():
    with FlopCounterMode(display=False):
        assert DenominatorReader().read(Rows().errors.sum() * 0.5 / 8, 8) == Denominator(Reduction.SCALED_SUM, 8)


def test_one_row_in_the_shape_of_its_weight_is_not_taken_for_a_penalty():
    loss = (nn.Parameter(torch.ones(1)) * torch.ones(1, 1)).sum(dim=1).mean()
    assert DenominatorReader().read(loss, 1) == Denominator(Reduction.MEAN, 1)


def test_the_loss_is_found_among_what_passes_through_ddp():
    class Step(nn.Linear):
        def forward(self, _):
            batch = Rows(layer=lambda x: F.linear(x, self.weight, self.bias))
            return {"name": "a", "labels": batch.y, "x": batch.x, "mean": batch.out.mean(), "loss": batch.tokens()}

    def read(rank):
        model = nn.parallel.DistributedDataParallel(Step(3, CLASSES).double(), find_unused_parameters=True)
        return DenominatorReader().read(model(None)["loss"], 8)

    assert on_ranks(1, read) == [Denominator(Reduction.MEAN, Rows().mask.sum().item())]


def test_a_graph_that_doubles_at_each_step_is_given_up():
    loss = Rows().tokens()
    for _ in range(60):
        loss = loss + loss
    assert DenominatorReader().read(loss, 8).reduction is Reduction.UNKNOWN
