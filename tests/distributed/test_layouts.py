"""Models that are spread over the ranks in other ways than their strategy would by itself."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BackboneFinetuning
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import lightning_gradkit as kit
from lightning_gradkit.model.training_state import reshard
from tests.helpers import (
    MemoryLogger,
    Regressor,
    Shortage,
    assert_same_training,
    fit,
    loader,
    pack_warnings,
    plain_torch,
    regression,
    short_at,
    weights,
)
from tests.ranks import TIMEOUT, all_weights, on_ranks, parallel
from tests.report.pages import Page

DATA = [regression(3, seed=rank) for rank in range(2)]
WINDOWS = list(zip(*DATA, strict=True))


@pytest.mark.parametrize(("outer", "inner"), [("FULL_SHARD", "NO_SHARD"), ("NO_SHARD", "FULL_SHARD")])
@pytest.mark.parametrize("use_orig_params", [True, False])
@pytest.mark.filterwarnings("ignore:The `NO_SHARD` sharding strategy is deprecated")
def test_fsdp1_units_that_are_sharded_in_different_ways(outer, inner, use_orig_params):
    def run(rank):
        model = Regressor()
        policy = CustomPolicy(lambda each: each is model.middle and {"sharding_strategy": ShardingStrategy[inner]})
        options = parallel("fsdp1", sharding_strategy=outer, auto_wrap_policy=policy, use_orig_params=use_orig_params)
        return all_weights(fit(model, DATA[rank], kit.GradientNormClipping(0.1), **options))

    for found in on_ranks(2, run):
        assert_same_training(found, plain_torch(Regressor(), WINDOWS, max_norm=0.1), Regressor())


@pytest.mark.parametrize("keeps_weights", [False, True])
@pytest.mark.usefixtures("no_charts")
def test_fsdp2_after_a_sanity_check_that_has_left_the_weights_gathered(keeps_weights):
    class Validating(Regressor):
        def configure_model(self):
            for layer in (self.first, self.middle, self.last):
                fully_shard(
                    layer, mesh=self.device_mesh["data_parallel"], reshard_after_forward=not keeps_weights and None
                )

        def validation_step(self, batch):
            self.loss(batch)

    def run(rank):
        callbacks, logger = [kit.GradientNormClipping(0.1), kit.GradKit(), kit.ActivationStatsLogger()], MemoryLogger()
        options = {**parallel("fsdp2", Regressor()), "num_sanity_val_steps": 1, "logger": logger}
        fit(model := Validating(), DATA[rank], *callbacks, val=loader(DATA[rank]), **options)
        reshard(model)
        return weights(model)

    for found in on_ranks(2, run):
        assert_same_training(found, plain_torch(Regressor(), WINDOWS, max_norm=0.1), Regressor())


class WrappedByHand(Regressor):
    def configure_model(self):
        for name in ("first", "middle", "last"):
            unit = FullyShardedDataParallel(getattr(self, name), device_id=torch.device("cpu"), use_orig_params=True)
            setattr(self, name, unit)

    def validation_step(self, batch):
        self.loss(batch)


class AnyDeviceFSDPStrategy(FSDPStrategy):
    """Lightning asks for a GPU only if the class is its own."""


@pytest.mark.parametrize("failure", [None, "forward", "backward"])
@pytest.mark.parametrize("index", [0, 1])
def test_fsdp1_with_several_roots(failure, index):
    def run(rank):
        short_at(model := WrappedByHand(), {index: failure} if rank else {}, model.middle, fits=4)
        options = {"strategy": AnyDeviceFSDPStrategy(timeout=TIMEOUT), "devices": 2}
        with pack_warnings():
            fit(model, DATA[rank], kit.OOMSplit(), val=loader(regression(1, 4)), **options)
        with FullyShardedDataParallel.summon_full_params(model):
            return weights(model)

    for found in on_ranks(2, run):
        assert_same_training(found, plain_torch(Regressor(), WINDOWS), Regressor())


class WithExperts(Regressor):
    def __init__(self, values):
        super().__init__()
        self.experts = nn.ModuleList(nn.PReLU(init=value) for value in values)

    def loss(self, batch):
        return super().loss(batch) + sum(expert(-torch.ones(())).square() for expert in self.experts)


@pytest.mark.parametrize("are_replicas", [False, True])
def test_a_parameter_outside_fsdp2_counts_once_if_it_is_a_replica_and_otherwise_on_each_rank(are_replicas):
    def run(rank):
        model, logger = WithExperts([3.0 + rank * (not are_replicas)]), MemoryLogger()
        model.using(lambda parameters: torch.optim.SGD(parameters, 0.1, foreach=False))
        fit(model, DATA[rank][:1], kit.GradientStatsLogger(1, "experts"), logger=logger, **parallel("fsdp2", model))
        return logger.values("grad_norm/experts")

    assert on_ranks(2, run)[0] == pytest.approx([6 if are_replicas else 10])


@pytest.mark.parametrize(
    ("starts", "inputs", "norm"),
    [
        ([3, 4, 3, 4], [1, 1, 1, 1], 10),  # two experts, each on two ranks
        ([3, 3, 3, 3], [1, 2, 3, 4], 30**0.5 * 6),  # four, from one seed
        ([3, 3, 3, 3], [0, 0, 3, 4], 30),  # of which two get no rows
        ([3, 3, 3, 3], [3, 3, 4, 4], 30),
        ([3, 3, 3, 3], [1, 1.00001, 1, 1], 6),  # replicas, with a GPU's rounding
    ],
)
def test_an_expert_counts_once_however_many_ranks_share_it(starts, inputs, norm):
    def run(rank):
        model, logger = WithExperts([float(starts[rank])]), MemoryLogger()
        model.using(lambda parameters: torch.optim.SGD(parameters, 0.1, foreach=False))
        model.experts[0].weight.register_hook(lambda gradient: gradient * inputs[rank])
        fit(model, DATA[0][:1], kit.GradientStatsLogger(1, "experts"), logger=logger, **parallel("fsdp2", model, 4))
        return logger.values("grad_norm/experts")

    assert on_ranks(4, run)[0] == pytest.approx([norm], rel=1e-4)


def test_a_replica_may_be_reduced_in_the_users_own_hook():
    class Reducing(WithExperts):
        def on_before_optimizer_step(self, optimizer):
            dist.all_reduce(self.experts[0].weight.grad)

    def run(rank):
        model, logger = Reducing([3.0]), MemoryLogger()
        model.using(lambda parameters: torch.optim.SGD(parameters, 0.1, foreach=False))
        model.experts[0].weight.register_hook(lambda gradient: gradient * (1 + rank))
        fit(model, DATA[0][:1], kit.GradientStatsLogger(1, "experts"), logger=logger, **parallel("fsdp2", model))
        return logger.values("grad_norm/experts")

    assert on_ranks(2, run)[0] == pytest.approx([18])


def test_ranks_with_different_numbers_of_parameters_are_refused_under_fsdp2():
    def run(rank):
        model = WithExperts([1.0] * (1 + rank))
        with pytest.raises(ValueError, match="7 to 8 parameters"):
            fit(model, DATA[rank], kit.GradientGuard(), **parallel("fsdp2", model))
        return dist.is_initialized()

    assert on_ranks(2, run) == [True, True]


def test_parameters_that_ddp_ignores_are_named_and_end_no_run():
    def run(rank):
        model = WithExperts([1.0] * (1 + rank))
        own = [name for name, _ in model.named_parameters() if "experts" in name]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, own)
        with pack_warnings() as said:
            trainer = fit(model, DATA[rank], kit.ActivationStatsLogger(1), **parallel("ddp"))
        return trainer.global_step, said

    steps, (ignored, modules) = on_ranks(2, run)[0]
    assert steps == 3
    assert "DDP ignores experts.0.weight" in ignored
    assert "different modules" in modules


class Finetuned(Regressor):
    def __init__(self, follows_advice=False):
        super().__init__()
        self.backbone, self.follows_advice = self.first, follows_advice

    def configure_model(self):
        self.backbone.requires_grad_(self.follows_advice)

    def configure_optimizers(self):
        self.backbone.requires_grad_(False)
        return torch.optim.SGD(self.last.parameters(), 0.1)


@pytest.mark.parametrize("piece", ["callback", "plugin"])
@pytest.mark.parametrize("follows_advice", [False, True])
def test_layers_that_are_unfrozen_after_ddp_has_wrapped_them_are_named(follows_advice, piece):
    def run(rank):
        model, options = Finetuned(follows_advice), parallel("ddp", find_unused_parameters=follows_advice)
        with pack_warnings() as said:
            callbacks = [kit.GradientNormClipping(9.0)] if piece == "callback" else []
            plugins = [kit.GradKitPrecision("32-true")] if piece == "plugin" else []
            fit(model, DATA[rank], BackboneFinetuning(1), *callbacks, plugins=plugins, max_epochs=2, **options)
        return weights(model), sum("DDP does not average the gradients of first.weight" in text for text in said)

    (first, warnings), (second, _) = on_ranks(2, run)
    assert (torch.equal(first, second), warnings) == (follows_advice, not follows_advice)


def test_a_lack_of_memory_in_such_a_layers_backward_ends_no_run():
    def run(rank):
        model = Finetuned()
        Shortage(model, model.first, lambda index, _: (rank, model.current_epoch, index) == (1, 1, 1) and "backward")
        with pack_warnings():
            fit(model, DATA[rank], BackboneFinetuning(1), kit.OOMSkip(), max_epochs=2, **parallel("ddp"))
        return model.last.weight.tolist()

    first, second = on_ranks(2, run)
    assert first == second


@pytest.mark.parametrize("sizes", [{}, {"data_parallel_size": 2, "tensor_parallel_size": 1}])
def test_a_mesh_of_the_users_own_under_the_strategys_default_sizes(sizes):
    class OwnMesh(Regressor):
        def configure_model(self):
            fully_shard(self.first, mesh=init_device_mesh("cpu", (2,)))

        def configure_optimizers(self):
            return torch.optim.SGD(self.first.parameters(), 0.1)

    def run(rank):
        options = {"strategy": ModelParallelStrategy(timeout=TIMEOUT, **sizes), "devices": 2}
        with pack_warnings() as said:
            fit(OwnMesh(), DATA[rank], kit.GradientAccumulation(samples_per_step=16), **options)
        return sum("Set `tensor_parallel_size=1`" in text for text in said)

    assert on_ranks(2, run)[0] == (not sizes)


@pytest.mark.parametrize("use_orig_params", [True, False])
def test_adagc_says_that_it_sees_only_flat_parameters(use_orig_params):
    def run(rank):
        with pack_warnings() as said:
            fit(Regressor(), DATA[rank], kit.AdaGC(), **parallel("fsdp1", use_orig_params=use_orig_params))
        return sum("use_orig_params=True" in text for text in said)

    assert on_ranks(2, run)[0] == (not use_orig_params)


def test_an_activation_whose_gradient_is_a_partial_sum_has_no_gradient_figure():
    class Linear(Regressor):
        def forward(self, x):
            return self.last(self.middle(self.first(x)))

    class TensorParallel(Linear):
        def configure_model(self):
            plan = {
                "first": ColwiseParallel(output_layouts=Replicate(), use_local_output=False),
                "middle": ColwiseParallel(use_local_output=False),
                "last": RowwiseParallel(),
            }
            parallelize_module(self, self.device_mesh["tensor_parallel"], plan)

    def run(rank):
        strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2, timeout=TIMEOUT)
        fit(TensorParallel(), DATA[0], watcher(), logger=(logger := MemoryLogger()), strategy=strategy, devices=2)
        return {tag: logger.values(tag) for tag in logger.tags if tag.startswith("activation")}

    watcher = partial(kit.ActivationStatsLogger, 1, ["first", "middle"])
    fit(Linear(), DATA[0], watcher(), logger=(whole := MemoryLogger()))
    found = on_ranks(2, run)[0]
    assert {tag for tag in whole.tags if tag.startswith("activation")} - set(found) == {"activation_grad_rms/first"}
    for tag, values in found.items():
        assert values == pytest.approx(whole.values(tag), rel=1e-4)


@pytest.mark.parametrize(("kind", "row"), [("fsdp1", None), ("fsdp2", "none")])
@pytest.mark.usefixtures("no_charts")
def test_the_report_does_not_claim_that_fsdp1_reached_every_parameter(kind, row):
    def run(rank):
        fit(model := Regressor(), DATA[rank], kit.GradientReport(dirpath="."), **parallel(kind, model))

    on_ranks(2, run)
    page = Page(next(Path().glob("*.html")))
    assert (page.after("Never got a gradient") if "Never got a gradient" in page.texts else None) == row
