import math
import random
from pathlib import Path

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from lightning_gradkit import GradientAccumulation, GradientGuard, GradKitPrecision, OOMSplit
from lightning_gradkit.diagnosis.search import find_bad_rows
from tests.diagnosis.marked import MARK, dataset, dropping, lines, spoiled
from tests.helpers import (
    Applied,
    MemoryLogger,
    ReadsPerBatch,
    Regressor,
    Shortage,
    Tagger,
    assert_same_training,
    fit,
    flat,
    in_windows,
    pack_warnings,
    plain_torch,
    poisoned,
    regression,
    relative_error,
    stock_fp16,
    token_batches,
    weights,
)
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.filterwarnings(
    "ignore:GradientGuard dropped [0-9]+ bad sample", "ignore:Out of memory at step"
)


class Marked(Regressor):
    """A row whose first target is the mark has a finite loss, and a gradient that is not."""

    calls = 0

    def loss(self, batch):
        x, y = batch
        self.calls += 1
        output = self(x).to(y.dtype)
        trap = (output[:, 0] - output[:, 0].detach() + (y[:, 0] != MARK)).sqrt()
        return nn.functional.mse_loss(output + 0 * trap[:, None], y)


PLAN = {0: [3], 2: [0, 1, 7], 3: [5], 5: [2]}
WINDOWS = {
    "none": (1, list, {}),
    "trainer": (2, list, {"accumulate_grad_batches": 2}),
    "auto": (3, lambda: [GradientAccumulation(3)], {}),
    "batches": (2, lambda: [GradientAccumulation(2, "batches")], {}),
    "by size": (2, lambda: [GradientAccumulation(samples_per_step=16)], {}),
}


@pytest.mark.filterwarnings("ignore:`weight_by='batches'` gives")  # a batch that has lost rows is of another size
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("phase", ["input", "backward"])
@pytest.mark.parametrize("window", WINDOWS)
def test_the_gradient_is_that_of_all_other_rows(window, phase, split):
    size, callbacks, options = WINDOWS[window]
    bad, clean = spoiled(regression(6), PLAN, phase)
    model = Marked()
    if split:
        Shortage(model, model.middle, lambda _, rows: rows > 4 and "backward")
    trainer = fit(model, bad, dropping(), *callbacks(), *[OOMSplit()] * split, **options)
    assert_same_training(weights(model), plain_torch(Marked(), in_windows(clean, size)), Marked())
    assert [(line["batch_index"], line["row"]) for line in lines()] == [(i, r) for i in PLAN for r in PLAN[i]]
    assert ("batch[0] holds NaN" if phase == "input" else "the gradient is not finite") in lines()[0]["cause"]
    assert trainer.callback_metrics["grad/bad_samples"] == 6
    assert trainer.callback_metrics["grad/skipped_steps"] == 0
    assert split or model.calls == 6


@pytest.mark.parametrize(
    ("window", "options"),
    [("none", {}), ("trainer", {"find_unused_parameters": True}), ("auto", {"gradient_as_bucket_view": True})],
)
def test_all_ranks_apply_the_same_exact_gradient(window, options):
    size, callbacks, extra = WINDOWS[window]
    plans = [{1: [2], 4: list(range(8))}, {1: [0, 5], 3: [7], 5: list(range(8))}]
    data = [spoiled(regression(6, seed=rank), plans[rank]) for rank in range(2)]

    def run(rank):
        model = Marked()
        splits = [OOMSplit()] * (window == "auto")
        trainer = fit(model, data[rank][0], dropping(), *callbacks(), *splits, **extra, **parallel("ddp", **options))
        return weights(model), float(trainer.callback_metrics["grad/bad_samples"])

    (first, count), (second, other_count) = on_ranks(2, run)
    assert torch.equal(first, second)
    windows = [a + b for a, b in zip(*(in_windows(clean, size) for _, clean in data), strict=True)]
    assert_same_training(first, plain_torch(Marked(), windows), Marked())
    assert count == other_count == len(lines()) == 20
    assert {(line["batch_index"], line["row"]) for line in lines() if line["rank"]} >= {(1, 0), (1, 5), (3, 7)}


@pytest.mark.parametrize("has_hook", [False, True])
def test_ranks_in_lockstep_run_a_window_again_though_one_has_nothing_left_of_a_batch(has_hook):
    class GathersOnce(Marked):
        def training_step(self, batch):
            if not self.global_step:
                self.all_gather(torch.ones(()))
            return self.loss(batch)

    if has_hook:
        GathersOnce.on_before_zero_grad = lambda self, _: self.all_gather(torch.ones(()))
    data = [spoiled(regression(6, seed=rank), {2 + 3 * rank: list(range(8))}) for rank in range(2)]

    def run(rank):
        model = GathersOnce()
        fit(model, data[rank][0], dropping(), OOMSplit(), GradientAccumulation(2), **parallel("ddp"))
        return weights(model)

    windows = [a + b for a, b in zip(*(in_windows(clean, 2) for _, clean in data), strict=True)]
    for trained in on_ranks(2, run):
        assert_same_training(trained, plain_torch(Marked(), windows), Marked())


