"""A run of any length in bounded memory."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_gradkit.core.records import SkipReason, StepRecord
from lightning_gradkit.utils.versions import NUMBER, MapOf, check_state, damaged

SPANS = 512
PEAKS = ("norm", "limit", "scale")
TOTALS = ("measured", "norm", "oom", *(reason.value for reason in SkipReason))
PERCENTILE_STEP = math.log(1.01)
_SCHEMA = {
    "groups": [str],
    "origin": int,
    "width": int,
    "peaks": torch.Tensor,
    "totals": torch.Tensor,
    "latest": {"weight_norm": MapOf(str, NUMBER), "update_ratio": MapOf(str, NUMBER)},
    "levels": MapOf(int, int),
    "zeros": int,
}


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

    def add(self, record: StepRecord, group_norms: Mapping[str, float]) -> None:
        span, metrics = self._span(record.step), record.metrics
        norm, limit = metrics.get("norm", math.nan), metrics.get("limit", math.nan)
        peaks = [math.nan, limit if math.isfinite(limit) else math.nan, metrics.get("scale", math.nan)]
        if record.skip_reason:
            self.totals[span, TOTALS.index(record.skip_reason)] += 1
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

    def regroup(self, groups: Sequence[str]) -> None:
        """Groups that keep their name keep their past. That of the others is NaN."""
        places = [self.groups.index(group) if group in self.groups else len(self.groups) for group in groups]
        blank = np.full((SPANS, 1), np.nan)
        self.peaks = np.hstack([self.peaks, blank])[:, [*range(len(PEAKS)), *(len(PEAKS) + at for at in places)]]
        blank[self.used :] = 0
        self.totals = np.hstack([self.totals, blank])[:, [*range(len(TOTALS)), *(len(TOTALS) + at for at in places)]]
        self.groups = list(groups)

    def set_latest(self, name: str, by_group: dict[str, float]) -> None:
        self.latest[name] = by_group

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
        return self._group_norms_from(self.used // 2)

    def late_group_norms(self, least_steps: int) -> dict[str, float]:
        """The same over the last tenth of the steps, or over `least_steps`. Empty if there are not so many."""
        left = self.total("measured")[::-1].cumsum()[::-1]
        enough = np.flatnonzero(left >= max(least_steps, self.total("measured").sum() / 10))
        return self._group_norms_from(int(enough[-1])) if len(enough) else {}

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

    def _group_norms_from(self, span: int) -> dict[str, float]:
        sums = self.totals[span : self.used].sum(axis=0)
        means = zip(self.groups, (sums[len(TOTALS) :] / sums[0]).tolist(), strict=True) if sums[0] else ()
        return {group: mean for group, mean in means if not math.isnan(mean)}

    def _span(self, step: int) -> int:
        while (span := max(step - self.origin, 0) // self.width) >= SPANS:
            peaks, totals = np.fmax(self.peaks[::2], self.peaks[1::2]), self.totals[::2] + self.totals[1::2]
            self.peaks = np.concatenate([peaks, np.full_like(peaks, np.nan)])
            self.totals = np.concatenate([totals, np.zeros_like(totals)])
            self.width, self.used = 2 * self.width, (self.used + 1) // 2
        self.used = max(self.used, span + 1)
        return span


class Histories:
    """A history for each optimizer, by the suffix of its tags."""

    def __init__(self) -> None:
        self.by_suffix: dict[str, History] = {}

    def of(self, record: StepRecord, groups: list[str]) -> History:
        if record.suffix not in self.by_suffix:
            self.by_suffix[record.suffix] = History(groups, record.step)
        if (history := self.by_suffix[record.suffix]).groups != groups:
            history.regroup(groups)
        return history

    def state_dict(self) -> dict[str, Any]:
        return {suffix: history.state_dict() for suffix, history in self.by_suffix.items()}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        self.by_suffix = {suffix: History.from_state(state) for suffix, state in states.items()}

    @staticmethod
    def check(state: Mapping[str, Any], what: str) -> None:
        """Raise a ValueError unless the state has histories, under "histories", that can be loaded."""
        check_state(state, {"histories": MapOf(str, _SCHEMA)}, what)
        for each in state["histories"].values():
            spans = min(each["peaks"].size(0) if each["peaks"].dim() else 0, SPANS)
            for key, columns in (("peaks", PEAKS), ("totals", TOTALS)):
                if each[key].shape != (spans, len(columns) + len(each["groups"])):
                    raise damaged(what, f"a history's {key!r} does not fit its 'peaks' and 'groups'")
            if each["width"] < 1:
                raise damaged(what, "a history's 'width' is below 1")
