"""Replaying a bad step inside the run, while the weights are still good."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from lightning_gradkit.core.batch import MicroBatchStatus
from lightning_gradkit.diagnosis.incidents import write_incident
from lightning_gradkit.diagnosis.trace import ROOT, Finding, bad_input, trace
from lightning_gradkit.diagnosis.window import HeldWindow
from lightning_gradkit.trainer import strategies
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.utils.classes import is_a


@dataclass
class Verdict:
    """One rank's answer: a finding and its micro-batch, or why the replay was not possible, or neither."""

    rank: int
    finding: Finding | None = None
    micro_batch: int | None = None
    obstacle: str | None = None

    @property
    def doubt(self) -> tuple[bool, bool, bool]:
        """Sorts the most telling first. Where ranks share activations, bad input on one spoils the loss on all."""
        guessed = self.obstacle is not None and self.finding is not None and self.finding.phase != "input"
        return self.finding is None, guessed, self.obstacle is None


class Diagnosis:
    """Finds where a window's fault arose, and files it as an incident."""

    def __init__(
        self, context: RunContext, window: HeldWindow, folder: str, max_incidents: int, *, save_weights: bool
    ) -> None:
        self._trainer, self._stats, self._control = context.trainer, context.stats, context.control
        self._model, self._window = context.backend.model, window
        self._folder, self._max_incidents = folder, max_incidents
        strategy = context.trainer.strategy
        self._save_weights = save_weights and not (
            strategies.is_sharded(strategy) or is_a(strategy, "DeepSpeedStrategy")
        )

    @property
    def is_spent(self) -> bool:
        return len(self._stats.incidents) >= self._max_incidents

    def examine(self, bad_losses: Collection[MicroBatchStatus]) -> Verdict:
        """The most telling verdict of any rank. Every rank must call this, with its batches whose loss was bad."""
        return min(self._control.gather(self._examine_here(bad_losses)), key=lambda verdict: verdict.doubt)

    def file(self, verdict: Verdict, step: int) -> dict[str, Any]:
        """Write the incident on the verdict's rank, and return its summary. Every rank must call this."""
        summary = None
        if verdict.rank == self._control.rank:
            summary = self._write(verdict, step)
        incident = self._control.gather(summary)[verdict.rank] or {}
        self._stats.record_incident(incident)
        return incident

    def _examine_here(self, bad_losses: Collection[MicroBatchStatus]) -> Verdict:
        rank, obstacle = self._control.rank, self._window.obstacle
        kept = [(position, held) for position, held in enumerate(self._window.batches) if held.status.kept]
        if obstacle is None:
            # A hidden state that a later batch has spoilt would make a good one fail too.
            first_bad = next((at for at, (_, held) in enumerate(kept) if held.status in bad_losses), 0)
            try:
                with self._window.alone():
                    for position, held in (*kept[first_bad:], *kept[:first_bad]):
                        if finding := trace(self._model, held.data, partial(self._window.loss, held)):
                            return Verdict(rank, finding, position)
                return Verdict(rank)
            except Exception as error:
                obstacle = f"the replay failed with {type(error).__name__}: {str(error)[:300]}"
        suspects = [(position, held) for position, held in kept if held.status in bad_losses]
        for position, held in suspects or kept:
            if detail := bad_input(held.data):
                return Verdict(rank, Finding("input", ROOT, detail), position, obstacle)
        if suspects:
            detail = f"the input is finite and the loss is not. It could not be replayed: {obstacle}"
            return Verdict(rank, Finding("forward", ROOT, detail), suspects[0][0], obstacle)
        return Verdict(rank, obstacle=obstacle)

    def _write(self, verdict: Verdict, step: int) -> dict[str, Any]:
        position, held = verdict.micro_batch, self._window.batches
        batches = [each for each in held if each.status.kept] if position is None else [held[position]]
        summary = {
            "step": step,
            "rank": verdict.rank,
            "micro_batch": position,
            "batch_index": None if position is None else batches[0].index,
            "finding": asdict(verdict.finding) if verdict.finding else None,
            "obstacle": verdict.obstacle,
        }
        precision = str(self._trainer.precision_plugin.precision)
        details = {**summary, "epoch": self._trainer.current_epoch}
        try:
            path = write_incident(self._folder, self._model, details, batches, precision, self._save_weights)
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
        "The fault did not recur in a replay with the same batches and random state. Suspect a counter or other "
        "state that the step changes, a hook that edits gradients, a non-deterministic kernel or the hardware."
    )
