"""The one account of what happened in a run. Logs, the summary and the report all read it."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import Any

from lightning_gradkit.core.records import DroppedData, MemoryEvent, StepRecord
from lightning_gradkit.utils.messages import Notices
from lightning_gradkit.utils.versions import NUMBER, MapOf, OrNone

MOST_EVENTS = 200

FINDING_SCHEMA = OrNone({"phase": str, "module": str, "detail": str})
_INCIDENT = {
    "step": int,
    "rank": int,
    "micro_batch": OrNone(int),
    "batch_index": OrNone(int),
    "finding": FINDING_SCHEMA,
    "obstacle": OrNone(str),
    "file": OrNone(str),
}
_EVENT = {"step": int, "batch": int, "rank": int, "phase": str, "shapes": [str], "outcome": str, "dropped": bool}
_ROLLBACK = {"step": int, "restored_step": int, "cause": str}
_BAD_SAMPLE = {"step": int, "rank": int, "batch_index": int, "row": int, "dataset_index": OrNone(int), "cause": str}


class RunStats:
    """Counts and recent events, which checkpoints keep. Read its attributes; write through its methods.

    Attributes:
        counts: Steps applied, skipped by reason and clipped; batches and samples dropped, split and lost.
        seconds: Time by phase, with the number of timed steps under "steps".
        events: The latest out-of-memory events.
        incidents: What the guard's diagnosis found.
        rollbacks: The latest rollbacks: at which `step`, to which `restored_step`, and for what `cause`.
        bad_samples: The latest rows that the guard dropped.
        notices: The warnings about the run as a whole.
        last_applied: Whether the latest optimizer step changed the weights; None before the first one.
    """

    SCHEMA = {
        "counts": MapOf(str, int),
        "seconds": MapOf(str, NUMBER),
        "events": [_EVENT],
        "incidents": [_INCIDENT],
        "rollbacks?": [_ROLLBACK],
        "bad_samples?": [_BAD_SAMPLE],
        "notices?": MapOf(str, str),
    }

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.seconds: dict[str, float] = {}
        self.events: deque[MemoryEvent] = deque(maxlen=MOST_EVENTS)
        self.incidents: list[dict[str, Any]] = []
        self.rollbacks: deque[dict[str, Any]] = deque(maxlen=MOST_EVENTS)
        self.bad_samples: deque[dict[str, Any]] = deque(maxlen=MOST_EVENTS)
        self.notices = Notices()
        self.last_applied: bool | None = None

    def count(self, name: str, number: int = 1) -> None:
        self.counts[name] += number

    def record_step(self, record: StepRecord) -> None:
        self.last_applied = record.skip_reason is None
        if record.skip_reason:
            self.counts.update(["skipped_steps", record.skip_reason.counter])
            return
        self.counts["applied_steps"] += 1
        if not math.isfinite(record.metrics.get("norm", 0.0)):
            self.counts[f"nonfinite_applied{record.suffix}"] += 1
        if (clipped := record.clipped) is not None:
            self.counts[f"clip_checks{record.suffix}"] += 1
            self.counts[f"clipped_steps{record.suffix}"] += clipped

    def record_deferred_step(self) -> None:
        """A `step()` call only added to its window."""
        self.last_applied = False

    def record_drops(self, dropped: DroppedData) -> None:
        self.counts["dropped_batches"] += dropped.batches
        self.counts["dropped_samples"] += dropped.samples

    def record_event(self, event: MemoryEvent) -> int:
        """Returns how many events so far ended as this one did, in a drop or in a recovery."""
        self.counts["oom_events"] += 1
        self.counts["oom_drops"] += event["dropped"]
        self.events.append(event)
        return self.counts["oom_drops"] if event["dropped"] else self.counts["oom_events"] - self.counts["oom_drops"]

    def record_incident(self, incident: dict[str, Any]) -> None:
        self.incidents.append(incident)

    def record_rollback(self, event: Mapping[str, Any]) -> None:
        self.counts["rollbacks"] += 1
        self.rollbacks.append(dict(event))

    def record_bad_samples(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Keep the rows for the report. The caller counts them, since it may pass on only some."""
        self.bad_samples.extend(map(dict, rows))

    def record_time(self, seconds: Mapping[str, float]) -> None:
        for phase, spent in seconds.items():
            self.seconds[phase] = self.seconds.get(phase, 0.0) + spent

    def clip_rate(self, suffix: str = "") -> float | None:
        checks = self.counts[f"clip_checks{suffix}"]
        return self.counts[f"clipped_steps{suffix}"] / checks if checks else None

    def state_dict(self) -> dict[str, Any]:
        return {
            "counts": dict(self.counts),
            "seconds": dict(self.seconds),
            "events": list(self.events),
            "incidents": list(self.incidents),
            "rollbacks": list(self.rollbacks),
            "bad_samples": list(self.bad_samples),
            "notices": dict(self.notices.messages),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.counts = Counter(state["counts"])
        self.seconds = dict(state["seconds"])
        self.events = deque(state["events"], maxlen=MOST_EVENTS)
        self.incidents = list(state["incidents"])
        self.rollbacks = deque(state.get("rollbacks", ()), maxlen=MOST_EVENTS)
        self.bad_samples = deque(state.get("bad_samples", ()), maxlen=MOST_EVENTS)
        self.notices.load(state.get("notices", {}))
