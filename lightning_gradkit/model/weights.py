"""Keeping the parameters that a forward pass may write into, or replace."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from lightning_gradkit.model.buffers import BufferCopier, BufferSnapshot, all_modules
from lightning_gradkit.ops.foreach import is_plain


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


class WeightSnapshot:
    """Some parameters' values. They are kept as buffers are, so a large one is copied only if it is written to.

    Args:
        slots: Those whose values are kept.
        others: Those for which it is only kept which parameter is there.
    """

    def __init__(self, slots: Sequence[Slot], others: Sequence[Slot] = ()) -> None:
        self._slots = [(slot, parameter) for slot in (*slots, *others) if (parameter := slot.parameter) is not None]
        self._parameters = list(dict.fromkeys(parameter for slot in slots if (parameter := slot.parameter) is not None))
        self._holder = nn.Module()
        self._holder._buffers.update({str(index): p.data for index, p in enumerate(self._parameters)})
        self._snapshot = BufferSnapshot([self._holder], BufferCopier())

    def restore(self) -> None:
        for slot, parameter in self._slots:
            slot.put_back(parameter)
        self._snapshot.restore()
        # An update may also be written `p.data = ...`, which leaves the old memory as it was.
        for parameter, data in zip(self._parameters, self._holder._buffers.values(), strict=True):
            if data is not None and not parameter.is_set_to(data):
                parameter.data = data
