"""When to take a snapshot, when to hold a trial, and when to go back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.records import SkipReason, StepRecord
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.core.step import Step
from lightning_gradkit.diagnosis.rollback.alarm import PATIENCE, Alarm
from lightning_gradkit.diagnosis.rollback.faults import Faults
from lightning_gradkit.diagnosis.rollback.intent import OwnCourse, WarmRestarts
from lightning_gradkit.diagnosis.rollback.judge import Judge, Response
from lightning_gradkit.diagnosis.rollback.learned import LearnedSettings
from lightning_gradkit.diagnosis.rollback.losses import StepLosses
from lightning_gradkit.diagnosis.rollback.rate_reads import StepRates
from lightning_gradkit.diagnosis.rollback.rates import ScaledRate
from lightning_gradkit.diagnosis.rollback.running_statistics import RunningStatistics
from lightning_gradkit.diagnosis.rollback.snapshots import Snapshot, Snapshots
from lightning_gradkit.diagnosis.rollback.structure import Structure
from lightning_gradkit.diagnosis.rollback.trial import Trial, Verdict
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.seams import wrap_seam
from lightning_gradkit.utils.messages import log, truncate_list, warn

_REMEDY = (
    "Lower the learning rate or `lr_factor`, clip the gradients, or fix the data; "
    "`GradientGuard(drop_bad_samples=True)` keeps samples with NaN away from the weights."
)
_SUSPECT = (
    "When this checkpoint was saved, the loss had been above its usual level since step {}, and DivergenceRollback "
    "can't go back past a resume. If that was damage and not a change in the data, resume from an earlier checkpoint."
)
_CHANGED_IN_ALARM = (
    "The loss has been above its usual level since step {}, and the model was pruned or changed before step {}. "
    "DivergenceRollback can't go back past that. If the rise was damage, resume from an earlier checkpoint."
)
_CROSSED = (
    " The model has changed since that step. Weights that were added, renamed or resized stay as they "
    "were, and may not suit the others."
)


class Limits(NamedTuple):
    """Those arguments of `DivergenceRollback` that its stage goes by."""

    every_n_steps: int
    max_rollbacks: int
    lr_factor: float


@dataclass
class RollbackMemory:
    """What checkpoints keep: the usual losses, the rollbacks' factor on the rate, and the rises that are meant."""

    alarm: Alarm = field(default_factory=Alarm)
    lr_scale: float = 1.0
    course: OwnCourse = field(default_factory=OwnCourse)
    restarts: WarmRestarts = field(default_factory=WarmRestarts)
    # Where the alarm began that stood when the loaded checkpoint was saved.
    suspect_since: int | None = None

    def forget_suspicion(self) -> None:
        self.suspect_since = None

    def lower_rate(self, factor: float) -> None:
        self.lr_scale *= factor


