"""Telling damage from new data: would an earlier snapshot do better on the very same batches?"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from lightning_gradkit.batches.parking import Parked
from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.diagnosis.rollback.alarm import Level, is_clearly_better, level_of, would_heal
from lightning_gradkit.diagnosis.rollback.replay import Held, JointReplayer, Moment, Replayer, copied
from lightning_gradkit.diagnosis.rollback.settings import flipped_switches
from lightning_gradkit.diagnosis.rollback.snapshots import Snapshot, Snapshots
from lightning_gradkit.model.bindings import Bindings
from lightning_gradkit.model.buffers import all_modules
from lightning_gradkit.model.randomness import Randomness
from lightning_gradkit.model.training_state import BUFFERS
from lightning_gradkit.trainer.context import RunContext

STEPS = 4
# A loss that is not finite needs less evidence, and the guard may soon stop the run.
STEPS_IF_NOT_FINITE = 2
MOST_BATCHES_A_STEP = 8


@dataclass
class _Window:
    """One step's batches, and their losses before the run trained on them."""

    batches: list[Held] = field(default_factory=list)
    losses: list[float | None] = field(default_factory=list)


class Verdict(NamedTuple):
    """The snapshot that would heal the run, with the mean loss under the run's weights and under its own.

    Attributes:
        is_of_settings: Whether today's masks, flags and loss weights make it no better, and so have caused the rise.
        weights: This rank's changed settings that are no masks or flags.
    """

    snapshot: Snapshot
    today: float
    replayed: float
    is_of_settings: bool = False
    weights: Sequence[str] = ()

    @property
    def cause(self) -> str:
        return f"the loss was {self.today:.4g} on batches where the snapshot's is {self.replayed:.4g}"


class Trial:
    """Collects the batches of a few steps, and then judges. Every rank must make the same calls."""

    def __init__(self, context: RunContext, snapshots: Snapshots) -> None:
        self._control, self._randomness = context.control, Randomness(context.backend.model)
        self._model, self._progress, self._snapshots = context.backend.model, context.backend.progress, snapshots
        self._replayer = (JointReplayer if context.recovers and context.control.size > 1 else Replayer)(context)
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
        moment = Moment(Bindings(all_modules(self._model)), self._progress.global_step, self._progress.epoch)
        held = Held(Parked(copied(batch.arguments)), self._randomness.state(), batch.status, moment)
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
            verdict = self._judge(usual)
            return verdict and self._with_settings(verdict, usual)
        finally:
            self.clear()

    def _judge(self, usual: Level | None) -> Verdict | None:
        if _is_usual(self._today, usual):
            return None
        with self._snapshots.keeping_weights():
            for snapshot in self._snapshots.kept[::-1]:
                steps = self._replay_under(self._snapshots.read(snapshot), usual)
                if len(steps) < STEPS_IF_NOT_FINITE:
                    continue
                today, replayed = zip(*steps, strict=True)
                if not _is_usual(today, usual) and would_heal(today, replayed, usual, level_of(snapshot.history)):
                    return Verdict(snapshot, statistics.fmean(today), statistics.fmean(replayed))
        return None

    def _with_settings(self, verdict: Verdict, usual: Level | None) -> Verdict:
        if not all(map(math.isfinite, self._today)):
            return verdict
        tensors = self._snapshots.read(verdict.snapshot) or {}
        switches = flipped_switches(self._model, tensors)
        weights = [name for name in self._snapshots.loss_weights.changed(tensors) if name not in switches]
        if not self._control.any(bool(switches or weights)):
            return verdict
        others = {name: each for name, each in tensors.items() if name not in switches and name not in weights}
        with self._snapshots.keeping_weights():
            is_better = bool(self._replay_under(others, usual))
        return verdict._replace(is_of_settings=not is_better, weights=[f"`{n.removeprefix(BUFFERS)}`" for n in weights])

    def _replay_under(self, tensors: Mapping[str, Tensor] | None, usual: Level | None) -> list[tuple[float, float]]:
        """Each step's loss today and with these tensors in the model, or nothing if they are no better in one."""
        if tensors is None:
            return []
        self._snapshots.put_weights(tensors)
        steps = []
        for window in self._windows:
            # Every batch is run, since other ranks may wait in it.
            losses = [self._replayer.loss(held) for held in window.batches]
            todays, replayed = zip(*map(_compared, window.losses, losses), strict=True)
            today, loss = self._mean(window.batches, todays), self._mean(window.batches, replayed)
            if today is not None and loss is not None:
                if not is_clearly_better(today, loss, usual):
                    return []
                steps.append((today, loss))
        return steps

    def _mean(self, batches: Sequence[Held], losses: Sequence[float | None]) -> float | None:
        """Over all ranks."""
        pairs = zip(batches, losses, strict=True)
        means = [loss / held.status.divisor for held, loss in pairs if loss is not None]
        total, count = self._control.sum([sum(means), len(means)])
        return total / count if count else None


def _is_usual(losses: Sequence[float], usual: Level | None) -> bool:
    return all(map(math.isfinite, losses)) and (usual is None or statistics.fmean(losses) <= usual.limit)


def _compared(now: float | None, then: float | None) -> tuple[float | None, float | None]:
    """A batch counts if it does today, unless it is bad under both sets of weights, and so holds bad data."""
    then = math.nan if then is None else then
    return (None, None) if now is None or not (math.isfinite(now) or math.isfinite(then)) else (now, then)
