"""Real processes on loopback, forked so that a case costs well under a second."""

import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from tests.helpers import flat, weights

TIMEOUT = timedelta(seconds=60)


def on_ranks(size, function):
    """Each rank's result of `function(rank)`. A hang or an error on any rank fails the test."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        context = multiprocessing.get_context("fork")
        processes = [context.Process(target=_rank, args=(rank, size, folder, function)) for rank in range(size)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + TIMEOUT.total_seconds()
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        hung = [rank for rank, process in enumerate(processes) if process.is_alive()]
        for process in processes:
            process.kill()
        errors = "\n".join(path.read_text() for path in sorted(folder.glob("*.error")))
        assert not errors, errors
        assert not hung, f"ranks {hung} hang"
        return [torch.load(folder / f"{rank}.result", weights_only=False) for rank in range(size)]


def _rank(rank, size, folder, function):
    try:
        torch.set_num_threads(1)
        os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT="0")
        if os.uname().sysname == "Linux":
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{folder}/store", TIMEOUT, world_size=size, rank=rank)
        torch.save(function(rank), folder / f"{rank}.result")
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc(-6)}")
    finally:
        os._exit(0)


class CPUFSDPStrategy(FSDPStrategy):
    """Lightning's FSDP1 insists on a GPU, though torch's runs on gloo."""

    def _setup_model(self, model):
        def wrap_each_layer(module, recurse, **_):
            return recurse or isinstance(module, (nn.Linear, nn.Embedding))

        options = {"device_id": torch.device("cpu"), "auto_wrap_policy": wrap_each_layer, **self.kwargs}
        if self.cpu_offload.offload_params:
            # Offloading asks for these two, which only an accelerator has. The rank is a process of its own.
            torch.Tensor.pin_memory = lambda tensor: tensor.detach().clone()
            torch.cpu.Stream.synchronize = lambda _: None
        return FullyShardedDataParallel(
            model, sharding_strategy=self.sharding_strategy, cpu_offload=self.cpu_offload, **options
        )


def parallel(kind, model=None, size=2, **options):
    """Trainer arguments for "ddp", "fsdp1" or "fsdp2". For "fsdp2", `model` is made to shard itself."""
    if kind == "ddp":
        return {"strategy": DDPStrategy(timeout=TIMEOUT, **options), "devices": size}
    if kind == "fsdp1":
        return {"strategy": CPUFSDPStrategy(timeout=TIMEOUT, **options), "devices": size}

    def configure_model(self):
        for layer in self.modules():
            if isinstance(layer, (nn.Linear, nn.Embedding)):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    model.__class__ = type(type(model).__name__, (type(model),), {"configure_model": configure_model})
    strategy = ModelParallelStrategy(data_parallel_size=size, tensor_parallel_size=1, timeout=TIMEOUT, **options)
    return {"strategy": strategy, "devices": size}


def whole_weights(trainer):
    if isinstance(trainer.strategy, FSDPStrategy):
        shards = [None] * trainer.world_size
        dist.all_gather_object(
            shards, [parameter.detach().clone() for parameter in trainer.lightning_module.parameters()]
        )
        return flat(torch.cat(parts) for parts in zip(*shards, strict=True))
    return weights(trainer.lightning_module)


def all_weights(trainer):
    """As `whole_weights`, and also for FSDP1's flat parameters."""
    if not isinstance(trainer.strategy.model, FullyShardedDataParallel):
        return weights(trainer.lightning_module)
    with FullyShardedDataParallel.summon_full_params(trainer.strategy.model):
        return weights(trainer.lightning_module)
