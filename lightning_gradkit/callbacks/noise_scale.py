"""How noisy the gradient is, as a batch size."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from typing_extensions import override

from lightning_gradkit.batches.counting import samples_in
from lightning_gradkit.callbacks.base import Watcher
from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.records import StepRecord
from lightning_gradkit.core.sampling import PassSampler, SampledPass
from lightning_gradkit.core.stage import FailSafe, Stage
from lightning_gradkit.core.step import Step
from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.ops.arrivals import on_arrival
from lightning_gradkit.ops.noise_scale import NoiseEstimate
from lightning_gradkit.ops.norms import quick_norm
from lightning_gradkit.ops.tensors import stored_values
from lightning_gradkit.trainer import data, strategies
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.internals import anyone_overrides, overriders
from lightning_gradkit.utils.devices import to_device, wide_dtype
from lightning_gradkit.utils.messages import attempt, warn
from lightning_gradkit.utils.patches import Patches
from lightning_gradkit.utils.validation import check_int, check_range
from lightning_gradkit.utils.versions import NUMBER, check_state, with_version

# After this many sampled steps of a single batch, and none of more, the user is told.
PATIENCE = 3
# The length of what `_NoiseStage._sums` gives.
SUMS = 6


class GradientNoiseScale(Watcher):
    """Logs `grad/noise_scale`, the batch size at which a gradient's noise is as large as its signal.

    This is the simple noise scale of McCandlish et al. (2018), in samples. It compares the gradients of
    a step's micro-batches and ranks with their mean, so it needs accumulation or several ranks, and no
    extra backward pass. It is only a rough guide to the best batch size.

    Args:
        every_n_steps: Measure at steps 0, n, 2n and so on.
        smoothing: The decay, for each measurement, of the running means of noise and signal.
    """

    def __init__(self, every_n_steps: int | float = 10, smoothing: float = 0.99) -> None:
        self.every_n_steps = check_int("every_n_steps", every_n_steps)
        self.smoothing = check_range("smoothing", smoothing, 0, 1, closed=True)
        if self.smoothing == 1:
            raise ValueError("`smoothing` must be below 1, or the estimate would never move.")
        self._forget_run()

    @override
    def state_dict(self) -> dict[str, Any]:
        self._flush()
        return with_version(noise=self._estimate.noise, signal=self._estimate.signal, peak=self._estimate.peak)

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_state(state_dict)
        self._estimate.resume(state_dict["noise"], state_dict["signal"], state_dict.get("peak", 0.0))
        self._used = False

    def _check_state(self, state: Mapping[str, Any]) -> None:
        schema = {"noise": NUMBER, "signal": NUMBER, "peak?": NUMBER}
        check_state(state, schema, "The checkpoint's GradientNoiseScale state")

    def _forget_run(self) -> None:
        self._estimate = NoiseEstimate(self.smoothing)

    def _refuse_strategy(self, trainer: Trainer) -> None:
        super()._refuse_strategy(trainer)
        if strategies.is_sharded(trainer.strategy):
            raise ValueError(
                f"GradientNoiseScale needs each rank's own gradient, which {type(trainer.strategy).__name__} never "
                "holds whole. Measure it in a short run under DDP, and remove it here."
            )
        if not trainer.lightning_module.automatic_optimization:
            raise ValueError(
                "GradientNoiseScale needs one loss for each micro-batch, and can't tell them apart in manual "
                "optimisation. Remove it."
            )
        if data.takes_iterator(trainer):
            raise ValueError(
                "GradientNoiseScale can't count the samples that `training_step` fetches from `dataloader_iter`. Let "
                "it take a batch, or remove the callback."
            )

    def _build_stage(self, context: RunContext) -> Stage:
        return FailSafe(self._watch(context), type(self).__name__, sharded=context.control.size > 1)

    def _watch(self, context: RunContext) -> Stage:
        return _NoiseStage(context, self._estimate, self.every_n_steps)


class _NoiseStage(Stage):
    """A parameter's hook sees each pass's own gradient, before it is added to `.grad` or averaged."""

    def __init__(self, context: RunContext, estimate: NoiseEstimate, every: int) -> None:
        self._backend, self._control, self._reader = context.backend, context.control, context.reader
        self._estimate = estimate
        self._sampler: PassSampler[tuple[list[Tensor], int]] = PassSampler(context.backend, every, context.control.size)
        self._hooks = context.patches.enter_context(Patches())
        self._norms: list[Tensor] | None = None
        self._reached: set[Tensor] = set()
        # Reentrant checkpointing gives a parameter that several segments use its gradient in parts.
        self._come_in_parts: set[Tensor] = set()
        self._sums_of_parts: dict[Tensor, Tensor] = {}
        self._samples = self._lone_batches = 0
        self._has_spoken = False
        self._hooks_may_edit = anyone_overrides(context.trainer, "on_before_optimizer_step")
        self._early_norm: Tensor | None = None
        self._edits: list[Tensor] = []
        self._notices = context.stats.notices
        for owner in overriders(context.trainer, "on_after_backward"):
            context.patches.wrap(owner, "on_after_backward", self._notice_edit)

    def before_forward(self, batch: MicroBatch) -> None:
        self._sampler.begin_batch(batch)
        if batch.opens_window:
            self._edits = []
        if self._sampler.is_due:
            self._samples = samples_in(batch.data, self._reader.size)

    def before_backward(self, batch: MicroBatch, loss: Tensor) -> None:
        if self._sampler.is_due:
            self._hooks.close()  # those of a pass that failed
            self._norms, self._reached, self._sums_of_parts = [], set(), {}
            held = set(parameters_of(self._backend.optimizers[0]))
            trained = [each for each in held if each.requires_grad and not torch.nn.parameter.is_lazy(each)]
            self._hooks.enter_context(on_arrival(loss, trained, lambda at, part: self._on_gradient(trained[at], part)))

    def after_backward(self, batch: MicroBatch) -> None:
        if self._norms is not None:
            self._norms += map(self._norm, self._sums_of_parts.values())
            self._sampler.add(batch, (self._norms, self._samples))
        self._end_pass()

    def before_hooks(self, step: Step) -> None:
        """A hook that clips would shrink the whole and not its parts, so the whole is measured ahead of it."""
        if self._sampler.is_due and self._hooks_may_edit:
            self._early_norm = step.gradients.uncached().norm()

    def measure(self, step: Step) -> None:
        if self._sampler.is_due:
            device = self._backend.device
            if (sums := attempt("The noise scale", lambda: self._sums(self._sampler.take(step)))) is None:
                sums = torch.full((SUMS,), math.nan, dtype=wide_dtype(device), device=device)
            step.record.note(noise_sums=self._control.sum_on_device(sums))
            norm = step.gradients.norm() if self._early_norm is None else self._early_norm
            step.record.note(noise_norm=norm)
            step.record.deliver_to(self)

    def on_record(self, record: StepRecord) -> None:
        if self not in record.readers or record.skip_reason:
            return
        passes, *sums, edits = record.metrics["noise_sums"]
        if math.isnan(passes):
            return
        if edits:
            if self._control.rank == 0:
                self._notices.warn_once(
                    "noise_edited",
                    "GradientNoiseScale leaves out the steps in which `on_after_backward` changes the gradient, since "
                    "it is then no mean of the micro-batches. Make that change in `on_before_optimizer_step`.",
                )
            return
        if passes < 2:
            self._lone_batches += 1
            if self._lone_batches == PATIENCE:
                self.after_epoch()
            return
        self._has_spoken = True
        self._estimate.update(record.metrics["noise_norm"] ** 2, *sums)
        if math.isfinite(scale := self._estimate.scale):
            self._backend.log({"grad/noise_scale": scale}, record.log_step)
            self._backend.publish({"grad/noise_scale": scale})

    def after_batch(self, batch: MicroBatch, records: Sequence[StepRecord]) -> None:
        self._end_pass()

    def after_epoch(self) -> None:
        if self._lone_batches and not self._has_spoken:
            self._has_spoken = True
            if self._control.rank == 0:
                warn(
                    "GradientNoiseScale can't measure anything with one batch a step on one rank. Accumulate over "
                    "two or more smaller batches, or train on several ranks."
                )

    def _on_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        if self._norms is None:
            return
        if parameter in self._reached:  # its first part is gone, so this step has no figure
            self._come_in_parts.add(parameter)
            self._norms.append(self._norm(gradient) * math.nan)
        elif parameter in self._come_in_parts:
            earlier = self._sums_of_parts.get(parameter)
            self._sums_of_parts[parameter] = (
                gradient.detach().clone() if earlier is None else earlier + gradient.detach()
            )
        else:
            self._reached.add(parameter)
            self._norms.append(self._norm(gradient))

    def _norm(self, gradient: Tensor) -> Tensor:
        return to_device(quick_norm(stored_values(gradient.detach())), self._backend.device)

    def _notice_edit(self, hook: Callable[..., object], *args: object, **kwargs: object) -> object:
        if not self._sampler.is_due:
            return hook(*args, **kwargs)
        before, result, after = self._norms_now(), hook(*args, **kwargs), self._norms_now()
        if before is not None and after is not None:
            self._edits.append(~after.isclose(before, rtol=1e-6, atol=0, equal_nan=True).all())
        return result

    def _norms_now(self) -> Tensor | None:
        # This runs inside the user's pass, which it must not end. `measure` meets the same fault, and reports it.
        with suppress(Exception):
            return self._backend.gradients(self._backend.optimizers[0]).norms()
        return None

    def _end_pass(self) -> None:
        self._hooks.close()
        self._norms, self._sums_of_parts = None, {}

    def _sums(self, passes: list[SampledPass[tuple[list[Tensor], int]]]) -> Tensor:
        """This rank's number of passes, its part of the arguments of `NoiseEstimate.update`, and its edits."""
        # A micro-batch that the engine ran knows its chunks. Otherwise each weighs the same.
        statuses = {id(each.status): each for each in passes}.values()
        parts = [
            (samples, count * each.status.factor)
            for each in statuses
            for samples, count in each.status.parts or [(each.found[1], 1.0)]
        ]
        weights = [sum(w for _, w in parts), sum(w * w for _, w in parts), sum(w * w / max(n, 1) for n, w in parts)]
        device = self._backend.device
        sums = to_device(torch.tensor([len(parts), 0.0, *weights, 0.0], dtype=wide_dtype(device)), device)
        for each in passes:
            if norms := each.found[0]:
                sums[1] += (torch.stack(norms).to(sums.dtype) * each.factor).square().sum()
        for edit in self._edits:
            sums[-1] += to_device(edit, device)
        return sums
