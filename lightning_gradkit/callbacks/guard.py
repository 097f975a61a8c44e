"""Skipping bad steps."""

import math
import os
import posixpath
from collections import deque
from typing import Any

import torch
from typing_extensions import override

from lightning_gradkit.callbacks.base import GradKitCallback
from lightning_gradkit.diagnosis.replay import Diagnosis, describe_incident
from lightning_gradkit.model.parameters import UnusedParameters
from lightning_gradkit.model.snapshots import BufferSnapshot, ModuleState
from lightning_gradkit.ops.shards import largest_on_any_rank
from lightning_gradkit.ops.spikes import SpikeDetector
from lightning_gradkit.ops.tensors import is_cpu, read
from lightning_gradkit.step.context import Batch, Step
from lightning_gradkit.utils.messages import announce, log, truncate_list, warn
from lightning_gradkit.utils.validation import check_choice, check_int, check_positive
from lightning_gradkit.utils.versions import check_version, with_version

SPIKE_PATIENCE = 5
# Parameters without a gradient are named after this many steps, or at the end of a shorter first epoch.
MISSING_AFTER_STEPS = 50


class GradientGuard(GradKitCallback):
    """Skips a step whose gradient is not finite, on all ranks alike, and says where the fault arose.

    Weights, optimizer state and step-interval schedulers stay as they were, and buffers such as
    BatchNorm statistics are restored. A loss scaler's routine overflows raise no alarm.

    Args:
        max_consecutive: Stop the run, with its good weights, after this many skips in a row.
        spike_sigmas: Also skip a step whose norm is this many deviations above the mean of the last 128.
        missing_gradients: "warn" of, "raise" on or "ignore" trainable parameters that never get a gradient.
        diagnose: Replay the first bad steps to find the faulty module, and write incident files. This
            keeps the batches of the open accumulation window in memory.
        max_incidents: How many bad steps of a run are diagnosed.
        incident_dir: Where incident files go. The default is `incidents` in the logger's folder.
        save_weights: Put the weights into incident files too.
    """

    _counters = ("skipped_steps",)
    _run_attributes = ("_diagnosis", "_module_state", "_buffers")
    _in_a_row: dict[int, int]
    _detectors: dict[int, SpikeDetector]

    def __init__(
        self,
        max_consecutive: int | float = 20,
        spike_sigmas: float | None = None,
        missing_gradients: str = "warn",
        diagnose: bool = True,
        max_incidents: int | float = 3,
        incident_dir: str | os.PathLike | None = None,  # type: ignore[type-arg]
        save_weights: bool = False,
    ) -> None:
        self.max_consecutive = check_int("max_consecutive", max_consecutive)
        self.spike_sigmas = None if spike_sigmas is None else check_positive("spike_sigmas", spike_sigmas)
        self.missing_gradients = check_choice("missing_gradients", missing_gradients, ("warn", "raise", "ignore"))
        self.diagnose = diagnose
        self.max_incidents = check_int("max_incidents", max_incidents)
        self.incident_dir = None if incident_dir is None else os.fspath(incident_dir)
        self.save_weights = save_weights
        self._forget_run()

    @override
    def state_dict(self) -> dict[str, Any]:
        spikes = {key: [list(found.norms), list(found.spikes)] for key, found in self._detectors.items()}
        return with_version(in_a_row=dict(self._in_a_row), spikes=spikes)

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict, "The checkpoint's GradientGuard state")
        self._in_a_row = dict(state_dict["in_a_row"])
        self._detectors = {key: SpikeDetector(*lists) for key, lists in state_dict["spikes"].items()}
        self._used = False

    @override
    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        # In mid-window, a bad batch is not judged yet. The checkpoint shares the buffers' memory.
        if buffers := getattr(self, "_buffers", None):
            buffers.restore(only_poisoned=True)

    @override
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._name_missing()

    def _forget_run(self) -> None:
        self._in_a_row = {}
        self._detectors = {}

    def _stage_attach(self) -> None:
        self._refuse_company(GradientGuard, "GradientGuard")

    def _stage_start(self) -> None:
        pipeline = self._pipeline
        pipeline.losses = deque(maxlen=4096)
        # A run that was stopped gets a fresh allowance.
        self._in_a_row = {key: n for key, n in self._in_a_row.items() if n < self.max_consecutive}
        self._module_state = ModuleState(pipeline.host.module)
        self._buffers: BufferSnapshot | None = None
        self._latest_fault = ""
        self._missing_due = self.missing_gradients != "ignore"
        if self._missing_due:
            pipeline.never_reached = pipeline.never_reached or UnusedParameters(pipeline.catalogue.parameters)
        self._diagnosis: Diagnosis | None = None
        if self.diagnose and len(pipeline.ledger.incidents) < self.max_incidents:
            folder = self.incident_dir or posixpath.join(pipeline.host.output_folder(), "incidents")
            self._diagnosis = Diagnosis(pipeline, folder, save_weights=self.save_weights)

    def _stage_batch_start(self, batch: Batch) -> None:
        self._backward_passes = self._pipeline.backward_passes
        if batch.opens_window:
            self._buffers = self._module_state.buffers()
        if self._diagnosis:
            self._diagnosis.hold(batch)

    def _stage_guard(self, step: Step) -> None:
        norm, overflow = self._verdict(step)
        key, bad = step.optimizer_index, overflow or not math.isfinite(norm)
        step.overflow = bad and self._pipeline.scaling is not None
        if bad:
            self._judge_bad_step(step)
        elif self.spike_sigmas and self._is_spike(key, norm):
            step.skip("spike")
            self._tell(step, f"its gradient norm of {norm:.4g} is a spike.")
        else:
            self._in_a_row.pop(key, None)
        if step.record.skipped in ("nonfinite", "spike"):
            self._in_a_row[key] = self._in_a_row.get(key, 0) + 1

    def _verdict(self, step: Step) -> tuple[float, bool]:
        """The largest norm on any rank, and whether any overflowed. This is the guard's one read of the device."""
        norm, ranks = step.gradients.norm(), self._pipeline.ranks
        if ranks.size > 1 and not is_cpu(norm.device):
            values = largest_on_any_rank(torch.stack([norm, torch.as_tensor(step.overflow).to(norm)])).tolist()
        else:
            values = ranks.max(read([norm, step.overflow]))
        return values[0], bool(values[1])

    def _is_spike(self, key: int, norm: float) -> bool:
        assert self.spike_sigmas is not None
        patience = max(1, min(SPIKE_PATIENCE, self.max_consecutive - 1))
        return self._detectors.setdefault(key, SpikeDetector()).is_spike(norm, self.spike_sigmas, patience)

    def _judge_bad_step(self, step: Step) -> None:
        """An overflow is routine if the losses are finite, the scale can fall, and it does not recur unscaled."""
        pipeline = self._pipeline
        routine = False
        if pipeline.scaling is not None:
            bad_loss = any(fate.kept and not loss.isfinite().all() for fate, loss in pipeline.losses or ())
            routine = not pipeline.ranks.any(bad_loss) and float(pipeline.scaling.scale()) > pipeline.scaling.floor
        if self._buffers and pipeline.host.module.automatic_optimization:
            self._buffers.restore()
        verdict = self._diagnosis.examine() if self._diagnosis else None
        if routine and not (verdict and verdict.finding):
            step.skip("overflow")
            return
        step.skip("nonfinite")
        if self._diagnosis is None or verdict is None:
            self._tell(step, "its gradient is not finite.")
            return
        incident = self._diagnosis.file(verdict, step.record.step)
        pipeline.ledger.incidents.append(incident)
        if len(pipeline.ledger.incidents) >= self.max_incidents:
            self._diagnosis = None
        self._latest_fault = f" At step {step.record.step}: {describe_incident(incident)}"
        if pipeline.ranks.rank == 0:
            saved = f"See {incident['file']}" if incident["file"] else f"No file was written: {incident['file_error']}"
            message = f"{self._opening(step)} its gradient is not finite. {describe_incident(incident)} {saved}"
            log.info(message)
            warn(message)

    def _opening(self, step: Step) -> str:
        which = f" of optimizer {step.optimizer_index}" if step.record.suffix else ""
        return f"GradientGuard skipped step {step.record.step}{which}:"

    def _tell(self, step: Step, why: str) -> None:
        if self._pipeline.ranks.rank == 0:
            announce(f"{self._opening(step)} {why}", self._pipeline.ledger.counts[f"skipped_{step.record.skipped}"] + 1)

    def _stage_batch_end(self, batch: Batch) -> None:
        bad = [record.skipped in ("overflow", "nonfinite", "spike") for record in batch.steps]
        # A module that meets NaN and returns early gives no bad step, but its buffers are poisoned all the same.
        unjudged = not batch.fate.kept or self._backward_passes == self._pipeline.backward_passes
        if self._buffers and (any(bad) or unjudged):
            self._buffers.restore(only_poisoned=not (bad and all(bad)))
        if self._diagnosis and batch.steps:
            self._diagnosis.release()
        if max(self._in_a_row.values(), default=0) >= self.max_consecutive:
            raise RuntimeError(
                f"GradientGuard stops the run: it has skipped `max_consecutive={self.max_consecutive}` steps in a "
                f"row, up to step {batch.steps[-1].step}. The weights are those from before the first of them."
                f"{self._latest_fault} Fix the data or the model, lower the learning rate, or raise `max_consecutive`."
            )
        if (
            self._missing_due
            and self._pipeline.never_reached
            and self._pipeline.never_reached.steps >= MISSING_AFTER_STEPS
        ):
            self._name_missing()

    def _name_missing(self) -> None:
        tracker = self._pipeline.never_reached if hasattr(self, "_pipeline") else None
        if tracker is None or not tracker.steps or not self._missing_due:
            return
        self._missing_due = False
        if names := tracker.names(self._pipeline.ranks):
            message = (
                f"These trainable parameters have had no gradient in {tracker.steps} steps: {truncate_list(names, 20)}. Use "
                "them in the loss, freeze them with `requires_grad_(False)`, or set `missing_gradients='ignore'`."
            )
            if self.missing_gradients == "raise":
                raise RuntimeError(message)
            if self._pipeline.ranks.rank == 0:
                warn(message)
