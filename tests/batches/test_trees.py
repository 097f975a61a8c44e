import copy
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import make_dataclass
from itertools import pairwise
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_gradkit.batches.trees import DEEPEST, children, mapped, shapes, spare_copy, tensors_in
from lightning_gradkit.diagnosis.packing import pack, unpack
from tests.batches.collation import (
    COLLATE,
    TOOLS,
    AttributeDict,
    Columns,
    Hostile,
    Plain,
    Slotted,
    cyclic,
    described,
    make_samples,
    nested,
)

X = torch.ones(4, 2)


class Demanding(list):
    def __init__(self, first, second):
        super().__init__([first, second])


class Callable(Plain):
    def __call__(self):
        return self.x


@pytest.mark.parametrize("kind", COLLATE)
def test_a_spare_copy_has_the_same_tensors_in_fresh_containers(kind):
    batch = COLLATE[kind](Columns(make_samples(3)))
    spare, ours, theirs = spare_copy(batch), [], []
    assert described(spare, ours) == described(batch, theirs)
    assert not set(ours) & set(theirs)
    assert [(path, id(t)) for path, t in tensors_in(spare)] == [(path, id(t)) for path, t in tensors_in(batch)]


@pytest.mark.parametrize(
    ("batch", "path"),
    [
        ({"x": X, "n": 1}, "batch['x']"),
        ([None, (X,)], "batch[1][0]"),
        (namedtuple("One", "x")(X), "batch.x"),
        (make_dataclass("Made", ["x"], frozen=True, slots=True)(X), "batch.x"),
        (SimpleNamespace(inner=Slotted(X, None)), "batch.inner.x"),
        (UserDict(x=X), "batch['x']"),
        (OrderedDict(x=X), "batch['x']"),
        (defaultdict(list, x=X), "batch['x']"),
        (AttributeDict(x=X), "batch['x']"),
        (MappingProxyType({"x": X}), "batch['x']"),
        (deque([X], maxlen=3), "batch[0]"),
        (Demanding(None, X), "batch[1]"),
        (Callable(x=X), "batch.x"),
        (torch.return_types.max([X, None]), "batch[0]"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_container_is_seen_into_and_keeps_its_type(batch, path):
    assert shapes(batch) == [f"{path} (4, 2)"]
    doubled = mapped(batch, lambda leaf: 2 * leaf if leaf is X else leaf)
    assert type(doubled) is type(batch)
    assert torch.equal(eval(path, {"batch": doubled}), 2 * X)
    assert eval(path) is X
    assert children(doubled).keys() == children(batch).keys()


def test_a_copy_behaves_as_its_original():
    assert spare_copy(defaultdict(list, x=X))["new"] == []
    spare = spare_copy(AttributeDict(x=X))
    spare.x = 1
    assert spare["x"] == 1
    tags = {"a"}
    spare_copy({"tags": tags})["tags"].clear()
    assert tags == {"a"}


def test_tools_are_neither_copied_nor_searched():
    class Tokenizer:
        def __init__(self):
            self.table = X

    class Handle(Plain):
        def __del__(self):
            closed.append(self)

    closed = []
    tools = {**TOOLS, "tokenizer": Tokenizer(), "handle": Handle(x=X), "closure": lambda: X, "model": nn.Linear(1, 1)}
    spare = spare_copy(Plain(x=X, **tools))
    assert all(getattr(spare, name) is tool for name, tool in tools.items())
    assert shapes(spare) == ["batch.x (4, 2)"]
    del spare
    assert not closed


def test_cycles_are_copied_as_cycles():
    batch = cyclic(X, X)
    batch["ring"] = ([],)
    batch["ring"][0].append(batch["ring"])
    spare = spare_copy(batch)
    assert spare["root"] is not batch["root"]
    assert all(child.parent is spare["root"] and child.batch is spare for child in spare["root"].children)
    assert spare["ring"][0][0] is spare["ring"] is not batch["ring"]
    assert [path for path, _ in tensors_in(batch)] == ["batch['x']", "batch['y']"]


@pytest.mark.parametrize("wrap", [lambda n: [n, n], lambda n: (n, n), lambda n: Plain(a=n, b=n)])
def test_shared_parts_are_visited_once(wrap):
    batch, visits = nested([X], 50, wrap), []
    mapped(batch, visits.append)
    assert len(visits) == len(shapes(batch)) == 1
    assert len(shapes(unpack(pack(nested([X], 25, wrap)), X.device))) == 1


def test_samples_that_link_to_the_next_are_not_too_deep():
    samples = [Plain(x=X) for _ in range(10 * DEEPEST)]
    for sample, following in pairwise(samples):
        sample.next = following
    spare = spare_copy(samples)
    assert spare[-2].next is spare[-1] is not samples[-1]
    assert len(shapes(samples)) == len(samples)


@pytest.mark.parametrize("wrap", [lambda n: [n], lambda n: (n,), lambda n: Plain(a=n)])
def test_the_helpers_stop_at_the_stated_depth(wrap):
    batch = {"x": X, "deep": nested(X, 5000, wrap)}
    assert shapes(spare_copy(batch)) == ["batch['x'] (4, 2)"]
    assert len(shapes(nested(X, DEEPEST, wrap))) == 1
    assert torch.equal(unpack(pack(batch), X.device)["x"], X)


def test_an_awkward_object_does_not_raise():
    class Unreadable(dict):
        def __len__(self):
            raise RuntimeError

    batch = {"x": X, "odd": [Hostile(a=1), Unreadable(), iter([]), copy]}
    spare = spare_copy(batch)
    assert spare is not batch
    assert shapes(spare) == ["batch['x'] (4, 2)"]


def test_a_batch_with_parent_pointers_can_be_saved(tmp_path):
    torch.save(pack(cyclic(X, 2 * X)), tmp_path / "batch.pt")
    batch = unpack(torch.load(tmp_path / "batch.pt", weights_only=True), X.device)
    assert torch.equal(batch["y"], 2 * X)
    assert [child.parent for child in batch["root"].children] == [None] * 3
