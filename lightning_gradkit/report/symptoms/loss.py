"""Symptoms in the loss."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lightning_gradkit.report.rates import after_rate_jump
from lightning_gradkit.report.run import Run, label
from lightning_gradkit.report.series import BAD_LOSS, CLASSES, LOSS, RATE, UPDATE_RATIO, Series
from lightning_gradkit.report.symptoms.finding import CALM_DOWN, FEWEST_STEPS, Finding

# A loss that ends above this share of its first value has hardly improved.
NO_BETTER = 0.8
# A first loss this small is 0 but for rounding, as a policy's is whose advantages add up to 0.
NEXT_TO_ZERO = 1e-6
# Near a loss of 0, a rise of many times may be this small a share of all that the loss has fallen. An
# optimizer's bursts are, and they come and go.
NEGLIGIBLE, SLIGHT = 0.001, 0.02
# A first loss below this may be a trained model's on an easy batch.
EASY_BATCH = 1e-3
# No fine-tuning changes the weights by this share in a step, but for new ones near 0, which do so at a lower rate.
LEAP, HIGH_RATE = 0.1, 0.01
_NORMALIZE = "Check that the inputs are normalized"
_OR_ROLL_BACK = ", or add `DivergenceRollback(lr_factor=0.5)`, which goes back by itself and halves the rate."


def has_hardly_fallen(run: Run, suffix: str) -> bool:
    if (losses := run.standing(LOSS).get(suffix)) is None:
        return False
    first = run.first_loss(suffix)
    return bool(first - np.median(losses.means[-FEWEST_STEPS:]) <= (1 - NO_BETTER) * abs(first))


def ends_at_its_best(run: Run, suffix: str) -> bool:
    if (losses := run.standing(LOSS).get(suffix)) is None or len(losses) < 10:
        return False
    levels = [np.median(part) for part in np.array_split(losses.means, 10)]
    has_run_away = levels[-1] < -100 * max(abs(levels[0]), 1)
    best = min(levels)
    tolerance = max((levels[0] - best) / 10, SLIGHT * (run.first_loss(suffix) - best))
    return bool(levels[-1] < best + tolerance and not has_run_away)


def confident_start(run: Run) -> Iterator[Finding]:
    """A classifier began far worse than a blind guess, and has not beaten one. Its loss may well have fallen a lot."""
    classes, losses = run.curves.of(CLASSES).get(""), run.standing(LOSS).get("")
    if classes is None or losses is None or losses.counts.sum() < FEWEST_STEPS:
        return
    guess, first, late = math.log(classes.peaks[0]), run.first_loss(""), _late(losses)
    if first > 10 * guess > 0 and late > 0.95 * guess:
        yield Finding(
            f"The loss began at {first:.3g} and is now near {late:.3g}. An even guess among the "
            f"{classes.peaks[0]:,.0f} classes gives {guess:.3g}, so the model's first outputs were far too large.",
            f"{_NORMALIZE}, and give the weights smaller initial values, above all in the last layer.",
        )


def blown_up_loss(run: Run) -> Iterator[Finding]:
    """The loss has run away from its first value, or has shot up and come back no better than it began."""
    for suffix, series in run.standing(LOSS).items():
        values, first = series.means, run.first_loss(suffix)
        late = _late(series)
        has_scale = first > NEXT_TO_ZERO
        # A loss that is warmed up, or whose first batch is empty, shows its size only after its first step.
        early = abs(first) if abs(first) > NEXT_TO_ZERO else float(np.median(np.abs(values[:FEWEST_STEPS])))
        # One that takes both signs, as a critic's does, may begin next to 0 by chance.
        scale = first if has_scale and values.min() >= 0 else max(early, 1.0)
        if not _began_with_a_leap(run, suffix):
            scale = max(scale, min(float(values[:FEWEST_STEPS].mean()), EASY_BATCH))
        has_peaked = late > NO_BETTER * first and series.peaks.max() > 50 * max(late, first, _usual(series))
        if values[-1] > 1e6 * scale or values[-3:].min() > 1e3 * scale:
            at, ending = np.flatnonzero(values <= 3 * scale).max(initial=0), "has not come back below its start"
        elif not has_scale:
            continue
        elif has_peaked and len(high := _lasting_above(series, 10 * late)):
            at, ending = max(high[0] - 1, 0), f"ends near {late:.3g}, so the model has learned little or nothing"
            if at and (best := np.median(values[max(at - 10, 0) : at])) < first / 2:
                ending = f"ends near {late:.3g}. It had been down to {best:.3g}, so what it learned is lost"
        elif _is_stuck_after_early_peak(series, first):
            at, ending = 0, f"has been stuck near {late:.3g} since"
        else:
            continue
        step, remedy = int(series.steps[at]), "Lower the learning rate, by 10 times to begin with, or warm it up."
        if not any(np.isfinite(history.peak("limit")).any() for history in run.histories.values()):
            remedy += " GradientNormClipping helps too."
        if step <= FEWEST_STEPS:
            remedy += f" {_NORMALIZE}."
        elif not run.can_roll_back:
            remedy += " DivergenceRollback can undo a divergence that comes this late."
        yield Finding(
            f"The run diverged at about step {step:,}: the loss{label(suffix)} began at {first:.3g}, reached "
            f"{series.peaks.max():.3g} and {ending}.",
            after_rate_jump(run, suffix, step, step + 2 * series.width) or remedy,
        )


def _began_with_a_leap(run: Run, suffix: str) -> bool:
    ratios = [series.means[0] for series in run.standing(UPDATE_RATIO + suffix).values()]
    rates = run.curves.of(RATE).get(suffix)
    return bool(ratios and np.median(ratios) > LEAP and rates is not None and rates.means[0] > HIGH_RATE)


def _late(series: Series) -> float:
    return float(np.median(series.means[-max(3, len(series) // 20) :]))


def _usual(series: Series) -> float:
    """In small batches of a trained model, a few hard rows make the loss, and most steps are far below its mean."""
    parts = np.array_split(series.means, 9) if len(series) >= 3 * FEWEST_STEPS else [np.zeros(1)]
    return float(np.median([part.mean() for part in parts]))


def _is_stuck_after_early_peak(series: Series, first: float) -> bool:
    """A first loss that is already huge makes whatever follows the peak look like progress."""
    early = series.steps < series.steps[0] + FEWEST_STEPS
    if series.counts.sum() < 5 * FEWEST_STEPS or series.peaks[early].max() < 1e3 * max(first, late := _late(series)):
        return False
    return bool(late > NO_BETTER * np.median(series.means[len(series) // 4 : len(series) // 2]) > 0)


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
    if series.counts.sum() < FEWEST_STEPS or abs(run.first_loss(suffix)) <= NEXT_TO_ZERO:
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
    has_lasted = np.quantile(values[-size:], 0.25) > best + rise / 2
    if is_large and rise > max(3 * noise, (NEGLIGIBLE if has_lasted else SLIGHT) * (run.first_loss(suffix) - best)):
        step = int(series.steps[np.flatnonzero(levels <= best + rise / 10)[-1]])
        ending = "." if run.can_roll_back else _OR_ROLL_BACK
        remedy = f"Look at the data after that step. {CALM_DOWN}{ending}"
        remedy = after_rate_jump(run, suffix, step, step + size * series.width) or remedy
        yield Finding(
            f"The loss{label(suffix)} was down to {best:.3g}, and after step {step:,} climbed to {late:.3g}. Unless "
            "the data got harder or the loss rises by design, as in reinforcement learning, the run has diverged.",
            f"{remedy} Resume from a checkpoint before the climb.",
        )


def nonfinite_loss(run: Run) -> Iterator[Finding]:
    """The gradient of such a step can be finite, and then nothing else notices."""
    for suffix, bad in run.standing(BAD_LOSS).items():
        if (count := int(bad.counts.sum())) > run.stats.counts[f"nonfinite_applied{suffix}"]:
            yield Finding(
                f"The loss{label(suffix)} was NaN or inf in {count:,} steps that were applied, the first at step "
                f"{int(bad.steps[0]):,}.",
                "For NaN, look for a mean over nothing, as in a batch whose labels are all ignored or whose mask is "
                "empty. For inf, look for the log of a zero or an overflow. The step learns nothing from that term.",
            )
