"""Following the backward passes of every n-th window, for watchers that look inside them."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from lightning_gradkit.core.backend import Backend
from lightning_gradkit.core.batch import MicroBatch, MicroBatchStatus
from lightning_gradkit.core.step import Step

T = TypeVar("T")

# For an optimizer that does not step in every batch, sampling goes on for at most this many more.
MOST_WAITED = 15


@dataclass(frozen=True)
class SampledPass(Generic[T]):
    """A completed backward pass that counts in a step.

    Attributes:
        found: What the watcher collected in it.
        status: Its micro-batch.
        factor: What turns a gradient seen in it into its part of the gradient that the optimizer gets.
    """

    found: T
    status: MicroBatchStatus
    factor: Tensor | float


class PassSampler(Generic[T]):
    """Leaves out passes that failed and micro-batches that were dropped.

    Args:
        backend: The framework.
        every: Sample the windows of steps 0, `every`, 2 * `every` and so on.
        replicas: How many ranks' gradients are averaged.

    Attributes:
        is_due: Whether the open window is sampled. That is alike on all ranks.
    """

    def __init__(self, backend: Backend, every: int, replicas: int) -> None:
        self._backend, self._every, self._replicas = backend, every, replicas
        self._opened_at: int | None = None
        self._passes: list[SampledPass[T]] = []
        self._awaited: set[int] = set()
        self._have_stepped: set[int] = set()
        self._last_chance = 0
        self.is_due = self._is_new = False

    def begin_batch(self, batch: MicroBatch) -> None:
        if batch.opens_window:
            step, self._passes = self._backend.progress.log_step, []
            if step != self._opened_at:  # the guard may run a window twice
                before = step - 1 if self._opened_at is None else self._opened_at
                is_new = step // self._every != before // self._every
                if is_new:
                    count = len(self._backend.optimizers)
                    self._awaited = set(self._have_stepped or range(count))
                    self._last_chance = step + MOST_WAITED * (count > 1)
                self.is_due = is_new or (bool(self._awaited) and step <= self._last_chance)
                self._opened_at, self._is_new = step, is_new

    def waits_for(self, step: Step) -> bool:
        """Whether the open window is sampled for this step's optimizer."""
        return self._is_new or step.optimizer_index in self._awaited

    def end_step(self, step: Step) -> None:
        self._have_stepped.add(step.optimizer_index)
        self._awaited.discard(step.optimizer_index)

    def add(self, batch: MicroBatch, found: T) -> None:
        scaling = self._backend.scaling
        self._passes.append(SampledPass(found, batch.status, 1.0 if scaling is None else 1 / scaling.scale()))

    def take(self, step: Step) -> list[SampledPass[T]]:
        """The passes since the last step."""
        passes, self._passes = self._passes, []
        shared = (step.window.correction if step.window else 1.0) / self._replicas
        return [SampledPass(p.found, p.status, p.factor * (p.status.factor * shared)) for p in passes if p.status.kept]
