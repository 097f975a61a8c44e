"""Batches that are doubtful, hostile, deeply nested or edited by the step."""

from collections import deque
from collections.abc import MutableMapping

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

from lightning_gradkit import GradientAccumulation, GradKitWarning, OOMSplit
from lightning_gradkit.batches.layout import BatchReader, UnknownLayoutError
from lightning_gradkit.batches.trees import DEEPEST
from tests.batches.collation import TOOLS, Checked, Graphs, Hostile, Plain, assert_same, cyclic, make_samples, nested
from tests.helpers import Regressor, assert_same_training, fit, plain_torch, regression, short_at, weights

pytestmark = pytest.mark.filterwarnings(
    "ignore:Out of memory at step",
    # torch says these once a process, when a test first builds such a batch.
    "ignore:Sparse CSR tensor support",
    "ignore:The PyTorch API of nested tensors",
)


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


@pytest.mark.parametrize("wrap", [lambda n: [n], lambda n: {"a": n}, lambda n: Plain(a=n), lambda n: {"a": n, "b": n}])
def test_nesting_is_followed_to_the_stated_depth_and_refused_past_it(wrap):
    assert BatchReader().size(BatchReader().take(nested(X, DEEPEST, wrap), 0, 3)) == 3
    for depth in (DEEPEST + 1, 3000):
        with pytest.raises(UnknownLayoutError, match=f"more than {DEEPEST} containers deep"):
            BatchReader().size(nested(X, depth, wrap))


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
