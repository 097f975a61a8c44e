"""Surviving out-of-memory errors."""

from collections.abc import Callable
from typing import Any

from torch import nn

from lightning_gradkit.batches.splitting import Splitter
from lightning_gradkit.callbacks.base import GradKitCallback
from lightning_gradkit.model.snapshots import ModuleState
from lightning_gradkit.step.recovery import Recovery
from lightning_gradkit.trainer import strategies
from lightning_gradkit.utils.validation import check_callable, check_choice, check_int


class _OOMRecovery(GradKitCallback):
    _counters: tuple[str, ...] = ("skipped_steps", "oom_events", "dropped_batches", "dropped_samples", "lost_batches")

    def __init__(self, max_consecutive: int | float) -> None:
        self.max_consecutive = check_int("max_consecutive", max_consecutive)

    def _stage_attach(self) -> None:
        self._refuse_company(OOMSplit, "OOMSplit")
        self._refuse_unrecoverable()

    def _stage_start(self) -> None:
        self._refuse_unrecoverable()
        pipeline = self._pipeline
        # With both callbacks, splitting comes first, and the lower limit holds.
        most = (
            min(self.max_consecutive, pipeline.recovery.max_consecutive) if pipeline.recovery else self.max_consecutive
        )
        pipeline.recovery = Recovery(type(self).__name__, most, ModuleState(pipeline.host.module))

    def _refuse_unrecoverable(self) -> None:
        if reason := strategies.why_unrecoverable(self._pipeline.host.trainer):
            name = type(self).__name__
            raise ValueError(f"{name} can't recover in this run: {reason}, or remove {name}.")


class OOMSkip(_OOMRecovery):
    """Drops a batch that runs out of memory, on any rank, and goes on.

    A failure in forward drops that micro-batch on that rank. One in backward also drops the gradients
    that it had been added to, at most its window. What is applied is the exact mean of the rest.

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
        loss_reduction: "mean" or "sum": how the loss combines the samples. The default is that of
            `GradientAccumulation` if there is one, else "mean".
    """

    _counters = (*_OOMRecovery._counters, "split_batches")

    def __init__(
        self,
        max_consecutive: int | float = 10,
        min_chunk_size: int | float | None = None,
        splitter: str | Callable[[Any], Any] | None = None,
        count_samples: str | Callable[[Any], Any] | None = None,
        loss_reduction: str | None = None,
    ) -> None:
        super().__init__(max_consecutive)
        self.min_chunk_size = None if min_chunk_size is None else check_int("min_chunk_size", min_chunk_size)
        self.splitter = None if splitter is None else check_callable("splitter", splitter)
        self.count_samples = None if count_samples is None else check_callable("count_samples", count_samples)
        self.loss_reduction = loss_reduction and check_choice("loss_reduction", loss_reduction, ("mean", "sum"))

    def _stage_order(self) -> tuple[int, str]:
        return 1, ""  # after any OOMSkip, whose request it extends

    def _stage_start(self) -> None:
        super()._stage_start()
        pipeline, recovery = self._pipeline, self._pipeline.recovery
        assert recovery is not None
        recovery.summed = self.loss_reduction == "sum"
        if self.loss_reduction and pipeline.accumulation and pipeline.accumulation.counting.summed != recovery.summed:
            raise ValueError(
                f"OOMSplit has `loss_reduction={self.loss_reduction!r}`, but GradientAccumulation has the other. "
                "Set it on GradientAccumulation alone."
            )
        if not pipeline.host.takes_iterator:
            # BatchNorm1d raises an error on a single sample.
            least = 2 if any(isinstance(m, nn.BatchNorm1d) for m in pipeline.host.module.modules()) else 1
            recovery.splitter = Splitter(
                pipeline.reader, self.min_chunk_size or least, self.splitter, self.count_samples
            )
