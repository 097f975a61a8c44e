"""What stages are handed: the running batch and the running optimizer step."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradkit.core.stats import Record
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.ops.tensors import local


@dataclass
class Fate:
    """What became of a batch. A window holds on to this, and not to the data.

    Attributes:
        kept: Whether its gradient still counts.
        divisor: What turns its loss into a mean.
    """

    kept: bool = True
    divisor: float = 1.0


@dataclass
class Batch:
    """One call of `training_step`.

    Attributes:
        arguments: Its arguments by name. There is no "batch" with `dataloader_iter`, or if the loader gave None.
        index: Its index in the epoch.
        opens_window: Whether no gradient from an earlier batch is waiting for a step.
        steps: The records of the optimizer steps taken in it so far.
    """

    arguments: dict[str, Any]
    index: int
    opens_window: bool
    fate: Fate = field(default_factory=Fate)
    steps: list[Record] = field(default_factory=list)


class Step:
    """One optimizer step.

    Attributes:
        gradients: The true gradients, from the moment the closure has run.
        evaluations: How often the closure has run. Only optimizers such as LBFGS run it more than once.
        overflow: With a loss scaler, its finding: a tensor on the device, or a bool once it has been read.
        watched: Whether the norm after clipping is wanted too.
    """

    gradients: Gradients

    def __init__(self, optimizer: Optimizer, optimizer_index: int, record: Record) -> None:
        self.optimizer = optimizer
        self.optimizer_index = optimizer_index
        self.record = record
        self.evaluations = 0
        self.overflow: Tensor | bool = False
        self.watched = False
        self._weights_before: list[Tensor | None] | None = None

    def skip(self, cause: str) -> None:
        self.record.skipped = self.record.skipped or cause

    def overflowed(self) -> bool:
        self.overflow = bool(self.overflow)
        return self.overflow

    def watch_norms(self) -> None:
        """Put the gradient norms, before and after clipping, on the record."""
        self.watched = True
        self.record.figures.update(norms=self.gradients.norms(), norm=self.gradients.norm())

    def watch_weights(self, *, update: bool) -> None:
        """Put the weight norms on the record, and with `update` the norms of the change, which costs a copy."""
        gradients = self.gradients
        if "weight_norms" not in self.record.figures:
            self.record.figures["weight_norms"] = gradients.norms_of(gradients.weights)
        if update and self._weights_before is None:
            pairs = zip(gradients.parameters, gradients.weights, strict=True)
            self._weights_before = [None if p.grad is None else local(weight).clone() for p, weight in pairs]

    @torch.no_grad()
    def measure_update(self) -> None:
        if self._weights_before is not None:
            gradients = self.gradients
            changes = [
                None if before is None else before.sub_(local(gradients.weight_of(parameter)))
                for before, parameter in zip(self._weights_before, gradients.parameters, strict=True)
            ]
            self.record.figures["update_norms"] = gradients.norms_of(changes)
            self._weights_before = None
