"""Driving the engine from Lightning's loop of automatic optimisation."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradkit.batches.counting import Counting
from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.engine import Engine
from lightning_gradkit.core.in_place import InPlaceAccumulator
from lightning_gradkit.trainer.automatic_backend import AutomaticBackend
from lightning_gradkit.trainer.backend import TrainerBackend
from lightning_gradkit.trainer.log_order import LogOrder
from lightning_gradkit.trainer.outputs import batch_output
from lightning_gradkit.trainer.seams import wrap_seam
from lightning_gradkit.utils.patches import Patches


class AutomaticLoop:
    """Tells the engine of each batch, and leaves the passes to Lightning's closure.

    Each wrapper gets Lightning's own method first.
    """

    def __init__(self, trainer: Trainer, backend: TrainerBackend, engine: Engine, patches: Patches) -> None:
        self._trainer, self._engine, self._progress = trainer, engine, backend.progress
        self._epoch = trainer.fit_loop.epoch_loop
        self._automatic = self._epoch.automatic_optimization
        self._at_edge = True
        self._holds_schedulers = self._is_closing = False
        self._log_order = LogOrder(trainer.world_size)
        wrap_seam(patches, trainer, "automatic_batch", self._batch)
        wrap_seam(patches, trainer, "advance", self._advance)
        wrap_seam(patches, trainer, "update_schedulers", self._update_schedulers)

    def _advance(self, original: Callable[[object], None], fetcher: object) -> None:
        self._holds_schedulers = False
        original(fetcher)

    def _batch(
        self, original: Callable[..., object], optimizer: Optimizer, batch_idx: int, kwargs: Mapping[str, object]
    ) -> object:
        # The epoch in which weight averaging refreshes BatchNorm is one window to Lightning, but sums no gradients.
        opens_window = self._opens_window(batch_idx) or self._automatic._skip_backward
        self._engine.begin_batch(MicroBatch(kwargs, batch_idx, opens_window, self._is_closing))
        ends_step = not self._progress.accumulating
        output = original(optimizer, batch_idx, kwargs)
        self._at_edge = ends_step
        skipped = any(record.skip_reason for record in self._engine.end_batch(ends_step=ends_step))
        self._holds_schedulers = skipped and self._engine.modifies_training
        return output

    def _opens_window(self, batch_idx: int) -> bool:
        """Lightning clears the gradients by the batch's index, also after a window that ended without a step."""
        is_lightnings = not self._trainer.strategy.handles_gradient_accumulation
        return self._at_edge or (is_lightnings and batch_idx % self._progress.own_window_size == 0)

    def _update_schedulers(self, original: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        if not (interval == "step" and self._holds_schedulers):
            original(interval, update_plateau_schedulers=update_plateau_schedulers)


class WindowedLoop(AutomaticLoop):
    """Also has the engine run the passes and draw the windows' edges."""

    def __init__(
        self,
        trainer: Trainer,
        backend: AutomaticBackend,
        engine: Engine,
        patches: Patches,
        window: InPlaceAccumulator,
        counting: Counting,
    ) -> None:
        super().__init__(trainer, backend, engine, patches)
        self._backend, self._window, self._counting = backend, window, counting
        self._ran = self._has_stepped_late = False
        self._arguments: Mapping[str, object] | None = None
        self._rerun_loss: Tensor | None = None
        wrap_seam(patches, trainer, "make_closure", self._make_closure)
        wrap_seam(patches, trainer, "window_is_full", self._is_full)
        wrap_seam(patches, trainer, "epoch_start", self._start_epoch)

    def _start_epoch(self, original: Callable[[], None]) -> None:
        """Lightning tells a checkpoint from mid-epoch by its count of steps, and does not know our windows."""
        is_between_epochs = self._epoch.restarting and self._progress.is_last_batch
        with warnings.catch_warnings() if is_between_epochs else nullcontext():
            if is_between_epochs:
                warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
            original()

    def _advance(self, original: Callable[[object], None], fetcher: object) -> None:
        self._ran, self._holds_schedulers = False, True
        try:
            original(fetcher)
        except StopIteration:
            if self._end_epoch() or self._has_stepped_late:
                self._finish_late_step()
            raise
        finally:
            self._has_stepped_late = False
        if self._progress.ends_epoch_or_run:
            self._close_window()

    def _opens_window(self, batch_idx: int) -> bool:
        return self._at_edge

    def _batch(
        self, original: Callable[..., object], optimizer: Optimizer, batch_idx: int, kwargs: Mapping[str, object]
    ) -> object:
        self._ran, self._arguments, self._rerun_loss = True, kwargs, None
        output = super()._batch(original, optimizer, batch_idx, kwargs)
        self._arguments = None
        # After a rerun the other outputs stay as they were, since hooks get them beside the whole batch.
        if self._rerun_loss is not None and isinstance(output, dict) and "loss" in output:
            return {**output, "loss": self._rerun_loss}
        return output

    def _update_schedulers(self, original: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        """This is the first that Lightning calls after a batch, even one that it has not run.

        What a window still lacks must come now, before schedulers and hooks, which may wait for other ranks.
        """
        if interval == "step" and not update_plateau_schedulers:
            if not self._ran and self._epoch._results.batch is None:
                self._run_without_batch()
            elif not self._ran or self._progress.is_loader_done:
                self._holds_schedulers &= self._ran or self._window.promises_mean
                self._has_stepped_late = self._end_epoch()
        if interval != "step" or not self._has_stepped_late:
            super()._update_schedulers(original, interval, update_plateau_schedulers)

    def _is_full(self, original: Callable[[], bool]) -> bool:
        full = self._window.is_full()
        return original() if full is None else full

    def _make_closure(self, original: Callable[..., Any], kwargs: object, optimizer: Optimizer, batch_idx: int) -> Any:
        closure = original(kwargs, optimizer, batch_idx)
        if not self._automatic._skip_backward:
            closure.closure = partial(self._closure, closure.warning_cache)
        return closure

    def _closure(self, warning_cache: Any) -> ClosureResult:
        batch = self._engine.batch
        assert batch is not None
        with self._backend.micro_batch(batch) as hook_calls:
            result, totals = self._engine.micro_batch(batch)
        output, calls = batch_output(result, self._counting, self._log_order)
        # A rank without this batch would not join the others in a synced `self.log`.
        local_only = bool(totals.dropped or totals.raised) and self._trainer.world_size > 1
        self._backend.release_logs([*calls, *hook_calls], local_only=local_only)
        if result.chunks and output is None:
            warning_cache.warn("`training_step` returned `None`. If this was on purpose, ignore this warning...")
        closure_result = self._backend.result(output)
        if batch.arguments is not self._arguments and closure_result.loss is not None:
            self._rerun_loss = closure_result.loss
        return closure_result

    def _run_without_batch(self) -> None:
        """Lightning runs nothing for a batch of None, but the window must move on."""
        if self._window.promises_mean:  # or a resume would run it again
            self._epoch.batch_progress.increment_started()
        is_needed = self._engine.has_open_window or self._progress.accumulating or self._window.skips_if_empty
        if is_needed and not self._automatic._skip_backward:
            self._run_empty_batch()
        else:  # as in stock Lightning, no step is taken or counted
            self._engine.record_missing_batch()
            self._holds_schedulers = self._window.promises_mean
            self._end_empty_window()

    def _end_epoch(self) -> bool:
        """Lightning gives up a window that the epoch's end finds open. Returns whether a step was taken on it."""
        if not self._window.promises_mean:
            self._engine.lose_window()
        return self._close_window()

    def _close_window(self) -> bool:
        """Step on what is left when an epoch, or the run, turns out to be over. That is so on all ranks at once."""
        if not self._engine.has_open_window:
            self._end_empty_window()
            return False
        self._is_closing = True
        with self._as_last_batch():
            self._run_empty_batch()
        self._is_closing = False
        self._update_step_schedulers(plateau=False)
        return True

    def _finish_late_step(self) -> None:
        """What Lightning does after a step, and leaves out when a batch is missing or a hook ends the epoch."""
        with self._as_last_batch():
            self._trainer._logger_connector.update_train_step_metrics()
        self._update_step_schedulers(plateau=True)
        self._epoch._batches_that_stepped += 1

    def _as_last_batch(self) -> Patches:
        patches = Patches()
        patches.set(self._epoch.batch_progress, "is_last_batch", True)
        return patches

    def _update_step_schedulers(self, *, plateau: bool) -> None:
        if self._at_edge and not self._holds_schedulers:
            self._epoch._update_learning_rates(interval="step", update_plateau_schedulers=plateau)

    def _end_empty_window(self) -> None:
        self._engine.end_empty_window()
        self._at_edge = True

    def _run_empty_batch(self) -> None:
        self._automatic.run(self._trainer.optimizers[0], self._progress.batch_index, OrderedDict())
