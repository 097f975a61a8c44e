"""One result from the results of a split batch's chunks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_gradkit.batches.trees import children, rebuilt


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """Values of no weight are left out, since the mean over no tokens is NaN."""
    total = sum(weights)
    if not total:
        return values[0]
    return sum(value * (weight / total) for value, weight in zip(values, weights, strict=True) if weight)


def merged(values: Sequence[Any], sizes: Sequence[int], weights: Sequence[float]) -> Any:
    """Join what has an entry for each sample, average floats, and add integers, which count something.

    A Python int that is the same in all chunks is taken for a constant, such as a batch index. Like
    anything else, it comes from the last chunk.
    """
    last = values[-1]
    if len(values) == 1 or any(type(value) is not type(last) for value in values):
        return last
    if isinstance(last, Tensor):
        if last.dim() and len({value.shape[1:] for value in values}) == 1:
            per_sample = all(len(value) == size for value, size in zip(values, sizes, strict=True))
            if per_sample or len({len(value) for value in values}) > 1 or len(last) % sizes[-1] == 0:
                return torch.cat(list(values))
        if len({value.shape for value in values}) > 1 or last.dtype is torch.bool:
            return last
        return weighted_mean(values, weights) if last.is_floating_point() else sum(values)
    if isinstance(last, float):
        return weighted_mean(values, weights)
    if type(last) is int and (len(set(values)) > 1 or list(values) in (list(sizes), list(weights))):
        return sum(values)
    if isinstance(last, list) and all(len(value) == size for value, size in zip(values, sizes, strict=True)):
        return [item for value in values for item in value]
    entries = [children(value) or {} for value in values]
    if not entries[-1] or any(entry.keys() != entries[-1].keys() for entry in entries):
        return last
    return rebuilt(last, {key: merged([entry[key] for entry in entries], sizes, weights) for key in entries[-1]})
