"""The user's own code on the final gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_gradkit.callbacks.base import GradKitCallback
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.core.step import Step
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.utils.validation import check_callable


class FinalGradientHook(GradKitCallback):
    """Calls `hook(trainer, pl_module, optimizer)` just before each step that will be applied.

    Each parameter's `.grad` is then unscaled, accumulated and clipped, and an edit goes into the step.
    Pass a function, or subclass this and override `on_final_gradients`.

    Args:
        hook: The function, or its import path.
    """

    _modifies_training = False

    def __init__(self, hook: str | Callable[..., Any] | None = None) -> None:
        overridden = type(self).on_final_gradients is not FinalGradientHook.on_final_gradients
        self.hook = None if hook is None and overridden else check_callable("hook", hook)

    def on_final_gradients(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        """Runs on every rank, under `torch.no_grad()`."""
        assert self.hook is not None
        self.hook(trainer, pl_module, optimizer)

    def _order(self) -> tuple[int, str]:
        return -1, ""  # before the loggers, which then see any edit, and among themselves as listed

    def _build_stage(self, context: RunContext) -> Stage:
        return _HookStage(partial(self.on_final_gradients, context.trainer, context.backend.model))


class _HookStage(Stage):
    def __init__(self, hook: Callable[[Optimizer], None]) -> None:
        self._hook = hook

    def finalize(self, step: Step) -> None:
        if not step.overflowed():
            self._hook(step.optimizer)
            step.note_edit()
