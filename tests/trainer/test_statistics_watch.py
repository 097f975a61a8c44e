"""Losses that depend on a statistic of their batch. Each verdict is held against the gradient of the big batch."""

import copy
import gc
import logging
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo import convert_frame
from torch._dynamo.testing import CompileCounter
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import lightning_gradkit as kit
from tests.helpers import (
    Module,
    Regressor,
    Shortage,
    assert_same_training,
    fit,
    flat,
    in_windows,
    pack_warnings,
    plain_torch,
    regression,
    relative_error,
    sgd,
    weights,
)
from tests.ranks import on_ranks, parallel

STEPS, CLASSES = 4, 3


def batches(rows, count=3, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(rows, *shape, generator=generator, dtype=torch.float64)

    def batch():
        mask = (torch.arange(STEPS) < torch.randint(1, STEPS + 1, (rows, 1), generator=generator)).double()
        labels = draw(CLASSES).argmax(1)
        return {"x": draw(STEPS, 2), "y": draw(STEPS, CLASSES), "reward": draw() + 1, "label": labels, "mask": mask}

    return [batch() for _ in range(count)]


class Pass:
    """A batch's fields, and the model's output for it."""

    def __init__(self, model, batch):
        vars(self).update(batch)
        self.model, self.out = model, model.last(model.first(self.x).tanh())
        self.scores = self.out.mean(1)
        self.chosen = -F.cross_entropy(self.scores, self.label, reduction="none")
        self.errors = (self.out - self.y).square().mean(-1)

    def masked_mean(self, values):
        return (values * self.mask).sum() / self.mask.sum()


def standardised(values, *dim):
    return (values - values.mean(*dim)) / values.std(*dim)


def clipped_surrogate(p, advantages):
    ratio = (p.chosen + 1).exp()
    return -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()


def balanced(p):
    truth = (p.y > 0.5).double()
    share = truth.mean()
    return F.binary_cross_entropy_with_logits(p.out, truth, truth * (1 - share) + (1 - truth) * share)


def by_gradient_norms(p):
    terms = p.errors.mean(), p.out.tanh().mean()
    first, second = (torch.autograd.grad(each, p.model.last.weight, retain_graph=True)[0].norm() for each in terms)
    return terms[0] + first / second * terms[1]


def reverse_huber(p):
    errors = (p.out - p.y).abs()
    limit = 0.2 * errors.max()
    return torch.where(errors < limit, errors, (errors.square() + limit.square()) / (2 * limit)).mean()


def adversarial(p):
    x = p.x.clone().requires_grad_()
    (direction,) = torch.autograd.grad(p.model.first(x).square().mean(), x)
    return F.mse_loss(p.model.last(p.model.first(x.detach() + 0.1 * direction.sign())), p.y)


def routed(p):
    """Tokens are sorted by expert, and cut at the experts' counts."""
    tokens, experts = p.out.flatten(0, 1), p.y.flatten(0, 1).argmax(-1)
    ends, order = torch.bincount(experts, minlength=CLASSES).cumsum(0), experts.argsort()
    scales = 1 + (torch.arange(len(tokens))[:, None] >= ends).sum(1)
    return (tokens[order] * scales[:, None]).square().mean()


def padded_to_the_longest(p):
    lengths = p.mask.sum(1)
    kept = torch.arange(lengths.max().long()) < lengths[:, None]
    return (p.errors[:, : kept.shape[1]] * kept).sum() / kept.sum()


def logged(p):
    accuracy = (p.scores.argmax(1) == p.label).sum() / p.mask[:, 0].sum()
    p.model.seen = accuracy, p.reward.std(), p.errors.mean().detach(), p.out.max()
    return p.errors.mean() + accuracy


def discounted(p, join=None, count=range):
    filled, steps, later = torch.zeros_like(p.mask), [], 0
    for step in reversed(count(STEPS)):
        filled[:, step] = later = p.y[:, step, 0] + 0.9 * later
        steps.insert(0, later)
    return (standardised(join(steps) if join else filled) * p.out[..., 0]).mean()


def by_unique(p):
    labels = p.y.argmax(-1).flatten()
    counts = labels.unique(return_counts=True)[1]
    return F.cross_entropy(p.out.flatten(0, 1), labels, 1 / F.pad(counts.double(), (0, CLASSES - len(counts)), value=1))


def masked_ensemble(p):
    members = torch.stack([p.errors, p.errors.square(), p.errors.tanh()])
    members[:, p.mask == 0] = 0
    return members.logsumexp(0).mean()


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, errors):
        ctx.shape = errors.shape
        return errors.sum() / (errors >= 0).sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.expand(ctx.shape) / ctx.shape.numel()


