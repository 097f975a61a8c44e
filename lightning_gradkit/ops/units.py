"""Adaptive gradient clipping (AGC), which limits each unit's gradient norm by the norm of its weights.

A unit is a slice along dimension 0, and a vector is one unit. On an accelerator a matrix costs three
launches: two for the norms of its rows and one to scale them. All other work is shared.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.linalg import vector_norm

from lightning_gradkit.ops.foreach import multiply_all_, multiply_each_
from lightning_gradkit.ops.norms import tensor_norms
from lightning_gradkit.ops.shards import all_reduce_
from lightning_gradkit.ops.tensors import CHUNK, is_cpu, is_dtensor, local
from lightning_gradkit.utils.devices import wide_dtype

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

SMALLEST_NORM = 1e-6
# The square of a norm below 2**60 fits into fp32.
LARGEST_EXPONENT = 60

Groups = tuple["ProcessGroup", ...]


def clip_all_units_(gradients: Sequence[Tensor], weights: Sequence[Tensor], ratio: float, eps: float) -> None:
    """Limit each unit's gradient norm to `ratio * max(its weight norm, eps)`, in place.

    A sharded gradient must be placed as its weight is.
    """
    batches: dict[tuple[torch.device, torch.dtype, bool, Groups], list[tuple[Tensor, Tensor]]] = {}
    for gradient, weight in zip(gradients, weights, strict=True):
        if gradient.is_sparse:
            gradient.data = gradient.coalesce()
            _clip_sparse(gradient, weight, ratio, eps)
        elif gradient.numel():
            key = local(gradient).device, gradient.dtype, gradient.dim() > 1, _groups_across_units(gradient)
            batches.setdefault(key, []).append((local(gradient), local(weight)))
    for (_, _, matrices, groups), pairs in batches.items():
        own_gradients, own_weights = map(list, zip(*pairs, strict=True))
        (_clip_matrices if matrices else _clip_vectors)(own_gradients, own_weights, groups, ratio, eps)


def _clip_vectors(gradients: list[Tensor], weights: list[Tensor], groups: Groups, ratio: float, eps: float) -> None:
    norms = tensor_norms([*gradients, *weights], 2, gradients[0].device).view(2, -1)
    multiply_each_(gradients, _factors(_whole(norms, groups), ratio, eps), range(len(gradients)))


def _clip_matrices(gradients: list[Tensor], weights: list[Tensor], groups: Groups, ratio: float, eps: float) -> None:
    device = gradients[0].device
    shrink = 1.0 if is_cpu(device) else _shrink_(gradients)
    norms = torch.stack([_all_row_norms(gradients) / shrink, _all_row_norms(weights)])
    factors = _factors(_whole(norms, groups), ratio, eps) / shrink
    factors = factors.to(torch.promote_types(gradients[0].dtype, torch.float32))
    for gradient, part in zip(gradients, factors.split([len(gradient) for gradient in gradients]), strict=True):
        column = part.view(-1, *[1] * (gradient.dim() - 1))
        if is_cpu(device) and gradient.dtype is not column.dtype:  # the CPU would widen the whole gradient
            step = _rows_in_a_chunk(gradient)
            torch._foreach_mul_(gradient.split(step), column.split(step))
        else:
            gradient.mul_(column)


def _shrink_(gradients: list[Tensor]) -> Tensor | float:
    """Scale huge gradients down by a power of two, which is returned, so that their squares fit into fp32.

    Row norms in float64 would need no such step, but CUDA makes a float64 copy of the tensor for them.
    """
    if gradients[0].dtype is torch.float16:
        return 1.0  # fp16 holds no huge values, and its small ones would not survive
    largest = tensor_norms(gradients, 2, gradients[0].device).nan_to_num(0, 0).amax()
    shrink = (LARGEST_EXPONENT - largest.log2()).floor().clamp(max=0).exp2()
    multiply_all_(gradients, shrink)
    return shrink


def _all_row_norms(tensors: list[Tensor]) -> Tensor:
    norms = [_row_norms(tensor) for tensor in tensors]
    return torch.cat(norms).to(wide_dtype(tensors[0].device))


def _row_norms(tensor: Tensor) -> Tensor:
    dims = tuple(range(1, tensor.dim()))
    if not is_cpu(tensor.device):
        return vector_norm(tensor, dim=dims, dtype=torch.promote_types(tensor.dtype, torch.float32))  # type: ignore[no-any-return]
    if math.prod(tensor.shape[1:]) > CHUNK:
        return tensor_norms(tensor.unbind(), 2, tensor.device)
    wide = torch.promote_types(tensor.dtype, torch.float64)
    return torch.cat([vector_norm(rows, dim=dims, dtype=wide) for rows in tensor.split(_rows_in_a_chunk(tensor))])


def _rows_in_a_chunk(tensor: Tensor) -> int:
    return max(1, CHUNK // max(1, math.prod(tensor.shape[1:])))


def _groups_across_units(tensor: Tensor) -> Groups:
    """The process groups over which a DTensor's units are cut."""
    if not is_dtensor(tensor):
        return ()
    return tuple(
        tensor.device_mesh.get_group(axis)  # type: ignore[attr-defined]
        for axis, place in enumerate(tensor.placements)  # type: ignore[attr-defined]
        if not place.is_replicate() and (tensor.dim() < 2 or place.dim % tensor.dim())
    )


def _whole(norms: Tensor, groups: Groups) -> Tensor:
    for group in groups:
        norms = all_reduce_(norms.square(), group=group).sqrt()
    return norms


def _factors(norms: Tensor, ratio: float, eps: float) -> Tensor:
    """From a row of gradient norms and a row of weight norms."""
    gradient_norms, weight_norms = norms
    limit = ratio * weight_norms.clamp(min=eps)
    too_large = (gradient_norms > limit) & gradient_norms.isfinite()
    return torch.where(too_large, limit / gradient_norms.clamp(min=SMALLEST_NORM), 1.0)


def _clip_sparse(gradient: Tensor, weight: Tensor, ratio: float, eps: float) -> None:
    values = gradient.values()
    if not values.numel():
        return
    rows = gradient.indices()[0] if weight.dim() > 1 else torch.zeros_like(gradient.indices()[0])
    weight_norms = _all_row_norms([weight if weight.dim() > 1 else weight[None]])
    squares = _all_row_norms([values.reshape(len(values), -1)]).square()
    norms = torch.zeros_like(weight_norms).index_add_(0, rows, squares).sqrt()
    factors = _factors(torch.stack([norms, weight_norms]), ratio, eps)[rows]
    values.mul_(factors.to(torch.promote_types(values.dtype, torch.float32)).view(-1, *[1] * (values.dim() - 1)))
