"""Tidying up after a `training_step` that raised, in a run that goes on."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from lightning.pytorch import Trainer

from lightning_gradkit.model.leftovers import Leftovers, Places
from lightning_gradkit.model.tree import ModuleTree
from lightning_gradkit.trainer.seams import wrap_seam
from lightning_gradkit.utils.messages import warn
from lightning_gradkit.utils.patches import Patches

_LEFT_OFF = "The layer stays so, as if that were meant to last. If not, undo it in a `finally` block."
_SWITCHED_ON = "That has been undone, as if the number were a counter. If it was meant to last, do it in a hook."


class Interruptions:
    """Does nothing until a piece that survives errors asks for it."""

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer, self._patches = trainer, patches
        self._tree, self._places = ModuleTree(trainer.lightning_module), Places([])
        self._leftovers: Leftovers | None = None
        self._is_watching = False
        # What a step takes from its batch, such as its length, is not there yet.
        self._settings = {name: value for name, value in vars(trainer.lightning_module).items() if type(value) is int}

    def watch(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            wrap_seam(self._patches, self._trainer, "training_step", self._around_step)

    def tidy_up(self) -> None:
        """An error that is caught inside the strategy's wrapper has to be reported here."""
        if self._leftovers is None:
            return
        if (hooked := self._leftovers.newly_hooked()) is not None:
            warn(
                f"`training_step` was cut short after it had put a forward hook on a {type(hooked).__name__}. The hook "
                "stays there. If the step would have removed it, do that in a `finally` block."
            )
        if (name := self._leftovers.lowered(self._settings)) is not None:
            warn(
                f"`training_step` was cut short after it had lowered `self.{name}`, which stays so. If the step would "
                "have put it back, do that in a `finally` block."
            )
        doubt = self._leftovers.clear()
        # In manual optimisation, `toggle_optimizer` freezes layers in every step, and counters are common.
        if doubt and (doubt.is_left_off or self._trainer.lightning_module.automatic_optimization):
            warn(
                f"`training_step` was cut short after it had set `{doubt.attribute}`, and had frozen a layer or put "
                f"one in eval mode. {_LEFT_OFF if doubt.is_left_off else _SWITCHED_ON}"
            )

    @contextmanager
    def _around_step(self, original: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        if (modules := self._tree.modules()) is not self._places.modules:
            self._places = Places(modules)
        self._leftovers = Leftovers(self._places)
        try:
            with original():
                yield
        except BaseException:
            self.tidy_up()
            raise
        finally:
            self._leftovers = None
