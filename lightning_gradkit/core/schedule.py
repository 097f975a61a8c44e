"""How many micro-batches each optimizer step takes."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_gradkit.batches.counting import Counting
from lightning_gradkit.utils.validation import check_int


class Schedule:
    """Window sizes by the first optimizer step at which each holds. Before the first entry the size is 1."""

    def __init__(self, batches: Any) -> None:
        if isinstance(batches, (list, tuple, Mapping)) and not (isinstance(batches, Mapping) and batches):
            raise ValueError(
                f"`batches` must be a count, or a schedule from the first optimizer step to a count, such as "
                f"{{0: 2, 1000: 8}}, but got {batches!r}."
            )
        if isinstance(batches, Mapping):
            sizes = {_first_step(k): check_int(f"batches[{k}]", v) for k, v in batches.items()}
        else:
            sizes = {0: check_int("batches", batches)}
        self.sizes = dict(sorted({0: 1, **sizes}.items()))
        self._starts = list(self.sizes)

    def __call__(self, step: int) -> int:
        return self.sizes[self._starts[bisect_right(self._starts, step) - 1]]

    def steps_in(self, epochs: int, batches: int) -> int:
        """The optimizer steps of a run in which each epoch ends its last window."""
        step = 0
        for epoch in range(epochs):
            if step >= self._starts[-1]:
                return step + (epochs - epoch) * math.ceil(batches / self(step))
            left = batches
            while left > 0:
                change = next((start for start in self._starts if start > step), math.inf)
                taken = int(min(math.ceil(left / self(step)), change - step))
                left -= taken * self(step)
                step += taken
        return step


@dataclass(frozen=True)
class Accumulation:
    """What `GradientAccumulation` asks of the pipeline."""

    schedule: Schedule
    counting: Counting
    max_consecutive: int


def _first_step(key: Any) -> int:
    try:
        return check_int("batches", key, 0)
    except ValueError:
        raise ValueError(
            f"The keys of a `batches` schedule must be optimizer steps, whole numbers from 0, but one is {key!r}."
        ) from None
