"""Keeping a checkpoint that is saved for an error from putting NaN in the place of `last.ckpt`."""

from collections.abc import Callable
from contextlib import suppress

from lightning.pytorch import Trainer

from lightning_gradkit.trainer.internals import callbacks_of
from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.messages import log
from lightning_gradkit.utils.patches import Patches


class _WithheldError(Exception):
    """Ends a callback's `on_exception` before it saves, or deletes what it saved earlier."""


def _saves(callback: object) -> bool:
    asked_to = is_a(callback, "Checkpoint") and getattr(callback, "save_on_exception", False)
    return asked_to or is_a(callback, "OnExceptionCheckpoint")


class ExceptionCheckpoints:
    """Lightning tells the callbacks of an error, and then the strategy. This holds its own patches for that long.

    Args:
        trainer: The Trainer.
        close: Undoes `patches`.
        has_bad_weights: Asked only inside a save. There a sharded model needs all ranks in any case.
        patches: Those of the `fit`.
    """

    def __init__(
        self, trainer: Trainer, close: Callable[[], None], has_bad_weights: Callable[[], bool], patches: Patches
    ) -> None:
        self._trainer, self._close, self._has_bad_weights, self._patches = trainer, close, has_bad_weights, Patches()
        for first in callbacks_of(trainer)[:1]:
            patches.wrap(first, "on_exception", self._tell_first)

    def _tell_first(self, original: Callable[..., None], *args: object) -> None:
        if not self._trainer.interrupted:  # another Trainer has the same callback
            original(*args)
            return
        self._close()
        trainer, patches = self._trainer, self._patches
        for each in (*callbacks_of(trainer)[1:], getattr(trainer, "datamodule", None)):
            if each is not None:
                patches.wrap(each, "on_exception", self._tell_saver if _saves(each) else self._tell)
        patches.wrap(trainer.strategy, "on_exception", self._tell_last)
        self._tell(original, *args)

    def _tell(self, original: Callable[..., None], *args: object) -> None:
        try:
            original(*args)
        except _WithheldError:
            log.warning("lightning_gradkit lets no checkpoint be saved for this error: a weight holds NaN or inf.")
        except BaseException:
            self._patches.close()
            raise

    def _tell_saver(self, original: Callable[..., None], *args: object) -> None:
        with Patches() as patches:
            patches.wrap(self._trainer, "save_checkpoint", self._save)
            self._tell(original, *args)

    def _tell_last(self, original: Callable[..., None], *args: object) -> None:
        self._patches.close()
        original(*args)

    def _save(self, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        with suppress(RuntimeError):  # the error may have left the device unable to answer
            if self._has_bad_weights():
                raise _WithheldError
        original(*args, **kwargs)
