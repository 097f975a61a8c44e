"""Norms that stay accurate on large tensors and on very large or very small values."""

import math
from array import array
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from lightning_gradkit.ops.foreach import Pack, kinds, pack_size, packs
from lightning_gradkit.ops.tensors import chunks, flat_view, is_cpu
from lightning_gradkit.utils.devices import to_device, wide_dtype

# torch's CPU norm adds in fp32 from left to right, so its error grows with the length: 0.4% at 50M
# values. Rows this short keep it near 1e-6 on any data, and they spread over the CPU's threads.
ROW = 4096
# This many short tensors are joined at a time, which fits into the cache.
BATCH = 64
# Below this norm, squares that matter may have underflowed in fp32.
SMALLEST_SAFE = 1e-14


def tensor_norms(tensors: Sequence[Tensor | None], p: float, device: torch.device) -> Tensor:
    """The p-norm of each dense tensor, as one wide vector on `device`. None counts as zero."""
    dense = list(filter(Tensor.numel, [tensor for tensor in tensors if tensor is not None]))
    dtype, groups = wide_dtype(device), kinds(dense)
    parts = [
        to_device((_host_norms if is_cpu(kind.device) else _device_norms)(kind.tensors, p), device, dtype)
        for kind in groups
    ]
    if len(parts) == 1 and len(dense) == len(tensors):
        return parts[0]
    norms = torch.zeros(len(tensors), dtype=dtype, device=device)
    if parts:
        present = [index for index, tensor in enumerate(tensors) if tensor is not None and tensor.numel()]
        places = torch.tensor([present[position] for kind in groups for position in kind.positions])
        norms.scatter_(0, to_device(places, device), torch.cat(parts))
    return norms


def quick_norm(tensor: Tensor) -> Tensor:
    """One tensor's 2-norm, on its device and with little overhead. In fp32 it overflows above 1e19."""
    if not is_cpu(tensor.device):
        return vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))  # type: ignore[no-any-return]
    if tensor.dtype is torch.float32:
        return vector_norm(_row_norms(tensor))  # type: ignore[no-any-return]
    return tensor_norms([tensor], 2.0, tensor.device)[0]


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


def _host_norms(tensors: list[Tensor], p: float) -> Tensor:
    if p != 2 or tensors[0].dtype is not torch.float32:
        norms = [_careful_norm(tensor, p) for tensor in tensors]
    else:
        quick = _short_norms([tensor if tensor.numel() <= ROW else _row_norms(tensor) for tensor in tensors])
        norms = [
            _careful_norm(tensor, p) if norm < SMALLEST_SAFE or norm == math.inf else norm
            for tensor, norm in zip(tensors, quick, strict=True)
        ]
    return torch.frombuffer(array("d", norms), dtype=torch.float64)


def _short_norms(tensors: list[Tensor]) -> list[float]:
    """Of fp32 tensors with at most ROW values. Joining them has a fixed cost, which a few tensors don't repay."""
    if len(tensors) <= BATCH:
        return list(map(Tensor.item, torch._foreach_norm(tensors)))
    with np.errstate(all="ignore"):
        squares = [_sums_of_squares(tensors[start : start + BATCH]) for start in range(0, len(tensors), BATCH)]
    return np.sqrt(np.concatenate(squares), dtype=np.float64).tolist()  # type: ignore[no-any-return]


def _sums_of_squares(tensors: list[Tensor]) -> np.ndarray:
    """One pass over the joined tensors costs half of what a call for each does."""
    values = Pack(tensors, []).joined().numpy(force=True)
    squares = np.square(values, out=values if len(tensors) > 1 else None)  # a lone tensor has not been copied
    return np.add.reduceat(squares, list(accumulate(map(Tensor.numel, tensors[:-1]), initial=0)))


def _row_norms(tensor: Tensor) -> Tensor:
    """A tensor of at most ROW values with the same 2-norm."""
    while (size := tensor.numel()) > ROW:
        if not size % ROW and tensor.is_contiguous():
            tensor = vector_norm(tensor.view(-1, ROW), dim=1)
        elif (flat := flat_view(tensor)) is None:
            tensor = torch.stack([vector_norm(_row_norms(chunk.contiguous())) for chunk in chunks(tensor)])
        elif rest := size % ROW:
            tensor = torch.cat([vector_norm(flat[:-rest].view(-1, ROW), dim=1), vector_norm(flat[-rest:]).view(1)])
        else:
            tensor = flat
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


def _device_norms(tensors: list[Tensor], p: float) -> Tensor:
    """No value is read, so a wide accumulator stands in for the host's second look at doubtful norms."""
    dtype = wide_dtype(tensors[0].device)
    # Anything else takes the foreach operator's slow path, which makes a widened copy of each tensor.
    fused = not tensors[0].is_complex() and all(t.is_contiguous() or flat_view(t) is not None for t in tensors)
    if fused and p in (1, 2, math.inf):
        return torch.stack(torch._foreach_norm(tensors, p, dtype=dtype))
    if p == math.inf:
        return _reduce_packs(tensors, p, torch.ones(len(tensors), dtype=dtype, device=tensors[0].device))
    units = safe_unit(_device_norms(tensors, math.inf))
    return _reduce_packs(tensors, p, units) ** (1 / p) * units


def _reduce_packs(tensors: list[Tensor], p: float, units: Tensor) -> Tensor:
    """For each tensor, the sum of `(magnitude / unit) ** p` over its values, or their maximum if p is inf."""
    results = torch.zeros_like(units)
    for pack in packs(tensors, pack_size(tensors, 32)):
        values = pack.joined().abs().to(units.dtype)
        if p != math.inf:
            values.div_(pack.spread(units)).pow_(p)
        parts = torch.stack(torch._foreach_norm(pack.split(values), p if p == math.inf else 1))
        owners = to_device(torch.tensor(pack.owners), units.device)
        results.scatter_reduce_(0, owners, parts, "amax" if p == math.inf else "sum")
    return results
