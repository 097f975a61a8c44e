"""Each step's loss on this rank, without a read of the device or a word to the other ranks."""

import torch
from torch import Tensor

from lightning_gradkit.core.backend import Progress
from lightning_gradkit.core.step import Step
from lightning_gradkit.ops.losses import as_scalar
from lightning_gradkit.ops.tensors import local


class StepLoss:
    """Sums the losses that backward runs from, for the steps that have no window to ask.

    Args:
        progress: Where the loop stands.
        ranks: How many ranks there are.
        is_automatic: Whether Lightning runs backward, once a batch, and not `training_step`.
    """

    def __init__(self, progress: Progress, ranks: int, *, is_automatic: bool) -> None:
        self._progress, self._ranks, self._is_automatic = progress, ranks, is_automatic
        self._total: Tensor | None = None
        self._passes = 0

    def add(self, loss: Tensor) -> None:
        value = local(loss.detach())
        # `manual_backward` also takes a tensor with its gradient, which is no loss.
        if value.numel() == 1 or self._is_automatic:
            # A copy, since a CUDA graph writes its next result over this one.
            value = as_scalar(value).to(torch.float32, copy=self._total is None)
            self._total = value if self._total is None else self._total + value.to(self._total.device)
            self._passes += 1

    def clear(self) -> None:
        self._total, self._passes = None, 0

    def of(self, step: Step) -> Tensor | None:
        """The loss, on the device; None if this rank gave the step none."""
        if (window := step.window) is not None:
            if not (window.share and window.has_loss):
                return None
            loss = window.loss().reshape(())
            return loss.clone() if self._is_automatic else loss * (window.share * self._ranks)
        if self._total is None or not self._is_automatic:
            return self._total
        # Lightning divides each loss by the full window's size, even in an epoch's last, short one.
        factor = self._progress.own_window_size / self._passes
        return self._total if factor == 1 else self._total * factor
