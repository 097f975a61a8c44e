"""Changes that raise the loss on purpose, and so are no damage to undo."""

import operator
from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

# After a warm restart, finite losses are not judged for this many steps.
SETTLING_STEPS = 32


class WarmRestarts:
    """A schedule that sets the rate back up, by a jump, to no more than it began with."""

    def __init__(self) -> None:
        self._rates: list[float] = []
        self._until = -1

    def observe(self, optimizers: Sequence[Optimizer], step: int) -> None:
        groups = [group for optimizer in optimizers for group in optimizer.param_groups if "initial_lr" in group]
        # Reading a rate that is a tensor would wait for its device.
        groups = [group for group in groups if not isinstance(group["lr"], Tensor)]
        pairs = zip(groups, self._rates, strict=False)
        if any(0 < 2 * before < group["lr"] <= group["initial_lr"] for group, before in pairs):
            self._until = step + SETTLING_STEPS
        self._rates = [group["lr"] for group in groups]

    def is_settling(self, step: int) -> bool:
        return step <= self._until


class Pruning:
    """`torch.nn.utils.prune` gives a module a new mask each time. A rollback across that would undo it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._masks = self._find()

    def has_changed(self) -> bool:
        """Since the last call."""
        before, self._masks = self._masks, self._find()
        return len(before) != len(self._masks) or not all(map(operator.is_, before, self._masks))

    def _find(self) -> list[Tensor]:
        return [
            buffer
            for module in self._model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name.endswith("_mask") and hasattr(module, name.removesuffix("mask") + "orig")
        ]
