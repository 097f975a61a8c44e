"""Symptoms in the gradients and the updates."""

from collections.abc import Iterator

import numpy as np

from lightning_gradkit.report.history import History
from lightning_gradkit.report.run import Run, label
from lightning_gradkit.report.series import BAD_LOSS, UPDATE_RATIO
from lightning_gradkit.report.symptoms.finding import CALM_DOWN, FEWEST_STEPS, Finding
from lightning_gradkit.report.symptoms.loss import ends_at_its_best, has_hardly_fallen
from lightning_gradkit.utils.messages import truncate_list

# A block's gradient is called vanishing below this share of the strongest block's, value for value.
VANISHING = 1e-4
# It does no harm if the block's update ratio is still this share of that block's.
KEEPING_UP = 0.1
EXPLODING = 100
NEARLY_ALWAYS = 0.95
# Update ratios. The first is far below what float32 can add to a weight.
STILL, MOVING = 1e-10, 1e-6


def stalled_blocks(run: Run, suffix: str, history: History) -> Iterator[Finding]:
    if _has_died(run, suffix, history):
        yield Finding(
            f"Learning has stopped{label(suffix)}: the whole gradient has been exactly zero lately, and the loss has "
            "hardly fallen.",
            "Look for a ReLU, `clamp`, `round` or `argmax` on the way to the loss, which passes no gradient. Remove a "
            "ReLU after the last layer. If the gradient was there at first, lower the learning rate. If the loss is 0, "
            "look for weights or advantages that are all 0, and for targets that `zero_infinity` hides.",
        )
    if starved := _without_gradient(run, history):
        yield Finding(
            f"Learning has stopped in {truncate_list(starved)}: the gradient there has been exactly zero lately, "
            "unlike that of other blocks.",
            "Look for a branch that no longer runs, and for dead ReLUs at or after these blocks: name the activation "
            "functions in `ActivationStatsLogger(modules=...)`. ReLUs die of a learning rate that is too high. If this "
            "is intended, set `requires_grad=False`.",
        )
    ratios = {group: series.means[-3:] for group, series in run.standing(UPDATE_RATIO + suffix).items()}
    ratios = {group: latest for group, latest in ratios.items() if len(latest) > 1 and group in run.model.learning}
    norms = history.late_group_norms(FEWEST_STEPS)
    still = [group for group, latest in ratios.items() if latest.max() < STILL and norms.get(group)]
    if still and any(latest.min() > MOVING for latest in ratios.values()):
        yield Finding(
            f"Learning has stopped in {truncate_list(still)}: there is a gradient, but the weights don't move.",
            "Check the learning rate of that parameter group. If the weights are 16-bit, small updates are rounded "
            "away: use mixed precision, or GradKitPrecision, which keeps float32 master weights.",
        )


def _has_died(run: Run, suffix: str, history: History) -> bool:
    norms = history.late_group_norms(FEWEST_STEPS)
    is_zero = bool(norms) and not any(norms.values())
    return is_zero and suffix not in run.standing(BAD_LOSS) and has_hardly_fallen(run, suffix)


def _without_gradient(run: Run, history: History) -> list[str]:
    norms = history.late_group_norms(FEWEST_STEPS)
    # A loss such as the hinge gives no block a gradient once the data is fitted.
    zero = [group for group in run.model.learning if norms.get(group) == 0] if any(norms.values()) else []
    return [group for group in zero if not _takes_turns(history, group)]


def _takes_turns(history: History, group: str) -> bool:
    """Whether the gradient has come back before, after a pause at least half as long as this one."""
    active = np.flatnonzero(history.group_peaks[:, history.groups.index(group)] > 0)
    return len(active) > 1 and 2 * (np.diff(active).max() - 1) >= history.used - 1 - active[-1]


def vanishing_gradients(run: Run, suffix: str, history: History) -> Iterator[Finding]:
    sizes, starved = run.model.sizes, _without_gradient(run, history)
    strengths = {
        group: norm / sizes[group] ** 0.5
        for group, norm in history.recent_group_norms().items()
        if norm > 0 and sizes.get(group, 0) > 0 and group not in starved
    }
    strongest = max(strengths, key=strengths.__getitem__, default="")
    weak = [group for group, strength in strengths.items() if strength < VANISHING * strengths[strongest]]
    if weak := weak and _left_behind(run, suffix, weak, strongest):
        yield Finding(
            f"Gradients are vanishing in {truncate_list(weak)}: they are over {1 / VANISHING:,.0f} times smaller "
            f"than in {strongest}.",
            "Check the initialization of the layers after them, look for saturated sigmoid or tanh units, and add "
            "residual connections or normalization. A branch that can't affect the loss, as behind a softmax over one "
            "value, looks the same and does no harm.",
        )


def _left_behind(run: Run, suffix: str, weak: list[str], strongest: str) -> list[str]:
    """Adam makes up for a small gradient, as in the gated branches of a Temporal Fusion Transformer."""
    ratios = {group: series.means[-1] for group, series in run.standing(UPDATE_RATIO + suffix).items()}
    if strongest not in ratios or has_hardly_fallen(run, suffix):
        return weak
    keeping_up = {group for group, ratio in ratios.items() if ratio > KEEPING_UP * ratios[strongest]}
    return [group for group in weak if group not in keeping_up]


def growing_norm(run: Run, suffix: str, history: History) -> Iterator[Finding]:
    stands = np.isfinite(history.mean_norms)
    for each in run.stats.rollbacks:
        stands &= (history.steps + history.width <= each["restored_step"]) | (history.steps > each["step"])
    norms = history.mean_norms[stands]
    if len(norms) >= FEWEST_STEPS:
        early, late = np.median(norms[: len(norms) // 4]), np.median(norms[-(len(norms) // 10) :])
        # The norm also grows as a run leaves a plateau, or as a likelihood gets sharp.
        if late > EXPLODING * early > 0 and not ends_at_its_best(run, suffix):
            yield Finding(
                f"The gradient norm{label(suffix)} grew from {early:.3g} to {late:.3g}. The run is diverging.",
                f"{CALM_DOWN}, and clip the gradient. The chart by block shows where the growth began.",
            )


def constant_clipping(run: Run, suffix: str, history: History) -> Iterator[Finding]:
    limits = set(history.peak("limit")[np.isfinite(history.peak("limit"))].tolist())
    rate, median = run.stats.clip_rate(suffix) or 0.0, history.percentile(50)
    # Adaptive rules clip most steps by design, so only a fixed limit is suspect.
    if (
        median
        and len(limits) == 1
        and rate >= NEARLY_ALWAYS
        and run.stats.counts[f"clip_checks{suffix}"] >= FEWEST_STEPS
    ):
        limit = limits.pop()
        is_starved = has_hardly_fallen(run, suffix)
        effect = "which may be why the loss has hardly fallen" if is_starved else "so first lower the rate as much"
        yield Finding(
            f"Clipping{label(suffix)} acted on {rate:.0%} of the steps: the limit is {limit:.3g} and the median "
            f"norm {median:.3g}. It rescales every step, and does not single out bad ones.",
            f"With SGD, that has been dividing the learning rate by about {median / limit:.3g}, {effect}. Raise the "
            f"limit to about {history.percentile(90):.2g}, the 90th percentile, or let AutoClip choose it.",
        )
