"""How to look inside each kind of container, and how to copy it with other entries.

A copy is made from the container's stored state. Its constructor and its setters are not called,
since they may check, convert or share what they are given.
"""

import copy
import re
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from numbers import Number
from types import MappingProxyType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

# A collection with more entries is a table, such as a vocabulary, and is not looked into.
WIDEST = 10_000

Entries = dict[Any, Any]
T = TypeVar("T")

_VALUES = (type(None), Tensor, np.ndarray, np.generic, Number, str, bytes, Enum, torch.Size, type, nn.Module)
_SERVICE = re.compile(r"(Dataset|DataLoader|DataModule|Sampler|Tokenizer|Processor|Vocab|Trainer|Logger)(Fast|Base)?$")
_CLOSED_PACKAGES = frozenset(
    {"torch", "lightning", "pytorch_lightning", "numpy", "scipy", "pandas", "polars", "pyarrow", "PIL", "omegaconf"}
)
_OPEN_CLASSES = frozenset({"SimpleNamespace", "Namespace", "UserDict", "UserList", "ChainMap"})


@dataclass(frozen=True, slots=True)
class Attribute:
    """The key of an entry that is reached with a dot, and not with brackets."""

    name: str


class Container(Protocol):
    def entries(self, node: Any) -> Entries:
        """All that `node` stores."""

    def blank(self, node: Any) -> Any:
        """A copy that is yet to be filled, so that a cycle can point at it. None if the type is immutable."""

    def filled(self, node: Any, blank: Any, entries: Entries) -> Any:
        """The finished copy of `node`."""


class PlainObject:
    """Dataclasses, classes with `__slots__`, and wrappers such as `UserDict`."""

    def entries(self, node: Any) -> Entries:
        state = getattr(node, "__dict__", {}) if type(node).__dictoffset__ else {}
        found = {} if state is node else {Attribute(name): value for name, value in state.items()}
        for name, slot in _slots(type(node)).items():
            with suppress(AttributeError):
                found[Attribute(name)] = slot.__get__(node)
        return found

    def blank(self, node: Any) -> Any:
        return _built_in_base(type(node)).__new__(type(node))

    def filled(self, node: Any, blank: Any, entries: Entries) -> Any:
        slots = _slots(type(node))
        for key, value in entries.items():
            if type(key) is Attribute and key.name in slots:
                slots[key.name].__set__(blank, value)
            elif type(key) is Attribute:
                vars(blank)[key.name] = value
        return blank


class Dict(PlainObject):
    def entries(self, node: Any) -> Entries:
        return node if type(node) is dict else dict(_built_in_base(type(node)).items(node)) | super().entries(node)

    def filled(self, node: Any, blank: Any, entries: Entries) -> Any:
        store = _built_in_base(type(node)).__setitem__
        for key, value in entries.items():
            if type(key) is not Attribute:
                store(blank, key, value)
        if type(node).__dictoffset__ and vars(node) is node:  # the usual way to give a dict attribute access
            object.__setattr__(blank, "__dict__", blank)
        return super().filled(node, blank, entries)


class List(PlainObject):
    def entries(self, node: Any) -> Entries:
        return dict(enumerate(node)) | super().entries(node)

    def blank(self, node: Any) -> Any:
        return deque(maxlen=node.maxlen) if type(node) is deque else super().blank(node)

    def filled(self, node: Any, blank: Any, entries: Entries) -> Any:
        _built_in_base(type(node)).extend(blank, (v for key, v in entries.items() if type(key) is not Attribute))
        return super().filled(node, blank, entries)


class Tuple:
    def entries(self, node: Any) -> Entries:
        keys = map(Attribute, node._fields) if hasattr(type(node), "_fields") else range(tuple.__len__(node))
        return dict(zip(keys, tuple.__iter__(node), strict=True))

    def blank(self, node: Any) -> None:
        return None

    def filled(self, node: Any, blank: None, entries: Entries) -> Any:
        if hasattr(type(node), "n_fields"):  # built in C, as the result of `torch.max` is
            return type(node)(entries.values())
        clone = tuple.__new__(type(node), entries.values())
        if type(node).__dictoffset__:
            vars(clone).update(vars(node))
        return clone


class ReadOnlyDict(Tuple):
    def entries(self, node: Any) -> Entries:
        return dict(node)

    def filled(self, node: Any, blank: None, entries: Entries) -> Any:
        return MappingProxyType(entries)


