"""Moving a DDP run into lockstep when its passes turn out to make collectives of their own."""

from collections.abc import Callable
from dataclasses import replace

from lightning_gradkit.core.attempts import Attempts
from lightning_gradkit.core.batch import MicroBatch, MicroBatchResult
from lightning_gradkit.core.runner import MicroBatchRunner
from lightning_gradkit.core.timer import Phase
from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.distributed.handshake import Handshake
from lightning_gradkit.distributed.lockstep import StoppedError
from lightning_gradkit.distributed.sync import RankStatus


class EscalatingRunner(MicroBatchRunner):
    """Lets each rank recover alone, which costs a healthy pass nothing, until any rank comes to a collective.

    Args:
        alone: The runner until then.
        attempts: Its attempts.
        make_joint: Builds the runner from then on. All ranks call it together.
        handshake: Notices the collective.
        control: The ranks.
    """

    def __init__(
        self,
        alone: MicroBatchRunner,
        attempts: Attempts,
        make_joint: Callable[[], MicroBatchRunner],
        handshake: Handshake,
        control: ControlGroup,
    ) -> None:
        self._alone, self._attempts, self._make_joint = alone, attempts, make_joint
        self._handshake, self._control = handshake, control
        self._joint: MicroBatchRunner | None = None
        self._first = MicroBatchResult()
        self._again: MicroBatch | None = None

    def run(self, batch: MicroBatch) -> MicroBatchResult:
        if self._joint is None:
            return self._run_alone(batch)
        again, self._again = self._again, None
        if again is None:
            return self._joint.run(batch)
        # What the ranks have told each other in lockstep leaves out the failure that came before.
        result, failure = replace(self._joint.run(again), statuses=()), self._first.failure
        if not again.arguments:
            return MicroBatchResult(
                self._first.samples, failure=failure and replace(failure, recovered=False), abandoned=True
            )
        if failure is None or result.failure is not None:
            return result
        return replace(result, failure=replace(failure, recovered=not result.failed, reason=None))

    def starts_over(self, batch: MicroBatch, totals: RankStatus) -> bool:
        """A batch that failed just as its collective was found is undone on all ranks, if it is its window's first.

        It then runs again in lockstep, or is dropped there if some rank no longer has its input.
        """
        kept = self._attempts.take_input()
        if self._joint is not None or not totals.saw_collective:
            return False
        self._joint = self._make_joint()
        if not (totals.failed and batch.opens_window):
            return False
        self._attempts.roll_back(after_error=False)
        self._attempts.clear_gradients()
        is_lost = self._control.any(kept is None or kept.was_changed)
        arguments = {} if kept is None or is_lost else {**batch.arguments, "batch": kept.restored().data}
        self._again = replace(batch, arguments=arguments)
        return True

    def _run_alone(self, batch: MicroBatch) -> MicroBatchResult:
        with self._handshake.watching():
            result = self._alone.run(batch)
        if result.failure is not None and isinstance(result.failure.error, StoppedError):
            result = replace(result, failure=None, abandoned=result.failed)
        first = self._attempts.first_failure
        if self._handshake.seen and result.failed and first is not None and first.phase is Phase.BACKWARD:
            # Its gradient may have reached the other ranks through the collective, even before any parameter.
            result = replace(result, has_partial_grad=True, has_reduced=True)
        self._first = MicroBatchResult(result.samples, failure=result.failure)
        return result
