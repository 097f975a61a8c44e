"""What `weight_by="auto"` adds to a step."""

import statistics
import time
from unittest import mock

import torch

import lightning_gradkit as kit
from benchmarks.common import make_trainer, row, table, wait_for_device
from benchmarks.steps import WARMUP, Transformer, batches, race, report
from lightning_gradkit.batches.weighing import Weigher


def _accumulating(weight_by):
    return lambda: {"callbacks": [kit.GradientAccumulation(4, weight_by)]}


def weighting():
    table('Cost of `weight_by="auto"`', "Case", "Step", "Extra time")
    results = race(_accumulating("batches"), _accumulating("auto"), repeats=4, batches=4, turns=6)
    report('Against `weight_by="batches"`', results)
    step, weighing = _timed_inside_a_run()
    row("Weighing alone, timed inside the run", f"{1000 * step:.0f} ms", f"{100 * weighing / step:+.2f}%")


def _timed_inside_a_run(count=60):
    """The median seconds of a micro-batch, and of weighing it. Two whole runs differ by more than that."""
    weigh, starts, seconds = Weigher.weigh, [], []

    def timed(*arguments, **options):
        wait_for_device()
        starts.append(time.perf_counter())
        weight = weigh(*arguments, **options)
        seconds.append(time.perf_counter() - starts[-1])
        return weight

    with mock.patch.object(Weigher, "weigh", timed):
        data = torch.utils.data.DataLoader(list(batches(count)), batch_size=None)
        make_trainer(**_accumulating("auto")()).fit(Transformer(), data)
    return (starts[-1] - starts[WARMUP]) / (len(starts) - 1 - WARMUP), statistics.median(seconds[WARMUP:])
