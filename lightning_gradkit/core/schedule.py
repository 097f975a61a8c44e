"""Policies that say when an accumulation window closes."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping

from lightning_gradkit.core.backend import Progress
from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.utils.validation import check_int


class Schedule:
    """Window sizes by the first optimizer step at which each holds. Before the first entry the size is 1."""

    def __init__(self, batches: object) -> None:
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


def _first_step(key: object) -> int:
    try:
        return check_int("batches", key, 0)
    except ValueError:
        raise ValueError(
            f"The keys of a `batches` schedule must be optimizer steps, whole numbers from 0, but one is {key!r}."
        ) from None


class WindowPolicy:
    """Leaves the windows to the framework's own setting. Subclasses draw their own edges."""

    # Whether a run in which nothing fails must get the framework's own weights, also where those are wrong.
    keeps_framework_results = False

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def measure(self, batch: MicroBatch) -> tuple[float, float] | None:
        """The batch's size on this rank and on all, for a policy that goes by size. Every rank must call this."""
        return None

    def expected_batches(self, step: int) -> int:
        """What each loss is divided by in advance. The true count corrects it when the window closes."""
        return self._progress.own_window_size

    def batches_in_mean(self, step: int, entered: int) -> int:
        """What undoes that division. With `expected_batches`, a short window becomes a true mean."""
        return self.expected_batches(step)

    def is_full(self, step: int, batches: int, size: float) -> bool | None:
        """Whether a window closes with this many micro-batches of this total size; None if the framework says."""
        return None


class AsFramework(WindowPolicy):
    """Also leaves a short window as the framework has it: divided by the full number of batches."""

    keeps_framework_results = True

    def batches_in_mean(self, step: int, entered: int) -> int:
        return entered


class ByBatches(WindowPolicy):
    """A number of micro-batches, which may follow a schedule."""

    def __init__(self, progress: Progress, schedule: Schedule) -> None:
        super().__init__(progress)
        self._schedule = schedule

    def expected_batches(self, step: int) -> int:
        # StochasticWeightAveraging and the Tuner set the framework's own size for a while.
        own = self._progress.own_window_size
        return self._schedule(step) if own == 1 else own

    def is_full(self, step: int, batches: int, size: float) -> bool | None:
        return batches >= self._schedule(step) if self._progress.own_window_size == 1 else None


class BySize(WindowPolicy):
    """As many micro-batches as it takes to reach a number of samples or tokens, over all ranks.

    Args:
        progress: Where the loop stands.
        target: That number.
        count: Gives the size of a batch.
        control: The ranks.
        copies: How many ranks work on each batch, as those of a tensor-parallel group do.
    """

    def __init__(
        self, progress: Progress, target: int, count: Callable[[object], float], control: ControlGroup, copies: int
    ) -> None:
        super().__init__(progress)
        self._target, self._count, self._control, self._copies = target, count, control, copies

    def measure(self, batch: MicroBatch) -> tuple[float, float]:
        own = self._count(batch.data) if batch.arguments else 0.0
        return own, self._control.sum([own])[0] / self._copies

    def is_full(self, step: int, batches: int, size: float) -> bool | None:
        return size >= self._target if self._progress.own_window_size == 1 else None
