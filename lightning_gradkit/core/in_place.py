"""Accumulation in `.grad` itself, for a loop in which the engine runs backward.

Each loss is weighted by `count / (K * reference)`, where `K` is the number of micro-batches
in a window and `reference` is a typical count that all ranks share. The sum is corrected once, when
the true total is known. That needs no look-ahead and is linear, so it suits DDP, FSDP and dropped
batches. Weighting by the raw count would overflow fp16, and dividing by a rank's own count would let
ranks diverge.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from typing_extensions import override

from lightning_gradkit.batches.counting import Counting
from lightning_gradkit.batches.weighing import Weight
from lightning_gradkit.core.accumulator import Accumulator
from lightning_gradkit.core.backend import Backend
from lightning_gradkit.core.batch import MicroBatch, MicroBatchResult, MicroBatchStatus
from lightning_gradkit.core.records import DroppedData, SkipReason
from lightning_gradkit.core.schedule import WindowPolicy
from lightning_gradkit.core.step import Step, WindowSummary
from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.distributed.sync import Action, Agreement, GradSync, RankStatus
from lightning_gradkit.ops.gradients import scale_all_
from lightning_gradkit.ops.losses import as_scalar
from lightning_gradkit.ops.tensors import HALF_DTYPES
from lightning_gradkit.utils.messages import warn

# The reference falls slowly, so that one short window can't make the next one overflow.
REFERENCE_DECAY = 0.9
# It drops at once after so many windows in a row that are so far below it, or fp16 would go on underflowing.
LOW_WINDOWS, FAR_BELOW = 8, 1 / 256


@dataclass(frozen=True)
class _Kept:
    """A micro-batch in the window. `losses` has each of its chunks' loss, with the factor on it."""

    status: MicroBatchStatus
    samples: int
    losses: list[tuple[Tensor, float]]


class _Window:
    """Everything that starts afresh with each window.

    Attributes:
        start: How many batches the loop had begun before its first.
        size: The size of its batches over all ranks, for a policy that goes by size.
        entered: How many micro-batches have run in it.
        kept: Those of them that count on this rank.
        own: Their sums.
        own_before: How many were kept, and their sums, before the running one.
        totals: The sums of all ranks, as of the latest micro-batch.
        out_of_memory: Whether any rank has dropped data for lack of memory.
        corrected: Whether `.grad` has been made the true mean.
        shares: What batches that have lost rows weigh, where whole ones weigh 1.
        verdict: How it stood when it was last asked whether it is full, as it is ten times a batch, and the answer.
    """

    def __init__(self, start: int, size: float = 0.0) -> None:
        self.start, self.size = start, size
        self.entered = 0
        self.kept: list[_Kept] = []
        self.own = self.totals = RankStatus()
        self.own_before = 0, self.own
        self.verdict: tuple[object, bool | None] = None, None
        self.out_of_memory = self.corrected = False
        self.shares: Mapping[MicroBatchStatus, float] = {}


