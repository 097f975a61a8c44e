"""Keeping generators that the ranks share in step, after a pass that each has left at another point."""

import sys
import zlib
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.distributed.lockstep import Abandoned
from lightning_gradkit.model.randomness import Randomness, RandomState


class SharedDraws:
    """Ranks with one seed draw the same layers to skip, or the same task, and would from then on wait for each other.

    They go on from the state of the rank that failed. Going back would draw again what may have caused the failure.
    """

    def __init__(self, model: nn.Module, control: ControlGroup) -> None:
        self._randomness, self._control = Randomness(model), control
        self._before: RandomState | None = None

    def before_pass(self) -> None:
        self._before = self._randomness.state()

    def realign(self, abandoned: Abandoned) -> None:
        """Every rank must call this. A generator in which the ranks differed before the pass stays as it is."""
        assert self._before is not None
        source = abandoned.outcomes.index(max(abandoned.outcomes))
        digests = {name: _digest(state) for name, state in self._before.by_name().items()}
        now = self._randomness.state()
        told = self._control.gather((digests, now.by_name() if self._control.rank == source else {}))
        shared = {name for name in digests if all(theirs.get(name) == digests[name] for theirs, _ in told)}
        now.changed({name: state for name, state in told[source][1].items() if name in shared}).restore()


def _digest(state: Any) -> int:
    with np.printoptions(threshold=sys.maxsize):
        return zlib.crc32(repr(state.tolist() if isinstance(state, Tensor) else state).encode())
