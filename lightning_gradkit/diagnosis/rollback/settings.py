"""Buffers that are set from outside, as masks, flags and a loss's weights are. A change to one is meant."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_gradkit.model.training_state import BUFFERS, model_tensors
from lightning_gradkit.ops.foreach import is_plain
from lightning_gradkit.ops.tensors import HALF_DTYPES, not_finite

# A larger buffer is no setting, unless it is a mask.
MOST_VALUES = 1 << 16
_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float32, torch.float64, *HALF_DTYPES}


class _Seen(NamedTuple):
    """A buffer before a batch."""

    buffer: Tensor
    version: int
    values: Tensor | None

    def is_as(self, now: Tensor | None) -> bool:
        """A write to `.data` shows only in the values."""
        is_same = now is self.buffer and self.buffer._version == self.version
        return is_same and (self.values is None or self.buffer.equal(self.values))


class Settings:
    """The small buffers of the model itself and of its loss modules that no batch has written."""

    def __init__(self, model: nn.Module) -> None:
        self._holders = {
            f"{BUFFERS}{path}." if path else BUFFERS: module
            for path, module in model.named_modules()
            if not path or any("Loss" in each.__name__ for each in type(module).__mro__)
        }
        self._before: dict[str, _Seen] = {}
        self._written: set[str] = set()

    def begin_batch(self, *, reads_values: bool) -> None:
        self._before = {
            key: _Seen(buffer, buffer._version, buffer.detach().clone() if reads_values else None)
            for key, buffer in self._candidates().items()
        }

    def end_batch(self) -> None:
        before, self._before = self._before, {}
        if before:
            now = self._candidates()
            self._written.update(key for key, seen in before.items() if not seen.is_as(now.get(key)))

    def changed(self, saved: Mapping[str, Tensor]) -> list[str]:
        known = ((key, now) for key, now in self._candidates().items() if key in saved)
        return [key for key, now in known if not (_are_equal(now.cpu(), saved[key]) or not_finite(now))]

    def _candidates(self) -> dict[str, Tensor]:
        return {
            key: buffer
            for prefix, module in self._holders.items()
            for name, buffer in module._buffers.items()
            if (key := prefix + name) not in self._written and buffer is not None and _may_be_setting(buffer)
        }


def _may_be_setting(buffer: Tensor) -> bool:
    is_readable = is_plain(buffer) and _is_ordinary(buffer) and not (buffer.is_meta or buffer.is_inference())
    return is_readable and buffer.numel() <= MOST_VALUES


def flipped_switches(model: nn.Module, saved: Mapping[str, Tensor]) -> list[str]:
    """The buffers that have changed since, and hold only 0 and 1, as a mask or `fake_quant_enabled` does."""
    return [
        name
        for name, live in model_tensors(model).items()
        if name.startswith(BUFFERS) and (old := saved.get(name)) is not None and old.shape == live.shape
        if _is_switch(old) and _is_switch(now := live.cpu()) and not torch.equal(now, old)
    ]


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one, other.to(one))


def _is_ordinary(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.dtype in _DTYPES


def _is_switch(tensor: Tensor) -> bool:
    return _is_ordinary(tensor) and bool(((tensor == 0) | (tensor == 1)).all())
