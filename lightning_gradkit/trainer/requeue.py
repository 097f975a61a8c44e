"""Making SLURM's requeue signal wait for the end of a batch.

Lightning saves its checkpoint inside the signal's handler, which can be anywhere in a step. There the model may hold a
snapshot's weights, or this rank may be one exchange ahead of the others, so that the checkpoint's barrier never ends.
"""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.trainer.seams import wrap_seam
from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.messages import log
from lightning_gradkit.utils.patches import Patches

# A rank that has joined the others without a signal of its own takes one within this time for the same.
LATEST_SECONDS = 10


def defer_requeue(trainer: Trainer, patches: Patches) -> None:
    """Call it before Lightning registers its handlers, which it does after `setup`."""
    environment = trainer._accelerator_connector.cluster_environment
    if is_a(environment, "SLURMEnvironment") and getattr(environment, "auto_requeue", False):
        ranks = ControlGroup(trainer.world_size, trainer.global_rank, trainer.strategy.root_device)
        _Requeue(trainer, ranks, getattr(environment, "requeue_signal", None), patches)


class _Requeue:
    """Outside an epoch's training batches the handler runs at once, since a validation may outlast the job."""

    def __init__(self, trainer: Trainer, ranks: ControlGroup, signal: Any, patches: Patches) -> None:
        self._ranks, validation = ranks, trainer.fit_loop.epoch_loop.val_loop
        self._handle = partial(trainer._signal_connector._slurm_sigusr_handler_fn, signal, None)  # type: ignore[arg-type]
        self._defers = self._is_waiting = self._is_due = False
        self._joined_at = -math.inf
        patches.wrap(trainer._signal_connector, "_slurm_sigusr_handler_fn", self._on_signal)
        wrap_seam(patches, trainer, "epoch", self._epoch)
        wrap_seam(patches, trainer, "advance", self._advance)
        patches.wrap(validation, "run", self._validate)
        # From a checkpoint just before these, Lightning would train on one batch too many, or skip the validation.
        wrap_seam(patches, trainer, "epoch_end", self._then_run)
        patches.wrap(validation.batch_progress, "increment_started", self._then_run)

    def _on_signal(self, original: Callable[..., None], *args: object) -> None:
        if time.monotonic() - self._joined_at < LATEST_SECONDS:
            self._joined_at = -math.inf
        elif self._defers or self._is_due:
            self._is_waiting = True
        else:
            original(*args)

    def _epoch(self, original: Callable[[], None]) -> None:
        self._defers = True
        try:
            original()
            self._stop_deferring()
        except BaseException as error:
            if self._is_waiting and is_a(error, "SIGTERMException"):  # that comes between batches too
                self._run()
            elif self._is_waiting:
                log.warning("The job is not requeued, since an error has come before the end of the signal's batch.")
            raise
        finally:
            self._defers = False

    def _advance(self, original: Callable[[object], None], fetcher: object) -> None:
        if self._is_agreed():
            self._run()
        original(fetcher)

    def _validate(self, original: Callable[[], object]) -> object:
        if not self._defers:  # the sanity check
            return original()
        self._stop_deferring()
        outputs = original()
        self._defers = True
        return outputs

    def _stop_deferring(self) -> None:
        self._is_due, self._defers = self._is_agreed(), False
        if self._is_waiting and not self._is_due:  # it came during the exchange, so the others answer theirs at once
            self._run()

    def _then_run(self, original: Callable[[], None]) -> None:
        original()
        if self._is_due:
            self._run()

    def _is_agreed(self) -> bool:
        """All ranks save if one has had the signal. Lightning asks about SIGTERM in the same way."""
        has_signal = self._is_waiting or self._is_due
        if (is_agreed := self._ranks.any(has_signal)) and not has_signal:
            self._joined_at = time.monotonic()
        return is_agreed

    def _run(self) -> None:
        self._is_waiting = self._is_due = False
        self._handle()
