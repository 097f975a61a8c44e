"""Dropping a window's bad rows, and training on the rest."""

import json
import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem

from lightning_gradkit.core.batch import MicroBatch, MicroBatchStatus
from lightning_gradkit.diagnosis.rows import TOO_LARGE, Rows, blames_input
from lightning_gradkit.diagnosis.search import find_bad_rows, without_the_innocent
from lightning_gradkit.diagnosis.window import HeldBatch, HeldWindow
from lightning_gradkit.model.bindings import Bindings, assign_again
from lightning_gradkit.model.isolation import same_attributes
from lightning_gradkit.trainer.automatic_backend import AutomaticBackend
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.undo import WindowUndo
from lightning_gradkit.utils.messages import announce, truncate_list

FILE_NAME = "bad_samples.jsonl"
_LEAVES_UNUSED = "the other rows leave a parameter unused, for which DDP needs `find_unused_parameters=True`"
_UNFIT_STATE = "the other rows would leave a hidden state that is too small for the next batch"
_NO_ROOM = "a batch may not fit beside the window's last one, which Lightning holds. Add `OOMSplit`"


@dataclass
class _Search:
    """What one rank has found.

    Attributes:
        lines: One for each bad row, as the file has them.
        is_hopeless: Whether dropping rows would not give a finite gradient, or would leave too few.
        obstacle: What kept the search from being made.
    """

    lines: list[dict[str, Any]] = field(default_factory=list)
    is_hopeless: bool = False
    obstacle: str | None = None


class WindowRerun:
    """See `core.repair.Rerun`. Batches that are not changed run as they did before."""

    def __init__(self, backend: AutomaticBackend, window: HeldWindow, start: Bindings) -> None:
        self._backend, self._window, self._held, self._start = backend, window, window.batches, start
        self._batches = [
            _batch(each, position, each.arguments if each.status.kept else {})
            for position, each in enumerate(self._held)
        ]
        self._selections: dict[int, Callable[[], object]] = {}
        self.shares: dict[MicroBatchStatus, float] = {}

    def replace(self, position: int, select: Callable[[], object], share: float) -> None:
        """The rows are selected only when their turn comes, since all batches together may not fit."""
        self._selections[position] = select
        self.shares[self._batches[position].status] = share

    def leave_out(self, position: int) -> None:
        self._batches[position] = _batch(self._held[position], position, {})

    def run(self, begin: Callable[[MicroBatch], None]) -> None:
        """The module's own lists have seen this window once already. What its passes assign, they assign anew."""
        with same_attributes(self._backend.model):
            self._start.restore()
            for position in range(len(self._held)):
                self._run_batch(position, begin)
            assigned = self._start.assigned()
        for binding in assigned:
            binding.apply()

    def _run_batch(self, position: int, begin: Callable[[MicroBatch], None]) -> None:
        held, batch = self._held[position], self._batches[position]
        if position:
            self._window.make_room()
        selected = {"batch": self._selections[position]()} if position in self._selections else {}
        batch = replace(batch, arguments=held.fetched({**batch.arguments, **selected}))
        held.random_state.restore()
        assign_again(held.assigned)
        begin(batch)
        self._backend.run_again(batch, ends_window=position == len(self._held) - 1)


def _batch(held: HeldBatch, position: int, arguments: dict[str, Any]) -> MicroBatch:
    """A batch without data is a filler, so that it is not counted as dropped."""
    return MicroBatch(arguments, held.index, opens_window=position == 0, is_filler=not arguments)


