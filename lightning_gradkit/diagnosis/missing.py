"""Naming the trainable parameters that never get a gradient."""

from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.model.parameters import UnusedParameters
from lightning_gradkit.trainer.backend import TrainerBackend
from lightning_gradkit.utils.messages import truncate_list, warn

# They are named after this many steps, or at the end of a shorter first epoch.
PATIENCE = 50


class MissingGradients:
    """Speaks once a run. Every rank must make the same calls."""

    def __init__(self, backend: TrainerBackend, control: ControlGroup, *, raises: bool) -> None:
        self._backend, self._control, self._raises = backend, control, raises
        self._unused = UnusedParameters(backend.parameters.by_name)
        self._has_spoken = False

    def observe(self) -> None:
        self._unused.observe()

    def report(self, *, at_epoch_end: bool) -> None:
        steps = self._unused.steps
        if self._has_spoken or steps < (1 if at_epoch_end else PATIENCE):
            return
        self._has_spoken = True
        if names := self._unused.names(self._backend.optimizers, self._control.gather):
            message = (
                f"These trainable parameters have had no gradient in {steps} steps: {truncate_list(names, 20)}. Use "
                "them in the loss, freeze them with `requires_grad_(False)`, or set `missing_gradients='ignore'`."
            )
            if self._raises:
                raise RuntimeError(message)
            if self._control.rank == 0:
                warn(message)
