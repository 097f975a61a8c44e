"""Telling a run that has diverged from one with a fault in a module."""

# A gradient norm this many times the run's first, and this large, is taken for a divergence.
FACTOR = 1e4


class NormGrowth:
    """A diverged run overflows in some module at last, but that module is not the cause."""

    def __init__(self) -> None:
        self._first: dict[int, float] = {}
        self._latest: dict[int, float] = {}

    def observe(self, optimizer_index: int, norm: float) -> None:
        """The norm of a finite gradient."""
        self._first[optimizer_index] = self._first.get(optimizer_index) or norm
        self._latest[optimizer_index] = norm

    def hint(self) -> str:
        """A sentence for the message about a bad step, or nothing."""
        for index, latest in self._latest.items():
            if latest >= FACTOR * max(first := self._first[index], 1.0):
                return (
                    f" The gradient norm had grown from {first:.3g} to {latest:.3g} by then, so the run has probably "
                    "diverged, and its weights are spoiled. Lower the learning rate."
                )
        return ""
