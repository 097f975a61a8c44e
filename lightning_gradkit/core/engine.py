"""The order of a training step. `micro_batch` and `process_gradients` are the whole of it.

The engine does not own the loop. A loop calls, for each batch:

    begin_batch, micro_batch, and if the window closes: begin_step, process_gradients,
    the optimizer's own step unless it is skipped, end_step; and last end_batch
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradkit.core.accumulator import Accumulator
from lightning_gradkit.core.backend import Backend
from lightning_gradkit.core.batch import MicroBatch, MicroBatchResult
from lightning_gradkit.core.drops import DropLog
from lightning_gradkit.core.recorder import Recorder
from lightning_gradkit.core.records import SkipReason, StepRecord
from lightning_gradkit.core.repair import RepairingStage, Rerun
from lightning_gradkit.core.runner import MicroBatchRunner
from lightning_gradkit.core.stage import Hooks, Stage
from lightning_gradkit.core.state import RunState
from lightning_gradkit.core.step import Step
from lightning_gradkit.core.timer import Phase, Timer
from lightning_gradkit.distributed.sync import GradSync, RankStatus
from lightning_gradkit.ops.graph import zero_backward


class Engine:
    """Lives for one run.

    Args:
        backend: The framework.
        state: What outlives the run.
        stages: In the order in which they are to be called.
        accumulator: Owns the window.
        runner: Runs a micro-batch.
        sync: Owns the reducer.
        drops: Counts and caps what is given up.
        timer: Times the phases.
        modifies_training: Whether any stage may change the run. If none does, neither does the engine.

    Attributes:
        batch: The running micro-batch.
    """

    def __init__(
        self,
        backend: Backend,
        state: RunState,
        stages: Sequence[Stage],
        accumulator: Accumulator,
        runner: MicroBatchRunner,
        sync: GradSync,
        drops: DropLog,
        timer: Timer,
        *,
        modifies_training: bool,
    ) -> None:
        self._backend, self._state, self._hooks = backend, state, Hooks(stages)
        self._accumulator, self._runner, self._sync, self._drops = accumulator, runner, sync, drops
        self._timer, self._recorder = timer, Recorder(backend, state.stats, stages)
        self.modifies_training = modifies_training
        self._clipping_rules = len(self._hooks.clip)
        self._repairer = next((each for each in stages if isinstance(each, RepairingStage) and each.repairs), None)
        self.batch: MicroBatch | None = None
        self._records: list[StepRecord] = []
        self._lacks_pass = False

    def micro_batch(self, batch: MicroBatch) -> tuple[MicroBatchResult, RankStatus]:
        """Add a micro-batch to the window. Returns how it went on this rank, and on all."""
        while True:
            self._accumulator.enter(batch)
            result = self._runner.run(batch)  # forward, backward, and for lack of memory split and retry
            status = self._accumulator.add(batch, result)
            agreement = self._sync.reconcile(status, result.statuses)
            if not self._runner.starts_over(batch, agreement.totals):
                break
        self._lacks_pass = self.modifies_training and bool(agreement.totals.dropped or batch.is_filler)
        dropped = self._accumulator.agree(result, agreement)
        self._drops.record(batch, result, agreement.totals, dropped)
        return result, agreement.totals

    def process_gradients(self, step: Step) -> None:
        """Make `.grad` what the optimizer should get, or set the step's `skip_reason`."""
        step.add_evaluation(self._backend.gradients(step.optimizer))
        self._complete(step)
        if rerun := self._repair(step):  # the window again, without its bad samples
            self._run_again(step, rerun)
            self._complete(step)
        if step.skip_reason:
            return
        if step.has_gradients:
            with torch.no_grad():
                self._measure(step)
                self._check(step)  # may skip the step
                self._clip(step)
        self._backend.clip(step)  # the framework's own clipping
        if step.has_gradients and not step.skip_reason:
            self._finalize(step)

    def begin_batch(self, batch: MicroBatch) -> None:
        self.batch, self._records = batch, []
        self._accumulator.begin(batch)
        for hook in self._hooks.before_forward:
            hook(batch)
        self._timer.switch(Phase.FORWARD)

    def backward(self, loss: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        """Every backward pass goes through here, whether the runner starts it or the user's code."""
        if self.batch is None:
            return run(loss)
        share = self._accumulator.share_of(loss)
        if share:
            for hook in self._hooks.before_backward:
                hook(self.batch, loss)
        interrupted = self._timer.switch(Phase.BACKWARD)
        try:
            with nullcontext() if share else zero_backward(loss):
                result = run(loss if share == 1 else loss * share)
        finally:
            self._timer.switch(interrupted)
        for hook in self._hooks.after_backward:
            hook(self.batch)
        return result

    def begin_step(self, optimizer: Optimizer) -> Step:
        optimizers, progress = self._backend.optimizers, self._backend.progress
        index = next((i for i, each in enumerate(optimizers) if each is optimizer), len(optimizers))
        suffix = f"/opt{index}" if len(optimizers) > 1 else ""
        record = StepRecord(progress.global_step, progress.log_step, suffix, progress.logs_now)
        step = Step(optimizer, index, record, self._accumulator.preview, self._backend.room)
        for hook in self._hooks.begin_step:
            hook(step)
        return step

    def begin_evaluation(self) -> None:
        """The optimizer has called its closure."""
        self._timer.switch(Phase.FORWARD)

    def end_evaluation(self, step: Step, loss: object) -> object:
        """Returns the loss that the closure should give the optimizer. A step with no data is skipped here."""
        self._timer.switch(Phase.GRADIENTS)
        if self._accumulator.promises_mean or self._lacks_pass:
            self._backend.finish_reduction(step.optimizer)
        return self._accumulator.window_loss(step, loss)

    def defers(self, step: Step) -> bool:
        """Whether the step only adds to its window, and so takes `defer` in place of all that follows."""
        return self._accumulator.defers(step)

    @torch.no_grad()
    def defer(self, step: Step) -> None:
        self._timer.switch(Phase.GRADIENTS)
        self._backend.finish_reduction(step.optimizer)
        step.add_evaluation(self._backend.gradients(step.optimizer))
        self._unscale(step)
        self._accumulator.absorb(step)
        if (scaling := self._backend.scaling) is not None:
            scaling.end_without_step(step.optimizer, update=False)
        self._state.stats.record_deferred_step()
        for hook in self._hooks.after_step:
            hook(step)
        self._timer.switch(Phase.FORWARD)

    def end_step(self, step: Step) -> None:
        record = step.finish()
        if not step.skip_reason:
            self._backend.room.count_step(step.optimizer_index, step.evaluations)
        self._records.append(record)
        for hook in self._hooks.after_step:
            hook(step)
        self._accumulator.end_step()
        self._recorder.add(record)
        self._timer.switch(Phase.FORWARD)

    def end_batch(self, *, ends_step: bool) -> Sequence[StepRecord]:
        """Returns the steps taken in the batch."""
        assert self.batch is not None
        batch, self.batch = self.batch, None
        if ends_step:
            self._accumulator.end_window()
        self._state.stats.record_time(self._timer.end_batch(ends_step=ends_step))
        try:
            for hook in self._hooks.after_batch:
                hook(batch, self._records)
        finally:
            self._recorder.write(with_counters=ends_step and self._backend.progress.logs_now)
        return self._records

    @property
    def has_open_window(self) -> bool:
        return not self._accumulator.is_empty

    def end_empty_window(self) -> None:
        """Close a window that holds nothing, without a step."""
        self._accumulator.end_window()
        self._drops.end_window()

    def lose_window(self) -> None:
        """Close the window without a step, and count its batches as lost."""
        self._state.keep_window(self._accumulator.state_dict())
        self._state.lose_open_batches()
        self.end_empty_window()

    def step_open_windows(self) -> None:
        """In manual optimisation, take the steps that are waiting as an epoch ends."""
        self._accumulator.step_open_windows()

    def record_missing_batch(self) -> None:
        """The loader gave None on every rank, and no micro-batch is run for it."""
        self._drops.record_missing_batch()

    def end_epoch(self) -> None:
        for hook in self._hooks.after_epoch:
            hook()

    def flush(self) -> None:
        """Bring the run's statistics up to date. This waits for the device."""
        self._recorder.flush()

    def before_save(self) -> None:
        for hook in self._hooks.before_save:
            hook()

    def before_checkpoint(self) -> None:
        self.flush()
        self._state.keep_window(self._accumulator.state_dict())
        for hook in (*self._hooks.mend_buffers, *self._hooks.before_checkpoint):
            hook()

    def end_run(self, error: BaseException | None) -> None:
        self.batch = None
        if error is None:
            self.flush()
        else:
            for each in (self.flush, *self._hooks.mend_buffers):  # a checkpoint may be saved for the error
                with suppress(RuntimeError):  # which may have left the device unable to answer
                    each()
        self._state.keep_window(self._accumulator.state_dict())
        self._state.lose_open_batches()
        self._recorder.write(with_counters=False)
        for hook in self._hooks.after_run:
            hook(error)

    def has_bad_weights(self) -> bool:
        """After an error has ended the run. Under sharding, every rank must call this."""
        return any(hook() for hook in self._hooks.has_bad_weights)

    def _complete(self, step: Step) -> None:
        """Make `.grad` the true gradient."""
        self._unscale(step)
        self._accumulator.normalize(step)
        if not step.skip_reason:
            for hook in self._hooks.before_hooks:
                hook(step)
            self._backend.before_step(step)  # the user's `on_before_optimizer_step`

    def _repair(self, step: Step) -> Rerun | None:
        if self._repairer is None or step.skip_reason or step.evaluations > 1 or not step.has_gradients:
            return None
        with torch.no_grad():
            return self._repairer.repair(step)

    def _run_again(self, step: Step, rerun: Rerun) -> None:
        if (scaling := self._backend.scaling) is not None:
            scaling.end_without_step(step.optimizer, update=False)
        self._accumulator.restart(rerun.shares)
        rerun.run(self.begin_batch)
        self._timer.switch(Phase.GRADIENTS)
        step.gradients.forget_norms()

    def _unscale(self, step: Step) -> None:
        for hook in self._hooks.before_unscale:
            hook(step)
        if (scaling := self._backend.scaling) is not None:
            with torch.no_grad():
                step.record.note(scale=scaling.scale())
                step.set_overflow(scaling.unscale(step.optimizer))

    def _measure(self, step: Step) -> None:
        if step.evaluations == 1:
            for hook in self._hooks.measure:
                hook(step)

    def _check(self, step: Step) -> None:
        for hook in self._hooks.check:
            hook(step)
        scaling = self._backend.scaling
        if scaling is None or not self.modifies_training:
            return
        # Leaving it to the optimizer spares a read, but one clipping rule could hide the overflow from the next.
        if isinstance(step.overflow, Tensor) and self._clipping_rules < 2 and self._backend.skips_on_device(step):
            return
        scaling.set_overflow(step.optimizer, step.overflowed())
        if step.overflow:
            step.skip(SkipReason.OVERFLOW)

    def _clip(self, step: Step) -> None:
        if not step.skip_reason:
            for hook in self._hooks.clip:
                hook(step)

    def _finalize(self, step: Step) -> None:
        with torch.no_grad():
            if step.evaluations == 1:
                step.note_clipping()
            for hook in self._hooks.finalize:
                hook(step)
        self._timer.switch(Phase.OPTIMIZER)
