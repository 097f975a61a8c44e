"""`ChunkedForward` under FSDP, on seeded random encoders, shardings and batch sizes, against plain torch in float64."""

import os
import random
from contextlib import nullcontext

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import BackwardPrefetch, CPUOffloadPolicy, fully_shard
from torch.nn import functional as F

import lightning_gradkit as kit
from tests.distributed.faults import FailAt
from tests.helpers import Module, Shortage, assert_same_training, fit, in_windows, joined, loader, regression, weights
from tests.ranks import TIMEOUT, all_weights, on_ranks, parallel

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")

CASES = 4 + int(os.environ.get("SOAK", "0")) // 500


class Shift(nn.Module):
    """Its backward pass needs no activation, so it can be over before the encoder is computed again."""

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(4))

    def forward(self, x):
        return x + self.bias


class Encoder(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.layers = nn.ModuleList(rng.choice([Shift, *[lambda: nn.Linear(4, 4)] * 2])() for _ in range(4))
        self.calls = [*range(4), *rng.sample(range(4), rng.choice([0, 0, 1]))]
        self.joints = [rng.choice(["plain", "tanh", "residual", "branch"]) for _ in self.calls]

    def forward(self, x):
        hidden = x
        for index, joint in zip(self.calls, self.joints, strict=True):
            out = self.layers[index](x if joint == "branch" else hidden)
            hidden = out if joint == "plain" else out.tanh() if joint == "tanh" else (hidden + out) / 2
        return hidden


class Network(Module):
    shard, fault = None, nullcontext()

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        rng = random.Random(seed)
        self.stem, self.encoder, self.head = nn.Linear(4, 4), Encoder(rng), nn.Linear(4, 2)
        self.has_two_views = rng.random() < 0.3
        # FSDP1 by itself can free a frozen unit too early if the model calls it twice.
        if len(self.encoder.calls) == 4 and not self.has_two_views:
            for layer in rng.sample(list(self.encoder.layers), rng.choice([0, 1, 2])):
                layer.requires_grad_(False)

    def configure_model(self):
        if self.shard is not None:
            self.shard()

    def training_step(self, batch, batch_idx):
        with self.fault:
            return self.loss(batch)

    def backward(self, loss, *args, **kwargs):
        with self.fault:
            loss.backward()

    def loss(self, batch):
        x, y = batch
        hidden = self.encoder(self.stem(x))
        return F.mse_loss(self.head(hidden + self.encoder(-x) if self.has_two_views else hidden), y)


def plain_training(model, windows):
    """Each batch weighs the same, as under stock FSDP."""
    optimizer = torch.optim.SGD(model.double().parameters(), 0.1)
    for window in windows:
        optimizer.zero_grad()
        sum(model.loss(joined([batch])) / len(window) for batch in window).backward()
        optimizer.step()
    return weights(model)


def fsdp1(model, units, rng):
    use_orig_params = rng.random() < 0.6
    if not use_orig_params:  # A flat parameter is frozen as a whole.
        units = [*units, *(layer for layer in model.encoder.layers if not layer.bias.requires_grad)]
    return parallel(
        "fsdp1",
        auto_wrap_policy=lambda module, recurse, **_: recurse or module in units,
        use_orig_params=use_orig_params,
        cpu_offload=rng.random() < 0.5 and set(units).isdisjoint(model.encoder.layers),
        sharding_strategy=rng.choice(["FULL_SHARD", "FULL_SHARD", "SHARD_GRAD_OP"]),
        backward_prefetch=rng.choice([None, *BackwardPrefetch]),
        forward_prefetch=rng.random() < 0.3,
    )


def fsdp2(model, units, rng):
    options = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if rng.random() < 0.3 else {}

    def shard():
        for unit in dict.fromkeys([*units, model.encoder, model.stem, model.head]):
            fully_shard(
                unit, mesh=model.device_mesh["data_parallel"], reshard_after_forward=rng.random() < 0.7, **options
            )

    model.shard = shard
    return {"strategy": ModelParallelStrategy(2, 1, timeout=TIMEOUT), "devices": 2}


def one_run(sharded, seed, rank):
    rng, model = random.Random(f"run {seed}"), Network(seed)
    window, share = rng.choice([1, 2]), rng.choice([0, 0.5, 1])
    units = [layer for layer in model.encoder.layers if rng.random() < share]
    units += [module for module in (model.stem, model.encoder, model.head) if rng.random() < 0.5]
    callbacks = [kit.ChunkedForward("encoder", rng.choice([2, 3, 4]))]
    failure, sizes = rng.choice([None, "large chunks", "any operator"]), [1, 2, 3, 8, 9]
    if failure:
        callbacks.append(kit.OOMSplit())
    if failure == "large chunks":
        phase, layer, fits = rng.choice(["forward", "backward"]), rng.choice(model.encoder.layers), rng.choice([1, 2])
        Shortage(model, layer, lambda index, size: rank == 1 and index == 1 and size > fits and phase)
    elif failure == "any operator":
        sizes.remove(1)  # A single row that fails is dropped.
        number = rng.randint(1, rng.choice([30, 600]))
        model.fault = FailAt(number) if rank == 1 else nullcontext()
    data = [regression(4, [rng.choice(sizes) for _ in range(4)], seed=each) for each in range(2)]
    trainer = fit(model, data[rank], *callbacks, accumulate_grad_batches=window, **sharded(model, units, rng))
    windows = in_windows([batch for pair in zip(*data, strict=True) for batch in pair], 2 * window)
    assert_same_training(all_weights(trainer), plain_training(Network(seed), windows), Network(seed))


@pytest.mark.parametrize("case", range(CASES))
@pytest.mark.parametrize("sharded", [fsdp1, fsdp2])
def test_the_gradient_is_that_of_the_whole_batch(sharded, case):
    on_ranks(2, lambda rank: [one_run(sharded, seed, rank) for seed in range(5 * case, 5 * case + 5)])


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2"])
def test_all_ranks_cut_again_when_single_rows_hide_the_batch_dimension_on_one(kind):
    class Narrow(Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.encoder = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))

        def loss(self, batch):
            return F.mse_loss(self.encoder(batch[0]), batch[1][:, :1])

    data = [regression(2, rows) for rows in (3, 8)]

    def run(rank):
        model = Narrow()
        return all_weights(fit(model, data[rank], kit.ChunkedForward("encoder", 4), **parallel(kind, model)))

    for found in on_ranks(2, run):
        assert_same_training(found, plain_training(Narrow(), list(zip(*data, strict=True))), Narrow())


