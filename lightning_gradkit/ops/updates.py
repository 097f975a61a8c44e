"""The size of an optimizer's update, measured against a copy of the weights."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_gradkit.ops.foreach import clone_all, kinds
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.ops.room import Kept, Room, large_totals, unused
from lightning_gradkit.ops.tensors import local
from lightning_gradkit.utils.messages import attempt

# In multiples of the weights: the most scratch that a foreach step takes, which is Adadelta's, and Adam's state.
STEP_SCRATCH, STATE = 3, 2


class WeightChange:
    """Copies the weights that have a gradient. Build it before the step, and call `norms` once after it.

    Args:
        gradients: The step's.
        state: The optimizer's, by parameter.
        room: The run's. Copies that would take the memory which its step needs go to the host.
    """

    def __init__(self, gradients: Gradients, state: Mapping[Tensor, Any], room: Room) -> None:
        self._gradients = gradients
        self._moving = [index for index, parameter in enumerate(gradients.parameters) if parameter.grad is not None]
        self._before = attempt("The update ratio", lambda: _copies(self._weights(), state, room))

    @torch.no_grad()
    def norms(self) -> Tensor:
        """The norm of each parameter's change, over all shards; NaN if some rank could not make its copy."""
        before, after, gradients = self._before, self._weights(), self._gradients
        self._before = None
        if before is None:
            return gradients.norms_of([torch.full((1,), math.nan, device=gradients.device)] * len(gradients.parameters))
        for kind in kinds(before):
            now = [after[position] for position in kind.positions]
            if all(weight.device == kind.device for weight in now):
                torch._foreach_sub_(kind.tensors, now)
                continue
            for copy, weight in zip(kind.tensors, now, strict=True):
                copy.sub_(weight.to(kind.device))
        changes = dict(zip(self._moving, before, strict=True))
        return gradients.norms_of([changes.get(index) for index in range(len(gradients.parameters))])

    def _weights(self) -> list[Tensor]:
        gradients = self._gradients
        return [local(gradients.weight_of(gradients.parameters[index])) for index in self._moving]


def _copies(weights: list[Tensor], state: Mapping[Tensor, Any], room: Room) -> list[Tensor]:
    if not (totals := large_totals(weights)):
        return clone_all(weights)
    entries = (value for own in state.values() if isinstance(own, Mapping) for value in own.values())
    built = large_totals(local(value) for value in entries if isinstance(value, Tensor))
    left = {device: _spare(device, total, built.get(device, 0), room) for device, total in totals.items()}
    fits = []
    for weight in weights:
        left[weight.device] = left.get(weight.device, math.inf) - weight.numel() * weight.element_size()
        fits.append(left[weight.device] >= 0)
    if (short := next((device for device, spare in left.items() if spare < 0), None)) is not None:
        room.note_lack(Kept.WEIGHTS, short)
    beside = iter(clone_all([weight for weight, does_fit in zip(weights, fits, strict=True) if does_fit]))
    return [next(beside) if does_fit else weight.cpu() for weight, does_fit in zip(weights, fits, strict=True)]


def _spare(device: torch.device, weights: int, state: int, room: Room) -> float:
    """The bytes that the step will not need. The peak may be a pass's, whose activations are free by now."""
    if not room.knows_peak:
        return 0
    now, at_peak = unused(device)
    spare = at_peak if room.has_passes_in_step else max(at_peak, now - STEP_SCRATCH * weights)
    return spare - max(0, STATE * weights - state)  # weights that were just unfrozen have no state yet
