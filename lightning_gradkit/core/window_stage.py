"""Logging each accumulation window, and stopping a run whose windows stay empty."""

from collections.abc import Sequence

from torch import Tensor

from lightning_gradkit.core.backend import Backend
from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.records import SkipReason, StepRecord
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.core.stats import RunStats
from lightning_gradkit.core.step import Step, WindowSummary
from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.ops.tensors import is_cpu, wide_dtype
from lightning_gradkit.utils.messages import announce

_EMPTY = "every `training_step` in it returned None or a loss that reaches no parameter, or had a count of 0"


class EmptySteps(Stage):
    """Announces the steps that no rank had a loss for."""

    def __init__(self, stats: RunStats, control: ControlGroup) -> None:
        self._stats, self._control = stats, control

    def on_record(self, record: StepRecord) -> None:
        if record.skip_reason is SkipReason.EMPTY and self._control.rank == 0:
            announce(f"Step {record.step} was skipped: {_EMPTY}.", self._stats.counts[SkipReason.EMPTY.counter])


class WindowStage(EmptySteps):
    """The stage of `GradientAccumulation`.

    Args:
        backend: The framework.
        stats: The run's statistics.
        control: The ranks.
        max_consecutive: How many windows in a row may be empty.
        copies: How many ranks work on each batch.
        is_monitored: Whether the metrics are wanted in every step, and not only in logging steps.
    """

    counters = ("skipped_steps", "dropped_batches", "dropped_samples", "lost_batches")

    def __init__(
        self,
        backend: Backend,
        stats: RunStats,
        control: ControlGroup,
        max_consecutive: int,
        copies: int,
        is_monitored: bool,
    ) -> None:
        super().__init__(stats, control)
        self._backend = backend
        self._max_consecutive, self._copies = max_consecutive, copies
        self._always = is_monitored or (control.size == 1 and is_cpu(backend.device))
        self._empty_in_a_row = 0

    def measure(self, step: Step) -> None:
        window = step.window
        if window is not None and (step.record.logs or self._always):
            step.record.note(window_items=window.items / self._copies)
            if window.has_loss:
                step.record.note(window_loss=self._mean_loss(window))
            step.record.deliver_to(self)

    def on_record(self, record: StepRecord) -> None:
        if self in record.readers:
            names = (name for name in ("window_loss", "window_items") if name in record.metrics)
            metrics = {f"grad/{name}{record.suffix}": record.metrics[name] for name in names}
            self._backend.publish(metrics)
            if record.logs:
                self._backend.log(metrics, record.log_step)
        self._empty_in_a_row = self._empty_in_a_row + 1 if record.skip_reason is SkipReason.EMPTY else 0
        super().on_record(record)

    def after_batch(self, batch: MicroBatch, records: Sequence[StepRecord]) -> None:
        if self._empty_in_a_row >= self._max_consecutive:
            raise RuntimeError(
                f"GradientAccumulation stops the run: `max_consecutive={self._max_consecutive}` windows in a row were "
                f"empty, and in the last one {_EMPTY}. Check `label_key` and `ignore_index`, or raise "
                "`max_consecutive`."
            )

    def _mean_loss(self, window: WindowSummary) -> Tensor | float:
        loss = window.loss()
        if self._control.size == 1 and is_cpu(loss.device):
            return loss.item() * window.share
        return self._control.sum_on_device(loss.reshape(()).to(wide_dtype(loss.device)) * window.share)
