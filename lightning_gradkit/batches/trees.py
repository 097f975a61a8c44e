"""Walking and rebuilding the nested containers that batches and outputs are made of."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor


def children(node: Any) -> dict[Any, Any] | None:
    """A container's entries by key, field name or position; None for anything else."""
    if isinstance(node, Tensor):
        return None
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, (list, tuple)):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    return None


def rebuilt(node: Any, entries: dict[Any, Any]) -> Any:
    """A container of the same type as `node`, with other entries under the same keys."""
    if isinstance(node, MutableMapping):
        clone = copy.copy(node)
        # A wrapper without `__copy__` would share its inner dict with the clone.
        for name, value in list(getattr(clone, "__dict__", {}).items()):
            if type(value) is dict:
                clone.__dict__[name] = dict(value)
        for key, value in entries.items():
            clone[key] = value
        return clone
    if isinstance(node, Mapping):
        return type(node)(entries)  # type: ignore[call-arg]
    if isinstance(node, (list, tuple)):
        return type(node)(*entries.values()) if hasattr(node, "_fields") else type(node)(entries.values())
    clone = copy.copy(node)
    for name, value in entries.items():
        object.__setattr__(clone, name, value)
    return clone


def mapped(node: Any, function: Callable[[Any], Any]) -> Any:
    """Fresh containers with `function` applied to each leaf."""
    entries = children(node)
    if entries is None:
        return function(node)
    return rebuilt(node, {key: mapped(value, function) for key, value in entries.items()})


def spare_copy(batch: Any) -> Any:
    """The same tensors in fresh containers, safe from a `batch.pop(...)` in `training_step`."""
    try:
        return mapped(batch, lambda leaf: leaf)
    except TypeError:  # a container class with a constructor of its own
        return batch


def tensors_in(node: Any, path: str = "batch") -> Iterator[tuple[str, Tensor]]:
    """Each tensor, with the expression that reaches it."""
    if isinstance(node, Tensor):
        yield path, node
        return
    for key, value in (children(node) or {}).items():
        by_field = isinstance(key, str) and not isinstance(node, Mapping)
        yield from tensors_in(value, f"{path}.{key}" if by_field else f"{path}[{key!r}]")


def shapes(batch: Any) -> list[str]:
    return [f"{path} {tuple(tensor.shape)}" for path, tensor in tensors_in(batch) if not tensor.is_nested]
