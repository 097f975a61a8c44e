"""An optimizer's `eval()` and `train()`, with which a schedule-free one moves the weights outside its step."""

from collections.abc import Callable
from typing import Any

from lightning_gradkit.model.training_state import with_inner
from lightning_gradkit.precision.masters import MasterWeights
from lightning_gradkit.trainer.internals import wrapped_optimizers
from lightning_gradkit.trainer.scaling import plain_optimizer
from lightning_gradkit.utils.patches import Patches


def switch_modes_on_masters(strategy: Any, masters: MasterWeights, patches: Patches) -> None:
    """Call it before the strategy connects the plugin, which is when it makes the wrappers that a module gets."""

    def follow(optimizer: Any) -> None:
        def switch(original: Callable[..., object], *args: object, **kwargs: object) -> object:
            with masters.moving(plain_optimizer(optimizer)):
                return original(*args, **kwargs)

        for name in ("eval", "train"):
            if callable(getattr(type(optimizer), name, None)):
                patches.wrap(optimizer, name, switch)

    def connect(original: Callable[[], None]) -> None:
        original()
        # A wrapper inherits these methods from the optimizer's class, and so goes round the optimizer's own patch.
        for optimizer in (*with_inner(strategy.optimizers), *wrapped_optimizers(strategy)):
            follow(optimizer)

    patches.wrap(strategy, "setup_precision_plugin", connect)
