"""Saying which rank, batch, block and row a spike of the gradient norm comes from."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from lightning_gradkit.core.batch import MicroBatchStatus
from lightning_gradkit.core.step import Step
from lightning_gradkit.diagnosis.rows import Rows
from lightning_gradkit.diagnosis.window import HeldWindow
from lightning_gradkit.model.groups import default_groups
from lightning_gradkit.trainer.context import RunContext


class _Source(NamedTuple):
    """One rank's largest part in the spike. Sources sort by their size."""

    was_replayed: bool
    size: float
    text: str


class SpikeSources:
    """Explains the first `most` spikes of a run, by running their batches again where it can."""

    def __init__(self, context: RunContext, window: HeldWindow, most: int) -> None:
        self._control, self._reader, self._window = context.control, context.reader, window
        self._left = most

    @property
    def is_spent(self) -> bool:
        return self._left <= 0

    def explain(self, step: Step, losses: Mapping[MicroBatchStatus, float]) -> str:
        """Every rank must call this, with the loss of each of its micro-batches."""
        self._left -= 1
        squares = dict(zip(step.gradients.names, step.gradients.norms().square().tolist(), strict=True))
        blocks = {block: sum(map(squares.__getitem__, names)) for block, names in default_groups(list(squares)).items()}
        block = max(blocks, key=blocks.__getitem__)
        source = max(self._control.gather(self._source(losses)))
        return f" `{block}` has {blocks[block] / (sum(blocks.values()) or 1):.0%} of the squared norm.{source.text}"

    def _source(self, losses: Mapping[MicroBatchStatus, float]) -> _Source:
        kept = [held for held in self._window.batches if held.status.kept]
        if not kept:
            return _Source(False, 0.0, "")
        if self._window.obstacle is None:
            with suppress(Exception):  # the loss will have to tell
                return self._replayed([Rows(self._window, held, self._reader) for held in kept])
        held = max(kept, key=lambda held: losses.get(held.status, 0.0))
        text = f" Batch {held.index} on rank {self._control.rank} has the largest loss."
        return _Source(False, losses.get(held.status, 0.0), text)

    def _replayed(self, batches: Sequence[Rows]) -> _Source:
        rows = max(batches, key=lambda rows: _size(rows, range(rows.size)))
        where = f"batch {rows.held.index} on rank {self._control.rank}"
        with suppress(Exception):  # a batch that can't be cut is still named
            if (row := _dominant_row(rows)) is not None:
                index = rows.held.dataset_index(row, rows.size)
                where = f"row {row} of {where}" + ("" if index is None else f" (dataset index {index})")
        return _Source(True, _size(rows, range(rows.size)), f" The largest part comes from {where}.")


def _size(rows: Rows, part: Sequence[int]) -> float:
    """The norm of the part's summed gradient, taking the loss for a mean."""
    return rows.run(part).norm * len(part)


def _dominant_row(rows: Rows) -> int | None:
    """The row without which the batch's gradient is less than half as large, if there is one."""
    everything = suspects = list(range(rows.size))
    while len(suspects) > 1:
        halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        # BatchNorm needs two rows, so a lone one gets the company of one that has been cleared.
        company = [row for row in everything if row not in suspects][: int(len(suspects) < 4)]
        suspects = max(halves, key=lambda half, company=company: _size(rows, sorted(half + company)))  # type: ignore[misc]
    others = [row for row in everything if row != suspects[0]]
    return suspects[0] if not others or _size(rows, others) < _size(rows, everything) / 2 else None
