import socket
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import Tagger, assert_same_training, in_windows, plain_torch
from tests.launched import data
from tests.scripts import ROOT, python

pytestmark = [pytest.mark.integration, pytest.mark.skipif(sys.platform != "linux", reason="uses the `lo` interface")]


@pytest.mark.parametrize("launcher", ["ddp", "ddp_spawn", "torchrun"])
def test_the_real_launchers(launcher):
    command = ["-m", "tests.launched", launcher]
    if launcher == "torchrun":
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ]
        command = [*torchrun, "-m", "tests.launched", "ddp"]
    output = python(*command, PYTHONPATH=str(ROOT), GLOO_SOCKET_IFNAME="lo")
    first, second = torch.load("rank0.pt"), torch.load("rank1.pt")
    windows = [a + b for a, b in zip(in_windows(data(0), 2), in_windows(data(1), 2), strict=True)]
    assert torch.equal(first, second)
    assert_same_training(first, plain_torch(Tagger(), windows, 0.2), Tagger(), 5e-3)
    assert output.count("Gradient report") == 1
    assert "ran out of memory: 2, with 0 of" in Path("gradient_report.html").read_text()
