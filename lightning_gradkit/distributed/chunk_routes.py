"""Stopping a run in which `ChunkedForward`'s chunks take different ways through FSDP's units on each rank."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from lightning_gradkit.distributed.routes import Routes

T = TypeVar("T")

# A prime whose remainders are exact in fp32, which is all that some devices have.
_MODULUS = 16_777_213


class ChunkRoutes:
    """Compares the ranks' ways after each call of a submodule and after each backward pass.

    Ways of different lengths would hang before that. So in a run's first step, each place is compared beforehand.

    Args:
        name: The submodule's.
        routes: Through the units inside it.
        largest: The element-wise maximum over the ranks that call it together.
        is_first_step: Must answer alike on all of them.
    """

    def __init__(
        self,
        name: str,
        routes: Routes,
        largest: Callable[[Sequence[float]], list[float]],
        is_first_step: Callable[[], bool],
    ) -> None:
        self._name, self._routes, self._largest, self._is_first_step = name, routes, largest, is_first_step
        self._digest = 0

    def begin(self) -> None:
        """The pass before may have been abandoned, on each rank at another place."""
        self._digest = 0

    def call(self, run: Callable[..., T], *arguments: object) -> T:
        self.begin()
        with self._routes.through_units(self.visit):
            output = run(*arguments)
        self._compare()
        return output

    def visit(self, place: int) -> None:
        self._digest = (self._digest * 65_599 + place) % _MODULUS
        if self._is_first_step():
            self._compare()

    def after_backward(self) -> None:
        if self._routes.groups:
            self._compare()

    def _compare(self) -> None:
        digest, self._digest = self._digest, 0
        if self._largest([digest, -digest]) != [digest, -digest]:
            raise RuntimeError(
                f"ChunkedForward stops the run: the chunks of `{self._name}` use different layers on each rank, as "
                "routed rows do, and FSDP would pair one layer's weights or gradients with another's. Call every "
                "layer in every chunk, even with no rows, or name only submodules that have no FSDP unit inside them."
            )
