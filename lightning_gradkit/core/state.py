"""What the engine carries from one run to the next, in memory or through a checkpoint."""

import math
from collections.abc import Mapping
from typing import Any

from lightning_gradkit.core.stats import RunStats
from lightning_gradkit.utils.versions import NUMBER, MapOf, check_state, damaged, with_version

CHECKPOINT_KEY = "lightning_gradkit"


class RunState:
    """The run's statistics, and where its accumulation window stood.

    Attributes:
        stats: The statistics.
        window: The accumulator's `state_dict`, as of the latest checkpoint or the end of the latest run.
    """

    def __init__(self) -> None:
        self.stats = RunStats()
        self.window: dict[str, float] = {}

    def keep_window(self, window: Mapping[str, float]) -> None:
        self.window = dict(window)

    def lose_open_batches(self) -> int:
        """Count the batches that will never reach a step, because gradients outlive neither a run nor a checkpoint."""
        lost = int(self.window.pop("batches", 0))
        self.stats.count("lost_batches", lost)
        return lost

    def state_dict(self) -> dict[str, Any]:
        return with_version(**self.stats.state_dict(), window=dict(self.window))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        schema = {**RunStats.SCHEMA, "window": MapOf(str, NUMBER)}
        check_state(state, schema, what := f"The checkpoint's {CHECKPOINT_KEY!r} state")
        for key, value in state["window"].items():
            if not 0 <= value < math.inf:
                raise damaged(what, f"['window'][{key!r}] can't be {value}")
        self.stats.load_state_dict(state)
        self.window = dict(state["window"])
