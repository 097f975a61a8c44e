"""The real logger packages, offline, with what they wrote read back from disk."""

import csv
import json
import zipfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CometLogger, CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger

from lightning_gradkit import GradientHistogramLogger, GradientStatsLogger
from tests.helpers import Given, MemoryLogger, fit, pack_warnings, read_events

SIZE = 20_000


def gradient():
    """Both signs over 20 decades: more buckets than W&B takes, and smaller values than Comet's grid has."""
    return torch.randn(SIZE).sign() * torch.logspace(-20, 0, SIZE)


def run(*loggers):
    values = gradient()
    fit(Given(SIZE), [values[None]] * 3, GradientHistogramLogger(2), GradientStatsLogger(), logger=list(loggers))
    return values.double().numpy()


def test_csv_gets_quantiles_beside_tensorboard():
    table, board = CSVLogger("csv"), TensorBoardLogger("board", prefix="run")
    values = run(table, board)
    with Path(table.log_dir, "metrics.csv").open() as file:
        lines = list(csv.DictReader(file))
    quantiles = [line for line in lines if line["gradients/weight/p99"]]
    assert [line["step"] for line in quantiles] == ["0", "2"]
    assert float(quantiles[0]["gradients/weight/p99"]) == pytest.approx(np.quantile(values, 0.99), rel=0.04)
    assert float(quantiles[0]["gradients/weight/min"]) == values.min()
    assert [float(line["grad/norm"]) for line in lines if line["grad/norm"]] == pytest.approx(
        [np.linalg.norm(values)] * 3
    )
    assert read_events(board.log_dir).Histograms("run-gradients/weight")[0].histogram_value.num == SIZE


def test_a_failing_logger_warns_once_and_spares_the_others():
    class Broken(MemoryLogger):
        def log_metrics(self, metrics, step=None):
            raise OSError("disk full")

    healthy = MemoryLogger()
    with pack_warnings() as texts:
        run(Broken(), healthy)
    assert len(texts) == 1
    assert "Broken failed: OSError('disk full')" in texts[0]
    assert list(healthy.series("grad/norm")) == [0, 1, 2]


@pytest.mark.integration
def test_mlflow(tmp_path):
    logger = MLFlowLogger(tracking_uri=(tmp_path / "mlruns").as_uri())
    values = run(logger)
    history = logger.experiment.get_metric_history(logger.run_id, "gradients/weight/max")
    assert [(metric.step, metric.value) for metric in history] == [(0, values.max()), (2, values.max())]


def wandb_history(path):
    """The history rows in a `.wandb` file, which holds protobuf records in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, payload = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (room := -at % 32768) and room < 7:
            at += room
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        payload, at = payload + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            record, payload = Record.FromString(payload), b""
            yield {item.key or ":".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}


@pytest.mark.integration
def test_wandb(tmp_path, monkeypatch):
    import wandb

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off")
    try:
        values = run(WandbLogger(save_dir=tmp_path, offline=True, settings=settings))
    finally:
        wandb.finish()
        wandb.teardown()
    history = list(wandb_history(next(tmp_path.glob("wandb/offline-run-*/*.wandb"))))
    drawn = [row for row in history if "gradients/weight:values" in row]
    assert [row["trainer/global_step"] for row in drawn] == [0, 2]
    counts, edges = drawn[0]["gradients/weight:values"], drawn[0]["gradients/weight:bins"]
    assert len(counts) == 512
    assert np.histogram(values, edges)[0].tolist() == pytest.approx(counts, abs=1)
    assert sum(counts) == SIZE


@pytest.mark.integration
def test_comet(tmp_path):
    import comet_ml
    from comet_ml.data_structure import Histogram

    quiet = ("log_env_details", "log_git_metadata", "log_git_patch", "log_code", "auto_log_co2", "auto_output_logging")
    experiment = comet_ml.OfflineExperiment(offline_directory=str(tmp_path), **dict.fromkeys(quiet, False))
    # With `online=False`, Lightning's logger switches Comet off and nothing is written.
    with patch.object(comet_ml, "start", lambda **_: experiment):
        logger = CometLogger(online=False)
    try:
        values = run(logger)
    finally:
        experiment.end()
    with zipfile.ZipFile(next(tmp_path.glob("*.zip"))) as archive:
        messages = [json.loads(line)["payload"] for line in archive.read("messages.json").splitlines()]
        uploads = [m for m in messages if m.get("additional_params", {}).get("fileName") == "gradients/weight"]
        assert [upload["additional_params"]["step"] for upload in uploads] == [0, 2]
        histogram = Histogram.from_json(json.loads(archive.read(uploads[0]["file_path"])), verbose=False)
    middle = len(histogram.counts) // 2
    assert histogram.counts.sum() == SIZE
    assert histogram.counts[:middle].sum() == pytest.approx((values < -1e-12).sum(), rel=0.01)
    assert histogram.counts[middle + 1 :].sum() == pytest.approx((values > 1e-12).sum(), rel=0.01)
