"""Every cell of docs/support.md. A feature must train as it does in one automatic fp32 process."""

import pytest
from lightning.pytorch.strategies import SingleDeviceStrategy

import lightning_gradkit as kit
from tests.callbacks.test_clipping import QUICK
from tests.helpers import (
    MemoryLogger,
    Tagger,
    fit,
    flat,
    relative_error,
    sgd,
    short_at,
    stock_fp16,
    token_batches,
    weights,
)
from tests.ranks import on_ranks, parallel, whole_weights
from tests.tables import tables

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step", "ignore:GradientGuard skipped")


def halve(trainer, module, optimizer):
    for parameter in module.parameters():
        if parameter.grad is not None:
            parameter.grad.mul_(0.5)


FEATURES = {
    "`GradientHistogramLogger`": kit.GradientHistogramLogger,
    "`GradientStatsLogger`": kit.GradientStatsLogger,
    "`GradientReport`": lambda: kit.GradientReport(print_summary=False),
    "`FinalGradientHook`": lambda: kit.FinalGradientHook(halve),
    "`GradientNormClipping`": QUICK["norm"],
    "`GradientValueClipping`": QUICK["value"],
    "`AdaptiveGradientClipping`": lambda: kit.AdaptiveGradientClipping(0.05),
    "`AutoClip`": QUICK["autoclip"],
    "`ZClip`": QUICK["zclip"],
    "`AdaGC`": QUICK["adagc"],
    "`GradientGuard`": kit.GradientGuard,
    "`GradientAccumulation`": lambda: kit.GradientAccumulation(3, "tokens"),
    "`OOMSkip`": kit.OOMSkip,
    "`OOMSplit`": kit.OOMSplit,
    "`GradKitPrecision`, mixed": lambda: kit.GradKitPrecision("16-mixed", 256),
    "`GradKitPrecision`, master weights": lambda: kit.GradKitPrecision("16-true", 256),
}
STRATEGIES = {"DDP": "ddp", "FSDP1": "fsdp1", "FSDP2": "fsdp2", "Manual, DDP": "ddp"}
OPTIONS = {
    "DeepSpeed, XLA": lambda: {"strategy": type("DeepSpeedStrategy", (SingleDeviceStrategy,), {})()},
    "Stock bf16-mixed": lambda: {"precision": "bf16-mixed"},
    "Stock 16-mixed": lambda: {"plugins": stock_fp16(256.0)},
    "Our 16-mixed": lambda: {"plugins": kit.GradKitPrecision("16-mixed", 256)},
    "Our 16-true": lambda: {"plugins": kit.GradKitPrecision("16-true", 256)},
    "Our bf16-true": lambda: {"plugins": kit.GradKitPrecision("bf16-true")},
}

COLUMNS = {}
for table in tables("support.md"):
    for row in table:
        for column, cell in row.items():
            if column != "Feature" and cell != "untested":
                COLUMNS.setdefault(column, {})[row["Feature"]] = cell


class Either(Tagger):
    def training_step(self, batch):
        if self.automatic_optimization:
            return self.loss(batch)
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        return None


def outcome(feature, column):
    """The trained weights and the logged values, or "refused"."""
    piece, model, logger = FEATURES[feature](), Either().using(sgd(0.5)), MemoryLogger()
    model.automatic_optimization = not column.startswith("Manual")
    options = parallel(STRATEGIES[column], model) if column in STRATEGIES else OPTIONS.get(column, dict)()
    callbacks = [] if "Precision" in feature else [piece]
    if not callbacks:
        options["plugins"] = piece
    batches = token_batches([9, 3, 0 if "Guard" in feature else 5, 20, 7])
    if "OOM" in feature:
        short_at(model, {1: "backward"})
    try:
        trainer = fit(model, batches, *callbacks, logger=logger, **options)
    except (ValueError, TypeError):
        assert model.global_step == 0
        return "refused"
    plugin = trainer.precision_plugin
    learned = whole_weights(trainer)
    if "true" in plugin.precision and "32" not in plugin.precision:
        learned = flat(plugin.state_dict()["masters"].values())
    return learned, logger.values("grad/norm") + logger.values("gradients/head/max")


@pytest.mark.parametrize("column", COLUMNS)
def test_each_cell(column, monkeypatch):
    monkeypatch.setattr("lightning_gradkit.report.page._chart", lambda history: "")

    def run(rank):
        return {feature: outcome(feature, column) for feature in COLUMNS[column]}

    for feature, found in (on_ranks(2, run)[0] if column in STRATEGIES else run(0)).items():
        assert ("refused" if found == "refused" else "yes") == COLUMNS[column][feature], feature
        if found != "refused":
            learned, logged = outcome(feature, "One process")
            tolerance = 5e-2 if "bf16" in column else 1e-2 if "16" in column or "Precision" in feature else 1e-4
            assert relative_error(found[0], learned, weights(Tagger())) < tolerance, feature
            assert found[1] == pytest.approx(logged, rel=tolerance), feature
