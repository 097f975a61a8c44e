"""DeepSpeed's loss scale, as the engine sees it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.trainer.deepspeed.shards import Shards


class ZeroScaling:
    """See `core.backend.LossScaling`. DeepSpeed looks for overflow and moves the scale by itself, in its step.

    Args:
        zero: DeepSpeed's optimizer.
        shards: The gradients.
        measure: Gives a view of the gradients that has measured nothing yet.
        device: This rank's.
    """

    def __init__(self, zero: Any, shards: Shards, measure: Callable[[], Gradients], device: torch.device) -> None:
        self._zero, self._shards, self._measure, self._device = zero, shards, measure, device

    @property
    def floor(self) -> float:
        """A static scale has no room to fall."""
        return float(getattr(self._zero.loss_scaler, "min_scale", self._zero.loss_scale))

    @property
    def is_at_floor(self) -> bool:
        return float(self._zero.loss_scale) <= self.floor

    def scale(self) -> Tensor:
        return torch.full((), self._zero.loss_scale, device=self._device)

    def unscale(self, optimizer: Optimizer) -> Tensor:
        self._shards.make_copies(float(self._zero.loss_scale))
        return self._measure().norm().isfinite().logical_not().float()

    def is_unscaled(self, optimizer: Optimizer) -> bool:
        """Only the copies that `unscale` makes ever are."""
        return False

    def set_overflow(self, optimizer: Optimizer, overflow: Tensor | bool) -> None:
        """The gradients of a skipped step stay as they are, so DeepSpeed comes to the same finding."""

    def end_without_step(self, optimizer: Optimizer, *, update: bool) -> None:
        """A skipped step still goes through DeepSpeed's, which sees to the scale."""
