"""Ranks that wait for each other inside a pass, on the simulated device.

Joint recovery follows collectives through torch's dispatcher, which `SimGroup` bypasses. So these ranks have a real
gloo group, whose operators get kernels for the device that keep NCCL's rules for streams.
"""

import threading
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Work
from torch.utils._pytree import tree_leaves, tree_map_only

import lightning_gradkit as kit
from tests.fresh_ranks import on_fresh_ranks
from tests.helpers import (
    Regressor,
    assert_same_training,
    fit,
    in_windows,
    pack_warnings,
    plain_torch,
    regression,
    short_at,
    weights,
)
from tests.simulated import device
from tests.simulated.kernels import CPU_KEYS
from tests.simulated.trainers import SimDDP, on_group_stream, on_sim_ddp

PLANS = [{}, {2: "forward"}, {2: "backward"}, {3: "backward", 4: "forward"}]


def _collective(name, *arguments):
    def call():
        hosts = tree_map_only(torch.Tensor, device.on_host, arguments)
        return Work.unbox(getattr(torch.ops.c10d, name).default.redispatch(CPU_KEYS, *hosts)[1])

    return arguments[0], on_group_stream(name, tree_leaves(arguments[0]), call).boxed()


def with_device_collectives():
    """Lasts as long as the result is held."""
    library = torch.library.Library("c10d", "IMPL")
    for name in ("allreduce_", "allgather_", "broadcast_"):
        library.impl(name, partial(_collective, name), "PrivateUse1")
    SimDDP.barrier = lambda *_, **__: dist.all_reduce(torch.ones(1))
    return library


class Exchange(torch.autograd.Function):
    """Makes a collective call in each direction, as SyncBatchNorm does."""

    threads = set()

    @staticmethod
    def forward(context, x):
        dist.all_reduce(torch.ones(2, device=x.device))
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        Exchange.threads.add(threading.current_thread())
        dist.all_reduce(torch.ones(3, device=gradient.device))
        return gradient


class Exchanging(Regressor):
    def forward(self, x):
        return self.last(self.middle(Exchange.apply(self.first(x).tanh())).tanh())


def split_together(rank, window):
    _library, found = with_device_collectives(), []
    for plan in PLANS:
        model = Exchanging()
        short_at(model, plan if rank else {}, layer=model.middle, fits=4)
        with pack_warnings():
            callbacks = kit.OOMSplit(), kit.GradientAccumulation(window, "samples")
            trainer = fit(model, regression(12)[rank::2], *callbacks, **on_sim_ddp())
        found.append((weights(model), bool(trainer.callback_metrics["grad/split_batches"])))
    return found, device.races(), threading.main_thread() in Exchange.threads


@pytest.mark.parametrize("window", [1, 2, 3])
def test_a_split_is_exact_and_no_access_is_unordered(window):
    exact = plain_torch(Regressor(), in_windows(regression(12), 2 * window))
    ranks = on_fresh_ranks("gloo", 2, split_together, window)
    assert [was_split for _, was_split in ranks[1][0]] == list(map(bool, PLANS))
    for found, races, backward_on_main_thread in ranks:
        assert (races, backward_on_main_thread) == ([], False)
        for trained, _ in found:
            assert_same_training(trained, exact, Regressor(), 1e-4)


def skip_together(rank):
    class Manual(Exchanging):
        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    _library, model = with_device_collectives(), Manual()
    model.automatic_optimization = False
    short_at(model, {2: "backward", 4: "forward"} if rank else {}, layer=model.middle, fits=4)
    with pack_warnings():
        fit(model, regression(12)[rank::2], kit.OOMSkip(), **on_sim_ddp())
    return weights(model), device.races()


def test_manual_optimisation_skips_the_batch_on_all_ranks():
    windows = in_windows(regression(12), 2)
    exact = plain_torch(Regressor(), [windows[index] for index in (0, 1, 3, 5)])
    for trained, races in on_fresh_ranks("gloo", 2, skip_together):
        assert not races
        assert_same_training(trained, exact, Regressor(), 1e-4)
