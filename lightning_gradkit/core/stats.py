"""The one account of what happened in a run. Logs, the summary and the report all read it."""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_gradkit.ops.tensors import read
from lightning_gradkit.utils.versions import check_version, with_version

SKIP_CAUSES = ("overflow", "nonfinite", "spike", "out_of_memory", "empty")
MOST_EVENTS = 200


@dataclass
class Record:
    """One optimizer step.

    Attributes:
        step: The Trainer's `global_step` when the step began.
        log_step: Its place on the x axis of `self.log`.
        suffix: What tags carry to tell the optimizer: nothing if there is one, else `/opt0` and so on.
        names: The optimizer's parameters, in the order of any vector in `figures`.
        logs: Whether `self.log` values go to the loggers in this step.
        skipped: The cause, if the step was not applied.
        figures: Measurements. They stay on the device until the ledger settles, then are floats or lists.
        readers: The ids of the stages that asked for the figures, and will log them.
    """

    step: int
    log_step: int
    suffix: str
    logs: bool
    names: Sequence[str] = ()
    skipped: str | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    readers: set[int] = field(default_factory=set)

    @property
    def clipped(self) -> bool | None:
        """Whether clipping changed the gradient; None if nobody looked."""
        figures = self.figures
        if figures.get("factor", 1.0) < 1:
            return True
        if "norm_clipped" in figures:
            return bool(figures["norm_clipped"] < figures["norm"] * (1 - 1e-6))
        return False if "factor" in figures else None


class Ledger:
    """Counts and recent events, which checkpoints keep.

    Attributes:
        counts: Steps applied, skipped by cause and clipped; batches and samples dropped, split and lost.
        seconds: Time by phase, with the number of timed steps under "steps".
        events: The latest out-of-memory events.
        incidents: What the guard's diagnosis found.
        window: What an open accumulation window needs in order to resume.
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.seconds: dict[str, float] = {}
        self.events: deque[dict[str, Any]] = deque(maxlen=MOST_EVENTS)
        self.incidents: list[dict[str, Any]] = []
        self.window: dict[str, float] = {}
        self.pending: list[Record] = []
        self.last_applied: bool | None = None

    def settle(self) -> list[Record]:
        """Read all pending figures from the device at once, and count their steps."""
        records, self.pending = self.pending, []
        values = iter(read([value for record in records for value in record.figures.values()]))
        for record in records:
            record.figures = {name: next(values) for name in record.figures}
            if record.skipped is None and record.figures.get("overflow"):
                record.skipped = "overflow"
            self.last_applied = record.skipped is None
            if record.skipped:
                self.counts.update(["skipped_steps", f"skipped_{record.skipped}"])
                continue
            self.counts["applied_steps"] += 1
            if not math.isfinite(record.figures.get("norm", 0.0)):
                self.counts[f"nonfinite_applied{record.suffix}"] += 1
            if (clipped := record.clipped) is not None:
                self.counts[f"clip_checks{record.suffix}"] += 1
                self.counts[f"clipped_steps{record.suffix}"] += clipped
        return records

    def lose_open_batches(self) -> int:
        """Count the batches whose gradients never reached a step, because the run ended or was resumed."""
        lost = int(self.window.pop("batches", 0))
        self.counts["lost_batches"] += lost
        return lost

    def clip_rate(self, suffix: str = "") -> float | None:
        checks = self.counts[f"clip_checks{suffix}"]
        return self.counts[f"clipped_steps{suffix}"] / checks if checks else None

    def state_dict(self) -> dict[str, Any]:
        return with_version(
            counts=dict(self.counts),
            seconds=dict(self.seconds),
            events=list(self.events),
            incidents=list(self.incidents),
            window=dict(self.window),
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version(state, "The checkpoint's lightning_gradkit state")
        self.counts = Counter(state["counts"])
        self.seconds = dict(state["seconds"])
        self.events = deque(state["events"], maxlen=MOST_EVENTS)
        self.incidents = list(state["incidents"])
        self.window = dict(state["window"])
        self.pending = []
