"""Every cell of docs/support.md, against plain torch in float64, with different data on each rank.

A new row of the tables needs an entry in FEATURES, and a new column one in COLUMNS.
"""

import contextlib
import io
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import SingleDeviceStrategy

import lightning_gradkit as kit
from tests import reference
from tests.helpers import (
    MemoryLogger,
    Tagger,
    fit,
    flat,
    joined,
    relative_error,
    sgd,
    short_at,
    stock_fp16,
    token_batches,
    weights,
)
from tests.ranks import on_ranks, parallel, whole_weights
from tests.reference import of_group
from tests.tables import tables

pytestmark = [
    pytest.mark.filterwarnings("ignore:Out of memory at step", "ignore:GradientGuard skipped"),
    pytest.mark.usefixtures("no_charts"),
]

LR, BATCHES, FP16, BF16 = 0.5, 5, 1e-2, 5e-2


@dataclass
class Column:
    """`strategy` is a kind that `parallel` knows, for two ranks. `options` gives further arguments of the Trainer."""

    strategy: str | None = None
    options: Callable = dict
    manual: bool = False
    tolerance: float = 1e-5

    @property
    def ranks(self):
        return 2 if self.strategy else 1


COLUMNS = {
    "One process": Column(),
    "DDP": Column("ddp"),
    "FSDP1": Column("fsdp1"),
    "FSDP2": Column("fsdp2"),
    "Manual": Column(manual=True),
    "Manual, DDP": Column("ddp", manual=True),
    "XLA": Column(options=lambda: {"strategy": type("XLAStrategy", (SingleDeviceStrategy,), {})()}),
    "Stock bf16-mixed": Column(options=lambda: {"precision": "bf16-mixed"}, tolerance=BF16),
    "Stock 16-mixed": Column(options=lambda: {"plugins": stock_fp16(256.0)}, tolerance=FP16),
    "Our 16-mixed": Column(options=lambda: {"plugins": kit.GradKitPrecision("16-mixed", 256)}, tolerance=FP16),
    "Our 16-true": Column(options=lambda: {"plugins": kit.GradKitPrecision("16-true", 256)}, tolerance=FP16),
    "Our bf16-true": Column(options=lambda: {"plugins": kit.GradKitPrecision("bf16-true")}, tolerance=BF16),
}


def even_batches(rank, is_last):
    """Every row of a step has as many labels, so that samples, tokens and ranks all weigh alike."""
    return [token_batches([4 * width], 10 * rank + width, width=width)[0] for width in (5, 4, 1, 3, 2)]


def uneven_batches(rank, is_last):
    return token_batches([[9, 1, 22, 20, 2], [2, 17, 4, 1, 11]][rank], rank, width=6)


def one_batch_without_labels(rank, is_last):
    batches = even_batches(rank, is_last)
    if is_last:
        batches[2]["labels"].fill_(-100)
    return batches


def in_steps_of(size):
    return lambda column: [
        [(rank, index) for rank in range(column.ranks) for index in range(start, min(start + size, BATCHES))]
        for start in range(0, BATCHES, size)
    ]


def after_skipping(column):
    """The failure in backward costs all ranks their batch, and the one in forward only the last rank.

    Where ranks wait for each other inside a pass, that one too costs all ranks their batch.
    """
    steps = in_steps_of(1)(column)
    if column.manual or column.strategy in ("fsdp1", "fsdp2"):
        return steps[::2]
    return [step for step in (steps[0], steps[2], steps[3][:-1], steps[4]) if step]


@dataclass
class Feature:
    """A row of the tables.

    Attributes:
        make: Gives the callback or plugin.
        rules: Gives what it does to the gradient, as rules from tests/reference.py.
        data: Gives a rank's batches.
        steps: Gives, for a column, the (rank, index) of the batches in each step's one big batch.
        shortage: The phase in which a batch, by index, runs out of memory on the last rank. Two samples fit.
        logged: For each tag, its value from a `reference.Step`.
        printed: For each pattern in the standard output, its number from all the steps.
        tolerance: The least that it needs in any column.
    """

    make: Callable
    rules: Callable = list
    data: Callable = even_batches
    steps: Callable = field(default=in_steps_of(1))
    shortage: dict = field(default_factory=dict)
    logged: dict = field(default_factory=dict)
    printed: dict = field(default_factory=dict)
    tolerance: float = 0.0


def clipping(callback, rule, **arguments):
    return Feature(lambda: callback(**arguments), lambda: [rule(**arguments)])


def halve(trainer, module, optimizer):
    for parameter in module.parameters():
        if parameter.grad is not None:
            parameter.grad.mul_(0.5)


