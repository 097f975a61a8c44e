"""Norms that stay accurate on large tensors and on very large or very small values."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from lightning_gradkit.ops.tensors import chunks, flat_view, is_cpu, wide_dtype

# torch's CPU norm adds in fp32 from left to right, so its error grows with the length: 0.4% at 50M
# values. Rows this short keep it near 1e-6 on any data, and they spread over the CPU's threads.
ROW = 4096
# Below this norm, squares that matter may have underflowed in fp32.
SMALLEST_SAFE = 1e-14


def tensor_norms(tensors: Sequence[Tensor | None], p: float, device: torch.device) -> Tensor:
    """The p-norm of each dense tensor, as one wide vector on `device`. None counts as zero."""
    present = [(index, tensor) for index, tensor in enumerate(tensors) if tensor is not None and tensor.numel()]
    if is_cpu(device):
        return torch.tensor(_host_norms(present, p, len(tensors)), dtype=torch.float64)
    dtype = wide_dtype(device)
    norms = [torch.zeros((), dtype=dtype, device=device)] * len(tensors)
    for (index, _), norm in zip(present, _device_norms([tensor for _, tensor in present], p, dtype), strict=True):
        norms[index] = norm.to(device, non_blocking=True)
    return torch.stack(norms) if norms else torch.zeros(0, dtype=dtype, device=device)


def total_norm(norms: Tensor, p: float) -> Tensor:
    """The p-norm of all values, from the p-norms of their parts."""
    if not norms.numel():
        return norms.new_zeros(())
    if p in (1, 2, math.inf):
        return vector_norm(norms, p)  # type: ignore[no-any-return]
    unit = safe_unit(norms.amax())
    return vector_norm(norms / unit, p) * unit  # type: ignore[no-any-return]


def safe_unit(largest: Tensor) -> Tensor:
    """A divisor that keeps powers in range: the largest magnitude, or 1 where that is zero or not finite."""
    return torch.where((largest > 0) & largest.isfinite(), largest, 1.0)


def _host_norms(present: list[tuple[int, Tensor]], p: float, size: int) -> list[float]:
    norms = [0.0] * size
    quick: list[tuple[int, Tensor]] = []
    parts: list[Tensor] = []
    for index, tensor in present:
        if p == 2 and tensor.dtype is torch.float32 and (part := _row_norms(tensor)) is not None:
            quick.append((index, tensor))
            parts.append(part)
        else:
            norms[index] = _careful_norm(tensor, p)
    if parts:
        for (index, tensor), norm in zip(quick, torch.stack(torch._foreach_norm(parts)).tolist(), strict=True):
            norms[index] = _careful_norm(tensor, p) if norm < SMALLEST_SAFE or norm == math.inf else norm
    return norms


def _row_norms(tensor: Tensor) -> Tensor | None:
    """A tensor of at most ROW values with the same 2-norm, or None if the memory has gaps."""
    while (size := tensor.numel()) > ROW:
        flat = flat_view(tensor)
        if flat is None:
            return None
        if rest := size % ROW:
            tensor = torch.cat([vector_norm(flat[:-rest].view(-1, ROW), dim=1), vector_norm(flat[-rest:]).view(1)])
        else:
            tensor = vector_norm(flat.view(-1, ROW), dim=1)
    return tensor


def _careful_norm(tensor: Tensor, p: float) -> float:
    """Any dtype, layout and p, a chunk at a time so that no conversion copies the whole tensor."""
    norms = [_chunk_norm(chunk.abs() if chunk.is_complex() else chunk, p) for chunk in chunks(tensor)]
    return norms[0] if len(norms) == 1 else float(total_norm(torch.tensor(norms, dtype=torch.float64), p))


def _chunk_norm(chunk: Tensor, p: float) -> float:
    if p == 2 and chunk.dtype is not torch.float64:
        norm = float(vector_norm(_row_norms(chunk.float().contiguous())))
        if SMALLEST_SAFE <= norm < math.inf:
            return norm
    low, high = torch.aminmax(chunk)
    largest = max(abs(float(low)), abs(float(high)))
    if p == math.inf or not 0 < largest < math.inf:
        return largest
    return float(vector_norm(chunk.double() / largest, p)) * largest


def _device_norms(tensors: list[Tensor], p: float, dtype: torch.dtype) -> Sequence[Tensor]:
    """No value is read, so a wide accumulator stands in for the host's second look at doubtful norms."""
    tensors = [tensor.abs() if tensor.is_complex() else tensor for tensor in tensors]
    if p in (1, 2, math.inf):
        return torch._foreach_norm(tensors, p, dtype=dtype) if tensors else []
    units = [safe_unit(largest) for largest in _device_norms(tensors, math.inf, dtype)]
    return [vector_norm(tensor.to(dtype) / unit, p) * unit for tensor, unit in zip(tensors, units, strict=True)]
