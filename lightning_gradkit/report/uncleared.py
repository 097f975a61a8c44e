"""Noticing gradients that are never cleared, in manual optimisation."""

from collections import Counter
from dataclasses import dataclass

from torch import Tensor

from lightning_gradkit.core.records import StepRecord
from lightning_gradkit.core.step import Step
from lightning_gradkit.ops.foreach import is_plain

# The steps of each optimizer that are looked at, and how many of them in a row must have kept the gradient.
FIRST_STEPS, IN_A_ROW = 8, 3


@dataclass
class _Applied:
    """A gradient that a step has used, and whether each backward pass since has found it there; None before one."""

    parameter: Tensor
    gradient: Tensor
    is_there: Tensor | None = None


class UnclearedGradients:
    """Notices a `training_step` that forgets `zero_grad`, by one small gradient of each optimizer.

    It goes by values, since a write through `.data` leaves no other trace. They are read with the step's record.

    Attributes:
        suffixes: Those of the optimizers that it has been seen in.
    """

    def __init__(self) -> None:
        self.suffixes: list[str] = []
        self._applied: dict[str, _Applied] = {}
        self._steps, self._streaks = Counter[str](), Counter[str]()

    def before_backward(self) -> None:
        for suffix, each in list(self._applied.items()):
            if each.parameter.grad is not each.gradient:
                del self._applied[suffix]
            else:
                is_there = each.gradient.any()
                each.is_there = is_there if each.is_there is None else each.is_there & is_there

    def measure(self, step: Step) -> None:
        suffix = step.record.suffix
        if (last := self._applied.pop(suffix, None)) and last.is_there is not None:
            step.record.note(uncleared=(last.is_there & (last.parameter.grad is last.gradient)).float())
        self._steps[suffix] += 1
        if self._steps[suffix] < FIRST_STEPS:
            plain = [p for p in step.gradients.parameters if p.grad is not None and p.numel() and is_plain(p.grad)]
            if (smallest := min(plain, key=Tensor.numel, default=None)) is not None and smallest.grad is not None:
                self._applied[suffix] = _Applied(smallest, smallest.grad)

    def on_record(self, record: StepRecord) -> None:
        self._streaks[record.suffix] = self._streaks[record.suffix] + 1 if record.metrics.get("uncleared") else 0
        if self._streaks[record.suffix] == IN_A_ROW and record.suffix not in self.suffixes:
            self.suffixes.append(record.suffix)
