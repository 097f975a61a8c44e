"""Samples that lie end to end in one tensor, beside an entry that says where each begins."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate, pairwise, takewhile
from operator import eq
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gradkit.batches import names
from lightning_gradkit.batches.columns import DENSE, ITEMS, Rows
from lightning_gradkit.batches.errors import UnknownLayoutError
from lightning_gradkit.batches.fields import Field, Path, may_be_shared


class Marks(Enum):
    """How an entry marks three samples of 2, 1 and 3 values."""

    CUMULATIVE = auto()  # [0, 2, 3, 6]
    STARTS = auto()  # [0, 2, 3]
    LENGTHS = auto()  # [2, 1, 3]
    SAMPLE_IDS = auto()  # [0, 0, 1, 2, 2, 2]
    POSITIONS = auto()  # [0, 1, 0, 0, 1, 2]


@dataclass
class Marker:
    field: Field
    marks: Marks

    def count(self) -> int | None:
        """The number of samples. Only the last two kinds have to be read from the device."""
        if self.marks in (Marks.CUMULATIVE, Marks.STARTS, Marks.LENGTHS):
            return len(self.field.value) - (self.marks is Marks.CUMULATIVE)
        if self.field.size != 1 or self.field.value.ndim != 2:
            return None  # The last samples may have no values, as an image may have no boxes.
        values = self.field.value[0]
        return int((values == values[0]).sum() if self.marks is Marks.POSITIONS else values[-1] + 1)

    def lengths(self, size: int, total: int) -> list[int] | None:
        """How it shares `total` values among `size` samples. None if it can't be the marker of those."""
        values = _values(self.field)
        if self.marks is Marks.SAMPLE_IDS:
            in_order = values == sorted(values) and all(value in range(size) for value in values)
            lengths = np.bincount(np.array(values, int), minlength=size).tolist() if in_order else []
        elif self.marks is Marks.POSITIONS:
            starts = [index for index, value in enumerate(values) if value == values[0]]
            steady = all(after in (values[0], before + 1) for before, after in pairwise(values))
            lengths = _steps([*starts, len(values)]) if steady else []
        elif self.marks is Marks.LENGTHS:
            lengths = values
        else:
            lengths = _steps([*values, total] if self.marks is Marks.STARTS else values) if values[:1] == [0] else []
        return lengths if len(lengths) == size and sum(lengths) == total and min(lengths) >= 0 else None

    def rewritten(self, lengths: list[int]) -> Any:
        """The entry as it would be for samples of these lengths."""
        old, bounds = self.field.value, [0, *accumulate(lengths)]
        if self.marks is Marks.SAMPLE_IDS:
            values = np.repeat(np.arange(len(lengths)), lengths).tolist()
        elif self.marks is Marks.POSITIONS:
            first = int(old[0, 0])
            values = [first + position for length in lengths for position in range(length)]
        else:
            values = {Marks.CUMULATIVE: bounds, Marks.STARTS: bounds[:-1], Marks.LENGTHS: lengths}[self.marks]
        if isinstance(old, (list, tuple)):
            return type(old)(values)
        new = old.new_tensor(values) if isinstance(old, Tensor) else np.array(values, old.dtype)
        return new.reshape((1, -1) if old.ndim == 2 else -1)


class MarkerFinder:
    """Finds the markers in one loader's batches: by name, and by their values where entries have no names."""

    def __init__(self, batch_size: int | None, collated: bool) -> None:
        self._batch_size, self._collated = batch_size, collated
        self._known: dict[Path, Marks] = {}
        self._has_rows: set[Path] = set()
        self._searches_left = 3

    def find(self, columns: list[Field], *, thorough: bool = False) -> list[Marker]:
        """Reading values waits for the device, so only the first few batches, or a thorough search, do it."""
        if self._collated:
            return []
        arrays = [each for each in columns if each.column is DENSE and not may_be_shared(each)]
        uneven = len({each.size for each in arrays}) > 1
        markers = [Marker(each, marks) for each in columns if (marks := self._marks(each, columns, arrays, uneven))]
        if not markers and uneven and (thorough or self._searches_left):
            self._searches_left = max(self._searches_left - 1, 0)
            markers = _search(arrays)
        self._known.update((marker.field.path, marker.marks) for marker in markers)
        return markers

    def _marks(self, each: Field, columns: list[Field], arrays: list[Field], uneven: bool) -> Marks | None:
        name, value = each.name, each.value
        if each.column is DENSE and value.ndim == 2 and (name in names.POSITIONS or name == "seq_idx"):
            if each.size != 1:
                self._has_rows.add(each.path)
            # A padded batch has a mask, or has been seen with several rows.
            padded = each.path in self._has_rows or any(other.name == "attention_mask" for other in columns)
            in_one_row = all(other.size == 1 for other in arrays if other.value.ndim > 1 and other.value.shape[1] > 1)
            if padded or not in_one_row or self._batch_size == 1 or not value.shape[1]:
                return None
            return Marks.POSITIONS if name in names.POSITIONS else Marks.SAMPLE_IDS
        if name in names.SAMPLE_IDS and each.column is DENSE and value.ndim == 1:
            return Marks.SAMPLE_IDS
        if each.path in self._known or not name:
            return self._known.get(each.path) if _is_integer_vector(each) else None
        if name in names.CUMULATIVE and _is_integer_vector(each) and len(value) > 1:
            return Marks.CUMULATIVE
        if name in names.OFFSETS and _is_integer_vector(each):
            return self._kind_of_offsets(each, [other for other in arrays if other is not each])
        is_uneven = uneven or any(other.size != each.size for other in arrays) if name in names.LENGTHS else False
        return Marks.LENGTHS if is_uneven and _is_integer_vector(each) else None

    def _kind_of_offsets(self, each: Field, others: list[Field]) -> Marks | None:
        """`EmbeddingBag` takes offsets with or without the end of the last bag."""
        count = len(each.value)
        if all(other.size == count and other.value.ndim > 1 for other in others):
            return None
        last = _values(each)[-1]
        has_end = any(last in _totals(other) for other in others) and count > 1
        has_rows = count == self._batch_size or any(
            other.size == count != last and other.name not in names.OFFSETS for other in others
        )
        return Marks.CUMULATIVE if has_end and not has_rows else Marks.STARTS


