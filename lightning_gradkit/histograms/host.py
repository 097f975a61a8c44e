"""Counting CPU tensors into buckets, on a few threads."""

import math
from collections.abc import Iterable, Sequence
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
    counts = np.zeros((len(groups), grid.size), np.int64)
    # All groups are one job, so that no thread waits for the others at the end of each.
    found = pool.share(partial(_count_packs, grid=grid, totals=counts, lock=Lock()), work)
    # Only a pack that reaches an outermost bucket can hold an extreme, so few are read a second time.
    searches: list[tuple[_Reach, bool]] = []
    for _, members in groupby(sorted(chain(*found), key=attrgetter("row")), key=attrgetter("row")):
        reaches = list(members)
        bottom, top = min(reach.bottom for reach in reaches), max(reach.top for reach in reaches)
        searches += [(reach, False) for reach in reaches if reach.bottom == bottom]
        searches += [(reach, True) for reach in reaches if reach.top == top]
    lows, highs = np.full(len(groups), math.inf), np.full(len(groups), -math.inf)
    for row, value in chain(*pool.share(lambda each, _: [_extreme(*search, grid) for search in each], searches)):
        lows[row], highs[row] = min(lows[row], value), max(highs[row], value)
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


def _extreme(reach: _Reach, greatest: bool, grid: Grid) -> tuple[int, float]:
    """The pack's group, and its greatest or its least finite value."""
    reduce, nothing = (np.max, -math.inf) if greatest else (np.min, math.inf)
    found = []
    for piece in reach.pieces:
        values = _values(piece, grid)
        extreme = reduce(values)
        found.append(extreme if math.isfinite(extreme) else reduce(values[np.isfinite(values)], initial=nothing))
    return reach.row, float(reduce(found))


def _values(piece: Tensor | np.ndarray, grid: Grid) -> np.ndarray:
    array = piece if isinstance(piece, np.ndarray) else piece.to("cpu", grid.dtype).numpy()
    return np.asarray(array, np.float32 if grid is SINGLE else np.float64).ravel()
