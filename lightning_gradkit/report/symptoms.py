"""What a run's curves say about its health. Each function yields findings, and none for a healthy run."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lightning_gradkit.ops.tensors import FP16_LARGEST
from lightning_gradkit.report.history import History
from lightning_gradkit.report.rates import after_rate_jump
from lightning_gradkit.report.run import Run, label
from lightning_gradkit.report.series import BAD_LOSS, LARGEST, LOSS, RATE, RMS, UPDATE_RATIO, ZEROS, Series
from lightning_gradkit.utils.messages import truncate_list

FEWEST_STEPS = 20
# A block's gradient is called vanishing below this share of the strongest block's, value for value.
VANISHING = 1e-4
EXPLODING = 100
# A loss that ends above this share of its first value has hardly improved.
NO_BETTER = 0.8
NEARLY_ALWAYS = 0.95
# Trained ReLU layers can be 99% zeros and healthy.
DEAD = 0.995
HUGE_RMS = 1e4
LEAST_MASK = 1e4
# A learning rate below this share of its peak does next to nothing.
SPENT = 1e-4
# Update ratios. The first is far below what float32 can add to a weight.
STILL, MOVING = 1e-10, 1e-6

_CALM_DOWN = "Lower the learning rate or warm it up for longer"


class Finding(NamedTuple):
    """What was seen, and what to try. A warning that names its own remedy has no separate one."""

    text: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.text} {self.remedy}".rstrip()


def blown_up_loss(run: Run) -> Iterator[Finding]:
    """The loss has run away from its first value, or has shot up and come back no better than it began."""
    for suffix, series in run.standing(LOSS).items():
        values, first = series.means, run.first_loss(suffix)
        late = np.median(values[-max(3, len(values) // 20) :])
        if first <= 0:
            continue
        has_peaked = late > NO_BETTER * first and series.peaks.max() > 50 * max(late, first)
        if values[-1] > 1e6 * first or values[-3:].min() > 1e3 * first:
            at, ending = np.flatnonzero(values <= 3 * first).max(initial=0), "has not come back below its start"
        elif has_peaked and len(high := _lasting_above(series, 10 * late)):
            at, ending = max(high[0] - 1, 0), f"ends near {late:.3g}, so the model has learned little or nothing"
            if at and (best := np.median(values[max(at - 10, 0) : at])) < first / 2:
                ending = f"ends near {late:.3g}. It had been down to {best:.3g}, so what it learned is lost"
        else:
            continue
        step, remedy = int(series.steps[at]), "Lower the learning rate, by 10 times to begin with, or warm it up."
        if not any(np.isfinite(history.peak("limit")).any() for history in run.histories.values()):
            remedy += " GradientNormClipping helps too."
        if step > FEWEST_STEPS and not run.stats.rollbacks:
            remedy += " DivergenceRollback can undo a divergence that comes this late."
        yield Finding(
            f"The run diverged at about step {step:,}: the loss{label(suffix)} began at {first:.3g}, reached "
            f"{series.peaks.max():.3g} and {ending}.",
            after_rate_jump(run, suffix, step, step + 2 * series.width) or remedy,
        )


def _lasting_above(series: Series, level: float) -> np.ndarray:
    """The spans in which more than one odd batch is above the level: with the next span's, or by themselves."""
    is_high = series.peaks > level
    others = (series.means * series.counts - series.peaks) / np.maximum(series.counts - 1, 1)
    return np.flatnonzero(is_high & (np.append(is_high[1:], False) | (others > level)))