COUPLED = {
    "advantages": lambda p: clipped_surrogate(p, standardised(p.reward)),
    "a baseline": lambda p: -((p.reward - p.reward.mean()) * p.chosen).mean(),
    "one that leaves the row out": lambda p: -((p.reward - (p.reward.sum() - p.reward) / 7) * p.chosen).mean(),
    "whitened tokens": lambda p: p.masked_mean((p.y[..., 0] - p.masked_mean(p.y[..., 0])) * p.out[..., 0]),
    "whitened selections": lambda p: (standardised(p.y[p.y > -1]) * p.out[p.y > -1]).mean(),
    "discounted and stacked": lambda p: discounted(p, lambda steps: torch.stack(steps, dim=1)),
    "stacked and turned": lambda p: discounted(p, lambda steps: torch.stack(steps).transpose(0, 1)),
    "discounted and filled in": lambda p: discounted(p),
    "filled in at NumPy's numbers": lambda p: discounted(p, count=np.arange),
    "filled in at torch's numbers": lambda p: discounted(p, count=torch.arange),
    "a critic's, detached late": lambda p: (
        ((gain := p.reward - p.scores[:, 0]) - gain.mean()).detach() * p.chosen
    ).mean(),
    "counts of unique labels": by_unique,
    "targets": lambda p: F.mse_loss(p.out, standardised(p.y, 0)),
    "inputs": lambda p: F.mse_loss(p.model.last(p.model.first(standardised(p.x))), p.y),
    "balanced classes": balanced,
    "a weight for positives": lambda p: F.binary_cross_entropy_with_logits(
        p.out, (p.y > 0).double(), pos_weight=(p.y < 0).sum() / (p.y > 0).sum()
    ),
    "class weights": lambda p: F.cross_entropy(
        p.scores, p.label, 1 / (1 + F.one_hot(p.y.argmax(-1), 3).sum((0, 1)).double())
    ),
    "looked up": lambda p: (p.chosen * (1 / (1 + p.label.bincount().double()))[p.label]).mean(),
    "priorities": lambda p: (p.reward.exp() / p.reward.exp().max() * p.chosen).mean(),
    "a softmax of rewards": lambda p: (p.chosen * len(p.x) * F.softmax(p.reward, dim=0)).mean(),
    "a term over its size": lambda p: p.chosen.mean() / p.chosen.abs().mean().detach() + p.errors.mean(),
    "gradient norms": by_gradient_norms,
    "reverse Huber": reverse_huber,
    "a median's scale": lambda p: F.l1_loss(p.out * p.y.exp().median(), p.y),
    "above a quantile": lambda p: (p.errors * (p.errors > p.errors.detach().quantile(0.5))).mean(),
    "equal shares": lambda p: ((shares := p.scores.detach().exp()) / shares.sum(0) * p.scores).mean(),
    "pairs with labels": lambda p: (p.scores @ F.one_hot(p.label, CLASSES).double().T).exp().mean(),
}
APART = {
    "advantages from before": lambda p: clipped_surrogate(p, p.reward),
    "groups of two": lambda p: clipped_surrogate(p, ((pairs := p.reward.view(-1, 2)) - pairs.mean(1, True)).flatten()),
    "each row's baseline": lambda p: ((p.y - p.y.mean(1, keepdim=True)) * p.out).mean(),
    "a loop over rows": lambda p: (
        sum(F.mse_loss(a, standardised(b)) for a, b in zip(p.out, p.y, strict=True)) / len(p.x)
    ),
    "by index": lambda p: sum(F.mse_loss(p.out[i], p.y[i] / p.y[i].std()) for i in range(len(p.x))) / len(p.x),
    "time first": lambda p: F.mse_loss(p.out.transpose(0, 1), standardised(p.y.transpose(0, 1), 0)),
    "the lesser of two critics": lambda p: torch.stack([p.scores[:, 0], p.scores[:, 1]]).min(0).values.exp().mean(),
    "a masked ensemble": masked_ensemble,
    "the same by vstack": lambda p: torch.vstack([p.scores[:, 0], p.scores[:, 1]]).min(0).values.exp().mean(),
    "repeats for importance weights": lambda p: p.scores.repeat(8, 1, 1).logsumexp(0).square().mean(),
    "a mean term on each row": lambda p: (p.chosen - 0.1 * p.errors.mean()).mean(),
    "weights for l1_loss": lambda p: F.l1_loss(p.out, p.y, reduction="none", weight=p.y.abs()).mean(),
    "the same by pairs": lambda p: torch.min(p.scores[:, 0], p.scores[:, 1]).exp().mean(),
    "a count": lambda p: p.masked_mean(p.errors),
    "a count under the mask": lambda p: (p.errors * (p.mask / (p.mask.sum() + 1e-12))).sum(),
    "one over a count": lambda p: (p.errors * (p.mask * (1 / p.mask.sum()))).sum(),
    "a guard for no count": lambda p: p.masked_mean(p.errors * (p.mask.sum() > 0)),
    "a shift ahead of a softmax": lambda p: F.cross_entropy(p.scores - p.scores.max().detach(), p.label),
    "a learned temperature": lambda p: p.model.log_alpha * (p.chosen.mean().detach() + 1) + p.errors.mean(),
    "straight through": lambda p: F.mse_loss(p.out + (p.out.round() - p.out).detach(), p.y),
    "adversarial inputs": adversarial,
    "routed tokens": routed,
    "padding": padded_to_the_longest,
    "noise": lambda p: F.mse_loss(p.out, p.y * torch.ones_like(p.y).max()),
    "figures for the log": logged,
    "a fused loss": lambda p: 2 * Fused.apply(p.errors),
    "a checkpointed loss": lambda p: 2 * checkpoint(lambda e: e.sum() / (e >= 0).sum(), p.errors, use_reentrant=True),
}


