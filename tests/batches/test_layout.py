"""A chunk must equal what the same collate function gives for those samples."""

import logging
import random
from collections import OrderedDict, UserDict, deque, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_gradkit import GradientAccumulation, GradKitWarning, OOMSplit
from lightning_gradkit.batches.layout import BatchReader, UnknownLayoutError
from lightning_gradkit.batches.trees import DEEPEST
from tests.helpers import HostReads, Regressor, assert_same_training, fit, plain_torch, regression, short_at, weights

pytestmark = pytest.mark.filterwarnings(
    "ignore:Out of memory at step",
    # torch says these once a process, when a test first builds such a batch.
    "ignore:Sparse CSR tensor support",
    "ignore:The PyTorch API of nested tensors",
)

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


@pytest.mark.parametrize("size", [2, 3, 4, 5, 8])
@pytest.mark.parametrize("kind", COLLATE)
def test_a_chunk_is_what_its_samples_would_be_collated_to(kind, size):
    def collate(samples):
        return COLLATE[kind](Columns(samples))

    def check_down_to_single_rows(batch, samples):
        assert reader.size(batch) == len(samples)
        assert_same(batch, collate(samples))
        if len(samples) > 1:
            middle = (len(samples) + 1) // 2
            for half, some in zip(reader.halves(batch), (samples[:middle], samples[middle:]), strict=True):
                check_down_to_single_rows(half, some)
            assert_same(batch, collate(samples))

    reader = BatchReader(size)
    for seed, count in enumerate([size, size, size, size - 1]):
        samples = make_samples(count, seed)
        batch = collate(samples)
        check_down_to_single_rows(batch, samples)
        rows = random.Random(seed).choices(range(count), k=count + 2)
        assert_same(reader.select(batch, rows), collate([samples[row] for row in rows]))


@pytest.mark.parametrize("kind", [kind for kind in COLLATE if kind != "samples of one shape"])
def test_most_batches_need_no_batch_size_from_the_loader(kind):
    samples = make_samples(4, seed=1)
    batch, reader = COLLATE[kind](Columns(samples)), BatchReader()
    assert reader.size(batch) == 4
    assert_same(reader.take(batch, 1, 3), COLLATE[kind](Columns(samples[1:3])))


@pytest.mark.parametrize("kind", COLLATE)
def test_no_container_is_shared_with_the_batch_or_another_chunk(kind):
    batch, reader = COLLATE[kind](Columns(make_samples(5))), BatchReader(5)
    parts, seen = [batch, *reader.halves(batch), reader.select(batch, [1, 1])], []
    for part in parts:
        described(part, own := [])
        assert not set(own) & set(seen)
        seen += own
    assert kind == "metadata" or len(own) == len(set(own))


@pytest.mark.parametrize("size", [2, 3, 4])
def test_default_collation_turns_lists_into_fields(size):
    samples = [{"x": [s.x, s.x, s.x], "words": [s.name, "b"], "config": {"k": s.name}} for s in make_samples(size)]
    assert_same(BatchReader(size, collated=True).take(default_collate(samples), 1, 2), default_collate(samples[1:2]))


def test_a_sorted_packed_sequence_stays_sorted_where_it_can():
    steps = sorted(Columns(make_samples(5)).steps, key=len, reverse=True)
    batch, reader = pack_sequence(steps), BatchReader()
    assert_same(reader.take(batch, 1, 4), pack_sequence(steps[1:4]))
    assert_same(reader.select(batch, [4, 0]), pack_sequence([steps[4], steps[0]], enforce_sorted=False))


def test_jagged_inputs_and_targets_can_still_be_combined():
    c = Columns(make_samples(4))
    x, y = (torch.nested.nested_tensor_from_jagged(torch.cat(c.steps) * scale, c.bounds) for scale in (1, 3))
    chunk_x, chunk_y = BatchReader().take((x, y), 1, 3)
    assert torch.allclose((chunk_y - chunk_x).values(), 2 * torch.cat(c.steps[1:3]))


def test_empty_bags_and_bags_of_one():
    reader = BatchReader(4)
    batch = {"ids": torch.tensor([7, 8, 9, 6, 5]), "offsets": torch.tensor([0, 0, 2, 5]), "y": torch.arange(4.0)}
    first, second = reader.halves(batch)
    assert_same(first, {"ids": torch.tensor([7, 8]), "offsets": torch.tensor([0, 0]), "y": torch.tensor([0.0, 1])})
    assert [half["ids"].tolist() for half in reader.halves(first)] == [[], [7, 8]]
    assert [half["ids"].tolist() for half in reader.halves(second)] == [[9, 6, 5], []]
    singles = {"ids": torch.tensor([7, 8, 9, 6]), "offsets": torch.arange(4)}
    assert_same(BatchReader(4).take(singles, 2, 4), {"ids": torch.tensor([9, 6]), "offsets": torch.arange(2)})


def test_padded_rows_with_positions_are_not_taken_for_packed_ones():
    batch = {"input_ids": torch.ones(2, 5).long(), "position_ids": torch.tensor([[0, 0, 0, 1, 2]] * 2)}
    reader = BatchReader(2)
    assert [reader.size(half) for half in reader.halves(batch)] == [1, 1]


