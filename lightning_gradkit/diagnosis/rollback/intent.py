"""Changes that raise the loss on purpose, and so are no damage to undo."""

from collections.abc import Sequence
from itertools import chain, islice, repeat, zip_longest
from typing import NamedTuple

# After a warm restart, finite losses are not judged for this many steps.
SETTLING_STEPS = 32
# A rate that has risen so often without a fall is on a ramp. A burst is one jump.
RAMP = 2
_ROUNDING = 1 + 1e-6
# A gentle rise is undone this often from one snapshot.
MOST_TRIES = 2


class _Climb(NamedTuple):
    """A group's rate, the highest that it has fallen from, the low that it came to, and its rises since."""

    rate: float
    top: float
    low: float
    rises: int = 0

    def to(self, rate: float) -> "_Climb":
        if rate < self.rate:
            return _Climb(rate, max(self.top, self.rate), rate)
        return self._replace(rate=rate, rises=self.rises + (rate > self.rate))

    def ramps_to(self, rate: float) -> bool:
        return self.rises >= RAMP and max(self.rate, 2 * self.low) < rate <= self.top * _ROUNDING


class WarmRestarts:
    """A schedule that sets the rate back up to about what the run has had: by a ramp, or a jump up to its base rate.

    Attributes:
        highest: For each group with a scheduler, its highest rate so far.
    """

    def __init__(self, highest: Sequence[float] = ()) -> None:
        self.highest = list(highest)
        self._climbs: list[_Climb] = []
        self._until = self._ramp_until = -1

    def observe(self, step: int, rates: Sequence[float], base_rates: Sequence[float]) -> None:
        columns = zip(rates, self._climbs, self.highest, base_rates, strict=False)
        if any(2 * old.rate < new <= min(2 * most, first) * _ROUNDING for new, old, most, first in columns):
            self._until = step + SETTLING_STEPS
        if any(map(_Climb.ramps_to, self._climbs, rates)):
            self._ramp_until = step + SETTLING_STEPS
        tops = zip(rates, chain(self.highest, repeat(0.0)), strict=False)
        added = [_Climb(rate, top, rate) for rate, top in islice(tops, len(self._climbs), None)]
        self._climbs = [*map(_Climb.to, self._climbs, rates), *added]
        self.highest = list(map(max, zip_longest(rates, self.highest, fillvalue=0.0)))

    def is_settling(self, step: int) -> bool:
        return step <= self._until

    def is_ramping(self, step: int) -> bool:
        return step <= self._ramp_until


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
