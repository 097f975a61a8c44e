"""Views of dense, sparse and sharded tensors that copy as little as they can."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import filterfalse, islice
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from lightning_gradkit.ops.quantised import is_quantised, parts
from lightning_gradkit.utils.devices import device_type, to_device
from lightning_gradkit.utils.devices import wide_dtype as wide_dtype

CPU_DEVICE_TYPES = {"cpu"}
CHUNK = 1 << 18
FP16_LARGEST = 65504
HALF_DTYPES = (torch.float16, torch.bfloat16)
_CPU = torch.device("cpu")


def is_cpu(device: torch.device) -> bool:
    """Whether reading a value is free. On an accelerator, a read waits for all queued kernels."""
    return device_type(device) in CPU_DEVICE_TYPES


def main_device(tensors: Iterable[Tensor]) -> torch.device:
    """Where to gather figures about the tensors: the first accelerator among their devices, or else the CPU."""
    remote = next(filterfalse(attrgetter("is_cpu"), tensors), None)
    return _CPU if remote is None else remote.device


def on_one_device(tensors: Sequence[Tensor]) -> list[Tensor]:
    """On their `main_device`. A step's `torch.tensor(0.0)` for "nothing here" is on the CPU."""
    device = main_device(tensors)
    return [to_device(tensor, device) for tensor in tensors]


def as_scalar_tensor(value: float) -> Tensor:
    """As `torch.tensor(float(value))`. `scalar_tensor` takes half the time, but raises on what its dtype can't hold."""
    return torch.scalar_tensor(value) if abs(value) < FP16_LARGEST else torch.tensor(float(value))


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and hasattr(tensor, "_local_tensor")


def is_opaque(tensor: Tensor) -> bool:
    """A oneDNN, masked or strided nested tensor, for which torch lacks the operators to read or copy it."""
    is_nested = tensor.is_nested and tensor.layout is torch.strided
    return is_nested or tensor.is_mkldnn or isinstance(tensor, torch.masked.MaskedTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or the tensor itself."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def stored_values(tensor: Tensor) -> Tensor:
    """The values that this rank holds: a shard's, or a sparse tensor's with repeated indices summed.

    A quantised tensor has none that can be read.
    """
    tensor = local(tensor)
    if is_quantised(tensor):
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    if tensor.layout is torch.strided:
        return tensor
    return tensor.coalesce().values() if tensor.is_sparse else tensor.values()


def sparse_zeros(shape: Sequence[int], sparse_dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """On torch 2.11, `sparse_coo_tensor` warns of segmentation faults whatever its arguments are."""
    zeros = torch.zeros(0, dtype=dtype, device=device, layout=torch.sparse_coo)
    return zeros.sparse_resize_and_clear_(tuple(shape), sparse_dim, len(shape) - sparse_dim)


def float_parts(tensor: Tensor) -> list[Tensor]:
    """Where this rank's share of a tensor can hold NaN: in its values, or in a quantised tensor's scales."""
    if is_opaque(tensor):
        return []
    stored = (as_real(stored_values(part.detach())) for part in parts("", local(tensor)).values() if not part.is_meta)
    return [part for part in stored if part.is_floating_point() and part.element_size() > 1]


def as_stored(tensor: Tensor) -> Tensor:
    """The gradient of `weight.mH` is a conjugate view, which some operators copy and others refuse to write into."""
    return tensor.conj() if tensor.is_conj() else tensor


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def flat_view(tensor: Tensor) -> Tensor | None:
    """A one-dimensional view in memory order, or None if the memory has gaps."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
        if not tensor.is_contiguous():
            return None
    return tensor.view(-1)


def chunks(tensor: Tensor, size: int = CHUNK) -> Iterator[Tensor]:
    """Views of at most `size` values that cover the tensor, in no fixed order."""
    flat = flat_view(tensor)
    if flat is not None:
        if flat.numel():
            yield from flat.split(size)
    elif tensor.numel() <= size:
        yield tensor
    elif len(tensor) == 1:
        yield from chunks(tensor[0], size)
    else:
        for half in tensor.chunk(2):
            yield from chunks(half, size)


def not_finite(tensor: Tensor) -> list[float]:
    """Whichever of its least and greatest value is NaN or inf. `isfinite` would take 7 bytes for each value."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_nested or not tensor.numel():
        return []
    values = as_real(as_stored(stored_values(tensor.detach())))
    values = values.bfloat16() if values.element_size() == 1 else values  # fp8 has no arithmetic
    ends = torch.stack([values.amin(), values.amax()]).tolist() if values.numel() else []
    return [end for end in ends if not math.isfinite(end)]


def is_flattened(parameter: Tensor) -> bool:
    """Whether FSDP1 has made it a unit's flat parameter, or a part of one."""
    return getattr(parameter, "_fsdp_flattened", False)


def gradient_dtype(parameter: Tensor) -> torch.dtype:
    """What torch wants of its `.grad`. Newer versions let the user choose that."""
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def assign_gradient(parameter: Tensor, gradient: Tensor) -> None:
    """Set `.grad`, also to an fp32 gradient for a half parameter, which plain assignment refuses."""
    if gradient.dtype == (dtype := gradient_dtype(parameter)):
        parameter.grad = gradient
        return
    if type(gradient) is Tensor and gradient.layout is torch.strided:
        holder = gradient.new_empty_strided(gradient.shape, [0] * gradient.dim(), dtype=dtype)
    else:
        holder = torch.empty_like(gradient, dtype=dtype)
    parameter.grad = holder
    holder.data = gradient


def read(values: Sequence[Tensor | float]) -> list[Any]:
    """Turn scalars into floats and vectors into lists of floats, with at most one read of the device."""
    remote = [value for value in values if isinstance(value, Tensor) and not is_cpu(value.device)]
    fetched: Iterator[float] = iter(())
    if remote:
        device = remote[0].device
        dtype = wide_dtype(device)
        fetched = iter(_flatten_dense_tensors([value.to(device, dtype) for value in remote]).tolist())

    def one(value: Tensor | float) -> Any:
        if not isinstance(value, Tensor):
            return value
        if is_cpu(value.device):
            return value.tolist() if value.dim() else float(value.item())
        return list(islice(fetched, value.numel())) if value.dim() else next(fetched)

    return [one(value) for value in values]


def is_expanded(tensor: Tensor) -> bool:
    """Whether several of its values are one in memory, so that torch refuses to write to it."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
