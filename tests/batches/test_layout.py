"""A chunk must equal what the same collate function gives for those samples."""

import random
from functools import cached_property

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import default_collate

from lightning_gradkit.batches.layout import BatchReader
from tests.batches.collation import COLLATE, Columns, Plain, assert_same, described, make_samples
from tests.helpers import HostReads

pytestmark = pytest.mark.filterwarnings(
    "ignore:Out of memory at step",
    # torch says these once a process, when a test first builds such a batch.
    "ignore:Sparse CSR tensor support",
    "ignore:The PyTorch API of nested tensors",
)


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


def test_a_descriptor_is_not_run_on_the_class():
    class Checked:
        def __get__(self, instance, owner):
            return vars(instance)["x"]

        def __set__(self, instance, value):
            vars(instance)["x"] = value

    class Batch:
        x = Checked()

    batch = Batch()
    batch.x = torch.arange(4)
    assert BatchReader().take(batch, 1, 3).x.tolist() == [1, 2]


def test_a_cached_result_is_computed_again_for_the_chunk():
    class Lazy(Plain):
        @cached_property
        def total(self):
            return float(self.x.sum())

    batch = Lazy(x=torch.ones(4))
    assert (batch.total, BatchReader().take(batch, 0, 1).total) == (4, 1)
