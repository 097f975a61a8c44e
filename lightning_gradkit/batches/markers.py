"""Markers: entries, such as `cu_seqlens`, that say where each sample lies in a packed tensor."""

from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gradkit.batches import names
from lightning_gradkit.batches.columns import DENSE, ITEMS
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
        values = values_of(self.field)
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
            return Marks.SAMPLE_IDS if uneven or name != "batch" or each.path in self._known else None
        if each.path in self._known or not name:
            return self._known.get(each.path) if is_integer_vector(each) else None
        if name in names.CUMULATIVE and is_integer_vector(each) and len(value) > 1:
            return Marks.CUMULATIVE
        if name in names.OFFSETS and is_integer_vector(each):
            return self._kind_of_offsets(each, [other for other in arrays if other is not each])
        is_uneven = uneven or any(other.size != each.size for other in arrays) if name in names.LENGTHS else False
        return Marks.LENGTHS if is_uneven and is_integer_vector(each) else None

    def _kind_of_offsets(self, each: Field, others: list[Field]) -> Marks | None:
        """`EmbeddingBag` takes offsets with or without the end of the last bag."""
        count = len(each.value)
        if all(other.size == count and other.value.ndim > 1 for other in others):
            return None
        last = values_of(each)[-1]
        has_end = any(last in totals_of(other) for other in others) and count > 1
        has_rows = count == self._batch_size or any(
            other.size == count != last and other.name not in names.OFFSETS for other in others
        )
        return Marks.CUMULATIVE if has_end and not has_rows else Marks.STARTS


def _search(arrays: list[Field]) -> list[Marker]:
    """The one entry whose values mark the samples of a longer one. Labels can pass by chance, so two are none."""
    found = []
    for each in filter(is_integer_vector, arrays):
        values = values_of(each)
        longer = [other for other in arrays if len(other.value) > len(values)]
        totals = {len(other.value) for other in longer}
        rising = len(values) > 1 and values[0] == 0 and min(_steps(values)) > 0
        if rising and values[-1] in totals:
            found.append(Marker(each, Marks.CUMULATIVE))
        elif rising and len(totals) == 1 and values[-1] < max(totals) and sum(map(is_integer_vector, longer)) == 1:
            found.append(Marker(each, Marks.STARTS))
        elif len(values) > 1 and min(values) > 0 and sum(values) in totals:
            found.append(Marker(each, Marks.LENGTHS))
    if len(found) != 1 or found[0].field.name:
        return []
    return [] if values_of(found[0].field) == list(range(len(found[0].field.value))) else found


def totals_of(each: Field) -> list[int]:
    """The lengths along which it may be packed: Hugging Face packs along dimension 1 of a single row."""
    is_row = each.column is DENSE and each.size == 1 and each.value.ndim > 1
    return [1, each.value.shape[1]] if is_row else [len(each.value)]


def is_integer_vector(each: Field) -> bool:
    value = each.value
    if each.column is not DENSE:
        return each.column is ITEMS and all(type(item) is int for item in value)
    kind = "iu" if isinstance(value, np.ndarray) and value.dtype.kind in "iu" else value.dtype
    return value.ndim == 1 and len(value) > 0 and kind in ("iu", torch.int32, torch.int64)


def values_of(each: Field) -> list[int]:
    return list(each.value) if each.column is ITEMS else each.value.reshape(-1).tolist()


def _steps(bounds: list[int]) -> list[int]:
    return [after - before for before, after in pairwise(bounds)]
