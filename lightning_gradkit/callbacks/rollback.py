"""Undoing a divergence."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_gradkit.callbacks.base import GradKitCallback, refuse_several
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.diagnosis.rollback.alarm import Alarm
from lightning_gradkit.diagnosis.rollback.intent import OwnCourse, WarmRestarts
from lightning_gradkit.diagnosis.rollback.snapshots import Snapshots
from lightning_gradkit.diagnosis.rollback.stage import Limits, RollbackMemory, RollbackStage
from lightning_gradkit.diagnosis.rollback.stores import DiskStore, MemoryStore
from lightning_gradkit.trainer import data, strategies
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.numeric_errors import NumericErrors
from lightning_gradkit.trainer.piece import Piece
from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.patches import Patches
from lightning_gradkit.utils.validation import check_int, check_positive
from lightning_gradkit.utils.versions import NUMBER, check_state, with_version


class DivergenceRollback(GradKitCallback):
    """Takes a damaged run back to a good snapshot, on all ranks alike, and goes on with the next batch.

    A snapshot holds weights, buffers, optimizer state, master weights and the loss scale. A rise in the
    loss is not enough for a rollback: a snapshot must be clearly better on the same batches, so data that
    has only changed or become harder causes none. `global_step` and the schedule keep going forward.

    Args:
        every_n_steps: Optimizer steps between snapshots.
        keep: How many snapshots each rank keeps.
        max_rollbacks: Damage after this many rollbacks stops the run, with the last good weights in place.
        lr_factor: Each rollback multiplies the learning rate by this, on top of any scheduler.
        dirpath: A local folder for the snapshots. The default is host memory.
    """

    def __init__(
        self,
        every_n_steps: int | float = 100,
        keep: int | float = 2,
        max_rollbacks: int | float = 5,
        lr_factor: float = 1.0,
        dirpath: str | os.PathLike | None = None,  # type: ignore[type-arg]
    ) -> None:
        self.every_n_steps = check_int("every_n_steps", every_n_steps)
        self.keep = check_int("keep", keep)
        self.max_rollbacks = check_int("max_rollbacks", max_rollbacks, least=0)
        self.lr_factor = check_positive("lr_factor", lr_factor)
        self.dirpath = None if dirpath is None else os.fspath(dirpath)
        if self.dirpath is not None and "://" in self.dirpath:
            raise ValueError(
                f"`dirpath` must be a local folder, but got {self.dirpath!r}. Snapshots last only as long as the run, "
                "so a scratch disk suits them."
            )
        self._forget_run()

    @override
    def state_dict(self) -> dict[str, Any]:
        memory = self._memory
        return with_version(
            losses=list(memory.alarm.history),
            lr_scale=memory.lr_scale,
            rises=memory.course.rises,
            highest_rates=list(memory.restarts.highest),
            **({} if memory.alarm.first is None else {"first_loss": memory.alarm.first}),
            **({"alarm_since": memory.alarm.since} if memory.alarm.stands else {}),
        )

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_state(state_dict)
        course = OwnCourse(rises=state_dict.get("rises", False))
        restarts = WarmRestarts(state_dict.get("highest_rates", ()))
        alarm, since = Alarm(state_dict["losses"], state_dict.get("first_loss")), state_dict.get("alarm_since")
        self._memory = RollbackMemory(alarm, state_dict["lr_scale"], course, restarts, since)
        self._used = False

    def _check_state(self, state: Mapping[str, Any]) -> None:
        schema = {
            "losses": [NUMBER],
            "lr_scale": NUMBER,
            "rises?": bool,
            "highest_rates?": [NUMBER],
            "first_loss?": NUMBER,
            "alarm_since?": int,
        }
        check_state(state, schema, "The checkpoint's DivergenceRollback state")

    def _forget_run(self) -> None:
        self._memory = RollbackMemory()

    def _order(self) -> tuple[int, str]:
        return -2, ""  # before the guard and the precision plugin, which would stop a run that this can heal

    def _prepare(self, trainer: Trainer, pieces: Sequence[Piece], patches: Patches) -> None:
        refuse_several(pieces, DivergenceRollback)
        if obstacle := _obstacle(trainer):
            raise ValueError(f"DivergenceRollback can't work {obstacle}, or remove it.")

    def _build_stage(self, context: RunContext) -> Stage:
        store = MemoryStore() if self.dirpath is None else DiskStore(self.dirpath, context.control.rank)
        context.patches.callback(store.close)
        limits = Limits(self.every_n_steps, self.max_rollbacks, self.lr_factor)
        stage = RollbackStage(context, self._memory, Snapshots(context, store, self.keep), limits)
        if not context.is_guarded:  # NaN weights make `torch.distributions` raise before any loss shows them
            NumericErrors(context, stage.has_bad_weights)
        return stage


def _obstacle(trainer: Trainer) -> str | None:
    """What stands in the way, and its remedy."""
    replays = "since it has to run `training_step` again on a batch"
    if not trainer.lightning_module.automatic_optimization:
        return f"in manual optimisation, {replays}, which would step the optimizers. Use automatic optimisation"
    if data.takes_iterator(trainer):
        return f"with `dataloader_iter`, {replays}. Let `training_step` take a batch"
    if strategies.is_flat_sharded(trainer.strategy):
        return "under FSDPStrategy, which hides the weights in flat shards. Use FSDP2 through ModelParallelStrategy"
    if is_a(trainer.strategy, "DeepSpeedStrategy"):
        return "under DeepSpeed, which keeps the optimizer's state to itself. Use DDP or FSDP2"
    return None
