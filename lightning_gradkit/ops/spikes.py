"""Telling a spike of the gradient norm from its ordinary scatter."""

import math
from collections import deque
from collections.abc import Iterable

WINDOW, FEWEST = 128, 64


class SpikeDetector:
    """Spikes stay out of the statistics, so that one does not hide the next.

    Attributes:
        norms: The latest ordinary norms.
        spikes: The norms of the current unbroken run of spikes.
    """

    def __init__(self, norms: Iterable[float] = (), spikes: Iterable[float] = ()) -> None:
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
                if len(self.spikes) < patience:
                    self.spikes.append(norm)
                    return True
                self.norms = deque(self.spikes, maxlen=WINDOW)
        self.spikes = []
        self.norms.append(norm)
        return False
