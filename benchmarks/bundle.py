"""What `GradKit()` costs, and the two loggers that look inside passes. The method is that of `steps`."""

import lightning_gradkit as kit
from benchmarks.common import table
from benchmarks.steps import race, report


def _with(*makers, **options):
    return lambda: {"callbacks": [make() for make in makers], **options}


def bundle():
    table("Cost of `GradKit()` and the inner loggers", "Case", "Step without", "Extra time")
    quiet = kit.GradKit, lambda: kit.GradientReport(print_summary=False)
    # 100 steps hold one step with histograms or activations.
    report("`GradKit()`", race(dict, _with(*quiet), repeats=6, turns=100))
    without = _with(*quiet, accumulate_grad_batches=2)
    loggers = _with(*quiet, kit.ActivationStatsLogger, kit.GradientNoiseScale, accumulate_grad_batches=2)
    report(
        "`ActivationStatsLogger()` and `GradientNoiseScale()`, added to `GradKit()`",
        race(without, loggers, repeats=6, turns=100, batches=2, shape=(8, 24)),
    )
