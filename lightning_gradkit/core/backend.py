"""What the engine needs from the framework that runs the training loop."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gradkit.core.batch import Forward, MicroBatch
from lightning_gradkit.core.step import Step
from lightning_gradkit.core.timer import Phase
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.ops.room import Room


class Progress(Protocol):
    """Where the loop stands."""

    @property
    def global_step(self) -> int:
        """The optimizer steps so far."""

    @property
    def log_step(self) -> int:
        """The x axis of the logs."""

    @property
    def logs_now(self) -> bool:
        """Whether this is a logging step."""

    @property
    def batches_begun(self) -> int:
        """The batches of all epochs so far, including the running one."""

    @property
    def resumes_in_batch(self) -> bool:
        """Whether a run that resumes from here would begin the latest batch again."""

    @property
    def is_last_batch(self) -> bool:
        """Whether the running batch ends its epoch."""

    @property
    def accumulating(self) -> bool:
        """Whether the running batch ends without an optimizer step."""

    @property
    def own_window_size(self) -> int:
        """The number of batches that the framework itself is set to accumulate."""


class LossScaling(Protocol):
    """A loss scaler, as far as the engine drives it."""

    @property
    def floor(self) -> float:
        """The scale at or below which an overflow is no longer the scale's doing."""

    def scale(self) -> Tensor:
        """A copy of the scale, on the device."""

    def unscale(self, optimizer: Optimizer) -> Tensor:
        """Unscale, unless that is done. The result is above zero if a gradient overflowed."""

    def is_unscaled(self, optimizer: Optimizer) -> bool:
        """Whether its `.grad` is free of the scale already."""

    def set_overflow(self, optimizer: Optimizer, overflow: Tensor | bool) -> None:
        """Overrule the scaler's finding."""

    def end_without_step(self, optimizer: Optimizer, *, update: bool) -> None:
        """Leave the scaler ready for the next step, moving the scale or not."""


class Aborted(NamedTuple):
    """Where a pass failed, and whether an optimizer had stepped in it, which can't be undone."""

    phase: Phase
    stepped: bool = False


class Backend(Protocol):
    """Owns every framework object."""

    @property
    def progress(self) -> Progress: ...

    @property
    def model(self) -> nn.Module: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def room(self) -> Room: ...

    @property
    def optimizers(self) -> Sequence[Optimizer]: ...

    @property
    def scaling(self) -> LossScaling | None: ...

    @property
    def has_zero_grad_hooks(self) -> bool:
        """Whether `zero_grad` runs code of the user's."""

    @property
    def loses_weight(self) -> bool:
        """Whether the user's own backward code has been seen to go round the weighted loss."""

    def forward(self, batch: MicroBatch, data: object, *, synced: bool) -> Forward:
        """Run the batch's `training_step` on `data`: with the other ranks if `synced`, else alone."""

    def backward(self, forward: Forward, loss: Tensor) -> None:
        """Run backward from the weighted loss of `forward`."""

    def abort(self) -> Aborted:
        """Tidy up after an error out of `forward` or `backward`."""

    def finish_reduction(self, optimizer: Optimizer) -> None:
        """Bring into `.grad` what a sharded model still holds of this optimizer's gradients. Every rank calls this."""

    def zero_grad(self, batch: MicroBatch) -> None:
        """Start a window, in the user's own way."""

    def clear_gradients(self) -> None:
        """Set every gradient to None."""

    def gradients(self, optimizer: Optimizer) -> Gradients: ...

    def before_step(self, step: Step) -> None:
        """Let the user's hooks see the true gradients."""

    def clip(self, step: Step) -> None:
        """Apply the framework's own clipping, if it has any."""

    def skips_on_device(self, step: Step) -> bool:
        """Whether the optimizer can skip an overflowed step by itself, with nothing on the host to hold back."""

    def force_step(self, optimizer: Optimizer) -> None:
        """Step an optimizer that the user's code would not step now."""

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        """Queue scalars for the loggers."""

    def flush_logs(self) -> None: ...

    def publish(self, metrics: Mapping[str, float], *, progress_bar: bool = False) -> None:
        """Show scalars to whatever monitors the run."""
