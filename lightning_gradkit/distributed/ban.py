"""Catching collective calls in code that one rank runs alone."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist

from lightning_gradkit.utils.patches import Patches

_COLLECTIVE = re.compile(r"_?(all_?gather|allreduce|all_?to_?all|broadcast|barrier|gather|reduce|scatter|send|recv)")


class CollectiveBan:
    """Turns a collective call into an error, where another rank might never make the matching call."""

    def __init__(self, world_size: int, patches: Patches) -> None:
        self._patches = patches
        self._needs_patch = world_size > 1
        self._local = threading.local()

    @contextmanager
    def enforced(self, message: str) -> Iterator[None]:
        """In this thread, until the block ends."""
        if self._needs_patch:
            self._needs_patch = False
            for name in filter(_COLLECTIVE.match, list(vars(dist.ProcessGroup))):
                self._patches.set(dist.ProcessGroup, name, self._guarded(getattr(dist.ProcessGroup, name)))
        previous, self._local.message = getattr(self._local, "message", None), message
        try:
            yield
        finally:
            self._local.message = previous

    def _guarded(self, method: Callable[..., object]) -> Callable[..., object]:
        def guarded(*args: object, **kwargs: object) -> object:
            if message := getattr(self._local, "message", None):
                raise RuntimeError(message)
            return method(*args, **kwargs)

        return guarded
