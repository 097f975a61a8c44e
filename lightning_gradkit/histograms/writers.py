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
    """All go into one event. The writer opens its file for each event, and makes the run wait when 10 are queued."""
    from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
    from torch.utils.tensorboard import SummaryWriter

    writer = logger.experiment
    fields = {
        _prefixed(logger, tag): _proto_fields(histogram, logarithmic=tag.startswith("gradients_log10/"))
        for tag, histogram in histograms.items()
    }
    if getattr(writer.add_histogram_raw, "__func__", None) is SummaryWriter.add_histogram_raw:
        values = [Summary.Value(tag=tag, histo=HistogramProto(**each)) for tag, each in fields.items()]
        writer._get_file_writer().add_summary(Summary(value=values), step)
        return
    for tag, each in fields.items():  # a writer of the user's own
        limits, counts = each.pop("bucket_limit"), each.pop("bucket")
        writer.add_histogram_raw(tag, **each, bucket_limits=limits, bucket_counts=counts, global_step=step)


def _proto_fields(histogram: Histogram, *, logarithmic: bool) -> dict[str, Any]:
    """The sums come from the buckets' centres. TensorBoard draws neither."""
    centers, counts = histogram.centers, histogram.counts
    with np.errstate(over="ignore", invalid="ignore"):
        total, squares = float((centers * counts).sum()), float((centers * centers * counts).sum())
    edges, counts = _paired(histogram, logarithmic=logarithmic)
    return {
        "min": float(edges[0]),
        "max": float(edges[-1]),
        "num": histogram.count,
        "sum": total,
        "sum_squares": squares,
        "bucket_limit": edges[1:].tolist(),
        "bucket": counts.astype(float).tolist(),
    }


def _paired(histogram: Histogram, *, logarithmic: bool) -> tuple[np.ndarray, np.ndarray]:
    """Join neighbours that stay under 10% wide together, which makes the event file over a third smaller."""
    edges = histogram.edges
    lower, upper = edges[:-2], edges[2:]
    widest = np.log10(1 + WIDEST_PAIR) if logarithmic else WIDEST_PAIR * np.minimum(np.abs(lower), np.abs(upper))
    # In each run of inner edges that could go, the first does, the third, and so on.
    order = np.arange(len(lower))
    last_needed = np.maximum.accumulate(np.where(upper > lower + widest, order, -1))
    kept = np.ones(len(edges), dtype=bool)
    kept[1:-1] = (order - last_needed) % 2 == 0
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
