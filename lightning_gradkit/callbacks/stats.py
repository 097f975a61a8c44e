"""Scalar statistics of gradients, weights and time."""

import math
from collections.abc import Sequence

from lightning_gradkit.callbacks.base import Watcher
from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.records import StepRecord
from lightning_gradkit.core.stage import Interval, Stage
from lightning_gradkit.core.step import Step
from lightning_gradkit.core.timer import PHASES
from lightning_gradkit.model.groups import GroupsArgument, parse_groups
from lightning_gradkit.model.parameters import Grouping
from lightning_gradkit.report.metrics import by_group, update_ratios
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.utils.messages import warn
from lightning_gradkit.utils.validation import check_int

_TAGS = {
    "norm": "grad/norm",
    "norm_clipped": "grad/norm_clipped",
    "norm_applied": "grad/norm_clipped",  # it comes later, and so wins
    "limit": "grad/clip_threshold",
    "nonfinite_fraction": "grad/nonfinite_fraction",
    "zero_fraction": "grad/zero_fraction",
}


class GradientStatsLogger(Watcher):
    """Logs norms before and after clipping, the clip rate, update-to-weight ratios and time by phase.

    The metrics also reach `trainer.callback_metrics`. A step that logs nothing reads no gradient.

    Args:
        every_n_steps: Log every n-th step. The default is the Trainer's `log_every_n_steps`.
        groups: Name patterns, each its own group, or a mapping from a group's name to its patterns.
            The default is one group for each block of the model.
        update_ratio: Log the update-to-weight ratio, which holds a copy of the weights during logging steps.
        prog_bar: Show `grad/norm` in the progress bar.
    """

    _needs_timer = True

    def __init__(
        self,
        every_n_steps: int | float | None = None,
        groups: GroupsArgument = None,
        update_ratio: bool = True,
        prog_bar: bool = False,
    ) -> None:
        self.every_n_steps = None if every_n_steps is None else check_int("every_n_steps", every_n_steps)
        self.groups = parse_groups("groups", groups)
        self.update_ratio = update_ratio
        self.prog_bar = prog_bar

    def _watch(self, context: RunContext) -> Stage:
        trainer, backend = context.trainer, context.backend
        if not (trainer.loggers or context.is_monitored or self.prog_bar) and trainer.is_global_zero:
            warn("GradientStatsLogger has no logger to write to, so its figures reach only `callback_metrics`.")
        every = 1 if backend.progress.is_dev_run else self.every_n_steps or backend.progress.log_every or 2**62
        interval = Interval(every, backend.progress.log_step, offset=1)
        grouping = Grouping(backend.parameters, self.groups)
        return _StatsStage(context, grouping, interval, update_ratio=self.update_ratio, prog_bar=self.prog_bar)


class _StatsStage(Stage):
    counters = ("skipped_steps",)

    def __init__(
        self, context: RunContext, grouping: Grouping, interval: Interval, *, update_ratio: bool, prog_bar: bool
    ) -> None:
        self._backend, self._stats, self._is_monitored = context.backend, context.stats, context.is_monitored
        self._grouping, self._interval = grouping, interval
        self._update_ratio, self._prog_bar = update_ratio, prog_bar
        self._published: set[str] = set()
        self._timed = dict(context.stats.seconds)
        self._times_due: int | None = None

    def measure(self, step: Step) -> None:
        # A monitored metric has to exist before the first logging step, which may be epochs away.
        if self._interval.due(step) or (self._is_monitored and step.record.suffix not in self._published):
            step.watch_norms()
            step.watch_weights(update=self._update_ratio)
            nonfinite, zero = step.gradients.fractions()
            step.record.note(nonfinite_fraction=nonfinite, zero_fraction=zero)
            step.record.deliver_to(self)

    def on_record(self, record: StepRecord) -> None:
        if self not in record.readers:
            return
        metrics = self._metrics(record)
        self._backend.log(metrics, record.log_step)
        self._times_due = record.log_step
        if record.skip_reason:  # EarlyStopping would end the run on the inf of a step that was never taken
            self._backend.publish({tag: value for tag, value in metrics.items() if math.isfinite(value)})
            return
        self._published.add(record.suffix)
        self._backend.publish(metrics)
        if self._prog_bar:
            self._backend.publish({f"grad/norm{record.suffix}": record.metrics["norm"]}, progress_bar=True)

    def after_batch(self, batch: MicroBatch, records: Sequence[StepRecord]) -> None:
        seconds = self._stats.seconds
        if self._times_due is None or not (steps := seconds.get("steps", 0) - self._timed.get("steps", 0)):
            return
        times = {f"grad/time_{p}_ms": 1000 * (seconds.get(p, 0) - self._timed.get(p, 0)) / steps for p in PHASES}
        self._backend.publish(times)
        self._backend.log(times, self._times_due)
        self._timed, self._times_due = dict(seconds), None

    def _metrics(self, record: StepRecord) -> dict[str, float]:
        measured = record.metrics
        groups = self._grouping.positions(record.names, record.suffix)
        metrics = {tag: measured[name] for name, tag in _TAGS.items() if name in measured}
        if (rate := self._stats.clip_rate(record.suffix)) is not None:
            metrics["grad/clip_rate"] = rate
        by_kind = {
            "grad_norm": by_group(measured["norms"], groups),
            "weight_norm": by_group(measured["weight_norms"], groups),
        }
        if self._update_ratio and "update_norms" in measured:
            by_kind["update_ratio"] = update_ratios(measured["update_norms"], measured["weight_norms"], groups)
        for kind, values in by_kind.items():
            metrics.update({f"{kind}/{group}": value for group, value in values.items()})
        metrics = {tag + record.suffix: value for tag, value in metrics.items()}
        if "scale" in measured:
            metrics["grad/loss_scale"] = measured["scale"]
        return metrics
