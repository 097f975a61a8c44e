"""Symptoms in the learning rate."""

from collections.abc import Iterator

import numpy as np

from lightning_gradkit.report.history import History
from lightning_gradkit.report.run import Run, label
from lightning_gradkit.report.series import RATE
from lightning_gradkit.report.symptoms.finding import FEWEST_STEPS, Finding

# A learning rate below this share of its peak does next to nothing.
SPENT = 1e-4


def zero_rate(run: Run, suffix: str, history: History) -> Iterator[Finding]:
    rates = run.curves.of(RATE).get(suffix)
    if rates is not None and rates.counts.sum() >= FEWEST_STEPS and not rates.peaks.any():
        yield Finding(
            f"Nothing has been learned{label(suffix)}: the learning rate has been 0 at every step.",
            "Check the scheduler. Lightning steps it once an epoch, unless `configure_optimizers` gives it "
            '`"interval": "step"`, so a warm-up from 0 can last for whole epochs.',
        )


def spent_rate(run: Run, suffix: str, history: History) -> Iterator[Finding]:
    """A schedule for epochs that is stepped in each batch is over almost at once."""
    rates = run.curves.of(RATE).get(suffix)
    if rates is None or rates.counts.sum() < 5 * FEWEST_STEPS or not rates.peaks.any():
        return
    end = np.flatnonzero(rates.peaks > SPENT * rates.peaks.max())[-1] + 1
    if rates.counts[:end].sum() < rates.counts.sum() / 4:
        yield Finding(
            f"The learning rate{label(suffix)} fell from {rates.peaks.max():.3g} to {rates.peaks[end]:.3g} by step "
            f"{int(rates.steps[end]):,}, and has stayed that low for most of the run.",
            'Check the scheduler\'s length and `interval`: one that counts epochs needs `"interval": "epoch"`.',
        )
