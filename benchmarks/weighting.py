"""What `weight_by="auto"` adds to a step."""

import statistics
import time
from contextlib import nullcontext
from unittest import mock

import torch

import lightning_gradkit as kit
from benchmarks.common import make_trainer, row, table, wait_for_device
from benchmarks.steps import WARMUP, Transformer, batches, race, report
from lightning_gradkit.batches.trees import tensors_in
from lightning_gradkit.batches.weighing import Weigher
from lightning_gradkit.ops.batch_statistics import FollowRows


def _accumulating(weight_by):
    return lambda: {"callbacks": [kit.GradientAccumulation(4, weight_by)]}


def weighting():
    table('Cost of `weight_by="auto"`', "Case", "Step", "Extra time")
    results = race(_accumulating("batches"), _accumulating("auto"), repeats=4, batches=4, turns=6)
    report('Against `weight_by="batches"`', results)
    step, weighing = _timed_inside_a_run()
    row("Weighing alone, timed inside the run", f"{1000 * step:.0f} ms", f"{100 * weighing / step:+.2f}%")
    plain, followed = _forward_passes()
    row(
        "The one forward pass whose rows are followed",
        f"{1000 * plain:.0f} ms",
        f"{100 * (followed / plain - 1):+.0f}%",
    )


def _forward_passes(count=20):
    """The median seconds of a forward pass as it is, and while it is searched for a statistic of the batch."""
    model, seconds = Transformer(), ([], [])
    model.log = lambda *_: None
    for batch in batches(count):
        tensors = [tensor for _, tensor in tensors_in(batch)]
        for timings, context in zip(
            seconds, (nullcontext(), FollowRows(tensors, len(tensors[0])).watching()), strict=True
        ):
            start = time.perf_counter()
            with context:
                model.training_step(batch)
            timings.append(time.perf_counter() - start)
    return [statistics.median(timings) for timings in seconds]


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
