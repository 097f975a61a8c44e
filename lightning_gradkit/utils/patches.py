"""Changes to other people's objects that can all be undone."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

_ABSENT = object()


class Patches(ExitStack):
    """Closing it, or leaving its `with` block, restores every attribute."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        self.callback(self._restore, owner, name, vars(owner).get(name, _ABSENT))
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Route calls to a method through `wrapper`, which gets the original as its first argument."""
        self.set(owner, name, partial(wrapper, getattr(owner, name)))

    @staticmethod
    def _restore(owner: Any, name: str, previous: Any) -> None:
        if previous is not _ABSENT:
            setattr(owner, name, previous)
        elif name in vars(owner):
            delattr(owner, name)
