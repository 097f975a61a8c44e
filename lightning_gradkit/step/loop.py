"""The pipeline's entry points in Lightning's fit loop."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_gradkit.ops.graph import zero_backward
from lightning_gradkit.step.context import Batch
from lightning_gradkit.step.manual import run_manual_batch
from lightning_gradkit.step.window import Window
from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.messages import warn

if TYPE_CHECKING:
    from lightning_gradkit.step.pipeline import Pipeline


class LoopHooks:
    """Each method wraps the seam of the same name and gets Lightning's own method first."""

    def __init__(self, pipeline: "Pipeline") -> None:
        self._pipeline, self._host = pipeline, pipeline.host
        self._ran = self._skipped = self._warned_of_no_steps = False
        self._at_edge = True
        for seam in ("fit", "train_start", "advance", "automatic_batch", "manual_batch", "backward"):
            self._host.wrap(seam, getattr(self, seam))
        self._host.wrap("update_schedulers", self.update_schedulers)

    def fit(self, original: Callable[[], None]) -> None:
        try:
            original()
        except BaseException as error:
            self._pipeline.end(error)
            raise
        self._pipeline.end(None)

    def train_start(self, original: Callable[[], None]) -> None:
        original()
        self._at_edge = True
        self._pipeline.start()

    def advance(self, original: Callable[[Any], None], fetcher: Any) -> None:
        """One turn of the epoch loop. Lightning runs nothing for a batch of None, but the window must move on."""
        self._ran = self._skipped = False
        begun = self._host.batches_begun
        try:
            original(fetcher)
        except StopIteration:
            self._pipeline.batch = None
            self._close_windows()
            raise
        if self._pipeline.automatic and not self._ran and self._host.batches_begun > begun:
            self._run_without_batch(self._pipeline.automatic.window, last=False)
        if self._host.is_last_batch or 0 <= self._host.trainer.max_steps <= self._host.trainer.global_step:
            self._close_windows()

    def automatic_batch(self, original: Callable[..., Any], optimizer: Any, batch_idx: int, kwargs: Any) -> Any:
        batch = Batch(kwargs, batch_idx, self._at_edge)
        ends_step = not self._host.accumulating
        self._ran = True
        self._pipeline.begin_batch(batch)
        output = original(optimizer, batch_idx, kwargs)
        self._at_edge = ends_step
        self._skipped = any(record.skipped for record in batch.steps)
        if ends_step and self._pipeline.automatic:
            self._pipeline.automatic.window.finish()
        self._pipeline.end_batch(ends_step=ends_step)
        return output

    def manual_batch(self, original: Callable[..., Any], kwargs: Any) -> Any:
        windows = self._pipeline.manual_windows
        batch = Batch(kwargs, self._host.batch_index, self._at_edge and (windows is None or windows.is_empty))
        backward_passes = self._pipeline.backward_passes
        self._pipeline.begin_batch(batch)
        output = run_manual_batch(self._pipeline, batch, partial(original, kwargs))
        if windows and self._host.is_last_batch:
            windows.flush()
        # The module may be accumulating by itself.
        self._at_edge = bool(batch.steps) or (self._at_edge and self._pipeline.backward_passes == backward_passes)
        self._pipeline.end_batch(ends_step=True)
        return output

    def backward(self, original: Callable[..., Tensor], loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        pipeline, windows = self._pipeline, self._pipeline.manual_windows
        share = 1.0
        if windows and pipeline.batch:
            windows.note_backward(loss)
            share = windows.share
        if pipeline.losses is not None and pipeline.batch and share:
            pipeline.losses.append((pipeline.batch.fate, loss.detach()))
        pipeline.backward_passes += 1
        pipeline.in_backward = True
        interrupted = pipeline.switch_phase("backward")
        try:
            with nullcontext() if share else zero_backward(loss):
                result = original(loss if share == 1 else loss * share, *args, **kwargs)
        finally:
            pipeline.switch_phase(interrupted)
        pipeline.in_backward = False
        return result

    def update_schedulers(self, original: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        waits = self._skipped or (self._pipeline.automatic is not None and not self._ran)
        if not (interval == "step" and self._pipeline.acts and waits):
            original(interval, update_plateau_schedulers=update_plateau_schedulers)

    def _run_without_batch(self, window: Window, *, last: bool) -> None:
        # Another rank may have a batch where this one has none, but all ranks run out of batches together.
        if not window.total and (last or (self._pipeline.ranks.size == 1 and not self._host.accumulating)):
            window.finish()
            self._at_edge = True
            return
        self._host.run_without_batch(last=last)
        if self._at_edge and not self._skipped:
            self._host.step_schedulers()

    def _close_windows(self) -> None:
        """Step on what is left when an epoch, or the run, turns out to be over."""
        pipeline = self._pipeline
        if pipeline.automatic:
            self._run_without_batch(pipeline.automatic.window, last=True)
        if pipeline.manual_windows and not pipeline.manual_windows.is_empty:
            with pipeline.outside_batch():
                pipeline.manual_windows.flush()
        stepped = pipeline.ledger.last_applied is not None or pipeline.ledger.pending
        real = not any(is_a(optimizer, "_MockOptimizer") for optimizer in self._host.trainer.optimizers)
        if pipeline.backward_passes and real and not stepped and not self._warned_of_no_steps:
            self._warned_of_no_steps = True
            warn(
                "No optimizer step has gone through Lightning in this epoch, so lightning_gradkit has seen no "
                "gradient. Step the optimizers that `self.optimizers()` returns, not the raw ones."
            )
