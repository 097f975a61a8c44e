"""Replaying a bad step inside the run, while the weights are still good."""

from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from torch import Tensor

from lightning_gradkit.batches.trees import spare_copy
from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.diagnosis.incidents import HeldBatch, loss_of, write_incident
from lightning_gradkit.diagnosis.trace import ROOT, Finding, bad_input, trace
from lightning_gradkit.distributed.ddp import forget_gradients
from lightning_gradkit.model.isolation import untouched
from lightning_gradkit.model.snapshots import RandomState
from lightning_gradkit.trainer import data, strategies
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.deferred_logs import DeferredLogs
from lightning_gradkit.trainer.seams import wrap_seam
from lightning_gradkit.utils.patches import Patches

MOST_HELD_UNREPLAYED = 64


@dataclass
class Verdict:
    """One rank's answer: a finding and its micro-batch, or why the replay was not possible, or neither."""

    rank: int
    finding: Finding | None = None
    micro_batch: int | None = None
    obstacle: str | None = None


class Diagnosis:
    """Holds the open window's batches by reference. Each rank replays its own, alone, so none can hang."""

    def __init__(self, context: RunContext, folder: str, max_incidents: int, *, save_weights: bool) -> None:
        self._trainer, self._backend, self._stats = context.trainer, context.backend, context.stats
        self._control, self._ban, self._model = context.control, context.ban, context.backend.model
        self._folder, self._max_incidents = folder, max_incidents
        is_sharded = strategies.is_sharded(context.trainer.strategy)
        self._save_weights = save_weights and not is_sharded
        self._takes_iterator = data.takes_iterator(context.trainer)
        self._held: list[HeldBatch] = []
        self._obstacle: str | None = None
        if not self._model.automatic_optimization:
            self._obstacle = "in manual optimisation, `training_step` would step the optimizers again"
        elif is_sharded:
            self._obstacle = "under FSDP, one rank can't run the model alone"
        elif self._takes_iterator:
            self._obstacle = "`training_step` fetches its own batches from `dataloader_iter`"

    @property
    def is_spent(self) -> bool:
        return len(self._stats.incidents) >= self._max_incidents

    def hold(self, batch: MicroBatch) -> None:
        if batch.opens_window:
            self._held = []
        if batch.is_filler:
            return
        arguments = {key: spare_copy(value) for key, value in batch.arguments.items() if not self._takes_iterator}
        self._held.append(HeldBatch(arguments, batch.index, RandomState(self._backend.device), batch.status))
        if self._obstacle:  # a module that steps by itself may never close its window
            del self._held[:-MOST_HELD_UNREPLAYED]

    def release(self) -> None:
        self._held = []

    def examine(self) -> Verdict:
        """The verdict of the first rank that has one. Every rank must call this."""
        verdicts = self._control.gather(self._examine_here())
        return min(verdicts, key=lambda verdict: (verdict.finding is None, verdict.obstacle is None))

    def file(self, verdict: Verdict, step: int) -> dict[str, Any]:
        """Write the incident on the verdict's rank, and return its summary. Every rank must call this."""
        summary = None
        if verdict.rank == self._control.rank:
            summary = self._write(verdict, step)
        incident = self._control.gather(summary)[verdict.rank] or {}
        self._stats.record_incident(incident)
        return incident

    def _examine_here(self) -> Verdict:
        verdict = Verdict(self._control.rank, obstacle=self._obstacle)
        if verdict.obstacle is None:
            try:
                self._replay(verdict)
            except Exception as error:
                verdict.obstacle = f"the replay failed with {type(error).__name__}: {str(error)[:300]}"
        if verdict.obstacle is not None:
            for position, held in enumerate(self._held):
                if held.status.kept and (detail := bad_input(held.arguments.get("batch"))):
                    return Verdict(verdict.rank, Finding("input", ROOT, detail), position, verdict.obstacle)
        return verdict

    def _replay(self, verdict: Verdict) -> None:
        logs = DeferredLogs()
        ban = self._ban.enforced("`training_step` makes a collective call, which one rank can't replay")
        with Patches() as patches, untouched(self._model), logs.holding(), ban:
            wrap_seam(patches, self._trainer, "log", logs.intercept)
            patches.callback(forget_gradients, self._trainer.strategy.model or self._model)
            for position, held in enumerate(self._held):
                if held.status.kept:
                    held.random_state.restore()
                    verdict.finding = trace(self._model, held.arguments["batch"], partial(self._loss, held))
                    if verdict.finding:
                        verdict.micro_batch = position
                        return

    def _loss(self, held: HeldBatch) -> Tensor | None:
        return loss_of(self._backend.step_alone(spare_copy(held.arguments)), held.status.divisor)

    def _write(self, verdict: Verdict, step: int) -> dict[str, Any]:
        position = verdict.micro_batch
        batches = [held for held in self._held if held.status.kept] if position is None else [self._held[position]]
        summary = {
            "step": step,
            "rank": verdict.rank,
            "micro_batch": position,
            "batch_index": None if position is None else batches[0].index,
            "finding": asdict(verdict.finding) if verdict.finding else None,
            "obstacle": verdict.obstacle,
        }
        precision = str(self._trainer.precision_plugin.precision)
        try:
            path = write_incident(self._folder, self._model, summary, batches, precision, self._save_weights)
        except Exception as error:  # a full disk must not end a run that the guard has just saved
            return {**summary, "file": None, "file_error": f"{self._folder} gave {error!r}"}
        return {**summary, "file": path}


def describe_incident(incident: dict[str, Any]) -> str:
    if incident["finding"]:
        where = f"micro-batch {incident['micro_batch']} (batch {incident['batch_index']}) on rank {incident['rank']}"
        return f"In {where}, {Finding(**incident['finding'])}."
    if incident["obstacle"]:
        return f"The input is finite, and the step could not be replayed: {incident['obstacle']}."
    return (
        "The fault did not recur in a replay with the same batches and random state. Suspect a hook that edits "
        "gradients, a non-deterministic kernel or the hardware."
    )
