"""The tests of fused and packed work, on CUDA's own kernels."""

import math

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from lightning_gradkit.histograms.histogram import histograms
from lightning_gradkit.model.snapshots import ModuleState
from lightning_gradkit.ops.gradients import Gradients
from lightning_gradkit.ops.room import Room
from lightning_gradkit.ops.updates import WeightChange
from tests.model.test_buffers import LARGE, TestSnapshots, holding  # noqa: F401
from tests.ops.test_foreach import TestAgainstALoop  # noqa: F401

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    return torch.device("cuda")


def gradients_of(count, shape, dtype=torch.float32):
    parameters = [nn.Parameter(torch.randn(shape, dtype=dtype, device="cuda")) for _ in range(count)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return Gradients(parameters, [str(index) for index in range(count)])


WORK = {
    "norm": lambda g: g.scale_(1 / g.norm()),
    "3-norm": lambda g: g.norm(3),
    "a factor each": lambda g: g.scale_(1 / g.norms()),
    "by value": lambda g: g.clamp_(0.1),
    "by unit": lambda g: g.clip_units_(0.01, 1e-3),
    "fractions": lambda g: g.fractions(),
    "histograms": lambda g: histograms(
        {n: [(p, p.grad)] for n, p in zip(g.names, g.parameters, strict=True)}, g.device
    ),
    "update": lambda g: WeightChange(g, {}, Room()).norms(),
}


def kernels(work, gradients):
    with torch.no_grad(), profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work(gradients)
        torch.cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in profiler.events())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", WORK)
def test_kernels_do_not_grow_with_the_number_of_tensors(name, dtype):
    few, many = (kernels(WORK[name], gradients_of(count, (8, 8), dtype)) for count in (10, 30))
    assert few > 0
    # A reduction may take a second kernel for a longer input.
    assert many - few <= (3 * 20 if name == "by unit" else 0) + 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [name for name in WORK if name != "update"])
def test_no_widened_copy(name, dtype):
    gradients = gradients_of(1, (4096, 4096), dtype)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        WORK[name](gradients)
    assert torch.cuda.max_memory_allocated() - before <= 2.5 * 4096**2


@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e30])
def test_a_norm_shows_one_bad_or_huge_value(value, p):
    gradients = gradients_of(3, (300, 1000))
    gradients.parameters[1].grad[7, 7] = value
    assert gradients.norm(p).item() == pytest.approx(abs(value), nan_ok=True)


def test_a_write_by_a_cuda_graph_is_undone(monkeypatch):
    # Once a graph has been captured no buffer is cloned lazily, which other tests expect.
    monkeypatch.setattr(torch.cuda.graph, "default_capture_stream", None)
    module, graph = holding(torch.ones(LARGE, device="cuda")), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        module.bank.add_(1)
    snapshot = ModuleState(module).snapshot().buffers
    graph.replay()
    snapshot.restore()
    graph.replay()
    assert (module.bank == 2).all()
