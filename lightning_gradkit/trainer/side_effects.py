"""Naming what a `training_step` changes for good, since a split changes it once for each chunk."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import Trainer

from lightning_gradkit.model.metric_groups import without_grouping
from lightning_gradkit.model.parameters import trained_by
from lightning_gradkit.model.weights import Slot, Slots, has_moved, norms_of
from lightning_gradkit.utils.messages import Notices

# Weights are watched in this many passes, each of which reads them twice and waits for the device.
WATCHED_PASSES = 24


class SideEffects:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._notices, self._passes = trainer, Notices(), 0

    @contextmanager
    def around_chunk(self) -> Iterator[None]:
        self._passes += 1
        slots = self._untrained() if self._passes <= WATCHED_PASSES else []
        norms, schedule = norms_of(slots), self._schedule()
        with without_grouping(self._trainer.lightning_module):
            yield
        if schedule != self._schedule():
            self._notices.warn_once(
                "scheduler",
                "`training_step` steps a scheduler, and a split runs it once for each chunk and several times for its "
                "check, so the schedule runs ahead. Return the scheduler with `interval='step'`, and leave it to "
                "Lightning.",
            )
        moved = (slot for slot, *pair in zip(slots, norms, norms_of(slots), strict=True) if has_moved(*pair))
        if slot := next(moved, None):
            ranks = ", and can come to differ between the ranks" if self._trainer.world_size > 1 else ""
            self._notices.warn_once(
                "weights",
                f"`training_step` updates `{slot.name}` by itself, as it would a momentum teacher. A split runs it "
                f"once for each chunk, so that weight moves further than in a whole batch{ranks}. Update it in "
                "`on_train_batch_start` or `on_train_batch_end`.",
            )

    def _untrained(self) -> list[Slot]:
        return Slots.of(self._trainer.lightning_module, trained_by(self._trainer.optimizers)).untrained

    def _schedule(self) -> list[object]:
        return [getattr(config.scheduler, "last_epoch", None) for config in self._trainer.lr_scheduler_configs]
