"""Each run keeps its own report and incidents, and our tags never cost the user a run, whatever the logger."""

import math
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger

import lightning_gradkit as kit
from tests.helpers import Given, fit, pack_warnings, rows

pytestmark = pytest.mark.usefixtures("no_charts")


def mlflow():
    return MLFlowLogger(tracking_uri=f"file:{Path('mlruns').resolve()}")


def wandb():
    import wandb

    wandb.finish()
    return WandbLogger(offline=True, settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off"))


LOGGERS = {
    "tensorboard": lambda: TensorBoardLogger("logs"),
    "csv": lambda: CSVLogger("logs"),
    "mlflow": mlflow,
    "wandb": wandb,
}


@pytest.fixture(
    params=["tensorboard", "csv", *(pytest.param(name, marks=pytest.mark.integration) for name in ("mlflow", "wandb"))]
)
def make_logger(request, tmp_path, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    yield LOGGERS[request.param]
    if request.param == "wandb":
        import wandb

        wandb.finish()
        wandb.teardown()


def test_two_runs_get_a_folder_each(make_logger):
    folders = []
    for mark in (1, 2):
        report = kit.GradientReport(print_summary=False)
        with pytest.warns(kit.GradKitWarning, match="skipped step 1"):
            fit(Given(2), rows([1, 1], [math.nan, mark]), kit.GradientGuard(), report, logger=make_logger())
        folders.append(Path(report.path).parent)
    assert folders[0] != folders[1]
    for mark, folder in enumerate(folders, 1):
        assert (folder / "gradient_report.html").exists()
        (batch,) = torch.load(folder / "incidents" / "step1-rank0.pt", weights_only=True)["batches"]
        assert batch["arguments"]["batch"][0, 1] == mark


@pytest.mark.integration
def test_mlflow_still_lists_its_runs():
    logger = mlflow()
    fit(Given(), rows(1), kit.GradientReport(print_summary=False), logger=logger)
    experiments = [each.experiment_id for each in logger.experiment.search_experiments()]
    assert [run.info.run_id for run in logger.experiment.search_runs(experiments)] == [logger.run_id]


@pytest.mark.integration
@pytest.mark.parametrize("first_batch", [0, 2])
@pytest.mark.parametrize("tag", ["grad_norm", "weight_norm", "grad", "gradients"])
def test_a_users_tag_that_is_a_folder_of_ours_in_mlflows_file_store(tag, first_batch):
    class Logging(Given):
        def training_step(self, batch, batch_idx):
            if batch_idx >= first_batch:
                self.log(tag, float(batch_idx))
            return self.loss(batch)

    model, logger = Logging(), mlflow()
    with pack_warnings() as texts:
        fit(model, rows(1, 1, 1, 1), kit.GradientStatsLogger(), kit.GradientHistogramLogger(1), logger=logger)
    assert model.weight.item() == -4
    assert len(texts) <= 1
    logged = [each.value for each in logger.experiment.get_metric_history(logger.run_id, tag)] if not texts else None
    assert logged == list(range(first_batch, 4)) or (texts and tag in texts[0])
