"""The size of an optimizer's update, measured against a copy of the weights."""

import math

import torch
from torch import Tensor

from lightning_gradkit.ops.foreach import clone_all, kinds
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.ops.tensors import local
from lightning_gradkit.utils.messages import attempt


class WeightChange:
    """Copies the weights that have a gradient. Build it before the step, and call `norms` once after it."""

    def __init__(self, gradients: Gradients) -> None:
        self._gradients = gradients
        self._moving = [index for index, parameter in enumerate(gradients.parameters) if parameter.grad is not None]
        self._before = attempt("The update ratio", lambda: clone_all(self._weights()))

    @torch.no_grad()
    def norms(self) -> Tensor:
        """The norm of each parameter's change, over all shards; NaN if some rank could not make its copy."""
        before, after, gradients = self._before, self._weights(), self._gradients
        self._before = None
        if before is None:
            return gradients.norms_of([torch.full((1,), math.nan, device=gradients.device)] * len(gradients.parameters))
        for kind in kinds(before):
            torch._foreach_sub_(kind.tensors, [after[position] for position in kind.positions])
        changes = dict(zip(self._moving, before, strict=True))
        return gradients.norms_of([changes.get(index) for index in range(len(gradients.parameters))])

    def _weights(self) -> list[Tensor]:
        gradients = self._gradients
        return [local(gradients.weight_of(gradients.parameters[index])) for index in self._moving]
