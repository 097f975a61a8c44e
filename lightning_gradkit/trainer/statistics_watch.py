"""Noticing a loss that depends on a statistic of its micro-batch, which a big batch would take over all its rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

from torch import Tensor

from lightning_gradkit.batches.counting import samples_in
from lightning_gradkit.batches.trees import tensors_in
from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.records import StepRecord
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.ops.batch_statistics import FollowRows, can_follow, statistic_in
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.seams import wrap_seam

# It gives up after this many micro-batches of several rows that were split or had no loss.
MOST_TRIED = 4


class StatisticsWatch(Stage):
    """Follows one micro-batch of several rows through `training_step`, once an earlier one has shown what compiles."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._mode: FollowRows | None = None
        self._tries_left, self._has_trained, self._is_following = MOST_TRIED, False, False
        wrap_seam(context.patches, context.trainer, "training_step", self._around_step)

    def before_forward(self, batch: MicroBatch) -> None:
        if not (self._tries_left and self._has_trained and batch.arguments):
            return
        if (samples := samples_in(batch.data, self._context.reader.size)) > 1:
            self._tries_left = self._tries_left - 1 if can_follow(self._context.backend.model) else 0
            if self._tries_left:
                self._mode = FollowRows((tensor for _, tensor in tensors_in(batch.data)), samples)

    def before_backward(self, batch: MicroBatch, loss: Tensor) -> None:
        self._has_trained = True
        if not self._is_following:
            return
        self._tries_left, origin = 0, None
        with suppress(RuntimeError, AttributeError, IndexError):  # some nodes have no plain shape to give
            origin = statistic_in(loss)
        if origin:
            self._context.stats.notices.warn_once(
                "coupled_rows",
                f"Accumulation can't give this model the gradient of one big batch: the loss depends on {origin}, "
                "which runs over the rows of one micro-batch. Take that figure ahead of time, over the window or the "
                "data set. If you accept it as it is, give GradientAccumulation a `weight_by`, such as 'samples'.",
            )

    def after_batch(self, batch: MicroBatch, records: Sequence[StepRecord]) -> None:
        self._mode, self._is_following = None, False

    def _around_step(self, original: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[None]:
        """Only the first call has the whole batch. Any other is for a chunk or a replay."""
        mode, self._mode = self._mode, None
        self._is_following = mode is not None
        return original() if mode is None else _both(original(), mode)


@contextmanager
def _both(outer: AbstractContextManager[None], inner: FollowRows) -> Iterator[None]:
    with outer, inner:
        yield
