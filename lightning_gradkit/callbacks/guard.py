"""Skipping bad steps."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_gradkit.callbacks.base import GradKitCallback, refuse_several
from lightning_gradkit.core.assembly import Plan
from lightning_gradkit.core.schedule import AsFramework
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.diagnosis.bad_samples import BadSamples
from lightning_gradkit.diagnosis.guarding import GuardStage, Limits, Tools
from lightning_gradkit.diagnosis.memory import GuardMemory
from lightning_gradkit.diagnosis.missing import MissingGradients
from lightning_gradkit.diagnosis.replay import Diagnosis
from lightning_gradkit.diagnosis.spikes import SpikeSources
from lightning_gradkit.diagnosis.window import HeldWindow, why_no_replay
from lightning_gradkit.model.moving import MovingWeights
from lightning_gradkit.model.weights import Slots
from lightning_gradkit.trainer import strategies
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.files import run_folder
from lightning_gradkit.trainer.indices import DatasetIndices
from lightning_gradkit.trainer.peers import Peers
from lightning_gradkit.trainer.piece import Piece
from lightning_gradkit.trainer.undo import WindowUndo
from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.patches import Patches
from lightning_gradkit.utils.validation import check_choice, check_int, check_positive
from lightning_gradkit.utils.versions import with_version


class GradientGuard(GradKitCallback):
    """Skips a step whose gradient is not finite, on all ranks alike, and says where the fault arose.

    Weights, optimizer state and step-interval schedulers stay as they were. Buffers, torchmetrics and
    the epoch's logged means are restored. A loss scaler's routine overflows raise no alarm.

    Args:
        max_consecutive: Stop the run, with its good weights, after this many skips in a row.
        spike_sigmas: Also skip a step whose norm is this many deviations above the mean of the last 128.
        missing_gradients: "warn" of, "raise" on or "ignore" trainable parameters that never get a gradient.
        diagnose: Replay the first bad steps to find the faulty module, and write incident files. This
            keeps the batches of the open accumulation window in memory.
        max_incidents: How many bad steps of a run are diagnosed.
        incident_dir: Where incident files go. The default is `incidents` in the logger's folder.
        save_weights: Put the weights into incident files too.
        drop_bad_samples: Find the rows that make a step bad, list them in `bad_samples.jsonl`, and apply
            the gradient of all the others. If that is less than half of them, the step is skipped.
        across_optimizers: Judge the optimizers that step after one backward pass as one, so that all of
            them skip or none does.
    """

    _bundled_as = "GradientGuard"
    _indices: DatasetIndices | None = None
    _stops_on_bad_weights = True
    _has_recovery = False

    def __init__(
        self,
        max_consecutive: int | float = 20,
        spike_sigmas: float | None = None,
        missing_gradients: str = "warn",
        diagnose: bool = True,
        max_incidents: int | float = 3,
        incident_dir: str | os.PathLike | None = None,  # type: ignore[type-arg]
        save_weights: bool = False,
        drop_bad_samples: bool = False,
        across_optimizers: bool = False,
    ) -> None:
        self.max_consecutive = check_int("max_consecutive", max_consecutive)
        self.spike_sigmas = None if spike_sigmas is None else check_positive("spike_sigmas", spike_sigmas)
        self.missing_gradients = check_choice("missing_gradients", missing_gradients, ("warn", "raise", "ignore"))
        self.diagnose = diagnose
        self.max_incidents = check_int("max_incidents", max_incidents)
        self.incident_dir = None if incident_dir is None else os.fspath(incident_dir)
        self.save_weights = save_weights
        self.drop_bad_samples = drop_bad_samples
        self.across_optimizers = across_optimizers
        self._forget_run()

    @override
    def state_dict(self) -> dict[str, Any]:
        return with_version(**self._memory.state_dict())

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_state(state_dict)
        self._memory.load_state_dict(state_dict)
        self._used = False

    def _check_state(self, state: Mapping[str, Any]) -> None:
        GuardMemory.check(state, "The checkpoint's GradientGuard state")

    def _forget_run(self) -> None:
        self._memory = GuardMemory()

    def _prepare(self, trainer: Trainer, pieces: Sequence[Piece], patches: Patches) -> None:
        refuse_several(pieces, GradientGuard)
        self._stops_on_bad_weights = not any(is_a(piece, "DivergenceRollback") for piece in pieces)
        self._has_recovery = any(is_a(piece, "OOMSkip", "OOMSplit") for piece in pieces)
        if self.drop_bad_samples:
            self._refuse_to_drop(why_no_replay(trainer))
        if self.drop_bad_samples or (self.diagnose and self.spike_sigmas):
            patches.set(self, "_indices", DatasetIndices(trainer, patches))

    def _request(self, plan: Plan, trainer: Trainer) -> Plan:
        plan = replace(plan, is_guarded=True)
        if not self.drop_bad_samples:
            return plan
        waits = strategies.why_backward_is_needed(trainer.strategy)
        self._refuse_to_drop(why_no_replay(trainer) or (waits and f"with {waits}, one rank can't run the model alone"))
        # A short last window stays as it would be without this callback.
        return replace(plan, reruns=True, default_policy=plan.default_policy if self._has_recovery else AsFramework)

    def _refuse_to_drop(self, reason: str | None) -> None:
        if reason:
            raise ValueError(
                f"GradientGuard can't look for bad samples in this run: {reason}. Remove `drop_bad_samples=True`, and "
                "it skips bad steps whole."
            )

    def _moving_weights(self, context: RunContext, window: HeldWindow) -> MovingWeights:
        strategy, room = context.trainer.strategy, context.backend.room
        if strategies.is_sharded(strategy) or is_a(strategy, "DeepSpeedStrategy"):
            return MovingWeights((), (), room)
        trained, untrained = Slots.of(context.backend.model, window.trained)
        # In manual optimisation, a weight without a gradient may have just had its step.
        trained = trained if context.backend.model.automatic_optimization else []
        return MovingWeights(untrained, trained, room, for_reruns=self.drop_bad_samples)

    def _build_stage(self, context: RunContext) -> Stage:
        backend, drops = context.backend, self.drop_bad_samples
        window = HeldWindow(context, self._indices, guards_data=drops)
        weights = self._moving_weights(context, window)
        undo = WindowUndo(context.trainer, context.patches, backend.room, weights, keeps_bindings=drops)
        needs_folder = drops or (self.diagnose and not self.incident_dir)
        folder = run_folder(context.trainer, context.control) if needs_folder else ""
        diagnosis = missing = None
        if self.diagnose:
            incidents = self.incident_dir or posixpath.join(folder, "incidents")
            diagnosis = Diagnosis(context, window, incidents, self.max_incidents, save_weights=self.save_weights)
        if self.missing_gradients != "ignore":
            missing = MissingGradients(backend, context.control, raises=self.missing_gradients == "raise")
        spikes = SpikeSources(context, window, self.max_incidents if self.diagnose and self.spike_sigmas else 0)
        peers = Peers(context) if self.across_optimizers and len(backend.optimizers) > 1 else None
        bad_samples = BadSamples(context, window, undo, folder) if drops else None
        limits = Limits(self.max_consecutive, self.spike_sigmas, self._stops_on_bad_weights)
        tools = Tools(undo, window, spikes, diagnosis, bad_samples, missing, peers)
        return GuardStage(context, self._memory, limits, tools)
