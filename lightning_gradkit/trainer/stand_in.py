"""A Trainer for a module whose `training_step` is run away from any."""

import importlib
import logging
import warnings
from contextlib import suppress

from torch import nn

from lightning_gradkit.utils.patches import Patches


def lend_trainer(model: nn.Module, step: int, epoch: int, patches: Patches) -> None:
    """Unless it has one, give a LightningModule an idle Trainer at `step` and `epoch`, with its own optimizers."""
    base = next((each for each in type(model).__mro__ if each.__name__ == "LightningModule"), None)
    if base is None or getattr(model, "_trainer", None) is not None:
        return
    package = base.__module__.removesuffix(".core.module")  # Lightning comes under two names
    with warnings.catch_warnings(), Patches() as quiet:
        warnings.simplefilter("ignore")
        quiet.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.INFO)
        trainer = importlib.import_module(package).Trainer(
            accelerator="cpu", devices=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
        )
        trainer.strategy.connect(model)
        trainer.training = True
        loop = trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        trainer.fit_loop.epoch_progress.current.completed = epoch
        patches.set(model, "_trainer", trainer)
        # `configure_optimizers` may need data, and most modules don't ask for their optimizers in a step.
        with suppress(Exception):
            trainer.strategy.setup_optimizers(trainer)
