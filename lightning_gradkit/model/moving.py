"""The weights that no optimizer moves and a pass does, such as a momentum teacher's or an EMA codebook."""

import math
from collections.abc import Sequence

from lightning_gradkit.model.weights import Slot, WeightSnapshot, affordable, has_moved, has_norm, norms_of
from lightning_gradkit.ops.copies import Copier
from lightning_gradkit.ops.room import Room

# A teacher starts as a copy of its student, and so may stand still at first.
TRIAL_WINDOWS = 4
MOST_VALUES = 1 << 25


class MovingWeights:
    """Learns in a run's first windows which weights move, so that a frozen backbone costs nothing.

    Args:
        untrained: Those that no optimizer trains.
        trained: The others. One of them that gets no gradient is a candidate too.
        room: The run's.
        for_reruns: Whether they go back in any case. Otherwise only NaN and inf are undone, which spares a value that a
            step sets once, and at most `MOST_VALUES` are kept. That suits codebooks, and leaves out large teachers.
    """

    def __init__(
        self, untrained: Sequence[Slot], trained: Sequence[Slot], room: Room, *, for_reruns: bool = False
    ) -> None:
        self._for_reruns, self._most_values = for_reruns, math.inf if for_reruns else MOST_VALUES
        self._candidates, self._trained = self._measurable(untrained), trained
        self._moving: list[Slot] = []
        self._kept: list[Slot] = []
        self._norms: dict[Slot, float] = {}
        self._windows = 0
        self._snapshot: WeightSnapshot | None = None
        self._room, self._copier = room, Copier(room)

    def begin_batch(self, *, opens_window: bool) -> None:
        self._windows += opens_window
        if not (self._candidates or self._moving or self._snapshot):
            return
        if self._windows > TRIAL_WINDOWS:
            self._candidates = []
        if opens_window:
            self._snapshot = None  # first, so that there are never two copies
            choices = ([*self._moving, *affordable(self._candidates)[0]], self._moving)
            fitting = (each for each in choices if sum(slot.size for slot in each) <= self._most_values)
            self._kept = list(next(fitting, ()))
            self._snapshot = WeightSnapshot(self._kept, self._copier) if self._kept else None
            self._copier = self._copier if self._kept else Copier(self._room)  # it holds the latest copies
        self._norms = dict(zip(self._candidates, norms_of(self._candidates), strict=True))

    def before_update(self) -> None:
        """An optimizer is about to move the weights that have a gradient."""
        if self._trained or self._candidates:
            slots, self._trained = [*self._candidates, *self._trained], ()
            self._candidates = self._measurable([slot for slot in slots if not slot.has_gradient])

    def end_batch(self) -> None:
        if not self._candidates:
            return
        measured = [slot for slot in self._candidates if slot in self._norms]
        moved = {
            slot for slot, now in zip(measured, norms_of(measured), strict=True) if has_moved(self._norms[slot], now)
        }
        self._moving += [slot for slot in measured if slot in moved]
        self._candidates = [slot for slot in self._candidates if slot not in moved]

    def restore(self, *, only_poisoned: bool) -> None:
        """To the start of the window."""
        only_poisoned |= not self._for_reruns
        if self._snapshot is None or (only_poisoned and all(map(math.isfinite, norms_of(self._kept)))):
            return
        self._snapshot.restore()

    def _measurable(self, slots: Sequence[Slot]) -> list[Slot]:
        return [slot for slot in slots if 0 < slot.size <= self._most_values and has_norm(slot.parameter)]
