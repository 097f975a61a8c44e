"""Accumulation that equals the big batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_gradkit.batches.counting import WEIGHT_MODES, Counting
from lightning_gradkit.callbacks.base import GradKitCallback, refuse_several
from lightning_gradkit.core.assembly import Accumulation, Plan, TargetSize
from lightning_gradkit.core.schedule import Schedule
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.core.window_stage import WindowStage
from lightning_gradkit.trainer import data, strategies
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.internals import callbacks_of, set_estimated_steps
from lightning_gradkit.trainer.piece import Piece
from lightning_gradkit.trainer.transfers import note_origins
from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.messages import warn
from lightning_gradkit.utils.patches import Patches
from lightning_gradkit.utils.validation import check_callable, check_choice, check_int


class GradientAccumulation(GradKitCallback):
    """Accumulates micro-batches into exactly the gradient of one big batch, across ranks too.

    Each micro-batch weighs as much as the items that its loss averages over. Leave the Trainer's
    `accumulate_grad_batches` at 1.

    Args:
        batches: Micro-batches for each optimizer step, or a schedule from the first optimizer step
            to that number, such as `{0: 2, 1000: 8}`. Give this, `samples_per_step` or `tokens_per_step`.
        weight_by: What the loss averages over: "auto" to read that from the loss itself; "samples";
            "tokens"; "batches" for equal weights; "output" for a count that `training_step` returns;
            or a callable, or its import path, that gives a batch's count.
        label_key: For "tokens", the key, field or position of the labels in a batch.
        ignore_index: For "tokens", the label that does not count.
        shift_labels: For "tokens", leave out each sequence's first label, as a causal model does that
            shifts the labels itself.
        loss_reduction: "mean" if the loss is a mean over the items; "sum" if it is their sum, which
            is then divided once by the window's total.
        count_key: For "output", the key of the count in the dict that `training_step` returns.
        max_consecutive: Stop the run after this many windows in a row with nothing in them.
        samples_per_step: Step as soon as the window holds this many samples over all ranks.
        tokens_per_step: The same for tokens, which are counted as for `weight_by="tokens"`, or by a
            `weight_by` callable.
    """

    _shapes_gradient = True

    def __init__(
        self,
        batches: int | float | dict[Any, Any] | None = None,
        weight_by: str | Callable[[Any], Any] = "auto",
        label_key: int | str = "labels",
        ignore_index: int = -100,
        shift_labels: bool = False,
        loss_reduction: str = "mean",
        count_key: str = "count",
        max_consecutive: int | float = 100,
        samples_per_step: int | float | None = None,
        tokens_per_step: int | float | None = None,
    ) -> None:
        sizes = {"batches": batches, "samples_per_step": samples_per_step, "tokens_per_step": tokens_per_step}
        given = [f"`{name}`" for name, size in sizes.items() if size is not None]
        if len(given) != 1:
            raise ValueError(
                "GradientAccumulation needs one of `batches`, `samples_per_step` and `tokens_per_step`, but "
                + (f"got {' and '.join(given)}. Remove all but one." if given else "all are blank.")
            )
        self.batches: int | dict[int, int] | None = None
        if batches is not None:
            schedule = Schedule(batches)
            self.batches = dict(schedule.sizes) if len(schedule.sizes) > 1 else schedule(0)
        self.samples_per_step = None if samples_per_step is None else check_int("samples_per_step", samples_per_step)
        self.tokens_per_step = None if tokens_per_step is None else check_int("tokens_per_step", tokens_per_step)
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

    @property
    def _counting(self) -> Counting:
        summed = self.loss_reduction == "sum"
        # A sum has no denominator to read.
        weight_by = "samples" if summed and self.weight_by == "auto" else self.weight_by
        return Counting(weight_by, self.label_key, self.ignore_index, self.shift_labels, self.count_key, summed)

    @property
    def _window(self) -> Schedule | TargetSize:
        if self.samples_per_step:
            return TargetSize(self.samples_per_step, Counting("samples"))
        if self.tokens_per_step:
            by = self.weight_by if callable(self.weight_by) else "tokens"
            return TargetSize(self.tokens_per_step, replace(self._counting, weight_by=by))
        return Schedule(self.batches)

    @property
    def _spans_batches(self) -> bool:
        window = self._window
        return isinstance(window, TargetSize) or max(window.sizes.values()) > 1

    def _prepare(self, trainer: Trainer, pieces: Sequence[Piece], patches: Patches) -> None:
        refuse_several(pieces, GradientAccumulation)
        self._refuse_conflicts(trainer)
        # In manual optimisation, Lightning counts every `step()` call as a step, so its estimate stands.
        if trainer.lightning_module.automatic_optimization:
            set_estimated_steps(trainer, partial(self._estimated_steps, trainer), patches)

    def _refuse_conflicts(self, trainer: Trainer) -> None:
        if trainer.accumulate_grad_batches != 1:
            raise ValueError(
                f"GradientAccumulation and `Trainer(accumulate_grad_batches={trainer.accumulate_grad_batches})` "
                "would both accumulate. Remove `accumulate_grad_batches`, and give its value as `batches`."
            )
        if any(is_a(callback, "GradientAccumulationScheduler") for callback in callbacks_of(trainer)):
            raise ValueError(
                "GradientAccumulation and GradientAccumulationScheduler would both accumulate. Remove the scheduler, "
                "and give `batches` a schedule by optimizer step, such as {0: 2, 1000: 8}."
            )
        if strategies.has_static_graph(trainer.strategy) and self._spans_batches:
            raise ValueError(
                "DDP can't accumulate gradients with `static_graph=True`. Set it to False, or `batches` to 1."
            )
        counts_batch = self.batches is None or self._counting.weight_by not in ("auto", "batches", "output")
        if data.takes_iterator(trainer) and counts_batch:
            raise ValueError(
                "With `training_step(self, dataloader_iter)` there is no batch to count beforehand. Give `batches`, "
                "and set `weight_by` to 'auto', to 'batches', or to 'output' and return the count."
            )
        if self.weight_by == "output" and not trainer.lightning_module.automatic_optimization:
            raise ValueError(
                "In manual optimisation the step comes before `training_step` returns, so `weight_by='output'` is "
                "too late. Give `weight_by` a callable that counts the batch."
            )

    def _request(self, plan: Plan, trainer: Trainer) -> Plan:
        if self._counting.weight_by == "samples" and data.loaders_differ(trainer):
            raise ValueError(
                "`weight_by='samples'` can't count a batch from several loaders that differ in batch size or length. "
                "Give `weight_by` a callable that counts a batch, or use 'batches' for equal weights."
            )
        if self._spans_batches and any(is_a(optimizer, "LBFGS") for optimizer in trainer.optimizers):
            raise ValueError(
                "LBFGS evaluates the loss several times a step, but a window's earlier batches are gone by then. "
                "Set `batches` to 1, or use another optimizer."
            )
        return replace(plan, accumulation=Accumulation(self._window, self._counting))

    def _build_stage(self, context: RunContext) -> Stage:
        trainer, window = context.trainer, self._window
        if self not in callbacks_of(trainer) and trainer.lightning_module.automatic_optimization:
            # The Tuner has taken the callbacks away, and it finds the steps by the Trainer's own count.
            size = window(trainer.global_step) if isinstance(window, Schedule) else self._batches_per_step(trainer)
            context.patches.set(trainer, "accumulate_grad_batches", size or 1)
        if self._counting.weight_by == "tokens" or self.tokens_per_step:
            note_origins(trainer, context.patches)
        copies = strategies.batch_copies(trainer.strategy)
        return WindowStage(
            context.backend, context.stats, context.control, self.max_consecutive, copies, context.is_monitored
        )

    def _batches_per_step(self, trainer: Trainer) -> int | None:
        """How many full batches reach `samples_per_step`, if the loader tells their size."""
        size = data.batch_size(data.train_loaders(trainer)[0])
        if not (size and self.samples_per_step):
            return None
        return math.ceil(
            self.samples_per_step * strategies.batch_copies(trainer.strategy) / (size * trainer.world_size)
        )

    def _estimated_steps(self, trainer: Trainer) -> float:
        limit = math.inf if trainer.max_steps == -1 else trainer.max_steps
        if trainer.max_epochs == -1:
            return limit
        batches = data.batches_per_epoch(trainer)
        if batches == math.inf:
            return trainer.max_steps
        size = self.batches or self._batches_per_step(trainer)
        if size is None and trainer.max_steps == -1 and trainer.is_global_zero:
            warn(
                "The number of steps depends on the size of each batch, so `estimated_stepping_batches` gives the "
                "most that there can be, one for each batch. A schedule based on it may not end. Set `max_steps`."
            )
        return min(Schedule(size or 1).steps_in(max(trainer.max_epochs or 1, 1), int(batches)), limit)
