"""Norms, counts and clipping under every DTensor placement, against the whole tensors."""

import itertools
import math

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn import functional as F

import lightning_gradkit as kit
from lightning_gradkit.histograms.histogram import histograms
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.ops.shards import Sharding
from lightning_gradkit.ops.tensors import local
from tests.callbacks.rules import QUICK
from tests.helpers import (
    VOCABULARY,
    MemoryLogger,
    Module,
    assert_same_training,
    fit,
    flat,
    joined,
    pack_warnings,
    sgd,
    stock_fp16,
    token_batches,
    weights,
)
from tests.ranks import TIMEOUT, on_ranks
from tests.report.test_findings import At

# On torch 2.6, gloo takes no means and FSDP2 does not run on a CPU.
NEW_TORCH = torch.__version__ >= "2.8"
needs_fsdp2 = pytest.mark.skipif(not NEW_TORCH, reason="FSDP2 needs an accelerator")
pytestmark = pytest.mark.filterwarnings("ignore:DTensor random operators")  # torch 2.6, of any mesh on a CPU
CPU = torch.device("cpu")
PLACES = Replicate(), Shard(0), Shard(1)


def spread(whole, mesh, placements):
    """Each partial axis has two terms, and neither of them is the value."""
    local = distribute_tensor(whole, mesh, [Replicate() if p.is_partial() else p for p in placements]).to_local()
    for axis, place in enumerate(placements):
        if place.is_partial():
            first = mesh.get_local_rank(axis) == 0
            terms = {"sum": (local + 4, local * 0 - 4), "avg": (local + 4, local - 4), "max": (local - 4, local)}
            local = terms[place.reduce_op][not first]
    return DTensor.from_local(local.clone(), mesh, placements, shape=whole.shape, stride=whole.stride())


def pair(mesh):
    """The same gradients, whole and spread. Sizes are odd, so that shards are uneven or empty."""
    torch.manual_seed(0)
    partial = Partial(), Partial("avg" if NEW_TORCH else "sum")
    cases = [
        (shape, (a, b), (a, b))
        for shape in [(5, 3), (1, 6)]
        for a, b in itertools.product(PLACES, PLACES)
        if a != b or a.is_replicate()
    ]
    cases += [((5, 3), (Replicate(), weight), (Replicate(), p)) for weight in PLACES for p in (*PLACES, *partial)]
    cases += [((5,), (Shard(0), Replicate()), (Shard(0), p)) for p in (Replicate(), *partial, Partial("max"))]
    cases += [((4, 3), (Replicate(),) * 2, (Partial(),) * 2), ((8, 3), (Shard(0),) * 2, (Shard(0),) * 2)]
    wholes, shards = [], []
    for shape, weight_places, gradient_places in cases:
        weight, gradient = torch.randn(shape), torch.randint(-3, 4, shape) / 2
        wholes.append(nn.Parameter(weight))
        shards.append(nn.Parameter(distribute_tensor(weight, mesh, weight_places)))
        wholes[-1].grad, shards[-1].grad = gradient.clone(), spread(gradient, mesh, gradient_places)
    names = list(map(str, cases))
    return Gradients(wholes, names), Gradients(shards, names, Sharding(4))


EDITS = {
    "one factor": lambda gradients: gradients.scale_(-0.5),
    "a factor each": lambda gradients: gradients.scale_(1 / (1 + gradients.norms())),
    "by value": lambda gradients: gradients.clamp_(0.7),
    "by unit": lambda gradients: gradients.clip_units_(0.6, 1e-3),
}


def measured(gradients):
    members = {"all": [(parameter, parameter.grad) for parameter in gradients.parameters]}
    histogram = histograms(members, CPU, gradients.sharding)["all"][0]
    return [gradients.norms(p) for p in (1, 2, 3, math.inf)], gradients.fractions(), histogram.counts, histogram.edges


@pytest.mark.usefixtures("both_paths")
def test_every_placement():
    def work(rank):
        mesh = init_device_mesh("cpu", (2, 2))
        whole, sharded = pair(mesh)
        placements = [parameter.grad.placements for parameter in sharded.parameters]
        torch.testing.assert_close(measured(sharded), measured(whole))
        assert [parameter.grad.placements for parameter in sharded.parameters] == placements
        for name, edit in EDITS.items():
            whole, sharded = pair(mesh)
            edit(whole), edit(sharded)
            found, wanted = (flat(p.grad for p in each.parameters) for each in (sharded, whole))
            torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-5, msg=name)

    on_ranks(4, work)