SHORTAGE = {1: "backward", 3: "forward"}
FEATURES = {
    "`GradientHistogramLogger`": Feature(
        lambda: kit.GradientHistogramLogger(1),
        logged={
            "gradients/head/max": lambda step: of_group(step.raw, "head").max(),
            "gradients/embed/min": lambda step: of_group(step.raw, "embed").min(),
            "weights/head/max": lambda step: of_group(step.weights, "head").max(),
        },
    ),
    "`GradientStatsLogger`": Feature(
        kit.GradientStatsLogger,
        logged={
            "grad/norm": lambda step: step.norm(),
            "grad/norm_clipped": lambda step: step.norm(),
            "grad_norm/layers.1": lambda step: step.norm("layers.1"),
            "weight_norm/head": lambda step: of_group(step.weights, "head").norm(),
            "update_ratio/head": lambda step: LR * step.norm("head") / of_group(step.weights, "head").norm(),
        },
    ),
    "`GradientReport`": Feature(
        kit.GradientReport,
        printed={r"Steps applied +(\d+)": len, r"Gradient norm.* max ([\d.]+)": lambda s: max(x.norm() for x in s)},
    ),
    "`FinalGradientHook`": Feature(lambda: kit.FinalGradientHook(halve), lambda: [reference.multiply(0.5)]),
    "`GradientNormClipping`": clipping(kit.GradientNormClipping, reference.by_norm, max_norm=0.2),
    "`GradientValueClipping`": clipping(kit.GradientValueClipping, reference.by_value, max_value=0.02),
    "`AdaptiveGradientClipping`": clipping(kit.AdaptiveGradientClipping, reference.by_unit, ratio=0.05),
    "`AutoClip`": clipping(kit.AutoClip, reference.autoclip, percentile=25, history_size=3),
    "`ZClip`": clipping(kit.ZClip, reference.zclip, alpha=0.8, z_threshold=0.5, warmup_steps=2, max_norm=5),
    "`AdaGC`": clipping(kit.AdaGC, reference.adagc, beta=0.8, warmup_steps=2, max_norm=0.3),
    "`GradientGuard`": Feature(kit.GradientGuard, data=one_batch_without_labels),
    "`GradientAccumulation`": Feature(
        lambda: kit.GradientAccumulation(3, "tokens"),
        data=uneven_batches,
        steps=in_steps_of(3),
        logged={"grad/window_loss": lambda step: step.loss},
    ),
    "`OOMSkip`": Feature(kit.OOMSkip, steps=after_skipping, shortage=SHORTAGE),
    "`OOMSplit`": Feature(
        kit.OOMSplit,
        steps=lambda column: after_skipping(column) if column.manual else in_steps_of(1)(column),
        shortage=SHORTAGE,
    ),
    # The batch without labels stands for an overflow, which the plugin has to skip on all ranks.
    "`GradKitPrecision`, mixed": Feature(
        lambda: kit.GradKitPrecision("16-mixed", 256), data=one_batch_without_labels, tolerance=FP16
    ),
    "`GradKitPrecision`, master weights": Feature(
        lambda: kit.GradKitPrecision("16-true", 256), data=one_batch_without_labels, tolerance=FP16
    ),
}

CELLS = {}
for table in tables("support.md"):
    for row in table:
        for title, cell in row.items():
            if title != "Feature" and cell not in ("untested", "simulated"):
                CELLS.setdefault(title, {})[row["Feature"]] = cell


class Either(Tagger):
    def training_step(self, batch):
        if self.automatic_optimization:
            return self.loss(batch)
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        return None


def train(feature, column, rank):
    """One rank's weights, logger and output, or the text of the error that refused the run."""
    piece, model, logger = feature.make(), Either().using(sgd(LR)), MemoryLogger()
    model.automatic_optimization = not column.manual
    options = {**(parallel(column.strategy, model) if column.strategy else {}), **column.options()}
    if isinstance(piece, Precision):
        options["plugins"] = piece
    callbacks, is_last = [] if isinstance(piece, Precision) else [piece], rank == column.ranks - 1
    if feature.shortage and is_last:
        short_at(model, feature.shortage, fits=2)
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            trainer = fit(model, feature.data(rank, is_last), *callbacks, logger=logger, **options)
    except (ValueError, TypeError) as error:
        if model.global_step:
            raise
        return str(error)
    masters = trainer.precision_plugin.state_dict().get("masters")
    return flat(masters.values()) if masters else whole_weights(trainer), logger, output.getvalue()


def expected(feature, column, rules):
    data = [feature.data(rank, rank == column.ranks - 1) for rank in range(column.ranks)]
    training = reference.Training(Tagger(), LR, rules)
    for step in feature.steps(column):
        batches = [data[rank][index] for rank, index in step]
        # A rank's mean over no labels is NaN, and that spoils the step for all.
        if all((batch["labels"] != -100).any() for batch in batches):
            training.step(joined(batches))
    return training


def check(name, column, results):
    feature = FEATURES[name]
    wanted, tolerance = expected(feature, column, feature.rules()), max(feature.tolerance, column.tolerance)
    for learned, _, _ in results:
        assert relative_error(learned, weights(wanted.model), weights(Tagger())) < tolerance, name
    _, logger, output = results[0]
    for tag, value in feature.logged.items():
        assert logger.values(tag) == pytest.approx([float(value(step)) for step in wanted.steps], rel=tolerance), tag
    for pattern, value in feature.printed.items():
        assert float(re.search(pattern, output)[1]) == pytest.approx(value(wanted.steps), rel=max(tolerance, 5e-3))


@pytest.mark.parametrize("title", CELLS)
def test_each_cell(title):
    column = COLUMNS[title]

    def run(rank):
        return {name: train(FEATURES[name], column, rank) for name in CELLS[title]}

    by_rank = on_ranks(column.ranks, run) if column.strategy else [run(0)]
    for name, cell in CELLS[title].items():
        results = [each[name] for each in by_rank]
        refusals = [result for result in results if isinstance(result, str)]
        assert cell in ("yes", "refused")
        assert len(refusals) == (column.ranks if cell == "refused" else 0), (name, refusals)
        if cell == "yes":
            check(name, column, results)
        for text in refusals:
            # Lightning itself turns a foreign precision plugin away from FSDPStrategy.
            assert re.search(r"\w+", name)[0] in text or "FSDPPrecision" in text, (name, text)


@pytest.mark.parametrize("title", ["One process", "DDP"])
@pytest.mark.parametrize("name", [name for name, feature in FEATURES.items() if feature.rules()])
def test_a_rule_that_did_nothing_would_fail_even_the_widest_tolerance(name, title):
    feature, column = FEATURES[name], COLUMNS[title]
    without, wanted = (weights(expected(feature, column, rules).model) for rules in ([], feature.rules()))
    assert relative_error(without, wanted, weights(Tagger())) > 2 * BF16
