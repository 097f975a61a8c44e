"""What the guard keeps in checkpoints."""

from collections.abc import Mapping
from typing import Any

from lightning_gradkit.ops.spikes import SpikeDetector
from lightning_gradkit.utils.versions import NUMBER, MapOf, check_state, damaged


class GuardMemory:
    """What checkpoints keep of the guard, for each optimizer: its skips in a row, and its latest norms."""

    def __init__(self) -> None:
        self._in_a_row: dict[int, int] = {}
        self._detectors: dict[int, SpikeDetector] = {}

    @property
    def longest_streak(self) -> int:
        return max(self._in_a_row.values(), default=0)

    def count_skip(self, optimizer: int) -> None:
        self._in_a_row[optimizer] = self._in_a_row.get(optimizer, 0) + 1

    def end_streak(self, optimizer: int) -> None:
        self._in_a_row.pop(optimizer, None)

    def forgive(self, limit: int) -> None:
        """A run that was stopped at the limit gets a fresh allowance."""
        self._in_a_row = {key: skips for key, skips in self._in_a_row.items() if skips < limit}

    def detector(self, optimizer: int) -> SpikeDetector:
        return self._detectors.setdefault(optimizer, SpikeDetector())

    def state_dict(self) -> dict[str, Any]:
        spikes = {key: [list(found.norms), list(found.spikes)] for key, found in self._detectors.items()}
        return {"in_a_row": dict(self._in_a_row), "spikes": spikes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._in_a_row = dict(state["in_a_row"])
        self._detectors = {key: SpikeDetector(*lists) for key, lists in state["spikes"].items()}

    @staticmethod
    def check(state: Mapping[str, Any], what: str) -> None:
        check_state(state, {"in_a_row": MapOf(int, int), "spikes": MapOf(int, [[NUMBER]])}, what)
        if any(len(lists) != 2 for lists in state["spikes"].values()):
            raise damaged(what, "an entry of ['spikes'] is not a pair of lists")
