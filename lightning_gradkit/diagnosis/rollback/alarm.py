"""What the loss usually is, and whether it has left that level. This is arithmetic on plain numbers."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

HISTORY, LEAST_HISTORY = 64, 8
SIGMAS, LEAST_RISE = 3.0, 0.05
# So many high losses in a row raise the alarm, and so many usual ones end it.
STREAK = 3
# A change that lasts this many steps is the new normal.
PATIENCE = 300
# A rise is gentle up to so many margins a step, over at most so many steps.
GENTLE, GENTLE_STEPS = 2, 16
# Few bursts of an optimizer last this many steps.
LASTING = 200


class Level(NamedTuple):
    """A usual loss, and how far above it a loss still counts as usual."""

    loss: float
    margin: float

    @property
    def limit(self) -> float:
        return self.loss + self.margin


def level_of(losses: Sequence[float]) -> Level | None:
    """The noise is taken from step to step, so that a trend does not pass for noise."""
    if len(losses) < LEAST_HISTORY:
        return None
    middle = statistics.median(losses)
    sigma = statistics.fmean(abs(b - a) for a, b in pairwise(losses)) * math.sqrt(math.pi) / 2
    return Level(middle, max(SIGMAS * sigma, LEAST_RISE * abs(middle)))


class Alarm:
    """Stands while the loss is above its usual level. That may be damage, or only other data.

    Attributes:
        history: The latest usual losses.
        level: What they amount to; None while there are too few.
        first: The run's first usual loss.
        stands: Whether the alarm stands.
        since: The step of the first high loss, until the loss is usual again.
    """

    def __init__(self, history: Iterable[float] = (), first: float | None = None) -> None:
        self._raised: deque[int] = deque()
        self.first = first
        self.restart(history)

    def restart(self, history: Iterable[float]) -> None:
        self.history = deque(history, maxlen=HISTORY)
        self.level = level_of(self.history)
        self.stands = False
        self.since: int | None = None
        self._streak = 0

    def observe(self, step: int, loss: float) -> None:
        is_high = not math.isfinite(loss) or (self.level is not None and loss > self.level.limit)
        if self.stands:
            self._wait(step, is_high)
        elif is_high:
            self._suspect(step, loss)
        else:
            self._streak, self.since = 0, None
            self._learn(step, loss)

    def is_gentle(self, step: int, loss: float) -> bool:
        """Whether the standing alarm has come to this loss slowly."""
        if self.level is None or self.since is None:
            return False
        return loss - self.level.loss <= GENTLE * self.level.margin * min(step - self.since, GENTLE_STEPS)

    def share_lost(self, loss: float) -> float:
        """The rise to this loss, as a share of what the usual loss has fallen since the first."""
        if self.level is None or self.first is None or self.first <= self.level.loss or math.isnan(loss):
            return math.inf
        return (loss - self.level.loss) / (self.first - self.level.loss)

    def has_lasted(self, step: int) -> bool:
        return self.since is not None and step - self.since >= LASTING

    def oldest_recent(self, step: int) -> int | None:
        """Where the oldest alarm of the last `PATIENCE` steps began, even if it has ended.

        A model can fit corrupt data, and then the damage shows only when good data is back.
        """
        while self._raised and step - self._raised[0] > PATIENCE:
            self._raised.popleft()
        return self._raised[0] if self._raised else None

    def _suspect(self, step: int, loss: float) -> None:
        self._streak += 1
        self.since = step if self.since is None else self.since
        if self._streak >= STREAK or not math.isfinite(loss):
            self.stands, self._streak = True, 0
            self._raised.append(self.since)
        elif self.level is not None:  # leaving it out would narrow the margin, and one outlier must not widen it much
            self.history.append(min(loss, self.level.limit + self.level.margin))

    def _wait(self, step: int, is_high: bool) -> None:
        self._streak = 0 if is_high else self._streak + 1
        if self._streak >= STREAK:
            self.restart(self.history)
        elif self.since is not None and step - self.since >= PATIENCE:
            self.restart(())

    def _learn(self, step: int, loss: float) -> None:
        self.history.append(loss)
        if self.level is None or step % LEAST_HISTORY == 0:
            self.level = level_of(self.history)
        if self.first is None and self.level is not None:
            self.first = self.level.loss


def would_heal(today: Sequence[float], replayed: Sequence[float], usual: Level | None, then: Level | None) -> bool:
    """Whether a snapshot is clearly better on every step's batches, and is back at the usual loss.

    Args:
        today: Each step's loss under the weights that the run had then, before it trained on those batches.
        replayed: The same under the snapshot.
        usual: The run's level before the alarm.
        then: Its level when the snapshot was taken.
    """
    if not all(is_clearly_better(new, old, usual) for new, old in zip(today, replayed, strict=True)):
        return False
    if usual is None or not all(map(math.isfinite, today)):
        return True
    rise = statistics.fmean(today) - usual.loss
    # An older snapshot has learned less. But one that has hardly learned beats a confident model on any new task.
    behind = 0.0 if then is None else min(then.limit - usual.loss, rise / 3)
    return statistics.fmean(replayed) - usual.loss <= max(usual.margin, behind, rise / 10)


def is_clearly_better(today: float, replayed: float, usual: Level | None) -> bool:
    if not math.isfinite(replayed):
        return False
    return not math.isfinite(today) or (usual is not None and today - replayed > usual.margin)
