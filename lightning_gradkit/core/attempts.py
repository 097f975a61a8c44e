"""Passes that may run out of memory, and leave no trace in the model if they do."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gradkit.batches.marks import TensorMarks
from lightning_gradkit.batches.trees import spare_copy
from lightning_gradkit.batches.weighing import Chunk
from lightning_gradkit.core.accumulator import Accumulator
from lightning_gradkit.core.backend import Backend
from lightning_gradkit.core.batch import ChunkResult, MicroBatch
from lightning_gradkit.core.runner import ChunkRunner, Weigh
from lightning_gradkit.core.timer import Phase
from lightning_gradkit.distributed.sync import GradSync
from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.model.snapshots import ModuleState, Snapshot
from lightning_gradkit.ops.gradients import scale_all_
from lightning_gradkit.ops.graph import FinishWatch
from lightning_gradkit.ops.memory import emptied, is_out_of_memory, release_memory
from lightning_gradkit.utils.patches import Patches


@dataclass(frozen=True)
class FailedAttempt:
    """A pass that ran out of memory.

    Attributes:
        chunk: The chunk, as it was before the pass.
        phase: Where it failed.
        error: The error, without the activations that it held.
        finished: How often each parameter had been given its gradient. That happens whole or not at all.
        changed_its_input: Whether the pass wrote into the chunk's tensors.
    """

    chunk: Chunk
    phase: Phase
    error: BaseException
    finished: Counter[Tensor]
    changed_its_input: bool


class FirstFailure(NamedTuple):
    """It outlives its batch, and so holds none of it."""

    phase: Phase
    error: BaseException


class KeptInput:
    """A chunk as it was before a pass, which may edit the batch's containers or write into its tensors."""

    def __init__(self, chunk: Chunk) -> None:
        self._chunk = Chunk(spare_copy(chunk.data), chunk.samples, chunk.count)
        self._marks = TensorMarks(chunk.data)

    @property
    def was_changed(self) -> bool:
        return self._marks.were_written

    def restored(self) -> Chunk:
        """Call it only once the pass is over."""
        self._marks.restore_flags()
        return self._chunk


class Attempts:
    """Tries passes for one micro-batch at a time.

    Args:
        chunks: Runs a pass.
        backend: The framework.
        accumulator: Knows whether `.grad` holds earlier micro-batches.
        sync: The reducer.
        patches: Where hooks are registered.
        keeps_input: Whether a failed chunk will be needed again.

    Attributes:
        first_failure: The micro-batch's first failed attempt.
        touched: Whether any of its gradient has reached `.grad`.
    """

    def __init__(
        self,
        chunks: ChunkRunner,
        backend: Backend,
        accumulator: Accumulator,
        sync: GradSync,
        patches: Patches,
        *,
        keeps_input: bool,
    ) -> None:
        self._chunks, self._backend, self._accumulator, self._sync = chunks, backend, accumulator, sync
        self._keeps_input = keeps_input
        self._state, self._watch = ModuleState(backend.model, backend.room), FinishWatch()
        patches.callback(self._watch.close)
        self._before_batch: Snapshot | None = None
        self._failed_lately = False
        self._first_input: KeptInput | None = None
        self.first_failure: FirstFailure | None = None
        self.touched = False

    @property
    def finished(self) -> Counter[Tensor]:
        """How often the latest pass has given each parameter its gradient."""
        return Counter(self._watch.finished)

    def begin(self) -> None:
        self._failed_lately = self.first_failure is not None
        self.first_failure, self.touched, self._before_batch = None, False, None
        self._first_input = None
        # A retry must start from the buffers that the ranks have just shared, not from this rank's older ones.
        self._sync.begin(self._snapshot_batch)

    def run(self, batch: MicroBatch, chunk: Chunk, weigh: Weigh, *, synced: bool) -> ChunkResult | FailedAttempt:
        self._watch.clear()
        before = None if synced else self._state.snapshot()
        kept = KeptInput(chunk) if self._keeps_input else None
        self._first_input = kept if synced and self._sync.sends_early else self._first_input
        # Where a failure just has all gradients cleared, the healthy pass is spared a hook on every parameter.
        watched = not synced or self._sync.sends_early or self._accumulator.holds_gradient
        before_backward = self._watch_parameters if watched else self._watch.clear
        try:
            result = self._chunks.run(batch, chunk, weigh, synced=synced, before_backward=before_backward)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            cause = emptied(error)
        else:
            self.touched |= bool(result.weight.count)
            return result
        # Only out here, past the `except` block, are the failed attempt's activations free.
        aborted = self._backend.abort()
        if aborted.phase is Phase.FORWARD:
            self._watch.clear()  # a backward pass of `training_step`'s own gives no parameter its gradient
        changed = kept is not None and kept.was_changed
        failure = FailedAttempt(kept.restored() if kept else chunk, aborted.phase, cause, self.finished, changed)
        self.touched |= bool(failure.finished) or (aborted.phase is Phase.BACKWARD and not watched)
        with self._sync.abort(cause) if synced else nullcontext():
            release_memory(self._backend.device, thorough=self._failed_lately or self.first_failure is not None)
            if not aborted.stepped and (snapshot := before or self._before_batch) is not None:
                snapshot.restore()
            self._chunks.end_forward(chunk.samples if chunk.count is None else chunk.count)
        self.first_failure = self.first_failure or FirstFailure(failure.phase, cause)
        return failure

    def take_input(self) -> KeptInput | None:
        """What the micro-batch's first pass was given, if that was kept. It is held no longer."""
        kept, self._first_input = self._first_input, None
        return kept

    def clear_gradients(self) -> None:
        """Start the micro-batch clean. Only for a window that holds nothing else."""
        self._backend.clear_gradients()
        self._sync.forget_gradients()
        self.touched = False

    def scale_gradients(self, factor: float) -> None:
        with torch.no_grad():
            scale_all_([parameter.grad for parameter in set(parameters_of(self._backend.optimizers[0]))], factor)

    def roll_back(self, *, after_error: bool) -> None:
        """Put buffers and metrics back to where they were before the micro-batch."""
        if after_error:
            self.touched |= self._backend.abort().phase is Phase.BACKWARD
        if self._before_batch is not None:
            self._before_batch.restore()

    def _snapshot_batch(self) -> None:
        self._before_batch = self._state.snapshot()

    def _watch_parameters(self) -> None:
        self._watch.clear()
        # Only now, since the forward pass may have built or unfrozen parameters.
        self._watch.watch(parameters_of(self._backend.optimizers[0]))