def _search(arrays: list[Field]) -> list[Marker]:
    """The one entry whose values mark the samples of a longer one. Labels can pass by chance, so two are none."""
    found = []
    for each in filter(_is_integer_vector, arrays):
        values = _values(each)
        longer = [other for other in arrays if len(other.value) > len(values)]
        totals = {len(other.value) for other in longer}
        rising = len(values) > 1 and values[0] == 0 and min(_steps(values)) > 0
        if rising and values[-1] in totals:
            found.append(Marker(each, Marks.CUMULATIVE))
        elif rising and len(totals) == 1 and values[-1] < max(totals) and sum(map(_is_integer_vector, longer)) == 1:
            found.append(Marker(each, Marks.STARTS))
        elif len(values) > 1 and min(values) > 0 and sum(values) in totals:
            found.append(Marker(each, Marks.LENGTHS))
    if len(found) != 1 or found[0].field.name:
        return []
    return [] if _values(found[0].field) == list(range(len(found[0].field.value))) else found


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
        if each.column not in (DENSE, ITEMS) or each.name in names.LINKS:
            return None
        for dim, total in enumerate(_totals(each)):
            if lengths := self._lengths(each, total):
                bounds = [0, *accumulate(lengths)]
                index = [place for row in self._rows for place in range(bounds[row], bounds[row + 1])]
                if _is_integer_vector(each) and 1 < self._size < total and _values(each) == _sample_ids(lengths):
                    raise UnknownLayoutError(f"{each.text} may hold the number of each value's sample, or be data")
                if each.column is ITEMS:
                    return ITEMS.select(each.value, index)
                return each.value[:, index] if dim else each.value[index]
        return None

    def _lengths(self, each: Field, total: int) -> list[int] | None:
        fitting = [(marker, found) for marker in self._markers if (found := marker.lengths(self._size, total))]
        if len({tuple(lengths) for _, lengths in fitting}) > 1:
            best = max(_affinity(marker.field, each) for marker, _ in fitting)
            fitting = [pair for pair in fitting if _affinity(pair[0].field, each) == best]
        if len({tuple(lengths) for _, lengths in fitting}) > 1:
            raise UnknownLayoutError(f"several entries may mark the samples of {each.text}, and they disagree")
        for marker, lengths in fitting:
            if self._used.setdefault(id(marker), (marker, lengths))[1] != lengths:
                raise UnknownLayoutError(f"{marker.field.text} may mark the samples of entries of different lengths")
        return fitting[0][1] if fitting else None

    def marker(self, marker: Marker) -> Any:
        """The marker of the chosen samples, or None if it is an ordinary entry. Ask after all packed entries."""
        each = marker.field
        if id(marker) not in self._used:
            total = _values(each)[-1] if marker.marks is Marks.CUMULATIVE else _totals(each)[-1]
            lengths = None if marker.marks is Marks.LENGTHS else marker.lengths(self._size, total)
            if lengths is None:
                return None
            if total == self._size and set(lengths) != {1} and each.path not in self._uneven:
                raise UnknownLayoutError(f"{each.text} marks as many values as samples, which hides what is packed")
            self._used[id(marker)] = marker, lengths
        return marker.rewritten([self._used[id(marker)][1][row] for row in self._rows])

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


def _totals(each: Field) -> list[int]:
    """The lengths along which it may be packed: Hugging Face packs along dimension 1 of a single row."""
    is_row = each.column is DENSE and each.size == 1 and each.value.ndim > 1
    return [1, each.value.shape[1]] if is_row else [len(each.value)]


def _is_integer_vector(each: Field) -> bool:
    value = each.value
    if each.column is not DENSE:
        return each.column is ITEMS and all(type(item) is int for item in value)
    kind = "iu" if isinstance(value, np.ndarray) and value.dtype.kind in "iu" else value.dtype
    return value.ndim == 1 and len(value) > 0 and kind in ("iu", torch.int32, torch.int64)


def _values(each: Field) -> list[int]:
    return list(each.value) if each.column is ITEMS else each.value.reshape(-1).tolist()


def _steps(bounds: list[int]) -> list[int]:
    return [after - before for before, after in pairwise(bounds)]


def _sample_ids(lengths: list[int]) -> list[int]:
    return [index for index, length in enumerate(lengths) for _ in range(length)]
