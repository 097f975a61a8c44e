"""Following a run for its report."""

from collections.abc import Callable, Sequence

from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.records import StepRecord
from lightning_gradkit.core.stage import Interval, Stage
from lightning_gradkit.core.step import Step
from lightning_gradkit.model.parameters import Grouping, UnusedParameters
from lightning_gradkit.report.history import Histories
from lightning_gradkit.report.metrics import by_group, update_ratios
from lightning_gradkit.report.summary import Run
from lightning_gradkit.trainer import strategies
from lightning_gradkit.trainer.context import RunContext


class ReportStage(Stage):
    """The stage of `GradientReport`.

    Args:
        context: The run.
        histories: Where its steps are added.
        grouping: The groups of parameters.
        update_ratio_every: How often to measure update ratios; None for never.
        deliver: Is handed the finished run, on rank 0.
    """

    def __init__(
        self,
        context: RunContext,
        histories: Histories,
        grouping: Grouping,
        update_ratio_every: int | None,
        deliver: Callable[[Run], None],
    ) -> None:
        backend, stats = context.backend, context.stats
        self._backend, self._stats, self._control = backend, stats, context.control
        self._histories, self._grouping, self._deliver = histories, grouping, deliver
        self._is_flat_sharded = strategies.is_flat_sharded(context.trainer.strategy)
        self._measures_updates = update_ratio_every is not None
        self._interval = Interval(update_ratio_every or 100, backend.progress.log_step)
        self._oom_events = stats.counts["oom_events"]
        self._unused = UnusedParameters(backend.parameters.by_name)
        sizes = backend.parameters.sizes(backend.sharding, backend.device)
        self._sizes = {group: sum(sizes[name] for name in names) for group, names in grouping.names.items()}

    def measure(self, step: Step) -> None:
        self._unused.observe()
        step.watch_norms()
        history = self._histories.by_suffix.get(step.record.suffix)
        if self._interval.due(step) or (history is not None and not history.latest["weight_norm"]):
            step.watch_weights(update=self._measures_updates)

    def on_record(self, record: StepRecord) -> None:
        metrics = record.metrics
        groups = self._grouping.positions(record.names, record.suffix)
        history = self._histories.of(record, list(groups if record.suffix else self._grouping.names))
        history.add(record, by_group(metrics["norms"], groups) if "norms" in metrics else {})
        if "weight_norms" in metrics and not record.skip_reason:
            history.set_latest("weight_norm", by_group(metrics["weight_norms"], groups))
            if "update_norms" in metrics:
                ratios = update_ratios(metrics["update_norms"], metrics["weight_norms"], groups)
                history.set_latest("update_ratio", ratios)

    def after_batch(self, batch: MicroBatch, records: Sequence[StepRecord]) -> None:
        events, histories = self._stats.counts["oom_events"], self._histories.by_suffix.values()
        if events > self._oom_events and histories:
            for history in histories:
                history.add_out_of_memory(self._stats.events[-1]["step"], events - self._oom_events)
            self._oom_events = events

    def after_run(self, error: BaseException | None) -> None:
        unused: list[str] = []
        # Under FSDP1 only all ranks together know, and after an error the others may be gone.
        if not (error and self._is_flat_sharded):
            unused = self._unused.names(self._backend.optimizers, None if error else self._control.gather)
        if self._control.rank == 0:
            ending = None if error is None else f"{type(error).__name__}: {str(error)[:500]}".removesuffix(": ")
            title = type(self._backend.model).__name__
            self._deliver(Run(title, self._stats, self._histories.by_suffix, self._sizes, unused, ending))