class Set:
    def entries(self, node: Any) -> Entries:
        return {}

    def blank(self, node: Any) -> Any:
        return set(node)

    def filled(self, node: Any, blank: Any, entries: Entries) -> Any:
        return blank


class TensorDict:
    """TensorDict and tensorclass. A lazy stack is read by its members, since its `items` would stack them."""

    def entries(self, node: Any) -> Entries:
        return dict(enumerate(node.tensordicts) if "tensordicts" in vars(node) else node.items())

    def blank(self, node: Any) -> Any:
        return node.clone(False)

    def filled(self, node: Any, blank: Any, entries: Entries) -> Any:
        put = blank.tensordicts.__setitem__ if "tensordicts" in vars(node) else blank.set
        held = self.entries(node)
        for key, value in entries.items():
            if value is not held.get(key):
                put(key, value)
        return blank


class Graph:
    """PyTorch Geometric's `Data` and `HeteroData`, which keep their attributes in one store for each type."""

    def entries(self, node: Any) -> Entries:
        return {
            Attribute(name) if store._key is None else (store._key, name): value
            for store in node.stores
            for name, value in store.items()
        }

    def blank(self, node: Any) -> Any:
        return copy.copy(node)

    def filled(self, node: Any, blank: Any, entries: Entries) -> Any:
        stores = {store._key: store for store in blank.stores}
        for key, value in entries.items():
            store, name = (None, key.name) if type(key) is Attribute else key
            stores[store][name] = value
        return blank


OBJECT, DICT, LIST, TUPLE, TENSOR_DICT, GRAPH = PlainObject(), Dict(), List(), Tuple(), TensorDict(), Graph()
_EXACT: dict[type, Container] = {deque: LIST, set: Set(), MappingProxyType: ReadOnlyDict()}


def _once_per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return lru_cache(maxsize=1024)(function)


def container_of(node: Any) -> Container | None:
    """None for a leaf: a value, a table, or something that serves the batch and is no part of it."""
    kind = container_for(type(node))
    if kind is OBJECT and callable(node):
        # A transform or a tokenizer is callable, but so is the odd batch.
        return kind if any(map(_is_data, OBJECT.entries(node).values())) else None
    return None if kind in (DICT, LIST, TUPLE) and len(node) > WIDEST else kind


@_once_per_class
def container_for(cls: type) -> Container | None:
    if issubclass(cls, _VALUES):
        return None
    if hasattr(cls, "stores_as") and hasattr(cls, "__cat_dim__"):
        return GRAPH
    if hasattr(cls, "batch_dims") and hasattr(cls, "to_tensordict"):
        return TENSOR_DICT
    built_in: list[tuple[type, Container]] = [(dict, DICT), (list, LIST), (tuple, TUPLE)]
    kind = _EXACT.get(cls) or next((kind for base, kind in built_in if issubclass(cls, base)), None)
    # The copy of an object with a finalizer would close the files that it shares with the original.
    if kind or is_service(cls) or hasattr(cls, "__del__") or not (cls.__dictoffset__ or _slots(cls)):
        return kind
    try:
        _built_in_base(cls).__new__(cls)
    except TypeError:  # part of its state lives in C
        return None
    return OBJECT


@_once_per_class
def is_service(cls: type) -> bool:
    """Whether objects of this class are tools or library values, such as a data set, a tokenizer or a path."""
    if any(_SERVICE.search(base.__name__) for base in cls.__mro__) or issubclass(cls, (nn.Module, ModuleType)):
        return True
    if cls.__name__ in _OPEN_CLASSES or issubclass(cls, Distribution):
        return False
    package = cls.__module__.partition(".")[0]
    # A class that is made by `exec`, `ABCMeta` or `make_dataclass` claims to come from one of these.
    if package in ("builtins", "abc", "types"):
        return getattr(sys.modules[package], cls.__name__, None) is cls
    return package in sys.stdlib_module_names or package in _CLOSED_PACKAGES


def _is_data(value: Any) -> bool:
    return isinstance(next(iter(value.values()), None) if type(value) is dict else value, Tensor)


@_once_per_class
def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    return {name: slot for name, slot in members.items() if type(slot) is MemberDescriptorType and name[:2] != "__"}


@_once_per_class
def _built_in_base(cls: type) -> Any:
    bases = (OrderedDict, defaultdict, dict, list, deque, SimpleNamespace, object)
    return next(base for base in cls.__mro__ if base in bases)
