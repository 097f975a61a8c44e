"""A run of any length in bounded memory."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_gradkit.core.stats import SKIP_CAUSES, Record

SPANS = 512
PEAKS = ("norm", "limit", "scale")
TOTALS = ("measured", "norm", "oom", *SKIP_CAUSES)
PERCENTILE_STEP = math.log(1.01)


class History:
    """One optimizer's steps, in at most 512 spans whose width doubles when they are all used.

    A span keeps the maximum of each norm beside its sum, so thinning never loses a spike.

    Attributes:
        peaks: For each span, the maxima named in PEAKS and then each group's largest norm.
        totals: For each span, the sums named in TOTALS and then each group's summed norm.
        latest: Each group's latest weight norm and update ratio.
    """

    def __init__(self, groups: Sequence[str], origin: int) -> None:
        self.groups = list(groups)
        self.origin, self.width, self.used = origin, 1, 0
        self.peaks = np.full((SPANS, len(PEAKS) + len(groups)), np.nan)
        self.totals = np.zeros((SPANS, len(TOTALS) + len(groups)))
        self.latest: dict[str, dict[str, float]] = {"weight_norm": {}, "update_ratio": {}}
        self._levels: Counter[int] = Counter()
        self._zeros = 0

    def add(self, record: Record, group_norms: Mapping[str, float]) -> None:
        span, figures = self._span(record.step), record.figures
        norm, limit = figures.get("norm", math.nan), figures.get("limit", math.nan)
        peaks = [math.nan, limit if math.isfinite(limit) else math.nan, figures.get("scale", math.nan)]
        if record.skipped:
            self.totals[span, TOTALS.index(record.skipped)] += 1
        if math.isfinite(norm):
            norms = [group_norms.get(group, 0.0) for group in self.groups]
            peaks = [norm, *peaks[1:], *norms]
            self.totals[span] += [1, norm, *[0] * (len(TOTALS) - 2), *norms]
            if norm > 0:
                self._levels[round(math.log(norm) / PERCENTILE_STEP)] += 1
            else:
                self._zeros += 1
        row = self.peaks[span, : len(peaks)]
        np.fmax(row, peaks, out=row)

    def add_out_of_memory(self, step: int, events: int) -> None:
        span = self._span(step)
        self.totals[span, TOTALS.index("oom")] += events

    @property
    def steps(self) -> np.ndarray:
        """The first step of each span."""
        return self.origin + self.width * np.arange(self.used)

    def peak(self, name: str) -> np.ndarray:
        return self.peaks[: self.used, PEAKS.index(name)]

    def total(self, name: str) -> np.ndarray:
        return self.totals[: self.used, TOTALS.index(name)]

    @property
    def mean_norms(self) -> np.ndarray:
        measured = self.total("measured")
        return np.where(measured > 0, self.total("norm") / np.maximum(measured, 1), np.nan)

    @property
    def group_peaks(self) -> np.ndarray:
        return self.peaks[: self.used, len(PEAKS) :]

    def recent_group_norms(self) -> dict[str, float]:
        """Each group's mean gradient norm over the later half of the run."""
        recent = self.totals[self.used // 2 : self.used].sum(axis=0)
        return dict(zip(self.groups, (recent[len(TOTALS) :] / recent[0]).tolist(), strict=True)) if recent[0] else {}

    def percentile(self, percent: float) -> float | None:
        """A percentile of all finite norms, to within 1%."""
        seen, count = self._zeros, self._zeros + self._levels.total()
        if not count:
            return None
        for level in sorted(self._levels) if seen < max(count * percent / 100, 1) else ():
            seen += self._levels[level]
            if seen >= count * percent / 100:
                return min(math.exp(level * PERCENTILE_STEP), float(np.nanmax(self.peak("norm"))))
        return 0.0

    def state_dict(self) -> dict[str, Any]:
        return {
            "groups": list(self.groups),
            "origin": self.origin,
            "width": self.width,
            "peaks": torch.tensor(self.peaks[: self.used]),
            "totals": torch.tensor(self.totals[: self.used]),
            "latest": {name: dict(values) for name, values in self.latest.items()},
            "levels": dict(self._levels),
            "zeros": self._zeros,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "History":
        history = cls(state["groups"], state["origin"])
        history.width, history.used = state["width"], len(state["peaks"])
        history.peaks[: history.used] = state["peaks"].cpu().numpy()
        history.totals[: history.used] = state["totals"].cpu().numpy()
        history.latest, history._levels, history._zeros = state["latest"], Counter(state["levels"]), state["zeros"]
        return history

    def _span(self, step: int) -> int:
        while (span := max(step - self.origin, 0) // self.width) >= SPANS:
            peaks, totals = np.fmax(self.peaks[::2], self.peaks[1::2]), self.totals[::2] + self.totals[1::2]
            self.peaks = np.concatenate([peaks, np.full_like(peaks, np.nan)])
            self.totals = np.concatenate([totals, np.zeros_like(totals)])
            self.width, self.used = 2 * self.width, (self.used + 1) // 2
        self.used = max(self.used, span + 1)
        return span
