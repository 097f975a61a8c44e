"""Runners that survive a lack of memory where ranks wait for each other inside a pass.

No rank can go on alone there. So all ranks drop the micro-batch, or all run it again in as many chunks.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from lightning_gradkit.batches.split_weighing import SplitWeigher
from lightning_gradkit.batches.splitting import CannotSplitError, Splitter
from lightning_gradkit.batches.trees import shapes
from lightning_gradkit.batches.weighing import NO_WEIGHT, Chunk, Weigher
from lightning_gradkit.core.attempts import KeptInput
from lightning_gradkit.core.batch import ChunkResult, Forward, MemoryFailure, MicroBatch, MicroBatchResult
from lightning_gradkit.core.dry_runs import OnInexact, act_on
from lightning_gradkit.core.joint_attempts import JointAttempts, Setback
from lightning_gradkit.core.joint_check import JointCheck
from lightning_gradkit.core.retries import CHANGES_ITS_INPUT, SHAPE_ERRORS, fails_on_part, not_split
from lightning_gradkit.core.runner import MicroBatchRunner
from lightning_gradkit.core.timer import Phase
from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.distributed.lockstep import Outcome
from lightning_gradkit.utils.messages import Notices

_COUNTED_TWICE = (
    "A rank has too few rows for its share of a split batch's chunks, so it repeats one, and `training_step` shares "
    "numbers between the ranks. If the loss is divided by such a number, as DETR's is, the repeated rows are counted "
    "twice, and this step's gradient is off. Give the ranks batches of equal size, or use OOMSkip."
)


class JointSkippingRunner(MicroBatchRunner):
    """Drops a micro-batch on all ranks if it does not fit on one, or if one has no loss for it."""

    def __init__(self, attempts: JointAttempts, weigher: Weigher) -> None:
        self._attempts, self._weigher = attempts, weigher

    @torch.enable_grad()
    def run(self, batch: MicroBatch) -> MicroBatchResult:
        self._attempts.begin()
        whole = self._weigher.whole(batch.data) if batch.arguments else None
        result = self._run(batch, whole)
        self._attempts.end(None if whole is None else whole.samples if whole.count is None else whole.count)
        return replace(result, statuses=self._attempts.statuses)

    def _run(self, batch: MicroBatch, whole: Chunk | None) -> MicroBatchResult:
        outcome = self._attempts.run(batch, [whole] if whole else [], 1, self._weigher.weigh)
        if isinstance(outcome, Setback):
            outcome.abandoned.raise_fault()
            return _dropped(whole, outcome, _failure(whole, outcome))
        return MicroBatchResult(whole.samples if whole else 0, outcome)


class _FaultUpFrontError(Exception):
    """A chunk of a batch that was never tried whole has raised an error. Only the whole batch can tell whose it is."""


class JointSplittingRunner(JointSkippingRunner):
    """Halves the micro-batch on all ranks, and runs it again from its start, until the chunks fit on each.

    All ranks halve as often, so that equal batches give equal chunks, as `all_gather` needs.
    """

    def __init__(
        self,
        attempts: JointAttempts,
        weigher: Weigher,
        splitter: Splitter,
        control: ControlGroup,
        notices: Notices,
        on_inexact: OnInexact,
        remedies: Sequence[Callable[[], bool]] = (),
    ) -> None:
        super().__init__(attempts, weigher)
        self._splitter, self._control, self._notices, self._on_inexact = splitter, control, notices, on_inexact
        self._check = JointCheck(attempts, splitter, control)
        self._remedies = remedies
        self._may_split_up_front = False

    def _run(self, batch: MicroBatch, whole: Chunk | None) -> MicroBatchResult:
        self._splitter.begin_batch()
        if depth := self._depth_up_front(whole):
            assert whole is not None
            with suppress(_FaultUpFrontError):
                return self._split(batch, whole, depth)
        return self._try_whole(batch, whole, None)

    def _try_whole(self, batch: MicroBatch, whole: Chunk | None, failure: MemoryFailure | None) -> MicroBatchResult:
        """`failure` is this rank's first in the batch, if it has had one."""
        kept = KeptInput(whole) if whole else None
        outcome = self._attempts.run(batch, [whole] if whole else [], 1, self._weigher.weigh)
        if not isinstance(outcome, Setback):
            return MicroBatchResult(
                whole.samples if whole else 0, outcome, failure and replace(failure, recovered=True)
            )
        outcome.abandoned.raise_fault()
        failure = failure or _failure(whole, outcome)
        # A rank without a batch may have been stopped before it could withdraw.
        if not outcome.ran_out or self._control.any(kept is None or outcome.abandoned.own is Outcome.WITHDREW):
            return _dropped(whole, outcome, failure)
        assert kept is not None
        whole = kept.restored()
        if not self._control.any(kept.was_changed) and self._control.any(any(each() for each in self._remedies)):
            return self._try_whole(batch, whole, failure)
        return self._split(batch, whole, 0, replace(outcome, chunk=whole), failure, was_changed=kept.was_changed)

    def _depth_up_front(self, whole: Chunk | None) -> int:
        """How often to halve a batch that is as large, on some rank, as one that has failed lately."""
        if not self._may_split_up_front:
            return 0
        depth = self._splitter.depth_up_front(whole) if whole else 0
        deepest, any_has_none, any_has_ceiling = self._control.max([depth, whole is None, self._splitter.has_ceiling])
        self._may_split_up_front = bool(any_has_ceiling)
        return 0 if any_has_none else int(deepest)

    def _split(
        self,
        batch: MicroBatch,
        whole: Chunk,
        depth: int,
        setback: Setback | None = None,
        failure: MemoryFailure | None = None,
        *,
        was_changed: bool = False,
    ) -> MicroBatchResult:
        """Go on from a setback at this depth, or without one start at it."""
        any_ran_out = False
        while True:
            try:
                if setback is not None:
                    failure, any_ran_out = failure or _failure(whole, setback), any_ran_out or setback.ran_out
                    if setback.abandoned.fault and not any_ran_out:
                        raise _FaultUpFrontError
                    self._agree_to_go_on(setback, was_changed)
                    depth += 1
                outcome = self._run_parts(batch, whole, self._halved(whole, depth))
            except CannotSplitError as obstacle:
                if not any_ran_out:  # It was cut up front, so no rank has an error of its own to report.
                    failure = MemoryFailure(Phase.FORWARD, None, shapes(whole.data), recovered=False)
                last = setback.abandoned.error if setback and setback.ran_out_here else None
                return MicroBatchResult(
                    whole.samples, failure=failure and not_split(failure, obstacle, last), abandoned=True
                )
            if not isinstance(outcome, Setback):
                self._may_split_up_front = True
                self._splitter.note_recovery()
                return MicroBatchResult(whole.samples, outcome, failure and replace(failure, recovered=True))
            setback = outcome

    def _agree_to_go_on(self, setback: Setback, was_changed: bool) -> None:
        """Raises on all ranks, unless each rank that failed can cut the chunk that it failed in."""
        abandoned, obstacle = setback.abandoned, CHANGES_ITS_INPUT if was_changed else ""
        is_fault = abandoned.own is Outcome.ERROR and not isinstance(abandoned.error, SHAPE_ERRORS)
        if abandoned.fault is not None:
            obstacle = fails_on_part(abandoned.fault[1][:300])
        elif abandoned.own is Outcome.WITHDREW:
            obstacle = "`training_step` gave no loss for a part of it"
        elif setback.ran_out_here and setback.chunk is not None and not obstacle:
            self._splitter.note_failure(setback.chunk)
            try:
                self._splitter.parts(setback.chunk)
            except CannotSplitError as error:
                obstacle = str(error)
        answers = [json.loads(text) for text in self._control.texts(json.dumps([obstacle, is_fault]))]
        if any(is_fault for _, is_fault in answers):
            abandoned.raise_fault()
        if obstacle := obstacle or next((text for text, _ in answers if text), ""):
            raise CannotSplitError(obstacle)

    def _halved(self, whole: Chunk, depth: int) -> list[Chunk]:
        parts = [whole]
        for _ in range(depth):
            parts = [smaller for part in parts for smaller in self._splitter.parts_if_any(part) or [part]]
        return parts

    def _run_parts(self, batch: MicroBatch, whole: Chunk, parts: list[Chunk]) -> list[ChunkResult] | Setback:
        weigher = SplitWeigher(self._weigher, whole)
        verdict = self._check.verdict(batch, parts, weigher.for_trial())
        if isinstance(verdict, Setback):
            return verdict
        act_on(verdict, self._on_inexact, self._notices)
        passes = self._passes_for(parts)
        if weigher.needs_total:
            # A rank's gradient can't be rescaled once it is mixed with others, so the chunks' total must come first.
            counts = self._attempts.dry_run(batch, parts, passes, lambda *ran: _count(weigher, *ran))
            if isinstance(counts, Setback):
                return counts
            weigher = weigher.corrected(sum(counts))
        return self._attempts.run(batch, parts, passes, weigher.weigh)

    def _passes_for(self, parts: list[Chunk]) -> int:
        """As many as the rank with the most parts has."""
        most, negated_fewest, shares = self._control.max([len(parts), -len(parts), self._attempts.may_share_counts])
        if shares and most > -negated_fewest:
            self._notices.warn_once("repeated_chunk", _COUNTED_TWICE)
        return int(most)


def _count(weigher: SplitWeigher, chunk: Chunk, forward: Forward) -> float:
    return 0.0 if forward.loss is None else weigher.weigh(chunk, forward.output, forward.loss).count


def _failure(whole: Chunk | None, setback: Setback) -> MemoryFailure | None:
    """Only a rank that ran out of memory itself reports an event."""
    if whole is None or not setback.ran_out_here:
        return None
    return MemoryFailure(setback.phase, setback.abandoned.error, shapes(whole.data), recovered=False)


def _dropped(whole: Chunk | None, setback: Setback, failure: MemoryFailure | None) -> MicroBatchResult:
    samples = whole.samples if whole else 0
    chunks = [ChunkResult(Forward(None, None), None, samples, NO_WEIGHT)] if setback.returned_none else []
    return MicroBatchResult(samples, chunks, failure, abandoned=setback.ran_out)
