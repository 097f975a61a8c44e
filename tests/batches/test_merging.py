"""The merged outputs of chunks must equal the output of the whole batch."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence, pad_sequence, unpack_sequence

from lightning_gradkit import OOMSplit
from lightning_gradkit.batches.merging import merged, weighted_mean
from tests.batches.collation import Pair, Plain, Record, nested
from tests.helpers import Regressor, fit, regression, short_at

CLASSES = 10


def make_batch(size):
    generator = torch.Generator().manual_seed(size)
    return {
        "x": torch.randn(size, CLASSES, generator=generator),
        "y": torch.randint(CLASSES, (size,), generator=generator),
        "tokens": torch.randint(3, 30, (size, 6), generator=generator),
        "lengths": torch.arange(size) % 5 + 1,
    }


def ragged(b):
    return [row[:length] for row, length in zip(b["tokens"], b["lengths"], strict=True)]


OUTPUTS = {
    "rows": lambda b: b["x"],
    "mean": lambda b: b["x"].mean(),
    "float": lambda b: float(b["x"].mean()),
    "count": lambda b: (b["x"] > 0).sum(),
    "size": lambda b: len(b["x"]),
    "constants": lambda b: {"index": 7, "lr": 0.1, "flag": True, "nothing": None},
    "mean for each class": lambda b: b["x"].mean(0),
    "count for each class": lambda b: torch.bincount(b["y"], minlength=CLASSES),
    "class vector beside logits": lambda b: {"a": b["x"], "b": b["x"].mean(0)},
    "named class vector": lambda b: {"per_class_recall": b["x"][:, :2].mean(0)},
    "confusion matrix": lambda b: F.one_hot(b["y"], CLASSES).T @ F.one_hot(b["x"].argmax(1), CLASSES),
    "named reductions": lambda b: {"max_x": b["x"].max(), "x_min": b["x"].min(), "val/x_sum": b["x"].sum()},
    "flattened logits": lambda b: F.one_hot(b["tokens"], 30).float().flatten(0, 1),
    "flattened ids": lambda b: b["tokens"].flatten(),
    "flattened losses beside logits": lambda b: (F.one_hot(b["tokens"], 30).flatten(0, 1), b["tokens"].flatten() / 2),
    "selected tokens": lambda b: torch.cat(ragged(b)),
    "padded": lambda b: pad_sequence(ragged(b), batch_first=True),
    "time first": lambda b: b["x"].expand(7, -1, -1),
    "pair": lambda b: (b["x"], b["x"] + 1),
    "pair of scalars": lambda b: (b["x"].mean(), b["x"].square().mean()),
    "list of samples": ragged,
    "detections": lambda b: [{"boxes": row} for row in ragged(b)],
    "list of numbers": lambda b: b["y"].tolist(),
    "named tuple": lambda b: Pair(b["x"], b["x"].mean()),
    "arrays": lambda b: {"rows": b["x"].numpy(), "mean": b["x"].numpy().mean()},
}


def chunks_of(batch, sizes):
    return [
        dict(zip(batch, parts, strict=True)) for parts in zip(*(t.split(sizes) for t in batch.values()), strict=True)
    ]


@pytest.mark.parametrize("with_chunks", [False, True])
@pytest.mark.parametrize("sizes", [[2, 2], [3, 2], [5, 5, 3], [2, 1, 1], [1, 1], [4, 4]], ids=str)
@pytest.mark.parametrize("kind", OUTPUTS)
def test_merged_outputs_are_those_of_the_whole_batch(kind, sizes, with_chunks):
    batch, step = make_batch(sum(sizes)), OUTPUTS[kind]
    chunks = chunks_of(batch, sizes)
    found, wanted = merged([step(chunk) for chunk in chunks], sizes, sizes, chunks * with_chunks), step(batch)
    assert type(found) is type(wanted)
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-5)


def test_the_chunks_or_the_weights_show_that_a_float_vector_is_tokens():
    batch = make_batch(4)
    chunks = chunks_of({"tokens": batch["tokens"]}, [2, 2])
    for start in (0, 1):
        values, wanted = (
            [c["tokens"][:, start:].flatten() / 2 for c in chunks],
            batch["tokens"][:, start:].flatten() / 2,
        )
        assert torch.equal(merged(values, [2, 2], [2, 2], chunks), wanted)
        assert torch.equal(merged(values, [2, 2], [len(values[0])] * 2), wanted)


def test_labels_are_padded_with_the_ignored_label():
    parts = [torch.tensor([[1, 2, 3], [4, -100, -100]]), torch.tensor([[5]])]
    assert merged(parts, [2, 1], [4, 1]).tolist() == [[1, 2, 3], [4, -100, -100], [5, -100, -100]]


def test_a_squeezed_chunk_of_one_is_still_a_row():
    assert merged([torch.tensor([1.0, 2]), torch.tensor(3.0)], [2, 1], [2, 1]).tolist() == [1, 2, 3]


def test_a_chunk_without_weight_or_without_an_entry_adds_nothing():
    outputs = [{"a": torch.tensor(math.nan), "b": 1.0}, {"a": torch.tensor(2.0)}, {"a": 5.0, "b": 3.0, "c": "x"}]
    assert merged(outputs, [1, 1, 1], [0, 2, 1]) == {"a": 3.0, "b": 3.0, "c": "x"}
    assert weighted_mean([math.nan, 1.0, 4.0], [0, 2, 1]) == 2


def test_ragged_types_and_objects_are_joined():
    rows = [row.float() for row in ragged(make_batch(5))]

    def step(some):
        output = Plain(
            record=Record(torch.stack([row[0] for row in some]), [str(row) for row in some]),
            packed=pack_sequence(some, enforce_sorted=False),
            jagged=torch.nested.nested_tensor(some, layout=torch.jagged),
            text=np.array([str(row) for row in some]),
        )
        output.itself = output
        return output

    found, wanted = merged([step(rows[:3]), step(rows[3:])], [3, 2], [3, 2]), step(rows)
    torch.testing.assert_close([unpack_sequence(found.packed), found.jagged.unbind()], [rows, rows])
    assert torch.equal(found.record.x, wanted.record.x)
    assert found.record.names == found.text.tolist() == wanted.record.names
    assert found.itself is found


def test_deep_and_shared_outputs_end():
    outputs = [{"n": torch.tensor(n), "deep": nested(1, 2000, lambda node: {"a": node, "b": node})} for n in (1, 2)]
    assert merged(outputs, [1, 1], [1, 1])["n"] == 3


@pytest.mark.filterwarnings("ignore:Out of memory at step")
def test_a_value_for_each_class_keeps_its_shape_through_a_split():
    class Scoring(Regressor):
        def training_step(self, batch):
            return {"loss": self.loss(batch), "scores": batch[0].repeat(1, 3)[:, :CLASSES].mean(0)}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.scores = outputs["scores"]

    (batch,), model = regression(1, 4), Scoring()
    shortage = short_at(model, {0: "forward"}, fits=2)
    fit(model, [batch], OOMSplit())
    assert shortage.failures == 1
    torch.testing.assert_close(model.scores, batch[0].repeat(1, 3)[:, :CLASSES].mean(0))


@pytest.mark.parametrize("shape", [(3, 4), (1, 4)])
def test_a_table_that_is_as_wide_as_the_chunks_are_long_keeps_its_shape(shape):
    chunks = [torch.zeros(4, 5, 2)] * 2
    assert merged([torch.zeros(shape), torch.ones(shape)], [4, 4], [4, 4], chunks).equal(torch.full(shape, 0.5))


def test_time_major_tags_from_even_chunks_are_joined():
    tags = torch.arange(40).view(5, 8) % 3
    chunks = [torch.zeros(4, 5, 2)] * 2
    assert merged(tags.split(4, dim=1), [4, 4], [4, 4], chunks).equal(tags)
