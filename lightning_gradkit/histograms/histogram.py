"""Histograms with edges, made from bucket counts."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_gradkit.histograms.buckets import BucketCounts, count_buckets
from lightning_gradkit.histograms.grid import DOUBLE, SINGLE, Grid, grid_for
from lightning_gradkit.histograms.threads import ThreadPool
from lightning_gradkit.ops.shards import Sharding, all_reduce_, placed_like, summed
from lightning_gradkit.ops.tensors import is_cpu
from lightning_gradkit.utils.messages import attempt

# Where a read is free, the counts of only this many groups are held at a time.
AT_ONCE = 16

Members = Sequence[tuple[Tensor, Tensor | None]]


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
    edges, kept = _compact(grid.signed_bounds, grid.ascending(counts))
    magnitudes, sizes = _compact(grid.bounds[1:], (positive + negative)[1:])
    if len(kept):
        edges[0], edges[-1] = low, high
    if len(sizes):
        magnitudes[-1] = max(-low, high)
    return Histogram(edges, kept, nan, inf), Histogram(np.log10(magnitudes), sizes, nan, inf)


def histograms(
    groups: Mapping[str, Members], device: torch.device, sharding: Sharding | None = None
) -> dict[str, tuple[Histogram, Histogram]]:
    """`from_counts` for each group of (parameter, tensor to count) pairs, over all ranks' shards.

    On an accelerator, all groups together cost two reads.
    """
    grids = {name: grid_for(parameter for parameter, _ in members) for name, members in groups.items()}
    batches = [names for grid in (SINGLE, DOUBLE) if (names := [name for name in groups if grids[name] is grid])]
    if is_cpu(device) and sharding is None:
        batches = [names[start : start + AT_ONCE] for names in batches for start in range(0, len(names), AT_ONCE)]
    found: dict[str, tuple[Histogram, Histogram]] = {}
    with ThreadPool() as pool:
        for names in batches:
            total = _count([groups[name] for name in names], grids[names[0]], device, sharding, pool)
            lows, highs = torch.stack([total.low, total.high]).tolist()
            found.update(zip(names, map(from_counts, total.counts.cpu().numpy(), lows, highs), strict=True))
    return {name: found[name] for name in groups}


def _count(
    groups: Sequence[Members], grid: Grid, device: torch.device, sharding: Sharding | None, pool: ThreadPool
) -> BucketCounts:
    """Under sharding, counts are weighted so that their sum over ranks is the world size times the truth.

    If some rank could not count, they are all zero.
    """
    if sharding is None:
        return count_buckets([[t for _, t in members if t is not None] for members in groups], grid, device, pool)
    held = [[(sharding.copies(placed_like(t, p)), t) for p, t in members if t is not None] for members in groups]
    total = BucketCounts.empty(len(groups), grid, device)
    failed = torch.zeros_like(total.low)
    for copies in sorted({copies for members in held for copies, _ in members}):
        alike = [[tensor for own, tensor in members if own == copies] for members in held]
        whole = iter(summed([tensor.detach() for group in alike for tensor in group]))
        count = partial(count_buckets, [list(islice(whole, len(group))) for group in alike], grid, device, pool)
        if (part := attempt("A histogram", count)) is None:
            failed.fill_(1)
        else:
            total.add_(part, sharding.world_size // copies)
    negated_low, high, failed = all_reduce_(torch.stack([-total.low, total.high, failed]), dist.ReduceOp.MAX)
    counts = all_reduce_(total.counts).floor_divide_(sharding.world_size).masked_fill_(failed[:, None] > 0, 0)
    return BucketCounts(counts, -negated_low, high)


def _compact(edges: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop the empty outer buckets, and join each run of empty inner ones."""
    filled = np.concatenate([[False], counts > 0, [False]])
    kept = np.flatnonzero(filled[:-1] | filled[1:])
    return edges[kept], counts[kept[:-1]]
