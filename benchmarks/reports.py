"""Whether the report's time and size stay flat as a run grows. The steps are simulated, and the report is real."""

import io
import time

import numpy as np
import torch

from benchmarks.common import row, table
from lightning_gradkit.core.records import SkipReason, StepRecord
from lightning_gradkit.core.stats import RunStats
from lightning_gradkit.report import page
from lightning_gradkit.report.history import Histories
from lightning_gradkit.report.run import Details, ModelFacts, Run
from lightning_gradkit.report.series import ACTIVATION, EVENT, LOSS, RATE, UPDATE_RATIO

LENGTHS = (1_000, 10_000, 100_000, 1_000_000)
BLOCKS = [f"blocks.{index}" for index in range(24)]


def simulate(steps, run, histories):
    """Add steps as the report's stage does, with a skip and a split in every 1,000."""
    rng = np.random.default_rng(steps.start)
    spreads = [dict(zip(BLOCKS, norms, strict=True)) for norms in rng.lognormal(0, 0.3, (997, len(BLOCKS))).tolist()]
    for step, noise in zip(steps, rng.lognormal(0, 0.2, len(steps)).tolist(), strict=True):
        skip = SkipReason.SPIKE if step % 1000 == 300 else None
        record, spread = StepRecord(step, step, "", False, (), skip, {"norm": noise, "limit": 2.0}), spreads[step % 997]
        histories.of(record, BLOCKS).add(record, spread)
        run.stats.record_step(record)
        run.curves.add(LOSS, "", step, noise * (1 + 9 / (1 + step / 100)))
        run.curves.add(RATE, "", step, (1 + step) ** -0.5)
        if step % 1000 == 700:
            run.curves.add(EVENT, "split_batches", step, 1)
        if step % 100 == 0:
            for block, value in spread.items():
                for kind in (*ACTIVATION, UPDATE_RATIO):
                    run.curves.add(kind, block, step, value / 4)


def reports():
    title = f"The report of a simulated run of {len(BLOCKS)} blocks, with activations"
    table(title, "Steps", "Adding a step", "Drawing the page", "Against 1,000 steps", "Page", "In a checkpoint")
    histories, details = Histories(), Details()
    model = ModelFacts("Simulated", dict.fromkeys(BLOCKS, 10**6), [], BLOCKS)
    run, done, first = Run(model.name, RunStats(), histories.by_suffix, details.curves, model), 0, None
    for length in LENGTHS:
        start = time.process_time()
        simulate(range(done, length), run, histories)
        adding, done, drawing = (time.process_time() - start) / (length - done), length, []
        for _ in range(4):
            start = time.process_time()
            content = page.render([run])
            drawing.append(time.process_time() - start)
        first = first or min(drawing)
        torch.save([histories.state_dict(), details.state_dict()], stored := io.BytesIO())
        times = f"{1e6 * adding:.0f} µs", f"{min(drawing):.2f} s", f"{min(drawing) / first:.2f}x"
        row(f"{length:,}", *times, f"{len(content) / 1e3:.0f} kB", f"{stored.tell() / 1e3:.0f} kB")
