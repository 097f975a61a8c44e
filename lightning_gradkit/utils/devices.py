"""What differs between devices: which floats they have, and when a copy to them may run ahead."""

from functools import cache

import torch
from torch import Tensor


@cache
def device_type(device: torch.device) -> str:
    """torch builds this text anew for each read, which is slow for code that is no longer in the CPU's cache."""
    return device.type


def wide_dtype(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that lacks it, such as MPS."""
    if device_type(device) not in ("cpu", "cuda"):
        try:
            torch.empty(0, dtype=torch.float64, device=device)
        except (TypeError, RuntimeError):
            return torch.float32
    return torch.float64


def to_device(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Move a tensor, without waiting for the device wherever that is safe.

    An unfinished copy to the host would be read too early, and MPS reads the source after the call has
    returned, by when a temporary is freed.
    """
    if tensor.device == device and dtype in (None, tensor.dtype):
        return tensor
    # One of the two devices may lack float64, so the tensor is widened last or narrowed first.
    if dtype is not None and dtype is not torch.float64:
        tensor = tensor.to(dtype)
    tensor = tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))
    return tensor.double() if dtype is torch.float64 else tensor
