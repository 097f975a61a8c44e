"""Watching batches move to an accelerator, so that their labels can be counted on the host."""

from collections.abc import Callable
from functools import partial

from lightning.pytorch import Trainer

from lightning_gradkit.batches.trees import tensors_in
from lightning_gradkit.ops.origins import note_origin
from lightning_gradkit.utils.patches import Patches

_HOOKS = ("transfer_batch_to_device", "on_after_batch_transfer")


def note_origins(trainer: Trainer, patches: Patches) -> None:
    """Does nothing if the user's own hooks take part in the move, since they may change the values."""
    owners = trainer.lightning_module, getattr(trainer, "datamodule", None)
    hooks = [getattr(owner, name) for owner in owners if owner is not None for name in _HOOKS]
    stock = all(getattr(hook, "__qualname__", "").startswith("DataHooks.") for hook in hooks)
    if stock and trainer.strategy.root_device.type != "cpu":
        patches.wrap(trainer.strategy, "batch_to_device", partial(_move, trainer))


def _move(trainer: Trainer, original: Callable[..., object], batch: object, *args: object, **kwargs: object) -> object:
    # Some batches move in place, so their tensors are listed first.
    origins = dict(tensors_in(batch)) if trainer.training else {}
    moved = original(batch, *args, **kwargs)
    for path, copy in tensors_in(moved) if origins else ():
        if path in origins:
            note_origin(copy, origins[path])
    return moved
