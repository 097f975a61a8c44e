"""The batch types of other libraries, against their own collation."""

import pandas as pd
import pytest
import torch
from pytorch_forecasting import TimeSeriesDataSet
from scipy import sparse
from tensordict import TensorDict, lazy_stack, tensorclass
from torch.nn import functional as F
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool
from transformers import BatchEncoding, DataCollatorWithFlattening
from transformers.modeling_outputs import CausalLMOutput

from lightning_gradkit import GradientAccumulation, OOMSplit
from lightning_gradkit.batches.layout import BatchReader, UnknownLayoutError
from lightning_gradkit.batches.merging import merged
from lightning_gradkit.batches.trees import mapped, shapes, spare_copy, tensors_in
from tests.helpers import Regressor, Shortage, assert_same_training, fit, plain_torch, regression, short_at, weights

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")

ROWS = [[0, 1, 2], [3, 4], [4, 0, 0, 2], [1]]


def graphs(count=5):
    generator = torch.Generator().manual_seed(0)
    return [
        Data(
            x=torch.randn(nodes, 4, generator=generator),
            edge_index=torch.randint(nodes, (2, nodes + 3), generator=generator),
            y=torch.randn(1, 2, generator=generator),
            name=f"g{nodes}",
        )
        for nodes in range(2, 2 + count)
    ]


def typed(graph):
    data = HeteroData(y=graph.y)
    data["a"].x, data["b"].num_nodes = graph.x, len(graph.x) + 1
    data["a", "to", "b"].edge_index = graph.edge_index
    return data


def contents(batch):
    return {path: tensor.tolist() for path, tensor in tensors_in(batch)}


@pytest.mark.parametrize("rows", ROWS, ids=str)
@pytest.mark.parametrize("convert", [lambda graph: graph, typed], ids=["plain", "typed"])
def test_graphs_are_collated_again(convert, rows):
    samples = [convert(graph) for graph in graphs()]
    batch = Batch.from_data_list(samples, follow_batch=["x"])
    chunk, targets = BatchReader().select((batch, torch.arange(5)), rows)
    wanted = Batch.from_data_list([samples[row] for row in rows], follow_batch=["x"])
    assert (chunk.num_graphs, targets.tolist(), str(chunk)) == (len(rows), rows, str(wanted))
    assert contents(chunk) == contents(wanted)
    assert len(contents(chunk)) >= 7


def test_attributes_set_after_collation_are_cut_too():
    batch = Batch.from_data_list(graphs())
    batch.noise, batch.weight, batch.cost, batch.epoch = 2 * batch.x, torch.arange(5), batch.edge_index[0] / 1, 3
    first, chunk = BatchReader().halves(batch)
    assert torch.equal(chunk.noise, 2 * chunk.x)
    assert torch.equal(chunk.cost, chunk.edge_index[0] + batch.ptr[3] / 1)
    assert (chunk.weight.tolist(), chunk.epoch, chunk.name) == ([3, 4], 3, ["g5", "g6"])
    assert contents(merged([first, chunk], [3, 2], [3, 2])) == contents(batch)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("edge_index", lambda batch: batch.edge_index[:, ::2]),
        ("edge_index", lambda batch: batch.edge_index.flip(1)),
        ("pairs", lambda batch: batch.edge_index.clone()),
    ],
)
def test_graphs_that_changed_after_collation_are_not_cut(name, change):
    batch = Batch.from_data_list(graphs())
    batch[name] = change(batch)
    assert BatchReader().size(batch) == 5
    with pytest.raises(UnknownLayoutError, match=f"`{name}` was .* after"):
        BatchReader().halves(batch)


def test_one_graph_is_counted_and_a_list_of_them_is_cut():
    graph = graphs()[-1]
    assert BatchReader().size(graph) == 1
    graph.batch_size = 3
    assert BatchReader().size(graph) == 3
    with pytest.raises(UnknownLayoutError, match="one graph"):
        BatchReader().halves(graph)
    assert [graph.name for graph in BatchReader().take(graphs(3), 1, 3)] == ["g3", "g4"]


