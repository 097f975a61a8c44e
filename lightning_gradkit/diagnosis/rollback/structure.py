"""Noticing that the model is no longer the one that the snapshots are of."""

from typing import NamedTuple

from torch import Tensor, nn

from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.model.training_state import reshard
from lightning_gradkit.trainer.context import RunContext


class _Layout(NamedTuple):
    """`parameters` has each one's name, shape and dtype by its id, or None while it is lazy."""

    parameters: dict[int, object]
    trained: set[int]
    masks_and_optimizers: list[object]

    def differs_from(self, old: "_Layout") -> bool:
        if list(map(id, self.masks_and_optimizers)) != list(map(id, old.masks_and_optimizers)):
            return True
        pairs = ((old.parameters.get(key, ()), self.parameters.get(key, ())) for key in self.trained | old.trained)
        return any(then is not None and then != now for then, now in pairs)


class Structure:
    """A pruning, a new optimizer, or a trained parameter that has come, gone, or got another name, shape or dtype.

    A rollback across any of these would undo it, or join old weights with new ones. Unfreezing a layer is no change.
    """

    def __init__(self, context: RunContext) -> None:
        self._backend, self._control = context.backend, context.control
        self._layout, self._unchanged_at = self._find(), -1

    def has_changed(self, step: int) -> bool:
        """On any rank, since the last call. Every rank must call this."""
        before, self._layout = self._layout, self._find()
        if self._control.any(self._layout.differs_from(before)):
            return True
        self._unchanged_at = step
        return False

    def came_after(self, step: int | None) -> bool:
        """Whether the latest change is known to be later than that step."""
        return step is not None and step < self._unchanged_at

    def _find(self) -> _Layout:
        model, optimizers = self._backend.model, self._backend.optimizers
        reshard(model)
        return _Layout(
            {
                id(p): None if nn.parameter.is_lazy(p) else (name, p.shape, p.dtype)
                for name, p in model.named_parameters()
            },
            {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)},
            [*_pruning_masks(model), *optimizers],
        )


def _pruning_masks(model: nn.Module) -> list[Tensor]:
    """`torch.nn.utils.prune` gives a module a new mask each time."""
    return [
        buffer
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name.endswith("_mask") and hasattr(module, name.removesuffix("mask") + "orig")
    ]
