"""Whether the chunks' lists of numbers or records are parts of one list, if they have one length that is not the rows'.

Such a list may have several entries for each row, as detections do, or one for each class.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_gradkit.batches.joining import Evidence, Guess, joined
from lightning_gradkit.batches.lists import MOST_FIELDS, is_plain, look_alike
from lightning_gradkit.batches.names import Names

_OF_A_SAMPLE = Names(r"(\w+_)?id|b?box")


def are_parts(lists: Sequence[Sequence[Any]], evidence: Evidence) -> bool:
    items = [item for each in lists for item in each]
    if not (isinstance(lists[0], list) and items):
        return False
    if all(item is None or _is_number(item) for item in items):
        return not evidence.is_per_class and _are_numbers_of_rows(lists, evidence)
    are_records = all(isinstance(item, (Mapping, tuple)) and is_plain(item) for item in items) and look_alike(items)
    return are_records and _are_records_of_rows(lists, evidence)


def _is_number(item: object) -> bool:
    return isinstance(item, (float, np.floating, np.integer, np.bool_)) or (isinstance(item, int) and abs(item) < 2**63)


def _are_numbers_of_rows(lists: Sequence[Sequence[Any]], evidence: Evidence) -> bool:
    """They are judged as tensors would be. Equal lists are a constant, unless they look like one tag for all tokens."""
    first = lists[0]
    if all(each == first for each in lists) and not (len(first) > MOST_FIELDS and len(set(first)) == 1):
        return False
    if _fit_the_rows(first, evidence) or set(evidence.weights) == {len(first)}:
        numbers = ([item.item() if isinstance(item, np.generic) else item or 0 for item in each] for each in lists)
        return joined(list(map(torch.tensor, numbers)), evidence) is not None
    if evidence.is_prediction and len(first) > MOST_FIELDS:
        evidence.guess(Guess.SHAPE)
    return False


def _are_records_of_rows(lists: Sequence[Sequence[Any]], evidence: Evidence) -> bool:
    columns = [_columns(each) for each in lists]
    shared = [key for key, column in columns[0].items() if all(each.get(key) == column for each in columns)]
    if len(shared) == len(columns[0]):
        return False
    if any(key in _OF_A_SAMPLE and key not in shared for key in columns[0]):
        return True
    has_key = any(len(set(columns[0][key])) == len(lists[0]) for key in shared)
    if evidence.is_per_class or (has_key and set(evidence.sizes) != {1}):
        return False
    fit_the_rows = _fit_the_rows(lists[0], evidence)
    if has_key or (fit_the_rows and not evidence.is_prediction):
        evidence.guess(Guess.SHAPE)
    return evidence.is_prediction or (fit_the_rows and not has_key)


def _fit_the_rows(items: Sequence[Any], evidence: Evidence) -> bool:
    return len(set(evidence.sizes)) == 1 and not len(items) % evidence.sizes[0]


def _columns(records: Sequence[Any]) -> dict[str, list[str]]:
    """As text, which can be compared and hashed whatever the values are."""
    columns: dict[str, list[str]] = {}
    for record in records:
        for key, value in record.items() if isinstance(record, Mapping) else enumerate(record):
            columns.setdefault(str(key), []).append(repr(value))
    return columns
