"""Whether a list holds fields, as `[x, y]` does, or samples, as `[image0, image1]` does."""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from lightning_gradkit.batches.columns import DENSE, column_of
from lightning_gradkit.batches.containers import container_of, is_service
from lightning_gradkit.batches.trees import children

# With no other evidence, a list of look-alike tensors this short is taken for fields.
MOST_FIELDS = 4

# How far a list's items are looked into, in levels and in entries of each level.
_LEVELS, _ENTRIES = 3, 16


class Holds(Enum):
    FIELDS = auto()
    SAMPLES = auto()
    EITHER = auto()


def is_list(node: Any) -> bool:
    return isinstance(node, (list, tuple)) and not hasattr(type(node), "_fields")


def is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, (str, bytes, Number, np.generic, Enum))


def is_plain(node: Any, levels: int = _LEVELS) -> bool:
    """Whether it is made of numbers and text alone, as settings are."""
    if is_scalar(node) or not levels:
        return True
    if column_of(node):
        return False
    if isinstance(node, (list, tuple)):
        return all(is_plain(item, levels - 1) for item in node[:_ENTRIES])
    if container_of(node) is None:
        return callable(node) or (is_service(type(node)) and not type(node).__module__.startswith("PIL"))
    return all(is_plain(value, levels - 1) for value in _some_values(node))


def look_alike(items: Sequence[Any], levels: int = _LEVELS) -> bool:
    """Whether the items could be samples of one data set. A sample may be None, or lack some keys."""
    present = [item for item in items[: _ENTRIES * 4] if item is not None]
    return all(_alike(present[0], item, levels) for item in present[1:])


def _alike(one: Any, other: Any, levels: int) -> bool:
    if one is None or other is None or not levels or (is_scalar(one) and is_scalar(other)):
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, (Tensor, np.ndarray)):
        # An empty tensor is often made without a thought for its type or shape.
        empty = column_of(one) is DENSE and column_of(other) is DENSE and not (len(one) and len(other))
        return empty or (one.dtype, one.ndim) == (other.dtype, other.ndim)
    if is_list(one):
        return all(_alike(a, b, levels - 1) for a, b in zip(one[:_ENTRIES], other, strict=False))
    ours, theirs = children(one) or {}, children(other) or {}
    common = list(islice((key for key in ours if key in theirs), _ENTRIES))
    return bool(common or not ours or not theirs) and all(_alike(ours[k], theirs[k], levels - 1) for k in common)


def sizes_as_fields(items: Sequence[Any], levels: int = _LEVELS) -> set[int] | None:
    """The batch sizes that fit if the items are fields. None if no item has rows."""
    found = [sizes for item in items[: _ENTRIES * 4] if (sizes := _sizes(item, levels)) is not None]
    return set.intersection(*found) if found else None


def _sizes(node: Any, levels: int) -> set[int] | None:
    if column := column_of(node):
        size = column.size(node)
        return None if size is None else {size}
    if is_scalar(node) or not levels:
        return None
    inner = sizes_as_fields(_some_values(node), levels - 1)
    return (inner or set()) | {len(node)} if is_list(node) and node and look_alike(node, 1) else inner


def _some_values(node: Any) -> list[Any]:
    return list(islice((children(node) or {}).values(), _ENTRIES))


def judge(items: Sequence[Any], expected: Collection[int], *, is_root: bool) -> Holds:
    """Decide for look-alike items, given the sizes that the loader or the batch's other entries suggest."""
    as_fields = sizes_as_fields(items) or set()
    samples_fit, fields_fit = len(items) in expected, any(size in expected for size in as_fields)
    if not as_fields and _are_uneven_fields(items, expected, is_root=is_root):
        return Holds.FIELDS
    if samples_fit != fields_fit:
        return Holds.SAMPLES if samples_fit else Holds.FIELDS
    if not as_fields:
        return Holds.SAMPLES
    first = next(item for item in items if item is not None)
    if type(items) is list and isinstance(first, (tuple, Mapping)) and not is_root and is_plain(items):
        return Holds.SAMPLES
    if len(items) > MOST_FIELDS:
        return Holds.SAMPLES if not samples_fit and is_list(first) and not sizes_as_fields(first) else Holds.EITHER
    if getattr(first, "ndim", 0) == 3 and as_fields <= {1, 3} and not (is_root and type(items) is tuple):
        return Holds.EITHER  # The rows may be the channels of an image.
    if not expected and isinstance(first, Mapping) and any(map(_is_number, first.values())):
        return Holds.EITHER  # The number may be a sample's label.
    if not samples_fit or (is_root and (type(items) is tuple or column_of(first))):
        return Holds.FIELDS
    return Holds.FIELDS if type(items) is tuple and len(items) == 2 and column_of(first) else Holds.EITHER


def _is_number(value: Any) -> bool:
    return isinstance(value, Number) or (isinstance(value, Tensor) and not value.dim())


def _are_uneven_fields(items: Sequence[Any], expected: Collection[int], *, is_root: bool) -> bool:
    """Whether a few tensors of different lengths are more like `(nodes, targets)` than like ragged samples."""
    if len(items) > MOST_FIELDS or not all(column_of(item) is DENSE for item in items):
        return False
    if items[0].ndim == 2 and len({item.shape[1] for item in items if len(item)}) > 1:
        return True
    if not is_root:
        return False
    has_sample_rows = any(len(item) in expected for item in items)
    if type(items) is tuple:
        return has_sample_rows or len(items) not in expected
    return (has_sample_rows and len(items) not in expected) or any(map(_could_be_offsets, items))


def _could_be_offsets(item: Any) -> bool:
    is_vector = isinstance(item, Tensor) and item.dim() == 1 and len(item) > 1 and not item.is_floating_point()
    return is_vector and bool(item[0] == 0 and (item[1:] > item[:-1]).all() and item[-1] >= len(item))