def test_a_label_named_batch_is_not_renumbered():
    batch = {"x": torch.ones(2, 3), "batch": torch.tensor([0, 1]), "offset": torch.tensor([7, 3])}
    chunk = BatchReader(2).take(batch, 1, 2)
    assert (chunk["batch"].tolist(), chunk["offset"].tolist()) == ([1], [3])


def test_counting_reads_no_values_after_the_first_batches():
    for kind in COLLATE.keys() - {"one row of tokens", "graphs beside targets", "packed sequence", "jagged nested"}:
        batch, reader = COLLATE[kind](Columns(make_samples(5))), BatchReader(5)
        assert [reader.size(batch) for _ in range(3)] == [5] * 3
        with HostReads() as reads:
            reader.size(batch)
        assert not reads.count, kind


def test_a_cached_result_is_computed_again_for_the_chunk():
    class Lazy(Plain):
        @cached_property
        def total(self):
            return float(self.x.sum())

    batch = Lazy(x=torch.ones(4))
    assert (batch.total, BatchReader().take(batch, 0, 1).total) == (4, 1)


class Opaque(Plain):
    def __len__(self):
        return 4


class Stack:
    """Keeps its samples along dimension 1, and slices them itself."""

    def __init__(self, data):
        self.data = data

    def __len__(self):
        return self.data.size(1)

    def __getitem__(self, rows):
        return Stack(self.data[:, rows])


def test_a_types_own_slicing_comes_first():
    data = torch.arange(16).view(4, 4)
    assert_same(BatchReader().select((Stack(data), data[0]), [3, 1]), (Stack(data[:, [3, 1]]), data[0, [3, 1]]))


X, BOUNDS = torch.ones(4, 2), torch.tensor([0, 2, 4, 6, 9])


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        ({"x": X, "edges": torch.ones(2, 9)}, r"batch\['edges'\] has 2"),
        ({"x": X, "thing": object()}, r"batch\['thing'\]"),
        ({"x": X, "captions": list("abcdefgh")}, r"batch\['captions'\] has 8"),
        ({"x": X, "adjacency": torch.eye(4)}, "links rows"),
        ({"x": X, "edge_index": torch.zeros(4, 2).long()}, "links rows"),
        ({"x": X, "rows": range(4), "other": torch.ones(9)}, "differ"),
        ({"x": X, "y": torch.ones(9), "offsets": torch.tensor([0, 5, 3, 7])}, "differ"),
        ({"x": X, "ids": X[:, 0], "offsets": torch.tensor([0, 0, 1, 3])}, "as many values as samples"),
        ({"x": torch.ones(9), "ptr": torch.tensor([0, 2, 4, 6, 9]), "parent": torch.zeros(9).long()}, "parent"),
        ({"x": torch.ones(5), "ptr": torch.tensor([0, 2, 3, 4, 5]), "of": torch.tensor([0, 0, 1, 2, 3])}, "'of'"),
        ((torch.ones(9, 2), torch.tensor([0, 1, 2, 3])), "differ"),
        ((torch.arange(9), torch.tensor([0, 1, 3, 4]), torch.tensor([0, 2, 5, 7])), "differ"),
        ({"x": pad_sequence([torch.ones(6, 2)] * 4), "lengths": torch.tensor([6, 5, 4, 3])}, "differ"),
        ({"x": torch.ones(1, 9), "cu_seqlens": BOUNDS, "mask": torch.ones(1, 9, 9)}, "mask"),
        ({"x": torch.ones(1, 9), "cu_seqlens": BOUNDS, "mask": torch.ones(1, 1, 9, 9)}, "mask"),
        ({"x": torch.ones(9), "ptr": BOUNDS, "adj": torch.ones(9, 9)}, "adj"),
        ({"x": X, "cu_seqlens": torch.tensor([0, 0, 1, 3, 4])}, "as many values as samples"),
        ({"x": X, "boxes": X + 1, "batch_idx": torch.tensor([0, 0, 1, 3])}, "as many values as samples"),
        (Opaque(x=X), "counts 4 samples when its entries are cut to 2"),
        ({"x": X, "views": [X, X, X, X]}, "may be samples, or fields"),
    ],
)
def test_a_doubtful_batch_is_counted_but_not_cut(batch, cause):
    reader = BatchReader(4)
    assert reader.size(batch) == 4
    with pytest.raises(UnknownLayoutError, match=cause):
        reader.halves(batch)


@pytest.mark.parametrize("count", [2, 3, 6])
def test_a_list_of_images_is_never_cut_between_channels(count):
    for reader in (BatchReader(), BatchReader(3)):
        with pytest.raises(UnknownLayoutError, match="may be samples, or fields"):
            reader.halves([torch.ones(3, 8, 8)] * (3 if reader.batch_size else count))


def test_a_short_list_of_records_is_not_cut_between_features():
    with pytest.raises(UnknownLayoutError, match="may be samples, or fields"):
        BatchReader().halves([{"x": torch.ones(6), "y": label} for label in range(3)])


