"""One number over a run of any length, in bounded memory."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lightning_gradkit.utils.versions import MapOf, damaged

_STEP, _COUNT, _SUM, _PEAK = range(4)


class Series:
    """Finite readings in at most `limit` spans of steps, whose width doubles when they are all used.

    Only a span with a reading takes up room, so rare readings keep their own steps for long.
    """

    def __init__(self, limit: int, width: int = 1, rows: np.ndarray | None = None) -> None:
        self.limit, self.width = limit, width
        self._used = 0 if rows is None else len(rows)
        self._rows = np.zeros((limit, 4))
        self._rows[: self._used] = 0 if rows is None else rows

    def __len__(self) -> int:
        return self._used

    def add(self, step: int, value: float) -> None:
        if not math.isfinite(value):
            return
        while self._used == self.limit and self._opens_span(step):
            self._widen()
        if self._opens_span(step):
            self._rows[self._used] = step, 1, value, value
            self._used += 1
        else:
            first, count, total, peak = self._rows[self._used - 1].tolist()
            self._rows[self._used - 1] = first, count + 1, total + value, max(peak, value)

    @property
    def rows(self) -> np.ndarray:
        """For each span, its first step and the count, sum and maximum of its readings."""
        return self._rows[: self._used]

    @property
    def steps(self) -> np.ndarray:
        return self.rows[:, _STEP]

    @property
    def counts(self) -> np.ndarray:
        return self.rows[:, _COUNT]

    @property
    def means(self) -> np.ndarray:
        means: np.ndarray = self.rows[:, _SUM] / self.counts
        return means

    @property
    def peaks(self) -> np.ndarray:
        return self.rows[:, _PEAK]

    @property
    def varies(self) -> bool:
        return not np.allclose(self.means, self.peaks[0], rtol=1e-6, atol=0)

    def without(self, first: int, last: int) -> "Series":
        """A copy without the spans that hold any of these steps."""
        return Series(self.limit, self.width, self.rows[(self.steps + self.width <= first) | (self.steps > last)])

    def _opens_span(self, step: int) -> bool:
        return not self._used or step // self.width > int(self._rows[self._used - 1, _STEP]) // self.width

    def _widen(self) -> None:
        self.width *= 2
        rows = self.rows
        starts = np.flatnonzero(np.diff(self.steps // self.width, prepend=-1))
        sums, peaks = np.add.reduceat(rows[:, _COUNT:_PEAK], starts), np.maximum.reduceat(self.peaks, starts)
        self._used = len(starts)
        self._rows[: self._used] = np.column_stack([rows[starts, _STEP], sums, peaks])


class Curves:
    """Series by kind and name, such as the RMS of one module's output."""

    SCHEMA = {"rows": torch.Tensor, "series": MapOf(str, MapOf(str, {"spans": int, "width": int}))}

    def __init__(self) -> None:
        self._series: dict[str, dict[str, Series]] = {}

    def add(self, kind: str, name: str, step: int, value: float) -> None:
        named = self._series.setdefault(kind, {})
        if name not in named:
            named[name] = Series(_limit(kind))
        named[name].add(step, value)

    def of(self, kind: str) -> dict[str, Series]:
        """Those with a reading, in the order in which they came."""
        return {name: series for name, series in self._series.get(kind, {}).items() if len(series)}

    def state_dict(self) -> dict[str, Any]:
        # One tensor, since each is a file of its own in a checkpoint and a large model has thousands of series.
        rows = [series.rows for named in self._series.values() for series in named.values()]
        layout = {
            kind: {name: {"spans": len(series), "width": series.width} for name, series in named.items()}
            for kind, named in self._series.items()
        }
        return {"rows": torch.tensor(np.concatenate([np.zeros((0, 4)), *rows])), "series": layout}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._series, rows = {}, state["rows"].cpu().numpy()
        for kind, named in state["series"].items():
            for name, each in named.items():
                own, rows = rows[: each["spans"]], rows[each["spans"] :]
                self._series.setdefault(kind, {})[name] = Series(_limit(kind), each["width"], own)

    @staticmethod
    def check(state: Mapping[str, Any], what: str) -> None:
        """Raise a ValueError unless a state that fits `SCHEMA` can be loaded."""
        layout = [(_limit(kind), each) for kind, named in state["series"].items() for each in named.values()]
        fits = all(0 <= each["spans"] <= limit and each["width"] >= 1 for limit, each in layout)
        if not fits or state["rows"].shape != (sum(each["spans"] for _, each in layout), 4):
            raise damaged(what, "the curves' 'rows' do not fit their 'series'")
        if not (state["rows"][:, _STEP].isfinite() & (state["rows"][:, _COUNT] >= 1)).all():
            raise damaged(what, "one of the curves' 'rows' has no step or no reading")


# The kinds of series. A loss or a rate is named by its optimizer's suffix, and an event by its counter.
LOSS, RATE, EVENT, UPDATE_RATIO = "loss", "learning_rate", "event", "update_ratio"
# The first loss is kept apart, since a wide span would mix it with a blow-up that follows.
FIRST_LOSS = "first_loss"
# The number of classes, if the first loss is a plain cross entropy.
CLASSES = "classes"
# The steps that were applied with a loss of NaN or inf. Each reading is its own step, so a peak is a span's last.
BAD_LOSS = "bad_loss"
ACTIVATION = RMS, LARGEST, ZEROS, GRAD_RMS = "rms", "max", "zero_fraction", "grad_rms"


def _limit(kind: str) -> int:
    """The kinds that have a series for each module or block get fewer spans."""
    return 512 if kind in (LOSS, RATE, EVENT) else 128