def test_nan_is_named_in_a_batch_that_is_a_list_of_samples():
    class Listed(Regressor):
        def training_step(self, batch):
            return self.loss([torch.stack([sample[key] for sample in batch]) for key in "xy"])

    ((x, y),), _ = spoiled(regression(1), {0: [3]})
    fit(Listed(), [[{"x": row, "y": target} for row, target in zip(x, y, strict=True)]], dropping())
    assert [(line["row"], line["cause"].count("holds NaN")) for line in lines()] == [(3, 1)]


@pytest.mark.parametrize(
    "plugin",
    [
        lambda: stock_fp16(256.0),
        lambda: GradKitPrecision(init_scale=256),
        lambda: GradKitPrecision("16-true", init_scale=256),
    ],
)
def test_in_fp16_a_bad_row_costs_neither_the_step_nor_the_scale(plugin):
    bad, clean = spoiled(regression(6), PLAN)
    model = Regressor()
    trainer = fit(model, bad, dropping(), GradientAccumulation(2), plugins=plugin())
    # Weights that are kept in fp16 are rounded to about 1% of these small updates.
    tolerance = 2e-2 if model.first.weight.dtype is torch.float16 else 5e-3
    assert_same_training(weights(model), plain_torch(Regressor(), in_windows(clean, 2)), Regressor(), tolerance)
    assert trainer.precision_plugin.scaler.get_scale() == 256


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_rows_without_labels_are_not_taken_for_bad(reduction):
    class Weighted(Tagger):
        def forward(self, tokens):
            return super().forward(tokens) / (tokens[:, :1, None] != 0)

    batches = token_batches([9, 14], samples=8, width=3)
    for batch in batches:
        batch["tokens"][:, 0].clamp_(min=1)
        batch["labels"][:3] = -100
    clean = [batches[0], {key: value[:7].clone() for key, value in batches[1].items()}]
    batches[1]["tokens"][7, 0], batches[1]["labels"][7, 0] = 0, 1
    model = Weighted(reduction)
    fit(model, batches, dropping(), GradientAccumulation(2, "tokens", loss_reduction=reduction))
    assert_same_training(weights(model), plain_torch(Weighted(), [clean]), Weighted())
    assert [line["row"] for line in lines()] == [7]


class Lively(Regressor):
    def __init__(self):
        super().__init__(norm=True)
        self.mean, self.seen, self.losses = torchmetrics.MeanSquaredError(), torchmetrics.SumMetric(), []

    def training_step(self, batch):
        output = self(batch[0])
        loss = nn.functional.mse_loss(output, batch[1])
        self.mean(output, batch[1])
        self.log("loss", loss, on_epoch=True)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def on_train_batch_end(self, outputs, *_):
        self.seen.update(1)
        self.losses.append(float(outputs["loss"]))


@pytest.mark.filterwarnings("ignore:Accumulation can't give this model")  # both runs have the same BatchNorm
def test_buffers_logs_metrics_and_clipping_are_as_if_the_rows_had_never_been_there():
    def run(batches, *callbacks):
        model, logger = Lively(), MemoryLogger()
        fit(model, batches, GradientAccumulation(2), *callbacks, logger=logger, gradient_clip_val=0.1)
        tags = ("loss_step", "loss_epoch", "mean", "grad/window_loss", "grad/window_items")
        return model.state_dict(), {tag: logger.values(tag) for tag in tags}, model.seen.compute(), model.losses[1::2]

    bad, clean = spoiled(regression(6), PLAN)
    torch.testing.assert_close(run(bad, dropping()), run(clean))


@pytest.mark.usefixtures("both_paths")
def test_a_healthy_run_is_the_same_and_waits_no_more():
    def run(guard):
        torch.manual_seed(0)
        model, reads = Regressor(), ReadsPerBatch()
        fit(model, DataLoader(dataset(bad=()), 10, shuffle=True), guard, reads, accumulate_grad_batches=2)
        return weights(model), reads.counts

    (found, reads), (wanted, plain_reads) = run(dropping()), run(GradientGuard())
    assert torch.equal(found, wanted)
    # On a CPU each value is read by itself, for free, and the loss is one more.
    assert all(count <= plain + 1 for count, plain in zip(reads, plain_reads, strict=True))
    assert not Path("bad_samples.jsonl").exists()


def passes_of(model):
    sizes = []
    model.first.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    return sizes


def test_an_overflow_of_the_loss_scale_starts_no_search():
    model = Regressor()
    sizes = passes_of(model)
    trainer = fit(model, regression(3), dropping(), plugins=stock_fp16(2.0**30))
    assert trainer.callback_metrics["grad/skipped_overflow"] == 3
    assert set(sizes) == {8}


@pytest.mark.parametrize("from_the_start", [False, True])
def test_bad_weights_start_no_search(from_the_start):
    class Damaged(Regressor):
        def on_train_batch_start(self, *_):
            self.last.bias.data[0] = math.nan

    model = Damaged()
    if from_the_start:
        model.on_train_batch_start()
    sizes = passes_of(model)
    with pack_warnings(), pytest.raises(RuntimeError, match=r"bias"):
        fit(model, regression(3), dropping(max_consecutive=2))
    assert set(sizes) == {8}


