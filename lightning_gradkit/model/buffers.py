"""Snapshots of a model's buffers. Small ones are copied together, and a large one only after it has been written to."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_gradkit.ops.copies import Copier, current_copy
from lightning_gradkit.ops.foreach import copy_all_, is_plain
from lightning_gradkit.ops.norms import tensor_norms
from lightning_gradkit.ops.tensors import is_expanded, local, main_device, stored_values

_SETTINGS = (int, float, tuple, type(None), torch.dtype, torch.device)


def all_modules(model: nn.Module) -> list[nn.Module]:
    """As `model.modules()`, in another order and several times as fast."""
    modules, seen = [model], {id(model)}
    for module in modules:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


class _Saved(NamedTuple):
    module: nn.Module
    name: str
    buffer: Tensor
    value: Tensor
    required_grad: bool
    device: torch.device

    @property
    def present(self) -> Tensor | None:
        """The buffer that the module has now. A scripted module's buffers are no dict, and have no `get`."""
        return dict(self.module._buffers.items()).get(self.name)

    def is_untouched(self) -> bool:
        """Whether the module still has the buffer, and nothing can have written to it."""
        return self.present is self.buffer and current_copy(self.buffer) is self.value

    def has_other_values(self) -> bool:
        buffer = self.present
        if buffer is None or not is_plain(buffer) or (buffer.shape, buffer.device) != (self.value.shape, self.device):
            return False
        return bool(((buffer.to(self.value.device) != self.value) & (self.value == self.value)).any())


class _Slots(NamedTuple):
    """Which tensors a module had as buffers, its other attributes, and the shapes of its parameters."""

    module: nn.Module
    buffers: dict[str, Tensor | None]
    attributes: dict[str, Any]
    shapes: list[torch.Size | None]

    def has_resized_parameters(self) -> bool:
        """Then buffers of the old size would no longer fit them, as when Gaussian splatting adds points."""
        pairs = zip(self.shapes, _parameter_shapes(self.module), strict=False)
        return any(None not in pair and pair[0] != pair[1] for pair in pairs)

    def restore(self, kept: Collection[str]) -> None:
        """Put back the buffers that were replaced. A cache that grew takes the numbers that describe it along."""
        present = dict(self.module._buffers.items())
        wanted = {name: buffer for name, buffer in self.buffers.items() if name not in kept}
        resized = any(_shape(present.get(name)) != _shape(buffer) for name, buffer in wanted.items())
        for name, buffer in wanted.items():
            self.module._buffers[name] = buffer
        if resized:
            now = vars(self.module)
            for name, value in self.attributes.items():
                if name != "training" and isinstance(value, _SETTINGS) and isinstance(now.get(name), _SETTINGS):
                    now[name] = value


