"""Weighted sums of gradients that are kept beside `.grad`, in fp32 or wider."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_gradkit.ops.foreach import copy_all_, is_plain, kinds, multiply_all_
from lightning_gradkit.ops.gradients import Gradients, scale_all_
from lightning_gradkit.ops.tensors import assign_gradient, gradient_dtype


def add_gradients_(sums: dict[Tensor, Tensor], parameters: Sequence[Tensor], weight: float) -> None:
    """Add `weight` times each parameter's gradient to its entry in `sums`, or leave it as it was if memory runs out."""
    first: list[tuple[Tensor, Tensor]] = []
    later: list[tuple[Tensor, Tensor]] = []
    others: list[tuple[Tensor, Tensor]] = []
    new: dict[Tensor, Tensor] = {}
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        wide, total = torch.promote_types(gradient.dtype, torch.float32), sums.get(parameter)
        if total is None and is_plain(gradient):
            new[parameter] = torch.empty_like(gradient, dtype=wide)
            first.append((new[parameter], gradient))
        elif total is None:
            new[parameter] = gradient.to(wide) * weight
        elif total.is_sparse:
            new[parameter] = torch.add(gradient.to(wide) * weight, total)
        elif is_plain(total) and is_plain(gradient):
            later.append((total, gradient))
        else:
            others.append((total, gradient.to(wide) if gradient.is_sparse else gradient))
    copy_all_([total for total, _ in first], [gradient for _, gradient in first])
    if weight != 1:
        multiply_all_([total for total, _ in first], weight)
    # What follows allocates nothing.
    sums.update(new)
    for kind in kinds([gradient for _, gradient in later]):
        torch._foreach_add_([later[position][0] for position in kind.positions], kind.tensors, alpha=weight)
    for total, gradient in others:
        total.add_(gradient, alpha=weight)


def move_to_gradients_(sums: dict[Tensor, Tensor], gradients: Gradients, factor: float) -> None:
    """Make each gradient `factor` times its sum, which is taken out of `sums`, or None if it has no sum."""
    totals = [sums.pop(parameter, None) for parameter in gradients.parameters]
    scale_all_(totals, factor)
    dense: list[tuple[Tensor, Tensor]] = []
    for parameter, weight, total in zip(gradients.parameters, gradients.weights, totals, strict=True):
        if total is None:
            parameter.grad = None
        elif parameter.grad is None or total.is_sparse or parameter.grad.is_sparse:
            assign_gradient(parameter, total.to(torch.promote_types(weight.dtype, gradient_dtype(parameter))))
        elif is_plain(total):
            dense.append((parameter.grad, total))
        else:
            parameter.grad.copy_(total)
    copy_all_([gradient for gradient, _ in dense], [total for _, total in dense])
