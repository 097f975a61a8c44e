"""How much a micro-batch weighs in its window."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from lightning_gradkit.batches.errors import TimeMajorError
from lightning_gradkit.batches.layout import BatchReader, UnknownLayoutError
from lightning_gradkit.batches.trees import children, tensors_in
from lightning_gradkit.ops.origins import on_host_if_known
from lightning_gradkit.ops.tensors import is_cpu

# Checkpoints hold their places, so a new one goes last.
WEIGHT_MODES = ("auto", "samples", "tokens", "batches", "output")
# Python counts so few labels sooner than two operators get started.
MOST_LISTED = 512


@dataclass(frozen=True)
class Counting:
    """The arguments of `GradientAccumulation` that say what a loss is the mean, or the sum, of."""

    weight_by: str | Callable[[Any], Any] = "batches"
    label_key: str | int = "labels"
    ignore_index: int = -100
    shift_labels: bool = False
    count_key: str = "count"
    summed: bool = False

    @property
    def reads_loss(self) -> bool:
        """Whether the count is the denominator in the loss's own graph."""
        return self.weight_by == "auto"

    @property
    def unit(self) -> int:
        """A number for what is counted, as checkpoints store it."""
        return WEIGHT_MODES.index(self.weight_by) + 1 if isinstance(self.weight_by, str) else 0

    def of_batch(self, batch: Any, reader: BatchReader) -> float | None:
        """The batch's count, or None if only the loss or the output of `training_step` tells it."""
        if callable(self.weight_by):
            return _checked(self.weight_by(batch), "The `weight_by` callable returned")
        if self.weight_by == "tokens":
            return self._tokens(batch)
        if self.weight_by == "samples":
            try:
                return reader.size(batch)
            except UnknownLayoutError as error:
                raise ValueError(
                    f"GradientAccumulation can't tell the size of the batch: {error}. Give `weight_by` a callable "
                    "that counts a batch. For a window of so many of that count, set `tokens_per_step`, and not "
                    "`samples_per_step`."
                ) from None
        return 1.0 if self.weight_by == "batches" else None

    def of_output(self, output: Any) -> float:
        if not isinstance(output, Mapping) or self.count_key not in output:
            found = f"the keys {list(output)}" if isinstance(output, Mapping) else "a bare loss"
            raise ValueError(
                f"`weight_by='output'` needs `training_step` to return {{'loss': ..., {self.count_key!r}: ...}}, "
                f"but it returned {found}. Return the count, or set `count_key` to its key."
            )
        return _checked(output[self.count_key], f"Under `count_key`, {self.count_key!r}, `training_step` returned")

    def _tokens(self, batch: Any) -> float:
        labels = self._labels(batch)
        parts = labels if isinstance(labels, (list, tuple)) else [labels]
        try:
            rows = [on_host_if_known(torch.as_tensor(part)) for part in parts]
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(
                f"`label_key` {self.label_key!r} names a {type(labels).__name__}, not a tensor of labels. "
                "Point it at the labels, or give `weight_by` a callable."
            ) from None
        counts = [_count_others(row[..., 1:] if self.shift_labels else row, self.ignore_index) for row in rows]
        return float(counts[0] if len(counts) == 1 else sum(counts))

    def _labels(self, batch: Any) -> Any:
        key = self.label_key
        if type(batch) is dict and key in batch:
            return batch[key]
        position = int(key) if str(key).lstrip("-").isdigit() else None
        if isinstance(batch, (list, tuple)) and position is not None and -len(batch) <= position < len(batch):
            return batch[position]
        entries = children(batch)
        if entries and key in entries:
            return entries[key]
        if isinstance(key, str) and not isinstance(batch, (Mapping, list, tuple)) and hasattr(batch, key):
            return getattr(batch, key)
        remedy = f"Set `label_key` to one of {list(entries)[:20]}" if entries else "Give `weight_by` a callable"
        raise ValueError(f"`label_key` {key!r} is not in the batch, a {type(batch).__name__}. {remedy}.")


def _count_others(labels: torch.Tensor, ignored: int) -> torch.Tensor | int:
    if labels.numel() <= MOST_LISTED and labels.dim() == 2 and type(labels) is torch.Tensor and is_cpu(labels.device):
        return labels.numel() - sum(row.count(ignored) for row in labels.tolist())
    return (labels != ignored).sum()


def samples_in(batch: object, size: Callable[[Any], int]) -> int:
    """The number of samples, where a guess will do: an unclear batch counts by its first tensor, or as one."""
    try:
        return int(size(batch))
    except UnknownLayoutError as error:
        dim = int(isinstance(error, TimeMajorError))
        return next((tensor.size(dim) for _, tensor in tensors_in(batch) if tensor.dim() > dim), 1)


def _checked(value: Any, source: str) -> float:
    try:
        count = float(value)
    except (TypeError, ValueError, RuntimeError):
        count = math.nan
    if not 0 <= count < math.inf:
        raise ValueError(f"{source} {value!r}, but a count must be one finite number, zero or more.")
    return count
