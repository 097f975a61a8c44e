"""Telling damage from new data: would an earlier snapshot do better on the very same batches?"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gradkit.batches.trees import mapped
from lightning_gradkit.core.batch import MicroBatch, MicroBatchStatus
from lightning_gradkit.diagnosis.rollback.alarm import Level, is_clearly_better, level_of, would_heal
from lightning_gradkit.diagnosis.rollback.snapshots import Snapshot, Snapshots
from lightning_gradkit.model.isolation import untouched
from lightning_gradkit.model.snapshots import RandomState
from lightning_gradkit.model.training_state import reshard
from lightning_gradkit.ops.losses import plain_value
from lightning_gradkit.ops.memory import is_out_of_memory
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.seams import wrap_seam
from lightning_gradkit.utils.patches import Patches

STEPS = 4
# A loss that is not finite needs less evidence, and the guard may soon stop the run.
STEPS_IF_NOT_FINITE = 2
MOST_BATCHES_A_STEP = 8


class Held(NamedTuple):
    """A copy of a batch, and the random state that gives all its replays the same dropout."""

    arguments: Mapping[str, object]
    random_state: RandomState
    status: MicroBatchStatus


class Replayer:
    """Runs `training_step` for its loss alone, and leaves no trace. All ranks do so together."""

    def __init__(self, context: RunContext) -> None:
        self._trainer, self._backend, self._notices = context.trainer, context.backend, context.stats.notices
        self._model, self._needs_graph = context.backend.model, False

    def loss(self, held: Held) -> float | None:
        """NaN after an error, as some models raise on bad weights; None if the batch is declined or does not fit."""
        try:
            return self._loss(held)
        except Exception as error:
            if self._backend.sharding is not None:  # the other ranks are waiting for this one's shards
                raise
            if not (self._needs_graph or is_out_of_memory(error)):
                # The step may take a gradient itself, as for a penalty.
                self._needs_graph = True
                return self.loss(held)
            self._notices.warn_once(
                "rollback_replay",
                f"DivergenceRollback ran `training_step` again, and it failed with {type(error).__name__}: "
                f"{str(error)[:200]}. If it always does, only weights that are not finite can be rolled back.",
            )
            return None if is_out_of_memory(error) else math.nan

    def _loss(self, held: Held) -> float | None:
        reshard(self._model)
        with Patches() as patches, untouched(self._model), torch.set_grad_enabled(self._needs_graph):
            wrap_seam(patches, self._trainer, "log", _drop)
            patches.callback(reshard, self._model)
            held.random_state.restore()
            output = self._backend.step_alone(_copied(held.arguments))
            loss = output.get("loss") if isinstance(output, Mapping) else output
            return float(plain_value(loss)) if isinstance(loss, Tensor) else None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _drop(*_: object, **__: object) -> None: ...


def _copied(arguments: Mapping[str, object]) -> dict[str, object]:
    """`training_step` may write into its batch."""
    return {name: mapped(value, _clone) for name, value in arguments.items()}


def _clone(leaf: object) -> object:
    return leaf.detach().clone().requires_grad_(leaf.requires_grad) if isinstance(leaf, Tensor) else leaf


@dataclass
class _Window:
    """One step's batches, and their losses before the run trained on them."""

    batches: list[Held] = field(default_factory=list)
    losses: list[float | None] = field(default_factory=list)


class Verdict(NamedTuple):
    """The snapshot that would heal the run, with the mean loss under the run's weights and under its own."""

    snapshot: Snapshot
    today: float
    replayed: float


class Trial:
    """Collects the batches of a few steps, and then judges. Every rank must make the same calls."""

    def __init__(self, context: RunContext, snapshots: Snapshots) -> None:
        self._control, self._device = context.control, context.backend.device
        self._snapshots, self._replayer = snapshots, Replayer(context)
        self.clear()

    def clear(self) -> None:
        self._open = _Window()
        self._windows: list[_Window] = []
        self._today: list[float] = []

    def hold(self, batch: MicroBatch) -> None:
        """The run is about to train on this batch."""
        if batch.opens_window:  # the guard may run a window twice
            self._open = _Window()
        if len(self._open.batches) >= MOST_BATCHES_A_STEP or self._control.any(not batch.arguments):
            return
        held = Held(_copied(batch.arguments), RandomState(self._device), batch.status)
        self._open.batches.append(held)
        self._open.losses.append(self._replayer.loss(held))

    def end_step(self, usual: Level | None) -> Verdict | None:
        """Once there are enough steps, the newest snapshot that would heal the run, if there is one."""
        window, self._open = self._open, _Window()
        today = self._mean(window.batches, window.losses)
        if today is None:
            return None
        self._windows.append(window)
        self._today.append(today)
        if len(self._today) < (STEPS if any(map(math.isfinite, self._today)) else STEPS_IF_NOT_FINITE):
            return None
        try:
            return self._judge(usual)
        finally:
            self.clear()

    def _judge(self, usual: Level | None) -> Verdict | None:
        if all(map(math.isfinite, self._today)) and (usual is None or statistics.fmean(self._today) <= usual.limit):
            return None
        with self._snapshots.keeping_weights():
            for snapshot in self._snapshots.kept[::-1]:
                replayed = self._replay_under(snapshot, usual)
                if replayed and would_heal(self._today, replayed, usual, level_of(snapshot.history)):
                    return Verdict(snapshot, statistics.fmean(self._today), statistics.fmean(replayed))
        return None

    def _replay_under(self, snapshot: Snapshot, usual: Level | None) -> list[float] | None:
        """Each step's loss, or None from the first on which the snapshot is no better."""
        if (tensors := self._snapshots.read(snapshot)) is None:
            return None
        self._snapshots.put_weights(tensors)
        replayed = []
        for window, today in zip(self._windows, self._today, strict=True):
            # Every batch is run, since other ranks may wait in it. Only those that count today are compared.
            losses = [self._replayer.loss(held) for held in window.batches]
            paired = [
                None if now is None else math.nan if then is None else then
                for now, then in zip(window.losses, losses, strict=True)
            ]
            loss = self._mean(window.batches, paired)
            if loss is None or not is_clearly_better(today, loss, usual):
                return None
            replayed.append(loss)
        return replayed

    def _mean(self, batches: Sequence[Held], losses: Sequence[float | None]) -> float | None:
        """Over all ranks."""
        pairs = zip(batches, losses, strict=True)
        means = [loss / held.status.divisor for held, loss in pairs if loss is not None]
        total, count = self._control.sum([sum(means), len(means)])
        return total / count if count else None
