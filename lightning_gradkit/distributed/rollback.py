"""Keeping the window's gradient out of a pass that may be abandoned."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from lightning_gradkit.ops.tensors import is_dtensor, local


class Rollback(Protocol):
    """After `set_aside`, or without it while there is no gradient to keep, a pass ends in one of the other two."""

    def set_aside(self) -> None:
        """Take the gradients so far out of the model."""

    def commit(self) -> None:
        """Add the pass's gradients to those that were set aside, and put the sums back."""

    def roll_back(self) -> None:
        """Discard all that a pass has left, wherever it was cut short, and put the earlier gradients back."""


class GradientRollback:
    """For gradients that live in `.grad` alone, as under DDP and tensor parallelism.

    Nothing is copied. The pass builds a second set of gradients as it frees its activations.
    """

    def __init__(self, parameters: Callable[[], Sequence[Tensor]]) -> None:
        self._parameters = parameters
        self._earlier: list[tuple[Tensor, Tensor]] = []

    def set_aside(self) -> None:
        self._earlier = [(p, gradient) for p in self._parameters() if (gradient := p.grad) is not None]
        for parameter, _ in self._earlier:
            parameter.grad = None

    @torch.no_grad()
    def commit(self) -> None:
        sums, terms = [], []
        for parameter, earlier in self._earlier:
            new = parameter.grad
            if new is None:
                parameter.grad = earlier
            elif _adds_in_place(earlier, new):
                sums.append(local(earlier))
                terms.append(local(new))
                parameter.grad = earlier
            else:
                parameter.grad = new + earlier if earlier.is_sparse else earlier + new
        if sums:
            torch._foreach_add_(sums, terms)
        self._earlier = []

    def roll_back(self) -> None:
        for parameter in self._parameters():
            parameter.grad = None
        for parameter, earlier in self._earlier:
            parameter.grad = earlier
        self._earlier = []


def _adds_in_place(earlier: Tensor, new: Tensor) -> bool:
    if is_dtensor(earlier):
        return bool(earlier.placements == new.placements)  # type: ignore[attr-defined]
    return earlier.layout is new.layout is torch.strided
