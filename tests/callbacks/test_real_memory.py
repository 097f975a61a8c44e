"""Allocations that really fail: under a process limit on a CPU, and on a CUDA device."""

import ctypes
import re
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

import lightning_gradkit as kit
from tests.helpers import Regressor, assert_same_training, fit, in_windows, plain_torch, regression, weights
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")

MEGABYTE = 1 << 20


class Hungry(Regressor):
    """Needs 40 MB for each sample, in the given phase, between its first and its middle layer."""

    def __init__(self, phase):
        super().__init__()

        def allocate(tensor):
            torch.empty(len(tensor) * 40 * MEGABYTE, dtype=torch.uint8, device=tensor.device)

        def hook(module, inputs, output):
            allocate(output) if phase == "forward" else output.register_hook(allocate)

        self.first.register_forward_hook(hook)


class Limit(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 1 and trainer.global_rank == trainer.world_size - 1:
            import resource

            # Keep large blocks out of the heap inherited from other tests. With room at its top,
            # glibc grows it to the limit, and fragments it until no sample fits.
            libc = ctypes.CDLL(None)
            libc.mallopt(-3, MEGABYTE)  # M_MMAP_THRESHOLD
            libc.mallopt(-1, MEGABYTE)  # M_TRIM_THRESHOLD
            libc.malloc_trim(0)
            used = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
            resource.setrlimit(resource.RLIMIT_DATA, (used + 300 * MEGABYTE, resource.RLIM_INFINITY))


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_split_under_a_real_memory_limit(phase, ranks):
    data = [regression(0, [2, 3, 64, 2, 64, 3], seed=rank) for rank in range(ranks)]

    def run(rank):
        model, options = Hungry(phase), parallel("ddp") if ranks > 1 else {}
        trainer = fit(model, data[rank], Limit(), kit.OOMSplit(), kit.GradientAccumulation(3), **options)
        return weights(model), trainer.callback_metrics["grad/split_batches"]

    windows = [[batch for batches in data for batch in batches[at : at + 3]] for at in (0, 3)]
    for found, splits in on_ranks(ranks, run):
        assert splits == 2
        assert_same_training(found, plain_torch(Regressor(), windows), Regressor())


@pytest.mark.gpu
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_split_on_a_real_cuda_failure(phase):
    batches, model = regression(0, [2, 3, 64, 2, 64, 3]), Hungry(phase)
    torch.cuda.set_per_process_memory_fraction(500 * MEGABYTE / torch.cuda.get_device_properties(0).total_memory)
    try:
        trainer = fit(model, batches, kit.OOMSplit(), kit.GradientAccumulation(3), accelerator="cuda", devices=1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert trainer.callback_metrics["grad/split_batches"] == 2
    assert_same_training(weights(model), plain_torch(Regressor(), in_windows(batches, 3)), Regressor())
