"""With nothing configured, a run gives the big batch's gradient, or says why it can't."""

import lightning.pytorch as pl
import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.nn import functional as F

import lightning_gradkit as kit
from tests.callbacks.losses import CLASSES, Net, assert_exact, batch_of, big_batch, errors, root, run, tokens
from tests.helpers import relative_error, sgd
from tests.ranks import TIMEOUT, on_ranks, parallel


def uneven():
    return [batch_of(22, 20, 9, 1, seed=1), batch_of(4, 2, seed=2), batch_of(3, 24, 7, seed=3)]


def masked(out, labels):
    return (errors(out, labels) * (labels >= 0)).sum() / (labels >= 0).sum()


def summed(out, labels):
    return tokens(out, labels, reduction="sum")


MEANS = {
    "tokens": tokens,
    "shifted": lambda out, labels: tokens(out[:, :-1], labels[:, 1:]),
    "class weights": lambda out, labels: tokens(out, labels, weight=torch.arange(1.0, CLASSES + 1, dtype=out.dtype)),
    "smoothing": lambda out, labels: tokens(out, labels, label_smoothing=0.1),
    "mask": masked,
    "python count": lambda out, labels: summed(out, labels) / int((labels >= 0).sum()),
    "selection": lambda out, labels: errors(out, labels)[labels >= 0].mean(),
    "rows": lambda out, labels: errors(out, labels).sum(1).mean(),
    "len": lambda out, labels: errors(out, labels).sum() / len(out),
    "loop over rows": lambda out, labels: sum(map(F.cross_entropy, out, labels)) / len(out),
    "terms in proportion": lambda out, labels: errors(out, labels).mean() + 0.1 * out.pow(2).sum(-1).mean(),
}


@pytest.mark.parametrize("fits", [None, 2, 1])
@pytest.mark.parametrize("name", MEANS)
def test_accumulation_follows_the_loss(name, fits):
    model = Net(MEANS[name], fits)
    logger = assert_exact(model, uneven(), kit.GradientAccumulation(3), *([kit.OOMSplit()] if fits else []))
    assert logger.values("grad/window_loss") == [pytest.approx(big_batch(model, uneven())[1])]
    assert logger.values("grad/window_items") == [9]


@pytest.mark.parametrize("fits", [2, 1])
@pytest.mark.parametrize("name", MEANS)
def test_a_split_follows_the_loss_without_accumulation(name, fits):
    model, batches = Net(MEANS[name], fits), [batch_of(22, 20, 4, 2, 9)]
    logger = assert_exact(model, batches, kit.OOMSplit())
    assert logger.values("loss") == [pytest.approx(big_batch(model, batches)[1])]


def test_the_readmes_callbacks_split_a_masked_batch_exactly():
    callbacks = kit.GradientHistogramLogger(), kit.GradientGuard(), kit.OOMSplit(), kit.GradientNormClipping(1e6)
    (gradient,), _, said = run(Net(tokens, 2), [batch_of(22, 20, 4, 2)], *callbacks)
    assert relative_error(gradient, big_batch(Net(tokens), [batch_of(22, 20, 4, 2)])[0]) < 1e-5
    assert not [text for text in said if "histogram" not in text.lower()]


def test_shift_labels_alone_does_not_fall_back_to_samples():
    halves = [batch_of(22, 20), batch_of(4, 2, seed=1)]
    assert_exact(Net(MEANS["shifted"]), halves, kit.GradientAccumulation(2, shift_labels=True))


def test_a_split_under_lightnings_own_accumulation_keeps_each_batchs_weight():
    model = Net(masked, 2)
    (gradient,), _, said = run(model, uneven(), kit.OOMSplit(), accumulate_grad_batches=3)
    assert relative_error(gradient, sum(big_batch(model, [batch])[0] for batch in uneven()) / 3) < 1e-5
    assert not said


