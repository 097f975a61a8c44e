"""Counting values into log-scale buckets.

A float's sign, exponent and top four mantissa bits are its bucket, at most 6.25% wide. That needs
no range, sort or concatenation, gives NaN and inf buckets of their own, and adds up across shards.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from lightning_gradkit.histograms.threads import MOST_THREADS, ThreadPool
from lightning_gradkit.ops.foreach import kinds, maxima, pack_size, packs
from lightning_gradkit.ops.shards import summed
from lightning_gradkit.ops.tensors import CHUNK, HALF_DTYPES, as_real, is_cpu, local, stored_values
from lightning_gradkit.utils.devices import to_device, wide_dtype

PER_OCTAVE = 16


@dataclass(frozen=True)
class Grid:
    """The buckets of one float type. Index order is that of the bits: +0 up to NaN, then -0 down to NaN."""

    dtype: torch.dtype
    bits: torch.dtype
    shift: int
    size: int

    @property
    def inf(self) -> int:
        """The bucket of +inf. Those above it, up to the middle of the grid, hold NaN."""
        return self.size // 2 - PER_OCTAVE


SINGLE = Grid(torch.float32, torch.int32, 19, 1 << 13)
DOUBLE = Grid(torch.float64, torch.int64, 48, 1 << 16)


@dataclass
class BucketCounts:
    """Counts by bucket, and the least and greatest finite value (inf and -inf if there is none).

    Each has one row for each group of tensors.
    """

    counts: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def empty(cls, groups: int, grid: Grid, device: torch.device) -> "BucketCounts":
        low = torch.full((groups,), math.inf, dtype=wide_dtype(device), device=device)
        return cls(torch.zeros(groups, grid.size, dtype=torch.long, device=device), low, -low)

    def add_(self, other: "BucketCounts", weight: int = 1) -> None:
        device, dtype = self.low.device, self.low.dtype
        self.counts.add_(to_device(other.counts, device), alpha=weight)
        self.low = torch.minimum(self.low, to_device(other.low, device, dtype))
        self.high = torch.maximum(self.high, to_device(other.high, device, dtype))


def grid_for(tensors: Iterable[Tensor]) -> Grid:
    return DOUBLE if any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors) else SINGLE


@torch.no_grad()
def count_buckets(
    groups: Sequence[Sequence[Tensor]], grid: Grid, device: torch.device, pool: ThreadPool
) -> BucketCounts:
    """Count every value that this rank holds, on the device that holds it. A complex value counts as two."""
    tensors = summed([tensor.detach() for group in groups for tensor in group])
    rows = [row for row, group in enumerate(groups) for _ in group]
    dense = [as_real(stored_values(tensor)) for tensor in tensors]
    total = BucketCounts.empty(len(groups), grid, device)
    for kind in kinds(dense):
        own_rows = [rows[position] for position in kind.positions]
        part = BucketCounts.empty(len(groups), grid, kind.device)
        if is_cpu(kind.device):
            _count_on_cpu(part, kind.tensors, own_rows, grid, pool)
        else:
            _count_on_device(part, kind.tensors, own_rows, grid)
        total.add_(part)
    for row, tensor, values in zip(rows, tensors, dense, strict=True):
        if implicit_zeros := local(tensor).numel() * (1 + tensor.is_complex()) - values.numel():
            total.counts[row, 0].add_(implicit_zeros)
            total.low[row].clamp_(max=0)
            total.high[row].clamp_(min=0)
    return total


def widened(counts: Tensor) -> Tensor:
    """Counts on the fp32 grid, moved to the same values on the fp64 grid."""
    if len(counts) == DOUBLE.size:
        return counts
    source = counts.view(2, -1)
    target = counts.new_zeros(2, DOUBLE.size // 2)
    offset = (1023 - 127) * PER_OCTAVE
    target[:, offset + PER_OCTAVE : offset + SINGLE.inf] = source[:, PER_OCTAVE : SINGLE.inf]
    target[:, DOUBLE.inf :] = source[:, SINGLE.inf :]
    target[:, 0] = source[:, 0]
    for index in range(1, PER_OCTAVE):  # fp32's subnormal buckets are evenly spaced
        target[:, np.float64(index * 2.0**-130).view(np.int64) >> DOUBLE.shift] = source[:, index]
    return target.view(-1)


def _count_on_cpu(result: BucketCounts, tensors: list[Tensor], rows: list[int], grid: Grid, pool: ThreadPool) -> None:
    for row, members in groupby(zip(rows, tensors, strict=True), key=itemgetter(0)):
        # Each torch call in a thread hands over the GIL, which costs more than the call. Half types wait to be widened.
        work = [
            [piece if piece.dtype in HALF_DTYPES else piece.numpy() for piece in pack.pieces]
            for pack in packs([tensor for _, tensor in members], CHUNK)
        ]
        counts, lows, highs = zip(*pool.share(partial(_count_packs, grid=grid), work), strict=True)
        result.counts[row], result.low[row], result.high[row] = torch.from_numpy(sum(counts)), min(lows), max(highs)


def _count_packs(
    packs: Iterable[list[Tensor | np.ndarray]], scratch: np.ndarray, grid: Grid
) -> tuple[np.ndarray, float, float]:
    real, unsigned = (np.float32, np.uint32) if grid is SINGLE else (np.float64, np.uint64)
    half = grid.size // 2
    total = np.zeros(grid.size, np.int64)
    low, high = math.inf, -math.inf
    # A pack can move an extreme only if it has values in or beyond the bucket of that extreme.
    top = bottom = 0
    for pack in packs:
        arrays = [piece if isinstance(piece, np.ndarray) else piece.to("cpu", grid.dtype).numpy() for piece in pack]
        values = np.asarray(arrays[0], real).ravel() if len(pack) == 1 else np.concatenate(arrays, None, dtype=real)
        counts = _count_bits(values.view(unsigned), scratch, grid)
        total += counts
        new_high = high <= 0 or np.count_nonzero(counts[top : grid.inf])
        new_low = low >= 0 or np.count_nonzero(counts[half + bottom : half + grid.inf])
        if (new_high or new_low) and counts.reshape(2, half)[:, grid.inf :].any():
            values = values[np.isfinite(values)]
        if new_high:
            high = float(values.max(initial=high))
            top = int(real(abs(high)).view(unsigned)) >> grid.shift
        if new_low:
            low = float(values.min(initial=low))
            bottom = int(real(abs(low)).view(unsigned)) >> grid.shift
    return total, low, high


def _count_bits(bits: np.ndarray, scratch: np.ndarray, grid: Grid) -> np.ndarray:
    """torch's `bincount` is the faster, but starts a full team of threads inside each of ours."""
    if torch.get_num_threads() > MOST_THREADS:
        indices = np.right_shift(bits, grid.shift, out=scratch.view(np.intp)[: len(bits)], casting="unsafe")
        return np.bincount(indices, minlength=grid.size)
    indices = np.right_shift(bits, grid.shift, out=scratch.view(bits.dtype)[: len(bits)])
    return torch.bincount(torch.from_numpy(indices.view(f"i{bits.itemsize}")), minlength=grid.size).numpy()


