"""Counting values into log-scale buckets.

A float's sign, exponent and top four mantissa bits are its bucket, at most 6.25% wide. That needs
no range, sort or concatenation, gives NaN and inf buckets of their own, and adds up across shards.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_gradkit.histograms.threads import MOST_THREADS, ThreadPool
from lightning_gradkit.ops.tensors import (
    CHUNK,
    HALF_DTYPES,
    as_real,
    chunks,
    is_cpu,
    local,
    stored_values,
    wide_dtype,
)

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
    """Counts by bucket, and the least and greatest finite value (inf and -inf if there is none)."""

    counts: Tensor
    low: Tensor
    high: Tensor


def grid_for(tensors: Iterable[Tensor]) -> Grid:
    return DOUBLE if any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors) else SINGLE


@torch.no_grad()
def count_buckets(tensors: Sequence[Tensor], grid: Grid, device: torch.device, pool: ThreadPool) -> BucketCounts:
    """Count every value that this rank holds. Real and imaginary parts count as two values."""
    dense = [as_real(stored_values(tensor.detach())) for tensor in tensors]
    size = sum(local(tensor).numel() * (1 + tensor.is_complex()) for tensor in tensors)
    result = _count_on_cpu(dense, grid, pool) if is_cpu(device) else _count_on_device(dense, grid, device)
    if implicit_zeros := size - sum(values.numel() for values in dense):
        result.counts[0] += implicit_zeros
        result.low, result.high = result.low.clamp(max=0), result.high.clamp(min=0)
    return result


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


def _packs(tensors: Iterable[Tensor], size: int) -> Iterator[list[Tensor]]:
    """Pieces in runs of at most `size` values, so that small tensors share the cost of one count."""
    pack: list[Tensor] = []
    filled = 0
    for tensor in tensors:
        for piece in chunks(tensor, size):
            if filled + piece.numel() > size:
                yield pack
                pack, filled = [], 0
            pack.append(piece)
            filled += piece.numel()
    if pack:
        yield pack


def _joined(pack: list[Tensor], grid: Grid, device: torch.device) -> Tensor:
    pieces = [piece.reshape(-1).to(device, grid.dtype) for piece in pack]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _count_on_cpu(tensors: list[Tensor], grid: Grid, pool: ThreadPool) -> BucketCounts:
    # Each torch call in a thread hands over the GIL, which costs more than the call. Half types wait to be widened.
    packs = [[p if p.dtype in HALF_DTYPES else p.cpu().numpy() for p in pack] for pack in _packs(tensors, CHUNK)]
    counts, lows, highs = zip(*pool.share(partial(_count_packs, grid=grid), packs), strict=True)
    low, high = torch.tensor([min(lows), max(highs)], dtype=torch.float64)
    return BucketCounts(torch.from_numpy(sum(counts)), low, high)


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


def _count_on_device(tensors: list[Tensor], grid: Grid, device: torch.device) -> BucketCounts:
    """`bincount` reads its input's maximum on the host, so this path scatters instead."""
    counts = torch.zeros(grid.size, dtype=torch.long, device=device)
    low = torch.full((), math.inf, dtype=wide_dtype(device), device=device)
    high, one = -low, counts.new_ones(1)
    for pack in _packs(tensors, 4 * CHUNK):
        values = _joined(pack, grid, device)
        indices = (values.view(grid.bits) >> grid.shift).bitwise_and_(grid.size - 1)
        counts.scatter_add_(0, indices.long(), one.expand(len(indices)))
        low = torch.minimum(low, values.nan_to_num(math.inf, math.inf, math.inf).amin())
        high = torch.maximum(high, values.nan_to_num(-math.inf, -math.inf, -math.inf).amax())
    return BucketCounts(counts, low, high)
