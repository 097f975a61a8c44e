"""Running the engine's step inside DeepSpeed's.

Under DeepSpeed, Lightning calls the precision plugin's `optimizer_step` for every micro-batch: closure,
`_after_closure`, and DeepSpeed's `step`, which updates the weights only at the edge of a window. There the
engine's `process_gradients` takes the place of `_after_closure`. A skip is passed on as an overflow, for which
DeepSpeed drops the gradients and updates nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_gradkit.core.engine import Engine
from lightning_gradkit.core.records import SkipReason
from lightning_gradkit.core.step import Step
from lightning_gradkit.trainer.deepspeed.backend import DeepSpeedBackend
from lightning_gradkit.trainer.deepspeed.partitions import Partitions
from lightning_gradkit.trainer.deepspeed.support import check_entry_points
from lightning_gradkit.trainer.seams import wrap_seam
from lightning_gradkit.utils.patches import Patches


class DeepSpeedSteps:
    """Takes a step wherever DeepSpeed ends a window. Each wrapper gets the original method first.

    Args:
        trainer: The Trainer.
        backend: Its backend.
        engine: The engine.
        patches: Undone when the run ends.
    """

    def __init__(self, trainer: Trainer, backend: DeepSpeedBackend, engine: Engine, patches: Patches) -> None:
        deepspeed: Any = trainer.strategy.model
        self._deepspeed, self._zero = deepspeed, deepspeed.optimizer
        self._backend, self._engine = backend, engine
        self._step: Step | None = None
        self._is_declined = False
        check_entry_points(self._zero, ("_update_scale", "clip_grad", "loss_scale", "loss_scaler"))
        wrap_seam(patches, trainer, "optimizer_step", self._optimizer_step)
        wrap_seam(patches, trainer, "after_closure", self._after_closure)
        patches.wrap(self._deepspeed, "step", self._deepspeed_step)

    def _optimizer_step(
        self, original: Callable[..., Any], optimizer: Optimizer, model: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> object:
        if self._backend.progress.accumulating:
            return original(optimizer, model=model, closure=partial(self._closure, closure), **kwargs)
        self._step = step = self._engine.begin_step(self._backend.shards.optimizer)
        try:
            output = original(optimizer, model=model, closure=partial(self._closure, closure), **kwargs)
        finally:
            self._step = None
            self._backend.shards.release()
        if not (step.evaluations or step.skip_reason) and self._engine.modifies_training:
            raise RuntimeError(
                "The step did not pass through the precision plugin's gradient hooks, so nothing guarded or clipped "
                "it. A precision plugin must call `_after_closure`, as Lightning's DeepSpeedPrecision does."
            )
        self._engine.end_step(step)
        return output

    def _closure(self, closure: Callable[[], object]) -> object:
        loss = self._evaluate(closure)
        self._is_declined = loss is None  # for which the plugin is about to raise its own error
        return loss

    def _evaluate(self, closure: Callable[[], object]) -> object:
        self._engine.begin_evaluation()
        loss = closure()
        return loss if self._step is None else self._engine.end_evaluation(self._step, loss)

    def _after_closure(self, original: Callable[..., None], model: LightningModule, optimizer: Optimizer) -> None:
        if self._step is None or self._is_declined:
            original(model, optimizer)
        elif not self._step.skip_reason:
            self._engine.process_gradients(self._step)

    def _deepspeed_step(self, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        if (step := self._step) is None:
            original(*args, **kwargs)
            return
        if not step.skip_reason:
            self._backend.store_gradients()
        self._backend.shards.release()
        with Patches() as patches:
            patches.wrap(self._zero, "_update_scale", partial(self._update_scale, step))
            if self._engine.modifies_training:  # the backend has clipped in its place
                patches.set(self._zero, "clip_grad", 0.0)
            original(*args, **kwargs)
        if not step.skip_reason and (norm := self._backend.own_norm) is not None:
            self._deepspeed._global_grad_norm = self._zero._global_grad_norm = norm

    def _update_scale(self, step: Step, original: Callable[[bool], None], overflow: bool) -> None:
        """DeepSpeed calls this with its own finding, just before it reads `overflow` to choose whether to step."""
        scaling = self._backend.loss_scaling
        # At the floor DeepSpeed raises an error for an overflow, but the guard has a limit of its own.
        is_guarded = step.skip_reason is SkipReason.NONFINITE and scaling is not None and scaling.is_at_floor
        if overflow:
            step.skip(SkipReason.NONFINITE if scaling is None else SkipReason.OVERFLOW)
        if not is_guarded and step.skip_reason is not SkipReason.EMPTY:
            original(overflow)
        if step.skip_reason:
            self._zero.overflow = True


class WindowedSteps(DeepSpeedSteps):
    """Also tells DeepSpeed where the engine's windows end.

    Args:
        trainer: See `DeepSpeedSteps`.
        backend: See `DeepSpeedSteps`.
        engine: See `DeepSpeedSteps`.
        patches: See `DeepSpeedSteps`.
        partitions: Where DeepSpeed keeps the gradients.
    """

    def __init__(
        self, trainer: Trainer, backend: DeepSpeedBackend, engine: Engine, patches: Patches, partitions: Partitions
    ) -> None:
        super().__init__(trainer, backend, engine, patches)
        self._partitions = partitions
        self._window_has_backward = self._batch_has_backward = False
        check_entry_points(self._deepspeed, ("allreduce_gradients", "set_gradient_accumulation_boundary"))
        patches.callback(self._deepspeed.set_gradient_accumulation_boundary, None)
        if self._deepspeed.zero_optimization_stage() == 1:
            # With overlap, it reduces only those parameters that the window's last backward pass reaches.
            patches.set(self._zero, "overlap_comm", False)
        wrap_seam(patches, trainer, "window_is_full", self._is_full)
        wrap_seam(patches, trainer, "backward", self._backward)

    def _is_full(self, original: Callable[[], bool]) -> bool:
        """Lightning does not end a window with the epoch if the strategy accumulates."""
        return original() or self._backend.progress.is_last_batch

    def _backward(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        self._window_has_backward = self._batch_has_backward = True
        return original(*args, **kwargs)

    def _after_closure(self, original: Callable[..., None], model: LightningModule, optimizer: Optimizer) -> None:
        """In mid-window there is no gradient for `on_before_optimizer_step`, and no step follows."""
        if self._step is not None:
            super()._after_closure(original, model, optimizer)

    def _evaluate(self, closure: Callable[[], object]) -> object:
        is_edge = self._step is not None
        self._batch_has_backward = False
        self._deepspeed.set_gradient_accumulation_boundary(is_edge)
        loss = super()._evaluate(closure)
        if is_edge:
            if not self._window_has_backward:  # DeepSpeed has no gradient to step on, or to drop
                self._deepspeed.set_gradient_accumulation_boundary(False)
            elif not self._batch_has_backward:
                self._partitions.finish_window()
            self._window_has_backward = False
        # The plugin refuses None, but the window goes on without this batch.
        return torch.zeros(()) if loss is None else loss
