"""Replaying a bad step inside the run, while the weights are still good."""

from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from torch import Tensor

from lightning_gradkit.batches.trees import spare_copy
from lightning_gradkit.diagnosis.incidents import HeldBatch, loss_of, write_incident
from lightning_gradkit.diagnosis.trace import ROOT, Finding, bad_input, trace
from lightning_gradkit.distributed.ddp import Reducer
from lightning_gradkit.model.isolation import untouched
from lightning_gradkit.model.snapshots import RandomState
from lightning_gradkit.step.context import Batch
from lightning_gradkit.step.pipeline import Pipeline
from lightning_gradkit.trainer import strategies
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

    def __init__(self, pipeline: Pipeline, folder: str, *, save_weights: bool) -> None:
        self._pipeline, self._host = pipeline, pipeline.host
        self._folder, self._save_weights = folder, save_weights
        self._held: list[HeldBatch] = []
        self._obstacle: str | None = None
        if not self._host.module.automatic_optimization:
            self._obstacle = "in manual optimisation, `training_step` would step the optimizers again"
        elif strategies.is_sharded(self._host.strategy):
            self._obstacle = "under FSDP, one rank can't run the model alone"
        elif self._host.takes_iterator:
            self._obstacle = "`training_step` fetches its own batches from `dataloader_iter`"

    def hold(self, batch: Batch) -> None:
        if batch.opens_window:
            self._held = []
        arguments = {key: spare_copy(value) for key, value in batch.arguments.items() if not self._host.takes_iterator}
        self._held.append(HeldBatch(arguments, batch.index, RandomState(self._host.device), batch.fate))
        if self._obstacle:  # a module that steps by itself may never close its window
            del self._held[:-MOST_HELD_UNREPLAYED]

    def release(self) -> None:
        self._held = []

    def examine(self) -> Verdict:
        """The verdict of the first rank that has one. Every rank must call this."""
        verdicts = self._pipeline.ranks.gather(self._examine_here())
        return min(verdicts, key=lambda verdict: (verdict.finding is None, verdict.obstacle is None))

    def file(self, verdict: Verdict, step: int) -> dict[str, Any]:
        """Write the incident on the verdict's rank, and return its summary. Every rank must call this."""
        summary = None
        if verdict.rank == self._pipeline.ranks.rank:
            summary = self._write(verdict, step)
        return self._pipeline.ranks.gather(summary)[verdict.rank] or {}

    def _examine_here(self) -> Verdict:
        verdict = Verdict(self._pipeline.ranks.rank, obstacle=self._obstacle)
        if verdict.obstacle is None:
            try:
                self._replay(verdict)
            except Exception as error:
                verdict.obstacle = f"the replay failed with {type(error).__name__}: {str(error)[:300]}"
        if verdict.obstacle is not None:
            for position, held in enumerate(self._held):
                if held.fate.kept and (detail := bad_input(held.arguments.get("batch"))):
                    return Verdict(verdict.rank, Finding("input", ROOT, detail), position, verdict.obstacle)
        return verdict

    def _replay(self, verdict: Verdict) -> None:
        logs = DeferredLogs()
        ban = self._pipeline.without_collectives("`training_step` makes a collective call, which one rank can't replay")
        with Patches() as patches, untouched(self._host.module), logs.holding(), ban:
            wrap_seam(patches, self._host.trainer, "log", logs.intercept)
            if reducer := Reducer.of(self._host.strategy):
                patches.callback(reducer.forget_gradients)
            for position, held in enumerate(self._held):
                if held.fate.kept:
                    held.random_state.restore()
                    verdict.finding = trace(self._host.module, held.arguments["batch"], partial(self._loss, held))
                    if verdict.finding:
                        verdict.micro_batch = position
                        return

    def _loss(self, held: HeldBatch) -> Tensor | None:
        return loss_of(self._host.bare_training_step(spare_copy(held.arguments)), held.fate.divisor)

    def _write(self, verdict: Verdict, step: int) -> dict[str, Any]:
        position = verdict.micro_batch
        batches = [held for held in self._held if held.fate.kept] if position is None else [self._held[position]]
        summary = {
            "step": step,
            "rank": verdict.rank,
            "micro_batch": position,
            "batch_index": None if position is None else batches[0].index,
            "finding": asdict(verdict.finding) if verdict.finding else None,
            "obstacle": verdict.obstacle,
        }
        module, precision = self._host.module, str(self._host.plugin.precision)
        weights = self._save_weights and not strategies.is_sharded(self._host.strategy)
        try:
            return {**summary, "file": write_incident(self._folder, module, summary, batches, precision, weights)}
        except Exception as error:  # a full disk must not end a run that the guard has just saved
            return {**summary, "file": None, "file_error": repr(error)}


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
