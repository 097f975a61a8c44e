"""One optimizer step, in the pipeline's fixed order.

    closure -> unscale -> normalise -> the user's on_before_optimizer_step hooks
            -> measure -> guard -> clip -> optimizer step -> record

The precision plugin keeps running the step. `_evaluate` is the closure that it gets, `_judge` sits
where it would clip, and a skip is an exception that leaves before the optimizer has moved anything.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_gradkit.core.stats import Record
from lightning_gradkit.model.snapshots import OptimizerSnapshot
from lightning_gradkit.ops.gradients import Gradients, scale_all_
from lightning_gradkit.ops.memory import is_out_of_memory
from lightning_gradkit.ops.tensors import is_cpu
from lightning_gradkit.step.context import Step
from lightning_gradkit.trainer import strategies
from lightning_gradkit.trainer.scaling import plain_optimizer, skips_on_device
from lightning_gradkit.utils.messages import announce

if TYPE_CHECKING:
    from lightning_gradkit.step.pipeline import Pipeline


class _Skip(BaseException):
    """Not an Exception, so that an optimizer's own error handling lets it through."""


class Updater:
    def __init__(self, pipeline: "Pipeline") -> None:
        self._pipeline, self._host = pipeline, pipeline.host
        self._step: Step | None = None
        self._in_closure = self._interrupted = self._judged = False
        self._loss: Any = None
        self._skipped: set[int] = set()
        self._reevaluating: set[int] = set()
        self._empty_in_a_row = 0
        hook = type(self._host.module).configure_gradient_clipping
        self._module_clips = hook.__qualname__ != LightningModule.configure_gradient_clipping.__qualname__

    def optimizer_step(
        self, original: Callable[..., Any], optimizer: Optimizer, model: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        pipeline = self._pipeline
        if pipeline.batch is None:  # a step outside `training_step`'s batch, such as in an epoch hook
            with pipeline.outside_batch():
                return self.optimizer_step(original, optimizer, model, closure, **kwargs)
        step = self._begin(optimizer)
        if pipeline.manual_windows and not pipeline.manual_windows.closes(step.optimizer_index):
            return self._defer(step, closure)
        moves_early = isinstance(optimizer, LBFGS) or id(optimizer) in self._reevaluating
        before = OptimizerSnapshot(optimizer) if pipeline.acts and moves_early else None
        self._step, self._judged, self._loss = step, False, None
        try:
            result = original(optimizer, model=model, closure=partial(self._evaluate, step, closure), **kwargs)
            self._check_judged()
        except _Skip:
            result = self._loss
            self._undo(step, before)
        except Exception as error:
            self._interrupted = self._in_closure
            self._explain(error, step, before)
            raise
        finally:
            self._step, self._in_closure, self._loss = None, False, None
        if pipeline.acts and not self._host.module.automatic_optimization:
            # Lightning 2.5.0 lets autocast cache its half weights, so the rest of the batch would use stale ones.
            torch.clear_autocast_cache()
        self._record(step)
        return result

    def _evaluate(self, step: Step, closure: Callable[[], Any]) -> Any:
        loss = self._run_closure(step, closure)
        with torch.no_grad():
            if self._pipeline.automatic and self._pipeline.automatic.window.entered:
                loss = self._window_loss(step)
            self._loss = loss = self._unscale(step, loss)
            self._normalise(step)
        return loss

    def judge(self, trainer_clipping: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        step, run = self._step, self._pipeline.run
        self._judged = True
        if step is None or not step.evaluations or step.record.skipped or not self._has_gradients(step):
            trainer_clipping(*args, **kwargs)
            return
        with torch.no_grad():
            if step.evaluations == 1:
                run("_stage_measure", step)
            run("_stage_guard", step)
            self._skip_if_overflowed(step)
            if not step.record.skipped:
                run("_stage_clip", step)
        trainer_clipping(*args, **kwargs)
        if step.record.skipped:
            raise _Skip
        with torch.no_grad():
            self._note_clipping(step)
            run("_stage_final", step)
        self._pipeline.switch_phase("optimizer")

    def was_skipped(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer's latest `step()` call was skipped."""
        return id(plain_optimizer(optimizer)) in self._skipped

    def take_interrupted(self) -> bool:
        """Whether an error has just come out of a step's closure."""
        interrupted, self._interrupted = self._interrupted, False
        return interrupted

    def _begin(self, optimizer: Optimizer) -> Step:
        trainer = self._host.trainer
        optimizers = [plain_optimizer(each) for each in trainer.optimizers]
        index = next((i for i, each in enumerate(optimizers) if each is optimizer), len(optimizers))
        suffix = f"/opt{index}" if len(optimizers) > 1 else ""
        self._skipped.discard(id(optimizer))
        return Step(optimizer, index, Record(trainer.global_step, self._host.log_step, suffix, self._host.logs_now))

    def _run_closure(self, step: Step, closure: Callable[[], Any]) -> Any:
        pipeline = self._pipeline
        pipeline.switch_phase("forward")
        self._in_closure = True
        loss = closure()
        self._in_closure = False
        pipeline.switch_phase("gradients")
        step.evaluations += 1
        if step.evaluations > 1:
            self._reevaluating.add(id(step.optimizer))
        parameters, step.record.names = pipeline.catalogue.layout(step.optimizer)
        step.gradients = Gradients(parameters, step.record.names, pipeline.sharding, pipeline.weight_of)
        if pipeline.never_reached and self._has_gradients(step):
            pipeline.never_reached.observe()
        return loss

    def _defer(self, step: Step, closure: Callable[[], Any]) -> Any:
        """A manual `step()` call that only adds to its window."""
        pipeline = self._pipeline
        assert pipeline.manual_windows is not None
        try:
            loss = self._run_closure(step, closure)
        finally:
            self._interrupted, self._in_closure = self._in_closure, False
        self._unscale(step, loss)
        pipeline.manual_windows.absorb(step)
        if pipeline.scaling:
            pipeline.scaling.end_without_step(step.optimizer, update=False)
        pipeline.ledger.last_applied = False
        pipeline.switch_phase("forward")
        return loss

    def _window_loss(self, step: Step) -> Tensor | None:
        """This rank's mean loss, which is what a closure optimizer should see. An empty window is a skip."""
        runner = self._pipeline.automatic
        assert runner is not None
        window = runner.window
        if not window.total:
            if not (self._pipeline.accumulation or window.out_of_memory or self._pipeline.ranks.size > 1):
                return None  # a plain `return None`, which Lightning handles
            runner.clear_gradients()
            step.skip("out_of_memory" if window.out_of_memory else "empty")
            raise _Skip
        return window.mean_loss()

    def _unscale(self, step: Step, loss: Any) -> Any:
        pipeline, scaling = self._pipeline, self._pipeline.scaling
        if scaling and loss is None and self._host.module.automatic_optimization:
            if not (pipeline.acts and self._has_gradients(step)):
                step.skip("empty")
                return None
            loss = torch.zeros(())  # None would make the plugin throw the earlier batches away
        pipeline.run("_stage_unscale", step)
        if scaling:
            step.record.figures["scale"] = scaling.scale()
            step.overflow = scaling.unscale(step.optimizer)
        return loss

    def _normalise(self, step: Step) -> None:
        pipeline = self._pipeline
        loss, own_items, items = None, 1.0, 0.0
        if (runner := pipeline.automatic) and runner.window.total:
            if (correction := runner.window.take_correction()) != 1:
                scale_all_([parameter.grad for parameter in step.gradients.parameters], correction)
            loss, own_items, items = self._loss, runner.window.count, runner.window.total
        elif windows := pipeline.manual_windows:
            if step.evaluations > 1:
                raise RuntimeError(
                    f"{type(step.optimizer).__name__} evaluates the loss several times a step, so its gradients "
                    "can't be accumulated. Remove GradientAccumulation, or use another optimizer."
                )
            windows.absorb(step)
            loss, count = windows.close(step)
            items = count * pipeline.ranks.size
            if pipeline.scaling:
                pipeline.scaling.set_overflow(step.optimizer, step.overflow)
            if not items:
                step.skip("empty")
                raise _Skip
        if pipeline.accumulation and loss is not None and step.evaluations == 1:
            self._log_window(step.record, loss, own_items, items)

    def _log_window(self, record: Record, loss: Tensor | float, weight: float, items: float) -> None:
        """`loss` times `weight` is this rank's summed loss, and `items` is the count of all ranks."""
        pipeline, ranks = self._pipeline, self._pipeline.ranks
        if record.logs or pipeline.is_monitored or (ranks.size == 1 and is_cpu(self._host.device)):
            # Ranks of one tensor-parallel group count the same items.
            distinct = items * strategies.data_parallel_size(self._host.strategy) / ranks.size
            figures = {"grad/window_loss": ranks.sum([float(loss) * weight])[0] / items, "grad/window_items": distinct}
            pipeline.publish(figures, record, log=record.logs)

    def _has_gradients(self, step: Step) -> bool:
        # A rank may hold no shard of any gradient, but must still join the others in measuring.
        return bool(self._pipeline.sharding) or any(p.grad is not None for p in step.gradients.parameters)

    def _skip_if_overflowed(self, step: Step) -> None:
        scaling = self._pipeline.scaling
        if scaling is not None and self._pipeline.acts and not self._can_skip_on_device(step):
            scaling.set_overflow(step.optimizer, step.overflowed())
            if step.overflow:
                step.skip("overflow")

    def _can_skip_on_device(self, step: Step) -> bool:
        """Whether an overflow can be left to a fused optimizer, which spares the host a read."""
        if isinstance(step.overflow, bool) or is_cpu(self._host.device) or not skips_on_device(step.optimizer):
            return False
        schedules = any(config.interval == "step" for config in self._host.trainer.lr_scheduler_configs)
        # One rule can hide an overflow from the next, which would then learn from it.
        return not schedules and len(self._pipeline.hooks("_stage_clip")) < 2

    def _note_clipping(self, step: Step) -> None:
        if step.evaluations > 1:
            return
        figures, trainer = step.record.figures, self._host.trainer
        if (factor := step.gradients.least_factor()) is not None:
            figures["factor"] = factor
        if step.watched:
            if step.gradients.limit is not None:
                figures["limit"] = step.gradients.limit
            if trainer.gradient_clip_val or self._module_clips:
                step.gradients.forget_norms()
            if trainer.gradient_clip_val and trainer.gradient_clip_algorithm in (None, "norm"):
                figures["limit"] = float(trainer.gradient_clip_val)
            figures["norm_clipped"] = step.gradients.norm()

    def _check_judged(self) -> None:
        if not self._judged and self._pipeline.acts:
            raise RuntimeError(
                f"The step did not pass through {type(self._host.plugin).__name__}'s gradient hooks, so nothing "
                "guarded or clipped it. An optimizer must call the closure that its `step` is given, and a "
                "precision plugin must call `_after_closure`, as Lightning's own do."
            )

    def _undo(self, step: Step, before: OptimizerSnapshot | None) -> None:
        if before is not None:
            before.restore()
        elif step.evaluations > 1:
            raise RuntimeError(
                f"{type(step.optimizer).__name__} had already moved the weights when step {step.record.step} turned "
                f"out bad ({step.record.skipped}), so it can't be skipped. Restart from the last checkpoint."
            )
        if self._pipeline.scaling:
            judged = step.record.skipped not in ("empty", "out_of_memory")
            self._pipeline.scaling.end_without_step(step.optimizer, update=judged)

    def _explain(self, error: Exception, step: Step, before: OptimizerSnapshot | None) -> None:
        recovery = self._pipeline.recovery
        if recovery is None or not is_out_of_memory(error):
            return
        if self._in_closure and before is not None:
            before.restore()
        elif not self._in_closure or step.evaluations:
            raise RuntimeError(
                f"Memory ran out inside the optimizer step, at step {step.record.step}. {recovery.name} can't "
                "recover from that: some weights may be updated and others not, and a smaller batch would not "
                "shrink the optimizer's state. Use a smaller model or a leaner optimizer (`foreach=False` helps), "
                "and restart from the last checkpoint."
            ) from error

    def _record(self, step: Step) -> None:
        pipeline, record = self._pipeline, step.record
        if step.overflow is not False:
            record.figures["overflow"] = step.overflow
        step.measure_update()
        if record.skipped:
            self._skipped.add(id(step.optimizer))
        pipeline.record(record)
        pipeline.switch_phase("forward")
        if pipeline.accumulation:
            self._cap_empty_windows(record, pipeline.accumulation.max_consecutive)

    def _cap_empty_windows(self, record: Record, most: int) -> None:
        self._empty_in_a_row = self._empty_in_a_row + 1 if record.skipped == "empty" else 0
        why = "every `training_step` in it returned None or had a count of 0"
        if self._empty_in_a_row and self._pipeline.ranks.rank == 0:
            announce(f"Step {record.step} was skipped: {why}.", self._pipeline.ledger.counts["skipped_empty"])
        if self._empty_in_a_row >= most:
            raise RuntimeError(
                f"GradientAccumulation stops the run: `max_consecutive={most}` windows in a row were empty, and in "
                f"the last one {why}. Check `label_key` and `ignore_index`, or raise `max_consecutive`."
            )
