"""A logger, disk or stream that fails gives one warning that names it, and training goes on as it would have."""

import io
import math
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger

import lightning_gradkit as kit
from tests.helpers import (
    Given,
    MemoryLogger,
    Regressor,
    fit,
    loader,
    out_of_memory,
    pack_warnings,
    regression,
    rows,
    weights,
)
from tests.pieces import build, trainer_with
from tests.ranks import all_weights, on_ranks, parallel
from tests.scripts import ROOT

pytestmark = pytest.mark.usefixtures("no_charts")


def trains_as_stock(*pieces, **options):
    """The pack's warnings in a run that has to end with the weights of a run without it."""
    watched, stock = Regressor(), Regressor()
    with pack_warnings() as texts:
        trainer_with(*pieces, **options).fit(watched, loader(regression(4)))
    fit(stock, regression(4))
    assert torch.equal(weights(watched), weights(stock))
    return texts


class Unreachable(MemoryLogger):
    def __init__(self, error, after=0):
        super().__init__()
        self.error, self.after = error, after

    def log_metrics(self, metrics, step=None):
        if step >= self.after:
            raise self.error


@pytest.mark.parametrize("after", [0, 3])
@pytest.mark.parametrize("error", [ConnectionError("down"), KeyError("run"), MemoryError()], ids=repr)
@pytest.mark.parametrize("names", [["histograms"], ["stats"], ["guard"], ["histograms", "stats", "skip"]], ids="+".join)
def test_a_failing_logger(names, error, after):
    healthy = MemoryLogger()
    (text,) = trains_as_stock(*build(*names), logger=[Unreachable(error, after), healthy])
    assert "Unreachable" in text
    assert {step for step, _ in healthy.rows} >= {0, 1, 2, 3}


def test_a_failing_logger_on_rank_0_leaves_no_rank_waiting():
    def run(rank):
        pieces, logger = build("histograms", "stats", "report"), Unreachable(OSError())
        return len(trains_as_stock(*pieces, logger=logger, **parallel("ddp")))

    assert on_ranks(2, run) == [1, 0]


def test_a_full_disk_under_tensorboard(monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("torch.utils.tensorboard.writer.FileWriter.add_event", full)
    (text,) = trains_as_stock(*build("histograms", "stats"), logger=TensorBoardLogger("logs", default_hp_metric=False))
    assert "TensorBoardLogger" in text


@pytest.fixture
def blocked():
    """A folder that can't be made, not even by root."""
    Path("occupied").touch()
    return "occupied/folder"


def test_a_report_folder_that_cannot_be_made(blocked, capsys):
    report = kit.GradientReport(dirpath=blocked)
    (text,) = trains_as_stock(report)
    assert blocked in text
    assert report.path is None
    assert "Steps applied" in capsys.readouterr().out


def test_an_incident_folder_that_cannot_be_made(blocked):
    model = Given()
    with pack_warnings() as texts:
        fit(model, rows(1, math.nan, 2), kit.GradientGuard(incident_dir=blocked))
    assert model.weight.item() == -3
    assert sum("occupied" in text for text in texts) == 1


def closed_file():
    stream = io.StringIO()
    stream.close()
    return stream


def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    return io.TextIOWrapper(io.FileIO(writing, "w"), write_through=True)


@pytest.mark.parametrize("make_stream", [closed_file, closed_pipe])
def test_a_closed_standard_output(make_stream, monkeypatch):
    report, stream = kit.GradientReport(), make_stream()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        (text,) = trains_as_stock(report)
    stream.close()
    assert any(word in text.lower() for word in ("output", "stdout"))
    assert Path(report.path).exists()


def test_a_failing_watcher_does_not_hide_the_error_that_ends_a_run(blocked, monkeypatch):
    class Failing(Given):
        def on_train_epoch_end(self):
            raise KeyError("the user's own")

    monkeypatch.setattr(sys, "stdout", closed_file())
    with pytest.raises(KeyError, match="the user's own"), pack_warnings():
        fit(Failing(), rows(1), kit.GradientReport(dirpath=blocked), *build("stats"), logger=Unreachable(OSError()))


@pytest.mark.integration
def test_a_script_whose_reader_has_gone_exits_with_0():
    """Python flushes standard output once more as it exits, and text that is still in the buffer makes that fail."""
    code = "from tests.helpers import *; import lightning_gradkit as k; fit(Given(), rows(1), k.GradientReport())"
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": paths, "PYTHONUNBUFFERED": ""}
    with closed_pipe() as pipe:
        done = subprocess.run(
            [sys.executable, "-c", code], stdout=pipe, stderr=subprocess.PIPE, env=environment, text=True, timeout=280
        )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("kind", "target", "lost"),
    [
        ("fsdp2", "ops.updates.clone_all", "update_ratio/"),
        ("fsdp1", "ops.updates.clone_all", "update_ratio/"),
        ("fsdp2", "ops.gradients.count_values", "grad/zero_fraction"),
        ("fsdp2", "histograms.histogram.count_buckets", "gradients/"),
        ("fsdp2", "ops.activations.ActivationSums.add", None),
        ("ddp", "ops.activations.ActivationSums.add", None),
        ("ddp", "callbacks.noise_scale._NoiseStage._sums", "grad/noise_scale"),
    ],
)
def test_a_measurement_that_runs_out_of_memory_on_one_rank_costs_only_its_figure(kind, target, lost):
    def run(rank):
        def trained(*pieces):
            model, logger = Regressor(), MemoryLogger()
            trainer = fit(model, regression(4, seed=rank), *pieces, logger=logger, **parallel(kind, model))
            return all_weights(trainer), {tag: logger.values(tag) for tag in logger.tags}

        pieces = [kit.GradientStatsLogger(1), kit.GradientHistogramLogger(1), kit.ActivationStatsLogger(1)]
        pieces += [kit.GradientReport(print_summary=False), *[kit.GradientNoiseScale(1)] * (kind == "ddp")]
        fault = mock.patch(f"lightning_gradkit.{target}", side_effect=out_of_memory())
        with pack_warnings() as texts, fault if rank else nullcontext():
            watched, figures = trained(*pieces)
        return torch.equal(watched, trained()[0]), figures, set(texts)

    (same, figures, texts), (same_there, _, texts_there) = on_ranks(2, run)
    assert (same, same_there, texts) == (True, True, set())
    assert ["could not be measured, because of OutOfMemoryError" in text for text in texts_there] == [True]
    assert all(map(math.isfinite, figures["grad/norm"]))
    assert all(math.isnan(value) for tag in figures if lost and tag.startswith(lost) for value in figures[tag])
