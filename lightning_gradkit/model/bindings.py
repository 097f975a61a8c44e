"""What modules' plain attributes are bound to. Steps keep counters and hidden states there, by assignment."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_gradkit.model.attributes import MOST_SEARCHED, TORCHS_OWN
from lightning_gradkit.model.groups import plain_name
from lightning_gradkit.model.metric_groups import GROUPING
from lightning_gradkit.ops.foreach import is_plain

_STATE = (Number, Enum, Tensor, np.ndarray, tuple, list, dict, type(None))


class Binding(NamedTuple):
    """An attribute, among a module's `vars`, and a value for it."""

    attributes: dict[str, Any]
    name: str
    value: object

    @property
    def present(self) -> "Binding":
        return self._replace(value=self.attributes[self.name])

    def apply(self) -> None:
        self.attributes[self.name] = self.value


class Bindings:
    """Holds the values by reference, so it is cheap enough for every step, and blind to writes in place."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._saved = [(module, vars(module).copy()) for module in modules if not isinstance(module, Metric)]

    def replaced(self) -> list[Binding]:
        """The numbers, texts, tensors and containers that have been replaced since, as they were, on the class too."""
        return [
            Binding(vars(module), name, earlier)
            for module, saved in self._saved
            for name, value in vars(module).items()
            if (earlier := saved[name] if name in saved else getattr(type(module), name, value)) is not value
            if name not in TORCHS_OWN and _is_state(name, value) and _is_state(name, earlier)
            if not (name in GROUPING and isinstance(module, MetricCollection))
        ]

    def assigned(self) -> list[Binding]:
        """The same attributes, as they are now."""
        return [binding.present for binding in self.replaced()]

    def restore(self, *, only_poisoned: bool = False) -> None:
        for binding in self.replaced():
            if not only_poisoned or _holds_nan(binding.present.value):
                binding.apply()


def assign_again(bindings: Iterable[Binding]) -> None:
    """A value that holds NaN is left out: it came from the rows that are being dropped."""
    for binding in bindings:
        if not _holds_nan(binding.value):
            binding.apply()


def poisoned_attributes(model: nn.Module) -> Iterator[str]:
    """The dotted names of the plain attributes that hold NaN."""
    for path, module in model.named_modules():
        for name, value in () if isinstance(module, Metric) else vars(module).items():
            if name not in TORCHS_OWN and _holds_nan(value):
                yield plain_name(f"{path}.{name}").lstrip(".")


def held_tensors(model: nn.Module) -> dict[tuple[str, str], Tensor]:
    """For each buffer or plain attribute that holds a tensor of several values, the first such, by module and name."""
    return {
        (path, name): tensor
        for path, module in model.named_modules()
        if not isinstance(module, Metric)
        for name, value in (*vars(module).items(), *module._buffers.items())
        if name not in TORCHS_OWN
        for tensor in [each for each in _tensors_in(value) if each.numel() > 1][:1]
    }


def assigned_since(model: nn.Module, earlier: Mapping[tuple[str, str], Tensor]) -> list[tuple[str, str]]:
    """Where something that may be a hidden state has been assigned since `held_tensors` gave these."""
    return [key for key, tensor in held_tensors(model).items() if tensor is not earlier.get(key)]


def _tensors_in(value: object) -> Iterator[Tensor]:
    """A tensor, or a few of them, as an LSTM's state is."""
    members = value if isinstance(value, (tuple, list)) and len(value) <= MOST_SEARCHED else [value]
    return (each for each in members if isinstance(each, Tensor) and is_plain(each) and not each.is_meta)


def _is_state(name: str, value: object) -> bool:
    """A private text is the framework's, such as the name of the hook that is running."""
    return isinstance(value, _STATE) or (isinstance(value, str) and not name.startswith("_"))


def _holds_nan(value: object) -> bool:
    """FSDP1 leaves views of freed memory among the attributes."""
    tensors = _tensors_in(value)
    return any(each.untyped_storage().nbytes() and each.is_floating_point() and each.isnan().any() for each in tensors)
