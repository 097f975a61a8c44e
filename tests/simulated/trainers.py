"""Lightning on the simulated device, alone or on ranks whose process group follows NCCL's rules."""

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.nn.parallel import DistributedDataParallel

from tests.fresh_ranks import TIMEOUT, on_fresh_ranks
from tests.simulated import device, kernels  # noqa: F401

GROUP_STREAM, SIDE_STREAM = 6, 5


class SimAccelerator(pl.accelerators.Accelerator):
    setup_device = teardown = lambda *_: None
    parse_devices = staticmethod(lambda devices: devices)
    get_parallel_devices = staticmethod(lambda devices: [torch.device("sim", 0)] * devices)
    auto_device_count = staticmethod(lambda: 1)
    is_available = staticmethod(lambda: True)
    name = staticmethod(lambda: "sim")


def on_sim():
    """The Trainer's arguments for one device."""
    strategy = pl.strategies.SingleDeviceStrategy("sim:0", accelerator=SimAccelerator())
    return {"accelerator": "auto", "strategy": strategy, "devices": 1}


def on_sim_ddp(size=2, **options):
    return {"accelerator": "auto", "strategy": SimDDP(**options), "devices": size}


class SimDDP(pl.strategies.DDPStrategy):
    """Builds DDP on a side stream, as Lightning does on CUDA."""

    def __init__(self, **options):
        super().__init__(SimAccelerator(), process_group_backend="simccl", timeout=TIMEOUT, **options)

    def _setup_model(self, model):
        torch.sim.synchronize()
        with device.stream(SIDE_STREAM):
            wrapped = DistributedDataParallel(model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)
        torch.sim.synchronize()
        return wrapped


def on_group_stream(name, written, call):
    device.native.sim_wait(GROUP_STREAM, device.native.sim_stream())
    with device.stream(GROUP_STREAM):
        for tensor in written:
            device.touch(tensor, True, name)
        call().wait()
        future = torch.futures.Future(devices=["sim:0"])
        future.set_result(written)
    return _create_work_from_future(future)


class SimGroup(dist.ProcessGroup):
    """NCCL's rules over gloo on loopback.

    A collective runs on the group's own stream after waiting for the current one, `wait()` orders the current
    stream and not the host, and a CPU tensor can't be reduced.
    """

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def allreduce(self, tensors, options=None):
        if tensors[0].is_cpu:
            raise RuntimeError("No backend type associated with device type cpu")
        options = options or dist.AllreduceOptions()
        return on_group_stream("allreduce", tensors, lambda: self.gloo.allreduce([device.on_host(tensors[0])], options))

    def broadcast(self, tensors, options):
        if not tensors[0].is_contiguous():
            raise ValueError("Tensors must be contiguous")
        return on_group_stream("broadcast", tensors, lambda: self.gloo.broadcast([device.on_host(tensors[0])], options))

    def allgather(self, outputs, inputs, options=None):
        hosts = [list(map(device.on_host, outputs[0]))], [device.on_host(inputs[0])]
        return on_group_stream("allgather", outputs[0], lambda: self.gloo.allgather(*hosts))

    def all_gather_single(self, output, tensor, options=None):
        return self.allgather([list(output.view(self.size(), *tensor.shape))], [tensor])

    def barrier(self, opts=None):
        work = on_group_stream("barrier", [], self.gloo.barrier)
        device.native.sim_sync(GROUP_STREAM)
        return work

    def getBackendName(self):
        return "simccl"


dist.Backend.register_backend("simccl", SimGroup, devices=["sim"])


def on_sim_ranks(function, *arguments):
    return on_fresh_ranks("simccl", 2, function, *arguments)
