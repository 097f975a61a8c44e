"""One adapter for each logger that draws histograms, and quantiles for all the others."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lightning_gradkit.histograms.histogram import Histogram
from lightning_gradkit.utils.classes import is_a

QUANTILES = {"min": 0, "p01": 0.01, "p25": 0.25, "p50": 0.5, "p75": 0.75, "p99": 0.99, "max": 1}
WANDB_MOST_BINS = 512
WIDEST_PAIR = 0.098

Histograms = Mapping[str, Histogram]


def write_histograms(logger: Any, histograms: Histograms, step: int) -> None:
    """A histogram with no finite value has nothing to draw, and is passed over."""
    adapter = next((adapter for name, adapter in ADAPTERS.items() if is_a(logger, name)), _quantiles)
    if filled := {tag: histogram for tag, histogram in histograms.items() if histogram.count}:
        adapter(logger, filled, step)


def _prefixed(logger: Any, tag: str) -> str:
    prefix = getattr(logger, "_prefix", "")
    return f"{prefix}{logger.LOGGER_JOIN_CHAR}{tag}" if prefix else tag


def _tensorboard(logger: Any, histograms: Histograms, step: int) -> None:
    """The sums come from the buckets' centres. TensorBoard draws neither."""
    for tag, histogram in histograms.items():
        centers, counts = histogram.centers, histogram.counts
        with np.errstate(over="ignore", invalid="ignore"):
            total, squares = float((centers * counts).sum()), float((centers * centers * counts).sum())
        edges, counts = _paired(histogram, logarithmic=tag.startswith("gradients_log10/"))
        logger.experiment.add_histogram_raw(
            _prefixed(logger, tag),
            min=float(histogram.edges[0]),
            max=float(histogram.edges[-1]),
            num=histogram.count,
            sum=total,
            sum_squares=squares,
            bucket_limits=edges[1:].tolist(),
            bucket_counts=counts.tolist(),
            global_step=step,
        )


def _paired(histogram: Histogram, *, logarithmic: bool) -> tuple[np.ndarray, np.ndarray]:
    """Join neighbours that stay under 10% wide together, which makes the event file a third smaller."""
    edges = histogram.edges
    lower, upper = edges[:-2:2], edges[2::2]
    widest = np.log10(1 + WIDEST_PAIR) if logarithmic else WIDEST_PAIR * np.minimum(np.abs(lower), np.abs(upper))
    kept = np.ones(len(edges), dtype=bool)
    kept[1:-1:2] = upper > lower + widest
    return edges[kept], np.add.reduceat(histogram.counts, np.flatnonzero(kept[:-1]))


def _wandb(logger: Any, histograms: Histograms, step: int) -> None:
    import wandb

    logger.log_metrics(
        {tag: wandb.Histogram(np_histogram=_at_most(h, WANDB_MOST_BINS)) for tag, h in histograms.items()}, step
    )


def _at_most(histogram: Histogram, bins: int) -> tuple[list[int], list[float]]:
    """Give up the edges with the least weight around them: the sparse buckets near zero, as a rule."""
    edges, counts = histogram.edges, histogram.counts
    if len(counts) > bins:
        weight = (counts[:-1] + counts[1:]) * 1.0
        weight[np.abs(edges[1:-1]) > np.abs(edges).max() / 256] = np.inf
        starts = np.concatenate([[0], np.sort(np.argsort(weight, kind="stable")[-(bins - 1) :]) + 1])
        edges, counts = np.append(edges[starts], edges[-1]), np.add.reduceat(counts, starts)
    return counts.tolist(), edges.tolist()


def _comet(logger: Any, histograms: Histograms, step: int) -> None:
    """Comet has a fixed grid from 1e-12 to 1e20, and files smaller magnitudes under the wrong sign."""
    from comet_ml.data_structure import Histogram as CometHistogram

    for tag, histogram in histograms.items():
        target = CometHistogram()
        values = histogram.centers.clip(-0.99 * target.stop, 0.99 * target.stop)
        target.add(np.where(np.abs(values) <= target.start, 0.0, values), counts=histogram.counts)
        logger.experiment.log_histogram_3d(target, name=_prefixed(logger, tag), step=step)


def _quantiles(logger: Any, histograms: Histograms, step: int) -> None:
    row = {f"{tag}/{name}": h.quantile(q) for tag, h in histograms.items() for name, q in QUANTILES.items()}
    logger.log_metrics(row, step)


ADAPTERS: dict[str, Callable[[Any, Histograms, int], None]] = {
    "TensorBoardLogger": _tensorboard,
    "WandbLogger": _wandb,
    "CometLogger": _comet,
}