class Learner(Module):
    def __init__(self, loss_of):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.loss_of = nn.Linear(2, 4), nn.Linear(4, CLASSES), loss_of
        self.log_alpha = nn.Parameter(torch.zeros(()), requires_grad=loss_of is APART["a learned temperature"])
        self.double().using(sgd(1.0))

    def loss(self, batch):
        return self.loss_of(Pass(self, batch))


def named(model, data, *callbacks, **options):
    """The warnings that name a statistic."""
    with pack_warnings() as said:
        fit(model, data, *callbacks or [kit.GradientAccumulation(len(data))], **options)
    return [text for text in said if "which runs over the rows of one micro-batch" in text]


@pytest.mark.parametrize("rows", [2, STEPS, 8])
@pytest.mark.parametrize("name", [*COUPLED, *APART])
def test_the_verdict_is_the_truth(name, rows):
    model, data = Learner({**COUPLED, **APART}[name]), batches(rows)
    whole = copy.deepcopy(model)
    assert len(named(model, data)) == (name in COUPLED)
    start = weights(whole)
    whole.loss({key: torch.cat([batch[key] for batch in data]) for key in data[0]}).backward()
    wanted = start - flat(torch.zeros_like(each) if each.grad is None else each.grad for each in whole.parameters())
    if name in COUPLED:
        assert relative_error(weights(model), wanted, start) > 1e-4
    elif name not in ("one over a count", "a count under the mask"):  # their count is hidden, which has its own warning
        assert relative_error(weights(model), wanted, start) < 1e-9


def test_the_warning_has_the_operation_and_its_line():
    (warning,) = named(Learner(COUPLED["advantages"]), batches(4))
    assert f"`std` at test_statistics_watch.py:{standardised.__code__.co_firstlineno + 1}," in warning


@pytest.mark.parametrize("arguments", [(1,), (3, "samples")])
def test_there_is_none_without_a_window_or_once_it_is_accepted(arguments):
    assert named(Learner(COUPLED["advantages"]), batches(4), kit.GradientAccumulation(*arguments)) == []


def test_following_changes_no_bit():
    followed, accepted = (Learner(COUPLED["advantages"]) for _ in range(2))
    assert named(followed, batches(4, 6), kit.GradientAccumulation(2))
    fit(accepted, batches(4, 6), kit.GradientAccumulation(2, "samples"))
    assert torch.equal(weights(followed), weights(accepted))


def test_it_waits_for_a_batch_of_several_rows_that_has_a_loss():
    class Declining(Learner):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 3 else self.loss(batch)

    data = [*batches(1), *batches(4, 2)]
    assert len(named(Declining(COUPLED["a baseline"]), data)) == 1


def test_and_for_one_that_fits():
    model = Learner(COUPLED["a baseline"])
    Shortage(model, model.first, lambda index, size: index == 1 and size > 2 and "forward")
    assert len(named(model, batches(4), kit.GradientAccumulation(3), kit.OOMSplit())) == 1


@pytest.mark.parametrize("name", ["gradient norms", "a count"])
def test_a_later_loss_of_manual_optimisation(name):
    class Manual(Learner):
        automatic_optimization = False

        def configure_optimizers(self):
            return [torch.optim.Adam(layer.parameters()) for layer in (self.first, self.last)]

        def training_step(self, batch):
            for optimizer, loss_of in zip(self.optimizers(), (APART["a count"], self.loss_of), strict=True):
                optimizer.zero_grad()
                self.manual_backward(loss := loss_of(Pass(self, batch)))
                optimizer.step()
                self.log("loss", loss, batch_size=1)

    callbacks = kit.GradientAccumulation(2), kit.GradientGuard(), kit.GradientNormClipping(0.1)
    assert len(named(Manual({**COUPLED, **APART}[name]), batches(4, 4), *callbacks)) == (name in COUPLED)


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("name", ["advantages", "a count"])
def test_the_first_rank_speaks_for_all(name, kind):
    def run(rank):
        model = Learner({**COUPLED, **APART}[name])
        del model.log_alpha
        options = parallel(kind, model, **({"find_unused_parameters": True} if kind == "ddp" else {}))
        return len(named(model, batches(4, seed=rank), **options))

    assert on_ranks(2, run) == [name in COUPLED, 0]


