"""Where a Trainer's fit loop stands."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_gradkit.utils.patches import Patches


class TrainerProgress:
    """See `core.backend.Progress`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop.epoch_loop
        self._is_automatic = trainer.lightning_module.automatic_optimization

    @property
    def global_step(self) -> int:
        """As `Trainer.global_step`, which takes seven calls. A step asks for it a dozen times."""
        if self._is_automatic:
            return self._loop.automatic_optimization.optim_progress.optimizer.step.total.completed
        return self._loop.manual_optimization.optim_step_progress.total.completed

    @property
    def epoch(self) -> int:
        return self._trainer.current_epoch

    def pretend(self, patches: Patches, step: int, epoch: int) -> None:
        """Have the Trainer tell of an earlier step, in automatic optimisation."""
        patches.set(self._loop.automatic_optimization.optim_progress.optimizer.step.total, "completed", step)
        patches.set(self._trainer.fit_loop.epoch_progress.current, "completed", epoch)

    @property
    def log_step(self) -> int:
        return self._loop._batches_that_stepped

    @property
    def logs_now(self) -> bool:
        every = self.log_every
        return bool(every) and (self.log_step + 1) % every == 0

    @property
    def log_every(self) -> int:
        """The steps between logging steps; 0 if there are none."""
        every: int = self._trainer.log_every_n_steps  # type: ignore[attr-defined]
        return min(every, 1) if self.is_dev_run else every

    @property
    def is_dev_run(self) -> bool:
        return bool(self._trainer.fast_dev_run)  # type: ignore[attr-defined]

    @property
    def batches_begun(self) -> int:
        return self._loop.batch_progress.total.ready

    @property
    def resumes_in_batch(self) -> bool:
        """Lightning goes on after a batch only if its totals show that just the batch's last hooks were left."""
        total: Any = self._loop.batch_progress.total
        current = self._loop.batch_progress.current
        return current.ready > current.completed and not total.ready == total.processed == total.completed + 1

    @property
    def batch_index(self) -> int:
        return self._loop.batch_idx

    @property
    def is_last_batch(self) -> bool:
        return self._loop._num_ready_batches_reached()

    @property
    def ends_epoch_or_run(self) -> bool:
        return self.is_last_batch or 0 <= self._trainer.max_steps <= self.global_step

    @property
    def is_loader_done(self) -> bool:
        """With `dataloader_iter`, this is known before `is_last_batch` is."""
        fetcher: Any = self._trainer.fit_loop._data_fetcher
        return bool(fetcher.done)

    @property
    def accumulating(self) -> bool:
        return self._loop._should_accumulate()

    @property
    def own_window_size(self) -> int:
        return self._trainer.accumulate_grad_batches
