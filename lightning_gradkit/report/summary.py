"""A run in a few rows: what the console and the page both show."""

from collections.abc import Iterator

import numpy as np

from lightning_gradkit.core.timer import PHASES
from lightning_gradkit.report.findings import findings
from lightning_gradkit.report.run import CAUSES, Run, label
from lightning_gradkit.report.series import BAD_LOSS, LOSS, RATE, Series
from lightning_gradkit.report.symptoms.gradients import NEARLY_ALWAYS
from lightning_gradkit.report.symptoms.loss import NO_BETTER
from lightning_gradkit.utils.messages import truncate_list

FEWEST_FOR_A_TREND = 100
_TRY_OTHER_RATES = "If the model is new, try a learning rate 10 times lower, then higher"
_TRY_ALL = "Some parameters are in no optimizer: if they are meant to learn, add them in `configure_optimizers`"
_TRY_LESS_CLIPPING = "Clipping acts on nearly every step: try a higher limit, and then other learning rates"


def rows(run: Run) -> list[tuple[str, str]]:
    counts, seconds = run.stats.counts, run.stats.seconds
    causes = [f"{counts[f'skipped_{cause}']:,} {CAUSES[cause]}" for cause in CAUSES if counts[f"skipped_{cause}"]]
    bad = counts["bad_samples"]
    table = [
        ("Steps applied", f"{counts['applied_steps']:,}"),
        ("Steps skipped", f"{counts['skipped_steps']:,}" + (f" ({', '.join(causes)})" if causes else "")),
        ("Samples dropped", f"{counts['dropped_samples'] + bad:,}" + (f" ({bad:,} bad)" if bad else "")),
    ]
    optional = {
        "dropped_batches": "Batches dropped",
        "split_batches": "Batches split",
        "lost_batches": "Batches lost in mid-window",
        "rollbacks": "Rollbacks",
    }
    table += [(name, f"{counts[key]:,}") for key, name in optional.items() if counts[key]]
    table += _loss_rows(run)
    for suffix, rates in run.curves.of(RATE).items():
        spread = f"first {_rate_at(rates, 0)}, highest {rates.peaks.max():.3g}, last {_rate_at(rates, -1)}"
        table.append((f"Learning rate{label(suffix)}", spread if rates.varies else f"{rates.peaks[0]:.3g}"))
    for suffix, history in run.histories.items():
        rate = run.stats.clip_rate(suffix)
        if rate or (rate is not None and np.isfinite(history.peak("limit")).any()):
            table.append((f"Clip rate{label(suffix)}", f"{rate:.1%}"))
        if history.percentile(50) is not None:
            levels = [f"p{percent} {history.percentile(percent):.3g}" for percent in (10, 50, 90, 99)]
            table.append(
                (f"Gradient norm{label(suffix)}", ", ".join([*levels, f"max {np.nanmax(history.peak('norm')):.3g}"]))
            )
    if seconds.get("steps"):
        times = [f"{phase} {1000 * seconds.get(phase, 0) / seconds['steps']:.3g} ms" for phase in PHASES]
        table.append(("Time per step", ", ".join(times)))
    if run.model.unreached is not None:
        table.append(("Never got a gradient", truncate_list(run.model.unreached) or "none"))
    untrained = {"In no optimizer": run.model.left_out, "Frozen": run.model.frozen}
    return table + [(title, truncate_list(names)) for title, names in untrained.items() if names]


def _rate_at(rates: Series, span: int) -> str:
    """A span of several steps has only their mean."""
    mean, peak = f"{rates.means[span]:.3g}", f"{rates.peaks[span]:.3g}"
    return mean if mean == peak else f"{mean} (mean of {rates.counts[span]:,.0f} steps)"


def _loss_rows(run: Run) -> Iterator[tuple[str, str]]:
    not_finite = run.curves.of(BAD_LOSS)
    for suffix, losses in run.curves.of(LOSS).items():
        first, last = run.first_loss(suffix), f"{losses.means[-1]:.3g}"
        if suffix in not_finite and not_finite[suffix].peaks[-1] >= losses.steps[-1] + losses.counts[-1]:
            last = "not finite"
        peak = f"highest {losses.peaks.max():.3g}, " if losses.peaks.max() > 10 * abs(first) else ""
        lowest = min(first, losses.means.min())
        yield f"Loss{label(suffix)}", f"first {first:.3g}, {peak}lowest {lowest:.3g}, last {last}"
        if len(run.curves.of(LOSS)) == 1 and _is_flat(losses, first):
            cause = _rate_behind_flat_loss(run.curves.of(RATE).get(suffix)) or (_TRY_ALL if run.model.left_out else "")
            if cause or not findings(run):
                is_clipped = (run.stats.clip_rate(suffix) or 0.0) >= NEARLY_ALWAYS
                yield "Loss trend", f"flat. {cause or (_TRY_LESS_CLIPPING if is_clipped else _TRY_OTHER_RATES)}"
    for suffix, bad in not_finite.items():
        span = f"from step {int(bad.steps[0]):,} to {int(bad.peaks[-1]):,}"
        yield f"Loss not finite{label(suffix)}", f"in {int(bad.counts.sum()):,} applied steps, {span}"


def _rate_behind_flat_loss(rates: Series | None) -> str:
    if rates is not None and rates.peaks.any() and not rates.peaks[len(rates) // 2 :].any():
        since = int(rates.steps[np.flatnonzero(rates.peaks)[-1] + 1])
        return f"The learning rate has been 0 since step {since:,}: check the scheduler's length and `interval`"
    if rates is not None and rates.peaks[-1] == rates.peaks.max() > rates.peaks[len(rates) * 3 // 4]:
        return "The learning rate is still rising: check the warm-up's length and the scheduler's `interval`"
    return ""


def _is_flat(losses: Series, first: float) -> bool:
    """That is no finding, since a model that is already trained has a flat loss too."""
    if losses.counts.sum() < FEWEST_FOR_A_TREND:
        return False
    tenth = max(len(losses) // 10, 1)
    early, late = np.median(losses.means[:tenth]), np.median(losses.means[-tenth:])
    return bool(late > NO_BETTER * first > 0 and abs(late - early) < 0.05 * early)


def as_text(run: Run) -> str:
    table = rows(run)
    width = max(len(name) for name, _ in table)
    lines = [f"  ! {finding}" for finding in findings(run)] or ["  No findings."]
    return "\n".join(
        [f"Gradient report: {run.title}", *lines, *(f"  {name:<{width}}  {value}" for name, value in table)]
    )
