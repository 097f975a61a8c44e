"""Counting, announcing and capping out-of-memory events."""

from dataclasses import dataclass, field
from typing import Any

from lightning_gradkit.batches.splitting import Splitter
from lightning_gradkit.core.stats import Ledger
from lightning_gradkit.model.snapshots import ModuleState
from lightning_gradkit.ops.graph import FinishWatch
from lightning_gradkit.utils.messages import announce, truncate_list


@dataclass
class Loss:
    """What one rank gave up in one batch, and the event that made it do so, if it was that rank's."""

    batches: int = 0
    samples: int = 0
    event: dict[str, Any] | None = None
    exhausted: bool = False


@dataclass
class Recovery:
    """What `OOMSkip` and `OOMSplit` ask of the pipeline.

    Attributes:
        summed: Whether the losses of a batch's chunks add up, in a run without `GradientAccumulation`.
        dropped_in_a_row: This rank's batches dropped since one came through.
        steps_lost_in_a_row: Optimizer steps skipped for lack of memory since one was taken.
    """

    name: str
    max_consecutive: int
    state: ModuleState
    splitter: Splitter | None = None
    summed: bool = False
    watch: FinishWatch = field(default_factory=FinishWatch)
    dropped_in_a_row: int = 0
    steps_lost_in_a_row: int = 0

    @property
    def exhausted(self) -> bool:
        return max(self.dropped_in_a_row, self.steps_lost_in_a_row) >= self.max_consecutive

    def stop(self, event: dict[str, Any]) -> RuntimeError:
        return RuntimeError(
            f"{self.name} stops the run: memory ran out `max_consecutive={self.max_consecutive}` times in a row, "
            f"last on rank {event['rank']} in {event['phase']} at step {event['step']}, where "
            f"{event['outcome']}. The weights are intact. Use smaller batches or a smaller model, or raise "
            "`max_consecutive`."
        )


def describe(event: dict[str, Any]) -> str:
    return (
        f"Out of memory at step {event['step']} (batch {event['batch']}) on rank {event['rank']}, in "
        f"{event['phase']}, with {truncate_list(event['shapes'], 4) or 'no tensors in the batch'}: {event['outcome']}."
    )


def book(ledger: Ledger, losses: list[Loss], *, speak: bool) -> None:
    """Enter all ranks' losses of one batch."""
    for loss in losses:
        ledger.counts["dropped_batches"] += loss.batches
        ledger.counts["dropped_samples"] += loss.samples
        if loss.event is not None:
            ledger.counts["oom_events"] += 1
            ledger.counts["oom_drops"] += loss.event["dropped"]
            ledger.events.append(loss.event)
            if speak:
                drops, events = ledger.counts["oom_drops"], ledger.counts["oom_events"]
                announce(describe(loss.event), drops if loss.event["dropped"] else events - drops)
