"""Runners that survive a lack of memory, by dropping the micro-batch or by splitting it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_gradkit.batches.split_weighing import SplitWeigher
from lightning_gradkit.batches.splitting import CannotSplitError, Splitter
from lightning_gradkit.batches.trees import shapes
from lightning_gradkit.batches.weighing import Chunk, Weigher, Weight
from lightning_gradkit.core.accumulator import Accumulator
from lightning_gradkit.core.attempts import Attempts, FailedAttempt
from lightning_gradkit.core.batch import ChunkResult, MemoryFailure, MicroBatch, MicroBatchResult
from lightning_gradkit.core.dry_runs import DryRuns, InexactSplitError
from lightning_gradkit.core.runner import ChunkRunner, MicroBatchRunner
from lightning_gradkit.core.timer import Phase
from lightning_gradkit.distributed.lockstep import StoppedError
from lightning_gradkit.distributed.sync import GradSync
from lightning_gradkit.ops.graph import preserve_grads
from lightning_gradkit.ops.memory import may_be_another_fault

# What a model raises when a chunk breaks an assumption that holds for a whole batch, such as its padded width.
SHAPE_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError, ZeroDivisionError)
_LEFT_PARTIAL = "reentrant checkpointing left a shared parameter with part of its gradient"
CHANGES_ITS_INPUT = "`training_step` changes the batch's tensors in place, so it can't be run again"


class SkippingRunner(MicroBatchRunner):
    """Drops a micro-batch that does not fit."""

    def __init__(self, chunks: ChunkRunner, attempts: Attempts, weigher: Weigher, sync: GradSync) -> None:
        self._chunks, self._attempts, self._weigher, self._sync = chunks, attempts, weigher, sync

    @torch.enable_grad()
    def run(self, batch: MicroBatch) -> MicroBatchResult:
        self._attempts.begin()
        if not batch.arguments:
            self._chunks.skip_forward()
            return MicroBatchResult()
        return self._run(batch, self._weigher.whole(batch.data))

    def _run(self, batch: MicroBatch, whole: Chunk) -> MicroBatchResult:
        outcome = self._attempts.run(batch, whole, self._weigher.weigh, synced=True)
        if isinstance(outcome, FailedAttempt):
            return self._recover(batch, outcome)
        return MicroBatchResult(whole.samples, [outcome], has_reduced=self._sync.has_reduced)

    def _recover(self, batch: MicroBatch, failure: FailedAttempt) -> MicroBatchResult:
        return self._dropped(failure.chunk)

    def _dropped(self, whole: Chunk, reason: str | None = None, stop: str | None = None) -> MicroBatchResult:
        failure = replace(self._failure(whole, recovered=False), reason=reason, stop=stop)
        return MicroBatchResult(whole.samples, (), failure, self._attempts.touched, self._sync.has_reduced)

    def _failure(self, whole: Chunk, *, recovered: bool) -> MemoryFailure:
        first = self._attempts.first_failure
        phase, error = (first.phase, first.error) if first else (Phase.FORWARD, None)
        return MemoryFailure(phase, error, shapes(whole.data), recovered)


class SplittingRunner(SkippingRunner):
    """Halves a micro-batch until its chunks fit, on this rank alone, and drops it only if that can't be done.

    After a failure in backward, some parameters have their whole gradient already, and it may have
    reached other ranks. The chunks then complete just the rest.
    """

    def __init__(
        self,
        chunks: ChunkRunner,
        attempts: Attempts,
        weigher: Weigher,
        sync: GradSync,
        accumulator: Accumulator,
        splitter: Splitter,
        dry_runs: DryRuns,
        remedies: Sequence[Callable[[], bool]] = (),
    ) -> None:
        super().__init__(chunks, attempts, weigher, sync)
        self._accumulator, self._splitter, self._dry_runs = accumulator, splitter, dry_runs
        self._remedies = remedies

    def _run(self, batch: MicroBatch, whole: Chunk) -> MicroBatchResult:
        self._splitter.begin_batch()
        if parts := self._splitter.parts_up_front(whole):
            self._chunks.skip_forward(whole.samples if whole.count is None else whole.count)
            return self._split(batch, whole, parts, Counter())
        return super()._run(batch, whole)

    def _recover(
        self, batch: MicroBatch, failure: FailedAttempt, done: Counter[Tensor] | None = None
    ) -> MicroBatchResult:
        # A chunk would be stopped at the same collective.
        if self._sync.is_stuck or isinstance(failure.error, StoppedError):
            return self._dropped(failure.chunk)
        done = Counter({**failure.finished, **(done or {})})
        if self._starts_clean:
            self._attempts.clear_gradients()
            done = Counter()
        if not failure.changed_its_input and any(remedy() for remedy in self._remedies):
            return self._run_whole_again(batch, failure.chunk, done)
        try:
            parts = self._parts_of(failure)
        except CannotSplitError as obstacle:
            return self._given_up(failure.chunk, obstacle, failure.error)
        return self._split(batch, failure.chunk, parts, done)

    def _run_whole_again(self, batch: MicroBatch, whole: Chunk, done: Counter[Tensor]) -> MicroBatchResult:
        with preserve_grads(list(done)):
            outcome = self._attempts.run(batch, whole, self._weigher.weigh, synced=False)
        if isinstance(outcome, FailedAttempt):
            return self._recover(batch, outcome, done)
        if self._is_left_partial(done):
            self._attempts.roll_back(after_error=False)
            return self._dropped(whole, _LEFT_PARTIAL)
        failure = self._failure(whole, recovered=True)
        return MicroBatchResult(whole.samples, [outcome], failure, has_reduced=self._sync.has_reduced)

    def _is_left_partial(self, done: Counter[Tensor]) -> bool:
        """Whether the latest pass shows that a parameter in `done` had only some of its gradient."""
        return any(times > done[p] for p, times in self._attempts.finished.items() if p in done)

    @property
    def _starts_clean(self) -> bool:
        """Whether nothing but this micro-batch, on this rank, has gone into `.grad`."""
        return not self._accumulator.holds_gradient and not self._sync.has_reduced

    def _split(self, batch: MicroBatch, whole: Chunk, parts: list[Chunk], done: Counter[Tensor]) -> MicroBatchResult:
        try:
            results = self._weigh_and_run(batch, whole, parts, done)
        except CannotSplitError as obstacle:
            self._attempts.roll_back(after_error=False)
            return self._given_up(whole, obstacle, obstacle.__cause__ or obstacle.__context__)
        except SHAPE_ERRORS as error:
            self._attempts.roll_back(after_error=True)
            if self._attempts.first_failure is None:  # cut up front, so the whole batch may have the same fault
                self._dry_runs.raise_if_faulty(batch, whole)
            return self._dropped(whole, fails_on_part(f"{type(error).__name__}: {str(error)[:300]}"))
        self._splitter.note_recovery()
        failure = self._failure(whole, recovered=True) if self._attempts.first_failure else None
        return MicroBatchResult(whole.samples, results, failure, has_reduced=self._sync.has_reduced)

    def _given_up(self, whole: Chunk, obstacle: CannotSplitError, last: BaseException | None) -> MicroBatchResult:
        dropped = self._dropped(whole)
        assert dropped.failure is not None
        return replace(dropped, failure=not_split(dropped.failure, obstacle, last))

    def _weigh_and_run(
        self, batch: MicroBatch, whole: Chunk, parts: list[Chunk], done: Counter[Tensor]
    ) -> list[ChunkResult]:
        weigher = SplitWeigher(self._weigher, whole)
        self._dry_runs.check(batch, parts, weigher.for_trial())
        if weigher.needs_total and not self._starts_clean:
            # The chunks' gradient can't be rescaled once it is mixed with others, so their total must come first.
            weigher = weigher.corrected(self._dry_runs.total_weight(batch, parts, weigher))
        results = self._run_parts(batch, parts, weigher, done)
        excess = weigher.excess(sum(result.weight.count for result in results))
        if excess == 1 or not self._starts_clean:
            return results
        self._attempts.scale_gradients(1 / excess)
        batch.status.rescale(1 / excess)
        return [replace(r, weight=Weight(r.weight.count / excess, r.weight.factor / excess)) for r in results]

    def _run_parts(
        self, batch: MicroBatch, parts: list[Chunk], weigher: SplitWeigher, done: Counter[Tensor]
    ) -> list[ChunkResult]:
        """Add the parts' gradients to all parameters but those in `done`, which have theirs."""
        results = []
        for part in parts:
            if smaller := self._splitter.parts_up_front(part):
                results += self._run_parts(batch, smaller, weigher, done)
                continue
            with preserve_grads(list(done)):
                outcome = self._attempts.run(batch, part, weigher.weigh, synced=False)
            if isinstance(outcome, FailedAttempt):
                smaller = self._parts_of(outcome)
                self._dry_runs.check(batch, smaller, weigher.for_trial())
                results += self._run_parts(batch, smaller, weigher, Counter({**outcome.finished, **done}))
            elif self._is_left_partial(done):
                raise CannotSplitError(_LEFT_PARTIAL)
            else:
                self._dry_runs.check_backward()
                results.append(replace(outcome, data=part.data))
        return results

    def _parts_of(self, failure: FailedAttempt) -> list[Chunk]:
        if failure.changed_its_input:
            raise CannotSplitError(CHANGES_ITS_INPUT)
        self._splitter.note_failure(failure.chunk)
        try:
            return self._splitter.parts(failure.chunk)
        except CannotSplitError as obstacle:
            raise obstacle from failure.error


def not_split(failure: MemoryFailure, obstacle: CannotSplitError, last: BaseException | None) -> MemoryFailure:
    """The failure of a batch that splitting did not save. `last` is the error of its smallest chunk."""
    failure = replace(failure, reason=str(obstacle))
    if isinstance(obstacle, InexactSplitError):
        stop = f"OOMSplit stops the run: a batch ran out of memory, but {obstacle}. Use smaller batches."
        return replace(failure, stop=stop)
    if last is not None and may_be_another_fault(last):
        stop = f"The run ends because a rank raised this for its smallest chunk too: {str(last)[:300]}"
        return replace(failure, error=last, stop=stop, is_other_fault=True)
    return failure


def fails_on_part(error: str) -> str:
    remedy = "If the part is at fault, pass a `splitter` that makes valid batches"
    return f"`training_step` or its backward pass fails on a part of it, with {error}. {remedy}"
