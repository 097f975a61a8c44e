"""Two ranks on the simulated device, under NCCL's rules for streams."""

import math
import os

import pytest
import torch
from torch import nn

import lightning_gradkit as kit
from lightning_gradkit.histograms.histogram import histograms
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.ops.shards import Sharding
from tests.helpers import (
    MemoryLogger,
    Regressor,
    assert_same_training,
    fit,
    in_windows,
    pack_warnings,
    plain_torch,
    poisoned,
    regression,
    sgd,
    short_at,
    weights,
)
from tests.simulated import device
from tests.simulated.test_costs import PerBatch
from tests.simulated.trainers import on_sim_ddp, on_sim_ranks


def recover(rank, plan, window, options):
    model, meter = Regressor(), PerBatch()
    short_at(model, plan if rank else {}, layer=model.middle, fits=4)
    acting = (
        kit.OOMSplit(),
        kit.GradientGuard(),
        kit.GradientNormClipping(0.1),
        kit.GradientAccumulation(window, "samples"),
    )
    fit(model, regression(12)[rank::2], meter, *acting, log_every_n_steps=50, **on_sim_ddp(**options))
    return weights(model), device.races(), meter.events("wait", 2, 1 + window)


@pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": True}], ids=["plain", "bucket views"])
@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("plan", [{}, {1: "forward", 3: "backward"}, {0: "backward"}], ids=str)
def test_no_access_is_unordered_in_healthy_steps_or_in_recovery(plan, window, options):
    exact = plain_torch(Regressor(), in_windows(regression(12), 2 * window), max_norm=0.1)
    for trained, races, waits in on_sim_ranks(recover, plan, window, options):
        assert not races
        assert_same_training(trained, exact, Regressor(), 1e-4)
        assert plan or len(waits) == 1, waits


def without_a_forward_pass(rank):
    model, batches = Regressor(), regression(12)[rank::2]
    if rank:
        batches[1] = None
        short_at(model, dict.fromkeys(range(2, 6), "forward"), layer=model.middle, fits=4)
    with pack_warnings():
        fit(model, batches, kit.OOMSplit(), kit.GradientAccumulation(2, "samples"), **on_sim_ddp())
    return weights(model)


def test_a_rank_without_a_batch_or_with_one_that_is_cut_up_front_keeps_in_step():
    first, *others = in_windows(regression(12), 4)
    exact = plain_torch(Regressor(), [first[:3], *others])
    for trained in on_sim_ranks(without_a_forward_pass):
        assert_same_training(trained, exact, Regressor(), 1e-4)


def with_a_tensor_on_the_host(rank):
    class Weighting(Regressor):
        def on_after_batch_transfer(self, batch, _):
            return [*batch, torch.ones(len(batch[0]), 1)]

        def loss(self, batch):
            return super().loss((batch[0] * batch[2], batch[1]))

    model = Weighting()
    short_at(model, {1: "forward"} if rank else {}, layer=model.middle, fits=4)
    with pack_warnings():
        fit(model, regression(6)[rank::2], kit.OOMSplit(), **on_sim_ddp())
    return weights(model)


def test_a_retry_moves_to_the_device_what_ddp_would():
    for trained in on_sim_ranks(with_a_tensor_on_the_host):
        assert_same_training(trained, plain_torch(Regressor(), in_windows(regression(6), 2)), Regressor(), 1e-4)


def with_a_transposed_weight(rank):
    model, plugin = Regressor(), kit.GradKitPrecision("bf16-true")
    model.first.weight = nn.Parameter(model.first.weight.detach().t().contiguous().t() + rank)
    fit(model.using(sgd(0.0)), regression(1), plugins=plugin, **on_sim_ddp())
    return plugin.state_dict()["masters"]["first.weight"]


def test_a_master_that_is_not_contiguous_is_shared():
    assert all(torch.equal(master, Regressor().first.weight) for master in on_sim_ranks(with_a_transposed_weight))


def without_gloo(rank, pieces):
    os.environ["GLOO_SOCKET_IFNAME"] = "no-such-interface"
    batches, model = regression(6)[rank::2], Regressor()
    if rank and "GradientGuard" in pieces:
        batches[1] = poisoned(batches[1])
    callbacks = [kit.GradientNormClipping(0.1), *(getattr(kit, name)() for name in pieces)]
    try:
        fit(model, batches, *callbacks, logger=MemoryLogger(), **on_sim_ddp())
    except RuntimeError as error:
        return weights(model), str(error)
    return weights(model), None


def stepping_by_hand(rank):
    model = Regressor()
    model.automatic_optimization = False
    with pytest.raises(ValueError, match="SimGroup") as refusal:
        fit(model, regression(2), kit.OOMSkip(), **on_sim_ddp())
    return str(refusal.value)


def test_joint_recovery_is_refused_over_a_process_group_that_it_cannot_follow():
    assert all("NCCL or gloo" in text for text in on_sim_ranks(stepping_by_hand))


def test_watchers_clipping_and_the_guard_need_no_second_backend():
    exact = plain_torch(Regressor(), in_windows(regression(6), 2)[::2], max_norm=0.1)
    pieces = ["GradientReport", "GradientStatsLogger", "GradientHistogramLogger", "GradientGuard"]
    for trained, error in on_sim_ranks(without_gloo, pieces):
        assert error is None
        assert_same_training(trained, exact, Regressor(), 1e-4)


def test_a_piece_that_needs_gloo_fails_before_the_first_step_and_names_the_remedy():
    for trained, error in on_sim_ranks(without_gloo, ["OOMSplit"]):
        assert "GLOO_SOCKET_IFNAME" in error
        assert torch.equal(trained, weights(Regressor()))


def offloaded(rank):
    """Flat shards on the CPU, as FSDP1 has them."""
    shard = nn.Parameter(torch.zeros(2))
    shard.grad, sharding = torch.tensor([[3.0, 0.0], [-4.0, 12.0]][rank]), Sharding(2, {id(shard): 1})
    gradients = Gradients([shard], ["shard"], sharding)
    norms = [float(gradients.norm(p)) for p in (2, 3, math.inf)]
    counted = histograms({"all": [(shard, shard.grad)]}, torch.device("cpu"), sharding)["all"][0]
    return [*norms, float(gradients.fractions()[1]), counted.count, counted.quantile(0)]


def test_offloaded_shards_are_measured_over_a_group_that_refuses_cpu_tensors():
    for found in on_sim_ranks(offloaded):
        assert found == pytest.approx([13, (27 + 64 + 1728) ** (1 / 3), 12, 0.25, 4, -4])
