"""Counting, announcing and capping the data that a run gives up."""

import json
from dataclasses import asdict, dataclass

from lightning_gradkit.core.backend import Progress
from lightning_gradkit.core.batch import MemoryFailure, MicroBatch, MicroBatchResult
from lightning_gradkit.core.records import DroppedData, MemoryEvent
from lightning_gradkit.core.stats import RunStats
from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.distributed.sync import RankStatus
from lightning_gradkit.utils.messages import announce, truncate_list


@dataclass(frozen=True)
class MemoryLimit:
    """How many batches, or steps, in a row may be lost for lack of memory, and which callback says so."""

    who: str
    max_consecutive: int


@dataclass(frozen=True)
class _Report:
    """One rank's part in a micro-batch that went wrong on any."""

    dropped: DroppedData
    event: MemoryEvent | None
    stop: str | None

    def as_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> "_Report":
        dropped, event, stop = json.loads(text).values()
        return cls(DroppedData(**dropped), event, stop)


class DropLog:
    """Every rank keeps the totals of all, and all stop together.

    Args:
        stats: Where the totals go.
        control: The ranks.
        progress: Where the loop stands.
        limit: The cap, in a run that recovers from a lack of memory.
        is_manual: Whether `training_step` steps by itself, so that what it did before a failure stands.
    """

    def __init__(
        self, stats: RunStats, control: ControlGroup, progress: Progress, limit: MemoryLimit | None, *, is_manual: bool
    ) -> None:
        self._stats, self._control, self._progress, self._limit = stats, control, progress, limit
        self._is_manual = is_manual
        self._batches_in_a_row = self._steps_in_a_row = 0
        self._window_has_failure = False

    def record(self, batch: MicroBatch, result: MicroBatchResult, totals: RankStatus, dropped: DroppedData) -> None:
        """Every rank must call this after each micro-batch."""
        self._count_streaks(result, totals)
        if totals.split:
            self._stats.count("split_batches", int(totals.split))
        if not (totals.dropped or totals.has_event):
            return
        failure = result.failure
        own = _Report(dropped, None, None)
        if failure is not None:
            event = self._event(batch, result, failure, dropped)
            own = _Report(dropped, event, self._stop(failure, event))
        reports = list(map(_Report.from_text, self._control.texts(own.as_text())))
        for report in reports:
            self._stats.record_drops(report.dropped)
            if report.event is not None:
                occurrence = self._stats.record_event(report.event)
                if self._control.rank == 0:
                    announce(describe(report.event), occurrence)
        if failure and failure.error and failure.is_other_fault:
            raise failure.error
        for rank, report in enumerate(reports):
            if report.stop:
                cause = (failure and failure.error) or MemoryError(f"Rank {rank} ran out of memory.")
                raise RuntimeError(report.stop) from cause

    def record_missing_batch(self) -> None:
        self._stats.record_drops(DroppedData(batches=self._control.size))

    def end_window(self) -> None:
        self._window_has_failure = False

    def _count_streaks(self, result: MicroBatchResult, totals: RankStatus) -> None:
        self._batches_in_a_row = self._batches_in_a_row + 1 if result.failed else 0
        self._window_has_failure |= bool(totals.failed)
        if (self._window_has_failure or self._steps_in_a_row) and not self._progress.accumulating:
            is_lost = self._window_has_failure and (totals.spoils_window or totals.stuck or not totals.count)
            self._steps_in_a_row = self._steps_in_a_row + 1 if is_lost else 0
            self._window_has_failure = False

    def _event(
        self, batch: MicroBatch, result: MicroBatchResult, failure: MemoryFailure, dropped: DroppedData
    ) -> MemoryEvent:
        if failure.recovered and len(result.chunks) == 1:
            outcome = "the batch ran whole when it was tried again"
        elif failure.recovered:
            outcome = f"the batch ran in {len(result.chunks)} chunks"
        elif self._is_manual:
            outcome = "the rest of the batch was dropped"
        else:
            outcome = "the batch was dropped" + (f" because {failure.reason}" if failure.reason else "")
            if result.has_partial_grad and (result.has_reduced or dropped.batches > 1):
                outcome += ", and with it the gradients that it had been added to"
        return MemoryEvent(
            step=self._progress.global_step,
            batch=batch.index,
            rank=self._control.rank,
            phase=failure.phase.value,
            shapes=failure.shapes[:16],
            outcome=outcome,
            dropped=not failure.recovered,
        )

    def _stop(self, failure: MemoryFailure, event: MemoryEvent) -> str | None:
        limit = self._limit
        if failure.stop or limit is None or max(self._batches_in_a_row, self._steps_in_a_row) < limit.max_consecutive:
            return failure.stop
        return (
            f"{limit.who} stops the run: memory ran out `max_consecutive={limit.max_consecutive}` times in a row, "
            f"last on rank {event['rank']} in {event['phase']} at step {event['step']}, where {event['outcome']}. "
            "The weights are intact. Use smaller batches or a smaller model, or raise `max_consecutive`."
        )


def describe(event: MemoryEvent) -> str:
    return (
        f"Out of memory at step {event['step']} (batch {event['batch']}) on rank {event['rank']}, in "
        f"{event['phase']}, with {truncate_list(event['shapes'], 4) or 'no tensors in the batch'}: {event['outcome']}."
    )
