"""Noticing a parameter that begins to train after DDP has wrapped the model, so that each rank trains its own."""

from collections.abc import Callable

from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_gradkit.core.stage import Stage
from lightning_gradkit.core.step import Step
from lightning_gradkit.distributed.reduced import note_reduced, reduced_by
from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.messages import Notices, truncate_list
from lightning_gradkit.utils.patches import Patches


def follow_wrapping(trainer: Trainer, patches: Patches) -> None:
    def wrap(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        note_reduced(model := original(*args, **kwargs), patches)
        return model

    if is_a(trainer.strategy, "DDPStrategy"):
        patches.wrap(trainer.strategy, "_setup_model", wrap)


class Latecomers(Stage):
    """Warns once. What DDP has been told to ignore has a warning of its own."""

    def __init__(self, ddp: DistributedDataParallel, notices: Notices) -> None:
        self._model, self._notices = ddp.module, notices
        ignored = (each for name, each in ddp.module.named_parameters() if name in ddp.parameters_to_ignore)
        self._known = {*reduced_by(ddp), *ignored}
        # By an optimizer's index and its number of parameters, which grows with each new group.
        self._others: dict[tuple[int, int], list[Tensor]] = {}

    def measure(self, step: Step) -> None:
        parameters = step.gradients.parameters
        if (key := (step.optimizer_index, len(parameters))) not in self._others:
            self._others[key] = [each for each in parameters if each not in self._known]
        if not (late := {each for each in self._others[key] if each.grad is not None}):
            return
        self._others[key] = []
        if names := [name for name, each in self._model.named_parameters() if each in late]:
            self._notices.warn_once(
                "latecomers",
                f"DDP does not average the gradients of {truncate_list(names, 3)}, which were frozen or absent when it "
                "wrapped the model. Unless you reduce them yourself, each rank trains its own copy, and a checkpoint "
                "has rank 0's. Make such layers trainable in `configure_model`, freeze them again at the start of "
                "`configure_optimizers`, and use `DDPStrategy(find_unused_parameters=True)`.",
            )
