"""Running the engine's step inside the precision plugin's.

The plugin keeps running the step: closure, `_after_closure`, optimizer. The engine's
`process_gradients` takes the place of `_after_closure`, and a skip is an exception that leaves from
there, before the optimizer has moved anything.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.drops import MemoryLimit
from lightning_gradkit.core.engine import Engine
from lightning_gradkit.core.records import SkipReason
from lightning_gradkit.core.step import Step
from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.ops.memory import is_out_of_memory
from lightning_gradkit.trainer.backend import TrainerBackend
from lightning_gradkit.trainer.early_moves import BeforeStep, EarlyMoves
from lightning_gradkit.trainer.scaling import plain_optimizer
from lightning_gradkit.trainer.seams import wrap_seam
from lightning_gradkit.utils.eager import keep_from_compiler
from lightning_gradkit.utils.patches import Patches

_CALLED_IN_A_MANUAL_STEP = ("backward", "begin_step", "defers", "defer", "begin_evaluation", "end_evaluation")


class _Skip(BaseException):
    """Not an Exception, so that an optimizer's own error handling lets it through."""


@dataclass
class _Call:
    """One call of the plugin's `optimizer_step`. `before` is there if the optimizer may move weights early."""

    step: Step
    before: BeforeStep | None
    loss: object = None
    closures: int = 0
    in_closure: bool = False
    reached_hooks: bool = False


