"""The size of an optimizer's update, measured against a copy of the weights."""

import torch
from torch import Tensor

from lightning_gradkit.ops.foreach import clone_all, kinds
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.ops.tensors import local


class WeightChange:
    """Copies the weights that have a gradient. Build it before the step, and call `norms` once after it."""

    def __init__(self, gradients: Gradients) -> None:
        self._gradients = gradients
        self._moving = [index for index, parameter in enumerate(gradients.parameters) if parameter.grad is not None]
        self._before = clone_all(self._weights())

    @torch.no_grad()
    def norms(self) -> Tensor:
        """The norm of each parameter's change, over all shards."""
        before, after = self._before, self._weights()
        self._before = []
        for kind in kinds(before):
            torch._foreach_sub_(kind.tensors, [after[position] for position in kind.positions])
        changes = dict(zip(self._moving, before, strict=True))
        return self._gradients.norms_of([changes.get(index) for index in range(len(self._gradients.parameters))])

    def _weights(self) -> list[Tensor]:
        gradients = self._gradients
        return [local(gradients.weight_of(gradients.parameters[index])) for index in self._moving]
