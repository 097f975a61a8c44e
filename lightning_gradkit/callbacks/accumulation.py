"""Accumulation that equals the big batch."""

import math
from collections.abc import Callable
from typing import Any

from lightning_gradkit.batches.counting import WEIGHT_MODES, Counting
from lightning_gradkit.callbacks.base import GradKitCallback
from lightning_gradkit.core.schedule import Accumulation, Schedule
from lightning_gradkit.trainer import strategies
from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.validation import check_callable, check_choice, check_int


class GradientAccumulation(GradKitCallback):
    """Accumulates micro-batches into exactly the gradient of one big batch, across ranks too.

    Each micro-batch weighs as much as the items that its loss averages over. Leave the Trainer's
    `accumulate_grad_batches` at 1.

    Args:
        batches: Micro-batches for each optimizer step, or a schedule from the first optimizer step
            to that number, such as `{0: 2, 1000: 8}`.
        weight_by: What the loss averages over: "samples"; "tokens"; "batches" for equal weights;
            "output" for a count that `training_step` returns; or a callable, or its import path,
            that gives a batch's count.
        label_key: For "tokens", the key, field or position of the labels in a batch.
        ignore_index: For "tokens", the label that does not count.
        shift_labels: For "tokens", leave out each sequence's first label, as a causal model does that
            shifts the labels itself.
        loss_reduction: "mean" if the loss is a mean over the items; "sum" if it is their sum, which
            is then divided once by the window's total.
        count_key: For "output", the key of the count in the dict that `training_step` returns.
        max_consecutive: Stop the run after this many windows in a row with nothing in them.
    """

    _while_tuning = True
    _counters = ("skipped_steps", "dropped_batches", "dropped_samples", "lost_batches")

    def __init__(
        self,
        batches: int | float | dict[Any, Any],
        weight_by: str | Callable[[Any], Any] = "samples",
        label_key: int | str = "labels",
        ignore_index: int = -100,
        shift_labels: bool = False,
        loss_reduction: str = "mean",
        count_key: str = "count",
        max_consecutive: int | float = 100,
    ) -> None:
        self._schedule = Schedule(batches)
        self.batches = dict(self._schedule.sizes) if len(self._schedule.sizes) > 1 else self._schedule(0)
        mode = weight_by.strip().lower() if isinstance(weight_by, str) else None
        modes = "".join(f"{name!r}, " for name in WEIGHT_MODES)
        self.weight_by = mode if mode in WEIGHT_MODES else check_callable("weight_by", weight_by, f"one of {modes}or ")
        if not isinstance(label_key, (str, int)):
            raise ValueError(f"`label_key` must be the labels' key or position in a batch, but got {label_key!r}.")
        self.label_key = label_key
        self.ignore_index = check_int("ignore_index", ignore_index, -(2**63))
        self.shift_labels = shift_labels
        self.loss_reduction = check_choice("loss_reduction", loss_reduction, ("mean", "sum"))
        self.count_key = count_key
        self.max_consecutive = check_int("max_consecutive", max_consecutive)

    def _stage_attach(self) -> None:
        self._refuse_company(GradientAccumulation, "GradientAccumulation")
        self._refuse_conflicts()
        summed = self.loss_reduction == "sum"
        counting = Counting(
            self.weight_by, self.label_key, self.ignore_index, self.shift_labels, self.count_key, summed
        )
        self._pipeline.accumulation = Accumulation(self._schedule, counting, self.max_consecutive)
        # In manual optimisation, Lightning counts every `step()` call as a step, so its estimate stands.
        if self._pipeline.host.module.automatic_optimization:
            self._pipeline.host.set_estimated_steps(self._estimated_steps)

    def _refuse_conflicts(self) -> None:
        host = self._pipeline.host
        if host.trainer.accumulate_grad_batches != 1:
            raise ValueError(
                f"GradientAccumulation and `Trainer(accumulate_grad_batches={host.trainer.accumulate_grad_batches})` "
                "would both accumulate. Remove `accumulate_grad_batches`, and give its value as `batches`."
            )
        if any(is_a(callback, "GradientAccumulationScheduler") for callback in host.trainer.callbacks):
            raise ValueError(
                "GradientAccumulation and GradientAccumulationScheduler would both accumulate. Remove the scheduler, "
                "and give `batches` a schedule by optimizer step, such as {0: 2, 1000: 8}."
            )
        if strategies.has_static_graph(host.strategy) and max(self._schedule.sizes.values()) > 1:
            raise ValueError(
                "DDP can't accumulate gradients with `static_graph=True`. Set it to False, or `batches` to 1."
            )
        if host.takes_iterator and self.weight_by not in ("batches", "output"):
            raise ValueError(
                "With `training_step(self, dataloader_iter)` there is no batch to count beforehand. Set `weight_by` "
                "to 'output' and return the count, or to 'batches'."
            )
        if self.weight_by == "output" and not host.module.automatic_optimization:
            raise ValueError(
                "In manual optimisation the step comes before `training_step` returns, so `weight_by='output'` is "
                "too late. Give `weight_by` a callable that counts the batch."
            )

    def _stage_start(self) -> None:
        host = self._pipeline.host
        if self.weight_by == "samples" and host.loaders_differ:
            raise ValueError(
                "`weight_by='samples'` can't count a batch from several loaders that differ in batch size or length. "
                "Give `weight_by` a callable that counts a batch, or use 'batches' for equal weights."
            )
        if self not in host.trainer.callbacks and host.module.automatic_optimization:
            # The Tuner has taken the callbacks away, and it finds the steps by the Trainer's own count.
            self._pipeline.run_patches.set(
                host.trainer, "accumulate_grad_batches", self._schedule(host.trainer.global_step)
            )
        optimizers = host.trainer.optimizers
        if max(self._schedule.sizes.values()) > 1 and any(is_a(optimizer, "LBFGS") for optimizer in optimizers):
            raise ValueError(
                "LBFGS evaluates the loss several times a step, but a window's earlier batches are gone by then. "
                "Set `batches` to 1, or use another optimizer."
            )

    def _estimated_steps(self) -> float:
        host, trainer = self._pipeline.host, self._pipeline.host.trainer
        limit = math.inf if trainer.max_steps == -1 else trainer.max_steps
        if trainer.max_epochs == -1:
            return limit
        batches = host.batches_per_epoch()
        if batches == math.inf:
            return trainer.max_steps  # type: ignore[no-any-return]
        return min(self._schedule.steps_in(max(trainer.max_epochs, 1), int(batches)), limit)
