"""Skipping bad steps."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_gradkit.callbacks.base import GradKitCallback, refuse_several
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.diagnosis.guarding import GuardMemory, GuardStage
from lightning_gradkit.diagnosis.missing import MissingGradients
from lightning_gradkit.diagnosis.replay import Diagnosis
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.files import run_folder
from lightning_gradkit.trainer.piece import Piece
from lightning_gradkit.utils.patches import Patches
from lightning_gradkit.utils.validation import check_choice, check_int, check_positive
from lightning_gradkit.utils.versions import with_version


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

    def _build_stage(self, context: RunContext) -> Stage:
        diagnosis = missing = None
        if self.diagnose and len(context.stats.incidents) < self.max_incidents:
            folder = self.incident_dir or posixpath.join(run_folder(context.trainer, context.control), "incidents")
            diagnosis = Diagnosis(context, folder, self.max_incidents, save_weights=self.save_weights)
        if self.missing_gradients != "ignore":
            missing = MissingGradients(context.backend, context.control, raises=self.missing_gradients == "raise")
        return GuardStage(context, self._memory, self.max_consecutive, self.spike_sigmas, diagnosis, missing)
