import os
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch

import lightning_gradkit as kit
from lightning_gradkit.report import page, stage
from tests.helpers import Regressor, fit, pack_warnings, regression, weights
from tests.ranks import on_ranks, parallel
from tests.report.pages import Page

pytestmark = pytest.mark.usefixtures("no_charts")
PAGE = Path("gradient_report.html")


class Reader(pl.Callback):
    """Makes each batch take 100 seconds, and notes the steps that the page shows after it."""

    def __init__(self, monkeypatch):
        self.now, self.shown, self.pages = 0, [], []
        monkeypatch.setattr(stage, "time", SimpleNamespace(monotonic=lambda: self.now))

    def on_train_batch_start(self, *_):
        self.now += 100

    def on_train_batch_end(self, *_):
        self.shown.append(int(Page(PAGE).after("Steps applied")) if PAGE.exists() else None)
        self.pages.append(PAGE.read_text() if PAGE.exists() else "")


def test_the_page_is_written_every_five_minutes_and_the_summary_once(monkeypatch, capsys):
    fit(Regressor(), regression(7), kit.GradientReport(), reader := Reader(monkeypatch))
    assert reader.shown == [None, None, 3, 3, 3, 6, 6]
    assert Page(PAGE).after("Steps applied") == "7"
    for sign in ("Still running", 'http-equiv="refresh"'):
        assert sign in reader.pages[-1]
        assert sign not in PAGE.read_text()
    assert capsys.readouterr().out.count("Gradient report") == 1


@pytest.mark.parametrize("never", [None, "inf"])
def test_it_can_be_left_to_the_end(never, monkeypatch):
    report = kit.GradientReport(print_summary=False, refresh_seconds=never)
    fit(Regressor(), regression(5), report, reader := Reader(monkeypatch))
    assert reader.shown == [None] * 5
    assert PAGE.exists()


@pytest.mark.parametrize("seconds", [0, -1, "soon", True])
def test_a_bad_interval_is_refused(seconds):
    with pytest.raises(ValueError, match="`refresh_seconds` must be a number above 0"):
        kit.GradientReport(refresh_seconds=seconds)


def test_a_full_disk_leaves_the_last_whole_page_and_warns_once(monkeypatch):
    def write(self, path, content):
        Path(path).write_bytes(content[:100] if 2 <= reader.now // 100 <= 4 else content)
        if Path(path).stat().st_size < len(content):
            raise OSError("No space left on device")

    monkeypatch.setattr("fsspec.implementations.local.LocalFileSystem.pipe_file", write)
    report, reader = kit.GradientReport(print_summary=False, refresh_seconds=100), Reader(monkeypatch)
    with pack_warnings() as warned:
        fit(Regressor(), regression(6), report, reader)
    assert reader.shown == [1, 1, 1, 1, 5, 6]
    assert ["No space left" in text for text in warned] == [True]
    assert os.listdir() == [PAGE.name]


@pytest.mark.parametrize("broken", ["report.page._chart", "callbacks.report.findings"])
def test_a_crash_in_the_report_does_not_touch_the_run(broken, monkeypatch):
    monkeypatch.setattr(f"lightning_gradkit.{broken}", lambda _: 1 / 0)
    with pytest.warns(kit.GradKitWarning, match="ZeroDivisionError"):
        fit(watched := Regressor(), regression(4), kit.GradientReport(print_summary=False, refresh_seconds=1e-9))
    fit(alone := Regressor(), regression(4))
    assert torch.equal(weights(watched), weights(alone))


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2"])
def test_rank_zero_refreshes_alone(kind, monkeypatch):
    """A collective that only one rank joined would hang or fail."""

    def run(rank):
        model, found = Regressor(), []
        monkeypatch.setattr(page, "render", lambda runs, _: found.append(page.findings(*runs)) or b"")
        report = kit.GradientReport(print_summary=False, refresh_seconds=1e-9)
        fit(model, regression(22), report, **parallel(kind, model))
        return found

    assert on_ranks(2, run) == [[[]] * 23, []]
