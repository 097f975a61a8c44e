"""The user's own code on the final gradients."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from lightning_gradkit.callbacks.base import GradKitCallback
from lightning_gradkit.step.context import Step
from lightning_gradkit.utils.validation import check_callable


class FinalGradientHook(GradKitCallback):
    """Calls `hook(trainer, pl_module, optimizer)` just before each step that will be applied.

    Each parameter's `.grad` is then unscaled, accumulated and clipped, and an edit goes into the step.
    Pass a function, or subclass this and override `on_final_gradients`.

    Args:
        hook: The function, or its import path.
    """

    _watches_only = True

    def __init__(self, hook: str | Callable[..., Any] | None = None) -> None:
        overridden = type(self).on_final_gradients is not FinalGradientHook.on_final_gradients
        self.hook = None if hook is None and overridden else check_callable("hook", hook)

    def on_final_gradients(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        """Runs on every rank, under `torch.no_grad()`."""
        assert self.hook is not None
        self.hook(trainer, pl_module, optimizer)

    def _stage_order(self) -> tuple[int, str]:
        return -1, ""  # before the loggers, which then see any edit, and among themselves as listed

    def _stage_final(self, step: Step) -> None:
        if not step.overflowed():
            self.on_final_gradients(self._pipeline.host.trainer, self._pipeline.host.module, step.optimizer)
