"""Each step's mean loss over all ranks, for the host, without a wait for the device."""

import torch
from torch import Tensor

from lightning_gradkit.core.step import Step
from lightning_gradkit.ops.delayed import DelayedReads
from lightning_gradkit.ops.losses import plain_value
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.utils.devices import to_device


class StepLosses:
    """Every rank must make the same calls, and gets the same numbers in the same step.

    Attributes:
        has_signal: Whether a signal from any rank has come with the losses of the latest `take`.
    """

    def __init__(self, context: RunContext) -> None:
        self._control, self._progress, self._device = context.control, context.backend.progress, context.backend.device
        self._reads: DelayedReads[int] = DelayedReads(self._device)
        self._passes: list[Tensor] = []
        self._own_signal = self.has_signal = False

    def open_window(self) -> None:
        self._passes = []

    def add_pass(self, loss: Tensor) -> None:
        """A loss that the framework has divided by its number of batches in a window."""
        self._passes.append(loss.detach())

    def end_step(self, step: Step, *, signal: bool) -> None:
        passes, self._passes = self._passes, []
        loss, share = None, 0.0
        if step.window is not None:
            loss, share = self._scalar(step.window.loss()), step.window.share
        elif passes:
            loss, share = self._scalar(passes[0]), 1.0
            if len(passes) > 1 or self._progress.own_window_size > 1:
                loss = torch.stack(list(map(self._scalar, passes))).mean(0) * self._progress.own_window_size
        if self._control.size == 1:
            self._own_signal |= signal
            if loss is not None:
                self._reads.put(step.record.step, loss)
            return
        weight = torch.full((1,), share, dtype=torch.float32, device=self._device)
        numbers = torch.cat([weight if loss is None else loss * share, weight, torch.full_like(weight, signal)])
        self._reads.put(step.record.step, self._control.sum_on_device(numbers))

    def take(self, *, everything: bool = False) -> list[tuple[int, float]]:
        """The steps whose loss has arrived. One in which no rank had data has none."""
        arrived = self._reads.take(everything=everything)
        if self._control.size == 1:
            self.has_signal, self._own_signal = self._own_signal, False
            return [(step, loss) for step, (loss,) in arrived]
        self.has_signal = any(signals for _, (_, _, signals) in arrived)
        return [(step, total / weight) for step, (total, weight, _) in arrived if weight]

    def clear(self) -> None:
        self._reads.clear()

    def _scalar(self, loss: Tensor) -> Tensor:
        return to_device(plain_value(loss).reshape(1), self._device, torch.float32)