def test_offloaded_fsdp1_units_must_be_named_themselves():
    data = [regression(3, seed=rank) for rank in range(2)]

    def run(rank):
        with pytest.raises(ValueError, match=r"Name the innermost units instead, among .*encoder\.layers\.\d"):
            fit(Network(0), data[rank], kit.ChunkedForward("encoder", 2), **parallel("fsdp1", cpu_offload=True))
        chunked = kit.ChunkedForward([f"encoder.layers.{index}" for index in range(4)], 2)
        return all_weights(fit(Network(0), data[rank], chunked, **parallel("fsdp1", cpu_offload=True)))

    for found in on_ranks(2, run):
        assert_same_training(found, plain_training(Network(0), list(zip(*data, strict=True))), Network(0))


@pytest.mark.parametrize("beside", [(), (kit.OOMSplit,)])
@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2"])
def test_replicas_of_a_hybrid_sharding_may_have_different_numbers_of_validation_batches(kind, beside):
    class Validated(Network):
        def validation_step(self, batch):
            self.losses.append(self.loss(batch).item())

    data = [regression(2, 4 + rank, seed=rank) for rank in range(4)]
    held_out = [regression(1 + 2 * (rank // 2), 2 + rank, seed=9) for rank in range(4)]

    def run(rank):
        model, mesh = Validated(0), init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
        model.losses = []
        if kind == "fsdp1":
            groups = mesh.get_group("shards"), mesh.get_group("replicas")
            options = parallel("fsdp1", size=4, sharding_strategy="HYBRID_SHARD", process_group=groups)
        else:
            model.shard = lambda: [fully_shard(m, mesh=mesh) for m in (*model.encoder.layers, model.stem, model.head)]
            options = {"strategy": ModelParallelStrategy(4, 1, timeout=TIMEOUT), "devices": 4}
        callbacks = kit.ChunkedForward("encoder", 4), *(make() for make in beside)
        fit(model, data[rank], *callbacks, val=loader(held_out[rank]), **options)
        return model.losses

    plain_training(plain := Network(0), list(zip(*data, strict=True)))
    for found, batches in zip(on_ranks(4, run), held_out, strict=True):
        assert found == pytest.approx([plain.loss(joined([batch])).item() for batch in batches], rel=1e-4)
