"""Histograms of gradients and weights."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from lightning_gradkit.callbacks.base import Watcher
from lightning_gradkit.core.stage import Interval, Stage
from lightning_gradkit.core.step import Step
from lightning_gradkit.histograms.histogram import Histogram, histograms
from lightning_gradkit.histograms.writers import write_histograms
from lightning_gradkit.model.groups import GroupsArgument, parse_groups
from lightning_gradkit.model.parameters import Grouping, parameters_of
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.utils.messages import warn
from lightning_gradkit.utils.validation import check_choice, check_int


class GradientHistogramLogger(Watcher):
    """Logs histograms of the true gradients, of their log10 magnitudes and of the weights, by group.

    Every value is counted. TensorBoard, W&B and Comet get native histograms; any other logger gets quantiles.

    Args:
        every_n_steps: Log at steps 0, n, 2n and so on.
        groups: Name patterns, each its own group, or a mapping from a group's name to its patterns.
            The default is one group for each block of the model.
        weights: Log the weights too.
        when: Take the gradients "before_clipping" or "after_clipping".
    """

    def __init__(
        self,
        every_n_steps: int | float = 100,
        groups: GroupsArgument = None,
        weights: bool = True,
        when: str = "before_clipping",
    ) -> None:
        self.every_n_steps = check_int("every_n_steps", every_n_steps)
        self.groups = parse_groups("groups", groups)
        self.weights = weights
        self.when = check_choice("when", when, ("before_clipping", "after_clipping"))

    def _watch(self, context: RunContext) -> Stage:
        backend = context.backend
        if not context.trainer.loggers and context.trainer.is_global_zero:
            warn("GradientHistogramLogger has no logger to write to. Give the Trainer one, or remove the callback.")
        interval = Interval(self.every_n_steps, backend.progress.log_step)
        grouping = Grouping(backend.parameters, self.groups)
        return _HistogramStage(context, grouping, interval, weights=self.weights, clipped=self.when == "after_clipping")


class _HistogramStage(Stage):
    def __init__(
        self, context: RunContext, grouping: Grouping, interval: Interval, *, weights: bool, clipped: bool
    ) -> None:
        self._trainer, self._backend = context.trainer, context.backend
        self._grouping, self._interval, self._weights, self._clipped = grouping, interval, weights, clipped

    def measure(self, step: Step) -> None:
        if not self._clipped:
            self._log(step)

    def finalize(self, step: Step) -> None:
        if self._clipped:
            self._log(step)

    def _log(self, step: Step) -> None:
        backend, trainer = self._backend, self._trainer
        # Only shards need the other ranks, which may have no logger of their own.
        if not self._interval.due(step) or not (backend.sharding or (trainer.is_global_zero and trainer.loggers)):
            return
        suffix, parameters = step.record.suffix, step.gradients.parameters
        positions = self._grouping.positions(step.record.names, suffix)
        groups = {group + suffix: [parameters[index] for index in members] for group, members in positions.items()}
        drawn: dict[str, Histogram] = {}
        counted: dict[str, float] = {}
        for group, (values, magnitudes) in self._count(groups, lambda parameter: parameter.grad).items():
            drawn[f"gradients/{group}"], drawn[f"gradients_log10/{group}"] = values, magnitudes
            if values.nan or values.inf:
                counted[f"gradients_nan/{group}"], counted[f"gradients_inf/{group}"] = values.nan, values.inf
        if self._weights:
            if step.optimizer_index == 0:
                for group, frozen in self._in_no_optimizer().items():
                    groups[group] = groups.get(group, []) + frozen
            for group, (values, _) in self._count(groups, backend.weight_of).items():
                drawn[f"weights/{group}"] = values
        backend.log(counted, step.record.log_step)
        backend.loggers.for_each_logger(partial(write_histograms, histograms=drawn, step=step.record.log_step))

    def _in_no_optimizer(self) -> dict[str, list[Tensor]]:
        known = self._backend.parameters.by_name
        optimised = {p for optimizer in self._backend.optimizers for p in parameters_of(optimizer)}
        groups = {g: [known[n] for n in names if n in known] for g, names in self._grouping.names.items()}
        return {g: left for g, members in groups.items() if (left := [p for p in members if p not in optimised])}

    def _count(
        self, groups: dict[str, list[Tensor]], tensor_of: Callable[[Tensor], Tensor | None]
    ) -> dict[str, tuple[Histogram, Histogram]]:
        members = {group: [(p, tensor_of(p)) for p in parameters] for group, parameters in groups.items()}
        return histograms(members, self._backend.device, self._backend.sharding)
