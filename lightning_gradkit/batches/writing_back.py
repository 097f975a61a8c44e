"""Giving a split batch the rows that a step has stored in its chunks, which the hooks after the step may read.

Anything else would be a guess, and a loader may hand out the same batch again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gradkit.batches.containers import LIST, TUPLE, Entries, container_of
from lightning_gradkit.batches.fields import is_cached


class Written(NamedTuple):
    """A chunk, or something in it: before its step, as in a `spare_copy`, and after it.

    `samples` is None for what belongs to one sample, and so is whole.
    """

    before: Any
    after: Any
    samples: int | None


def write_back(batch: Any, chunks: Sequence[Written]) -> None:
    """Set the entries that the step has added or replaced. The chunks hold the batch's samples in their order."""
    pending, seen = [(batch, chunks)], set()
    while pending:
        node, parts = pending.pop()
        if id(node) not in seen:
            seen.add(id(node))
            pending += _write_into(node, parts)


def _write_into(node: Any, parts: Sequence[Written]) -> list[tuple[Any, Sequence[Written]]]:
    """Returns the containers in it, each with its counterparts."""
    kind = container_of(node)
    if kind is None or not all(container_of(part.before) is container_of(part.after) is kind for part in parts):
        return []
    held = kind.entries(node)
    entries = [Written(kind.entries(before), kind.entries(after), samples) for before, after, samples in parts]
    below: list[tuple[Any, Sequence[Written]]] = []
    changes: Entries = {}
    for key, values in _by_key(held, entries, is_list=kind in (LIST, TUPLE)).items():
        if key in held and all(container_of(old) and type(old) is type(new) for old, new, _ in values):
            below.append((held[key], values))
        elif any(old is not new for old, new, _ in values) and not is_cached(node, key):
            whole = _joined([each.after for each in values], [each.samples for each in values])
            changes |= {} if whole is None else {key: whole}
    if kind is LIST:
        for index in changes.keys() & range(len(node)):
            node[index] = changes[index]
    elif changes and kind is not TUPLE:
        kind.filled(node, node, held | changes)
    return below


def _by_key(held: Entries, entries: Sequence[Written], *, is_list: bool) -> dict[Any, list[Written]]:
    """What the chunks had and have under each key of the batch, and under each new one."""
    if is_list and any(len(each.before) != len(held) for each in entries):  # a list of samples, each in one chunk
        items = [Written(old, after.get(key), None) for before, after, _ in entries for key, old in before.items()]
        return {index: [item] for index, item in enumerate(items)} if len(items) == len(held) else {}
    keys = dict.fromkeys(key for each in entries for key in each.after)
    return {key: [Written(old.get(key), new.get(key), samples) for old, new, samples in entries] for key in keys}


def _joined(values: list[Any], sizes: list[int | None]) -> Any:
    """None unless each has one row or item for each of its chunk's samples."""
    if sizes == [None]:
        return values[0]
    if all(type(value) is dict and value.keys() == values[0].keys() for value in values):
        whole = {key: _joined([value[key] for value in values], sizes) for key in values[0]}
        return None if any(each is None for each in whole.values()) else whole
    if all(type(value) is list for value in values):
        return [item for value in values for item in value] if list(map(len, values)) == sizes else None
    are_tensors = all(isinstance(v, Tensor) and v.layout is torch.strided and not v.is_nested for v in values)
    if not (are_tensors or all(isinstance(value, np.ndarray) for value in values)):
        return None
    if [value.shape for value in values] != [(size, *values[0].shape[1:]) for size in sizes]:
        return None
    return torch.cat(values) if are_tensors else np.concatenate(values)