class InPlaceAccumulator(Accumulator):
    """One window, whose sum is in `.grad`.

    Args:
        backend: The framework.
        sync: The reducer, which must learn when gradients are cleared.
        control: The ranks.
        policy: Says when a window closes.
        counting: What the losses average over.
        state: An earlier `state_dict`. A resumed window keeps its edge, but has lost its gradients.
        skips_empty: Whether a window in which every batch was declined is a skipped step, or left to the framework.
    """

    def __init__(
        self,
        backend: Backend,
        sync: GradSync,
        control: ControlGroup,
        policy: WindowPolicy,
        counting: Counting,
        state: Mapping[str, float],
        *,
        skips_empty: bool = True,
    ) -> None:
        self._backend, self._progress, self._sync, self._control = backend, backend.progress, sync, control
        self._policy, self._counting, self._skips_empty = policy, counting, skips_empty
        self._equal_weights = counting.weight_by == "batches"
        # Version 0.1.0 stored no unit, and did not read the loss.
        has_same_unit = state["unit"] == counting.unit if "unit" in state else not counting.reads_loss
        self._reference = 1.0 if self._equal_weights else state.get("reference", 0.0) if has_same_unit else 0.0
        self._low_windows = int(state.get("low_windows", 0))
        self._window = _Window(self._progress.batches_begun - int(state.get("seen", 0)), state.get("size", 0.0))
        self._batch: MicroBatchStatus | None = None
        self._own_size: float | None = None
        self._size_before: dict[int, float] = {}  # the window's, under the number of the latest batch that was measured
        self._zero_grad_for: MicroBatch | None = None
        self._dropped = DroppedData()
        self._is_first_batch = True

    @property
    @override
    def is_empty(self) -> bool:
        return not self._window.totals.count

    @property
    @override
    def holds_gradient(self) -> bool:
        return bool(self._window.kept)

    @property
    def skips_if_empty(self) -> bool:
        return self._skips_empty or self._window.out_of_memory

    @property
    @override
    def promises_mean(self) -> bool:
        return not self._policy.keeps_framework_results

    def is_full(self) -> bool | None:
        """Whether the running batch closes the window; None if the framework says.

        This counts from the last edge, since a modulo would apply batches twice when sizes change.
        """
        seen = self._progress.batches_begun - self._window.start
        if (question := (seen, self._window.size, self._progress.own_window_size)) != self._window.verdict[0]:
            full = self._policy.is_full(self._progress.global_step, seen, self._window.size)
            # A resume asks whether the batch before has stepped. One that an error cut short has not.
            has_closed = seen == 0 and not (self._is_first_batch and self._progress.resumes_in_batch)
            self._window.verdict = question, None if full is None else full or has_closed
        return self._window.verdict[1]

    @override
    def begin(self, batch: MicroBatch) -> None:
        self._batch = None
        # A run that was stopped in mid-window may go on with a new epoch.
        if self._is_first_batch and batch.index == 0 and not batch.is_filler:
            self._window = _Window(self._progress.batches_begun - 1)
        self._is_first_batch = False
        if (sizes := self._policy.measure(batch)) is not None:
            self._own_size, self._size_before = sizes[0], {self._progress.batches_begun: self._window.size}
            self._window.size += sizes[1]

    @override
    def enter(self, batch: MicroBatch) -> None:
        window = self._window
        if batch.status is not self._batch:
            self._batch = batch.status
            window.entered += 1
            window.own_before = len(window.kept), window.own
        elif window.entered > 1:
            self._enter_again_in_mid_window()
        else:
            window.kept, window.own, window.corrected = [], RankStatus(), False
        self._zero_grad_for = batch if window.entered == 1 else None

    def _enter_again_in_mid_window(self) -> None:
        message = (
            f"{type(self._backend.optimizers[0]).__name__} evaluates the loss several times a step, but a "
            "window's earlier batches are gone by then. Accumulate over 1 batch, or use another optimizer."
        )
        if not self._policy.keeps_framework_results:
            raise RuntimeError(message)
        warn(message)
        kept, self._window.own = self._window.own_before
        del self._window.kept[kept:]

    @property
    @override
    def prepares_alone(self) -> bool:
        return self._zero_grad_for is None or (bool(self._reference) and not self._backend.has_zero_grad_hooks)

    @override
    def prepare_backward(self, count: float | None) -> None:
        batch, self._zero_grad_for = self._zero_grad_for, None
        if batch is None:
            return
        if not self._reference:
            # Not `max`, whose tensors could run out of memory on one rank, before or after the others have heard it.
            self._reference = max(each for (each,) in self._control.table([count or 0.0])) or 1.0
        elif count and not self._equal_weights and self._is_lone_batch:
            self._reference = count  # which spares the correction
        try:
            self._backend.zero_grad(batch)
        except Exception:  # a hook may run out of memory, and the run then goes on without calling it again
            self._backend.clear_gradients()
            raise

    @override
    def weighted(self, loss: Tensor, weight: Weight) -> Tensor:
        divisor = self._expected_batches * self._reference / (weight.factor * self._share) if weight.count else 1.0
        if divisor == 1:
            return loss
        return (loss.float() if loss.dtype in HALF_DTYPES and not self._equal_weights else loss) / divisor

    @override
    def status_with(self, result: MicroBatchResult) -> RankStatus:
        own = self._own_with(result)
        return result.status._replace(count=own.count, items=own.items, batches=own.batches)

    @override
    def add(self, batch: MicroBatch, result: MicroBatchResult) -> RankStatus:
        window = self._window
        self._dropped = DroppedData()
        share = self._share
        if count := result.count * share:
            losses = [(chunk.loss, chunk.weight.factor * share) for chunk in result.chunks if chunk.loss is not None]
            window.kept.append(_Kept(batch.status, result.samples, losses))
            window.own = self._own_with(result)
            parts = [(chunk.samples, chunk.weight.count * share) for chunk in result.chunks if chunk.loss is not None]
            batch.status.keep(count if self._counting.summed else 1.0, parts)
        else:
            batch.status.drop()
            self._dropped = DroppedData(int(not batch.is_filler), result.samples)
            if result.has_partial_grad and not result.has_reduced:
                self._dropped += self.discard()
        return result.status._replace(count=window.own.count, items=window.own.items, batches=window.own.batches)

    def _own_with(self, result: MicroBatchResult) -> RankStatus:
        own, count = self._window.own, result.count * self._share
        if not count:
            return own
        items = count if not self._counting.reads_loss else self._own_size or result.samples
        return RankStatus(count=own.count + count, items=own.items + items, batches=own.batches + 1)

    @override
    def agree(self, result: MicroBatchResult, agreement: Agreement) -> DroppedData:
        window = self._window
        window.out_of_memory |= bool(agreement.totals.failed)
        if agreement.action is Action.DISCARD_WINDOW:
            window.totals = RankStatus()
            return self._dropped + self.discard()
        window.totals = agreement.totals
        return self._dropped

    def discard(self) -> DroppedData:
        """Give up this rank's micro-batches, and clear its gradients."""
        window = self._window
        kept, window.kept, window.own = window.kept, [], RankStatus()
        for each in kept:
            each.status.drop()
        self._backend.clear_gradients()
        self._sync.forget_gradients()
        return DroppedData(len(kept), sum(each.samples for each in kept))

    @override
    def window_loss(self, step: Step, loss: object) -> object:
        if not self._has_gradient_for(step) or (self._policy.keeps_framework_results and loss is not None):
            return loss
        return self._mean_loss()

    def _has_gradient_for(self, step: Step) -> bool:
        """Not so for an empty window, which skips the step, nor for a step that the user takes between batches."""
        if self._batch is None:
            return False
        if self.is_empty and self.skips_if_empty:
            self.discard()
            step.skip(SkipReason.OUT_OF_MEMORY if self._window.out_of_memory else SkipReason.EMPTY)
        return not self.is_empty

    def _mean_loss(self) -> Tensor:
        """The mean loss of this rank's items, or zero if it has none."""
        window = self._window
        losses = [(as_scalar(loss), factor) for kept in window.kept for loss, factor in kept.losses]
        if len(losses) == 1 and losses[0][1] == window.own.count:
            return losses[0][0]
        if not losses:
            return torch.zeros((), device=self._backend.device)
        first = next((loss for loss, _ in losses if not loss.is_cpu), losses[0][0])  # a constant may be on the CPU
        total = first.new_zeros((), dtype=torch.promote_types(first.dtype, torch.float32))
        for loss, factor in losses:
            total.add_(loss, alpha=factor / window.own.count)
        return total

    @override
    def normalize(self, step: Step) -> None:
        window = self._window
        if not self._has_gradient_for(step) or window.corrected:
            return
        window.corrected = True
        correction = (
            self._policy.batches_in_mean(self._progress.global_step, window.entered)
            * self._reference
            * self._control.size
            / window.totals.count
        )
        if abs(correction - 1) > 1e-15:
            with torch.no_grad():
                scale_all_([parameter.grad for parameter in step.gradients.parameters], correction)
        share = window.own.count / window.totals.count
        step.set_window(WindowSummary(self._mean_loss, share, window.totals.items, correction))

    @override
    def restart(self, shares: Mapping[MicroBatchStatus, float]) -> None:
        self.discard()
        self._window = _Window(self._window.start, self._window.size)
        if self._equal_weights and not self._counting.summed:
            self._window.shares = shares

    @override
    def end_window(self) -> None:
        window = self._window
        if not self.is_empty and not self._equal_weights:
            mean = window.totals.count / (self._control.size * window.entered)
            self._low_windows = self._low_windows + 1 if mean < FAR_BELOW * self._reference else 0
            self._reference = mean if self._low_windows >= LOW_WINDOWS else max(mean, REFERENCE_DECAY * self._reference)
        self._window = _Window(self._progress.batches_begun)

    @override
    def state_dict(self) -> dict[str, float]:
        window = self._window
        seen, size = self._progress.batches_begun - window.start, window.size
        if seen and self._progress.resumes_in_batch:
            seen, size = seen - 1, self._size_before.get(self._progress.batches_begun, size)
        state = {"batches": int(window.totals.batches), "seen": seen, "size": size}
        counts = {"reference": self._reference, "unit": self._counting.unit, "low_windows": self._low_windows}
        return state if self._equal_weights else {**state, **counts}

    @property
    def _share(self) -> float:
        return 1.0 if self._batch is None else self._window.shares.get(self._batch, 1.0)

    @property
    def _is_lone_batch(self) -> bool:
        return self._control.size == 1 and self._expected_batches == 1 and not self._progress.accumulating

    @property
    def _expected_batches(self) -> int:
        return self._policy.expected_batches(self._progress.global_step)
