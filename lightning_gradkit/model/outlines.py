"""The shape of a state whose tensors are kept elsewhere, from which it can be built again."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils._pytree import tree_map, tree_map_only

from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.model.training_state import with_inner
from lightning_gradkit.ops.quantised import is_quantised, own_parts
from lightning_gradkit.ops.tensors import is_dtensor, local


@dataclass(frozen=True)
class _Slot:
    """Stands for a plain tensor."""

    name: str
    device: torch.device


@dataclass(frozen=True)
class _Built:
    """Stands for a sharded or a quantised tensor."""

    build: Callable[[dict[str, Any]], Tensor]
    parts: dict[str, object]


class Outline:
    """A nested state without its tensors.

    Args:
        state: Dicts, lists and tuples of tensors and other values.
        prefix: What the tensors' names begin with.
        tensors: Gets this rank's part of each tensor, by name and not copied.
    """

    def __init__(self, state: object, prefix: str, tensors: dict[str, Tensor]) -> None:
        def slot(value: object) -> object:
            if not isinstance(value, Tensor):
                return copy.deepcopy(value)
            if is_dtensor(value):
                return _Built(partial(_from_local, _spread(value)), {"local": slot(local(value))})
            if is_quantised(value):
                return _Built(_builder(value), {key: slot(each) for key, each in own_parts(value).items()})
            name = f"{prefix}/{len(tensors)}"
            tensors[name] = value.detach()
            return _Slot(name, value.device)

        self._tree = tree_map(slot, state)

    def filled(self, tensors: Mapping[str, Tensor]) -> Any:
        """The state, with copies of the tensors on the devices that they came from."""

        def value(leaf: object) -> object:
            if isinstance(leaf, _Built):
                return leaf.build({key: value(each) for key, each in leaf.parts.items()})
            return tensors[leaf.name].to(leaf.device, copy=True) if isinstance(leaf, _Slot) else copy.deepcopy(leaf)

        return tree_map(value, self._tree)

    def borrowed(self, tensors: Mapping[str, Tensor]) -> Any:
        """The state with the very tensors given, for a reader that copies them itself."""
        return tree_map_only(_Slot, lambda slot: tensors[slot.name], self._tree)


def _spread(tensor: Any) -> dict[str, Any]:
    spread = {"device_mesh": tensor.device_mesh, "placements": tensor.placements}
    return {**spread, "shape": tensor.shape, "stride": tensor.stride()}


def _from_local(spread: dict[str, Any], parts: dict[str, Any]) -> Tensor:
    return torch.distributed.tensor.DTensor.from_local(parts["local"], run_check=False, **spread)


def _builder(tensor: Any) -> Callable[[dict[str, Any]], Tensor]:
    kind, context, shape, stride = type(tensor), tensor.__tensor_flatten__()[1], tensor.shape, tensor.stride()
    return lambda parts: kind.__tensor_unflatten__(parts, context, shape, stride)


class OptimizerOutline:
    """The optimizers' state for each parameter, and the entries of their groups."""

    def __init__(self, optimizers: Sequence[Optimizer], tensors: dict[str, Tensor]) -> None:
        self._states = [
            (optimizer, list(optimizer.state), Outline(list(optimizer.state.values()), "optimizer", tensors))
            for optimizer in with_inner(optimizers)
        ]
        self._forms = {optimizer: _forms(optimizer) for optimizer, _, _ in self._states}
        self._groups = [
            (optimizer, Outline(list(map(_entries, optimizer.param_groups)), "groups", tensors))
            for optimizer in with_inner(optimizers)
        ]

    def load(self, tensors: Mapping[str, Tensor], learned: Collection[str]) -> None:
        """Of the groups' entries, only the `learned` go back. Settings, such as the learning rate, go on.

        A parameter that has been removed, resized or cast since is left without state.
        """
        for optimizer, outline in self._groups if learned else ():
            for group, entries in zip(optimizer.param_groups, outline.filled(tensors), strict=False):
                for key in learned:
                    if key not in entries:
                        group.pop(key, None)
                    elif entries[key] is not ...:
                        group[key] = entries[key]
        for optimizer, keys, outline in self._states:
            optimizer.state.clear()  # first, so that the device never holds the state twice
            then, now = self._forms[optimizer], _forms(optimizer)
            states = zip(keys, outline.filled(tensors), strict=True)
            optimizer.state.update((key, state) for key, state in states if then.get(key) in (None, now.get(key)))

    def reset_newer(self, optimizers: Sequence[Optimizer]) -> None:
        """Those that were made after this outline have no state to go back to but their first, which is none."""
        for optimizer in with_inner(optimizers):
            if optimizer not in self._forms:
                optimizer.state.clear()


def _forms(optimizer: Optimizer) -> dict[object, object]:
    return {p: (p.shape, p.dtype) for p in parameters_of(optimizer) if not is_lazy(p)}


def _entries(group: Mapping[str, object]) -> dict[str, object]:
    """What may be costly or impossible to copy, such as the parameters, stands there as `...`."""
    return {key: value if value is None or isinstance(value, (Number, Tensor)) else ... for key, value in group.items()}
