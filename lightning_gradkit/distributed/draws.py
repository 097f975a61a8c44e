"""Keeping generators that the ranks share in step, after a pass that each has left at another point."""

import zlib
from typing import Any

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
        digests = {name: _digest(state) for name, state in self._before.as_plain().items()}
        now = self._randomness.state().as_plain()
        told = self._control.gather((digests, now if self._control.rank == source else {}))
        shared = {name: told[source][1][name] for name in now if all(each[name] == digests[name] for each, _ in told)}
        RandomState.from_plain(now | shared, self._randomness.accelerators).restore()


def _digest(state: Any) -> int:
    return zlib.crc32(repr(state.tolist() if isinstance(state, Tensor) else state).encode())