class RollbackStage(Stage):
    """The stage of `DivergenceRollback`. All that it decides on is the same on every rank."""

    counters = ("rollbacks",)

    def __init__(self, context: RunContext, memory: RollbackMemory, snapshots: Snapshots, limits: Limits) -> None:
        self._backend, self._progress = context.backend, context.backend.progress
        self._stats, self._control = context.stats, context.control
        self._memory, self._alarm, self._snapshots, self._limits = memory, memory.alarm, snapshots, limits
        self._losses, self._trial, self._rate = StepLosses(context), Trial(context, snapshots), ScaledRate()
        self._judge = Judge(context, memory.alarm, memory.course, memory.restarts, limits.max_rollbacks)
        self._rates = StepRates(context.backend.device)
        self._restarts, self._structure = memory.restarts, Structure(context, limits.every_n_steps)
        if memory.suspect_since is not None and self._control.rank == 0:
            warn(_SUSPECT.format(memory.suspect_since))
        memory.forget_suspicion()
        self._alarm.restart(self._alarm.history)
        self._faults = Faults(context)
        self._check_due = self._snapshot_due = self._progress.global_step
        self._skipped: int | None = None
        self._learned = LearnedSettings()
        self._is_in_batch = self._is_window_open = self._is_window_stale = self._has_checked = False
        self._statistics = RunningStatistics(self._backend.model)
        self._statistics.mend(self._progress.global_step)
        wrap_seam(context.patches, context.trainer, "validation", self._validate)
        if not any(map(nn.parameter.is_lazy, self._backend.model.parameters())):
            self._take_snapshot()

    def before_forward(self, batch: MicroBatch) -> None:
        self._mend_statistics()
        self._snapshots.loss_weights.before_forward()
        self._is_in_batch = True
        if batch.opens_window:
            self._is_window_stale = False
            self._losses.open_window()
        if self._alarm.stands or self._skipped == self._progress.global_step - 1:  # a second skip would raise it
            self._trial.hold(batch)

    def before_backward(self, batch: MicroBatch, loss: Tensor) -> None:
        self._losses.add_pass(loss)

    def begin_step(self, step: Step) -> None:
        self._snapshots.note_optimizer(step.optimizer)
        self._rate.before_closure(step.optimizer, self._memory.lr_scale)

    def check(self, step: Step) -> None:
        if self._is_window_stale:  # it holds gradients of the weights from before a rollback
            step.skip(SkipReason.NONFINITE)

    def finalize(self, step: Step) -> None:
        self._rate.before_update(step.optimizer, self._memory.lr_scale)
        self._learned.before_update(step.optimizer)

    def after_step(self, step: Step) -> None:
        self._learned.after_update()
        self._rate.undo()
        self._losses.end_step(step, signal=self._structure.wants_snapshot(step))

    def after_batch(self, batch: MicroBatch, records: Sequence[StepRecord]) -> None:
        self._is_in_batch, self._is_window_open = False, not records
        if not records:
            return
        self._snapshots.loss_weights.after_step()
        now, skip_reason = self._progress.global_step, records[-1].skip_reason
        # The guard restores the buffers of a skipped step only after this.
        wants_snapshot = now >= self._snapshot_due and not (skip_reason or self._alarm.stands)
        # A checkpoint is likely to follow the last step of an epoch.
        is_last = self._progress.ends_epoch_or_run
        checks = wants_snapshot or is_last or now >= self._check_due or skip_reason is SkipReason.NONFINITE
        for rates in self._rates.take(self._backend.optimizers, now, everything=checks):
            self._restarts.observe(*rates)
        for step, loss in self._losses.take(everything=checks):
            if self._restarts.is_settling(step) and math.isfinite(loss):
                self._alarm.restart(())
            elif not self._is_lone_skip(records[-1], step):
                self._alarm.observe(step, loss)
            if not math.isfinite(loss):
                checks = True
                self._mention_exempt()
        if self._losses.has_signal:  # the weights are looked at now, and the next good step is kept
            checks, self._snapshot_due = True, now
        if checks:
            self._check_due, self._has_checked = now + self._limits.every_n_steps, True
        if checks and (fault := self._faults.anywhere()):
            self._heal(fault)
        elif (checks or self._alarm.stands) and not skip_reason and self._structure.has_changed(now):
            if self._alarm.stands and self._structure.came_after(self._alarm.since) and self._control.rank == 0:
                warn(_CHANGED_IN_ALARM.format(self._alarm.since, now))
            self._start_afresh()
        elif not self._alarm.stands:
            self._trial.clear()
            if wants_snapshot and self._alarm.since is None:
                self._take_snapshot()
        elif verdict := self._trial.end_step(self._alarm.level):
            self._act_on(verdict)
        if is_last:
            self._snapshots.loss_weights.after_last_batch()

    def after_epoch(self) -> None:
        self._mend_statistics()
        self._check_due = self._progress.global_step  # callbacks change the model between epochs

    def before_save(self) -> None:
        """A checkpoint with NaN would take the place of a good one."""
        if self._is_in_batch or not self._snapshots.kept:
            return
        if fault := self._faults.anywhere():
            self._heal(fault)
            self._is_window_stale = self._is_window_open
        if not self._is_window_open:
            self._statistics.mend(self._progress.global_step)

    def after_run(self, error: BaseException | None) -> None:
        self._rate.undo()
        self._trial.clear()
        self._snapshots.close()

    def has_bad_weights(self) -> bool:
        return bool(self._faults.anywhere() if self._backend.sharding else self._faults.here())

    def _mend_statistics(self) -> None:
        """After a check, once the guard and the precision plugin have put back what they can."""
        is_due, self._has_checked = self._has_checked, False
        if is_due:
            self._statistics.mend(self._progress.global_step)

    def _validate(self, original: Callable[[], object]) -> object:
        """A validation loss of NaN would make `EarlyStopping` end the run."""
        if not self._is_window_open:
            self._statistics.mend(self._progress.global_step)
        return original()

    def _heal(self, fault: str) -> None:
        self._roll_back(self._snapshots.newest_before(self._alarm.since), f"{fault} is not finite")

    def _is_lone_skip(self, record: StepRecord, step: int) -> bool:
        """Such a step has changed nothing. An alarm for each would keep a run with bad data from taking snapshots."""
        if record.skip_reason is not SkipReason.NONFINITE or record.step != step:
            return False
        earlier, self._skipped = self._skipped, step
        return earlier != step - 1

    def _act_on(self, verdict: Verdict) -> None:
        response = self._judge.response_to(verdict, self._progress.global_step)
        if response is Response.ROLL_BACK:
            self._roll_back(verdict.snapshot, verdict.cause)
        elif response is Response.DROP_SNAPSHOTS:
            self._start_afresh()
        elif response is Response.LEARN_THE_LOSS_ANEW:
            self._alarm.restart(())

    def _start_afresh(self) -> None:
        if self._control.rank == 0 and self._snapshots.kept:
            step = self._progress.global_step
            log.info(f"DivergenceRollback drops its snapshots from before step {step}: the model has been changed.")
        self._alarm.restart(())
        self._trial.clear()
        self._snapshots.discard_all()
        self._take_snapshot()

    def _take_snapshot(self) -> None:
        now = self._progress.global_step
        recent = self._alarm.oldest_recent(now)
        spared = None if recent is None else self._snapshots.newest_before(recent)
        # Alarms that keep coming would otherwise pass one snapshot on for the whole run.
        if spared and recent and recent - spared.step > self._limits.every_n_steps + PATIENCE:
            spared = None
        self._snapshots.take(now, self._alarm.history, spared)
        self._check_due = self._snapshot_due = now + self._limits.every_n_steps

    def _mention_exempt(self) -> None:
        if self._faults.exempt and self._control.rank == 0:
            self._stats.notices.warn_once(
                "rollback_start",
                f"The loss is not finite, and {truncate_list(sorted(self._faults.exempt), 3)} held NaN or inf when "
                "training began. DivergenceRollback can't undo that. Unless it is by design, resume from an earlier "
                "checkpoint.",
            )

    def _roll_back(self, snapshot: Snapshot | None, cause: str) -> None:
        now, limits = self._progress.global_step, self._limits
        while snapshot is not None and not self._snapshots.restore(snapshot, self._learned.keys):
            snapshot = self._snapshots.newest_before(snapshot.step)
        if snapshot is None:
            raise RuntimeError(
                f"DivergenceRollback stops the run: at step {now}, {cause}, and it has no snapshot to go back to. "
                "See its earlier warnings, and restart from the last checkpoint."
            )
        if fault := self._faults.anywhere():
            snapshot.optimizers.reset_newer(self._backend.optimizers)
            fault = self._faults.anywhere()
        if fault:
            raise RuntimeError(
                f"DivergenceRollback stops the run: at step {now}, {fault} is not finite, and the snapshot of step "
                f"{snapshot.step} has no good values for it. Restart from the last checkpoint."
            )
        self._has_checked = True
        self._alarm.restart(snapshot.history)
        self._losses.clear()
        self._trial.clear()
        self._check_due = self._snapshot_due = now + limits.every_n_steps
        if self._stats.counts["rollbacks"] >= limits.max_rollbacks:
            raise RuntimeError(
                f"DivergenceRollback stops the run: at step {now}, {cause}, and `max_rollbacks={limits.max_rollbacks}` "
                f"allows no more rollbacks. The weights are the good ones of step {snapshot.step}. {_REMEDY}"
            )
        self._memory.lower_rate(limits.lr_factor)
        self._stats.record_rollback({"step": now, "restored_step": snapshot.step, "cause": cause})
        has_crossed = self._structure.has_changed(now)
        if self._control.rank == 0:
            scale = self._memory.lr_scale
            message = (
                f"DivergenceRollback went back from step {now} to the weights of step {snapshot.step}: {cause}. "
                f"Training goes on with the next batch{'' if scale == 1 else f', at {scale:g} times the learning rate'}"
                f". That is rollback {self._stats.counts['rollbacks']} of at most {limits.max_rollbacks}."
            )
            if switches := self._snapshots.switched_back:
                message += f" Buffers went back too. Set again any meant to last: {truncate_list(switches, 3)}."
            message += _CROSSED if has_crossed else ""
            log.info(message)
            warn(message)
        if has_crossed:
            self._start_afresh()