class Block(Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm = nn.Embedding(VOCABULARY + 1, 8), nn.LayerNorm(8)
        self.up, self.down, self.head = nn.Linear(8, 6), nn.Linear(6, 8), nn.Linear(8, VOCABULARY)
        # torch's foreach optimizers take no mix of plain and distributed tensors.
        self.using(sgd(foreach=False))

    def loss(self, batch):
        logits = self.head(self.down(self.up(self.norm(self.embed(batch["tokens"]))).tanh()))
        return F.cross_entropy(logits.float().flatten(0, 1), batch["labels"].flatten())


class TensorParallel(Block):
    def configure_model(self):
        plan = {
            "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
            "norm": SequenceParallel(),
            "up": ColwiseParallel(input_layouts=Shard(1)),
            "down": RowwiseParallel(),
        }
        parallelize_module(self, self.device_mesh["tensor_parallel"], plan)


class HybridSharded(Block):
    def configure_model(self):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        for layer in self.children():
            fully_shard(layer, mesh=mesh)


class TwoDimensional(TensorParallel):
    def configure_model(self):
        super().configure_model()
        for layer in self.children():
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


def train(model, rule, **options):
    logger = MemoryLogger()
    watching = kit.GradientStatsLogger(), kit.GradientHistogramLogger(1), kit.GradientGuard()
    fit(model, token_batches([9, 14, 5, 12], width=4), QUICK[rule](), *watching, logger=logger, **options)
    tags = "grad/norm", "grad/norm_clipped", "grad/zero_fraction", "grad_norm/embed", "gradients/norm/max"
    return weights(model), [value for tag in (*tags, "update_ratio/norm") for value in logger.values(tag)]


MESHES = [
    (TensorParallel, 1, 2),
    pytest.param(HybridSharded, 4, 1, marks=needs_fsdp2),
    pytest.param(TwoDimensional, 2, 2, marks=needs_fsdp2),
]


@pytest.mark.parametrize(("kind", "data", "tensor"), MESHES)
def test_training_equals_that_of_one_process(kind, data, tensor):
    rules = ["norm", "value", "agc", "adagc"]

    def work(rank):
        def options():
            return {"strategy": ModelParallelStrategy(data, tensor, timeout=TIMEOUT), "devices": data * tensor}

        return [train(kind(), rule, **options()) for rule in rules]

    for rule, (trained, figures) in zip(rules, on_ranks(data * tensor, work)[0], strict=True):
        wanted, wanted_figures = train(Block(), rule)
        assert_same_training(trained, wanted, Block(), 1e-4)
        assert len(figures) == 24
        assert figures == pytest.approx(wanted_figures, rel=1e-3), rule


def train_with_the_rest(model, copies=1, **options):
    """At step 4 a weight is damaged, which only a rollback can undo."""
    logger, report = MemoryLogger(), kit.GradientReport(print_summary=False)
    rules = QUICK["zclip"](), kit.AutoClip(groups=["up"]), kit.ActivationStatsLogger(1, ["up", "head"])
    damage = At(4, lambda model, _: local(model.down.bias).fill_(math.nan))
    healing = kit.DivergenceRollback(2), kit.ChunkedForward(["up", "head"], 2), damage
    with pack_warnings():
        batches = [joined([batch] * copies) for batch in token_batches([9, 14, 5, 12, 7, 8, 11, 6], width=4)]
        fit(model, batches, kit.GradKit(), report, *rules, *healing, logger=logger, **options)
    tags = "grad/norm", "grad/rollbacks", "activation_rms/up", "activation_grad_rms/up", "activation_grad_rms/head"
    return weights(model), [value for tag in tags for value in logger.values(tag)], report.findings


@pytest.mark.parametrize(("kind", "data", "tensor"), MESHES)
def test_the_other_pieces_equal_those_of_one_process(kind, data, tensor):
    def work(rank):
        strategy = ModelParallelStrategy(data, tensor, timeout=TIMEOUT)
        return train_with_the_rest(kind(), strategy=strategy, devices=data * tensor)

    trained, figures, found = on_ranks(data * tensor, work)[0]
    wanted, wanted_figures, wanted_findings = train_with_the_rest(Block(), copies=data)
    assert_same_training(trained, wanted, Block(), 1e-4)
    assert figures == pytest.approx(wanted_figures, rel=1e-3, nan_ok=True)
    assert "rolled back" in found[0]
    assert found[0] == wanted_findings[0]


def test_fp16_under_tensor_parallelism():
    def work(rank):
        options = {"strategy": ModelParallelStrategy(1, 2, timeout=TIMEOUT), "devices": 2}
        return train(TensorParallel(), "norm", plugins=kit.GradKitPrecision("16-mixed", 256), **options)[0]

    assert_same_training(on_ranks(2, work)[0], train(Block(), "norm")[0], Block(), 1e-2)


@pytest.mark.parametrize("plugin", [stock_fp16, kit.GradKitPrecision])
def test_an_overflow_in_one_ranks_shard_skips_the_step_on_all(plugin):
    def work(rank):
        class Overflows(TensorParallel):
            def on_after_backward(self):
                if rank:
                    self.up.weight.grad.to_local().fill_(math.inf)

        def replicated_first(_):
            return sgd(foreach=False)([model.down.bias, model.up.weight])

        model = Overflows().using(replicated_first)
        options = {"strategy": ModelParallelStrategy(1, 2, timeout=TIMEOUT), "devices": 2, "plugins": plugin()}
        trainer = fit(model, token_batches([9], width=4), kit.GradientValueClipping(1), **options)
        return weights(model), trainer.precision_plugin.scaler.get_scale()

    for trained, scale in on_ranks(2, work):
        assert torch.equal(trained, weights(Block()))
        assert scale == 32768
