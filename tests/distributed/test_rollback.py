"""Passes of sharded models that fail at any operator, with plain torch."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_gradkit.distributed.fsdp1 import FSDP1Rollback
from lightning_gradkit.distributed.fsdp2 import FSDP2Rollback
from lightning_gradkit.distributed.lockstep import Abandoned
from lightning_gradkit.distributed.rollback import GradientRollback
from tests.distributed.faults import FailAt
from tests.distributed.test_lockstep import all_ranks, in_lockstep
from tests.helpers import out_of_memory
from tests.ranks import on_ranks


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3))


def fsdp2(shape=(2,), root=True, **options):
    model = network()
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    for module in (model[0], model[2], model if root else model[4]):
        fully_shard(module, mesh=mesh, **options)
    parameters = list(model.parameters())
    return model, FSDP2Rollback(model, GradientRollback(lambda: parameters))


def fsdp2_of_older_torch():
    if hasattr(FSDPState, "_reset_iter_state"):
        del FSDPState._reset_iter_state  # Only this rank's process loses it.
    return fsdp2()


def fsdp1(**options):
    policy = ModuleWrapPolicy([nn.Linear])
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), auto_wrap_policy=policy, **options)
    return model, FSDP1Rollback(model)


def tensor_parallel():
    model = parallelize_module(
        network(), init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )
    return model, GradientRollback(lambda: list(model.parameters()))


HALF = MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
LAYOUTS = {
    "fsdp2 on a torch without its own reset": fsdp2_of_older_torch,
    "fsdp2 with several roots": partial(fsdp2, root=False),
    "fsdp2 kept whole": partial(fsdp2, reshard_after_forward=False),
    "fsdp2 unreduced": fsdp2,
    "fsdp2 hybrid": partial(fsdp2, (2, 2)),
    "fsdp1": fsdp1,
    "fsdp1 views": partial(fsdp1, use_orig_params=True, forward_prefetch=True),
    "fsdp1 zero2": partial(fsdp1, use_orig_params=True, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "fsdp1 whole": partial(fsdp1, use_orig_params=True, sharding_strategy=ShardingStrategy.NO_SHARD),
    "fsdp1 bf16": partial(fsdp1, use_orig_params=True, mixed_precision=HALF),
    "tensor parallel": tensor_parallel,
}


def train(name, rank, lockstep, failures):
    """The local weights after two steps of two micro-batches. `failures` gives each attempt's failing operator."""
    model, rollback = LAYOUTS[name]()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    generator = torch.Generator().manual_seed(0 if name == "tensor parallel" else rank)
    abandoned = operators = 0
    for index in range(4):
        batch, last = torch.randn(5, 4, generator=generator), index % 2 == 1
        if name == "fsdp2 unreduced":
            model.set_requires_gradient_sync(last)
        if name == "fsdp2 hybrid":
            model.set_requires_all_reduce(last)
        while True:
            fault = FailAt(next(failures))

            def work(batch=batch, fault=fault):
                with fault:
                    model(batch).square().mean().backward()
                if fault.number:  # The pass had fewer operators.
                    raise out_of_memory()

            if last:
                rollback.set_aside()
            if not isinstance(lockstep.run(work), Abandoned):
                rollback.commit()
                break
            rollback.roll_back()
            abandoned += 1
        # Not the first pass's count, which has work in it that torch caches.
        operators = fault.count
        if last:
            optimizer.step()
            optimizer.zero_grad()
    local = [p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()]
    return torch.cat([p.detach().flatten() for p in local]), abandoned, operators


def unprotected(name, rank):
    class Alone:
        def run(self, work):
            return work()

    class Nothing:
        set_aside = commit = staticmethod(lambda: None)

    build = LAYOUTS[name]
    LAYOUTS[name] = lambda: (build()[0], Nothing())
    try:
        return train(name, rank, Alone(), iter(int, 1))
    finally:
        LAYOUTS[name] = build


@pytest.mark.parametrize("name", LAYOUTS)
def test_training_with_abandoned_passes_equals_training_without(name):
    size = 4 if name == "fsdp2 hybrid" else 2

    def run(rank):
        wanted, _, operators = unprotected(name, rank)
        operators = int(all_ranks().table([operators])[0][0])
        rng = random.Random(name)

        def failures():
            while True:
                for _ in range(3):
                    failing = rng.sample(range(size), rng.randint(1, 2))
                    yield [rng.randint(1, operators) if r in failing else 0 for r in range(size)][rank]
                yield 0

        with in_lockstep() as lockstep:
            found, abandoned, _ = train(name, rank, lockstep, failures())
        torch.testing.assert_close(found, wanted, rtol=1e-6, atol=1e-7)
        return abandoned

    assert on_ranks(size, run) == [12] * size
