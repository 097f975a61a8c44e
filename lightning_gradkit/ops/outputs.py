"""Whether two forward passes gave the same result, up to rounding."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from lightning_gradkit.ops.tensors import local

# Kernels for other shapes round otherwise, and a deep model magnifies that.
LEAST_DIFFERENCE, ROUNDING_STEPS = 3e-4, 16


def values_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Plain copies of the tensors that can carry a gradient. FSDP1's views of freed weights are left out."""
    floats = (local(each.detach()) for each in tensors if each.is_floating_point() or each.is_complex())
    dense = (part for each in floats for part in (each.unbind() if each.is_nested else [each.to_dense()]))
    return [each.as_subclass(Tensor).clone() for each in dense if each.untyped_storage().nbytes()]


def whole_numbers_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The same for indices and masks."""
    return values_of(
        each.float() for each in tensors if not (each.is_floating_point() or each.is_complex() or each.is_quantized)
    )


def rounding_step(module: nn.Module, outputs: Sequence[Tensor]) -> float:
    """That of the least precise arithmetic that the outputs may have passed through, autocast and TF32 included."""
    tensors = [*outputs, *module.parameters()]
    dtypes = {each.dtype for each in tensors if each.is_floating_point() and each.element_size() > 1}
    for kind in {each.device.type for each in tensors}:
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            dtypes.add(torch.get_autocast_dtype(kind))
        if kind == "cuda" and _may_use_tf32(module):
            dtypes.add(torch.float16)  # which has TF32's mantissa
    return max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)


def _may_use_tf32(module: nn.Module) -> bool:
    """cuDNN's convolutions and RNNs do by default, and matrix products if they are told to."""
    filters = (each.dim() > 2 for each in (*module.parameters(), *module.buffers()))
    if any(filters) or any(isinstance(each, nn.RNNBase) for each in module.modules()):
        return True
    # From torch 2.9 on, the older setting raises an error once the newer one has been used.
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return bool(torch.backends.cuda.matmul.allow_tf32 if precision is None else precision == "tf32")


def differ(ones: Sequence[Tensor], others: Sequence[Tensor], *, step: float) -> bool:
    """Values that are not finite on either side tell nothing."""
    if [each.shape for each in ones] != [each.shape for each in others]:
        return True
    tolerance = max(LEAST_DIFFERENCE, ROUNDING_STEPS * step)
    return any(_differs(one, other, tolerance) for one, other in zip(ones, others, strict=True))


def mismatch(ones: Sequence[Tensor], others: Sequence[Tensor], *, share: float) -> bool:
    """Whether more than that share of some tensor's whole numbers differ."""
    if [each.shape for each in ones] != [each.shape for each in others]:
        return True
    return any((one != other).sum() > share * one.numel() for one, other in zip(ones, others, strict=True))


def _differs(one: Tensor, other: Tensor, tolerance: float) -> bool:
    known, wide = one.isfinite() & other.isfinite(), torch.promote_types(one.dtype, torch.float32)
    one, other = one.to(wide).where(known, 0), other.to(wide).where(known, 0)
    return bool((one - other).norm() > tolerance * one.norm())