def test_at_most_half_a_window_is_dropped():
    batches = regression(3)
    bad, _ = spoiled(batches, {1: [0, 1, 2, 3, 4]})
    model = Regressor()
    with pack_warnings() as texts:
        trainer = fit(model, [*bad, poisoned(batches[0])], dropping())
    assert "dropped no samples at step 1" in texts[0]
    assert (trainer.callback_metrics["grad/skipped_steps"], trainer.callback_metrics["grad/bad_samples"]) == (2, 0)
    assert_same_training(weights(model), plain_torch(Regressor(), in_windows(batches[::2], 1)), Regressor())


def test_a_row_with_a_bad_loss_and_a_finite_gradient_is_dropped():
    class Offset(Regressor):
        def loss(self, batch):
            return super().loss(batch) + torch.where(batch[1] == MARK, math.inf, 0.0).mean()

    bad, clean = spoiled(regression(6), PLAN, "backward")
    model = Offset()
    fit(model, bad, dropping())
    assert_same_training(weights(model), plain_torch(Regressor(), in_windows(clean, 1)), Regressor())


def test_a_step_that_writes_into_its_batch_is_not_trained_on_twice_scaled_data():
    class Scaling(Regressor):
        def loss(self, batch):
            return super().loss((batch[0].mul_(2), batch[1]))

    bad, clean = spoiled(regression(3), {0: [1], 2: [4]})
    model = Scaling()
    with pack_warnings() as texts:
        fit(model, bad, dropping())
    assert "writes into its batch" in texts[0]
    assert_same_training(weights(model), plain_torch(Scaling(), in_windows(clean[1:], 1)), Regressor())


def test_an_optimizer_that_evaluates_again_gets_the_good_rows_and_their_loss():
    def lbfgs(parameters):
        return torch.optim.LBFGS(parameters, max_iter=3, line_search_fn="strong_wolfe")

    bad, clean = spoiled(regression(3), {0: [3], 2: [1]})
    model, wanted = Regressor().using(lbfgs), Regressor().using(lbfgs)
    fit(model, bad, dropping())
    fit(wanted, clean)
    assert_same_training(weights(model), weights(wanted), Regressor(), 1e-3)


def test_manual_optimisation_and_fsdp_are_refused():
    model = Regressor()
    model.automatic_optimization = False
    with pytest.raises(ValueError, match=r"manual optimisation.*Remove `drop_bad_samples=True`"):
        fit(model, regression(1), dropping())

    def run(rank):
        model = Regressor()
        with pytest.raises(ValueError, match="under FSDP"):
            fit(model, regression(1), dropping(), **parallel("fsdp2", model))

    on_ranks(2, run)


def test_the_search_finds_exactly_the_bad_rows_whatever_the_hints():
    generator = random.Random(0)
    for _ in range(300):
        size = generator.randint(1, 70)
        bad = set(generator.sample(range(size), generator.randint(1, max(1, size // 10))))
        hints = {row for row in range(size) if generator.random() < (0.7 if row in bad else 0.05)}
        found = find_bad_rows(size, lambda rows, bad=bad: "bad" if bad & set(rows) else None, hints, size)
        assert set(found) == bad


DIVISORS = {
    "labels": lambda labels: (labels != -100).sum(),
    "rows": len,
    "constant": lambda _: 50,
    "nothing": lambda _: 1,
}


@pytest.mark.parametrize("fits", [8, 7, 3])
@pytest.mark.parametrize("divisor", DIVISORS)
def test_what_is_left_of_a_batch_weighs_the_same_however_little_the_search_has_room_for(divisor, fits):
    class Divided(Tagger):
        def loss(self, batch):
            logits = self(batch["tokens"]) / (batch["tokens"][:, :1, None] != 0)
            total = nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="sum")
            return total / DIVISORS[divisor](batch["labels"])

    first, second = token_batches([20, 20], samples=8, width=9)
    for batch in (first, second):
        batch["tokens"].clamp_(min=1)
    second["tokens"][7, 0], second["labels"][7] = 0, 1
    left = {key: value[:7] for key, value in second.items()}
    share = DIVISORS[divisor](left["labels"]) / DIVISORS[divisor](second["labels"])
    model, reference = Divided(), Divided().double()
    ((reference.loss(first) + share * reference.loss(left)) / (1 + share)).backward()

    def is_searching():
        return model.head.bias.grad is not None and not model.head.bias.grad.isfinite().all()

    shortage = Shortage(model, model.layers[0], lambda _, rows: rows > fits and is_searching() and "forward")
    fit(model, [first, second], dropping(), applied := Applied(), accumulate_grad_batches=2)
    assert bool(shortage.failures) == (fits < 8)
    assert relative_error(applied.gradients[0], flat(p.grad for p in reference.parameters())) < 1e-5
