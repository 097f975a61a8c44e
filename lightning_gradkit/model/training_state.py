"""All that training changes in a model and its optimizers, as named tensors that can be kept elsewhere."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map, tree_map_only

from lightning_gradkit.ops.norms import tensor_norms
from lightning_gradkit.ops.tensors import as_real, is_dtensor, local, main_device, stored_values
from lightning_gradkit.utils.classes import is_a

WEIGHTS, BUFFERS = "weights/", "buffers/"


def with_inner(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """Also those that they wrap, where ZeroRedundancyOptimizer and the like keep their state."""
    found = list(optimizers)
    for optimizer in found:
        for value in vars(optimizer).values():
            members = value if isinstance(value, (list, tuple)) else [value]
            found += [each for each in members if isinstance(each, Optimizer) and not any(each is f for f in found)]
    return found


def reshard(model: nn.Module) -> None:
    """After a forward pass alone, FSDP2 may have left gathered copies in place of the shards."""
    for module in model.modules():
        if is_a(module, "FSDPModule"):
            module.reshard()  # type: ignore[operator]


def model_tensors(model: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """This rank's parameters and buffers. They share their memory with the model."""
    named = [
        *((WEIGHTS + name, weight) for name, weight in model.named_parameters()),
        *((BUFFERS + name, buffer) for name, buffer in model.named_buffers()),
    ]
    return {prefix + name: local(t).detach() for name, t in named if not (nn.parameter.is_lazy(t) or t.is_meta)}


@torch.no_grad()
def load_model(model: nn.Module, tensors: Mapping[str, Tensor], prefix: str = "") -> None:
    """Copy in place. What has been added or resized since, such as a cache that grew, stays as it is."""
    for name, live in model_tensors(model, prefix).items():
        saved = tensors.get(name)
        if saved is None or saved.shape != live.shape or live.is_inference():
            continue
        if live.layout is torch.strided:
            # An expanded tensor can be written only through one of its repeats.
            once = tuple(slice(1 if stride == 0 else None) for stride in live.stride())
            live[once].copy_(saved[once])
        else:
            live.copy_(saved)


def not_finite(model: nn.Module, optimizers: Sequence[Optimizer]) -> list[str]:
    """The weights, and the optimizers' moments, that hold NaN or inf on this rank. This waits for the device."""
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters() if not nn.parameter.is_lazy(p)}
    named: list[tuple[str, Tensor]] = [(f"`{name}`", parameter) for parameter, name in names.items()]
    for optimizer in with_inner(optimizers):
        for parameter, state in optimizer.state.items():
            if parameter in names and isinstance(state, Mapping):
                moments = {k: v for k, v in state.items() if isinstance(v, Tensor) and v.shape == parameter.shape}
                named += [(f"the optimizer's `{key}` of `{names[parameter]}`", v) for key, v in moments.items()]
    values = [(name, as_real(stored_values(tensor.detach()))) for name, tensor in named if not tensor.is_meta]
    values = [(name, t) for name, t in values if t.is_floating_point() and t.element_size() > 1]
    tensors = [tensor for _, tensor in values]
    largest = tensor_norms(tensors, float("inf"), main_device(tensors))
    return [name for (name, _), is_finite in zip(values, largest.isfinite().tolist(), strict=True) if not is_finite]


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor that is kept elsewhere. `spread` has the arguments that make a shard a DTensor again."""

    name: str
    device: torch.device
    spread: dict[str, Any] | None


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
            name = f"{prefix}/{len(tensors)}"
            tensors[name] = local(value).detach()
            return _Slot(name, value.device, _spread(value) if is_dtensor(value) else None)

        self._tree = tree_map(slot, state)

    def filled(self, tensors: Mapping[str, Tensor]) -> Any:
        """The state, with copies of the tensors on the devices that they came from."""

        def value(leaf: object) -> object:
            if not isinstance(leaf, _Slot):
                return copy.deepcopy(leaf)
            tensor = tensors[leaf.name].to(leaf.device, copy=True)
            if leaf.spread is None:
                return tensor
            return torch.distributed.tensor.DTensor.from_local(tensor, run_check=False, **leaf.spread)

        return tree_map(value, self._tree)

    def borrowed(self, tensors: Mapping[str, Tensor]) -> Any:
        """The state with the very tensors given, for a reader that copies them itself."""
        return tree_map_only(_Slot, lambda slot: tensors[slot.name], self._tree)


def _spread(tensor: Any) -> dict[str, Any]:
    spread = {"device_mesh": tensor.device_mesh, "placements": tensor.placements}
    return {**spread, "shape": tensor.shape, "stride": tensor.stride()}


class OptimizerOutline:
    """The optimizers' state for each parameter. Their settings, such as the learning rate, are no part of it."""

    def __init__(self, optimizers: Sequence[Optimizer], tensors: dict[str, Tensor]) -> None:
        self._states = [
            (optimizer, list(optimizer.state), Outline(list(optimizer.state.values()), "optimizer", tensors))
            for optimizer in with_inner(optimizers)
        ]

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for optimizer, keys, outline in self._states:
            optimizer.state.clear()  # first, so that the device never holds the state twice
            optimizer.state.update(zip(keys, outline.filled(tensors), strict=True))