def test_compiled_code_is_not_compiled_again():
    counter = CompileCounter()
    bend = torch.compile(lambda values: values.tanh(), backend=counter, fullgraph=True)
    named(Learner(lambda p: F.mse_loss(bend(p.out), p.y)), batches(4))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("rows", "is_compiled", "cause"),
    [(4, False, None), (4, True, "has used `torch.compile`"), (1, False, "two or more rows")],
)
def test_the_run_says_once_that_it_has_not_looked(rows, is_compiled, cause, caplog):
    bend = torch.compile(lambda values: values.tanh(), backend="eager") if is_compiled else torch.tanh
    with caplog.at_level(logging.INFO, "lightning.pytorch.utilities.rank_zero"):
        fit(Learner(lambda p: F.mse_loss(bend(p.out), p.y)), batches(rows, 20), kit.GradientAccumulation(2))
    assert [cause in text for text in caplog.messages if "has not checked" in text] == [True] * bool(cause)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8).eval(), nn.Tanh(), nn.Linear(8, 8)),
        lambda: nn.Sequential(
            nn.Unflatten(1, (2, 4)), nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), nn.Flatten()
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Found .* module.s. in eval mode")
def test_torchs_own_module_may_be_compiled_in_place(make, monkeypatch):
    model, counter, data = Regressor(), CompileCounter(), regression(4)
    model.middle = make()
    start = copy.deepcopy(model)
    torch.compiler.reset()
    monkeypatch.setattr(convert_frame, "FRAME_COUNTER", 0)
    model.middle.compile(backend=counter)
    fit(model, data, kit.GradientAccumulation(2))
    assert counter.frame_count == 0
    assert_same_training(weights(model), plain_torch(start, in_windows(data, 2)), start)


def test_code_that_first_compiles_in_that_pass_runs():
    def tanh(values):
        torch.overrides.has_torch_function([values])  # as torch's attention layers do
        return values.tanh()

    bend, calls = torch.compile(tanh, backend="aot_eager", fullgraph=True), iter(range(3))
    model = Learner(lambda p: F.mse_loss((bend if next(calls) else torch.tanh)(p.out), p.y))
    wanted = Learner(lambda p: F.mse_loss(p.out.tanh(), p.y))
    assert named(model, batches(4)) == named(wanted, batches(4)) == []
    torch.testing.assert_close(weights(model), weights(wanted))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:Found .* module.s. in eval mode")
@pytest.mark.parametrize("way", ["whole", "by layer", "wrapped"])
def test_an_encoder_in_eval_mode_keeps_its_fast_path(way):
    def loss_of(p):
        with torch.no_grad():
            (encoder.layers if way == "by layer" else encoder).eval()
            encoded = encoder(p.x, src_key_padding_mask=p.mask == 0)
        padding.append(float(encoded[p.mask == 0].abs().sum()))
        encoder.train()
        return COUPLED["advantages"](p)

    encoder, padding = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 4, batch_first=True), 1).double(), []
    if way == "wrapped":
        encoder.forward = torch.no_grad()(encoder.forward)
    before = torch.overrides.has_torch_function
    assert len(named(Learner(loss_of), batches(4))) == 1
    assert padding == [0, 0, 0]
    assert torch.overrides.has_torch_function is before


@pytest.mark.parametrize("label", [torch.ones(()), torch.ones(1), torch.ones(STEPS)])
def test_a_first_dimension_that_may_be_time_or_a_bag_is_not_followed(label):
    class Pooling(Learner):
        def loss(self, batch):
            return (self.first(batch[0]).amax(0).mean(-1).squeeze() - batch[1]).square().mean()

    assert named(Pooling(None), [(each["x"], label) for each in batches(7)]) == []


def test_it_is_found_where_ranks_retry_together():
    def loss_of(p):
        torch.distributed.all_reduce(torch.ones(()))
        return COUPLED["advantages"](p)

    def run(rank):
        callbacks = kit.GradientAccumulation(3), kit.OOMSplit()
        return len(named(Learner(loss_of), batches(4, seed=rank), *callbacks, **parallel("ddp")))

    assert on_ranks(2, run) == [1, 0]


def test_no_tensor_is_kept_alive():
    def loss_of(p):
        reference = weakref.ref(p.out.exp() / p.out.std())
        gc.collect()
        alive.append(reference() is not None)
        return p.errors.mean()

    alive = []
    assert named(Learner(loss_of), batches(4)) == []
    assert alive == [False] * 3
