"""Accumulation in manual optimisation.

Each `step()` call adds the optimizer's gradients to a side buffer, so the user's `zero_grad` keeps
its meaning, and every Kth call steps on their weighted mean.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradkit.core.schedule import Accumulation
from lightning_gradkit.ops.tensors import HALF_DTYPES, assign_gradient
from lightning_gradkit.step.context import Batch, Step

if TYPE_CHECKING:
    from lightning_gradkit.step.pipeline import Pipeline


@dataclass
class _Open:
    """One optimizer's window. Sums are kept in units of its first count, which keeps them near their own size."""

    calls: int = 0
    unit: float = 0.0
    count: float = 0.0
    loss: Tensor | float = 0.0
    overflow: Tensor | bool = False
    sums: dict[Tensor, Tensor] = field(default_factory=dict)


class ManualWindows:
    """The open window of each optimizer.

    Attributes:
        share: The factor on this rank's losses that makes the ranks' plain average a weighted one.
    """

    def __init__(self, pipeline: "Pipeline", accumulation: Accumulation) -> None:
        self._pipeline = pipeline
        self._schedule, self._counting = accumulation.schedule, accumulation.counting
        self._open: dict[int, _Open] = {}
        self._calls: Counter[int] = Counter()
        self._usual_calls: Counter[int] = Counter()
        self._losses: list[Tensor] = []
        self._count = self._own_count = self.share = 1.0
        self._flushing = False
        pipeline.ledger.lose_open_batches()

    @property
    def is_empty(self) -> bool:
        return not self._open

    def begin_batch(self, batch: Batch) -> None:
        ranks = self._pipeline.ranks
        self._own_count = self._counting.of_batch(batch.arguments.get("batch"), self._pipeline.reader) or 0.0
        self._count = ranks.sum([self._own_count])[0] / ranks.size
        self.share = 0.0 if not self._own_count else 1.0 if self._counting.summed else self._own_count / self._count
        self._usual_calls, self._calls = self._calls, Counter()
        self._losses = []

    def note_backward(self, loss: Tensor) -> None:
        if self._own_count:
            self._losses.append(loss.detach().float().sum() * (1.0 if self._counting.summed else self._own_count))

    def closes(self, index: int) -> bool:
        """Whether the `step()` call that is beginning is a real one."""
        if self._flushing:
            return True
        calls = self._open[index].calls if index in self._open else 0
        steps = int(self._pipeline.ledger.window.get(f"steps/{index}", 0))
        last_call = self._pipeline.host.is_last_batch and self._calls[index] + 1 >= self._usual_calls[index]
        return last_call or calls + 1 >= self._schedule(steps)

    @torch.no_grad()
    def absorb(self, step: Step) -> None:
        """Add the step's unscaled gradients to its optimizer's window."""
        if self._flushing:
            return
        window = self._open.setdefault(step.optimizer_index, _Open())
        window.calls += 1
        self._calls[step.optimizer_index] += 1
        self._note_open_batches()
        losses, self._losses = self._losses, []
        if not self._count:
            return
        window.unit = window.unit or self._count
        window.count += self._count
        window.loss = sum(losses, window.loss)
        window.overflow = window.overflow + step.overflow  # type: ignore[assignment]
        weight = (1.0 if self._counting.summed else self._count) / window.unit
        for parameter in step.gradients.parameters:
            if (gradient := parameter.grad) is None:
                continue
            gradient = gradient.float() if gradient.dtype in HALF_DTYPES else gradient
            if parameter in window.sums:
                window.sums[parameter].add_(gradient, alpha=weight)
            else:
                window.sums[parameter] = gradient * weight

    @torch.no_grad()
    def close(self, step: Step) -> tuple[Tensor | float, float]:
        """Put the window's mean into `.grad`. Returns this rank's summed loss and the mean count of a rank."""
        window = self._open.pop(step.optimizer_index)
        carried = self._pipeline.ledger.window
        carried[f"steps/{step.optimizer_index}"] = carried.get(f"steps/{step.optimizer_index}", 0) + 1
        self._note_open_batches()
        step.overflow = window.overflow
        for parameter, weight in zip(step.gradients.parameters, step.gradients.weights, strict=True):
            total = window.sums.pop(parameter, None)
            if total is None:
                parameter.grad = None
                continue
            total = total.mul_(window.unit / window.count)
            if parameter.grad is None or total.is_sparse or parameter.grad.is_sparse:
                assign_gradient(parameter, total.to(weight.dtype))
            else:
                parameter.grad.copy_(total)
        return window.loss, window.count

    def flush(self) -> None:
        """Step every optimizer whose window is still open."""
        host = self._pipeline.host
        self._flushing = True
        try:
            for index in sorted(self._open):
                optimizer: Optimizer = host.trainer.optimizers[index]
                host.strategy.optimizer_step(optimizer, lambda: None)
                # The user's `zero_grad` after this step, if that is where they have it, has already run.
                optimizer.zero_grad()
        finally:
            self._flushing = False

    def _note_open_batches(self) -> None:
        self._pipeline.ledger.window["batches"] = max((window.calls for window in self._open.values()), default=0)