def _count_on_device(result: BucketCounts, tensors: list[Tensor], rows: list[int], grid: Grid) -> None:
    """`bincount` reads its input's maximum on the host, so this path scatters instead."""
    device, table = result.counts.device, result.counts.view(-1)
    one = table.new_ones(1)
    piece_rows: list[int] = []
    highs: list[Tensor] = []
    negated_lows: list[Tensor] = []
    for pack in packs(tensors, pack_size(tensors, 3 * grid.dtype.itemsize)):
        values, own_rows = pack.joined().to(grid.dtype), [rows[owner] for owner in pack.owners]
        piece_rows += own_rows
        highs += maxima(pack.split(values.nan_to_num(-math.inf, -math.inf, -math.inf)))
        negated_lows += maxima(pack.split(values.nan_to_num(math.inf, math.inf, math.inf).neg_()))
        indices = (values.view(grid.bits) >> grid.shift).bitwise_and_(grid.size - 1)
        torch._foreach_add_(pack.split(indices), [row * grid.size for row in own_rows])
        table.index_add_(0, indices, one.expand(len(indices)))
        del values, indices
    if piece_rows:
        places = to_device(torch.tensor(piece_rows), device)
        result.high.scatter_reduce_(0, places, torch.stack(highs).to(result.high.dtype), "amax")
        result.low.scatter_reduce_(0, places, -torch.stack(negated_lows).to(result.low.dtype), "amin")
