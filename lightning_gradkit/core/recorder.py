"""Getting step records off the device, into the run's statistics and on to the logs."""

from collections.abc import Sequence

from lightning_gradkit.core.backend import Backend
from lightning_gradkit.core.records import SkipReason, StepRecord, read_records
from lightning_gradkit.core.stage import Hooks, Stage
from lightning_gradkit.core.stats import RunStats
from lightning_gradkit.ops.tensors import is_cpu

# On an accelerator, records wait this long at most for a step that has to read the device anyway.
MOST_PENDING = 64


class Recorder:
    """Holds the records that have not been read, and logs the run's counters whenever one changes."""

    def __init__(self, backend: Backend, stats: RunStats, stages: Sequence[Stage]) -> None:
        self._backend, self._stats, self._readers = backend, stats, Hooks(stages).on_record
        self._pending: list[StepRecord] = []
        self._names = list(dict.fromkeys(name for stage in stages for name in stage.counters))
        self._logged = self._counts()
        backend.publish(self._counters())

    def add(self, record: StepRecord) -> None:
        self._pending.append(record)
        wanted = record.skip_reason or record.readers or (record.logs and self._names)
        if wanted or is_cpu(self._backend.device) or len(self._pending) >= MOST_PENDING:
            self.flush()

    def flush(self) -> None:
        records, self._pending = self._pending, []
        read_records(records)
        for record in records:
            self._stats.record_step(record)
            for reader in self._readers:
                reader(record)

    def write(self, *, with_counters: bool) -> None:
        """Send all that is queued to the loggers."""
        counts = self._counts()
        if with_counters or counts != self._logged:
            self._logged = counts
            counters = self._counters()
            self._backend.publish(counters)
            self._backend.log(counters, self._backend.progress.log_step)
        self._backend.flush_logs()

    def _counts(self) -> list[int]:
        return [self._stats.counts.get(name, 0) for name in self._names]

    def _counters(self) -> dict[str, float]:
        counts = self._stats.counts
        reasons = [reason.counter for reason in SkipReason if self._names and counts[reason.counter]]
        return {f"grad/{name}": float(counts[name]) for name in (*self._names, *reasons)}
