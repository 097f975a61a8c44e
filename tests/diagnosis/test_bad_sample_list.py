"""`bad_samples.jsonl`, and the dataset indices in it."""

from pathlib import Path

import pytest
from torch.utils.data import DataLoader, IterableDataset

from lightning_gradkit import GradientAccumulation
from tests.diagnosis.marked import dataset, dropping, lines, spoiled
from tests.helpers import Regressor, fit, pack_warnings, regression
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.filterwarnings(
    "ignore:GradientGuard dropped [0-9]+ bad sample", "ignore:Out of memory at step"
)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 4}]
)
def test_lines_have_the_index_in_the_dataset(options):
    loader = DataLoader(dataset(), 10, shuffle=True, **options)
    before = set(vars(loader))
    fit(Regressor(), loader, dropping(), GradientAccumulation(2), max_epochs=2)
    assert sorted(line["dataset_index"] for line in lines()) == [3, 3, 17, 17, 18, 18, 40, 40]
    assert list(lines()[0]) == ["step", "rank", "batch_index", "row", "dataset_index", "cause"]
    assert set(vars(loader)) == before


def test_indices_under_a_distributed_sampler():
    def run(rank):
        loader = DataLoader(dataset(), 8, shuffle=True)
        fit(Regressor(), loader, dropping(), use_distributed_sampler=True, max_epochs=2, **parallel("ddp"))

    on_ranks(2, run)
    assert sorted(line["dataset_index"] for line in lines()) == [3, 3, 17, 17, 18, 18, 40, 40]


def test_indices_with_a_sampler_of_no_length():
    class Backwards:
        def __iter__(self):
            return iter(range(47, -1, -1))

    fit(Regressor(), DataLoader(dataset(), 8, sampler=Backwards()), dropping())
    assert [line["dataset_index"] for line in lines()] == [40, 18, 17, 3]


def test_an_iterable_dataset_has_no_indices():
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*dataset().tensors, strict=True)

    fit(Regressor(), DataLoader(Stream(), 8), dropping(), GradientAccumulation(4))
    assert [(line["batch_index"] * 8 + line["row"], line["dataset_index"]) for line in lines()] == [
        (index, None) for index in (3, 17, 18, 40)
    ]


def test_a_file_that_cannot_be_written_does_not_end_the_run():
    Path("bad_samples.jsonl").mkdir()
    with pack_warnings() as texts:
        trainer = fit(Regressor(), spoiled(regression(2), {0: [1]})[0], dropping())
    assert "could not write" in texts[0]
    assert trainer.callback_metrics["grad/bad_samples"] == 1
