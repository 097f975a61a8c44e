"""Walking and copying the nested containers that batches and outputs are made of.

Each container is visited once, so cycles are safe and shared parts cost nothing extra.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from lightning_gradkit.batches.containers import OBJECT, Attribute, Container, Entries, container_of

# Containers that lie deeper than this are left as they are.
DEEPEST = 64

# In `edits`, this removes an attribute.
REMOVED = object()

_FLAT = frozenset({Tensor, str, int, float, bool, type(None)})


@dataclass(slots=True)
class _Branch:
    node: Any
    kind: Container
    entries: Entries


class Tree:
    """The containers that can be reached from `root`, each by its shortest path.

    Args:
        swaps: What stands in for an object, by its `id`, wherever it is met.
        edits: Entries to change in a container, by its `id`.
        closed: The `id`s of containers to treat as leaves.
    """

    def __init__(
        self,
        root: Any,
        swaps: Mapping[int, Any] | None = None,
        edits: Mapping[int, Entries] | None = None,
        closed: Collection[int] = (),
    ) -> None:
        self._swaps, self._edits = swaps or {}, edits or {}
        self._root = self._swaps.get(id(root), root)
        self._branches: dict[int, _Branch] = {}
        level = [self._root]
        for _ in range(DEEPEST):
            opened = [self._open(node) for node in level if id(node) not in closed]
            level = [value for entries in opened for value in entries.values() if type(value) not in _FLAT]
            if not level:
                break
        self.too_deep = any(id(node) not in self._branches and _branch(node) for node in level)

    def _open(self, node: Any) -> Entries:
        branch = None if id(node) in self._branches else _branch(node)
        if branch is None:
            return {}
        if self._swaps or self._edits:
            entries = branch.entries | self._edits.get(id(node), {})
            branch.entries = {key: self._swaps.get(id(v), v) for key, v in entries.items() if v is not REMOVED}
        self._branches[id(node)] = branch
        return branch.entries

    def leaves(self, path: str) -> Iterator[tuple[str, Any]]:
        """Each leaf in the order of writing, with the expression that reaches it."""
        stack, seen = [(path, self._root)], {id(self._root)}
        while stack:
            path, node = stack.pop()
            if id(node) not in self._branches:
                yield path, node
                continue
            branch, below = self._branches[id(node)], []
            wrapper = branch.kind is OBJECT and isinstance(node, Mapping)
            for key, value in branch.entries.items():
                repeated = type(key) is Attribute and key.name in branch.entries  # stored as an item too
                if id(value) in seen or repeated:
                    continue
                if id(value) in self._branches:
                    seen.add(id(value))
                below.append((path if wrapper and isinstance(value, dict) else path + step_text(key), value))
            stack += reversed(below)

    def copy(self, function: Callable[[Any], Any] | None = None) -> Any:
        """Fresh containers that point at each other as the old ones do, with `function` applied to each leaf."""
        blanks = {key: branch.kind.blank(branch.node) for key, branch in self._branches.items()}
        copies = {key: blank for key, blank in blanks.items() if blank is not None}

        def copy_of(node: Any) -> Any:
            if id(node) in self._branches:
                return copies[id(node)]
            return function(node) if function else node

        for key in self._inner_first():
            branch = self._branches[key]
            entries = {name: copy_of(value) for name, value in branch.entries.items()}
            copies[key] = branch.kind.filled(branch.node, blanks[key], entries)
        return copy_of(self._root)

    def _inner_first(self) -> list[int]:
        """An order in which each tuple comes before all that hold it, since a tuple has no blank to point at."""
        mutable = [key for key, branch in self._branches.items() if not _is_immutable(branch.node)]
        waiting = self._branches.keys() - set(mutable)
        order, stack = [], [(key, False) for key in waiting]
        while stack:
            key, ready = stack.pop()
            if ready:
                order.append(key)
            elif key in waiting:
                waiting.remove(key)
                stack.append((key, True))
                stack += [(id(value), False) for value in self._branches[key].entries.values() if id(value) in waiting]
        return order + mutable[::-1]


def _branch(node: Any) -> _Branch | None:
    try:
        kind = container_of(node)
        return _Branch(node, kind, kind.entries(node)) if kind else None
    except Exception:  # A container that can't be read must not end a healthy step.
        return None


def _is_immutable(node: Any) -> bool:
    return isinstance(node, (tuple, MappingProxyType))


def step_text(key: Any) -> str:
    return f".{key.name}" if type(key) is Attribute else f"[{key!r}]"


def children(node: Any) -> Entries | None:
    """A container's entries by key, attribute name or position; None for anything else."""
    branch = _branch(node)
    if branch is None:
        return None
    if branch.kind is OBJECT and isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, (dict, list)):
        return {key: value for key, value in branch.entries.items() if type(key) is not Attribute}
    return {key.name if type(key) is Attribute else key: value for key, value in branch.entries.items()}


def mapped(node: Any, function: Callable[[Any], Any]) -> Any:
    """Fresh containers with `function` applied to each leaf."""
    return Tree(node).copy(function)


def spare_copy(batch: Any) -> Any:
    """The same tensors in fresh containers, safe from `batch.pop(...)` or `batch.x = ...` in `training_step`."""
    if _is_flat(batch):
        return batch if type(batch) is tuple else batch.copy()
    try:
        return Tree(batch).copy()
    except Exception:  # A container that can't be copied must not end a healthy step.
        return batch


def cloned(batch: Any) -> Any:
    """A copy that `training_step` may write into. A leaf that needs a gradient stays, as torch guards it."""

    def clone(leaf: Any) -> Any:
        return leaf.clone() if isinstance(leaf, Tensor) and not (leaf.requires_grad and leaf.is_leaf) else leaf

    with torch.enable_grad():
        return mapped(batch, clone)


def _is_flat(batch: Any) -> bool:
    """A short cut for the commonest batches, since it is taken in every step."""
    values = batch.values() if type(batch) is dict else batch
    return type(batch) in (dict, list, tuple) and _FLAT.issuperset(map(type, values))


def tensors_in(node: Any, path: str = "batch") -> Iterator[tuple[str, Tensor]]:
    """Each tensor, with the expression that reaches it."""
    if _is_flat(node):
        entries = node.items() if type(node) is dict else enumerate(node)
        return ((f"{path}[{key!r}]", value) for key, value in entries if type(value) is Tensor)
    return ((where, leaf) for where, leaf in Tree(node).leaves(path) if isinstance(leaf, Tensor))


def shapes(batch: Any) -> list[str]:
    return [f"{path} {tuple(tensor.shape)}" for path, tensor in tensors_in(batch) if not tensor.is_nested]
