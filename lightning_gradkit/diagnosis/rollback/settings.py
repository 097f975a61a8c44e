"""Buffers that are set from outside, as masks, flags and a loss's weights are. A change to one is meant."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_gradkit.model.training_state import BUFFERS, model_tensors
from lightning_gradkit.ops.foreach import is_plain
from lightning_gradkit.ops.tensors import HALF_DTYPES, not_finite

# A larger buffer is no setting, unless it is a mask.
MOST_VALUES = 1 << 16
_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float32, torch.float64, *HALF_DTYPES}


class Settings:
    """The small buffers of the model itself and of its loss modules that a batch leaves alone. Made before one."""

    def __init__(self, model: nn.Module) -> None:
        self._before = {
            f"{BUFFERS}{path}.{name}" if path else BUFFERS + name: _Seen(module, name, buffer, _mark(buffer))
            for path, module in model.named_modules()
            if not path or any("Loss" in each.__name__ for each in type(module).__mro__)
            for name, buffer in module.named_buffers(recurse=False)
            if is_plain(buffer) and _is_ordinary(buffer) and buffer.numel() <= MOST_VALUES
            if not (buffer.is_meta or buffer.is_inference())
        }
        self._is_judged = False

    def end_batch(self) -> None:
        if not self._is_judged:
            self._before = {key: each for key, each in self._before.items() if each.is_unwritten()}
        self._is_judged = True

    def changed(self, saved: Mapping[str, Tensor]) -> list[str]:
        now = {key: each.present for key, each in self._before.items() if key in saved and each.present is not None}
        return [key for key, live in now.items() if not (_are_equal(live.cpu(), saved[key]) or not_finite(live))]


class _Seen(NamedTuple):
    module: nn.Module
    name: str
    buffer: Tensor
    mark: tuple[int, Tensor]

    @property
    def present(self) -> Any:
        return self.module._buffers.get(self.name)

    def is_unwritten(self) -> bool:
        """A running maximum is written in every pass, and seldom changes. A write to `.data` is not counted."""
        version, values = self.mark
        return self.present is self.buffer and self.buffer._version == version and self.buffer.equal(values)


def _mark(buffer: Tensor) -> tuple[int, Tensor]:
    return buffer._version, buffer.detach().clone()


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
