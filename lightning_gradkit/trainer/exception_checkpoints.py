"""Keeping Lightning from saving a checkpoint as an error ends the run."""

from collections.abc import Callable

from lightning.pytorch import Trainer

from lightning_gradkit.trainer.internals import callbacks_of
from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.patches import Patches


def savers_on_exception(trainer: Trainer) -> list[object]:
    return [
        each
        for each in callbacks_of(trainer)
        if is_a(each, "OnExceptionCheckpoint")
        or (is_a(each, "Checkpoint") and getattr(each, "save_on_exception", False))
    ]


def withhold(saver: object, error: BaseException) -> None:
    """Lightning tells it of the error after the run's patches are gone, so this one removes itself."""

    def on_exception(original: Callable[..., None], trainer: object, module: object, exception: object) -> None:
        patches.close()
        if exception is not error:
            original(trainer, module, exception)

    patches = Patches()
    patches.wrap(saver, "on_exception", on_exception)
