"""Batches as tensors and plain containers, which `torch.load(weights_only=True)` accepts."""

import dataclasses
import sys
from collections import UserDict, namedtuple
from collections.abc import Mapping
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gradkit.batches.trees import children
from lightning_gradkit.utils.serialization import TAG

DEEPEST = 16


def pack(node: Any, depth: int = 0) -> Any:
    if isinstance(node, Tensor):
        # A clone, since a slice would drag its whole data set into the file.
        return node.detach().as_subclass(Tensor).cpu().clone()
    if node is None or type(node) in (bool, int, float, str, bytes):
        return node
    if isinstance(node, (np.ndarray, np.generic)):
        if node.dtype.kind in "biufc":
            return {TAG: "array", "value": torch.from_numpy(np.array(node))}
        return pack(node.tolist(), depth + 1)
    if type(node) in (list, tuple):
        return type(node)(pack(item, depth + 1) for item in node)
    entries = children(node)
    kind = "mapping" if isinstance(node, Mapping) else "tuple" if isinstance(node, tuple) else "object"
    if entries is None and hasattr(node, "__dict__") and depth < DEEPEST and not callable(node):
        entries = vars(node)
    if entries is None or isinstance(node, list):
        return repr(node) if entries is None else pack(list(node), depth)
    packed = {key if type(key) in (str, int) else repr(key): pack(value, depth + 1) for key, value in entries.items()}
    if type(node) is dict:
        return packed
    return {TAG: kind, "module": type(node).__module__, "name": type(node).__qualname__, "value": packed}


def unpack(node: Any, device: torch.device) -> Any:
    """Rebuild a batch. A class is used only if it is already imported and is a container; nothing is imported."""
    if isinstance(node, Tensor):
        return node.to(device, copy=True)
    if type(node) in (list, tuple):
        return type(node)(unpack(item, device) for item in node)
    if not isinstance(node, dict):
        return node
    if TAG not in node:
        return {key: unpack(value, device) for key, value in node.items()}
    if node[TAG] == "array":
        return node["value"].numpy()
    entries = unpack(node["value"], device)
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
    if not dataclasses.is_dataclass(kind):
        return SimpleNamespace(**entries)
    instance = object.__new__(kind)  # type: ignore[arg-type]
    for name, value in entries.items():
        object.__setattr__(instance, name, value)
    return instance


def _mapping(kind: Any, entries: dict[Any, Any]) -> Any:
    if issubclass(kind, (dict, UserDict)):
        try:
            return kind(entries)
        except TypeError:
            pass
    return entries
