"""Taking stock of a batch: the entries that may have a row for each sample."""

from collections import deque
from collections.abc import Mapping, Sized
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_gradkit.batches import names
from lightning_gradkit.batches.columns import FOREIGN, ITEMS, Column, column_of
from lightning_gradkit.batches.containers import OBJECT, WIDEST, Attribute, container_of, is_service
from lightning_gradkit.batches.errors import UnknownLayoutError
from lightning_gradkit.batches.lists import Holds, is_list, is_plain, is_scalar, judge, look_alike, sizes_as_fields
from lightning_gradkit.batches.trees import DEEPEST, step_text

Path = tuple[Any, ...]
TOO_DEEP = f"the batch is nested more than {DEEPEST} containers deep"


@dataclass(slots=True, eq=False)
class Field:
    """An entry of a batch.

    Attributes:
        parent: The field that holds it.
        size: Its number of rows. For an object, the number of samples that it says it has.
        column: How to take rows from it. None for a scalar, and for a container whose entries are fields too.
        is_plain: Whether it is only numbers and text, and so may be metadata.
        doubt: Why it must not be cut.
    """

    value: Any
    path: Path = ()
    parent: "Field | None" = None
    size: int | None = None
    column: Column | None = None
    is_plain: bool = False
    doubt: str | None = None

    @property
    def name(self) -> str:
        key = self.path[-1] if self.path else ""
        return key.name if type(key) is Attribute else key if isinstance(key, str) else ""

    @property
    def text(self) -> str:
        return "batch" + "".join(map(step_text, self.path))

    @property
    def ancestors(self) -> list["Field"]:
        found, above = [], self.parent
        while above:
            found.append(above)
            above = above.parent
        return found

    @property
    def is_in_object(self) -> bool:
        return any(container_of(up.value) is OBJECT and not isinstance(up.value, Mapping) for up in self.ancestors)


@dataclass
class Inventory:
    """A batch's fields, outer ones first. `cached` are results that an object would compute again."""

    columns: list[Field] = field(default_factory=list)
    containers: list[Field] = field(default_factory=list)
    numbers: list[Field] = field(default_factory=list)
    cached: list[Field] = field(default_factory=list)


class Surveyor:
    """Finds the fields of one loader's batches. What it decides about a list holds for later batches and chunks."""

    def __init__(self, batch_size: int | None, collated: bool, combined: bool) -> None:
        self._batch_size, self._collated, self._combined = batch_size, collated, combined
        self._decided: dict[tuple[Path, type, type], Holds] = {}

    def survey(self, batch: Any) -> Inventory:
        found, seen = Inventory(), set[int]()
        queue, undecided = deque([Field(batch)]), list[Field]()
        while queue or undecided:
            if queue:
                each = queue.popleft()
                holds = self._sort(each, found, seen)
            else:
                each, holds = self._decide(undecided, found)
            if holds is None:
                undecided.append(each)
            elif holds is Holds.FIELDS:
                queue += self._entries(each, found)
        return found

    def _sort(self, each: Field, found: Inventory, seen: set[int]) -> Holds | None:
        """File a field. Returns FIELDS if its entries are to be looked at, and None if that is not yet clear."""
        value = each.value
        if column := column_of(value):
            each.column, each.size = column, column.size(value)
            found.columns.append(each)
        elif type(value) is int or isinstance(value, (Tensor, torch.Size)):
            found.numbers.append(each)
        elif not is_scalar(value) and id(value) not in seen:
            seen.add(id(value))
            if is_list(value):
                return self._sort_list(each, found)
            if container_of(value):
                return Holds.FIELDS
            if _may_hold_samples(value):
                each.column, each.size = FOREIGN, FOREIGN.size(value)
                found.columns.append(each)
        return Holds.SAMPLES

    def _sort_list(self, each: Field, found: Inventory) -> Holds | None:
        items = each.value
        if not items or (self._combined and not each.path):
            return Holds.FIELDS
        if (is_scalar(items[0]) and all(map(is_scalar, items[:64]))) or len(items) > WIDEST:
            return _as_samples(each, found)
        holds = Holds.FIELDS if self._collated else self._decided.get(_key(each))
        if holds is None and not look_alike(items):
            holds = Holds.FIELDS
            self._remember(each, holds)
        return _as_samples(each, found) if holds is Holds.SAMPLES else holds

    def _decide(self, undecided: list[Field], found: Inventory) -> tuple[Field, Holds]:
        """Take the list that is easiest to judge, since it is evidence for the others."""
        each = next((one for one in undecided[:8] if not sizes_as_fields(one.value)), undecided[0])
        undecided.remove(each)
        items, expected = each.value, self._expected(found)
        holds = judge(items, expected, is_root=not each.path)
        if (holds is Holds.EITHER or not expected) and _has_twin(each, found.columns, undecided[:8]):
            holds = Holds.SAMPLES
        elif holds is Holds.SAMPLES and not expected and each.is_in_object and not is_plain(items):
            holds = Holds.EITHER  # It may as well be the children of a tree.
        if holds is Holds.EITHER:
            each.doubt = f"the {len(items)} look-alike entries of {each.text} may be samples, or fields"
        else:
            self._remember(each, holds)
        if holds is not Holds.FIELDS:
            _as_samples(each, found)
        if each.doubt and len(items) not in expected:
            each.size = None
        return each, holds

    def _remember(self, each: Field, holds: Holds) -> None:
        if len(self._decided) < WIDEST:
            self._decided[_key(each)] = holds

    def _expected(self, found: Inventory) -> set[int]:
        sizes = {each.size for each in found.columns + found.containers if each.size and not each.is_plain}
        if self._batch_size and (not sizes or self._batch_size in sizes):
            return {self._batch_size}
        return sizes or {each.size for each in found.columns if each.size and not is_setting(each)}

    def _entries(self, each: Field, found: Inventory) -> list[Field]:
        if len(each.path) >= DEEPEST:
            raise UnknownLayoutError(TOO_DEEP)
        node, kind = each.value, container_of(each.value)
        entries = kind.entries(node) if kind else {}
        each.size = _declared_size(node, len(entries)) if kind is OBJECT else None
        found.containers.append(each)
        below: list[Field] = []
        for key, value in entries.items():
            (found.cached if is_cached(node, key) else below).append(Field(value, (*each.path, key), each))
        return below


