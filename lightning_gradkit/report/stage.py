"""Following a run for its report."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.records import SkipReason, StepRecord
from lightning_gradkit.core.stage import Interval, Stage
from lightning_gradkit.core.step import Step
from lightning_gradkit.model.parameters import Grouping
from lightning_gradkit.ops.classes import count_classes
from lightning_gradkit.report.history import Histories
from lightning_gradkit.report.losses import StepLoss
from lightning_gradkit.report.metrics import by_group, update_ratios
from lightning_gradkit.report.model_watch import ModelWatch
from lightning_gradkit.report.rates import highest_rate
from lightning_gradkit.report.run import Details, ModelFacts, Run
from lightning_gradkit.report.series import ACTIVATION, BAD_LOSS, CLASSES, EVENT, FIRST_LOSS, LOSS, RATE, UPDATE_RATIO
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.utils.messages import attempt

_ACTIVATION_PREFIX = "activation/"
_MARKED_COUNTS = ("split_batches", "bad_samples")


class ReportStage(Stage):
    """The stage of `GradientReport`.

    Args:
        context: The run.
        histories: Where its gradient norms are added.
        details: Where its other curves are added.
        grouping: The groups of parameters.
        update_ratio_every: How often to measure update ratios; None for never.
        refresh_seconds: How long to wait between two deliveries of the unfinished run.
        deliver: Is handed the run on rank 0, while it is going and when it has ended.
    """

    def __init__(
        self,
        context: RunContext,
        histories: Histories,
        details: Details,
        grouping: Grouping,
        update_ratio_every: int | None,
        refresh_seconds: float,
        deliver: Callable[[Run], None],
    ) -> None:
        backend, stats = context.backend, context.stats
        self._backend, self._stats, self._control = backend, stats, context.control
        self._histories, self._details, self._grouping, self._deliver = histories, details, grouping, deliver
        self._measures_updates = update_ratio_every is not None
        self._interval = Interval(update_ratio_every or 100, backend.progress.log_step)
        self._counted = {name: stats.counts[name] for name in ("oom_events", *_MARKED_COUNTS)}
        self._model = ModelWatch(context, histories, grouping, details.model)
        is_automatic = context.trainer.lightning_module.automatic_optimization
        self._loss = StepLoss(backend.progress, context.control.size, is_automatic=is_automatic)
        self._awaits_first_loss = is_automatic and not details.curves.of(FIRST_LOSS)
        self._was_spike = False
        self._refresh_seconds, self._refreshed = refresh_seconds, time.monotonic()

    def before_backward(self, batch: MicroBatch, loss: Tensor) -> None:
        self._loss.add(loss)
        if self._awaits_first_loss:
            self._awaits_first_loss = False
            if classes := attempt("The number of classes in the loss", partial(count_classes, loss)):
                self._details.curves.add(CLASSES, "", self._backend.progress.global_step, classes)
        self._model.before_backward(loss)

    def measure(self, step: Step) -> None:
        step.watch_norms()
        self._model.measure(step)
        history = self._histories.by_suffix.get(step.record.suffix)
        if self._interval.due(step) or (history is not None and not history.latest["weight_norm"]):
            step.watch_weights(update=self._measures_updates)
        if (loss := self._loss.of(step)) is not None:
            step.record.note(own_loss=loss)
        if (rate := highest_rate(self._backend.parameter_groups(step.optimizer))) is not None:
            step.record.note(learning_rate=rate)

    def after_step(self, step: Step) -> None:
        self._loss.clear()

    def on_record(self, record: StepRecord) -> None:
        metrics, curves = record.metrics, self._details.curves
        self._model.on_record(record)
        groups = self._grouping.positions(record.names, record.suffix)
        history = self._histories.of(record, list(groups if record.suffix else self._grouping.names))
        history.add(record, by_group(metrics["norms"], groups) if "norms" in metrics else {})
        if "own_loss" in metrics:
            if record.suffix not in curves.of(FIRST_LOSS):
                curves.add(FIRST_LOSS, record.suffix, record.step, metrics["own_loss"])
            follows_spike, self._was_spike = self._was_spike, record.skip_reason is SkipReason.SPIKE
            if follows_spike or not self._was_spike:
                curves.add(LOSS, record.suffix, record.step, metrics["own_loss"])
            if not (math.isfinite(metrics["own_loss"]) or record.skip_reason):
                curves.add(BAD_LOSS, record.suffix, record.step, record.step)
        if "learning_rate" in metrics:
            curves.add(RATE, record.suffix, record.step, metrics["learning_rate"])
        for key in metrics:
            if key.startswith(_ACTIVATION_PREFIX):
                for kind, value in zip(ACTIVATION, metrics[key], strict=True):
                    curves.add(kind, key.removeprefix(_ACTIVATION_PREFIX), record.step, value)
        if "weight_norms" in metrics and not record.skip_reason:
            history.set_latest("weight_norm", by_group(metrics["weight_norms"], groups))
            if "update_norms" in metrics:
                ratios = update_ratios(metrics["update_norms"], metrics["weight_norms"], groups)
                history.set_latest("update_ratio", ratios)
                norms = by_group(metrics["norms"], groups) if "norms" in metrics else {}
                for group, ratio in ratios.items():
                    if ratio or norms.get(group, 1):  # a block that sat this step out has no reading
                        curves.add(UPDATE_RATIO + record.suffix, group, record.step, ratio)

    def after_batch(self, batch: MicroBatch, records: Sequence[StepRecord]) -> None:
        if not batch.status.kept:
            self._loss.clear()
        self._mark_events(records)
        if self._control.rank == 0 and time.monotonic() - self._refreshed >= self._refresh_seconds:
            try:
                self._deliver(self._run(self._model.facts(), is_live=True))
            finally:  # counted from the end, so that a slow or failing page leaves time for training
                self._refreshed = time.monotonic()

    def before_checkpoint(self) -> None:
        self._details.describe_model(self._model.facts())

    def after_run(self, error: BaseException | None) -> None:
        self._mark_events(())
        # After an error the other ranks may be gone.
        model = self._model.facts(None if error else self._control.gather)
        ending = None if error is None else f"{type(error).__name__}: {str(error)[:500]}".removesuffix(": ")
        self._details.describe_model(model)
        if self._control.rank == 0:
            self._deliver(self._run(model, ending))

    def _mark_events(self, records: Sequence[StepRecord]) -> None:
        counts, histories = self._stats.counts, self._histories.by_suffix.values()
        if histories and (events := counts["oom_events"] - self._counted["oom_events"]):
            for history in histories:
                history.add_out_of_memory(self._stats.events[-1]["step"], events)
            self._counted["oom_events"] += events
        for name in _MARKED_COUNTS:
            if new := counts[name] - self._counted[name]:
                step = records[0].step if records else self._backend.progress.global_step
                self._details.curves.add(EVENT, name, step, new)
                self._counted[name] += new

    def _run(self, model: ModelFacts, error: str | None = None, *, is_live: bool = False) -> Run:
        return Run(model.name, self._stats, self._histories.by_suffix, self._details.curves, model, error, is_live)
