"""Judging each step, and undoing what a bad one has left behind."""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_gradkit.core.batch import MicroBatch, MicroBatchStatus
from lightning_gradkit.core.records import SkipReason, StepRecord
from lightning_gradkit.core.repair import RepairingStage, Rerun
from lightning_gradkit.core.step import Step
from lightning_gradkit.diagnosis.bad_samples import BadSamples
from lightning_gradkit.diagnosis.growth import NormGrowth
from lightning_gradkit.diagnosis.memory import GuardMemory
from lightning_gradkit.diagnosis.missing import MissingGradients
from lightning_gradkit.diagnosis.replay import Diagnosis, Verdict, describe_incident
from lightning_gradkit.diagnosis.spikes import SpikeSources
from lightning_gradkit.diagnosis.weights import WeightCheck
from lightning_gradkit.diagnosis.window import HeldWindow
from lightning_gradkit.model.bindings import poisoned_attributes
from lightning_gradkit.model.isolation import untouched
from lightning_gradkit.ops.losses import as_scalar
from lightning_gradkit.ops.norms import total_norm
from lightning_gradkit.ops.tensors import local
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.numeric_errors import NumericErrors
from lightning_gradkit.trainer.peers import Peers
from lightning_gradkit.trainer.undo import WindowUndo
from lightning_gradkit.utils.messages import announce, log, truncate_list, warn

SPIKE_PATIENCE = 5
MOST_LOSSES = 4096
# A bad loss with a finite gradient no longer starts a search, once this many in a row have dropped nothing.
MOST_IDLE_SEARCHES = 3
# Above this, a value's square overflows fp32 and bf16.
LARGEST_SQUARED = math.sqrt(torch.finfo(torch.float32).max)
_MOVED_EARLY = "the weights were not finite after the optimizer's first move, which a bad gradient can cause."
_REMEDY = " Fix the data or the model, lower the learning rate, or raise `max_consecutive`."


@dataclass(frozen=True)
class Limits:
    """`GradientGuard`'s docstring explains the first two. `stops_on_bad_weights` is False if a rollback mends them."""

    max_consecutive: int
    spike_sigmas: float | None
    stops_on_bad_weights: bool


@dataclass(frozen=True)
class Tools:
    """What the guard works with. A tool that the user has turned off is None."""

    undo: WindowUndo
    window: HeldWindow
    spikes: SpikeSources
    diagnosis: Diagnosis | None
    bad_samples: BadSamples | None
    missing: MissingGradients | None
    peers: Peers | None


