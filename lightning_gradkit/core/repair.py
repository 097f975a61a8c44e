"""Running a window a second time, on other data, before its step is judged."""

from collections.abc import Callable, Mapping
from typing import Protocol

from lightning_gradkit.core.batch import MicroBatch, MicroBatchStatus
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.core.step import Step


class Rerun(Protocol):
    """The micro-batches that take the place of a window's own."""

    @property
    def shares(self) -> Mapping[MicroBatchStatus, float]:
        """For each that has lost rows, how much is left of what its loss averaged over."""

    def run(self, begin: Callable[[MicroBatch], None]) -> None:
        """Call `begin` for each micro-batch, and then run it as the loop would."""


class RepairingStage(Stage):
    """A stage that may ask for a rerun. Every stage then sees a new window, from `before_forward` on.

    Attributes:
        repairs: Whether it will ever ask, in this run.
    """

    repairs = False

    def repair(self, step: Step) -> Rerun | None:
        """Comes before `measure`, in a step's first evaluation. It must decide alike on all ranks."""
        return None
