"""The running optimizer step, as stages see it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_gradkit.core.records import SkipReason, StepRecord
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.ops.room import Room
from lightning_gradkit.ops.updates import WeightChange
from lightning_gradkit.utils.messages import warn


class WindowSummary(NamedTuple):
    """The window that a step closes. Summed over ranks, `loss() * share` is its mean loss."""

    loss: Callable[[], Tensor]
    share: float
    items: float
    # What the ranks' averaged gradient has been multiplied by, to make it the mean.
    correction: float
    has_loss: bool = True


class Step:
    """One optimizer step. Read its attributes; write through its methods.

    Attributes:
        gradients: The gradients of the latest evaluation.
        evaluations: How often the loss has been evaluated. Only optimizers such as LBFGS do so more than once.
        has_moved: Whether the optimizer has moved the weights before an evaluation. A skip puts them back.
        overflow: With a loss scaler, its finding: a tensor on the device, or a bool once it has been read.
        window: With accumulation, what went into the step.
        preview: Gives the gradient that the optimizer with some index would step on, for a parameter and its `.grad`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        optimizer_index: int,
        record: StepRecord,
        preview: Callable[[int, Tensor, Tensor | None], Tensor | None],
        room: Room,
    ) -> None:
        self._room = room
        self.preview = preview
        self.optimizer = optimizer
        self.optimizer_index = optimizer_index
        self.record = record
        self.gradients = Gradients([], [])
        self.evaluations = 0
        self.has_moved = False
        self.overflow: Tensor | bool = False
        self.window: WindowSummary | None = None
        self._watched = False
        self._change: WeightChange | None = None

    @property
    def skip_reason(self) -> SkipReason | None:
        return self.record.skip_reason

    @property
    def has_gradients(self) -> bool:
        # A rank may hold no shard of any gradient, but must still join the others in measuring.
        return bool(self.gradients.sharding) or any(p.grad is not None for p in self.gradients.parameters)

    def skip(self, reason: SkipReason) -> None:
        self.record.skip(reason)

    def add_evaluation(self, gradients: Gradients) -> None:
        self.gradients = gradients
        self.evaluations += 1
        self.record.name_parameters(gradients.names)

    def note_move(self) -> None:
        self.has_moved = True

    def set_overflow(self, overflow: Tensor | bool) -> None:
        self.overflow = overflow

    def overflowed(self) -> bool:
        """This waits for the device, unless the finding has been read."""
        self.overflow = bool(self.overflow)
        return self.overflow

    def set_window(self, window: WindowSummary) -> None:
        self.window = window

    def watch_norms(self) -> None:
        """Put the gradient norms, before and after clipping, on the record."""
        self.record.note(norms=self.gradients.norms(), norm=self.gradients.norm())
        self._watched = True

    def watch_weights(self, *, update: bool) -> None:
        """Put the weight norms on the record, and with `update` the norms of the change, which costs a copy."""
        gradients = self.gradients
        if "weight_norms" not in self.record.metrics:
            self.record.note(weight_norms=gradients.norms_of(gradients.weights))
        if update and self._change is None:
            self._change = WeightChange(gradients, getattr(self.optimizer, "state", {}), self._room)

    def note_clipping(self) -> None:
        if (factor := self.gradients.least_factor()) is not None:
            self.record.note(factor=factor)
        if self._watched:
            with self._for_watchers():
                self.record.note(norm_clipped=self.gradients.norm())
            if self.gradients.limit is not None:
                self.record.note(limit=self.gradients.limit)

    def note_edit(self) -> None:
        """The user's code may have changed the gradients after clipping."""
        self.gradients.forget_norms()
        if self._watched and self.evaluations == 1:
            with self._for_watchers():
                self.record.note(norm_applied=self.gradients.norm())

    def finish(self) -> StepRecord:
        if self.overflow is not False:
            self.record.note(overflow=self.overflow)
        change, self._change = self._change, None
        if change is not None:
            with self._for_watchers():
                self.record.note(update_norms=change.norms())
        return self.record

    @contextmanager
    def _for_watchers(self) -> Iterator[None]:
        """A measurement that only watchers want must not end the run, unless other ranks wait in it."""
        try:
            yield
        except Exception as error:
            if self.gradients.sharding is not None:
                raise
            warn(f"A norm that was to be logged could not be measured: {type(error).__name__}. Training goes on.")
