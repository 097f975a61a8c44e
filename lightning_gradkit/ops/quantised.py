"""Tensor subclasses that look like floats and hold codes and scales, as torchao's weights and optimizer state do.

They support few operators, so they are copied through their parts and are not measured.
"""

from typing import Any

import torch
from torch import Tensor


def is_quantised(tensor: Any) -> bool:
    if type(tensor) is Tensor or not hasattr(tensor, "__tensor_flatten__") or tensor.layout is not torch.strided:
        return False
    if hasattr(tensor, "_local_tensor"):
        return False
    return any(is_quantised(each) or each.dtype != tensor.dtype for each in own_parts(tensor).values())


def own_parts(tensor: Any) -> dict[str, Tensor]:
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def parts(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """The tensors that hold its values, by name. That is itself, unless it is quantised."""
    if not is_quantised(tensor):
        return {name: tensor}
    return {key: part for own, each in own_parts(tensor).items() for key, part in parts(f"{name}/{own}", each).items()}