def test_an_entry_that_fits_only_by_chance_is_known_from_earlier_batches():
    reader = BatchReader(4)
    assert reader.size({"x": X, "boxes": torch.ones(7, 5)}) == 4
    with pytest.raises(UnknownLayoutError, match="only by chance"):
        reader.halves({"x": X, "boxes": torch.ones(4, 5)})
    assert reader.size({"x": X[:3], "boxes": torch.ones(4, 5)}) == 3


class Hostile(Plain):
    def __len__(self):
        raise RuntimeError("no length")

    def __getattr__(self, name):
        raise KeyError(name)


@pytest.mark.parametrize(
    "batch",
    [None, 3, "text", object(), {}, [], (), iter([X]), len, torch.tensor(1), {1, 2}, deque(), Hostile()],
    ids=type,
)
def test_what_holds_no_samples_is_refused(batch):
    for method in (BatchReader().size, BatchReader(4).halves):
        with pytest.raises(UnknownLayoutError):
            method(batch)


@pytest.mark.parametrize("rows", [[], [4], [-1]])
def test_rows_outside_the_batch_are_an_error(rows):
    with pytest.raises(IndexError, match="0 to 3"):
        BatchReader().select(X, rows)


def nested(node, depth, wrap):
    for _ in range(depth):
        node = wrap(node)
    return node


@pytest.mark.parametrize("wrap", [lambda n: [n], lambda n: {"a": n}, lambda n: Plain(a=n), lambda n: {"a": n, "b": n}])
def test_nesting_is_followed_to_the_stated_depth_and_refused_past_it(wrap):
    assert BatchReader().size(BatchReader().take(nested(X, DEEPEST, wrap), 0, 3)) == 3
    for depth in (DEEPEST + 1, 3000):
        with pytest.raises(UnknownLayoutError, match=f"more than {DEEPEST} containers deep"):
            BatchReader().size(nested(X, depth, wrap))


def cyclic(x, y):
    batch = {"x": x, "y": y, "root": Plain(children=[])}
    batch["root"].children += [Plain(parent=batch["root"], batch=batch) for _ in range(3)]
    return batch


class Editing(Regressor):
    def training_step(self, batch):
        entries = batch if isinstance(batch, MutableMapping) else vars(batch)
        entries["x"] = (entries["x"] - 1) / 2
        return self.loss((entries["x"], entries.pop("y")))


def by_hand(batch):
    return [Plain(x=batch.x[start::2], y=batch.y[start::2]) for start in range(2)]


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(
    ("make", "splitter"),
    [
        (lambda x, y: Plain(x=x, y=y), by_hand),
        (lambda x, y: Plain(x=x, y=y, **TOOLS), None),
        (lambda x, y: Checked({"x": x, "y": y}, len(x)), None),
        (cyclic, None),
    ],
    ids=["a user's splitter", "object", "checked mapping", "parent pointers"],
)
def test_a_step_that_edits_its_batch_gets_the_whole_batchs_gradient(make, splitter, phase):
    batches, model = regression(4, 7), Editing()
    shortage = short_at(model, {1: phase, 2: phase}, fits=2)
    fit(model, [make(*batch) for batch in batches], OOMSplit(splitter=splitter), GradientAccumulation(2))
    edited = [((x - 1) / 2, y) for x, y in batches]
    assert shortage.failures >= 3
    assert_same_training(weights(model), plain_torch(Regressor(), [edited[:2], edited[2:]]), Regressor())


def test_packed_graphs_beside_targets_are_weighted_and_split_by_graph():
    class Pooling(Regressor):
        def training_step(self, batch):
            graphs, y = batch
            return self.loss((torch.zeros(len(graphs), 4).index_add(0, graphs.graph_id, graphs.nodes), y))

    samples = [(s.steps[:, :4], s.x[:2]) for s in make_samples(11)]
    data = DataLoader(
        samples, 8, collate_fn=lambda some: (Graphs([s[0] for s in some]), default_collate([s[1] for s in some]))
    )
    model = Pooling()
    shortage = short_at(model, {0: "backward"}, fits=3)
    fit(model, data, OOMSplit(), GradientAccumulation(2, "samples"))
    whole = default_collate([(nodes.sum(0), y) for nodes, y in samples])
    assert shortage.failures >= 2
    assert_same_training(weights(model), plain_torch(Regressor(), [[whole]]), Regressor())


def test_a_batch_nested_too_deep_trains_and_is_dropped_only_if_it_does_not_fit():
    class Shallow(Regressor):
        def training_step(self, batch):
            return self.loss(batch[:2])

    batches, model = regression(2), Shallow()
    short_at(model, {1: "forward"}, fits=4)
    with pytest.warns(GradKitWarning, match="containers deep"):
        fit(model, [(x, y, nested(x, 2000, lambda n: Plain(a=n))) for x, y in batches], OOMSplit())
    assert_same_training(weights(model), plain_torch(Regressor(), [batches[:1]]), Regressor())
