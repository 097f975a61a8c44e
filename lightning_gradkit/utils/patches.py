"""Changes to other people's objects that can all be undone."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

_ABSENT = object()


def _identity(value: T) -> T:
    return value


def _do_nothing(*_: object) -> None:
    pass


class _Wrapper(partial[Any]):
    """Pickles and copies as what it wraps, so that a patched object can still go to a worker process."""

    recipe: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.recipe


class Hook(partial[Any]):
    """A `partial` for a hook on a module. In a pickle or a copy of that module it does nothing."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _identity, (_do_nothing,)


class Patches(ExitStack):
    """Closing it, or leaving its `with` block, restores every attribute."""

    def set(self, owner: object, name: str, value: object) -> None:
        self.callback(self._restore, owner, name, vars(owner).get(name, _ABSENT))
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., object]) -> None:
        """Route calls to a method through `wrapper`, which gets the original as its first argument."""
        wrapped = _Wrapper(wrapper, original := getattr(owner, name))
        # A copy's attributes are set last, so until then `getattr` finds the method of its class.
        wrapped.recipe = (_identity, (original,)) if name in vars(owner) else (getattr, (owner, name))
        self.set(owner, name, wrapped)

    @staticmethod
    def _restore(owner: object, name: str, previous: object) -> None:
        if previous is not _ABSENT:
            setattr(owner, name, previous)
        elif name in vars(owner):
            delattr(owner, name)
