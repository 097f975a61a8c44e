"""Catching collective calls in code that one rank runs alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from lightning_gradkit.distributed.interception import interceptor


class CollectiveBan:
    """Turns a collective call into an error, where another rank might never make the matching call."""

    def __init__(self, world_size: int) -> None:
        self._is_alone = world_size == 1

    @contextmanager
    def enforced(self, message: str) -> Iterator[None]:
        """Other threads and signal handlers stay free."""

        def refuse(*_: object) -> NoReturn:
            raise RuntimeError(message)

        if self._is_alone:
            yield
            return
        with interceptor.installed(), interceptor.listening(refuse):
            yield
