"""Copies of the state that a forward pass or an optimizer changes, so that it can be undone."""

import copy
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_gradkit.ops.tensors import stored_values

# Masks and position tables are large and constant. Statistics are small, or are saved with the model.
LARGEST_CONSTANT_COPIED = 1 << 16


class ModuleState:
    """Knows where a model keeps buffers and metrics, so that a snapshot need not walk the model."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._metrics = [module for module in modules if isinstance(module, Metric)]
        self._slots = [(module, name) for module in modules for name in module._buffers]

    @torch.no_grad()
    def buffers(self) -> "BufferSnapshot":
        return BufferSnapshot(
            [
                (module, name, buffer, buffer.clone())
                for module, name in self._slots
                if (buffer := module._buffers.get(name)) is not None and _may_change(module, name, buffer)
            ]
        )

    def snapshot(self) -> "Snapshot":
        return Snapshot(self.buffers(), self._metrics)


def _may_change(module: nn.Module, name: str, buffer: Tensor) -> bool:
    if nn.parameter.is_lazy(buffer):
        return False
    saved = buffer.is_floating_point() and name not in module._non_persistent_buffers_set
    return saved or buffer.numel() <= LARGEST_CONSTANT_COPIED


def _finite(buffer: Tensor | None) -> bool:
    return buffer is None or not buffer.is_floating_point() or bool(stored_values(buffer).isfinite().all())


class BufferSnapshot:
    def __init__(self, entries: list[tuple[nn.Module, str, Tensor, Tensor]]) -> None:
        self._entries = entries

    def restore(self, *, only_poisoned: bool = False) -> None:
        """Put the values back: in every module, or in those where NaN or inf has appeared."""
        entries = self._entries
        if only_poisoned:
            now = [(module, module._buffers.get(name), value) for module, name, _, value in entries]
            poisoned = {id(module) for module, buffer, value in now if not _finite(buffer) and _finite(value)}
            entries = [entry for entry in entries if id(entry[0]) in poisoned]
        for module, name, buffer, value in entries:
            if buffer.shape != value.shape:
                buffer.data = value.clone()
            elif not buffer.is_inference() and 0 not in (buffer.stride() if buffer.layout is torch.strided else ()):
                buffer.data.copy_(value)
            module._buffers[name] = buffer


class Snapshot:
    """Buffers and torchmetrics state."""

    _BOOKKEEPING = ("_update_count", "_computed", "_forward_cache", "_to_sync", "_should_unsync", "_enable_grad")

    def __init__(self, buffers: BufferSnapshot, metrics: Sequence[Metric]) -> None:
        self._buffers = buffers
        self._metrics = [(metric, self._states(metric), self._bookkeeping(metric)) for metric in metrics]

    def restore(self) -> None:
        self._buffers.restore()
        for metric, states, bookkeeping in self._metrics:
            for name, (value, length) in states.items():
                setattr(metric, name, value.clone() if length is None else value[:length])
            metric.__dict__.update(bookkeeping)

    @staticmethod
    def _states(metric: Metric) -> dict[str, tuple[Any, int | None]]:
        # List states only grow, so their length is enough.
        values = {name: getattr(metric, name) for name in metric._defaults}
        return {name: (v, len(v)) if isinstance(v, list) else (v.detach().clone(), None) for name, v in values.items()}

    def _bookkeeping(self, metric: Metric) -> dict[str, Any]:
        return {name: metric.__dict__[name] for name in self._BOOKKEEPING if name in metric.__dict__}


class RandomState:
    """The state of torch's, Python's and NumPy's global generators."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.torch = torch.get_rng_state()
        self.accelerator: Tensor | None = None
        if (backend := self._backend()) is not None:
            self.accelerator = backend.get_rng_state(device)
        self.python: Any = random.getstate()
        self.numpy: Any = np.random.get_state()  # noqa: NPY002

    def restore(self) -> None:
        torch.set_rng_state(self.torch)
        if self.accelerator is not None and (backend := self._backend()) is not None:
            backend.set_rng_state(self.accelerator, self.device)
        random.setstate(self.python)
        np.random.set_state(self.numpy)  # noqa: NPY002

    def as_plain(self) -> dict[str, Any]:
        kind, keys, *rest = self.numpy
        return {
            "torch": self.torch,
            "accelerator": self.accelerator,
            "python": self.python,
            "numpy": (kind, keys.tolist(), *rest),
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any], device: torch.device) -> "RandomState":
        state = cls(device)
        state.torch, state.accelerator = plain["torch"], plain["accelerator"]
        state.python, state.numpy = plain["python"], plain["numpy"]
        return state

    def _backend(self) -> Any:
        backend = getattr(torch, self.device.type, None)
        return backend if self.device.type != "cpu" and hasattr(backend, "get_rng_state") else None


class OptimizerSnapshot:
    """Weights and state from before a step, for optimizers that move the weights between closure calls."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._weights = [(p, p.detach().clone()) for group in optimizer.param_groups for p in group["params"]]
        # LBFGS replaces the entries of its history lists and never writes into them.
        self._state = {
            parameter: {key: v.clone() if isinstance(v, Tensor) else copy.copy(v) for key, v in state.items()}
            for parameter, state in optimizer.state.items()
        }

    @torch.no_grad()
    def restore(self) -> None:
        for parameter, value in self._weights:
            parameter.copy_(value)
        self._optimizer.state.clear()
        self._optimizer.state.update(self._state)
