"""What a piece gets for building its stage."""

from dataclasses import dataclass

from lightning.pytorch import Trainer

from lightning_gradkit.batches.layout import BatchReader
from lightning_gradkit.core.stats import RunStats
from lightning_gradkit.distributed.ban import CollectiveBan
from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.trainer.backend import TrainerBackend
from lightning_gradkit.utils.patches import Patches


@dataclass(frozen=True)
class RunContext:
    """The model is wrapped, the optimizers exist and any checkpoint is loaded.

    Attributes:
        trainer: The Trainer, for its public API.
        backend: Its backend.
        stats: The run's statistics.
        control: The ranks, on the strategy's own process group.
        reader: Reads the layout of the training batches.
        ban: Catches collective calls in code that one rank runs alone.
        patches: Undone when the run ends.
        is_monitored: Whether a callback or a scheduler monitors one of the pack's tags.
        is_guarded: Whether a guard takes part, listed by itself or in `GradKit`.
        recovers: Whether a piece recovers from a lack of memory.
    """

    trainer: Trainer
    backend: TrainerBackend
    stats: RunStats
    control: ControlGroup
    reader: BatchReader
    ban: CollectiveBan
    patches: Patches
    is_monitored: bool
    is_guarded: bool
    recovers: bool
