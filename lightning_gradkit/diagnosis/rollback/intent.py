"""Changes that raise the loss on purpose, and so are no damage to undo."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_gradkit.ops.tensors import is_cpu

# After a warm restart, finite losses are not judged for this many steps.
SETTLING_STEPS = 32
# A rate that has risen so often without a fall is on a ramp. A burst is one jump.
RAMP = 2
_ROUNDING = 1 + 1e-6
# A gentle rise is undone this often from one snapshot.
MOST_TRIES = 2


class _Climb(NamedTuple):
    """A group's rate, the low that it has come up from, and in how many changes."""

    rate: float
    low: float
    rises: int = 0

    def to(self, rate: float) -> "_Climb":
        return _Climb(rate, rate) if rate < self.rate else _Climb(rate, self.low, self.rises + (rate > self.rate))


class WarmRestarts:
    """A schedule that sets the rate back up to about what the run has had: by a ramp, or a jump up to its base rate.

    Attributes:
        highest: For each group with a scheduler, its highest rate so far.
    """

    def __init__(self, highest: Sequence[float] = ()) -> None:
        self.highest = list(highest)
        self._climbs: list[_Climb] = []
        self._until = -1

    def observe(self, optimizers: Sequence[Optimizer], step: int) -> None:
        groups = [group for optimizer in optimizers for group in optimizer.param_groups if "initial_lr" in group]
        # Reading a rate that is on an accelerator would wait for it.
        groups = [group for group in groups if not isinstance(group["lr"], Tensor) or is_cpu(group["lr"].device)]
        rates = [float(group["lr"]) for group in groups]
        columns = zip(rates, self._climbs, self.highest, (group["initial_lr"] for group in groups), strict=False)
        if any(new > old.rate and _is_restart(new, old, most, float(first)) for new, old, most, first in columns):
            self._until = step + SETTLING_STEPS
        kept = [climb.to(rate) for climb, rate in zip(self._climbs, rates, strict=False)]
        self._climbs = kept + [_Climb(rate, rate) for rate in rates[len(kept) :]]
        self.highest = list(map(max, zip_longest(rates, self.highest, fillvalue=0.0)))

    def is_settling(self, step: int) -> bool:
        return step <= self._until


def _is_restart(new: float, old: _Climb, most: float, first: float) -> bool:
    is_jump = 2 * old.rate < new <= min(2 * most, first) * _ROUNDING
    return is_jump or (old.rises >= RAMP and 2 * old.low < new <= most * _ROUNDING)


class OwnCourse:
    """A gentle rise that comes back whenever the run starts again from its beginning.

    The loss then follows the model's own state: a queue that fills, a target network, the distance from a reference.

    Attributes:
        rises: Whether that has been seen. No later rise that is gentle counts as damage.
    """

    def __init__(self, *, rises: bool = False) -> None:
        self.rises = rises
        self._tries: list[int] = []

    def explains(self, snapshot_step: int, *, is_untrained: bool) -> bool:
        """Call it for each gentle rise that this snapshot would undo. A trained one has something to lose."""
        self.rises |= is_untrained and self._tries.count(snapshot_step) >= MOST_TRIES
        self._tries = [*self._tries[-MOST_TRIES:], snapshot_step]
        return self.rises
