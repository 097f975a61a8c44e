"""Samples, the ways to collate them, and a comparison of batches."""

import logging
import random
from collections import OrderedDict, UserDict, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import TensorDataset

Pair = namedtuple("Pair", "x y")
TOOLS = {
    "dataset": TensorDataset(torch.ones(4, 2)),
    "transform": nn.Linear(4, 4),
    "function": len,
    "path": Path("data"),
    "dtype": torch.float32,
    "device": torch.device("cpu"),
    "log": logging.getLogger("data"),
    "vocabulary": dict.fromkeys(range(20_000)),
}


@dataclass(frozen=True)
class Record:
    x: torch.Tensor
    names: list
    task: str = "all"


class Slotted:
    __slots__ = ("unset", "x", "y")

    def __init__(self, x, y):
        self.x, self.y = x, y


class Plain:
    def __init__(self, **entries):
        vars(self).update(entries)


class Counted(Plain):
    def __len__(self):
        return self.n


class AttributeDict(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Checked(MutableMapping):
    """Like a TensorDict, it refuses an entry of another length."""

    def __init__(self, entries, rows):
        self.rows, self.entries = rows, {}
        self.update(entries)

    def __setitem__(self, key, value):
        if len(value) != self.rows:
            raise RuntimeError("batch dimension mismatch")
        self.entries[key] = value

    def __getitem__(self, key):
        if isinstance(key, str):
            return self.entries[key]
        entries = {name: value[key] for name, value in self.entries.items()}
        return Checked(entries, len(entries["x"]))

    def to(self, *_, **__):
        return self

    def __delitem__(self, key):
        del self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


class Graphs:
    """Packed graphs that count themselves."""

    def __init__(self, parts):
        self.nodes = torch.cat(parts)
        self.graph_id = torch.cat([torch.full((len(part),), index) for index, part in enumerate(parts)])

    def __len__(self):
        return int(self.graph_id[-1]) + 1


def make_samples(count, seed=0):
    generator, chance = torch.Generator().manual_seed(seed), random.Random(seed)
    return [
        SimpleNamespace(
            x=torch.randn(6, generator=generator),
            y=torch.randint(5, 9, (), generator=generator),
            name=f"n{index}",
            ids=torch.randint(30, 99, (length,), generator=generator),
            steps=torch.randn(length, 7, generator=generator),
            image=torch.randn(3, 4, chance.randint(4, 6), generator=generator),
            boxes=torch.randn(chance.randint(0, 3) + 4 * (index == 0), 4, generator=generator),
        )
        for index, length in enumerate(chance.choices(range(1, 6), k=count))
    ]


class Columns:
    """The samples' attributes, each as a list."""

    def __init__(self, samples):
        for name in vars(samples[0]):
            setattr(self, name, [getattr(sample, name) for sample in samples])
        self.n, self.X, self.Y = len(samples), torch.stack(self.x), torch.stack(self.y)
        self.lengths = [len(ids) for ids in self.ids]
        self.bounds = torch.tensor([0, *accumulate(self.lengths)])
        self.targets = [{"boxes": boxes, "label": y} for boxes, y in zip(self.boxes, self.y, strict=True)]


def flattened(c):
    return {
        "input_ids": torch.cat(c.ids)[None],
        "position_ids": torch.cat([torch.arange(length) for length in c.lengths])[None],
    }


def with_parents(c):
    batch = Plain(x=c.X)
    batch.items = [Plain(name=name, steps=steps, owner=batch) for name, steps in zip(c.name, c.steps, strict=True)]
    return batch


COLLATE = {
    "tensor": lambda c: c.X,
    "tuple": lambda c: (c.X, c.X + 1),
    "fields in a list": lambda c: [c.X, c.X + 1],
    "named tuple": lambda c: Pair(c.X, None),
    "mapping": lambda c: OrderedDict(x=c.X, more={"y": c.Y, "names": c.name}, t=torch.tensor(2), array=c.X.numpy()),
    "user dict": lambda c: UserDict(x=c.X),
    "attribute dict": lambda c: AttributeDict(x=c.X, names=c.name),
    "checked mapping": lambda c: Checked({"x": c.X, "y": c.Y}, c.n),
    "dataclass": lambda c: Record(c.X, c.name),
    "slots": lambda c: Slotted(c.X, c.Y),
    "object": lambda c: Plain(x=c.X, inner=SimpleNamespace(y=c.Y), batch_size=c.n, shape=c.X.shape),
    "object with a length": lambda c: Counted(x=c.X, n=c.n),
    "parent pointers": with_parents,
    "strings": lambda c: c.name,
    "token lists": lambda c: {"ids": [ids.tolist() for ids in c.ids], "y": c.Y},
    "ragged samples": lambda c: c.steps,
    "samples of one shape": lambda c: c.x,
    "optional samples": lambda c: {"x": c.X, "steps": [s if len(s) % 2 else None for s in c.steps]},
    "detection": lambda c: (tuple(c.image), tuple(c.targets)),
    "detection in lists": lambda c: [c.image, c.targets],
    "detection by sample": lambda c: [{"image": i, **target} for i, target in zip(c.image, c.targets, strict=True)],
    "forecast": lambda c: ({"cont": c.X, "encoder_lengths": torch.tensor(c.lengths)}, (c.X, None)),
    "weighted forecast": lambda c: ({"cont": c.X, "target_scale": c.X[:, :2]}, (c.X, c.X + 1)),
    "metadata": lambda c: {
        "x": c.X,
        "config": {"size": [224, 224], "layers": [{"width": 1}] * 3, "batch_size": 4},
        "class_weights": torch.ones(4),
        "mean": torch.ones(11),
        "tags": list("abcdefghijk"),
        "options": SimpleNamespace(rate=0.1),
        **TOOLS,
    },
    "distribution": lambda c: {"x": c.X, "prior": torch.distributions.Normal(c.X, 1.0)},
    "broadcast mask": lambda c: {"x": c.X, "mask": torch.ones(1, 6), "names": c.name},
    "sparse": lambda c: {"x": c.X.repeat(1, 2).to_sparse(), "csr": c.X.repeat(1, 2).to_sparse_csr()},
    "packed sequence": lambda c: (pack_sequence(c.steps, enforce_sorted=False), c.Y),
    "strided nested": lambda c: (torch.nested.nested_tensor(c.image), c.Y),
    "jagged nested": lambda c: (torch.nested.nested_tensor(c.steps, layout=torch.jagged), c.Y),
    "cu_seqlens": lambda c: {
        "ids": torch.cat(c.ids),
        "steps": torch.cat(c.steps),
        "cu_seqlens": c.bounds.int(),
        "max_seqlen": max(c.lengths),
        "num_tokens": torch.tensor(sum(c.lengths)),
    },
    "offsets": lambda c: {"ids": torch.cat(c.ids), "offsets": c.bounds[:-1], "y": c.Y},
    "offsets with the end": lambda c: {"ids": torch.cat(c.ids), "offsets": c.bounds, "y": c.Y},
    "offsets without a name": lambda c: (c.Y, torch.cat(c.ids), c.bounds[:-1]),
    "two bags": lambda c: {
        "user_ids": torch.cat(c.ids),
        "user_offsets": c.bounds[:-1],
        "item_ids": torch.cat(c.ids).repeat_interleave(2),
        "item_offsets": 2 * c.bounds[:-1],
    },
    "lengths": lambda c: {"x": c.X, "targets": torch.cat(c.ids), "target_lengths": torch.tensor(c.lengths)},
    "boxes by image": lambda c: {
        "img": c.X,
        "bboxes": torch.cat(c.steps),
        "batch_idx": torch.arange(c.n).repeat_interleave(torch.tensor(c.lengths)).float(),
    },
    "one row of tokens": flattened,
    "one row with bounds": lambda c: flattened(c) | {"cu_seq_lens_q": c.bounds, "max_length_q": max(c.lengths)},
    "graphs beside targets": lambda c: (Graphs(c.steps), c.Y),
}


def described(node, containers, above=()):
    """Plain data to compare, made without the package. `containers` collects the ids of the mutable ones."""
    if any(node is tool for tool in TOOLS.values()):
        return id(node)
    if id(node) in above:
        return "back", above.index(id(node))
    if isinstance(node, torch.Tensor):
        rows = node.unbind() if node.is_nested else [node.to_dense()]
        return node.layout, node.dtype, [row.tolist() for row in rows]
    if isinstance(node, np.ndarray):
        return node.dtype, node.tolist()
    if isinstance(node, (dict, list, tuple)):
        entries = node.items() if isinstance(node, dict) else enumerate(node)
    elif hasattr(node, "__dict__") or isinstance(node, Slotted):
        entries = vars(node).items() if hasattr(node, "__dict__") else enumerate([node.x, node.y])
    else:
        return node
    if not isinstance(node, tuple):
        containers.append(id(node))
    return type(node), {key: described(value, containers, (*above, id(node))) for key, value in entries}


def assert_same(found, wanted):
    assert described(found, []) == described(wanted, [])


class Hostile(Plain):
    def __len__(self):
        raise RuntimeError("no length")

    def __getattr__(self, name):
        raise KeyError(name)


def nested(node, depth, wrap):
    for _ in range(depth):
        node = wrap(node)
    return node


def cyclic(x, y):
    batch = {"x": x, "y": y, "root": Plain(children=[])}
    batch["root"].children += [Plain(parent=batch["root"], batch=batch) for _ in range(3)]
    return batch
