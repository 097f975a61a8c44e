"""Surviving a lack of memory in manual optimisation on several ranks.

The whole of `training_step` is one attempt. The ranks agree before each optimizer or scheduler step, so
that all take it or none does. After a failure, all skip the rest of the batch.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_gradkit.batches.trees import shapes
from lightning_gradkit.batches.weighing import Weigher, Weight
from lightning_gradkit.core.batch import ChunkResult, MemoryFailure, MicroBatch, MicroBatchResult
from lightning_gradkit.core.runner import MicroBatchRunner
from lightning_gradkit.core.timer import Phase
from lightning_gradkit.distributed.armed_reducer import ArmedReducer
from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.distributed.draws import SharedDraws
from lightning_gradkit.distributed.lockstep import Abandoned, Lockstep, Outcome, StoppedError
from lightning_gradkit.distributed.rollback import Rollback
from lightning_gradkit.model.snapshots import ModuleState, Snapshot
from lightning_gradkit.ops.memory import is_out_of_memory, release_memory
from lightning_gradkit.trainer.deferred_logs import DeferredLogs
from lightning_gradkit.trainer.held_values import SyncedValues
from lightning_gradkit.trainer.manual_backend import ManualBackend
from lightning_gradkit.trainer.scheduler_steps import wrap_scheduler_step
from lightning_gradkit.trainer.seams import wrap_seam
from lightning_gradkit.utils.patches import Patches


class ManualLockstepRunner(MicroBatchRunner):
    """Buffers and metrics go back to the latest step, and nothing that an abandoned batch has logged counts.

    Args:
        trainer: The Trainer.
        backend: Its backend.
        weigher: Counts a batch's samples.
        control: The ranks.
        lockstep: Ends a batch on all ranks.
        rollback: Resets a sharded model.
        reducer: Resets DDP's reducer.
    """

    def __init__(
        self,
        trainer: Trainer,
        backend: ManualBackend,
        weigher: Weigher,
        control: ControlGroup,
        lockstep: Lockstep,
        rollback: Rollback,
        reducer: ArmedReducer,
    ) -> None:
        self._trainer, self._backend, self._weigher, self._control = trainer, backend, weigher, control
        self._lockstep, self._rollback, self._reducer = lockstep, rollback, reducer
        self._state, self._logs = ModuleState(backend.model, backend.room), DeferredLogs()
        self._draws = SharedDraws(backend.model, control)
        self._held_values = SyncedValues(trainer)
        self._before: Snapshot | None = None

    @torch.enable_grad()
    def run(self, batch: MicroBatch) -> MicroBatchResult:
        whole = self._weigher.whole(batch.data)
        self._reducer.rebuild_buckets()
        self._before = self._state.snapshot()
        self._draws.before_pass()
        with Patches() as patches, self._logs.holding() as calls, self._held_values:
            self._wrap_steps(patches)
            outcome = self._lockstep.run(partial(self._backend.forward, batch, batch.data, synced=True))
        before, self._before = self._before, None
        if not isinstance(outcome, Abandoned):
            self._logs.release(calls, local_only=False)
            return MicroBatchResult(whole.samples, [ChunkResult(outcome, None, whole.samples, Weight(1.0, 1.0))])
        outcome.raise_fault()
        phase = self._roll_back()
        before.restore()
        self._draws.realign(outcome)
        if outcome.own is not Outcome.OUT_OF_MEMORY:
            return MicroBatchResult(whole.samples, abandoned=True)
        release_memory(self._backend.device, thorough=False)
        return MicroBatchResult(whole.samples, failure=MemoryFailure(phase, outcome.error, shapes(batch.data), False))

    def _roll_back(self) -> Phase:
        """Gradients from earlier batches stay, unless a backward pass has begun on some rank."""
        any_ran_backward = self._control.any(self._backend.ran_backward)
        phase = self._backend.abort().phase
        self._reducer.reset(after_backward=any_ran_backward)
        if not any_ran_backward:
            self._rollback.set_aside()
        self._rollback.roll_back()
        if any_ran_backward:
            self._backend.clear_gradients()
        return phase

    def _wrap_steps(self, patches: Patches) -> None:
        wrap_seam(patches, self._trainer, "log", self._logs.intercept)
        wrap_seam(patches, self._trainer, "log", self._held_values.note)
        wrap_seam(patches, self._trainer, "read_logs", self._held_values.read)
        wrap_seam(patches, self._trainer, "backward", self._backward)
        wrap_seam(patches, self._trainer, "optimizer_step", self._optimizer_step)
        for config in self._trainer.lr_scheduler_configs:
            wrap_scheduler_step(patches, config.scheduler, self._scheduler_step)

    def _backward(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        if self._reducer.may_rebuild:
            with self._lockstep.between_sections():
                self._reducer.rebuild_buckets()
        return original(*args, **kwargs)

    def _optimizer_step(
        self,
        original: Callable[..., object],
        optimizer: Optimizer,
        model: Any,
        closure: Callable[[], object],
        **kwargs: Any,
    ) -> object:
        with ExitStack() as agreed:
            output = original(optimizer, model=model, closure=partial(self._closure, closure, agreed), **kwargs)
            # What a step has been taken on stands.
            self._before = self._state.snapshot()
        return output

    def _closure(self, closure: Callable[[], object], agreed: ExitStack) -> object:
        """The closure is part of the attempt. What the step does after it, all ranks do."""
        agreed.close()
        try:
            loss = closure()
        except Exception as error:
            if is_out_of_memory(error) or not self._lockstep.stopped:
                raise
            raise StoppedError from error  # so that weights which the optimizer has moved are put back
        agreed.enter_context(self._lockstep.between_sections())
        return loss

    def _scheduler_step(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        with self._lockstep.between_sections():
            return original(*args, **kwargs)