class OptimizerSteps:
    """Wraps the plugin's `optimizer_step` and `_after_closure`.

    Args:
        trainer: The Trainer.
        backend: Its backend.
        engine: The engine.
        patches: Undone when the run ends.
        recovery: Who recovers from a lack of memory, if anyone does.

    Attributes:
        taken_in_hooks: How many steps have been taken outside `training_step`.
    """

    def __init__(
        self,
        trainer: Trainer,
        backend: TrainerBackend,
        engine: Engine,
        patches: Patches,
        recovery: MemoryLimit | None,
    ) -> None:
        self._backend, self._engine, self._recovery = backend, engine, recovery
        self._plugin_name = type(trainer.precision_plugin).__name__
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self._call: _Call | None = None
        self._skipped: set[int] = set()
        self.taken_in_hooks = 0
        self._early_moves = EarlyMoves()
        # An optimizer's `step` may be compiled, and so may a manual `training_step`, whose closure is the user's code.
        keep_from_compiler(self, ["_after_closure"], patches)
        if self._is_automatic:
            keep_from_compiler(self, ["_closure"], patches)
        else:
            keep_from_compiler(self, ["_end"], patches)
            keep_from_compiler(engine, _CALLED_IN_A_MANUAL_STEP, patches)
            keep_from_compiler(self._early_moves, ["before_step"], patches)
        wrap_seam(patches, trainer, "optimizer_step", self._optimizer_step)
        wrap_seam(patches, trainer, "after_closure", self._after_closure)

    def was_skipped(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer's latest `step()` call was skipped."""
        return id(plain_optimizer(optimizer)) in self._skipped

    def _optimizer_step(
        self, original: Callable[..., Any], optimizer: Optimizer, model: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> object:
        engine = self._engine
        if engine.batch is None:  # a step outside `training_step`, such as in an epoch hook
            engine.begin_batch(MicroBatch({}, self._backend.progress.batch_index, opens_window=False, is_filler=True))
            output = self._optimizer_step(original, optimizer, model, closure, **kwargs)
            engine.end_batch(ends_step=False)
            self.taken_in_hooks += 1
            return output
        self._skipped.discard(id(optimizer))
        step = engine.begin_step(optimizer)
        if engine.defers(step):
            loss = closure()
            engine.defer(step)
            return loss
        output = self._run(step, partial(original, optimizer, model=model, **kwargs), closure)
        self._end(step)
        return output

    def _end(self, step: Step) -> None:
        if self._engine.modifies_training and not self._is_automatic:
            # Lightning 2.5.0 lets autocast cache its half weights, so the rest of the batch would use stale ones.
            torch.clear_autocast_cache()
        if step.skip_reason:
            self._skipped.add(id(step.optimizer))
        self._engine.end_step(step)

    def _run(self, step: Step, plugin_step: Callable[..., object], closure: Callable[[], object]) -> object:
        before = None
        if self._engine.modifies_training:
            before = self._early_moves.before_step(step.optimizer, is_scaled=self._backend.scaling is not None)
        outer, self._call = self._call, (call := _Call(step, before))
        try:
            output = plugin_step(closure=partial(self._closure, call, closure))
        except _Skip:
            self._undo(call)
            return call.loss
        except Exception as error:
            self._explain(error, call)
            raise
        finally:
            self._call = outer
        if not call.reached_hooks and self._engine.modifies_training:
            raise RuntimeError(
                f"The step did not pass through {self._plugin_name}'s gradient hooks, so nothing guarded or clipped "
                "it. An optimizer must call the closure that its `step` is given, and a precision plugin must call "
                "`_after_closure`, as Lightning's own do."
            )
        return output

    def _closure(self, call: _Call, closure: Callable[[], object]) -> object:
        if call.closures or (call.before is not None and call.before.has_moved()):
            call.step.note_move()
            self._early_moves.note(call.step.optimizer)
        self._engine.begin_evaluation()
        call.in_closure = True
        loss = closure()
        call.in_closure = False
        call.closures += 1
        loss = self._engine.end_evaluation(call.step, loss)
        if call.step.skip_reason:
            raise _Skip
        if loss is None and self._is_automatic and self._backend.scaling is not None:
            loss = self._loss_for_scaler(call.step)
        call.loss = loss
        return loss

    def _loss_for_scaler(self, step: Step) -> object:
        """With a loss scaler, None makes the plugin leave out the step, and so lose the window's earlier batches."""
        has_gradients = self._backend.sharding or any(p.grad is not None for p in parameters_of(step.optimizer))
        if self._engine.modifies_training and has_gradients:
            return torch.zeros(())
        step.skip(SkipReason.EMPTY)
        return None

    def _after_closure(self, original: Callable[..., None], model: LightningModule, optimizer: Optimizer) -> None:
        call = self._call
        if call is not None:
            call.reached_hooks = True
        if call is None or not call.closures or call.step.skip_reason:
            original(model, optimizer)
            return
        batch = self._engine.batch
        self._engine.process_gradients(call.step)
        if call.step.skip_reason:
            raise _Skip
        if self._engine.batch is not batch and isinstance(call.loss, Tensor) and call.step.window is not None:
            # The window was run again, and the plugin is about to hand the optimizer the loss of the first run.
            call.loss.data = call.step.window.loss().to(call.loss.dtype).reshape(call.loss.shape)

    def _undo(self, call: _Call) -> None:
        step = call.step
        assert step.skip_reason is not None
        if not _put_back(call):
            raise RuntimeError(
                f"{type(step.optimizer).__name__} had already moved the weights when step {step.record.step} turned "
                f"out bad ({step.skip_reason.value}), so it can't be skipped. Restart from the last checkpoint."
            )
        self._early_moves.note_skip(step.optimizer)
        if self._backend.scaling is not None:
            self._backend.scaling.end_without_step(step.optimizer, update=step.skip_reason.is_bad_gradient)

    def _explain(self, error: Exception, call: _Call) -> None:
        """Memory that ran out in a manual step's closure can be recovered from, but not once weights have moved."""
        if self._recovery is None or not is_out_of_memory(error):
            return
        if not (call.in_closure and _put_back(call)):
            raise RuntimeError(
                f"Memory ran out inside the optimizer step, at step {call.step.record.step}. {self._recovery.who} "
                "can't recover from that: some weights may be updated and others not, and a smaller batch would not "
                "shrink the optimizer's state. Use a smaller model or a leaner optimizer (`foreach=False` helps), "
                "and restart from the last checkpoint."
            ) from error


def _put_back(call: _Call) -> bool:
    """Whether the weights are now as they were before the step."""
    if call.before is not None and not call.step.has_moved:
        call.before.forget()
    return not call.step.has_moved or (call.before is not None and call.before.restore())