class GuardStage(RepairingStage):
    """The stage of `GradientGuard`."""

    def __init__(self, context: RunContext, memory: GuardMemory, limits: Limits, tools: Tools) -> None:
        self._backend, self._stats, self._control = context.backend, context.stats, context.control
        self._memory, self._limits, self._tools, self._undo = memory, limits, tools, tools.undo
        self.repairs = tools.bad_samples is not None
        self.counters = ("skipped_steps", "bad_samples") if self.repairs else ("skipped_steps",)
        self._weights = WeightCheck(context.backend, context.control)
        self._errors = NumericErrors(context)
        self._losses: deque[tuple[MicroBatchStatus, Tensor]] = deque(maxlen=MOST_LOSSES)
        self._reading: list[float] | None = None
        self._damaged: list[str] = []
        self._ran_backward = self._is_huge = False
        self._idle_searches, self._rollbacks = 0, context.stats.counts["rollbacks"]
        self._judged_round: int | None = None
        self._round_skipped: SkipReason | None = None
        self._latest_fault, self._growth = "", NormGrowth()
        memory.forgive(limits.max_consecutive)

    def before_forward(self, batch: MicroBatch) -> None:
        self._ran_backward, self._reading = False, None
        if batch.opens_window:
            self._losses.clear()
            self._errors.forget()
        self._undo.begin_batch(batch)
        if self.repairs or self._diagnosis or not self._tools.spikes.is_spent:
            self._tools.window.hold(batch, self._undo.assigned_by_hooks())
        if self._tools.peers:
            self._tools.peers.restart()

    def before_backward(self, batch: MicroBatch, loss: Tensor) -> None:
        self._ran_backward = True
        self._losses.append((batch.status, loss.detach()))

    def after_backward(self, batch: MicroBatch) -> None:
        if self._tools.peers:
            self._tools.peers.restart()

    def begin_step(self, step: Step) -> None:
        if self._tools.peers:
            self._tools.peers.begin_step(step)

    def repair(self, step: Step) -> Rerun | None:
        losses = [as_scalar(loss).abs() for status, loss in self._losses if status.kept]
        norm, overflow, loss = self._read(step, step.gradients.norm(), sum(losses))
        self._reading = [norm, overflow]
        is_bad = bool(overflow) or not math.isfinite(norm)
        if not is_bad and (math.isfinite(loss) or self._idle_searches >= MOST_IDLE_SEARCHES):
            return None
        self._undo.restore_poisoned_weights()
        if self._tools.bad_samples is None or self._weights.are_to_blame():
            return None
        rerun = self._tools.bad_samples.drop(step.record.step)
        self._idle_searches = 0 if rerun else self._idle_searches + (not is_bad)
        if rerun:
            self._undo.restore()
        return rerun

    def measure(self, step: Step) -> None:
        self._undo.before_update()
        self._weights.before_update()
        if self._tools.missing:
            self._tools.missing.observe()

    def check(self, step: Step) -> None:
        peers, own = self._tools.peers, step.gradients.norm()
        follows = peers is not None and peers.round == self._judged_round
        if follows and self._round_skipped:
            step.set_overflow(False)  # the first optimizer's step has lowered the scale
            step.skip(self._round_skipped)
            return
        if peers is not None and not follows:
            own = total_norm(torch.cat([own.reshape(1), *(each.norms for each in peers.waiting(step, 2.0))]), 2.0)
        norm, overflow = self._reading or self._read(step, own)
        key, is_bad = step.optimizer_index, bool(overflow) or not math.isfinite(norm)
        self._reading, self._is_huge = None, norm > LARGEST_SQUARED
        step.set_overflow(is_bad and self._backend.scaling is not None)
        if is_bad:
            self._judge_bad_step(step)
        elif not follows and self._is_spike(key, norm):
            self._skip(step, SkipReason.SPIKE, f"its gradient norm of {norm:.4g} is a spike.{self._source(step)}")
        if not step.skip_reason:
            self._growth.observe(key, norm)
        if peers is not None:
            self._judged_round, self._round_skipped = peers.round, step.skip_reason

    def finalize(self, step: Step) -> None:
        """Only now, since clipping makes a huge gradient harmless. An optimizer that has an `eps` squares it."""
        if not (self._is_huge and any("eps" in group for group in step.optimizer.param_groups)):
            return
        (largest,) = self._control.max([step.gradients.norm(math.inf)])
        if largest > LARGEST_SQUARED and any(p.dtype != torch.float64 for p in step.gradients.parameters):
            name = type(step.optimizer).__name__
            why = f"its gradient holds a value of {largest:.3g}, whose square would overflow {name}'s state for good."
            self._skip(step, SkipReason.SPIKE, why)

    def after_step(self, step: Step) -> None:
        if step.skip_reason in (SkipReason.NONFINITE, SkipReason.SPIKE):
            self._memory.count_skip(step.optimizer_index)
        elif not step.skip_reason and step.evaluations:
            self._memory.end_streak(step.optimizer_index)
            self._weights.note_update(step.record.step, step.optimizer)

    def after_batch(self, batch: MicroBatch, records: Sequence[StepRecord]) -> None:
        self._follow_rollbacks()
        bad = [bool(record.skip_reason and record.skip_reason.is_bad_gradient) for record in records]
        if bad and all(bad):
            is_routine = all(record.skip_reason is SkipReason.OVERFLOW for record in records)
            (self._undo.restore_after_overflow if is_routine else self._undo.restore)()
            self._undo.bindings.restore(only_poisoned=True)
        # A module that meets NaN and returns early gives no bad step, but its buffers are poisoned all the same.
        elif any(bad) or not (batch.status.kept and self._ran_backward):
            self._undo.restore_poisoned()
        self._undo.end_batch(has_stepped=bool(records))
        if records:
            self._tools.window.release()
        else:
            self._tools.window.make_room()
            self._undo.watch_hooks()
        if self._damaged:  # unless the skip has put back weights that the optimizer had moved early
            self._damaged = self._weights.on_any_rank(self._weights.damaged())
        self._stop_if_damaged(self._damaged)
        if records and self._memory.longest_streak >= self._limits.max_consecutive:
            raise RuntimeError(
                f"GradientGuard stops the run: it has skipped `max_consecutive={self._limits.max_consecutive}` steps "
                f"in a row, up to step {records[-1].step}. The weights are those from before the first of them."
                f"{self._latest_fault}{self._poisoned_state()}{self._own_repair()}{self._growth.hint() or _REMEDY}"
            )
        if self._tools.missing:
            self._tools.missing.report(at_epoch_end=False)

    def after_epoch(self) -> None:
        self._undo.end_epoch()
        self._stop_if_damaged(self._weights.on_any_rank(self._weights.damaged()))
        if self._tools.missing:
            self._tools.missing.report(at_epoch_end=True)

    def mend_buffers(self) -> None:
        self._follow_rollbacks()
        self._undo.restore_buffers(only_poisoned=True)

    def before_checkpoint(self) -> None:
        self._stop_if_damaged(self._weights.damaged())

    def has_bad_weights(self) -> bool:
        return self._weights.has_stopped or bool(self._weights.damaged())

    def _read(self, step: Step, norm: Tensor, *others: Tensor | float) -> list[float]:
        """The largest norm, overflow flag and so on of any rank. This is the guard's one read of the device."""
        values = self._control.max([norm, step.overflow, *others])
        step.gradients.note_ceiling(values[0])
        return values

    def _follow_rollbacks(self) -> None:
        if self._rollbacks != self._stats.counts["rollbacks"]:
            self._rollbacks, self._damaged = self._stats.counts["rollbacks"], []
            self._undo.forget_buffers()
            self._memory.forgive(0)

    @property
    def _diagnosis(self) -> Diagnosis | None:
        diagnosis = self._tools.diagnosis
        return None if diagnosis is None or diagnosis.is_spent else diagnosis

    def _poisoned_state(self) -> str:
        names = [f"`self.{name}`" for name in poisoned_attributes(self._backend.model)]
        if not names:
            return ""
        return (
            f" NaN is left in {truncate_list(names, 3)}, which a skip does not restore. If the next step reads that, "
            "as it does a hidden state, make it a buffer with `register_buffer`."
        )

    def _own_repair(self) -> str:
        if not self._backend.may_repair_in_clipping:
            return ""
        return (
            " The gradient is judged before it is clipped. If you count on clipping to remove NaN or inf, do that in "
            "`on_before_optimizer_step`."
        )

    def _stop_if_damaged(self, names: list[str]) -> None:
        if names and self._limits.stops_on_bad_weights:
            raise self._weights.error(names)

    def _is_spike(self, key: int, norm: float) -> bool:
        if self._limits.spike_sigmas is None:
            return False
        patience = max(1, min(SPIKE_PATIENCE, self._limits.max_consecutive - 1))
        return self._memory.detector(key).is_spike(norm, self._limits.spike_sigmas, patience)

    def _source(self, step: Step) -> str:
        if self._tools.spikes.is_spent:
            return ""
        return self._tools.spikes.explain(step, {status: float(local(loss).sum()) for status, loss in self._losses})

    def _judge_bad_step(self, step: Step) -> None:
        """An overflow is routine if the losses are finite, the scale can fall, and it does not recur unscaled."""
        bad_losses = {status for status, loss in self._losses if status.kept and not local(loss).isfinite().all()}
        self._undo.restore_poisoned_weights()
        damaged = self._weights.damaged()
        has_bad_loss, has_bad_weights = self._control.max([bool(bad_losses), bool(damaged)])
        if has_bad_weights:
            self._damaged = self._weights.on_any_rank(damaged)
            why = f"the weights are not finite, in {truncate_list(self._damaged)}."
            self._skip(step, SkipReason.NONFINITE, _MOVED_EARLY if step.has_moved else why)
            return
        scaling, diagnosis = self._backend.scaling, self._diagnosis
        routine = scaling is not None and not has_bad_loss and float(scaling.scale()) > scaling.floor
        keeps_state = routine and self._undo.is_first_window
        verdict = self._examine(diagnosis, bad_losses, keeps_state=keeps_state) if diagnosis else None
        if routine and not (verdict and verdict.finding):
            step.skip(SkipReason.OVERFLOW)
        elif diagnosis is None or verdict is None:
            raised = self._errors.latest and f"`training_step` {self._errors.latest}."
            self._skip(step, SkipReason.NONFINITE, raised or "its gradient is not finite.")
        else:
            step.skip(SkipReason.NONFINITE)
            if self._backend.model.automatic_optimization:  # the file may hold the buffers
                self._undo.restore_buffers()
            self._tell_incident(step, diagnosis.file(verdict, step.record.step))

    def _examine(self, diagnosis: Diagnosis, bad_losses: set[MicroBatchStatus], *, keeps_state: bool) -> Verdict:
        if self._tools.window.obstacle:
            return diagnosis.examine(bad_losses)
        with untouched(self._backend.model) if keeps_state else nullcontext():
            self._undo.restore_buffers()
            return diagnosis.examine(bad_losses)

    def _tell_incident(self, step: Step, incident: dict[str, Any]) -> None:
        self._latest_fault = f" At step {step.record.step}: {describe_incident(incident)}"
        if self._control.rank == 0:
            saved = f"See {incident['file']}" if incident["file"] else f"No file was written: {incident['file_error']}"
            message = f"{_opening(step)} its gradient is not finite. {describe_incident(incident)}"
            message += f"{self._growth.hint()} {saved}"
            log.info(message)
            warn(message)

    def _skip(self, step: Step, reason: SkipReason, why: str) -> None:
        step.skip(reason)
        if self._control.rank == 0:
            announce(f"{_opening(step)} {why}{self._growth.hint()}", self._stats.counts[reason.counter] + 1)


def _opening(step: Step) -> str:
    which = f" of optimizer {step.optimizer_index}" if step.record.suffix else ""
    return f"GradientGuard skipped step {step.record.step}{which}:"
