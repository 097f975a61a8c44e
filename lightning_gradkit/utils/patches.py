"""Changes to other people's objects that can all be undone."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

_ABSENT = object()


def _identity(value: T) -> T:
    return value


class _Wrapper(partial[Any]):
    """Pickles and copies as the method that it wraps, so that a patched object can still go to a worker process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _identity, (self.args[-1],)


class Patches(ExitStack):
    """Closing it, or leaving its `with` block, restores every attribute."""

    def set(self, owner: object, name: str, value: object) -> None:
        self.callback(self._restore, owner, name, vars(owner).get(name, _ABSENT))
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., object]) -> None:
        """Route calls to a method through `wrapper`, which gets the original as its first argument."""
        self.set(owner, name, _Wrapper(wrapper, getattr(owner, name)))

    @staticmethod
    def _restore(owner: object, name: str, previous: object) -> None:
        if previous is not _ABSENT:
            setattr(owner, name, previous)
        elif name in vars(owner):
            delattr(owner, name)