def test_a_spare_graph_is_safe_from_edits():
    batch = Batch.from_data_list(graphs())
    spare, x = spare_copy(batch), batch.x
    batch.x, batch.name[0] = x + 1, "other"
    assert spare.x is x
    assert (spare.num_graphs, spare[0].name, shapes(spare)[0]) == (5, "g2", "batch.x (20, 4)")


class GraphModel(Regressor):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.convolution = GCNConv(4, 4)

    def loss(self, batch):
        batch.x = (batch.x - 1) / 2
        return F.mse_loss(self(global_mean_pool(self.convolution(batch.x, batch.edge_index), batch.batch)), batch.y)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_split_graphs_give_the_gradient_of_one_big_batch(phase):
    model, wanted = GraphModel(), GraphModel().double()
    shortage = Shortage(model, model.first, lambda _, size: size > 2 and phase)
    fit(model, DataLoader(graphs(12), 7), OOMSplit(), GradientAccumulation(2))
    wanted.loss(Batch.from_data_list(graphs(12)).apply(torch.Tensor.double, "x", "y")).backward()
    torch.optim.SGD(wanted.parameters(), lr=0.1).step()
    assert shortage.failures >= 3
    assert_same_training(weights(model), weights(wanted), GraphModel())


@tensorclass
class Step:
    x: torch.Tensor
    y: torch.Tensor
    task: str


TENSOR_DICTS = {
    "plain": lambda x, y: TensorDict(x=x, y=y, next={"x": x + 1}, task="all", batch_size=[len(x)]),
    "locked": lambda x, y: TensorDict(x=x, y=y, batch_size=[len(x)]).lock_(),
    "no batch size": lambda x, y: TensorDict(x=x, y=y),
    "tensorclass": lambda x, y: Step(x, y, "all", batch_size=[len(x)]),
    "lazy": lambda x, y: lazy_stack(
        [TensorDict(x=a, y=b, odd=a[: 1 + int(a[0] > 0)]) for a, b in zip(x, y, strict=True)]
    ),
}


@pytest.mark.parametrize("rows", ROWS, ids=str)
@pytest.mark.parametrize("kind", TENSOR_DICTS)
def test_a_tensor_dict_is_sliced_its_own_way(kind, rows):
    ((x, y),), make = regression(1, 5), TENSOR_DICTS[kind]
    batch, wanted = make(x, y), make(x[rows], y[rows])
    chunk = BatchReader().select(batch, rows)
    assert (type(chunk), chunk.batch_size, contents(chunk)) == (type(wanted), wanted.batch_size, contents(wanted))
    assert torch.equal(chunk.get("x"), x[rows])
    for copy in (chunk, spare_copy(batch), mapped(batch, torch.neg)):
        copy.set("x", copy.get("x") + 1)
    assert contents(batch) == contents(make(*regression(1, 5)[0]))


@pytest.mark.parametrize("kind", ["plain", "tensorclass"])
def test_split_tensor_dicts_give_the_gradient_of_one_big_batch(kind):
    class Editing(Regressor):
        def training_step(self, batch):
            batch.set("x", batch.get("x") / 2)
            return {"loss": self.loss((batch.get("x"), batch.get("y"))), "seen": batch}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.seen = outputs["seen"]

    batches, model = regression(2, [7, 5]), Editing()
    short_at(model, {0: "backward", 1: "forward"}, fits=2)
    fit(model, [TENSOR_DICTS[kind](*batch) for batch in batches], OOMSplit(), GradientAccumulation(2))
    assert_same_training(weights(model), plain_torch(Regressor(), [[(x / 2, y) for x, y in batches]]), Regressor())
    assert torch.equal(model.seen.get("x"), batches[1][0] / 2)


