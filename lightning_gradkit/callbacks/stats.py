"""Scalar statistics of gradients, weights and time."""

import math

from lightning_gradkit.callbacks.base import GradKitCallback, Interval
from lightning_gradkit.core.stats import Record
from lightning_gradkit.core.timer import PHASES, PhaseTimer
from lightning_gradkit.model.groups import GroupsArgument, parse_groups
from lightning_gradkit.model.parameters import Grouping
from lightning_gradkit.report.metrics import by_group, update_ratios
from lightning_gradkit.step.context import Batch, Step
from lightning_gradkit.utils.messages import warn
from lightning_gradkit.utils.validation import check_int

_TAGS = {
    "norm": "grad/norm",
    "norm_clipped": "grad/norm_clipped",
    "limit": "grad/clip_threshold",
    "nonfinite_fraction": "grad/nonfinite_fraction",
    "zero_fraction": "grad/zero_fraction",
}


class GradientStatsLogger(GradKitCallback):
    """Logs norms before and after clipping, the clip rate, update-to-weight ratios and time by phase.

    The figures also reach `trainer.callback_metrics`. A step that logs nothing reads no gradient.

    Args:
        every_n_steps: Log every n-th step. The default is the Trainer's `log_every_n_steps`.
        groups: Name patterns, each its own group, or a mapping from a group's name to its patterns.
            The default is one group for each block of the model.
        update_ratio: Log the update-to-weight ratio, which holds a copy of the weights during logging steps.
        prog_bar: Show `grad/norm` in the progress bar.
    """

    _watches_only = True
    _counters = ("skipped_steps",)
    _run_attributes = ("_grouping",)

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

    def _stage_start(self) -> None:
        pipeline, trainer = self._pipeline, self._pipeline.host.trainer
        every = 1 if trainer.fast_dev_run else self.every_n_steps or trainer.log_every_n_steps or 2**62
        self._cadence = Interval(every, pipeline.host.log_step, offset=1)
        self._grouping = Grouping(pipeline.catalogue, self.groups)
        self._published: set[str] = set()
        self._timed = dict(pipeline.ledger.seconds)
        self._times_due: int | None = None
        pipeline.clock = pipeline.clock or PhaseTimer(pipeline.host.device)
        if not (trainer.loggers or pipeline.is_monitored or self.prog_bar) and trainer.is_global_zero:
            warn("GradientStatsLogger has no logger to write to, so its figures reach only `callback_metrics`.")

    def _stage_measure(self, step: Step) -> None:
        # A monitored figure has to exist before the first logging step, which may be epochs away.
        if self._cadence.due(step) or (self._pipeline.is_monitored and step.record.suffix not in self._published):
            step.record.readers.add(id(self))
            step.watch_norms()
            step.watch_weights(update=self.update_ratio)
            step.record.figures["nonfinite_fraction"], step.record.figures["zero_fraction"] = step.gradients.fractions()

    def _stage_recorded(self, record: Record) -> None:
        if id(self) not in record.readers:
            return
        pipeline, measured = self._pipeline, record.figures
        groups = self._grouping.positions(record.names, record.suffix)
        figures = {tag: measured[name] for name, tag in _TAGS.items() if name in measured}
        if (rate := pipeline.ledger.clip_rate(record.suffix)) is not None:
            figures["grad/clip_rate"] = rate
        figures = {tag + record.suffix: value for tag, value in figures.items()}
        by_kind = {
            "grad_norm": by_group(measured["norms"], groups),
            "weight_norm": by_group(measured["weight_norms"], groups),
        }
        if self.update_ratio:
            by_kind["update_ratio"] = update_ratios(measured["update_norms"], measured["weight_norms"], groups)
        for kind, values in by_kind.items():
            figures.update({f"{kind}/{group}{record.suffix}": value for group, value in values.items()})
        if "scale" in measured:
            figures["grad/loss_scale"] = measured["scale"]
        pipeline.writer.add(figures, record.log_step)
        self._times_due = record.log_step
        if record.skipped:  # EarlyStopping would end the run on the inf of a step that was never taken
            figures = {tag: value for tag, value in figures.items() if math.isfinite(value)}
        else:
            self._published.add(record.suffix)
        pipeline.host.publish(figures)
        if self.prog_bar:
            pipeline.host.publish(
                {f"grad/norm{record.suffix}": measured["norm"]} if not record.skipped else {}, progress_bar=True
            )

    def _stage_batch_end(self, batch: Batch) -> None:
        seconds = self._pipeline.ledger.seconds
        if self._times_due is None or not (steps := seconds.get("steps", 0) - self._timed.get("steps", 0)):
            return
        times = {f"grad/time_{p}_ms": 1000 * (seconds.get(p, 0) - self._timed.get(p, 0)) / steps for p in PHASES}
        self._pipeline.host.publish(times)
        self._pipeline.writer.add(times, self._times_due)
        self._timed, self._times_due = dict(seconds), None
