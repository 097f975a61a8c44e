"""Accumulation in a side buffer, for a `training_step` that calls backward and `step()` by itself.

Each `step()` call adds the optimizer's gradients to the buffer, so the user's `zero_grad` keeps its
meaning. The call that fills the window steps on their weighted mean.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from typing_extensions import override

from lightning_gradkit.batches.weighing import Chunk, Weigher
from lightning_gradkit.core.accumulator import Accumulator
from lightning_gradkit.core.backend import Backend
from lightning_gradkit.core.batch import MicroBatch, MicroBatchResult, MicroBatchStatus
from lightning_gradkit.core.records import DroppedData, SkipReason
from lightning_gradkit.core.schedule import WindowPolicy
from lightning_gradkit.core.step import Step, WindowSummary
from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.distributed.sync import Agreement, RankStatus
from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.ops.losses import plain_value
from lightning_gradkit.ops.sums import add_gradients_, move_to_gradients_
from lightning_gradkit.ops.tensors import assign_gradient
from lightning_gradkit.utils.messages import Notices

_STEPS, _CALLS = "steps/", "calls/"
_STEP_IN_HOOK = (
    "An optimizer steps in a hook, where GradientAccumulation can't hold it back, so it steps on single batches. Call "
    "its `step()` in `training_step`."
)


@dataclass
class _Window:
    """One optimizer's window. Counts are means over ranks.

    Attributes:
        unit: Its first count. Sums are kept in that unit, which keeps them near the size of one gradient.
        size: The size of its batches over all ranks, for a policy that goes by size.
        loss: This rank's losses, each times its count.
        has_loss: Whether any gradient came from a loss, and not by assignment.
    """

    calls: int = 0
    unit: float = 0.0
    count: float = 0.0
    items: float = 0.0
    size: float = 0.0
    loss: Tensor | float = 0.0
    has_loss: bool = False
    overflow: Tensor | bool = False
    sums: dict[Tensor, Tensor] = field(default_factory=dict)


class BufferedAccumulator(Accumulator):
    """A window for each optimizer.

    Args:
        backend: The framework.
        control: The ranks.
        policy: Says when a window closes.
        weigher: Gives each loss its count.
        state: An earlier `state_dict`.
        notices: Where warnings go.
    """

    def __init__(
        self,
        backend: Backend,
        control: ControlGroup,
        policy: WindowPolicy,
        weigher: Weigher,
        state: Mapping[str, float],
        notices: Notices,
    ) -> None:
        self._backend, self._control, self._policy, self._weigher = backend, control, policy, weigher
        self._summed, self._notices = weigher.counting.summed, notices
        self._steps = Counter({key: int(value) for key, value in state.items() if key.startswith(_STEPS)})
        self._windows: dict[int, _Window] = {}
        self._calls: Counter[int] = Counter()
        # Each optimizer's calls in the batches in which it steps, or 0 if they differ.
        self._usual_calls = {key: int(value) for key, value in state.items() if key.startswith(_CALLS)}
        self._passes_before_step = 0
        self._hook_steps: dict[int, int] = {}  # the latest batch after which each optimizer has stepped in a hook
        # The running batch, without its data. None outside `training_step`, where steps are not accumulated.
        self._chunk: Chunk | None = None
        self._own_count = self._count = self._items = self._size = 0.0
        self._status = MicroBatchStatus()
        self._passes = 0
        self._losses: list[Tensor] = []
        self._is_weighed = self._has_had_pass = self._flushing = False
        # The batch's own gradient of each parameter that another optimizer holds too, while `.grad` holds the mean.
        self._shared: list[tuple[Tensor, Tensor]] = []

    @property
    @override
    def is_empty(self) -> bool:
        return not self._windows

    @property
    @override
    def promises_mean(self) -> bool:
        return True

    @override
    def begin(self, batch: MicroBatch) -> None:
        self._chunk, self._status = None, batch.status
        if batch.is_filler:
            return
        whole = self._weigher.whole(batch.data)
        self._chunk = Chunk(None, whole.samples, whole.count)
        own_size, self._size = self._policy.measure(batch) or (0.0, 0.0)
        self._own_count = whole.samples if whole.count is None else whole.count
        own_items = own_size if own_size and whole.count is None else self._own_count
        count, self._items = self._control.sum([self._own_count, own_items])
        self._count = count / self._control.size
        self._usual_calls, self._calls = self._calls_so_far(), Counter()
        self._passes, self._losses, self._is_weighed = 0, [], False

    @override
    def share_of(self, loss: Tensor) -> float:
        """The factor that makes the ranks' plain average a weighted one. A step's first loss sets the weight."""
        if self._chunk is None:
            return 1.0
        count = self._weigher.weigh(self._chunk, None, loss, slot=self._passes).count
        if self._chunk.count is None and not self._is_weighed:
            self._own_count, self._count = count, self._control.sum([count])[0] / self._control.size
        elif self._chunk.count is None:
            self._weigher.compare_terms(count, self._own_count, slot=self._passes)
        if not self._is_weighed:  # the earlier losses have had their steps
            self._losses = []
        self._is_weighed = self._has_had_pass = True
        self._status.rescale(1.0 if self._summed else self._count)
        self._passes += 1
        if not (self._own_count and count):
            return 0.0
        self._losses.append(plain_value(loss).float().sum() * (1.0 if self._summed else self._own_count))
        return 1.0 if self._summed else self._own_count / self._count

    @override
    def add(self, batch: MicroBatch, result: MicroBatchResult) -> RankStatus:
        return super().add(batch, result)._replace(dropped=result.failed or not self._own_count)

    @override
    def agree(self, result: MicroBatchResult, agreement: Agreement) -> DroppedData:
        return DroppedData(1, result.samples) if result.failed or not self._own_count else DroppedData()

    @override
    def defers(self, step: Step) -> bool:
        if self._flushing:
            return False
        if self._chunk is None:
            self._note_step_in_hook(step.optimizer_index)
            return False
        index, self._passes_before_step = step.optimizer_index, self._passes
        if self._backend.progress.is_last_batch and self._calls[index] + 1 == self._usual_calls.get(f"{_CALLS}{index}"):
            return False
        window = self._windows.get(index) or _Window()
        return not self._policy.is_full(self._steps[f"{_STEPS}{index}"], window.calls + 1, window.size + self._size)

    def _note_step_in_hook(self, index: int) -> None:
        """One after each batch was meant to be accumulated, unlike one at an epoch's end."""
        batch, earlier = self._backend.progress.batches_begun, self._hook_steps.get(index)
        self._hook_steps[index] = batch
        if earlier == batch - 1 and not self._policy.is_full(self._steps[f"{_STEPS}{index}"], 1, self._size):
            self._notices.warn_once("step_in_hook", _STEP_IN_HOOK)

    @override
    @torch.no_grad()
    def absorb(self, step: Step) -> None:
        window = self._windows.get(step.optimizer_index) or _Window()
        if self._count:
            self._add_to(window, step)
        if not self._has_had_pass and any(parameter.grad is not None for parameter in step.gradients.parameters):
            self._weigher.note_unseen_loss()
        self._windows[step.optimizer_index] = window
        window.calls += 1
        window.size += self._size
        self._calls[step.optimizer_index] += 1
        self._is_weighed = False

    def _add_to(self, window: _Window, step: Step) -> None:
        """All that allocates comes first, so that a batch which is dropped for lack of memory leaves no part."""
        unit, loss = window.unit or self._count, sum(self._losses, window.loss)
        overflow = window.overflow + step.overflow
        add_gradients_(window.sums, step.gradients.parameters, (1.0 if self._summed else self._count) / unit)
        window.unit, window.loss, window.overflow = unit, loss, overflow  # type: ignore[assignment]
        window.count += self._count
        window.items += self._items
        window.has_loss |= self._passes > 0

    @override
    @torch.no_grad()
    def normalize(self, step: Step) -> None:
        if self._chunk is None and not self._flushing:
            return
        has_pass_elsewhere = step.has_moved and self._passes > self._passes_before_step and not self._flushing
        if step.evaluations > 1 or (has_pass_elsewhere and step.optimizer_index in self._windows):
            raise RuntimeError(
                f"{type(step.optimizer).__name__} evaluates the loss several times a step, or at other weights, so its "
                "gradients can't be accumulated. Remove GradientAccumulation, or use another optimizer."
            )
        if not self._flushing:
            self.absorb(step)
            self._keep_shared(step)
        window = self._windows.pop(step.optimizer_index)
        self._steps[f"{_STEPS}{step.optimizer_index}"] += 1
        move_to_gradients_(window.sums, step.gradients, window.unit / (window.count or 1))
        step.set_overflow(window.overflow)
        if (scaling := self._backend.scaling) is not None:
            scaling.set_overflow(step.optimizer, window.overflow)
        if window.count:
            loss, share = window.loss, 1 / (window.count * self._control.size)
            summary = WindowSummary(lambda: torch.as_tensor(loss), share, window.items, 1 / window.count)
            step.set_window(summary._replace(has_loss=window.has_loss))
        else:
            step.skip(SkipReason.EMPTY)

    def _keep_shared(self, step: Step) -> None:
        others = {p for each in self._backend.optimizers if each is not step.optimizer for p in parameters_of(each)}
        self._shared = [(p, p.grad.clone()) for p in step.gradients.parameters if p in others and p.grad is not None]

    @override
    def end_step(self) -> None:
        shared, self._shared = self._shared, []
        for parameter, gradient in shared:
            assign_gradient(parameter, gradient)

    @override
    def preview(self, index: int, parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
        window = self._windows.get(index)
        if self._chunk is None and not self._flushing:
            return gradient
        count = 0.0 if self._flushing else self._count
        total = count + (window.count if window else 0.0)
        terms = [] if gradient is None or not count else [gradient * ((1.0 if self._summed else count) / total)]
        if window is not None and parameter in window.sums:
            terms.append(window.sums[parameter] * (window.unit / total))
        return sum(terms[1:], terms[0]) if terms else None

    @override
    def step_open_windows(self) -> None:
        self._flushing = True
        try:
            for index in sorted(self._windows):
                optimizer = self._backend.optimizers[index]
                self._backend.force_step(optimizer)
                # The user's `zero_grad` after this step, if that is where they have it, has already run.
                optimizer.zero_grad()
        finally:
            self._flushing = False

    @override
    def state_dict(self) -> dict[str, float]:
        calls = max((window.calls for window in self._windows.values()), default=0)
        return {**self._steps, **self._calls_so_far(), "batches": calls * self._control.size}

    def _calls_so_far(self) -> dict[str, int]:
        latest = {f"{_CALLS}{index}": calls for index, calls in self._calls.items()}
        return self._usual_calls | {key: n if self._usual_calls.get(key, n) == n else 0 for key, n in latest.items()}