@pytest.mark.parametrize("accumulation", [False, True])
@pytest.mark.parametrize("name", ["tokens", "loop over rows", "python count"])
def test_two_ranks(name, accumulation):
    model = Net(MEANS[name], 2)
    own = [uneven()[:2], [uneven()[2], batch_of(1, seed=4)]] if accumulation else [uneven()[:1], uneven()[1:2]]

    def train(rank):
        callbacks = [kit.OOMSplit(), *([kit.GradientAccumulation(2)] if accumulation else [])]
        return run(model, own[rank], *callbacks, **parallel("ddp"))[::2]

    wanted = big_batch(model, own[0] + own[1])[0] if accumulation else sum(big_batch(model, b)[0] for b in own) / 2
    for (gradient,), said in on_ranks(2, train):
        assert relative_error(gradient, wanted) < 1e-5
        assert not said


def test_manual_optimisation_follows_the_loss():
    class Manual(Net):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    assert_exact(Manual(masked), uneven(), kit.GradientAccumulation(3))


class FusedMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        ctx.shape = values.shape
        return values.mean()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.expand(ctx.shape) / ctx.shape.numel()


@pytest.mark.parametrize(
    ("loss_of", "cause"),
    [(root, "as Dice and RMSE do"), (lambda *both: FusedMean.apply(errors(*both)), "does not show what it averages")],
    ids=["root", "fused"],
)
def test_a_loss_that_hides_its_denominator_is_weighted_by_samples_and_says_so_once(loss_of, cause):
    model = Net(loss_of)
    gradients, _, said = run(model, uneven() * 2, kit.GradientAccumulation(3))
    wanted = sum(len(batch["x"]) * big_batch(model, [batch])[0] for batch in uneven()) / 9
    assert relative_error(gradients[0], wanted) < 1e-5
    assert len(said) == 1
    assert "samples" in said[0]
    assert cause in said[0]


def test_terms_with_different_denominators_follow_the_main_one_and_say_so_once():
    model = Net(lambda out, labels: 1e-4 * out.pow(2).mean() + tokens(out, labels))
    gradients, _, said = run(model, uneven() * 2, kit.GradientAccumulation(3))
    assert relative_error(gradients[0], big_batch(model, uneven())[0]) < 1e-4
    assert len(said) == 1
    assert "different denominators" in said[0]


def test_ranks_that_follow_different_terms_fall_back_to_samples():
    def detection(out, labels):
        background = out.pow(2).mean()
        return background + tokens(out, labels) if (labels >= 0).any() else background

    model, own = Net(detection), [[batch_of(3, 1), batch_of(2, 2)], [batch_of(0, 0, 0, seed=1), batch_of(4, seed=2)]]

    def train(rank):
        return run(model.using(sgd(0.0)), own[rank] * 2, kit.GradientAccumulation(2), **parallel("ddp"))[::2]

    wanted = sum(len(batch["x"]) * big_batch(model, [batch])[0] for batch in own[0] + own[1]) / 8
    results = on_ranks(2, train)
    for gradients, _ in results:
        assert relative_error(gradients[-1], wanted) < 1e-5
    assert any("ranks" in text and "samples" in text for text in results[0][1])


@pytest.mark.parametrize("fits", [None, 2])
def test_a_declared_sum_is_divided_by_the_samples(fits):
    model = Net(summed, fits)
    (gradient,), logger, said = run(model, uneven(), kit.GradientAccumulation(3, loss_reduction="sum"), kit.OOMSplit())
    assert relative_error(gradient, big_batch(model, uneven())[0] / 9) < 1e-5
    assert (logger.values("grad/window_items"), said) == ([9], [])


def test_the_chunks_of_an_undeclared_sum_add_up():
    assert_exact(Net(summed, 2), [batch_of(22, 20, 4, 2, 9)], kit.OOMSplit())


@pytest.mark.parametrize(
    "loss_of",
    [lambda out, labels: summed(out, labels) / 1000, lambda out, labels: MEANS["rows"](out, labels) * len(out)],
)
def test_a_sum_that_looks_like_a_mean_is_caught_and_the_remedy_works(loss_of):
    model, batches = Net(loss_of, 2), [batch_of(22, 20, 4, 2)]
    assert any("loss_reduction='sum'" in text and "inexact" in text for text in run(model, batches, kit.OOMSplit())[2])
    assert_exact(model, batches, kit.OOMSplit(loss_reduction="sum"))


