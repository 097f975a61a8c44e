"""Judging each step, and undoing what a bad one has left behind."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lightning_gradkit.core.batch import MicroBatch, MicroBatchStatus
from lightning_gradkit.core.records import SkipReason, StepRecord
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.core.step import Step
from lightning_gradkit.diagnosis.missing import MissingGradients
from lightning_gradkit.diagnosis.replay import Diagnosis, describe_incident
from lightning_gradkit.model.snapshots import BufferSnapshot, ModuleState
from lightning_gradkit.ops.spikes import SpikeDetector
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.utils.messages import announce, log, warn
from lightning_gradkit.utils.versions import NUMBER, MapOf, check_state, damaged

SPIKE_PATIENCE = 5
MOST_LOSSES = 4096


class GuardMemory:
    """What checkpoints keep of the guard, for each optimizer: its skips in a row, and its latest norms."""

    def __init__(self) -> None:
        self._in_a_row: dict[int, int] = {}
        self._detectors: dict[int, SpikeDetector] = {}

    @property
    def longest_streak(self) -> int:
        return max(self._in_a_row.values(), default=0)

    def count_skip(self, optimizer: int) -> None:
        self._in_a_row[optimizer] = self._in_a_row.get(optimizer, 0) + 1

    def end_streak(self, optimizer: int) -> None:
        self._in_a_row.pop(optimizer, None)

    def forgive(self, limit: int) -> None:
        """A run that was stopped at the limit gets a fresh allowance."""
        self._in_a_row = {key: skips for key, skips in self._in_a_row.items() if skips < limit}

    def detector(self, optimizer: int) -> SpikeDetector:
        return self._detectors.setdefault(optimizer, SpikeDetector())

    def state_dict(self) -> dict[str, Any]:
        spikes = {key: [list(found.norms), list(found.spikes)] for key, found in self._detectors.items()}
        return {"in_a_row": dict(self._in_a_row), "spikes": spikes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._in_a_row = dict(state["in_a_row"])
        self._detectors = {key: SpikeDetector(*lists) for key, lists in state["spikes"].items()}

    @staticmethod
    def check(state: Mapping[str, Any], what: str) -> None:
        check_state(state, {"in_a_row": MapOf(int, int), "spikes": MapOf(int, [[NUMBER]])}, what)
        if any(len(lists) != 2 for lists in state["spikes"].values()):
            raise damaged(what, "an entry of ['spikes'] is not a pair of lists")


class GuardStage(Stage):
    """The stage of `GradientGuard`, whose docstring explains the arguments."""

    counters = ("skipped_steps",)

    def __init__(
        self,
        context: RunContext,
        memory: GuardMemory,
        max_consecutive: int,
        spike_sigmas: float | None,
        diagnosis: Diagnosis | None,
        missing: MissingGradients | None,
    ) -> None:
        self._backend, self._stats, self._control = context.backend, context.stats, context.control
        self._memory, self._max_consecutive, self._spike_sigmas = memory, max_consecutive, spike_sigmas
        self._diagnosis, self._missing = diagnosis, missing
        self._module_state = ModuleState(context.backend.model)
        self._buffers: BufferSnapshot | None = None
        self._losses: deque[tuple[MicroBatchStatus, Tensor]] = deque(maxlen=MOST_LOSSES)
        self._ran_backward = False
        self._latest_fault = ""
        memory.forgive(max_consecutive)

    def before_forward(self, batch: MicroBatch) -> None:
        self._ran_backward = False
        if batch.opens_window:
            self._losses.clear()
            self._buffers = self._module_state.buffers()
        if self._diagnosis:
            self._diagnosis.hold(batch)

    def before_backward(self, batch: MicroBatch, loss: Tensor) -> None:
        self._ran_backward = True
        self._losses.append((batch.status, loss.detach()))

    def measure(self, step: Step) -> None:
        if self._missing:
            self._missing.observe()

    def check(self, step: Step) -> None:
        # The largest norm on any rank, and whether any overflowed. This is the guard's one read of the device.
        norm, overflow = self._control.max([step.gradients.norm(), step.overflow])
        key, is_bad = step.optimizer_index, bool(overflow) or not math.isfinite(norm)
        step.set_overflow(is_bad and self._backend.scaling is not None)
        if is_bad:
            self._judge_bad_step(step)
        elif self._is_spike(key, norm):
            step.skip(SkipReason.SPIKE)
            self._tell(step, SkipReason.SPIKE, f"its gradient norm of {norm:.4g} is a spike.")
        else:
            self._memory.end_streak(key)
        if step.skip_reason in (SkipReason.NONFINITE, SkipReason.SPIKE):
            self._memory.count_skip(key)

    def after_batch(self, batch: MicroBatch, records: Sequence[StepRecord]) -> None:
        bad = [bool(record.skip_reason and record.skip_reason.is_bad_gradient) for record in records]
        # A module that meets NaN and returns early gives no bad step, but its buffers are poisoned all the same.
        unjudged = not (batch.status.kept and self._ran_backward)
        if self._buffers and (any(bad) or unjudged):
            self._buffers.restore(only_poisoned=not (bad and all(bad)))
        if self._diagnosis and records:
            self._diagnosis.release()
        if records and self._memory.longest_streak >= self._max_consecutive:
            raise RuntimeError(
                f"GradientGuard stops the run: it has skipped `max_consecutive={self._max_consecutive}` steps in a "
                f"row, up to step {records[-1].step}. The weights are those from before the first of them."
                f"{self._latest_fault} Fix the data or the model, lower the learning rate, or raise `max_consecutive`."
            )
        if self._missing:
            self._missing.report(at_epoch_end=False)

    def after_epoch(self) -> None:
        if self._missing:
            self._missing.report(at_epoch_end=True)

    def before_checkpoint(self) -> None:
        # In mid-window, a bad batch is not judged yet. The checkpoint shares the buffers' memory.
        if self._buffers:
            self._buffers.restore(only_poisoned=True)

    def _is_spike(self, key: int, norm: float) -> bool:
        if self._spike_sigmas is None:
            return False
        patience = max(1, min(SPIKE_PATIENCE, self._max_consecutive - 1))
        return self._memory.detector(key).is_spike(norm, self._spike_sigmas, patience)

    def _judge_bad_step(self, step: Step) -> None:
        """An overflow is routine if the losses are finite, the scale can fall, and it does not recur unscaled."""
        routine = False
        if (scaling := self._backend.scaling) is not None:
            bad_loss = any(status.kept and not loss.isfinite().all() for status, loss in self._losses)
            routine = not self._control.any(bad_loss) and float(scaling.scale()) > scaling.floor
        if self._buffers and self._backend.model.automatic_optimization:
            self._buffers.restore()
        verdict = self._diagnosis.examine() if self._diagnosis else None
        if routine and not (verdict and verdict.finding):
            step.skip(SkipReason.OVERFLOW)
            return
        step.skip(SkipReason.NONFINITE)
        if self._diagnosis is None or verdict is None:
            self._tell(step, SkipReason.NONFINITE, "its gradient is not finite.")
            return
        incident = self._diagnosis.file(verdict, step.record.step)
        if self._diagnosis.is_spent:
            self._diagnosis = None
        self._latest_fault = f" At step {step.record.step}: {describe_incident(incident)}"
        if self._control.rank == 0:
            saved = f"See {incident['file']}" if incident["file"] else f"No file was written: {incident['file_error']}"
            message = f"{_opening(step)} its gradient is not finite. {describe_incident(incident)} {saved}"
            log.info(message)
            warn(message)

    def _tell(self, step: Step, reason: SkipReason, why: str) -> None:
        if self._control.rank == 0:
            announce(f"{_opening(step)} {why}", self._stats.counts[reason.counter] + 1)


def _opening(step: Step) -> str:
    which = f" of optimizer {step.optimizer_index}" if step.record.suffix else ""
    return f"GradientGuard skipped step {step.record.step}{which}:"
