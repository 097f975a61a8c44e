"""Counting CPU tensors into buckets, on a few threads."""

import math
import sys
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gradkit.histograms.grid import SINGLE, Grid
from lightning_gradkit.histograms.threads import PACK, ThreadPool
from lightning_gradkit.ops.foreach import packs
from lightning_gradkit.ops.tensors import HALF_DTYPES

# From this many values on, the time of a pass over them outweighs that of a call.
LONG = 1 << 15

_Pieces = list[Tensor | np.ndarray]


class _Counted(NamedTuple):
    """A pack, its group, the buckets that it has values in, and their counts."""

    row: int
    pieces: _Pieces
    buckets: np.ndarray
    counts: np.ndarray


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
    # All groups are one job, so that no thread waits for the others at the end of each.
    size = sum(map(Tensor.numel, chain(*groups)))
    found = list(chain(*pool.share(lambda own, scratch: [_count(*each, scratch, grid) for each in own], work, size)))
    counts = np.zeros((len(groups), grid.size), np.int64)
    for pack in found:
        counts[pack.row][pack.buckets] += pack.counts
    searches = _outermost(found, len(groups), grid) if found else []
    lows, highs = np.full(len(groups), math.inf), np.full(len(groups), -math.inf)
    for row, value in chain(*pool.share(lambda own, _: [_extreme(*each, grid) for each in own], searches, size)):
        lows[row], highs[row] = min(lows[row], value), max(highs[row], value)
    return counts, lows, highs


def _count(row: int, pieces: _Pieces, scratch: np.ndarray, grid: Grid) -> _Counted:
    """torch's `bincount` is faster than NumPy's, and takes narrow indices."""
    indices, end = scratch.view(np.int16 if grid is SINGLE else np.int32), 0
    for piece in pieces:
        values = _values(piece, grid)
        start, end = end, end + len(values)
        _write_buckets(values, indices[start:end], grid)
    counts = torch.bincount(torch.from_numpy(indices[:end])).numpy()
    buckets = np.flatnonzero(counts > 0)
    return _Counted(row, pieces, buckets, counts[buckets])


def _write_buckets(values: np.ndarray, out: np.ndarray, grid: Grid) -> None:
    if grid is not SINGLE or len(values) < LONG or sys.byteorder != "little":
        np.right_shift(values.view(f"u{values.itemsize}"), grid.shift, out=out, casting="unsafe")
        return
    # A word that is read two bytes late has the float's upper half as its lower one, which a narrowing copy keeps.
    # That takes a third less time than a shift with a cast, which goes through a buffer.
    upper = out.view(np.uint16)
    np.copyto(upper[:-1], values.view(np.uint16)[1:-1].view(np.uint32), casting="unsafe")
    upper[-1] = values.view(np.uint16)[-1]
    np.right_shift(upper, grid.shift - 16, out=upper)


def _outermost(found: list[_Counted], groups: int, grid: Grid) -> list[tuple[_Counted, bool]]:
    """The packs that may hold their group's least value (False) or its greatest (True): few are read a second time."""
    places = grid.places[np.concatenate([pack.buckets for pack in found])]
    starts = list(accumulate((len(pack.buckets) for pack in found[:-1]), initial=0))
    rows, searches = [pack.row for pack in found], []
    for greatest, further in ((False, np.fmin), (True, np.fmax)):
        reaches, ends = further.reduceat(places, starts), np.full(groups, math.nan, places.dtype)
        further.at(ends, rows, reaches)
        searches += [(found[index], greatest) for index in np.flatnonzero(reaches == ends[rows])]
    return searches


def _extreme(pack: _Counted, greatest: bool, grid: Grid) -> tuple[int, float]:
    """The pack's group, and its greatest or its least finite value."""
    reduce, nothing = (np.max, -math.inf) if greatest else (np.min, math.inf)
    found = []
    for piece in pack.pieces:
        values = _values(piece, grid)
        extreme = reduce(values)
        found.append(extreme if math.isfinite(extreme) else reduce(values[np.isfinite(values)], initial=nothing))
    return pack.row, float(reduce(found))


def _values(piece: Tensor | np.ndarray, grid: Grid) -> np.ndarray:
    array = piece if isinstance(piece, np.ndarray) else piece.to("cpu", grid.dtype).numpy()
    return np.asarray(array, np.float32 if grid is SINGLE else np.float64).ravel()
