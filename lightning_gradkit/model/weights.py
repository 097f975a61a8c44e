"""Keeping the parameters that a forward pass may write into, or replace."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor, nn

from lightning_gradkit.model.buffers import BufferSnapshot, all_modules
from lightning_gradkit.ops.copies import Copier, bytes_to_copy
from lightning_gradkit.ops.foreach import is_plain
from lightning_gradkit.ops.norms import tensor_norms
from lightning_gradkit.ops.tensors import main_device

# The most that is copied of weights which are not known to move. Beyond it lies a frozen backbone, as a rule.
MOST_BYTES = 1 << 30


class Slot:
    """Where a module has a parameter. Some codebooks put a new one there in each pass."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self._module, self._name = module, name

    @property
    def parameter(self) -> nn.Parameter | None:
        """None also for one that is sharded, quantised or not yet built. A scripted module's table has no `get`."""
        if getattr(self._module, "_is_fsdp_managed_module", False):  # a gathered weight looks plain, but will be freed
            return None
        parameter = self._module._parameters[self._name] if self._name in self._module._parameters else None  # noqa: SIM401
        return parameter if parameter is not None and is_plain(parameter) and not parameter.is_meta else None

    @property
    def name(self) -> str:
        return f"{type(self._module).__name__}.{self._name}"

    @property
    def size(self) -> int:
        return 0 if (parameter := self.parameter) is None else parameter.numel()

    @property
    def has_gradient(self) -> bool:
        return (parameter := self.parameter) is not None and parameter.grad is not None

    def put_back(self, parameter: nn.Parameter) -> None:
        if (present := self.parameter) is not None and present is not parameter:
            self._module._parameters[self._name] = parameter


class Slots(NamedTuple):
    """A model's plain parameters: those that an optimizer alone moves, and the others."""

    trained: list[Slot]
    untrained: list[Slot]

    @classmethod
    def of(cls, model: nn.Module, trained: Iterable[Tensor] | None) -> "Slots":
        """Without `trained`, that is all that require a gradient."""
        known, found = None if trained is None else set(map(id, trained)), cls([], [])
        for slot in (Slot(module, name) for module in all_modules(model) for name, _ in module._parameters.items()):
            if (parameter := slot.parameter) is not None:
                is_trained = parameter.requires_grad if known is None else id(parameter) in known
                (found.trained if is_trained else found.untrained).append(slot)
        return found


def with_gradient(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Those that the latest backward pass has reached. If it has left no trace, all that require a gradient."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    return [parameter for parameter in trainable if parameter.grad is not None] or trainable


def affordable(slots: Sequence[Slot]) -> tuple[list[Slot], list[Slot]]:
    """The smallest weights, whose copies together take at most `MOST_BYTES`, and the others."""
    costs = {slot: 0 if (weight := slot.parameter) is None else bytes_to_copy(weight) for slot in slots}
    ordered = sorted(slots, key=costs.__getitem__)
    count = bisect_right(list(accumulate(map(costs.__getitem__, ordered))), MOST_BYTES)
    return ordered[:count], ordered[count:]


def norms_of(slots: Sequence[Slot]) -> list[float]:
    """Zero for quantised weights, which have none, and for fp8, which has no arithmetic."""
    values = [
        weight.detach() if (weight := slot.parameter) is not None and has_norm(weight) else None for slot in slots
    ]
    return tensor_norms(values, 1.0, main_device(v for v in values if v is not None)).tolist() if values else []


def has_norm(weight: Tensor | None) -> bool:
    return weight is not None and (weight.is_floating_point() or weight.is_complex()) and weight.element_size() > 1


def has_moved(norm_before: float, norm_now: float) -> bool:
    return norm_before != norm_now and not math.isnan(norm_before)


class WeightSnapshot:
    """Some parameters' values. They are kept as buffers are.

    Args:
        slots: Those whose values are kept.
        copier: Copies them.
        others: Those for which it is only kept which parameter is there.
    """

    def __init__(self, slots: Sequence[Slot], copier: Copier, others: Sequence[Slot] = ()) -> None:
        self._slots = [(slot, parameter) for slot in (*slots, *others) if (parameter := slot.parameter) is not None]
        self._parameters = list(dict.fromkeys(parameter for slot in slots if (parameter := slot.parameter) is not None))
        self._holder = nn.Module()
        self._holder._buffers.update({str(index): p.data for index, p in enumerate(self._parameters)})
        self._snapshot = BufferSnapshot([self._holder], copier)

    def restore(self) -> None:
        for slot, parameter in self._slots:
            slot.put_back(parameter)
        self._snapshot.restore()
        # An update may also be written `p.data = ...`, which leaves the old memory as it was.
        for parameter, data in zip(self._parameters, self._holder._buffers.values(), strict=True):
            if data is not None and not parameter.is_set_to(data):
                parameter.data = data
