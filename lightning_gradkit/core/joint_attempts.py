"""Passes that all ranks run together, and that leave no trace on any rank if one of them fails."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import TypeVar

from torch import Tensor
from typing_extensions import override

from lightning_gradkit.batches.trees import cloned, mapped
from lightning_gradkit.batches.weighing import Chunk, Weight
from lightning_gradkit.core.accumulator import Accumulator
from lightning_gradkit.core.backend import Backend
from lightning_gradkit.core.batch import ChunkResult, Forward, MicroBatch, MicroBatchResult
from lightning_gradkit.core.dry_runs import without_trace
from lightning_gradkit.core.runner import ChunkRunner, Weigh
from lightning_gradkit.core.timer import Phase
from lightning_gradkit.distributed.draws import SharedDraws
from lightning_gradkit.distributed.lockstep import Abandoned, Lockstep, Outcome, WithdrawalError
from lightning_gradkit.distributed.rollback import Rollback
from lightning_gradkit.distributed.routes import Routes
from lightning_gradkit.distributed.sync import GradSync, RankStatus
from lightning_gradkit.model.snapshots import ModuleState
from lightning_gradkit.ops.cuda_graphs import lasting, lasting_gradients
from lightning_gradkit.ops.memory import release_memory

T = TypeVar("T")


@dataclass(frozen=True)
class Setback:
    """An attempt that all ranks gave up.

    Attributes:
        abandoned: How it ended on each rank.
        phase: Where it ended on this one.
        chunk: The chunk that this rank was running.
    """

    abandoned: Abandoned
    phase: Phase
    chunk: Chunk | None

    @property
    def returned_none(self) -> bool:
        """Whether `training_step` did so on this rank."""
        return isinstance(error := self.abandoned.error, _NoLossError) and error.returned_none

    @property
    def ran_out_here(self) -> bool:
        return self.abandoned.own is Outcome.OUT_OF_MEMORY

    @property
    def ran_out(self) -> bool:
        """Whether memory ran out on any rank."""
        return Outcome.OUT_OF_MEMORY in self.abandoned.outcomes


class _NoLossError(WithdrawalError):
    def __init__(self, *, returned_none: bool) -> None:
        self.returned_none = returned_none


class _JointChunks(ChunkRunner):
    """Opens the window, which runs the user's hooks, on all ranks or on none.

    Attributes:
        may_share_counts: Whether any `training_step` has exchanged a few numbers, as DETR's does for its loss.
        is_split: Whether the passes are over parts of a batch, which may use other layers than the whole does.
            Each comparison of the ranks' layers is an exchange, so whole batches go without.
    """

    def __init__(self, backend: Backend, accumulator: Accumulator, sync: GradSync, lockstep: Lockstep) -> None:
        super().__init__(backend, accumulator, sync, drops_stand_ins=True)
        self._lockstep, self._routes = lockstep, Routes.of(backend.model)
        self._is_due = self.may_share_counts = self.is_split = False

    def begin(self) -> None:
        self._is_due = True

    @override
    def forward(self, batch: MicroBatch, data: object, *, synced: bool) -> Forward:
        before = self._lockstep.small_collectives
        with self._routes.through_units(self._lockstep.meet_at) if self.is_split else nullcontext():
            forward = super().forward(batch, data, synced=synced)
        self.may_share_counts |= self._lockstep.small_collectives > before
        return forward

    @override
    def _backward(self, forward: Forward, loss: Tensor, weight: Weight, *, synced: bool) -> None:
        with self._routes.through_reductions(self._lockstep.meet_at) if self.is_split else nullcontext():
            super()._backward(forward, loss, weight, synced=synced)

    @override
    def _usable_loss(self, forward: Forward) -> Tensor | None:
        loss = super()._usable_loss(forward)
        # The other ranks may be waiting for this one, in their forward pass or in their backward pass.
        if loss is None and self._sync.world_size > 1:
            raise _NoLossError(returned_none=forward.output is None)
        return loss

    @override
    def end_forward(self, count: float | None) -> None:
        if self._is_due:
            with nullcontext() if self._accumulator.prepares_alone else self._lockstep.between_sections():
                self._is_due = False
                self._accumulator.prepare_backward(count)


class JointAttempts:
    """Tries a micro-batch, whole or in parts. Every rank must make the same calls.

    Args:
        backend: The framework.
        accumulator: Weighs the loss for its window.
        sync: The reducer.
        lockstep: Ends an attempt on all ranks.
        rollback: Keeps the window's gradient out of an attempt.
        draws: Keeps shared generators in step.

    Attributes:
        statuses: Every rank's status, if the micro-batch has come through whole at its first attempt.
    """

    def __init__(
        self,
        backend: Backend,
        accumulator: Accumulator,
        sync: GradSync,
        lockstep: Lockstep,
        rollback: Rollback,
        draws: SharedDraws,
    ) -> None:
        self._backend, self._sync, self._lockstep, self._rollback = backend, sync, lockstep, rollback
        self._accumulator, self._draws = accumulator, draws
        self._chunks = _JointChunks(backend, accumulator, sync, lockstep)
        self._state = ModuleState(backend.model, backend.room)
        self._running: Chunk | None = None
        self._setbacks = 0
        self.statuses: Sequence[RankStatus] = ()

    @property
    def may_share_counts(self) -> bool:
        return self._chunks.may_share_counts

    def begin(self) -> None:
        self._sync.begin(lambda: None)
        self._sync.skip_forward()
        self._chunks.begin()
        self._setbacks, self.statuses = 0, ()

    def end(self, count: float | None) -> None:
        """Close the micro-batch. `count` stands for its weight if it never came through its forward pass."""
        self._chunks.end_forward(count)
        self._sync.end_forward()

    def run(self, batch: MicroBatch, parts: Sequence[Chunk], passes: int, weigh: Weigh) -> list[ChunkResult] | Setback:
        """Add the parts' gradients in so many passes. A rank with fewer parts repeats one at no weight."""

        def work() -> list[ChunkResult]:
            if batch.is_filler:  # In a window that is run again, the other ranks may have data for it.
                self._chunks.end_forward(None)
                return []
            if not parts:
                raise WithdrawalError
            if passes == 1:
                return [self._pass(batch, parts[0], weigh)]
            results = [self._part(batch, part, weigh) for part in parts]
            for _ in range(passes - len(parts)):
                before = self._state.snapshot()
                self._part(batch, _smallest(parts), lambda *_: Weight(0.0, 0.0))
                before.restore()
            return results

        outcome = self._attempt(batch, work, self._status_of, is_split=passes > 1)
        if not isinstance(outcome, Setback):
            self._rollback.commit()
            if passes == 1 and not self._setbacks:
                self.statuses = self._lockstep.statuses
        return outcome

    def dry_run(
        self,
        batch: MicroBatch,
        parts: Sequence[Chunk],
        passes: int,
        read: Callable[[Chunk, Forward], T],
        around: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> list[T] | Setback:
        """What `read` makes of each part's forward pass. The model and the random state stay as they were."""

        def work() -> list[T]:
            with without_trace(self._backend), around():
                padded = [*parts, *[_smallest(parts)] * (passes - len(parts))]
                return [read(part, self._forward(batch, part)) for part in padded][: len(parts)]

        outcome = self._attempt(batch, work, lambda _: RankStatus(), is_split=True)
        if not isinstance(outcome, Setback):
            self._roll_back()  # A sharded model is still waiting for the backward pass.
        return outcome

    def _status_of(self, chunks: list[ChunkResult]) -> RankStatus:
        return self._accumulator.status_with(MicroBatchResult(sum(chunk.samples for chunk in chunks), chunks))

    def _attempt(
        self, batch: MicroBatch, work: Callable[[], T], status_of: Callable[[T], RankStatus], *, is_split: bool
    ) -> T | Setback:
        self._chunks.is_split = is_split
        self._draws.before_pass()
        if not batch.opens_window:
            self._rollback.set_aside()
        before = self._state.snapshot()
        with self._sync.joint_passes():
            outcome = self._lockstep.run(work, status_of)
        running, self._running = self._running, None
        if not isinstance(outcome, Abandoned):
            return outcome
        setback = Setback(outcome, self._backend.abort().phase, running)
        self._roll_back()
        before.restore()
        if setback.ran_out_here:
            release_memory(self._backend.device, thorough=self._setbacks > 0)
        self._draws.realign(outcome)
        self._setbacks += 1
        return setback

    def _roll_back(self) -> None:
        self._rollback.roll_back()
        self._sync.forget_gradients()

    def _forward(self, batch: MicroBatch, part: Chunk) -> Forward:
        self._running = part
        return self._chunks.forward(batch, _copy(part).data, synced=True)

    def _pass(self, batch: MicroBatch, chunk: Chunk, weigh: Weigh) -> ChunkResult:
        self._running = chunk
        return self._chunks.run(batch, chunk, weigh, synced=True)

    def _part(self, batch: MicroBatch, part: Chunk, weigh: Weigh) -> ChunkResult:
        """A pass that another follows, so that it must keep neither its graph nor memory that the next one uses."""
        with lasting_gradients(self._backend.model.parameters):
            result = self._pass(batch, _copy(part), weigh)
        output = mapped(result.forward.output, lambda leaf: lasting(leaf) if isinstance(leaf, Tensor) else leaf)
        loss = None if result.loss is None else lasting(result.loss)
        return replace(result, forward=Forward(output, None, result.forward.logs), loss=loss, data=part.data)


def _smallest(parts: Sequence[Chunk]) -> Chunk:
    return min(parts, key=lambda part: part.samples)


def _copy(chunk: Chunk) -> Chunk:
    """`training_step` may write into its batch, and the chunk may be needed again."""
    return replace(chunk, data=cloned(chunk.data))
