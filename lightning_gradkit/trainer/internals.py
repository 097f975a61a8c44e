"""Single uses of Lightning's private API that callbacks and the plugin need."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer import call
from torch.optim import Optimizer

from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.patches import Patches

# Where both of Lightning's packages define their default hooks.
_HOOK_MODULES = tuple(
    f"{package}.{module}"
    for package in ("lightning.pytorch", "pytorch_lightning")
    for module in ("core.hooks", "core.module", "callbacks.callback")
)


def trainer_of(module: object) -> Trainer | None:
    return getattr(module, "_trainer", None)


def callbacks_of(trainer: Trainer) -> list[object]:
    return trainer.callbacks  # type: ignore[attr-defined, no-any-return]


def is_tuners_checkpoint(trainer: Trainer) -> bool:
    """Whether the checkpoint being loaded is the one in which the search for a batch size has kept the Trainer."""
    return Path(str(trainer.ckpt_path)).name.startswith(".scale_batch_size_")


def averagers(trainer: Trainer) -> list[Any]:
    """Lightning's `WeightAveraging` callbacks, whose `_average_model` becomes the final model."""
    callbacks: list[Any] = [each for each in callbacks_of(trainer) if is_a(each, "WeightAveraging")]
    return [each for each in callbacks if each._average_model is not None]


def stochastic_averages(trainer: Trainer) -> list[Any]:
    """The copies of the model in which `StochasticWeightAveraging` keeps its average."""
    callbacks: list[Any] = [each for each in callbacks_of(trainer) if is_a(each, "StochasticWeightAveraging")]
    return [each._average_model for each in callbacks if each._average_model is not None]


def wrapped_optimizers(strategy: Any) -> list[Any]:
    """What a module's `self.optimizers()` gives. The strategy makes these anew whenever its optimizers are set."""
    return list(strategy._lightning_optimizers)


def anyone_overrides(trainer: Trainer, *hooks: str) -> bool:
    """Whether the module or a callback has code of its own in one of these hooks."""
    return any(overriders(trainer, hook) for hook in hooks)


def overriders(trainer: Trainer, hook: str) -> list[object]:
    """Those of the module and the callbacks that do."""
    methods = ((owner, getattr(owner, hook, None)) for owner in (trainer.lightning_module, *callbacks_of(trainer)))
    return [owner for owner, method in methods if method and getattr(method, "__module__", None) not in _HOOK_MODULES]


def close_on_exception(trainer: Trainer, close: Callable[[], None], patches: Patches) -> None:
    """Lightning tells callbacks of an error in turn, and one that raises keeps the news from the rest."""

    def on_exception(original: Callable[..., None], *args: object) -> None:
        if trainer.interrupted:  # another Trainer may have the same callback
            close()
        original(*args)

    for first in (*callbacks_of(trainer)[:1], getattr(trainer, "datamodule", None), trainer.strategy):
        if first is not None:
            patches.wrap(first, "on_exception", on_exception)


@contextmanager
def keeping_forward(module: LightningModule) -> Iterator[None]:
    """Lightning swaps `forward` to get through a wrapper, and leaves it swapped if the wrapper fails first."""
    forward = module.forward
    try:
        yield
    except BaseException:
        if module.forward != forward:
            module.forward = forward  # type: ignore[method-assign]
        raise


def call_clipping_hook(module: LightningModule, optimizer: Optimizer, value: object, algorithm: object) -> None:
    call._call_lightning_module_hook(
        module.trainer,
        "configure_gradient_clipping",
        optimizer,
        gradient_clip_val=value,
        gradient_clip_algorithm=algorithm,
    )


def set_estimated_steps(trainer: Trainer, estimate: Callable[[], float], patches: Patches) -> None:
    """Replace `trainer.estimated_stepping_batches`. A property lives on a class, hence the subclass."""
    original = type(trainer)

    def as_original(self: Trainer, protocol: int) -> tuple[Any, ...]:
        return _blank, (original,), vars(self)

    members = {
        "estimated_stepping_batches": property(lambda _: estimate()),
        "__module__": original.__module__,
        "__reduce_ex__": as_original,
    }
    trainer.__class__ = type(original.__name__, (original,), members)
    patches.callback(setattr, trainer, "__class__", original)


def _blank(kind: type) -> object:
    return object.__new__(kind)
