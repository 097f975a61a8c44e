"""The arithmetic of the gradient noise scale."""

import math

# A step counts as if its parts' squared norms were at most so many times their recent peak.
MOST_WEIGHT = 10


class NoiseEstimate:
    """Running means of the noise S, the summed variance of one sample's gradient, and of the signal |G|².

    A step's gradient is the sum of a_i * g_i, where g_i is the mean over n_i samples and the a_i add up
    to 1. With A the sum of a_i², and C that of a_i² / n_i, these hold on average:

        |sum of a_i * g_i|² = |G|² + C * S
        sum of |a_i * g_i|² = A * |G|² + C * S

    Each step gives both left sides, and so an unbiased estimate of S and of |G|². Their ratio is not
    unbiased, so the two are averaged first. One diverged step would outweigh thousands of others there, so it is
    scaled down. Rare samples that recur are true noise, and keep the peak up.
    """

    def __init__(self, smoothing: float) -> None:
        self._smoothing = smoothing
        self.noise = self.signal = self.peak = 0.0

    @property
    def scale(self) -> float:
        """NaN until the signal stands out from the noise."""
        return max(self.noise, 0.0) / self.signal if self.signal > 0 else math.nan

    def update(self, whole: float, parts: float, weight: float, squared: float, squared_by_size: float) -> None:
        """Add a step.

        Args:
            whole: The squared norm of its gradient.
            parts: The sum of the squared norms of the weighted parts.
            weight: The sum of the parts' weights, in any unit.
            squared: The sum of their squares.
            squared_by_size: The sum of each square over its part's samples.
        """
        a, c = squared / weight**2, squared_by_size / weight**2
        if a < 1 and math.isfinite(whole + parts):
            most, self.peak = MOST_WEIGHT * self.peak, max(parts, self._smoothing * self.peak)
            if parts > most > 0:
                whole, parts = whole * most / parts, most
            signal = (whole - parts) / (1 - a)
            self.signal += (1 - self._smoothing) * (signal - self.signal)
            self.noise += (1 - self._smoothing) * ((whole - signal) / c - self.noise)

    def resume(self, noise: float, signal: float, peak: float) -> None:
        self.noise, self.signal, self.peak = noise, signal, peak
