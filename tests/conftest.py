import gc
import logging
import os

import pytest
import torch
from torch._dynamo import convert_frame

from lightning_gradkit.ops import tensors

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    COMET_ERROR_TRACKING_ENABLE="false",
    COMET_DISABLE_AUTO_LOGGING="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_ALLOW_FILE_STORE="true",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
)
# Ranks are forked from this process, which is safe only while it has no team of compute threads.
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    # Recovery from lack of memory collects garbage, which would otherwise walk all imported modules each time.
    gc.freeze()


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    environment = dict(os.environ)
    torch.manual_seed(0)
    # The first torch.compile in a process turns this off for good.
    torch.distributions.Distribution.set_default_validate_args(True)
    yield
    # Accumulation follows no pass in a process that has compiled. A whole reset would import torch's CUDA graphs.
    convert_frame.FRAME_COUNTER = 0
    convert_frame.FRAME_COMPILE_COUNTER.clear()
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def accelerator_paths(monkeypatch):
    """Run the code that is meant for accelerators, on CPU tensors."""
    monkeypatch.setattr(tensors, "CPU_DEVICE_TYPES", set())


@pytest.fixture(params=["host", "accelerator"])
def both_paths(request):
    if request.param == "accelerator":
        request.getfixturevalue("accelerator_paths")


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing the report's charts takes far longer than a tiny run."""
    monkeypatch.setattr("lightning_gradkit.report.page._chart", lambda history: "")
