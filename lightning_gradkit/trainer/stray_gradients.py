"""Keeping what `training_step` itself does to `.grad` out of the window's sum.

An adversarial step calls `backward()` for the gradient of its input, and often `zero_grad()` after it. Lightning clears
`.grad` after a step's first `training_step`, so that does no harm until a step has a second one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter
from typing import Protocol

from torch import Tensor

from lightning_gradkit.core.backend import Progress
from lightning_gradkit.ops.graph import FinishWatch, gradients_aside
from lightning_gradkit.utils.messages import warn


class Shield(Protocol):
    def around(self, *, is_chunk: bool, opens_window: bool) -> AbstractContextManager[None]:
        """The context for one call of `training_step`."""


class ChunkShield:
    """A whole batch goes as it does in stock Lightning."""

    def __init__(self, parameters: Callable[[], Sequence[Tensor]]) -> None:
        self._parameters = parameters

    def around(self, *, is_chunk: bool, opens_window: bool) -> AbstractContextManager[None]:
        return gradients_aside(self._parameters()) if is_chunk else nullcontext()


class WindowShield:
    """Shields whole batches too, once one is seen to need it. Any other `training_step` can still read `.grad`."""

    def __init__(self, parameters: Callable[[], Sequence[Tensor]], progress: Progress) -> None:
        self._parameters, self._progress = parameters, progress
        self._is_needed, self._is_first = False, True

    def around(self, *, is_chunk: bool, opens_window: bool) -> AbstractContextManager[None]:
        if is_chunk or self._is_needed:
            return gradients_aside(self._parameters())
        return nullcontext() if opens_window and not self._progress.accumulating else self._watching(opens_window)

    @contextmanager
    def _watching(self, opens_window: bool) -> Iterator[None]:
        parameters, watch = self._parameters(), FinishWatch()
        before = list(map(attrgetter("grad"), parameters))
        present = [gradient for gradient in before if gradient is not None]
        versions = list(map(attrgetter("_version"), present))
        if self._is_first:  # there is no gradient yet in which a change could show
            watch.watch(parameters)
        try:
            yield
        finally:
            was_written = versions != list(map(attrgetter("_version"), present))
            pairs = zip(parameters, before, strict=True)
            replaced = [(p, old) for p, old in pairs if p.grad is not old and not _is_in_a_bucket(p.grad)]
            self._is_needed, self._is_first = bool(watch.finished or replaced) or was_written, False
            watch.close()
            for parameter, gradient in replaced:
                parameter.grad = gradient
        if was_written and not opens_window:
            warn(
                "`training_step` has written into `.grad` in mid-window, as `backward()` does, so this one step's "
                "gradient is not that of its batches. From here on such writes are left out. To take a gradient "
                "inside `training_step`, use `torch.autograd.grad`."
            )


def _is_in_a_bucket(gradient: Tensor | None) -> bool:
    """When DDP builds its buckets anew, it moves each gradient into a view of them."""
    return gradient is not None and gradient._base is not None