class BadSamples:
    """Each rank searches its own batches. At most half the rows of a window, over all ranks, are dropped.

    Args:
        context: The run.
        window: The open window's batches.
        undo: Knows the model's state at the start of the window.
        folder: Where the list of dropped rows goes.
    """

    def __init__(self, context: RunContext, window: HeldWindow, undo: WindowUndo, folder: str) -> None:
        assert isinstance(context.backend, AutomaticBackend)
        self._backend, self._control, self._stats = context.backend, context.control, context.stats
        self._reader, self._window, self._undo = context.reader, window, undo
        self._recovers, wrapper = context.recovers, context.trainer.strategy.model
        self._needs_all_parameters = not getattr(wrapper, "find_unused_parameters", True)
        self._path = posixpath.join(folder, FILE_NAME)

    def drop(self, step: int) -> WindowRerun | None:
        """The window without its bad rows; None if it has none, or they are not the cause. Every rank must call it."""
        held = self._window.batches
        batches = {at: Rows(self._window, each, self._reader) for at, each in enumerate(held) if each.status.kept}
        most = int(self._control.sum([sum(rows.size for rows in batches.values())])[0]) // 2
        rerun = WindowRerun(self._backend, self._window, self._undo.bindings)
        searches = self._control.gather(self._search(batches, rerun, step, most))
        lines = [line for search in searches for line in search.lines]
        if obstacle := next((search.obstacle for search in searches if search.obstacle), None):
            self._say("bad_samples", f"GradientGuard could not look for bad samples at step {step}: {obstacle}.")
        elif len(lines) > most or any(search.is_hopeless for search in searches):
            self._say(
                "too_many_bad_samples",
                f"GradientGuard dropped no samples at step {step}: it found no half of the window that gives finite "
                "values. Suspect the model, or a whole stretch of the data.",
            )
        elif lines:
            self._record(lines, step)
            return rerun
        return None

    def _search(self, batches: dict[int, Rows], rerun: WindowRerun, step: int, most: int) -> _Search:
        if any(rows.held.was_overwritten for rows in batches.values()):
            return _Search(obstacle="`training_step` writes into its batch. Later batches are copied first")
        for held in self._window.batches:
            held.marks.restore_flags()
        search = _Search()
        try:
            with self._window.alone():
                self._undo.restore_buffers()
                self._undo.bindings.restore()
                for position, held in enumerate(self._window.batches):
                    assign_again(held.assigned)
                    if (rows := batches.get(position)) is None:
                        continue
                    if (whole := rows.run(range(rows.size))).fault and whole.pairs_rows:
                        return _Search(obstacle="the loss takes halves of its batch, which dropping rows would shift")
                    bad = self._bad_rows(rows, most - len(search.lines))
                    if bad is None:
                        return _Search(is_hopeless=True)
                    search.lines += [self._line(step, rows, row, fault) for row, fault in bad.items()]
                    if not (kept := [row for row in range(rows.size) if row not in bad]):
                        rerun.leave_out(position)
                    elif self._may_not_fit(rows, kept):
                        return _Search(obstacle=_NO_ROOM)
                    elif bad and self._needs_all_parameters and 0 < rows.run(kept).reached < whole.reached:
                        return _Search(obstacle=_LEAVES_UNUSED)
                    elif bad and rows.leave_unfit_state(kept):
                        return _Search(obstacle=_UNFIT_STATE)
                    elif bad:
                        rerun.replace(position, partial(rows.select, kept), rows.share(kept))
        except Exception as error:
            return _Search(obstacle=f"a pass over part of a batch gave {type(error).__name__}: {str(error)[:300]}")
        return search

    def _may_not_fit(self, rows: Rows, kept: list[int]) -> bool:
        """The search needs more memory than training, but is the only evidence. Nothing would catch the error."""
        is_lightnings = rows.held is self._window.batches[-1] and len(kept) == rows.size and rows.held.parked is None
        return not (self._recovers or is_lightnings) and rows.held.is_large and rows.run(kept).fault == TOO_LARGE

    def _bad_rows(self, rows: Rows, most: int) -> dict[int, str] | None:
        if not rows.fault(range(rows.size)):
            return {}
        bad = find_bad_rows(rows.size, rows.fault, rows.with_bad_input, most)
        if bad is None:
            return None
        bad = without_the_innocent(rows.size, rows.fault, bad, rows.with_bad_input)
        kept = [row for row in range(rows.size) if row not in bad]
        # Rows may be bad only together.
        return None if kept and rows.fault(kept) else bad

    def _line(self, step: int, rows: Rows, row: int, fault: str) -> dict[str, Any]:
        return {
            "step": step,
            "rank": self._control.rank,
            "batch_index": rows.held.index,
            "row": row,
            "dataset_index": rows.held.dataset_index(row, rows.size),
            "cause": rows.cause(row, fault),
        }

    def _record(self, lines: list[dict[str, Any]], step: int) -> None:
        self._stats.count("bad_samples", len(lines))
        self._stats.count("repaired_steps")
        self._stats.record_bad_samples(lines)
        if self._control.rank:
            return
        try:
            files = get_filesystem(self._path)
            files.makedirs(posixpath.dirname(self._path), exist_ok=True)
            with files.open(self._path, "ab") as file:
                file.write("".join(f"{json.dumps(line)}\n" for line in lines).encode())
        except Exception as error:  # a full disk must not end a run that the guard has just saved
            self._say("bad_samples_file", f"GradientGuard could not write to {self._path}: {error!r}.")
        names = truncate_list(list(dict.fromkeys(map(_name, lines))), 4)
        samples, which = ("sample", "it") if len(lines) == 1 else ("samples", "the first")
        cause = lines[0]["cause"]
        doubt = "" if blames_input(cause) else " Its input holds no NaN, so the model or the loss may be at fault."
        announce(
            f"GradientGuard dropped {len(lines)} bad {samples} at step {step}, and trains on the rest: {names}. In "
            f"{which}, {cause}.{doubt} See {self._path}.",
            self._stats.counts["repaired_steps"],
        )

    def _say(self, topic: str, message: str) -> None:
        if self._control.rank == 0:
            self._stats.notices.warn_once(topic, message)


def _name(line: dict[str, Any]) -> str:
    if line["dataset_index"] is not None:
        return f"dataset index {line['dataset_index']}"
    return f"row {line['row']} of batch {line['batch_index']} on rank {line['rank']}"