def rising_loss(run: Run) -> Iterator[Finding]:
    """The loss ends far above its best, by the measure of its noise and of how far it had fallen."""
    losses = run.standing(LOSS)
    if len(losses) != 1:  # optimizers with a loss each may be adversaries, whose losses rise by design
        return
    ((suffix, series),) = losses.items()
    if series.counts.sum() < FEWEST_STEPS:
        return
    values = series.means
    last = max(3, math.ceil(min(10, series.counts.sum() / 4) / series.counts.mean()))
    size = max(last, len(values) // 20)
    if len(values) < 2 * size:
        return
    levels = np.median(sliding_window_view(values, size), axis=1)
    at = int(levels.argmin())
    best, late = levels[at], np.median(values[-last:])
    rise, fall = late - best, levels[0] - best
    noise = np.abs(np.diff(values[: at + size // 2 + 1][-50:])).mean()
    is_large = rise > max(fall / 3, abs(best) / 2) or (late > 4 * best > 0 and rise > fall / 20)
    if is_large and rise > 3 * noise:
        step = int(series.steps[np.flatnonzero(levels <= best + rise / 10)[-1]])
        ending = "." if run.stats.rollbacks else ", or add DivergenceRollback, which goes back by itself."
        remedy = f"Look at the data after that step. {_CALM_DOWN}{ending}"
        remedy = after_rate_jump(run, suffix, step, step + size * series.width) or remedy
        yield Finding(
            f"The loss{label(suffix)} was down to {best:.3g}, and after step {step:,} climbed to {late:.3g}. Unless "
            "the data got harder, the run has diverged.",
            f"{remedy} Resume from a checkpoint before the climb.",
        )


def nonfinite_loss(run: Run) -> Iterator[Finding]:
    """The gradient of such a step can be finite, and then nothing else notices."""
    for suffix, bad in run.standing(BAD_LOSS).items():
        if (count := int(bad.counts.sum())) > run.stats.counts[f"nonfinite_applied{suffix}"]:
            yield Finding(
                f"The loss{label(suffix)} was NaN or inf in {count:,} steps that were applied, the first at step "
                f"{int(bad.steps[0]):,}.",
                "Look for a mean over nothing, as in a batch whose labels are all ignored or whose mask is empty. "
                "Its gradient is zero, so the step learns nothing from that term.",
            )


def dead_activations(run: Run) -> Iterator[Finding]:
    # Some layers start at zero by design, so the first steps don't count.
    shares = {name: series.without(0, FEWEST_STEPS - 1).means[-2:] for name, series in run.standing(ZEROS).items()}
    if dead := [name for name, latest in shares.items() if len(latest) and latest.min() >= DEAD]:
        yield Finding(
            f"Activations are dead in {truncate_list(dead)}: at least {DEAD:.1%} of the output is zero.",
            f"{_CALM_DOWN}, check the layer before for large negative biases, or use GELU or LeakyReLU for ReLU.",
        )


def exploding_activations(run: Run) -> Iterator[Finding]:
    sizes = {name: (series.means[0], _lasting(series)) for name, series in run.standing(RMS).items()}
    # Growth alone says little, since a healthy residual stream starts near zero.
    grown = [name for name, (first, late) in sizes.items() if late > min(EXPLODING * max(first, 1), HUGE_RMS)]
    grown = [name for name in grown if not _is_mask(run.standing(LARGEST).get(name))]
    if grown:
        first, late = sizes[grown[0]]
        yield Finding(
            f"Activations are exploding in {truncate_list(grown)}: the RMS in {grown[0]} is {late:.3g}"
            + (f", up from {first:.3g}." if late > 2 * first else "."),
            f"Check that inputs and targets are normalized. {_CALM_DOWN}, add weight decay, or put a normalization "
            "layer before the first of these modules.",
        )
    is_fp16 = any((history.peak("scale") > 1).any() for history in run.histories.values())
    largest = {name: _lasting(series) for name, series in run.standing(LARGEST).items() if name not in grown}
    if is_fp16 and (near := [name for name, value in largest.items() if value > FP16_LARGEST / 2]):
        yield Finding(
            f"Activations in {truncate_list(near)} reach {max(largest.values()):.3g}, and fp16 ends at "
            f"{FP16_LARGEST:,}.",
            "Train in bf16, or run these modules in float32. A loss scale does not help in the forward pass.",
        )


def _is_mask(largest: Series | None) -> bool:
    """Whether a module's largest magnitude is a constant, such as the -1e9 of a masked score."""
    return largest is not None and largest.peaks[0] >= LEAST_MASK and not largest.varies


def _lasting(series: Series) -> float:
    """The lower of the last two readings, so that one odd batch is no finding."""
    return float(series.means[-2:].min())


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


def stalled_blocks(run: Run, suffix: str, history: History) -> Iterator[Finding]:
    if _has_died(run, suffix, history):
        yield Finding(
            f"Learning has stopped{label(suffix)}: the whole gradient has been exactly zero lately, and the loss has "
            "hardly fallen.",
            "Look for a ReLU, `clamp`, `round` or `argmax` on the way to the loss, which passes no gradient. Remove a "
            "ReLU after the last layer. If the gradient was there at first, lower the learning rate.",
        )
    if starved := _without_gradient(run, history):
        yield Finding(
            f"Learning has stopped in {truncate_list(starved)}: the gradient there has been exactly zero lately, "
            "unlike that of other blocks.",
            "Look for a branch that no longer runs, and for dead ReLUs at or after these blocks: name the activation "
            "functions in `ActivationStatsLogger(modules=...)`. If this is intended, set `requires_grad=False`.",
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
    norms, losses = history.late_group_norms(FEWEST_STEPS), run.standing(LOSS).get(suffix)
    if not norms or any(norms.values()) or losses is None or suffix in run.standing(BAD_LOSS):
        return False
    return bool(np.median(losses.means[-FEWEST_STEPS:]) > NO_BETTER * run.first_loss(suffix) > 0)


def _without_gradient(run: Run, history: History) -> list[str]:
    norms = history.late_group_norms(FEWEST_STEPS)
    # A loss such as the hinge gives no block a gradient once the data is fitted.
    return [group for group in run.model.learning if norms.get(group) == 0] if any(norms.values()) else []


def vanishing_gradients(run: Run, suffix: str, history: History) -> Iterator[Finding]:
    sizes, starved = run.model.sizes, _without_gradient(run, history)
    strengths = {
        group: norm / sizes[group] ** 0.5
        for group, norm in history.recent_group_norms().items()
        if norm > 0 and sizes.get(group, 0) > 0 and group not in starved
    }
    strongest = max(strengths, key=strengths.__getitem__, default="")
    if weak := [group for group, strength in strengths.items() if strength < VANISHING * strengths[strongest]]:
        yield Finding(
            f"Gradients are vanishing in {truncate_list(weak)}: they are over {1 / VANISHING:,.0f} times smaller "
            f"than in {strongest}.",
            "Check the initialization of the layers after them, look for saturated sigmoid or tanh units, and add "
            "residual connections or normalization.",
        )


def growing_norm(run: Run, suffix: str, history: History) -> Iterator[Finding]:
    stands = np.isfinite(history.mean_norms)
    for each in run.stats.rollbacks:
        stands &= (history.steps + history.width <= each["restored_step"]) | (history.steps > each["step"])
    norms = history.mean_norms[stands]
    if len(norms) >= FEWEST_STEPS:
        early, late = np.median(norms[: len(norms) // 4]), np.median(norms[-(len(norms) // 10) :])
        if late > EXPLODING * early > 0:
            yield Finding(
                f"The gradient norm{label(suffix)} grew from {early:.3g} to {late:.3g}. The run is diverging.",
                f"{_CALM_DOWN}, and clip the gradient. The chart by block shows where the growth began.",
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
        yield Finding(
            f"Clipping{label(suffix)} acted on {rate:.0%} of the steps: the limit is {limit:.3g} and the median "
            f"norm {median:.3g}. It rescales every step, and does not single out bad ones.",
            f"With SGD, that has been dividing the learning rate by about {median / limit:.2g}, so first lower the "
            f"rate as much. Raise the limit to about {history.percentile(90):.2g}, the 90th percentile, or "
            "let AutoClip choose it.",
        )
