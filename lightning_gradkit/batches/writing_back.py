"""Giving a split batch the entries that a step has written into its chunks, which the hooks after the step may read."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from lightning_gradkit.batches.containers import LIST, TUPLE, Attribute, Entries, container_of

# From an entry's name and its value in each chunk that has it, the whole batch's.
Merge = Callable[[str, list[Any]], Any]


class Written(NamedTuple):
    """A chunk, or something in it: before its step, as in a `spare_copy`, and after it."""

    before: Any
    after: Any


def write_back(batch: Any, chunks: Sequence[Written], merge: Merge) -> None:
    """Set each entry that the step has added or replaced."""
    pending, seen = [(batch, chunks)], set()
    while pending:
        node, parts = pending.pop()
        if id(node) not in seen:
            seen.add(id(node))
            pending += _write_into(node, parts, merge)


def _write_into(node: Any, parts: Sequence[Written], merge: Merge) -> list[tuple[Any, Sequence[Written]]]:
    """Returns the containers in it, each with its counterparts."""
    kind = container_of(node)
    if kind is None or not all(container_of(each) is kind for part in parts for each in part):
        return []
    held, entries = kind.entries(node), [Written(*map(kind.entries, part)) for part in parts]
    below: list[tuple[Any, Sequence[Written]]] = []
    changes: Entries = {}
    for key, values in _by_key(held, entries, is_list=kind in (LIST, TUPLE)).items():
        olds, news = map(list, zip(*values, strict=True))
        if key in held and all(container_of(old) and type(old) is type(new) for old, new in values):
            below.append((held[key], values))
        elif any(old is not new for old, new in values) and not _are_offsets(held.get(key), olds):
            changes[key] = merge(key.name if type(key) is Attribute else str(key), news)
    if kind is LIST:
        for index in changes.keys() & range(len(node)):
            node[index] = changes[index]
    elif changes and kind is not TUPLE:
        kind.filled(node, node, held | changes)
    return below


def _by_key(held: Entries, entries: Sequence[Written], *, is_list: bool) -> dict[Any, list[Written]]:
    """What the chunks had and have under each key of the batch, and under each new one."""
    if is_list and any(len(each.before) != len(held) for each in entries):  # a list of samples, each in one chunk
        items = [Written(old, after.get(key, old)) for before, after in entries for key, old in before.items()]
        return {index: [item] for index, item in enumerate(items)} if len(items) == len(held) else {}
    keys = dict.fromkeys(key for each in entries for key in each.after)
    return {key: [Written(before.get(key), after.get(key)) for before, after in entries] for key in keys}


def _are_offsets(whole: object, parts: list[Any]) -> bool:
    """Whole numbers that each chunk counts from its own start, such as a graph's edges, can't be joined as they are."""
    if not all(isinstance(each, Tensor) and each.dim() and not each.is_floating_point() for each in (whole, *parts)):
        return False
    return not torch.equal(cast(Tensor, whole).flatten(), torch.cat([part.flatten() for part in parts]))
