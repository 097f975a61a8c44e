"""Noticing a loss that depends on a statistic of its micro-batch, which a big batch would take over all its rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_gradkit.batches.trees import tensors_in
from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.records import StepRecord
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.ops.batch_statistics import FollowRows, has_compiled, statistic_in
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.seams import wrap_seam

# It gives up after the first micro-batch and eight more that had no plain rows, did not fit or gave no loss.
MOST_TRIED = 9


class StatisticsWatch(Stage):
    """Follows one micro-batch of several rows through `training_step`, once an earlier one has shown what compiles."""

    def __init__(self, context: RunContext) -> None:
        self._notices = context.stats.notices
        self._mode: FollowRows | None = None
        self._tries_left, self._has_trained, self._is_following = MOST_TRIED, False, False
        wrap_seam(context.patches, context.trainer, "training_step", self._around_step)

    def before_forward(self, batch: MicroBatch) -> None:
        if not (self._tries_left and self._has_trained):
            return
        if has_compiled():
            self._give_up("this process has used `torch.compile`", "To check it, run a few batches without that.")
            return
        tensors = [tensor for _, tensor in tensors_in(batch.data) if not tensor.is_nested]
        # Where the tensors disagree, the first dimension may be time, or the members of one bag.
        lengths = {tensor.shape[0] if tensor.dim() else 0 for tensor in tensors}
        if len(lengths) == 1 and max(lengths) > 1:
            self._mode, self._is_following = FollowRows(tensors, max(lengths)), True

    def before_backward(self, batch: MicroBatch, loss: Tensor) -> None:
        self._has_trained = True
        if not self._is_following:
            return
        self._mode, self._tries_left, origin = None, 0, None
        with suppress(RuntimeError, AttributeError, IndexError):  # some nodes have no plain shape to give
            origin = statistic_in(loss)
        if origin:
            self._notices.warn_once(
                "coupled_rows",
                f"Accumulation can't give this model the gradient of one big batch: the loss depends on {origin}, "
                "which runs over the rows of one micro-batch. Take that figure ahead of time, over the window or the "
                "data set. If you accept it as it is, give GradientAccumulation a `weight_by`, such as 'samples'.",
            )

    def after_batch(self, batch: MicroBatch, records: Sequence[StepRecord]) -> None:
        self._mode, self._is_following = None, False
        if self._tries_left and self._has_trained:
            self._tries_left -= 1
            if not self._tries_left:
                self._give_up(
                    "no early micro-batch ran whole with two or more rows in all of its tensors",
                    "If it does, take that figure ahead of time.",
                )

    def _give_up(self, cause: str, remedy: str) -> None:
        """It is no warning, since most such runs are exact."""
        self._tries_left = 0
        rank_zero_info(
            "GradientAccumulation has not checked whether the loss depends on a statistic of its micro-batch, such as "
            f"the mean of its advantages: {cause}. {remedy}"
        )

    def _around_step(self, original: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[None]:
        return original() if self._mode is None else self._following(original(), self._mode)

    @contextmanager
    def _following(self, step: AbstractContextManager[None], mode: FollowRows) -> Iterator[None]:
        try:
            with step, mode.watching():
                yield
        except BaseException:  # what runs next is a chunk
            self._mode, self._is_following = None, False
            raise
