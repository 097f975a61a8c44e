"""The one pipeline of a Trainer, to which every callback and the plugin add a stage."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor

from lightning_gradkit.batches.layout import BatchReader
from lightning_gradkit.core.schedule import Accumulation
from lightning_gradkit.core.stats import SKIP_CAUSES, Ledger, Record
from lightning_gradkit.core.timer import PhaseTimer
from lightning_gradkit.distributed.control import CollectiveBan, ControlGroup
from lightning_gradkit.model.parameters import ParameterIndex, UnusedParameters
from lightning_gradkit.ops.shards import Sharding
from lightning_gradkit.ops.tensors import is_cpu
from lightning_gradkit.step.automatic import AutomaticRunner
from lightning_gradkit.step.context import Batch, Fate
from lightning_gradkit.step.loop import LoopHooks
from lightning_gradkit.step.manual_window import ManualWindows
from lightning_gradkit.step.recovery import Recovery
from lightning_gradkit.step.stage import Stage
from lightning_gradkit.step.update import Updater
from lightning_gradkit.trainer import strategies
from lightning_gradkit.trainer.backend import Host
from lightning_gradkit.trainer.loggers import LoggerWriter
from lightning_gradkit.trainer.scaling import Scaling
from lightning_gradkit.utils.patches import Patches

_ATTRIBUTE = "_gradkit_pipeline"
# On an accelerator, records wait this long at most for a step that has to read the device anyway.
MOST_PENDING = 64


class Pipeline:
    """Lives from `setup` to the end of one `fit`. Stages ask for services by setting the attributes below.

    Attributes:
        accumulation: Exact accumulation, if a stage wants it.
        recovery: Recovery from lack of memory, if a stage wants it.
        clock: Time by phase, if a stage wants it.
        never_reached: The parameters without a gradient so far, if a stage wants them.
        losses: The losses of the open window, if a stage wants them.
        weight_of: Gives the tensor that the optimizer updates for a parameter.
        run_patches: Undone when training starts again, as it does after each of the Tuner's trials.
        acts: Whether any stage may change the run. If none does, neither does the pipeline.
    """

    catalogue: ParameterIndex
    reader: BatchReader

    @classmethod
    def of(cls, trainer: Any) -> "Pipeline":
        """The Trainer's pipeline. The first stage to ask builds it for all, so their order is of no account."""
        if _ATTRIBUTE not in vars(trainer):
            candidates = [*trainer.callbacks, getattr(trainer.precision_plugin, "_stage", None)]
            stages = {id(stage): stage for stage in candidates if isinstance(stage, Stage)}
            cls(trainer, sorted(stages.values(), key=lambda stage: stage._stage_order()))
        return vars(trainer)[_ATTRIBUTE]  # type: ignore[no-any-return]

    def __init__(self, trainer: Any, stages: list[Stage]) -> None:
        self.host = host = Host(trainer)
        self.stages = stages
        self.ranks = ControlGroup(host.strategy)
        self.writer = LoggerWriter(trainer)
        continued = (stage._ledger for stage in stages if stage._ledger is not None and trainer.global_step)
        self.ledger = next(continued, None) or Ledger()
        self.accumulation: Accumulation | None = None
        self.weight_of: Callable[[Tensor], Tensor] = Tensor.detach
        self.batch: Batch | None = None
        self.run_patches = Patches()
        self._ban: CollectiveBan | None = None
        self._reset_run([])
        try:
            host.patches.set(trainer, _ATTRIBUTE, self)
            host.patches.callback(self.run_patches.close)
            host.patches.callback(self.ranks.close)
            for stage in stages:
                stage._pipeline, stage._ledger = self, self.ledger
                host.patches.callback(stage._stage_detach)
            for stage in stages:
                stage._stage_attach()
            self.scaling = Scaling.of(host.plugin, host.device, host.patches)
            self.updater = Updater(self)
            host.wrap("optimizer_step", self.updater.optimizer_step)
            host.wrap("trainer_clipping", self.updater.judge)
            LoopHooks(self)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Undo every patch and hook."""
        self.host.patches.close()

    def _reset_run(self, active: list[Stage]) -> None:
        self.run_patches.close()
        self._active = active
        self._hooks: dict[str, list[Callable[..., None]]] = {}
        self.acts = not all(stage._watches_only for stage in active)
        self.recovery: Recovery | None = None
        self.clock: PhaseTimer | None = None
        self.never_reached: UnusedParameters | None = None
        self.losses: deque[tuple[Fate, Tensor]] | None = None
        self.automatic: AutomaticRunner | None = None
        self.manual_windows: ManualWindows | None = None
        self.sharding: Sharding | None = None
        self.backward_passes = 0
        self._started = self.in_backward = self._counters_due = self.is_monitored = False
        self._counters = list(dict.fromkeys(name for stage in active for name in stage._counters))

    def start(self) -> None:
        """Training is about to begin. The Tuner comes here once for each trial, with the callbacks taken away."""
        host, trainer = self.host, self.host.trainer
        present = {id(callback) for callback in trainer.callbacks}
        self._reset_run([stage for stage in self.stages if stage._while_tuning or id(stage) in present])
        monitors = (getattr(callback, "monitor", None) for callback in trainer.callbacks)
        self.is_monitored = any(
            str(name).startswith(("grad/", "grad_norm/", "weight_norm/", "update_ratio/")) for name in monitors
        )
        self.catalogue = ParameterIndex(host.module)
        self.reader = host.batch_reader()
        self.sharding = strategies.sharding(host.strategy)
        self.run("_stage_start")
        if host.module.automatic_optimization and (self.accumulation or self.recovery):
            self.automatic = AutomaticRunner(self, self.run_patches)
        elif self.accumulation:
            self.manual_windows = ManualWindows(self, self.accumulation)
        host.publish(self._counter_figures())
        self._started = True

    def end(self, error: BaseException | None) -> None:
        self.batch = None
        try:
            self.settle()
        except RuntimeError:
            # The error that ends the run may have left the device unable to answer.
            if error is None:
                raise
        lost = self.ledger.lose_open_batches()
        self._write(counters=self._counters_due or lost > 0)
        if self._started:
            self.run("_stage_fit_end", error)

    def hooks(self, name: str) -> list[Callable[..., None]]:
        if name not in self._hooks:
            default = getattr(Stage, name)
            self._hooks[name] = [getattr(s, name) for s in self._active if getattr(type(s), name) is not default]
        return self._hooks[name]

    def run(self, name: str, *arguments: Any) -> None:
        for method in self.hooks(name):
            method(*arguments)

    def begin_batch(self, batch: Batch) -> None:
        self.batch = batch
        if self.losses and batch.opens_window:
            self.losses.clear()
        self.run("_stage_batch_start", batch)
        self.switch_phase("forward")

    def end_batch(self, *, ends_step: bool) -> None:
        batch, self.batch = self.batch, None
        if self.clock:
            self.clock.end_batch(self.ledger.seconds, ends_step=ends_step)
        try:
            self.run("_stage_batch_end", batch)
        finally:
            self._write(counters=self._counters_due or (ends_step and self.host.logs_now))

    @contextmanager
    def outside_batch(self) -> Iterator[None]:
        """Room for optimizer steps that no `training_step` takes."""
        self.batch = Batch({}, self.host.batch_index, opens_window=False)
        yield
        self.end_batch(ends_step=False)

    def switch_phase(self, phase: str | None) -> str | None:
        return self.clock.switch(phase) if self.clock and self.batch else None

    def record(self, record: Record) -> None:
        assert self.batch is not None
        self.batch.steps.append(record)
        self.ledger.pending.append(record)
        wanted = record.skipped or record.readers or (record.logs and self._counters)
        if wanted or is_cpu(self.host.device) or len(self.ledger.pending) >= MOST_PENDING:
            self.settle()

    def settle(self) -> None:
        if self.ledger.pending:
            for record in self.ledger.settle():
                self._counters_due |= record.skipped is not None
                self.run("_stage_recorded", record)

    def publish(
        self, figures: Mapping[str, float], record: Record, *, log: bool = True, progress_bar: bool = False
    ) -> None:
        """Hand a step's figures to `callback_metrics`, and with `log` to the loggers."""
        tagged = {name + record.suffix: value for name, value in figures.items()}
        self.host.publish(tagged, progress_bar=progress_bar)
        if log:
            self.writer.add(tagged, record.log_step)

    def log_counters_soon(self) -> None:
        self._counters_due = True

    def event(self, phase: str, shapes: list[str], outcome: str, *, dropped: bool) -> dict[str, Any]:
        """The ledger's entry for a lack of memory in the running batch."""
        where = {"step": self.host.trainer.global_step, "batch": self.host.batch_index, "rank": self.ranks.rank}
        return {**where, "phase": phase, "shapes": shapes[:16], "outcome": outcome, "dropped": dropped}

    def without_collectives(self, message: str) -> AbstractContextManager[None]:
        if self.ranks.size == 1:
            return nullcontext()
        self._ban = self._ban or CollectiveBan(self.host.patches)
        return self._ban.enforced(message)

    def _counter_figures(self) -> dict[str, float]:
        counts = self.ledger.counts
        causes = [f"skipped_{cause}" for cause in SKIP_CAUSES if counts[f"skipped_{cause}"] and self._counters]
        return {f"grad/{name}": float(counts[name]) for name in (*self._counters, *causes)}

    def _write(self, *, counters: bool) -> None:
        if counters:
            self._counters_due = False
            figures = self._counter_figures()
            self.host.publish(figures)
            self.writer.add(figures, self.host.log_step)
        self.writer.flush()
