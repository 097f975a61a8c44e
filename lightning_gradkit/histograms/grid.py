"""Log-scale buckets.

A float's sign, exponent and top four mantissa bits are its bucket, at most 6.25% wide. That needs
no range, sort or concatenation, gives NaN and inf buckets of their own, and adds up across shards.
A signalling NaN, which no arithmetic gives, counts as inf if those four bits are zero.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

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

    @cached_property
    def bounds(self) -> np.ndarray:
        """The lower edge of each finite positive bucket, and last the largest finite value."""
        bits = np.arange(self.inf + 1, dtype=np.int64) << self.shift
        bits[-1] -= 1
        if self.dtype is torch.float32:
            return bits.astype(np.int32).view(np.float32).astype(np.float64)
        return bits.view(np.float64)

    @cached_property
    def signed_bounds(self) -> np.ndarray:
        """The edges of the finite buckets in ascending order, with +0 and -0 as one bucket."""
        return np.concatenate([-self.bounds[:0:-1], self.bounds[1:]])

    def ascending(self, counts: np.ndarray) -> np.ndarray:
        """The counts between the `signed_bounds`."""
        positive, negative = counts.reshape(2, -1)[:, : self.inf]
        return np.concatenate([negative[:0:-1], positive[:1] + negative[:1], positive[1:]])

    @cached_property
    def places(self) -> np.ndarray:
        """For each bucket a number that is in the order of their values, or NaN if it is not finite."""
        half = np.arange(self.size // 2, dtype=np.float32)
        half[self.inf :] = np.nan
        return np.concatenate([half, -half])


SINGLE = Grid(torch.float32, torch.int32, 19, 1 << 13)
DOUBLE = Grid(torch.float64, torch.int64, 48, 1 << 16)


def grid_for(tensors: Iterable[Tensor]) -> Grid:
    return DOUBLE if any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors) else SINGLE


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
