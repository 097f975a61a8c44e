"""Noticing that the model is no longer the one that the snapshots are of."""

from operator import attrgetter
from typing import NamedTuple

from torch import Tensor, nn

from lightning_gradkit.core.step import Step
from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.model.training_state import reshard
from lightning_gradkit.model.tree import ModuleTree
from lightning_gradkit.ops.tensors import is_opaque
from lightning_gradkit.trainer.context import RunContext


class _Layout(NamedTuple):
    """`forms` has each parameter's name, shape and dtype by its id, or None if it is lazy or opaque."""

    forms: dict[int, object]
    trained: set[int]
    masks: list[Tensor]

    def differs_from(self, old: "_Layout") -> bool:
        # A step may put a new parameter in an old one's place, as VQ-VAE's moving average does. Its name still serves.
        lost = {old.forms.get(key) for key in old.trained} - {None, *self.forms.values()}
        added = (self.trained & self.forms.keys()) - old.forms.keys()
        return bool(lost or added) or list(map(id, self.masks)) != list(map(id, old.masks))


class Structure:
    """A pruning, or a trained parameter that has come, gone, or got another name, shape or dtype.

    A rollback across any of these would undo it, or join old weights with new ones. Unfreezing a layer is no change.

    Args:
        context: The run.
        every_n_steps: New optimizers that come more often get no snapshots, which would push the good ones out.
    """

    def __init__(self, context: RunContext, every_n_steps: int) -> None:
        self._backend, self._control = context.backend, context.control
        self._tree = ModuleTree(context.backend.model)
        self._layout, self._unchanged_at = self._find(), -1
        self._optimizer: object = next(iter(self._backend.optimizers), None)
        self._glance: object = None
        self._every_n_steps, self._optimizer_due = every_n_steps, 0

    def wants_snapshot(self, step: Step) -> bool:
        """Whether this rank has a change or a new optimizer. It is asked in every step, so it takes a quick look.

        That misses a second pruning and a cast.
        """
        modules, parameters = self._tree.modules(), step.gradients.parameters
        buffers = sum(map(len, map(attrgetter("_buffers"), modules)))
        glance = id(modules), buffers, list(map(id, parameters)), list(map(Tensor.size, parameters))
        is_same, is_new_optimizer = glance == self._glance, step.optimizer is not self._optimizer
        self._glance, self._optimizer = glance, step.optimizer
        if is_new_optimizer:
            now = self._backend.progress.global_step
            is_new_optimizer, self._optimizer_due = now >= self._optimizer_due, now + self._every_n_steps
        return is_new_optimizer or (not is_same and self._find().differs_from(self._layout))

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
        model = self._backend.model
        reshard(model)
        return _Layout(
            {
                id(p): None if nn.parameter.is_lazy(p) or is_opaque(p) else (name, p.shape, p.dtype)
                for name, p in model.named_parameters()
            },
            {id(parameter) for optimizer in self._backend.optimizers for parameter in parameters_of(optimizer)},
            _pruning_masks(model),
        )


def _pruning_masks(model: nn.Module) -> list[Tensor]:
    """`torch.nn.utils.prune` gives a module a new mask each time."""
    return [
        buffer
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name.endswith("_mask") and hasattr(module, name.removesuffix("mask") + "orig")
    ]
