"""A gloo worker that is still freeing tensors when Python exits aborts the process."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import lightning_gradkit as kit
from lightning_gradkit.distributed import network_threads
from tests.helpers import Regressor, fit, regression
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.integration


def pauses_in_fit(folder, busy_for):
    """On a stand-in for /proc, with a worker that runs for that many pauses, another thread, and one that has ended."""
    worker, other, _ = threads = [folder / name for name in "123"]
    for each in threads:
        each.mkdir(parents=True)
    (worker / "stat").write_text("1 (pt_gloo_runloop) R 0")
    (other / "stat").write_text("2 (python) R 0")
    pauses = []

    def sleep(seconds):
        pauses.append(seconds)
        if len(pauses) == busy_for:
            (worker / "stat").write_text("1 (pt_gloo_runloop) S 0")

    network_threads._THREADS, network_threads.time = folder, SimpleNamespace(sleep=sleep)
    fit(Regressor(), regression(2), kit.GradientGuard(), **parallel("ddp"))
    return pauses


def test_a_fit_ends_once_the_workers_rest_or_after_two_seconds(tmp_path):
    first, second = on_ranks(2, lambda rank: pauses_in_fit(tmp_path / str(rank), None if rank else 3))
    assert len(first) == 3
    assert sum(second) == pytest.approx(2)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_torch_gives_its_workers_that_name():
    def names(rank):
        fit(Regressor(), regression(2), **parallel("ddp"))
        return [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]

    assert all(network_threads._WORKER_THREAD in each for each in on_ranks(2, names))