EMPTY = {
    "tokens": tokens,
    "mask": masked,
    "clamped": lambda out, labels: summed(out, labels) / (labels >= 0).sum().clamp(min=1),
    "python max": lambda out, labels: summed(out, labels) / max(int((labels >= 0).sum()), 1),
    "selection": MEANS["selection"],
    "guarded": lambda out, labels: tokens(out, labels) if (labels >= 0).any() else out.sum() * 0,
}


@pytest.mark.parametrize("counts", [(0, 0, 5, 9, 2, 0), (3, 8, 1, 0, 0, 0)])
@pytest.mark.parametrize("name", EMPTY)
def test_a_chunk_with_nothing_to_count_adds_nothing(name, counts):
    model, batches = Net(EMPTY[name], 2), [batch_of(*counts)]
    logger = assert_exact(model, batches, kit.OOMSplit())
    assert logger.values("loss") == [pytest.approx(big_batch(model, batches)[1])]


@pytest.mark.parametrize("position", [0, 1, 3])
@pytest.mark.parametrize("name", EMPTY)
def test_a_micro_batch_with_nothing_to_count_adds_nothing(name, position):
    model, batches = Net(EMPTY[name]), uneven()
    batches.insert(position, batch_of(0, 0))
    logger = assert_exact(model, batches, kit.GradientAccumulation(4))
    assert logger.values("grad/window_loss") == [pytest.approx(big_batch(model, batches)[1])]
    assert torch.tensor(logger.values("loss")).isfinite().all()


def test_an_explicit_weight_is_obeyed_and_questioned_once():
    model = Net(tokens)
    gradients, _, said = run(model, uneven() * 2, kit.GradientAccumulation(3, "samples"))
    wanted = sum(len(batch["x"]) * big_batch(model, [batch])[0] for batch in uneven()) / 9
    assert relative_error(gradients[0], wanted) < 1e-5
    assert len(said) == 1
    assert "`weight_by='samples'`" in said[0]


@pytest.mark.parametrize(("name", "weight_by"), [("tokens", "tokens"), ("terms in proportion", "samples")])
def test_an_explicit_weight_that_agrees_with_the_loss_is_not_questioned(name, weight_by):
    assert_exact(Net(MEANS[name], 2), uneven(), kit.GradientAccumulation(3, weight_by), kit.OOMSplit())


def test_a_sharded_loss_accumulates():
    class Sharded(Net):
        def configure_model(self):
            style = ColwiseParallel(input_layouts=Replicate(), output_layouts=Shard(-1), use_local_output=False)
            parallelize_module(self.layers[2], self.device_mesh["tensor_parallel"], style)

        def training_step(self, batch, batch_idx):
            with loss_parallel():
                return self.loss(batch)

        def backward(self, loss):
            with loss_parallel():
                loss.backward()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, foreach=False)

    def train(rank):
        strategy = pl.strategies.ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2, timeout=TIMEOUT)
        return run(Sharded(tokens), uneven(), kit.GradientAccumulation(3), strategy=strategy, devices=2)[::2]

    for (gradient,), said in on_ranks(2, train):
        assert relative_error(gradient, big_batch(Net(tokens), uneven())[0]) < 1e-5
        assert not said


@pytest.mark.parametrize("make", [kit.OOMSplit, lambda: kit.GradientAccumulation(1)])
def test_a_fresh_zero_from_one_rank_drops_its_batch(make):
    class GivesUp(Net):
        def training_step(self, batch, batch_idx):
            return torch.zeros((), requires_grad=True) if self.global_rank == 1 else self.loss(batch)

    def train(rank):
        gradients, logger, _ = run(GivesUp(tokens), [uneven()[rank]], make(), **parallel("ddp"))
        return gradients, logger.values("grad/dropped_batches")

    results = on_ranks(2, train)
    for (gradient,), _ in results:
        assert relative_error(gradient, big_batch(Net(tokens), uneven()[:1])[0]) < 1e-5
    assert results[0][1] == [1]
