"""DDP and FSDP on CUDA tensors. NCCL takes a GPU for each rank, and ranks on gloo can share one."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import lightning_gradkit as kit
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.ops.shards import Sharding
from tests.fresh_ranks import TIMEOUT, on_fresh_ranks
from tests.gpu import DEVICE
from tests.helpers import (
    MemoryLogger,
    Regressor,
    assert_same_training,
    fit,
    in_windows,
    plain_torch,
    poisoned,
    regression,
    short_at,
    weights,
)


def device_of(rank):
    return torch.device("cuda", rank % torch.cuda.device_count()) if DEVICE == "cuda" else torch.device("cpu")


def ranks_for(backend):
    return 2 if backend == "gloo" else min(2, torch.cuda.device_count())


def recover(rank):
    size, model = dist.get_world_size(), Regressor()
    batches = regression(8 * size)[rank::size]
    if rank == size - 1:
        short_at(model, {1: "backward", 2: "forward"}, layer=model.middle, fits=4)
        batches[5] = poisoned(batches[5])
    watching = kit.GradientStatsLogger(), kit.GradientHistogramLogger(1)
    acting = kit.OOMSplit(), kit.GradientGuard(), kit.GradientNormClipping(0.1), kit.GradientAccumulation(2, "samples")
    devices = list(map(device_of, range(size)))
    strategy = DDPStrategy(parallel_devices=devices, process_group_backend=dist.get_backend(), timeout=TIMEOUT)
    fit(model, batches, *watching, *acting, accelerator=DEVICE, strategy=strategy, logger=MemoryLogger())
    return weights(model)


BACKENDS = ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_ddp_through_a_lack_of_memory_and_a_bad_step(backend):
    size = ranks_for(backend)
    windows = in_windows(regression(8 * size), 2 * size)
    exact = plain_torch(Regressor(), [*windows[:2], windows[3]], max_norm=0.1)
    for trained in on_fresh_ranks(backend, size, recover):
        assert_same_training(trained, exact, Regressor(), 1e-4)


class Gathering(Regressor):
    def loss(self, batch):
        self.all_gather(batch[0].sum())
        return super().loss(batch)


class Normalising(Regressor):
    """SyncBatchNorm makes its exchanges, but adds nothing, so that a split stays exact."""

    def loss(self, batch):
        return super().loss(batch) + 0 * self.norm(batch[0].clone().requires_grad_()).sum()


def recover_together(rank, kind):
    size, model = dist.get_world_size(), Gathering() if kind == "all_gather" else Normalising()
    options = {"parallel_devices": list(map(device_of, range(size))), "process_group_backend": dist.get_backend()}
    strategy = DDPStrategy(**options, timeout=TIMEOUT)
    if kind == "SyncBatchNorm":
        model.norm = nn.SyncBatchNorm(4, affine=False, track_running_stats=False)
    if rank == size - 1:
        short_at(model, {2: "backward", 5: "forward"}, layer=model.middle, fits=4)
    acting = kit.OOMSplit(), kit.GradientAccumulation(2, "samples")
    fit(model, regression(8 * size)[rank::size], *acting, accelerator=DEVICE, strategy=strategy)
    return weights(model)


@pytest.mark.parametrize("kind", ["all_gather", pytest.param("SyncBatchNorm", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_ranks_that_wait_for_each_other_split_together(backend, kind):
    size = ranks_for(backend)
    exact = plain_torch(Regressor(), in_windows(regression(8 * size), 2 * size))
    for trained in on_fresh_ranks(backend, size, recover_together, kind):
        assert_same_training(trained, exact, Regressor(), 1e-4)


def offloaded(rank):
    device, size, layer = device_of(rank), dist.get_world_size(), nn.Linear(8, 8)
    torch.get_device_module(device).set_device(device)
    offload = CPUOffloadPolicy(pin_memory=DEVICE == "cuda")
    fully_shard(layer, mesh=init_device_mesh(DEVICE, (size,)), offload_policy=offload)
    layer(torch.ones(2, 8, device=device)).sum().backward()
    gradients = Gradients(list(layer.parameters()), ["weight", "bias"], Sharding(size))
    gradients.scale_(0.5)
    return gradients.device.type, float(gradients.norm()), float(gradients.fractions()[1])


@pytest.mark.skipif(DEVICE == "cpu" and torch.__version__ < "2.8", reason="FSDP2 needs an accelerator")
def test_fsdp_with_cpu_offload():
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    for found in on_fresh_ranks(backend, ranks_for(backend), offloaded):
        assert found == ("cpu", pytest.approx(72**0.5), 0)
