"""Driving the engine from Lightning's loop of manual optimisation."""

from collections.abc import Callable, Mapping
from functools import partial

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.engine import Engine
from lightning_gradkit.trainer.manual_backend import ManualBackend
from lightning_gradkit.trainer.optimizer_step import OptimizerSteps
from lightning_gradkit.trainer.scheduler_steps import wrap_scheduler_step
from lightning_gradkit.trainer.seams import wrap_seam
from lightning_gradkit.utils.patches import Patches


class ManualLoop:
    """Each wrapper gets Lightning's own method first."""

    def __init__(
        self,
        trainer: Trainer,
        backend: ManualBackend,
        engine: Engine,
        patches: Patches,
        steps: OptimizerSteps,
    ) -> None:
        self._trainer, self._backend, self._engine, self._progress = trainer, backend, engine, backend.progress
        self._steps = steps
        self._at_edge, self._ran, self._hook_steps = True, False, 0
        wrap_seam(patches, trainer, "manual_batch", self._batch)
        wrap_seam(patches, trainer, "advance", self._advance)

    def _advance(self, original: Callable[[object], None], fetcher: object) -> None:
        self._ran, begun = False, self._progress.batches_begun
        try:
            original(fetcher)
        except StopIteration:
            self._close_windows()
            raise
        if not self._ran and self._progress.batches_begun > begun:
            self._engine.record_missing_batch()
        if self._progress.ends_epoch_or_run:
            self._close_windows()

    def _batch(self, original: Callable[..., object], kwargs: Mapping[str, object]) -> object:
        self._ran = True
        self._at_edge |= self._steps.taken_in_hooks > self._hook_steps
        self._hook_steps = self._steps.taken_in_hooks
        batch = MicroBatch(kwargs, self._progress.batch_index, self._at_edge and not self._engine.has_open_window)
        self._engine.begin_batch(batch)
        with Patches() as patches:
            if self._engine.modifies_training:
                self._hold_schedulers(patches)
            result, _ = self._engine.micro_batch(batch)
        if self._progress.ends_epoch_or_run:  # ahead of the hooks, in which a checkpoint may be saved
            self._engine.step_open_windows()
        # The module may be accumulating by itself.
        stepped = bool(self._engine.end_batch(ends_step=True))
        self._at_edge = stepped or (self._at_edge and not self._backend.ran_backward)
        return result.chunks[0].forward.output if result.chunks else {}

    def _hold_schedulers(self, patches: Patches) -> None:
        """A scheduler declared with `interval="step"` waits when its optimizer's step was skipped."""
        for config in self._trainer.lr_scheduler_configs:
            if config.interval == "step":
                held = partial(self._step_scheduler, config.scheduler.optimizer)
                wrap_scheduler_step(patches, config.scheduler, held)

    def _step_scheduler(
        self, optimizer: Optimizer, original: Callable[..., None], *args: object, **kwargs: object
    ) -> None:
        if not self._steps.was_skipped(optimizer):
            original(*args, **kwargs)

    def _close_windows(self) -> None:
        """Step on what is left when an epoch, or the run, turns out to be over."""
        if self._engine.has_open_window:
            self._engine.begin_batch(MicroBatch({}, self._progress.batch_index, opens_window=False, is_filler=True))
            self._engine.step_open_windows()
            self._engine.end_batch(ends_step=False)