@pytest.mark.parametrize("rows", ROWS, ids=str)
@pytest.mark.parametrize("batch_size", [None, 5])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_flash_attn_kwargs": True, "return_seq_idx": True},
        {"return_flash_attn_kwargs": True, "return_position_ids": False},
        {"return_seq_idx": True, "return_position_ids": False},
    ],
    ids=str,
)
def test_flattened_sequences_are_what_the_collator_would_give(options, batch_size, rows):
    samples = [{"input_ids": list(range(10 * n, 11 * n))} for n in (3, 1, 7, 2, 4)]
    collate, reader = DataCollatorWithFlattening(**options), BatchReader(batch_size)
    assert reader.size(collate(samples)) == 5
    chunk = reader.select(collate(samples), rows)
    torch.testing.assert_close(chunk, collate([samples[row] for row in rows]))
    assert reader.size(chunk) == len(rows)


def test_a_fast_tokenizers_encodings_follow_their_rows():
    from tokenizers import Tokenizer, models

    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    encodings = tokenizer.encode_batch(list("abc"))
    batch = BatchEncoding({"input_ids": torch.tensor([each.ids for each in encodings])}, encodings)
    chunk, same = BatchReader(3).take((batch, tokenizer), 1, 3)
    assert (chunk.input_ids.tolist(), chunk.tokens(0), same) == ([[1], [2]], ["b"], tokenizer)
    assert len(batch.input_ids) == 3


@pytest.mark.parametrize("index", [None, list("abcde")])
def test_data_frames_are_merged(index):
    whole = pd.DataFrame({"class": range(5)}, index)
    parts = [whole[:3], whole[3:] if index else whole[3:].reset_index(drop=True)]
    assert merged(parts, [3, 2], [3, 2]).equals(whole)


def test_model_outputs_are_merged():
    outputs = [CausalLMOutput(torch.tensor(loss), torch.ones(rows, 3, 5)) for loss, rows in [(1.0, 2), (4.0, 1)]]
    whole = merged(outputs, [2, 1], [2, 1])
    assert (whole.loss, whole["loss"], whole.logits.shape, whole[1].shape) == (2, 2, (3, 3, 5), (3, 3, 5))


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("target", ["a", ["a", "b"]], ids=str)
def test_forecasting_batches_are_what_the_data_set_would_collate(target, weight, size):
    frame = pd.DataFrame({"t": range(20), "g": "one", "w": 1.0}).assign(a=lambda f: f.t / 2, b=lambda f: f.t / 3)
    data = TimeSeriesDataSet(frame, "t", target, ["g"], weight, max_encoder_length=5, max_prediction_length=3)
    loader = data.to_dataloader(train=False, batch_size=size)
    if target == ["a", "b"] and size == 2:  # Two targets of two samples look the same either way round.
        with pytest.raises(UnknownLayoutError, match="may be samples, or fields"):
            BatchReader(size).halves(next(iter(loader)))
        return
    chunk = BatchReader(size).take(next(iter(loader)), 1, size)
    assert contents(chunk) == contents(loader.collate_fn([data[row] for row in range(1, size)]))


@pytest.mark.parametrize("size", [2, 5])
def test_an_index_of_column_names_goes_to_each_chunk_whole(size):
    batch = {"temporal": torch.ones(size, 2, 7), "temporal_cols": pd.Index(["y", "available_mask"])}
    chunk = BatchReader(size).take(batch, 0, 1)
    assert (len(chunk["temporal"]), list(chunk["temporal_cols"])) == (1, ["y", "available_mask"])


def test_data_frames_and_scipy_matrices_slice_themselves():
    batch = {"frame": pd.DataFrame({"a": range(5)}), "matrix": sparse.eye(5, 7, format="csr"), "y": torch.arange(5)}
    chunk = BatchReader().select(batch, [3, 1])
    assert chunk["frame"].a.tolist() == chunk["matrix"].indices.tolist() == chunk["y"].tolist() == [3, 1]
