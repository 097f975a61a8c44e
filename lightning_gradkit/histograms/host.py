"""Counting CPU tensors into buckets, on a few threads."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, groupby
from operator import attrgetter
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gradkit.histograms.grid import SINGLE, Grid
from lightning_gradkit.histograms.threads import PACK, ThreadPool
from lightning_gradkit.ops.foreach import packs
from lightning_gradkit.ops.tensors import HALF_DTYPES

_Pieces = list[Tensor | np.ndarray]
_Work = tuple[int, _Pieces]


class _Reach(NamedTuple):
    """A pack, its group, and the lowest and highest of the finite buckets that it has values in."""

    row: int
    pieces: _Pieces
    bottom: int
    top: int


def count_on_host(
    groups: Sequence[Sequence[Tensor]], grid: Grid, pool: ThreadPool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each group of tensors, their counts together, and their least and their greatest finite value."""
    # Each torch call in a thread hands over the GIL, which costs more than the call. Half types wait to be widened.
    work = [
        (row, [piece if piece.dtype in HALF_DTYPES else piece.numpy() for piece in pack.pieces])
        for row, tensors in enumerate(groups)
        for pack in packs(tensors, PACK)
    ]
    counts, lows = np.zeros((len(groups), grid.size), np.int64), np.full(len(groups), math.inf)
    highs = -lows
    # All groups are one job, so that no thread waits for the others at the end of each.
    found = pool.share(partial(_count_packs, grid=grid, totals=counts, lock=Lock()), work)
    for row, members in groupby(sorted(chain(*found), key=attrgetter("row")), key=attrgetter("row")):
        reaches = list(members)
        # Only a pack that reaches an outermost bucket can hold an extreme, so few are read a second time.
        bottom, top = min(reach.bottom for reach in reaches), max(reach.top for reach in reaches)
        lows[row] = _extreme(np.min, math.inf, [reach for reach in reaches if reach.bottom == bottom], grid)
        highs[row] = _extreme(np.max, -math.inf, [reach for reach in reaches if reach.top == top], grid)
    return counts, lows, highs


def _count_packs(
    work: Iterable[_Work], scratch: np.ndarray, grid: Grid, totals: np.ndarray, lock: Lock
) -> list[_Reach]:
    reaches = []
    for row, pieces in work:
        counts = _count(pieces, scratch, grid)
        with lock:
            totals[row] += counts
        if len(filled := np.flatnonzero(grid.ascending(counts) > 0)):
            reaches.append(_Reach(row, pieces, filled[0], filled[-1]))
    return reaches


def _count(pieces: _Pieces, scratch: np.ndarray, grid: Grid) -> np.ndarray:
    """torch's `bincount` is faster than NumPy's, and takes narrow indices."""
    indices, end = scratch.view(np.int16 if grid is SINGLE else np.int32), 0
    for piece in pieces:
        values = _values(piece, grid)
        start, end = end, end + len(values)
        np.right_shift(values.view(f"u{values.itemsize}"), grid.shift, out=indices[start:end], casting="unsafe")
    return torch.bincount(torch.from_numpy(indices[:end]), minlength=grid.size).numpy()


def _extreme(reduce: Callable[..., float], nothing: float, reaches: list[_Reach], grid: Grid) -> float:
    found = []
    for piece in (piece for reach in reaches for piece in reach.pieces):
        values = _values(piece, grid)
        extreme = reduce(values)
        found.append(extreme if math.isfinite(extreme) else reduce(values[np.isfinite(values)], initial=nothing))
    return float(reduce(found))


def _values(piece: Tensor | np.ndarray, grid: Grid) -> np.ndarray:
    array = piece if isinstance(piece, np.ndarray) else piece.to("cpu", grid.dtype).numpy()
    return np.asarray(array, np.float32 if grid is SINGLE else np.float64).ravel()
