"""Whether the chunks' lists of numbers or records are parts of one list, if they have one length that is not the rows'.

Such a list may have several entries for each row, as detections do, or one for each class.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lightning_gradkit.batches.joining import Evidence, Guess, joined
from lightning_gradkit.batches.lists import MOST_FIELDS, is_plain, look_alike
from lightning_gradkit.batches.names import Names

_OF_A_SAMPLE = Names(r"((image|img|sample|example|video|question|doc)_)?id|b?box")


def are_parts(lists: Sequence[Sequence[Any]], evidence: Evidence) -> bool:
    items = [item for each in lists for item in each]
    if evidence.is_per_class or not (isinstance(lists[0], list) and items):
        return False
    if all(type(item) is float or (type(item) in (int, bool) and abs(item) < 2**63) for item in items):
        return _are_numbers_of_rows(lists, evidence)
    are_records = all(isinstance(item, (Mapping, tuple)) and is_plain(item) for item in items) and look_alike(items)
    return are_records and _are_records_of_rows(lists, evidence)


def _are_numbers_of_rows(lists: Sequence[Sequence[Any]], evidence: Evidence) -> bool:
    """They are judged as tensors would be. Equal lists are a constant, unless they look like one tag for all tokens."""
    first = lists[0]
    if all(each == first for each in lists) and not (len(first) > MOST_FIELDS and len(set(first)) == 1):
        return False
    if _fit_the_rows(first, evidence) or set(evidence.weights) == {len(first)}:
        return joined([torch.tensor(each) for each in lists], evidence) is not None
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
    if has_key and set(evidence.sizes) != {1}:
        return False
    if has_key or (_fit_the_rows(lists[0], evidence) and not evidence.is_prediction):
        evidence.guess(Guess.SHAPE)
    return evidence.is_prediction


def _fit_the_rows(items: Sequence[Any], evidence: Evidence) -> bool:
    return len(set(evidence.sizes)) == 1 and not len(items) % evidence.sizes[0]


def _columns(records: Sequence[Any]) -> dict[str, list[str]]:
    """As text, which can be compared and hashed whatever the values are."""
    columns: dict[str, list[str]] = {}
    for record in records:
        for key, value in record.items() if isinstance(record, Mapping) else enumerate(record):
            columns.setdefault(str(key), []).append(repr(value))
    return columns