def is_cached(node: object, key: object) -> bool:
    """Whether the entry is a `cached_property`'s. `getattr` would run a descriptor that may need an instance."""
    if type(key) is not Attribute:
        return False
    members = (vars(base)[key.name] for base in type(node).__mro__ if key.name in vars(base))
    return isinstance(next(members, None), cached_property)


def is_setting(each: Field) -> bool:
    """Whether names say that it belongs to the whole batch, whatever its length."""
    if type(each.value).__name__ == "Index" and each.name in names.COLUMN_LABELS:
        return True
    return each.name in names.PER_CLASS or (each.is_plain and any(up.name in names.SETTINGS for up in each.ancestors))


def may_be_shared(each: Field) -> bool:
    """Whether names say that it belongs to the whole batch, if it is not as long as the batch."""
    # Rotary position embeddings come as a pair of tensors under one name.
    name = each.name or (each.parent.name if each.parent else "")
    shape = getattr(each.value, "shape", ()) if name in names.BROADCAST else ()
    if each.name in names.CONSTANTS or each.name in names.PER_CLASS or (len(shape) > 1 and each.size == 1):
        return True
    return any(up.name in names.SETTINGS or up.name in names.METADATA for up in (each, *each.ancestors))


def _key(each: Field) -> tuple[Path, type, type]:
    return each.path, type(each.value), type(next((item for item in each.value if item is not None), None))


def _as_samples(each: Field, found: Inventory) -> Holds:
    each.column, each.size, each.is_plain = ITEMS, len(each.value), is_plain(each.value[:2])
    found.columns.append(each)
    return Holds.SAMPLES


def _has_twin(each: Field, decided: list[Field], undecided: list[Field]) -> bool:
    """Whether another list is as long, as detection's targets are beside its images, and so both hold samples."""
    length, as_fields = len(each.value), sizes_as_fields(each.value) or set()
    if any(one.column is ITEMS and one.size == length and not one.is_plain and not one.doubt for one in decided):
        return True
    return any(len(one.value) == length and not as_fields & (sizes_as_fields(one.value) or set()) for one in undecided)


def _may_hold_samples(leaf: Any) -> bool:
    if isinstance(getattr(leaf, "shape", None), tuple):
        return bool(leaf.shape)
    if type(leaf) in (object, range):
        return True
    return not (callable(leaf) or is_service(type(leaf)) or isinstance(leaf, Mapping))


def _declared_size(node: Any, attributes: int) -> int | None:
    """The number of samples that an object says it has. One that acts as a mapping or a tuple counts its fields."""
    try:
        if type(graphs := getattr(node, "num_graphs", None)) is int:
            return graphs
        if isinstance(node, Sized) and not hasattr(type(node), "keys"):
            is_record = len(node) == attributes and hasattr(type(node), "__iter__")
            return None if is_record else len(node)
    except Exception:  # A user's `__len__` may refuse.
        pass
    return None
