"""A run in plain words and a few rows: what the console and the page both show."""

from dataclasses import dataclass, field

import numpy as np

from lightning_gradkit.core.stats import RunStats
from lightning_gradkit.core.timer import PHASES
from lightning_gradkit.diagnosis.replay import describe_incident
from lightning_gradkit.report.history import History
from lightning_gradkit.utils.messages import truncate_list

CAUSES = {
    "overflow": "fp16 overflow",
    "nonfinite": "non-finite gradient",
    "spike": "norm spike",
    "out_of_memory": "out of memory",
    "empty": "no data",
}
# A block's gradient is called vanishing below this share of the strongest block's, value for value.
VANISHING = 1e-4
EXPLODING = 100
NEARLY_ALWAYS = 0.95
FEWEST_STEPS = 20


@dataclass
class Run:
    """Everything that the report knows.

    Attributes:
        histories: By optimizer suffix.
        sizes: The number of parameters in each group.
        unreached: The trainable parameters that never got a gradient.
        error: What ended the run, if it failed.
    """

    title: str
    stats: RunStats
    histories: dict[str, History]
    sizes: dict[str, int]
    unreached: list[str] = field(default_factory=list)
    error: str | None = None


def label(suffix: str) -> str:
    return f" (optimizer {suffix.removeprefix('/opt')})" if suffix else ""


def findings(run: Run) -> list[str]:
    """What deserves a look. A healthy run has none."""
    counts = run.stats.counts
    found = [f"The run ended with {run.error}"] if run.error else []
    found += [f"Step {incident['step']} was bad. {describe_incident(incident)}" for incident in run.stats.incidents]
    found += run.stats.notices.messages.values()
    for cause in ("nonfinite", "spike", "empty"):
        if skipped := counts[f"skipped_{cause}"]:
            found.append(f"Steps skipped for {CAUSES[cause]}: {skipped}.")
    if counts["skipped_overflow"] > FEWEST_STEPS + 0.05 * counts["applied_steps"]:
        found.append(f"{counts['skipped_overflow']} steps overflowed fp16, more than a loss scale needs. Try bf16.")
    if counts["oom_events"]:
        found.append(
            f"Batches that ran out of memory: {counts['oom_events']}, with {counts['oom_drops']} of them dropped."
        )
    if run.unreached:
        found.append(f"These trainable parameters never got a gradient: {truncate_list(run.unreached)}.")
    for suffix, history in run.histories.items():
        found += _gradient_findings(run, suffix, history)
    return found


def _gradient_findings(run: Run, suffix: str, history: History) -> list[str]:
    found, counts = [], run.stats.counts
    if bad := counts[f"nonfinite_applied{suffix}"]:
        found.append(f"{bad} steps were applied with a non-finite gradient{label(suffix)}. GradientGuard skips those.")
    strengths = {
        group: norm / max(run.sizes.get(group, 1), 1) ** 0.5
        for group, norm in history.recent_group_norms().items()
        if norm > 0
    }
    strongest = max(strengths, key=strengths.__getitem__, default="")
    if weak := [group for group, strength in strengths.items() if strength < VANISHING * strengths[strongest]]:
        found.append(
            f"Gradients are vanishing in {truncate_list(weak)}: they are over {1 / VANISHING:,.0f} times smaller "
            f"than in {strongest}."
        )
    norms = history.mean_norms[np.isfinite(history.mean_norms)]
    if len(norms) >= FEWEST_STEPS:
        early, late = np.median(norms[: len(norms) // 4]), np.median(norms[-(len(norms) // 10) :])
        if late > EXPLODING * early > 0:
            found.append(f"The gradient norm{label(suffix)} grew from {early:.3g} to {late:.3g}. The run is diverging.")
    limits = set(history.peak("limit")[np.isfinite(history.peak("limit"))].tolist())
    rate = run.stats.clip_rate(suffix) or 0.0
    # Adaptive rules clip most steps by design, so only a fixed limit is suspect.
    if len(limits) == 1 and rate >= NEARLY_ALWAYS and counts[f"clip_checks{suffix}"] >= FEWEST_STEPS:
        found.append(
            f"Clipping{label(suffix)} acted on {rate:.0%} of the steps: the limit is {limits.pop():.3g} and the median "
            f"norm {history.percentile(50):.3g}. It rescales every step, and does not single out bad ones."
        )
    return found


def rows(run: Run) -> list[tuple[str, str]]:
    counts, seconds = run.stats.counts, run.stats.seconds
    causes = [f"{counts[f'skipped_{cause}']:,} {CAUSES[cause]}" for cause in CAUSES if counts[f"skipped_{cause}"]]
    table = [
        ("Steps applied", f"{counts['applied_steps']:,}"),
        ("Steps skipped", f"{counts['skipped_steps']:,}" + (f" ({', '.join(causes)})" if causes else "")),
        ("Samples dropped", f"{counts['dropped_samples']:,}"),
    ]
    optional = {
        "dropped_batches": "Batches dropped",
        "split_batches": "Batches split",
        "lost_batches": "Batches lost on resume",
    }
    table += [(name, f"{counts[key]:,}") for key, name in optional.items() if counts[key]]
    for suffix, history in run.histories.items():
        if (rate := run.stats.clip_rate(suffix)) is not None:
            table.append((f"Clip rate{label(suffix)}", f"{rate:.1%}"))
        if history.percentile(50) is not None:
            spread = [f"p{percent} {history.percentile(percent):.3g}" for percent in (10, 50, 90, 99)]
            table.append(
                (f"Gradient norm{label(suffix)}", ", ".join([*spread, f"max {np.nanmax(history.peak('norm')):.3g}"]))
            )
    if seconds.get("steps"):
        times = [f"{phase} {1000 * seconds.get(phase, 0) / seconds['steps']:.3g} ms" for phase in PHASES]
        table.append(("Time per step", ", ".join(times)))
    table.append(("Never got a gradient", truncate_list(run.unreached) or "none"))
    return table


def as_text(run: Run) -> str:
    table = rows(run)
    width = max(len(name) for name, _ in table)
    lines = [f"  ! {finding}" for finding in findings(run)] or ["  No findings."]
    return "\n".join(
        [f"Gradient report: {run.title}", *lines, *(f"  {name:<{width}}  {value}" for name, value in table)]
    )
