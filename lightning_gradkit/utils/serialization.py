"""A user's state as tensors and plain containers, which a checkpoint can hold with `weights_only=True`."""

from collections import deque
from collections.abc import Mapping
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gradkit.utils.devices import wide_dtype

TAG = "__gradkit__"


def to_plain(value: Any, what: str) -> Any:
    """Deques, sets, arrays and paths come back as such. A NumPy scalar or an Enum comes back as its value."""
    if isinstance(value, Enum):
        return to_plain(value.value, what)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Tensor):
        return value.detach().clone()
    if value is None or isinstance(value, (bool, int, float, str, bytes)):
        return value
    if isinstance(value, Mapping):
        return {to_plain(key, what): to_plain(item, what) for key, item in value.items()}
    if isinstance(value, (list, tuple, set, deque)):
        items = [to_plain(item, what) for item in value]
        if isinstance(value, deque):
            return {TAG: "deque", "value": items, "maxlen": value.maxlen}
        return (
            {TAG: "set", "value": items}
            if isinstance(value, set)
            else tuple(items)
            if isinstance(value, tuple)
            else items
        )
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {TAG: "array", "value": torch.tensor(value)}
    if isinstance(value, PurePath):
        return {TAG: "path", "value": str(value)}
    raise TypeError(
        f"{what} holds a {type(value).__name__}, which a checkpoint can't keep. Store tensors, numbers and strings, "
        "in dicts, lists or deques."
    )


def from_plain(value: Any, device: torch.device | None = None) -> Any:
    if isinstance(value, Tensor):
        if device is not None and value.dtype is torch.float64:
            value = value.to(wide_dtype(device))
        return value.to(device)
    if isinstance(value, (list, tuple)):
        return type(value)(from_plain(item, device) for item in value)
    if not isinstance(value, dict):
        return value
    kind = value.get(TAG)
    if kind == "deque":
        return deque(from_plain(value["value"], device), value["maxlen"])
    if kind == "set":
        return set(from_plain(value["value"], device))
    if kind == "array":
        return value["value"].cpu().numpy()
    if kind == "path":
        return Path(value["value"])
    return {key: from_plain(item, device) for key, item in value.items()}
