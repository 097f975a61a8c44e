"""Symptoms in the modules' outputs."""

from collections.abc import Iterator

from lightning_gradkit.ops.tensors import FP16_LARGEST
from lightning_gradkit.report.run import Run
from lightning_gradkit.report.series import LARGEST, LOSS, RMS, ZEROS, Series
from lightning_gradkit.report.symptoms.finding import CALM_DOWN, FEWEST_STEPS, Finding
from lightning_gradkit.utils.messages import truncate_list

GROWTH = 100
# Trained ReLU layers can be 99% zeros and healthy.
DEAD = 0.995
HUGE_RMS = 1e4
LEAST_MASK = 1e4


def dead_activations(run: Run) -> Iterator[Finding]:
    # Some layers start at zero by design, so the first steps don't count.
    shares = {name: series.without(0, FEWEST_STEPS - 1).means[-2:] for name, series in run.standing(ZEROS).items()}
    if dead := [name for name, latest in shares.items() if len(latest) and latest.min() >= DEAD]:
        yield Finding(
            f"Activations are dead in {truncate_list(dead)}: at least {DEAD:.1%} of the output is zero.",
            f"{CALM_DOWN}, check the layer before for large negative biases, or use GELU or LeakyReLU for ReLU.",
        )


def exploding_activations(run: Run) -> Iterator[Finding]:
    sizes = {name: (series.means[0], _lasting(series)) for name, series in run.standing(RMS).items()}
    # Growth alone says little, since a healthy residual stream starts near zero.
    grown = [name for name, (first, late) in sizes.items() if late > min(GROWTH * max(first, 1), HUGE_RMS)]
    grown = [name for name in grown if not _is_mask(run.standing(LARGEST).get(name))]
    if grown and not (grown == list(sizes)[-1:] and _fits_its_targets(run, sizes[grown[0]][1])):
        first, late = sizes[grown[0]]
        yield Finding(
            f"Activations are exploding in {truncate_list(grown)}: the RMS in {grown[0]} is {late:.3g}"
            + (f", up from {first:.3g}." if late > 2 * first else "."),
            f"Check that inputs and targets are normalized. {CALM_DOWN}, use smaller initial weights or weight "
            "decay, or put a normalization layer before the first of these modules.",
        )
    is_fp16 = any((history.peak("scale") > 1).any() for history in run.histories.values())
    largest = {name: _lasting(series) for name, series in run.standing(LARGEST).items() if name not in grown}
    if is_fp16 and (near := [name for name, value in largest.items() if value > FP16_LARGEST / 2]):
        yield Finding(
            f"Activations in {truncate_list(near)} reach {max(largest.values()):.3g}, and fp16 ends at "
            f"{FP16_LARGEST:,}.",
            "Train in bf16, or run these modules in float32. A loss scale does not help in the forward pass.",
        )


def _fits_its_targets(run: Run, rms: float) -> bool:
    """A model's last module has to grow to the size of its targets, or to the logits of a perfect fit."""
    losses = run.standing(LOSS).get("")
    return rms < HUGE_RMS and losses is not None and 0 <= _lasting(losses) < run.first_loss("") / 10


def _is_mask(largest: Series | None) -> bool:
    """Whether a module's largest magnitude is a constant, such as the -1e9 of a masked score."""
    return largest is not None and largest.peaks[0] >= LEAST_MASK and not largest.varies


def _lasting(series: Series) -> float:
    """The lower of the last two readings, so that one odd batch is no finding."""
    return float(series.means[-2:].min())
