"""Allocations that really fail, under a process limit on a CPU."""

import ctypes
import gc
import re
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

import lightning_gradkit as kit
from tests.helpers import (
    Regressor,
    assert_same_training,
    fit,
    in_windows,
    pack_warnings,
    plain_torch,
    regression,
    weights,
)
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


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
@pytest.mark.parametrize("beside", [(), (kit.GradientGuard,)])
def test_memory_runs_out_in_the_first_write_to_a_buffer_that_a_snapshot_shares(beside):
    class Queueing(Regressor):
        def loss(self, batch):
            activations = torch.empty(len(batch[0]) * 40 * MEGABYTE, dtype=torch.uint8)
            if self.global_step:
                self.queue[0] += len(batch[0])
            del activations
            return super().loss(batch)

    batches = regression(0, [2, 6, 2])

    def run(rank):
        model = Queueing()
        model.register_buffer("queue", torch.zeros(25 * MEGABYTE))
        with pack_warnings():
            trainer = fit(model, batches, Limit(), kit.OOMSplit(), *(make() for make in beside))
        found = weights(model), float(model.queue[0]), trainer.callback_metrics["grad/split_batches"]
        del model, trainer
        gc.collect()  # a wrong count of those who share the memory aborts here
        return found

    ((found, queued, splits),) = on_ranks(1, run)
    assert (queued, splits) == (8, 1)
    assert_same_training(found, plain_torch(Regressor(), in_windows(batches, 1)), Regressor())
