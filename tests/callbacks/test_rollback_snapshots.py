"""Where `DivergenceRollback` keeps its snapshots, and what a full disk costs."""

import errno
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_gradkit import DivergenceRollback
from tests.callbacks.rollbacks import run
from tests.healing import Classifier, Damage, blobs
from tests.helpers import fit, pack_warnings
from tests.ranks import on_ranks, parallel


@pytest.mark.parametrize("keep", [1, 3])
def test_snapshots_on_disk(keep):
    seen = []

    def look(*_):
        seen.append(sorted(torch.load(path, weights_only=True)["step"] for path in Path("kept").glob("*/*.pt")))

    rollback = DivergenceRollback(20, keep, dirpath=Path("kept"))
    callbacks = Damage(70, finite=True), LambdaCallback(on_train_batch_start=look)
    ((_, restored),), _ = run(Classifier(norm=True), blobs(85), *callbacks, rollback=rollback)
    assert restored == 60
    assert seen[65] == [20, 40, 60][-keep:]
    assert not list(Path("kept").iterdir())


def fill_disk(patch, steps):
    """The write of those steps' snapshots fails part of the way."""
    save = torch.save

    class Full:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, data):
            if self.file.tell() > 500:
                raise OSError(errno.ENOSPC, "No space left on device")
            return self.file.write(data)

    def failing(content, file):
        save(content, Full(file) if isinstance(content, dict) and content.get("step") in steps else file)

    patch.setattr(torch, "save", failing)


@pytest.mark.parametrize("keep", [1, 2])
def test_a_full_disk_costs_a_snapshot_and_a_warning(keep, monkeypatch):
    fill_disk(monkeypatch, [40])
    events, texts = run(Classifier(), blobs(50), Damage(45), rollback=DivergenceRollback(20, keep, dirpath="kept"))
    assert events == [(46, 20)]
    assert "snapshot of step 40 could not be kept on rank 0: OSError: [Errno 28] No space" in texts[0]


def test_without_any_snapshot_a_healthy_run_goes_on_and_a_nan_stops_it():
    Path("file").touch()
    events, texts = run(Classifier(), blobs(5), rollback=DivergenceRollback(dirpath="file/kept"))
    assert (events, len(texts)) == ([], 1)
    remove = LambdaCallback(on_train_batch_start=lambda *_: shutil.rmtree("kept", ignore_errors=True))
    with pack_warnings() as texts, pytest.raises(RuntimeError, match="no snapshot to go back to"):
        fit(Classifier(), blobs(5), Damage(2), remove, DivergenceRollback(dirpath="kept"))
    assert "could not be read" in texts[0]


def test_one_ranks_full_disk_costs_all_ranks_the_snapshot():
    def rank_run(rank):
        fill_disk(pytest.MonkeyPatch(), [40] * rank)
        rollback = DivergenceRollback(20, dirpath="kept")
        return run(Classifier(), blobs(50, rank), Damage(45), rollback=rollback, **parallel("ddp"))

    (events, texts), (other, _) = on_ranks(2, rank_run)
    assert events == other == [(46, 20)]
    assert "could not be kept on rank 1" in texts[0]
