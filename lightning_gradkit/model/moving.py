"""The weights that no optimizer trains and a pass moves all the same, such as a momentum teacher's."""

import math
from collections.abc import Sequence

from torch import Tensor

from lightning_gradkit.model.isolation import WeightSnapshot
from lightning_gradkit.ops.norms import tensor_norms
from lightning_gradkit.ops.tensors import main_device

# A teacher starts as a copy of its student, and so may stand still at first.
TRIAL_WINDOWS = 4


class MovingWeights:
    """Learns in a run's first windows which of the candidates move, so that a frozen backbone costs nothing."""

    def __init__(self, candidates: Sequence[Tensor]) -> None:
        self._candidates = candidates
        self._moving: list[Tensor] = []
        self._windows = 0
        self._norms: list[float] = []
        self._snapshot: WeightSnapshot | None = None

    def begin_batch(self, *, opens_window: bool) -> None:
        self._windows += opens_window
        if self._windows > TRIAL_WINDOWS:
            self._candidates = []
        if opens_window and (watched := [*self._moving, *self._candidates]):
            self._snapshot = WeightSnapshot(watched)
        elif opens_window:
            self._snapshot = None
        self._norms = self._measure()

    def end_batch(self) -> None:
        pairs = list(zip(self._candidates, self._norms, self._measure(), strict=True))
        self._moving += [weight for weight, before, now in pairs if _differ(before, now)]
        self._candidates = [weight for weight, before, now in pairs if not _differ(before, now)]

    def restore(self) -> None:
        """To the start of the window."""
        if self._snapshot is not None:
            self._snapshot.restore()

    def _measure(self) -> list[float]:
        values = [weight.detach() for weight in self._candidates]
        return tensor_norms(values, 1.0, main_device(values)).tolist() if values else []


def _differ(before: float, now: float) -> bool:
    return before != now and not math.isnan(before)
