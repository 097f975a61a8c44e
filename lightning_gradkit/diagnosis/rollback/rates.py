"""Scaling the learning rate in a way that no scheduler undoes or compounds."""

from typing import Any

from torch.optim import LBFGS, Optimizer

from lightning_gradkit.model.training_state import with_inner


class ScaledRate:
    """The rate is scaled only while the optimizer updates the weights, so schedulers never see the factor."""

    def __init__(self) -> None:
        self._own: list[tuple[dict[str, Any], object]] = []

    def before_closure(self, optimizer: Optimizer, scale: float) -> None:
        if isinstance(optimizer, LBFGS):  # it reads the rate before it calls the closure
            self.before_update(optimizer, scale)

    def before_update(self, optimizer: Optimizer, scale: float) -> None:
        if scale == 1 or self._own:
            return
        groups = {id(group): group for each in with_inner([optimizer]) for group in each.param_groups}
        self._own = [(group, group["lr"]) for group in groups.values() if group.get("lr") is not None]
        for group, _ in self._own:
            group["lr"] = group["lr"] * scale

    def undo(self) -> None:
        for group, rate in self._own:
            group["lr"] = rate
        self._own = []
