"""What is noted about each optimizer step, and about data that was given up."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypedDict

from torch import Tensor

from lightning_gradkit.ops.tensors import read


class SkipReason(str, Enum):
    """Why a step was not applied. The values are parts of logged tags and stored keys."""

    OVERFLOW = "overflow"
    NONFINITE = "nonfinite"
    SPIKE = "spike"
    OUT_OF_MEMORY = "out_of_memory"
    EMPTY = "empty"

    @property
    def counter(self) -> str:
        return f"skipped_{self.value}"

    @property
    def is_bad_gradient(self) -> bool:
        """Whether there was a gradient, and it was found wanting."""
        return self not in (SkipReason.OUT_OF_MEMORY, SkipReason.EMPTY)


@dataclass
class StepRecord:
    """One optimizer step.

    Attributes:
        step: The number of optimizer steps before it.
        log_step: Its place on the x axis of the logs.
        suffix: What tags carry to tell the optimizer: nothing if there is one, else `/opt0` and so on.
        logs: Whether this is a logging step.
        names: The optimizer's parameters, in the order of any vector in `metrics`.
        skip_reason: Why the step was not applied, if it was not.
        metrics: Measurements. They stay on the device until `read_records`, then are floats or lists.
        readers: The stages that want the metrics as soon as the step ends.
    """

    step: int
    log_step: int
    suffix: str
    logs: bool
    names: Sequence[str] = ()
    skip_reason: SkipReason | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    readers: set[object] = field(default_factory=set)

    def note(self, **metrics: Tensor | float) -> None:
        self.metrics.update(metrics)

    def name_parameters(self, names: Sequence[str]) -> None:
        self.names = names

    def skip(self, reason: SkipReason) -> None:
        """The first reason stands."""
        self.skip_reason = self.skip_reason or reason

    def deliver_to(self, reader: object) -> None:
        self.readers.add(reader)

    @property
    def clipped(self) -> bool | None:
        """Whether clipping changed the gradient; None if nobody looked."""
        metrics = self.metrics
        if metrics.get("factor", 1.0) < 1:
            return True
        if "norm_clipped" in metrics:
            return bool(metrics["norm_clipped"] < metrics["norm"] * (1 - 1e-6))
        return False if "factor" in metrics else None


def read_records(records: Sequence[StepRecord]) -> None:
    """Turn all the records' metrics into plain numbers, with one read of the device."""
    records = [record for record in records if record.metrics]
    if not records:
        return
    values = iter(read([value for record in records for value in record.metrics.values()]))
    for record in records:
        record.note(**{name: next(values) for name in record.metrics})
        if record.metrics.get("overflow"):  # a fused optimizer skips such a step without telling the host
            record.skip(SkipReason.OVERFLOW)


class MemoryEvent(TypedDict):
    """One batch that ran out of memory on one rank, as checkpoints keep it."""

    step: int
    batch: int
    rank: int
    phase: str
    shapes: list[str]
    outcome: str
    dropped: bool


@dataclass(frozen=True)
class DroppedData:
    """Micro-batches whose gradient does not count, and their samples."""

    batches: int = 0
    samples: int = 0

    def __add__(self, other: "DroppedData") -> "DroppedData":
        return DroppedData(self.batches + other.batches, self.samples + other.samples)
