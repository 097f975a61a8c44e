"""Surviving out-of-memory errors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer

from lightning_gradkit.callbacks.base import refuse_several
from lightning_gradkit.callbacks.evaluating import RecoversInEvaluation
from lightning_gradkit.core.assembly import Plan, Splitting
from lightning_gradkit.core.drops import MemoryLimit
from lightning_gradkit.core.dry_runs import OnInexact
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.trainer import data, strategies
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.piece import Piece
from lightning_gradkit.utils.patches import Patches
from lightning_gradkit.utils.validation import check_callable, check_choice, check_int


class _Counters(Stage):
    def __init__(self, *more: str) -> None:
        self.counters = ("skipped_steps", "oom_events", "dropped_batches", "dropped_samples", "lost_batches", *more)


class _OOMRecovery(RecoversInEvaluation):
    def __init__(self, max_consecutive: int | float) -> None:
        self.max_consecutive = check_int("max_consecutive", max_consecutive)

    def _prepare(self, trainer: Trainer, pieces: Sequence[Piece], patches: Patches) -> None:
        refuse_several(pieces, OOMSplit)
        self._refuse_unrecoverable(trainer)

    def _request(self, plan: Plan, trainer: Trainer) -> Plan:
        self._refuse_unrecoverable(trainer)
        # With both callbacks, splitting comes first, and the lower limit holds.
        most = min(self.max_consecutive, plan.recovery.max_consecutive if plan.recovery else self.max_consecutive)
        return replace(plan, recovery=MemoryLimit(type(self).__name__, most))

    def _build_stage(self, context: RunContext) -> Stage:
        return _Counters()

    def _refuse_unrecoverable(self, trainer: Trainer) -> None:
        if reason := strategies.why_unrecoverable(trainer):
            name = type(self).__name__
            raise ValueError(f"{name} can't recover in this run: {reason}, or remove {name}.")


class OOMSkip(_OOMRecovery):
    """Drops a batch that runs out of memory, on any rank, and goes on.

    A failure in forward drops that micro-batch on that rank. One in backward also drops the gradients
    that it had been added to, at most its window. What is applied is the exact mean of the rest.
    Where ranks wait for each other inside a pass, as under FSDP, all drop that one micro-batch.

    Args:
        max_consecutive: Stop the run after this many batches in a row are dropped on one rank.
    """

    def __init__(self, max_consecutive: int | float = 10) -> None:
        super().__init__(max_consecutive)


class OOMSplit(_OOMRecovery):
    """Halves a batch that runs out of memory until the chunks fit, and gets the gradient of the whole batch.

    A batch that can't be split is dropped, as by `OOMSkip`. So is any in manual optimisation.

    Args:
        max_consecutive: Stop the run after this many batches in a row are dropped on one rank.
        min_chunk_size: The fewest samples in a chunk. The default is 1, or 2 for a model with BatchNorm1d.
        splitter: For batches of your own kind: a function, or its import path, that cuts a batch into a
            list of smaller ones.
        count_samples: A function, or its import path, that gives the number of samples in a batch, if
            that is not the first dimension of its tensors.
        loss_reduction: "mean" or "sum": how the loss combines the samples. The default is "sum" if
            `GradientAccumulation` says so or the loss's graph shows a plain sum, else "mean".
        on_inexact: What to do when chunks turn out not to add up to their batch, as with a contrastive
            loss or BatchNorm: "warn" once and split, "skip" the batch, or "raise".
    """

    def __init__(
        self,
        max_consecutive: int | float = 10,
        min_chunk_size: int | float | None = None,
        splitter: str | Callable[[Any], Any] | None = None,
        count_samples: str | Callable[[Any], Any] | None = None,
        loss_reduction: str | None = None,
        on_inexact: str = "warn",
    ) -> None:
        super().__init__(max_consecutive)
        self.min_chunk_size = None if min_chunk_size is None else check_int("min_chunk_size", min_chunk_size)
        self.splitter = None if splitter is None else check_callable("splitter", splitter)
        self.count_samples = None if count_samples is None else check_callable("count_samples", count_samples)
        self.loss_reduction = loss_reduction and check_choice("loss_reduction", loss_reduction, ("mean", "sum"))
        self.on_inexact = check_choice("on_inexact", on_inexact, [each.value for each in OnInexact])

    def _order(self) -> tuple[int, str]:
        return 1, ""  # after any OOMSkip or GradientAccumulation, whose requests it extends

    def _request(self, plan: Plan, trainer: Trainer) -> Plan:
        plan = super()._request(plan, trainer)
        summed = None if self.loss_reduction is None else self.loss_reduction == "sum"
        if summed is not None and plan.accumulation and plan.counting.summed != summed:
            raise ValueError(
                f"OOMSplit has `loss_reduction={self.loss_reduction!r}`, but GradientAccumulation has the other. "
                "Set it on GradientAccumulation alone."
            )
        if data.takes_iterator(trainer) or not trainer.lightning_module.automatic_optimization:
            return replace(plan, summed=summed)
        return replace(plan, summed=summed, splitting=self._splitting())

    def _splitting(self) -> Splitting | None:
        return Splitting(self.min_chunk_size, self.splitter, self.count_samples, OnInexact(self.on_inexact))

    def _build_stage(self, context: RunContext) -> Stage:
        return _Counters("split_batches")
