"""Cutting samples that lie end to end in one tensor."""

from collections.abc import Collection
from itertools import accumulate, takewhile
from operator import eq
from typing import Any

import torch

from lightning_gradkit.batches import names
from lightning_gradkit.batches.columns import DENSE, ITEMS, Rows
from lightning_gradkit.batches.errors import UnknownLayoutError
from lightning_gradkit.batches.fields import Field, Path
from lightning_gradkit.batches.markers import Marker, Marks, is_integer_vector, totals_of, values_of


class PackedCut:
    """Cuts the packed entries of one batch, and rewrites their markers.

    Args:
        uneven: The paths of entries that have differed in length from a batch, now or earlier.
    """

    def __init__(self, markers: list[Marker], size: int, rows: Rows, uneven: Collection[Path]) -> None:
        self._markers, self._size, self._rows, self._uneven = markers, size, rows, uneven
        self._used: dict[int, tuple[Marker, list[int]]] = {}

    def values(self, each: Field) -> Any:
        """The chosen samples of a packed entry, or None if no marker describes it."""
        if each.column not in (DENSE, ITEMS) or each.name in names.LINKS or each.name in names.PAIRWISE:
            return None
        for dim, total in enumerate(totals_of(each)):
            if each.name in names.BROADCAST and getattr(each.value, "shape", ())[dim : dim + 2] == (total, total) != (
                1,
                1,
            ):
                return None  # a mask over pairs of positions
            if lengths := self._lengths(each, total):
                bounds = [0, *accumulate(lengths)]
                index = [place for row in self._rows for place in range(bounds[row], bounds[row + 1])]
                if is_integer_vector(each) and 1 < self._size < total and values_of(each) == _sample_ids(lengths):
                    raise UnknownLayoutError(f"{each.text} may hold the number of each value's sample, or be data")
                if each.column is ITEMS:
                    return ITEMS.select(each.value, index)
                return each.value[:, index] if dim else each.value[index]
        return None

    def _lengths(self, each: Field, total: int) -> list[int] | None:
        fitting = [(marker, found) for marker in self._markers if (found := marker.lengths(self._size, total))]
        if each.is_plain:
            # Starts fit any length past the last of them, and so would fit a list of class names.
            fitting = [pair for pair in fitting if self._used.get(id(pair[0]), pair)[1] == pair[1]]
        best = max((_affinity(marker.field, each) for marker, _ in fitting), default=0)
        fitting = [pair for pair in fitting if _affinity(pair[0].field, each) == best]
        if len({tuple(lengths) for _, lengths in fitting}) > 1:
            raise UnknownLayoutError(f"several entries may mark the samples of {each.text}, and they disagree")
        for marker, lengths in fitting:
            if self._used.setdefault(id(marker), (marker, lengths))[1] != lengths:
                raise UnknownLayoutError(f"{marker.field.text} may mark the samples of entries of different lengths")
        return fitting[0][1] if fitting else None

    def marker(self, marker: Marker) -> Any:
        """The marker of the chosen samples, or None if it is an ordinary entry. Ask after all packed entries."""
        if id(marker) not in self._used:
            lengths = self._lengths_of_unused(marker)
            if lengths is None:
                return None
            self._used[id(marker)] = marker, lengths
        return marker.rewritten([self._used[id(marker)][1][row] for row in self._rows])

    def _lengths_of_unused(self, marker: Marker) -> list[int] | None:
        """It may repeat what another marker says, or mark entries that are by chance as long as the batch."""
        each = marker.field
        for _, lengths in self._used.values():
            if marker.lengths(self._size, sum(lengths)) == lengths:
                return lengths
        total = values_of(each)[-1] if marker.marks is Marks.CUMULATIVE else totals_of(each)[-1]
        found = None if marker.marks is Marks.LENGTHS else marker.lengths(self._size, total)
        # An entry named `batch` may also be a label, such as the laboratory batch of a cell.
        may_be_label = "batch" in each.name and each.path not in self._uneven
        if found and total == self._size > 1 and (set(found) != {1} or may_be_label):
            raise UnknownLayoutError(f"{each.text} marks as many values as samples, which hides what is packed")
        return found

    def number(self, each: Field) -> int | None:
        """The chunk's value for a number that gives the longest sample, or the length of all."""
        measure = max if each.name in names.LONGEST else sum if each.name in names.TOTAL else None
        if measure is None or isinstance(each.value, torch.Size):
            return None
        fitting = [lengths for _, lengths in self._used.values() if measure(lengths) == each.value]
        return max((measure(lengths[row] for row in self._rows) for lengths in fitting), default=None)


def _affinity(marker: Field, each: Field) -> int:
    """How much two paths have in common, as `user_offsets` and `user_ids` do."""
    return sum(1 for _ in takewhile(bool, map(eq, marker.text, each.text)))


def _sample_ids(lengths: list[int]) -> list[int]:
    return [index for index, length in enumerate(lengths) for _ in range(length)]
