"""Telling a spike of the gradient norm from its ordinary scatter."""

import math
from collections import deque
from collections.abc import Iterable

WINDOW, FEWEST = 128, 64
# More spikes in a window are a part of the data, as every second batch from another task is.
MOST_SPIKES = WINDOW // 4


class SpikeDetector:
    """Spikes stay out of the statistics, so that one does not hide the next.

    Attributes:
        norms: The latest ordinary norms.
        spikes: The norms of the current unbroken run of spikes.
        skipped: For each of the latest steps, its norm if it was a spike, and otherwise 0.
    """

    def __init__(
        self, norms: Iterable[float] = (), spikes: Iterable[float] = (), skipped: Iterable[float] = ()
    ) -> None:
        self.skipped = deque(skipped, maxlen=WINDOW)
        self.norms = deque(norms, maxlen=WINDOW)
        self.spikes = list(spikes)

    def is_spike(self, norm: float, sigmas: float, patience: int) -> bool:
        """After `patience` spikes in a row, the level has changed for good, and the statistics start anew."""
        if not norm:  # beside the zeros of a satisfied hinge loss, any gradient would be a spike
            self.spikes = []
            return False
        if len(self.norms) >= FEWEST:
            mean = sum(self.norms) / len(self.norms)
            deviation = math.dist(self.norms, [mean] * len(self.norms)) / math.sqrt(len(self.norms))
            if norm > mean + sigmas * max(deviation, 1e-6 * mean):
                if len(self.spikes) >= patience:
                    self.norms = deque(self.spikes, maxlen=WINDOW)
                elif len(frequent := list(filter(None, self.skipped))) >= MOST_SPIKES:
                    self.norms += frequent
                else:
                    self.spikes.append(norm)
                    self.skipped.append(norm)
                    return True
                self.skipped.clear()
        self.skipped.append(0.0)
        self.spikes = []
        self.norms.append(norm)
        return False
