"""Buffers that are set from outside, as masks, flags and a loss's weights are. A change to one is meant."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_gradkit.model.training_state import BUFFERS, model_tensors
from lightning_gradkit.ops.tensors import HALF_DTYPES, not_finite

# A larger buffer is no setting, unless it is a mask.
MOST_VALUES = 1 << 16
_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float32, torch.float64, *HALF_DTYPES}


class Settings:
    """Tells them from the buffers that training writes, over the steps that follow its making."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._first = model, _small_buffers(model)
        self._scheduled: set[str] | None = None

    def end_step(self) -> None:
        """A single number of the model's own that the step leaves alone may be set anew for each step."""
        if self._scheduled is None:
            steady = self._steady(_small_buffers(self._model))
            self._scheduled = {name for name in steady if "." not in name and self._first[name].numel() == 1}

    def changed(self, saved: Mapping[str, Tensor]) -> set[str]:
        now = _small_buffers(self._model)
        known = (self._steady(now) | (self._scheduled or set())) & now.keys() & saved.keys()
        changed = {name for name in known if not (_are_equal(now[name], saved[name]) or not_finite(now[name]))}
        return changed.union(flipped_switches(self._model, saved))

    def _steady(self, now: Mapping[str, Tensor]) -> set[str]:
        return {name for name in now.keys() & self._first.keys() if _are_equal(now[name], self._first[name])}


def flipped_switches(model: nn.Module, saved: Mapping[str, Tensor]) -> list[str]:
    """The buffers that have changed since, and hold only 0 and 1, as a mask or `fake_quant_enabled` does."""
    return [
        name
        for name, live in model_tensors(model).items()
        if name.startswith(BUFFERS) and (old := saved.get(name)) is not None and old.shape == live.shape
        if _is_switch(old) and _is_switch(now := live.cpu()) and not torch.equal(now, old)
    ]


def _small_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: live.to("cpu", copy=True)
        for name, live in model_tensors(model).items()
        if name.startswith(BUFFERS) and _is_ordinary(live) and live.numel() <= MOST_VALUES
    }


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one, other.to(one))


def _is_ordinary(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.dtype in _DTYPES


def _is_switch(tensor: Tensor) -> bool:
    return _is_ordinary(tensor) and bool(((tensor == 0) | (tensor == 1)).all())
