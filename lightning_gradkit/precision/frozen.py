"""Noticing half weights that are moved by hand in steps too small for them, as a momentum teacher's are."""

import math

import torch
from torch import Tensor, nn

from lightning_gradkit.ops.delayed import DelayedReads
from lightning_gradkit.ops.foreach import clone_all, is_plain
from lightning_gradkit.ops.norms import tensor_norms
from lightning_gradkit.ops.tensors import flat_view, main_device
from lightning_gradkit.utils.devices import to_device
from lightning_gradkit.utils.messages import Notices, truncate_list

# A teacher stands still while its student warms up, so there is a trial of a few steps in each period.
TRIAL_STEPS, PERIOD, LAST_STEP = 3, 32, 1024
# Any teacher barely moves at first, since it starts as a copy of its student.
FIRST_STEP = 16
# So many values of each weight are compared.
SAMPLE = 4096


class FrozenWeights:
    """Warns of a weight without a gradient that barely moves in each step of a trial.

    It compares values, since a write through `.data` leaves no other trace. Those near zero still move when the rest
    are stuck. A trial's result is read when the next begins, so the host does not wait for it.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, notices: Notices) -> None:
        self._dtype, self._notices = dtype, notices
        self._weights: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.dtype == dtype}
        self._device = main_device(self._weights.values())
        self._results: DelayedReads[list[str]] = DelayedReads(self._device)
        self._before: dict[str, Tensor] = {}
        self._verdicts: list[Tensor] = []
        self._steps = 0

    def forget_trained(self) -> None:
        """Call it while the gradients are there. What an optimizer moves has a master."""
        self._weights = {name: weight for name, weight in self._weights.items() if weight.grad is None}

    def after_step(self) -> None:
        phase, self._steps = (self._steps - FIRST_STEP) % PERIOD, self._steps + 1
        if phase == 0:
            self.report()
        if self._steps > LAST_STEP:
            self._weights = {}
        if phase > TRIAL_STEPS:
            return
        now = self._samples()
        if now and _layout(now) == _layout(self._before):
            self._verdicts.append(self._barely_moved(list(self._before.values()), list(now.values())))
        if phase < TRIAL_STEPS:
            self._before = dict(zip(now, clone_all(list(now.values())), strict=True))
            return
        if len(self._verdicts) == TRIAL_STEPS:
            self._results.put(list(now), torch.stack(self._verdicts).all(dim=0))
        self._before, self._verdicts = {}, []

    def report(self) -> None:
        for names, verdicts in self._results.take(everything=True):
            if stuck := [name for name, verdict in zip(names, verdicts, strict=True) if verdict]:
                self._weights = {}
                self._notices.warn_once(
                    "frozen half weights",
                    f"Something other than an optimizer moves {truncate_list(stuck, 3)} in steps that {self._dtype} "
                    "can barely hold. Only trained weights have fp32 masters, so a moving average, such as a momentum "
                    "teacher, loses most of its updates to rounding. Use a mixed precision, or call `float()` on that "
                    "module in `on_fit_start` and update it from `weight.float()`. Weights that are only copied from "
                    "others lose nothing.",
                )

    def _samples(self) -> dict[str, Tensor]:
        halves = {name: p for name, p in self._weights.items() if is_plain(p) and p.dtype == self._dtype}
        views = {name: flat_view(p.detach()) for name, p in halves.items() if not p.is_meta}
        return {name: view[:SAMPLE] for name, view in views.items() if view is not None}

    def _barely_moved(self, before: list[Tensor], now: list[Tensor]) -> Tensor:
        """For each: some values have moved, none by more than the rounding step of the largest, and most not at all."""
        differences = torch._foreach_sub(now, before)
        change = tensor_norms(differences, math.inf, self._device)
        rounding = tensor_norms(now, math.inf, self._device) * torch.finfo(self._dtype).eps
        moved = tensor_norms(torch._foreach_sign(differences), 1.0, self._device)
        sizes = to_device(torch.tensor([len(sample) for sample in now]), self._device, moved.dtype)
        return (moved > 0) & (change <= rounding) & (2 * moved < sizes)


def _layout(samples: dict[str, Tensor]) -> list[object]:
    return [(name, sample.shape, sample.device) for name, sample in samples.items()]
