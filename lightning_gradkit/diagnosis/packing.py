"""Batches as tensors and plain containers, which `torch.load(weights_only=True)` accepts."""

import dataclasses
import sys
from collections import UserDict, namedtuple
from collections.abc import Callable, Mapping
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gradkit.batches.containers import OBJECT, container_for
from lightning_gradkit.batches.trees import DEEPEST, children
from lightning_gradkit.utils.serialization import TAG


def pack(node: Any) -> Any:
    """A pointer back to an outer container is stored as None, as is all that lies more than `DEEPEST` deep."""
    return _pack(node, 0, {})


def _pack(node: Any, depth: int, done: dict[int, tuple[Any, Any]]) -> Any:
    if id(node) not in done and depth <= DEEPEST:
        # The node is kept as well, so that no other object gets its id.
        done[id(node)] = node, None
        done[id(node)] = node, _packed(node, lambda child: _pack(child, depth + 1, done))
    return done.get(id(node), (None, None))[1]


def _packed(node: Any, pack: Callable[[Any], Any]) -> Any:
    if isinstance(node, Tensor):
        # A clone, since a slice would drag its whole data set into the file.
        return node.detach().as_subclass(Tensor).cpu().clone()
    if node is None or type(node) in (bool, int, float, str, bytes):
        return node
    if isinstance(node, (np.ndarray, np.generic)):
        if node.dtype.kind in "biufc":
            return {TAG: "array", "value": torch.from_numpy(np.array(node))}
        return pack(node.tolist())
    if type(node) in (list, tuple):
        return type(node)(pack(item) for item in node)
    entries = node if type(node) is dict else children(node)
    kind = "mapping" if isinstance(node, Mapping) else "tuple" if isinstance(node, tuple) else "object"
    if entries is None or isinstance(node, list):
        return repr(node) if entries is None else pack(list(node))
    packed = {key if type(key) in (str, int) else repr(key): pack(value) for key, value in entries.items()}
    if type(node) is dict:
        return packed
    return {TAG: kind, "module": type(node).__module__, "name": type(node).__qualname__, "value": packed}


def unpack(node: Any, device: torch.device) -> Any:
    """Rebuild a batch. A class is used only if it is already imported and is a container; nothing is imported."""
    done: dict[int, Any] = {}

    def once(child: Any) -> Any:
        if id(child) not in done:
            done[id(child)] = _unpacked(child, device, once)
        return done[id(child)]

    return once(node)


def _unpacked(node: Any, device: torch.device, unpack: Callable[[Any], Any]) -> Any:
    if isinstance(node, Tensor):
        return node.to(device, copy=True)
    if type(node) in (list, tuple):
        return type(node)(unpack(item) for item in node)
    if not isinstance(node, dict):
        return node
    if TAG not in node:
        return {key: unpack(value) for key, value in node.items()}
    if node[TAG] == "array":
        return node["value"].numpy()
    entries = unpack(node["value"])
    found = reduce(
        lambda owner, name: getattr(owner, name, None), node["name"].split("."), sys.modules.get(node["module"])
    )
    kind: Any = found if isinstance(found, type) else type(None)
    if node[TAG] == "mapping":
        return _mapping(kind, entries)
    if node[TAG] == "tuple":
        known = issubclass(kind, tuple) and getattr(kind, "_fields", None) == tuple(entries)
        return (
            tuple.__new__(kind, entries.values())
            if known
            else namedtuple("Batch", map(str, entries), rename=True)(*entries.values())
        )
    if not (dataclasses.is_dataclass(kind) or _is_plain_class(kind)):
        return SimpleNamespace(**entries)
    instance = object.__new__(kind)
    for name, value in entries.items():
        object.__setattr__(instance, name, value)
    return instance


def _is_plain_class(kind: Any) -> bool:
    """Whether its objects are no more than their attributes. Its `__init__` is never run."""
    return container_for(kind) is OBJECT and kind.__new__ is object.__new__


def _mapping(kind: Any, entries: dict[Any, Any]) -> Any:
    if issubclass(kind, (dict, UserDict)):
        try:
            return kind(entries)
        except TypeError:
            pass
    return entries
