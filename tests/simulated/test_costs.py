"""What the pack asks of the device: launches, waits and scratch memory."""

from collections import Counter

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torchmetrics import MeanMetric

import lightning_gradkit as kit
from tests.callbacks.rules import QUICK
from tests.helpers import MemoryLogger, Module, Tagger, fit, regression, sgd, token_batches
from tests.simulated import device
from tests.simulated.trainers import on_sim


class Deep(Module):
    """Each block has a matrix, vectors, buffers of two dtypes and a metric."""

    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(blocks)))
        self.metrics = nn.ModuleList(MeanMetric() for _ in range(blocks))

    def loss(self, batch):
        return (self.blocks(batch[0])[:, :2].float() - batch[1]).square().mean()


class PerBatch(pl.Callback):
    """The device's events, and its peak memory, from the start of each batch to that of the next."""

    def __init__(self):
        self.starts, self.peaks = [], []

    def on_train_batch_start(self, *_):
        self.starts.append(len(device.log))
        self.peaks.append(device.native.sim_take_peak())

    def events(self, kind, first, last=None):
        return device.of_the_pack(kind, device.log[self.starts[first] : self.starts[(last or first) + 1]])


def in_a_step(blocks, callbacks, precision=None):
    meter, plugins = PerBatch(), precision and kit.GradKitPrecision(precision, 16)
    fit(Deep(blocks), regression(3), meter, *callbacks(), plugins=plugins, logger=MemoryLogger(), **on_sim())
    return Counter(event for kind in ("launch", "transfer", "wait") for event in meter.events(kind, 1))


PIECES = {
    **{name: lambda rule=rule: [rule()] for name, rule in QUICK.items() if name != "agc"},
    "statistics": lambda: [kit.GradientStatsLogger(1)],
    "histograms": lambda: [kit.GradientHistogramLogger(1)],
    "snapshots": lambda: [kit.GradientGuard(), kit.OOMSplit()],
    "accumulation": lambda: [kit.GradientAccumulation(1, "samples")],
}


@pytest.mark.parametrize("piece", PIECES)
def test_launches_do_not_grow_with_the_number_of_tensors(piece):
    few, many = in_a_step(2, PIECES[piece]), in_a_step(5, PIECES[piece])
    assert few or piece == "accumulation"
    assert not many - few


@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-true"])
def test_nor_do_those_of_the_precision_plugin(precision):
    def callbacks():
        return [kit.AdaGC(), kit.GradientGuard(), kit.GradientStatsLogger(1)]

    assert not in_a_step(5, callbacks, precision) - in_a_step(2, callbacks, precision)


def test_nor_do_those_of_accumulation_in_manual_optimisation():
    class Manual(Deep):
        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    def in_a_window(blocks):
        model, meter = Manual(blocks), PerBatch()
        model.automatic_optimization = False
        fit(model, regression(5), meter, kit.GradientAccumulation(2, "samples"), **on_sim())
        return len(meter.events("launch", 2, 3))

    assert 0 < in_a_window(2) == in_a_window(5)


def test_agc_takes_three_launches_for_a_matrix_and_none_for_a_vector():
    few, many = (in_a_step(blocks, lambda: [QUICK["agc"]()]).total() for blocks in (2, 5))
    assert many - few == 3 * 3


@pytest.mark.parametrize("rule", QUICK)
def test_clipping_never_waits(rule):
    meter = PerBatch()
    fit(Deep(1), regression(4), meter, QUICK[rule](), log_every_n_steps=50, **on_sim())
    assert meter.events("launch", 1, 2)
    assert not meter.events("wait", 1, 2)


@pytest.mark.parametrize("groups", [None, ["blocks.0", "blocks.1"]])
def test_a_norm_that_the_guard_has_read_below_the_limit_is_not_scaled(groups):
    def scalings(limit):
        events = in_a_step(2, lambda: [kit.GradientGuard(), kit.GradientNormClipping(limit, groups=groups)])
        return sum(count for event, count in events.items() if "foreach_mul" in event.operator)

    assert scalings(1e-3) == (len(groups) if groups else 1)
    assert scalings(1e3) == 0


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-true"])
@pytest.mark.parametrize(
    ("weight_by", "most"),
    [("samples", 1), ("tokens", 1), ("auto", 1 + 3)],
)
def test_the_acting_pieces_together_wait_once_a_step(weight_by, most, precision):
    meter = PerBatch()
    acting = kit.GradientGuard(), kit.GradientNormClipping(0.1), kit.OOMSplit(), kit.GradientAccumulation(3, weight_by)
    options = {"plugins": kit.GradKitPrecision(precision, 16), "log_every_n_steps": 50, **on_sim()}
    fit(Tagger(), token_batches([5] * 13), meter, *acting, **options)
    # A count that the user chose is checked against the loss in batches 1 to 4, 8, 16 and so on, with a wait.
    assert 1 <= len(meter.events("wait", 9, 11)) <= most, meter.events("wait", 9, 11)


SIDE = 2048


class OneLargeWeight(Module):
    """Its gradient stays allocated, and backward adds nothing to it, so that any peak is the pack's."""

    def __init__(self, dtype):
        super().__init__()
        self.automatic_optimization = False
        self.weight = nn.Parameter(torch.ones(SIDE, SIDE, dtype=dtype))
        self.using(sgd(0.0))
        self.scratch = []

    def training_step(self, batch):
        self.weight.grad = torch.ones_like(self.weight)
        self.scratch.append(device.scratch_bytes(self.optimizers().step))


WATCHERS = {
    "statistics": lambda: kit.GradientStatsLogger(1, update_ratio=False),
    "histograms": lambda: kit.GradientHistogramLogger(1),
    "guard": kit.GradientGuard,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("piece", [*QUICK, *WATCHERS])
def test_no_piece_makes_a_widened_copy(piece, dtype):
    model = OneLargeWeight(dtype)
    fit(model, [0], {**QUICK, **WATCHERS}[piece](), logger=MemoryLogger(), **on_sim())
    assert max(model.scratch) <= 2.5 * SIDE**2


def test_the_update_ratio_adds_one_plain_copy_of_the_weights():
    model = OneLargeWeight(torch.bfloat16)
    fit(model, [0], kit.GradientStatsLogger(1), logger=MemoryLogger(), **on_sim())
    assert max(model.scratch) <= (2 + 2.5) * SIDE**2


def test_master_weights_need_no_scratch_beyond_their_fp32_gradients():
    model = OneLargeWeight(torch.float32)
    fit(model, [0, 0], plugins=kit.GradKitPrecision("bf16-true"), **on_sim())
    assert max(model.scratch) <= 2.5 * SIDE**2


@pytest.mark.parametrize("persistent", [False, True])
def test_a_large_buffer_that_is_only_read_costs_no_memory(persistent):
    class WithTable(Deep):
        def loss(self, batch):
            return super().loss(batch) + self.table[:3].sum()

    model, meter = WithTable(1), PerBatch()
    model.register_buffer("table", torch.zeros(SIDE, SIDE), persistent=persistent)
    with device.memory_limit(5 * SIDE**2):
        fit(model, regression(3), meter, kit.GradientGuard(), kit.OOMSplit(), **on_sim())
    assert len(meter.starts) == 3
