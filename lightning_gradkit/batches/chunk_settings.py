"""Putting a submodule back as a call found it, while backward computes that call again."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import is_
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from lightning_gradkit.batches.trees import mapped
from lightning_gradkit.model.attributes import MOST_ENTRIES, TORCHS_OWN
from lightning_gradkit.model.buffers import all_modules
from lightning_gradkit.utils.classes import is_a

_HOOKS = {name for name in TORCHS_OWN if name.startswith("_forward_")}
_IGNORED = TORCHS_OWN - {"training", "_parameters", "_buffers", "_modules", *_HOOKS}
_ABSENT = object()
_MAPPINGS, _CONTAINERS = (dict, OrderedDict), frozenset({dict, OrderedDict, list, set})


class _Contents(tuple[Any, ...]):
    """A container's type and then its members, which later writes into the container don't reach."""


_EMPTY: dict[type, _Contents] = {kind: _Contents([kind]) for kind in _CONTAINERS}


class Settings:
    """What the attributes of a submodule's modules are bound to, their hooks, and which parameters are frozen.

    It is made before a call, and copies no tensor.

    Args:
        module: The submodule.
        is_sharded: Whether the model uses FSDP, which binds other tensors for backward. Those are then left alone.
        waiting: Those of the submodule's calls that backward may still compute again.
    """

    def __init__(self, module: nn.Module, is_sharded: bool, waiting: "WeakSet[Settings]") -> None:
        modules = [each for each in all_modules(module) if not (is_sharded and is_a(each, "FullyShardedDataParallel"))]
        self._is_sharded, self._waiting = is_sharded, waiting
        self._found = [(vars(each), _read(vars(each)), set[str]()) for each in modules]
        parameters = () if is_sharded else (each for m in modules for each in m._parameters.values())
        self._trainable = [(each, each.requires_grad) for each in parameters if each is not None]
        self._has_ended = False

    def end_call(self) -> None:
        """What the call itself has changed, such as a cache, is no setting."""
        for attributes, saved, own in self._found:
            own.update(_changed(attributes, saved))
            for name in own:
                saved.pop(name, None)
            saved.update({name: _without_graph(value) for name, value in saved.items() if _has_graph(value)})
        changed = {id(attributes): own for attributes, _, own in self._found if own}
        for earlier in self._waiting if changed else ():
            earlier._share(changed)
        self._waiting.add(self)
        self._has_ended = True

    def _share(self, changed: dict[int, set[str]]) -> None:
        """A later call has rebuilt the same cache, and more of its key. Half a key must not go back."""
        for attributes, _, own in self._found:
            if own & (later := changed.get(id(attributes), set())):
                own |= later

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as undo:
            for attributes, saved, own in self._found if self._has_ended else ():
                for name in _changed(attributes, saved):
                    now, then = attributes.get(name, _ABSENT), _value(saved.get(name, _ABSENT))
                    if name not in own and not self._is_fsdps(name, now, then):
                        undo.callback(_bind, attributes, name, now)
                        _bind(attributes, name, then)
            for parameter, was_trainable in self._trainable:
                if parameter.requires_grad != was_trainable:
                    undo.callback(parameter.requires_grad_, not was_trainable)
                    parameter.requires_grad_(was_trainable)
            yield

    def _is_fsdps(self, name: str, *values: object) -> bool:
        return self._is_sharded and (name == "_parameters" or any(isinstance(each, Tensor) for each in values))


def _read(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _contents(value) if type(value) in _CONTAINERS else value
        for name, value in attributes.items()
        if name not in _IGNORED
    }


def _contents(container: Any) -> object:
    if not container:
        return _EMPTY[type(container)]
    if len(container) > MOST_ENTRIES:
        return container
    return _Contents([type(container), *container, *(container.values() if type(container) in _MAPPINGS else ())])


def _has_graph(value: object, depth: int = 3) -> bool:
    if isinstance(value, Tensor):
        return value.grad_fn is not None
    if not (depth and isinstance(value, (tuple, list, dict))) or len(value) > 2 * MOST_ENTRIES + 1:
        return False
    return any(_has_graph(each, depth - 1) for each in (value.values() if isinstance(value, dict) else value))


def _without_graph(saved: object) -> object:
    """An earlier call's graph holds that call's settings, and so on back. Backward's pass needs only the values."""
    if type(saved) is _Contents:
        return _Contents(map(_without_graph, saved))
    if not _has_graph(saved):
        return saved
    return mapped(saved, lambda each: each.detach().requires_grad_() if _has_graph(each, 0) else each)


def _value(saved: object) -> object:
    if type(saved) is not _Contents:
        return saved
    kind, *members = saved
    half = len(members) // 2
    return kind(zip(members[:half], members[half:], strict=True) if kind in _MAPPINGS else members)


def _changed(attributes: dict[str, Any], saved: dict[str, Any]) -> list[str]:
    now = _read(attributes)
    rebound = [
        name
        for name, value in now.items()
        if (then := saved.get(name, _ABSENT)) is not value and not _have_the_same_members(then, value)
    ]
    return [*rebound, *saved.keys() - now.keys()]


def _have_the_same_members(one: Any, other: Any) -> bool:
    return type(one) is type(other) is _Contents and len(one) == len(other) and all(map(is_, one, other))


def _bind(attributes: dict[str, Any], name: str, value: object) -> None:
    if value is _ABSENT:
        attributes.pop(name, None)
    else:
        attributes[name] = value
