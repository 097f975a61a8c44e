"""Changes to other people's objects that can all be undone."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from torch import nn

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


class _Hook(partial[Any]):
    """In a pickle or a copy of its module it does nothing. `copied` is told of each deep copy."""

    copied: Callable[[dict[int, Any]], object]

    def __reduce__(self) -> tuple[Any, ...]:
        return _identity, (_do_nothing,)

    def __deepcopy__(self, memo: dict[int, Any]) -> object:
        self.copied(memo)
        return _do_nothing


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

    def hook_forward(self, module: nn.Module, function: Callable[..., object]) -> None:
        """Add a forward hook. Closing also takes it off any copy that is made of the module until then."""
        hook = _Hook(function)
        key = self.enter_context(module.register_forward_hook(hook)).id
        hook.copied = lambda memo: self.callback(memo.get(id(module._forward_hooks), {}).pop, key, None)

    @staticmethod
    def _restore(owner: object, name: str, previous: object) -> None:
        if previous is not _ABSENT:
            setattr(owner, name, previous)
        elif name in vars(owner):
            delattr(owner, name)
