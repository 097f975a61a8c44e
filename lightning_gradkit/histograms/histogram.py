"""Histograms with edges, made from bucket counts."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_gradkit.histograms.buckets import DOUBLE, SINGLE, BucketCounts, Grid, count_buckets, grid_for
from lightning_gradkit.histograms.threads import ThreadPool
from lightning_gradkit.ops.shards import Sharding
from lightning_gradkit.ops.tensors import is_cpu, wide_dtype


class Histogram:
    """Counts of finite values between ascending edges, with NaN and inf counted apart.

    Attributes:
        edges: One more edge than there are counts. The outer two are the true minimum and maximum.
        counts: The number of values in each bucket. A run of empty buckets is one bucket.
        nan: The number of NaN values.
        inf: The number of infinite values, of either sign.
    """

    def __init__(self, edges: np.ndarray, counts: np.ndarray, nan: int = 0, inf: int = 0) -> None:
        self.edges = edges
        self.counts = counts
        self.nan = nan
        self.inf = inf

    @property
    def count(self) -> int:
        """The number of finite values."""
        return int(self.counts.sum())

    @property
    def centers(self) -> np.ndarray:
        """The middle of each bucket, and exactly 0 for the bucket of zeros."""
        lower, upper = self.edges[:-1], self.edges[1:]
        return np.where((lower <= 0) & (upper >= 0), 0.0, lower / 2 + upper / 2)

    def quantile(self, q: float) -> float:
        """The value below which the share `q` of the finite values lies, to within one bucket."""
        if not 0 <= q <= 1:
            raise ValueError(f"`q` must be from 0 to 1, but got {q!r}.")
        if not self.count:
            return math.nan
        if q in (0, 1):
            return float(self.edges[-int(q)])
        return float(self.centers[np.searchsorted(self.counts.cumsum(), q * self.count)])

    def __repr__(self) -> str:
        span = f"min={self.quantile(0):g}, max={self.quantile(1):g}"
        return f"Histogram(count={self.count}, {span}, nan={self.nan}, inf={self.inf})"


def from_counts(counts: np.ndarray, low: float, high: float) -> tuple[Histogram, Histogram]:
    """The histogram of the values, and that of the log10 magnitudes of those that are not zero."""
    grid = SINGLE if len(counts) == SINGLE.size else DOUBLE
    by_sign = counts.reshape(2, -1)
    inf, nan = int(by_sign[:, grid.inf].sum()), int(by_sign[:, grid.inf + 1 :].sum())
    positive, negative = by_sign[:, : grid.inf]
    bounds = _bounds(grid)
    signed = np.concatenate([negative[:0:-1], [positive[0] + negative[0]], positive[1:]])
    edges, kept = _compact(np.concatenate([-bounds[:0:-1], bounds[1:]]), signed)
    magnitudes, sizes = _compact(bounds[1:], (positive + negative)[1:])
    if len(kept):
        edges[0], edges[-1] = low, high
    if len(sizes):
        magnitudes[-1] = max(-low, high)
    return Histogram(edges, kept, nan, inf), Histogram(np.log10(magnitudes), sizes, nan, inf)


def histograms(
    groups: Mapping[str, Sequence[tuple[Tensor, Tensor | None]]], device: torch.device, sharding: Sharding | None = None
) -> dict[str, tuple[Histogram, Histogram]]:
    """`from_counts` for each group of (parameter, tensor to count) pairs, over all ranks' shards.

    On an accelerator, all groups together cost two reads.
    """
    with ThreadPool() as pool:
        counted = (_count_group(members, device, sharding, pool) for members in groups.values())
        if is_cpu(device) and sharding is None:
            return {
                name: from_counts(t.counts.numpy(), float(t.low), float(t.high))
                for name, t in zip(groups, counted, strict=True)
            }
        every = list(counted)
    if not every:
        return {}
    counts = torch.cat([t.counts for t in every])
    ends = torch.stack([torch.stack([-t.low, t.high]) for t in every])
    if sharding is not None:
        dist.all_reduce(counts)
        dist.all_reduce(ends, op=dist.ReduceOp.MAX)
        counts //= sharding.world_size
    parts = counts.cpu().split([len(t.counts) for t in every])
    return {
        name: from_counts(part.numpy(), -negated_low, high)
        for name, part, (negated_low, high) in zip(groups, parts, ends.tolist(), strict=True)
    }


def _count_group(
    members: Sequence[tuple[Tensor, Tensor | None]], device: torch.device, sharding: Sharding | None, pool: ThreadPool
) -> BucketCounts:
    """Under sharding, counts are weighted so that their sum over ranks is the world size times the truth."""
    grid = grid_for(parameter for parameter, _ in members)
    if sharding is None:
        return count_buckets([tensor for _, tensor in members if tensor is not None], grid, device, pool)
    inf = torch.full((), math.inf, dtype=wide_dtype(device), device=device)
    total = BucketCounts(torch.zeros(grid.size, dtype=torch.long, device=device), inf, -inf)
    for copies in {sharding.copies(parameter) for parameter, _ in members}:
        part = count_buckets(
            [t for p, t in members if t is not None and sharding.copies(p) == copies], grid, device, pool
        )
        total.counts += part.counts * (sharding.world_size // copies)
        total.low, total.high = torch.minimum(total.low, part.low), torch.maximum(total.high, part.high)
    return total


def _bounds(grid: Grid) -> np.ndarray:
    """The lower edge of each finite positive bucket, and last the largest finite value."""
    bits = np.arange(grid.inf + 1, dtype=np.int64) << grid.shift
    bits[-1] -= 1
    return bits.astype(np.int32).view(np.float32).astype(np.float64) if grid is SINGLE else bits.view(np.float64)


def _compact(edges: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop the empty outer buckets, and join each run of empty inner ones."""
    filled = np.pad(counts > 0, 1)
    kept = np.flatnonzero(filled[:-1] | filled[1:])
    return edges[kept], counts[kept[:-1]]