class BufferSnapshot:
    """Every buffer of the modules, as it is now. The first of the modules holds all the others."""

    def __init__(self, modules: Sequence[nn.Module], copier: Copier) -> None:
        self._model = modules[0]
        self._slots = {
            id(m): _Slots(m, dict(m._buffers.items()), dict(vars(m)), _parameter_shapes(m))
            for m in modules
            if m._buffers
        }
        found = _buffers_of([slots.module for slots in self._slots.values()])
        values = copier.copies([buffer for _, _, buffer in found])
        self._saved = [
            _Saved(module, name, buffer, value, buffer.requires_grad, buffer.device)
            for (module, name, buffer), value in zip(found, values, strict=True)
        ]

    @torch.no_grad()
    def restore(self, *, only_poisoned: bool = False, always: tuple[type, ...] = ()) -> None:
        """Put the values back: in every module, or in those where NaN or inf has appeared and those of these kinds."""
        changed = [saved for saved in self._saved if not saved.is_untouched()]
        unsaved = self._poisoned_newcomers()
        wanted, grown = set(self._slots), self._grown_with_parameters(changed)
        if only_poisoned:
            now = [saved.present for saved in changed]
            bad = _not_finite([*now, *(saved.value for saved in changed)])
            poisoned = [saved.module for i, saved in enumerate(changed) if bad[i] and not bad[len(changed) + i]]
            poisoned += [slots.module for slots in self._slots.values() if isinstance(slots.module, always)]
            wanted &= {id(module) for module in [*poisoned, *(module for module, _ in unsaved)]}
        for key in wanted:
            self._slots[key].restore(kept=grown[key])
        _restore_values(
            [each for each in changed if (key := id(each.module)) in wanted and each.name not in grown[key]]
        )
        for module, name in unsaved:
            self._discard(module, name)

    def written(self) -> list[str]:
        """The dotted names of the buffers that have other values now. One that was resized is taken for a cache."""
        paths = {id(module): path for path, module in self._model.named_modules()}
        return [
            f"{paths[id(saved.module)]}.{saved.name}".lstrip(".")
            for saved in self._saved
            if not saved.is_untouched() and saved.has_other_values()
        ]

    def _grown_with_parameters(self, changed: Sequence[_Saved]) -> dict[int, set[str]]:
        """Those of such a module that stay. One that has kept its shape may hold the new size, unless it is NaN."""
        grown: dict[int, set[str]] = {key: set() for key in self._slots}
        beside = [saved for saved in changed if self._slots[id(saved.module)].has_resized_parameters()]
        for saved, is_bad in zip(beside, _not_finite([saved.present for saved in beside]), strict=True):
            if not is_bad or _shape(saved.present) != saved.value.shape:
                grown[id(saved.module)].add(saved.name)
        return grown

    def _poisoned_newcomers(self) -> list[tuple[nn.Module, str]]:
        """The buffers that had no values when the snapshot was taken, and hold NaN or inf now."""
        known = {(id(saved.module), saved.name) for saved in self._saved}
        new = [slot for slot in _buffers_of(all_modules(self._model)) if (id(slot[0]), slot[1]) not in known]
        bad = _not_finite([buffer for _, _, buffer in new])
        return [(module, name) for (module, name, _), is_bad in zip(new, bad, strict=True) if is_bad]

    def _discard(self, module: nn.Module, name: str) -> None:
        """A buffer that was poisoned from its start has no earlier values to go back to."""
        if isinstance(module, nn.modules.batchnorm._NormBase):
            module.reset_running_stats()
        elif id(module) not in self._slots or name not in self._slots[id(module)].buffers:
            module._buffers.pop(name, None)


def _buffers_of(modules: Sequence[nn.Module]) -> list[tuple[nn.Module, str, Tensor]]:
    return [
        (module, name, buffer)
        for module in modules
        for name, buffer in module._buffers.items()
        if buffer is not None and not nn.parameter.is_lazy(buffer)
    ]


def _shape(buffer: Tensor | None) -> torch.Size | None:
    return None if buffer is None or nn.parameter.is_lazy(buffer) else buffer.shape


def _parameter_shapes(module: nn.Module) -> list[torch.Size | None]:
    return list(map(_shape, module._parameters.values()))


def _restore_values(entries: Sequence[_Saved]) -> None:
    targets, sources = [], []
    for _, _, buffer, value, required_grad, device in entries:
        if buffer.requires_grad and not required_grad and buffer._base is None:  # a loss has been added to it
            buffer.detach_()
        if (buffer.shape, buffer.dtype, buffer.device) != (value.shape, value.dtype, device):
            buffer.data = value.to(device, copy=True)
        elif buffer.is_inference() or is_expanded(buffer):
            continue  # nothing can have written to it
        elif is_plain(buffer) and value.device == device:
            targets.append(buffer.data)
            sources.append(value)
        else:
            (buffer.data if buffer.layout is torch.strided else buffer).copy_(value)
    copy_all_(targets, sources)


def _not_finite(tensors: Sequence[Tensor | None]) -> list[bool]:
    """Whether each holds NaN or inf, with one read of the device."""
    values = [stored_values(t.detach()) if t is not None and _is_float(t) else None for t in tensors]
    device = main_device(local(tensor) for tensor in values if tensor is not None)
    return (~tensor_norms(values, float("inf"), device).isfinite()).tolist() if values else []


def _is_float(tensor: Tensor) -> bool:
    """fp8 has no arithmetic."""
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1 and not tensor.is_meta
