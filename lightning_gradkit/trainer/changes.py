"""What a module or a callback may change between epochs, after the engine has been built for it."""

from collections.abc import Callable
from functools import partial

from lightning.pytorch import Trainer

from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.data import loader_settings, train_loaders
from lightning_gradkit.trainer.seams import wrap_seam

_OTHER_MODE = (
    "`automatic_optimization` has changed during `fit`. lightning_gradkit was set up for the other mode, so its "
    "accumulation, guard and recovery no longer work as they should. Give each phase a `fit` of its own."
)


class Changes:
    def __init__(self, context: RunContext) -> None:
        self._trainer, self._reader, self._notices = context.trainer, context.reader, context.stats.notices
        self._loaders = _kind_of_loaders(self._trainer)
        self._is_automatic = self._trainer.lightning_module.automatic_optimization
        wrap_seam(context.patches, self._trainer, "epoch", self._epoch)

    def _epoch(self, original: Callable[[], None]) -> None:
        if (loaders := _kind_of_loaders(self._trainer)) != self._loaders:
            self._loaders = loaders
            self._reader.start_over(*loader_settings(self._trainer))
        self._check_mode()
        original()
        self._check_mode()

    def _check_mode(self) -> None:
        if self._trainer.lightning_module.automatic_optimization != self._is_automatic:
            self._notices.warn_once("optimization_mode", _OTHER_MODE)


def _kind_of_loaders(trainer: Trainer) -> list[object]:
    """Stays the same while `reload_dataloaders_every_n_epochs` builds the same loaders again."""
    kinds: list[object] = [loader_settings(trainer)]
    for loader in train_loaders(trainer):
        collate = getattr(loader, "collate_fn", None)
        collate = collate.func if isinstance(collate, partial) else collate
        kinds += [type(getattr(loader, "dataset", loader)), getattr(collate, "__code__", type(collate))]
    return kinds
