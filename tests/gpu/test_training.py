"""Training on a CUDA device, with real overflow, a real lack of memory and real waits."""

import math
import warnings

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

import lightning_gradkit as kit
from tests.callbacks.rules import QUICK
from tests.gpu import DEVICE, ON_DEVICE
from tests.helpers import (
    Applied,
    MemoryLogger,
    Module,
    Regressor,
    Tagger,
    adamw,
    assert_same_training,
    fit,
    flat,
    in_windows,
    joined,
    plain_torch,
    poisoned,
    regression,
    relative_error,
    sgd,
    token_batches,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at", "ignore:GradientGuard skipped")


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("32-true", 1e-4), ("16-mixed", 5e-3), ("16-true", 5e-3), ("bf16-mixed", 5e-2), ("bf16-true", 5e-2)],
)
@pytest.mark.parametrize("fused", [False, True])
def test_the_whole_pack(precision, tolerance, fused):
    batches, logger, applied = token_batches([2, 40, 11, 9]), MemoryLogger(), Applied()
    watching = kit.GradientHistogramLogger(1), kit.GradientStatsLogger(), kit.GradientReport()
    acting = kit.GradientGuard(), kit.GradientNormClipping(0.1), kit.OOMSplit(), kit.GradientAccumulation(2, "tokens")
    fit(
        Tagger().using(sgd(fused=fused)),
        batches,
        *watching,
        *acting,
        applied,
        plugins=kit.GradKitPrecision(precision, 1024),
        logger=logger,
        **ON_DEVICE,
    )
    wanted = Tagger().double()
    wanted.loss(joined(batches[:2])).backward()
    assert logger.values("gradients/embed/max")[0] == pytest.approx(
        wanted.embed.weight.grad.max().item(), rel=tolerance
    )
    assert logger.values("grad/norm")[0] == pytest.approx(
        torch.nn.utils.clip_grad_norm_(wanted.parameters(), 0.1).item(), rel=tolerance
    )
    assert relative_error(applied.gradients[0].cpu(), flat(p.grad for p in wanted.parameters())) < tolerance


@pytest.mark.parametrize("rule", QUICK)
def test_every_rule_trains_as_on_the_cpu(rule):
    on_gpu, on_cpu, batches = Tagger(), Tagger(), token_batches([9, 3, 20, 1])
    fit(on_gpu, batches, QUICK[rule](), **ON_DEVICE)
    fit(on_cpu, batches, QUICK[rule]())
    assert_same_training(weights(on_gpu), weights(on_cpu), Tagger(), 1e-3)


@pytest.mark.parametrize("plugin", ["ours", "stock"])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("guarded", [False, True])
def test_real_overflow_lowers_the_scale_and_loses_only_those_steps(plugin, fused, guarded):
    batches, model, start = regression(16), Regressor().using(adamw(fused=fused)), 2.0**24
    stock = pl.plugins.MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, start))
    plugins = kit.GradKitPrecision("16-mixed", start) if plugin == "ours" else stock
    # One batch throughout, so that the result does not depend on which steps overflow.
    callbacks = [kit.GradientNormClipping(0.1), *([kit.GradientGuard()] if guarded else [])]
    trainer = fit(model, batches[:1] * 16, *callbacks, plugins=plugins, **ON_DEVICE)
    overflows = round(math.log2(start / trainer.precision_plugin.scaler.get_scale()))
    assert 0 < overflows < 12
    exact = plain_torch(Regressor(), [batches[:1]] * (16 - overflows), max_norm=0.1, make_optimizer=adamw())
    assert_same_training(weights(model), exact, Regressor(), 0.05)


def test_a_bad_step_leaves_no_trace_in_batch_norm():
    batches, guarded, clean = regression(4), Regressor(norm=True), Regressor(norm=True)
    fit(guarded, [*batches[:2], poisoned(batches[0]), *batches[2:]], kit.GradientGuard(), **ON_DEVICE)
    fit(clean, batches, **ON_DEVICE)
    torch.testing.assert_close(guarded.state_dict(), clean.state_dict())


def test_normalisation_layers_take_half_input_after_training():
    model = Regressor()
    model.norm = nn.Sequential(nn.LayerNorm(8), nn.GroupNorm(2, 8), nn.BatchNorm1d(8))
    fit(model, regression(2), plugins=kit.GradKitPrecision("bf16-true"), **ON_DEVICE)
    assert model.to(DEVICE)(torch.randn(3, 4).to(DEVICE, torch.bfloat16)).dtype is torch.bfloat16


def test_a_first_layer_on_the_cpu():
    class Offloading(Regressor):
        def on_fit_start(self):
            self.first.cpu()

        def forward(self, x):
            return self.last(self.middle(self.first(x.cpu()).to(self.device).tanh()).tanh())

    model, watching = Offloading(), (kit.GradientStatsLogger(), kit.GradientHistogramLogger(1))
    acting = kit.GradientGuard(), kit.GradientNormClipping(0.1)
    fit(model, regression(3), *watching, *acting, logger=MemoryLogger(), **ON_DEVICE)
    assert_same_training(weights(model), plain_torch(Regressor(), in_windows(regression(3), 1), 0.1), Regressor(), 1e-4)


class Hungry(Module):
    """A sample takes some 50 MB of activations, which add nothing to its loss."""

    def __init__(self):
        super().__init__()
        self.net = Regressor()

    def loss(self, batch):
        predictions = self.net(batch[0])
        ballast = predictions[:, :1].expand(-1, 1 << 22).sin().sin().mean() if predictions.is_cuda else 0
        return (predictions - batch[1]).square().mean() + 0 * ballast


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [[8, 200, 8, 90], [8, 16]], ids=["in forward", "in backward"])
def test_a_real_lack_of_memory_is_split_exactly(sizes):
    batches, model = regression(len(sizes), sizes), Hungry()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (750 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    failures = torch.cuda.memory_stats().get("num_ooms", 0)
    try:
        fit(model, batches, kit.OOMSplit(), **ON_DEVICE)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    assert_same_training(weights(model), plain_torch(Hungry(), in_windows(batches, 1)), Hungry(), 1e-4)


class Waits(pl.Callback):
    """Keeps the lines of the pack at which the host waits for the device, from one batch to just before another."""

    def __init__(self, first, end):
        self.first, self.end, self.catcher = first, end, warnings.catch_warnings(record=True)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == self.first:
            self.caught = self.catcher.__enter__()
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
        elif batch_idx == self.end:
            torch.cuda.set_sync_debug_mode("default")
            self.catcher.__exit__(None, None, None)
            waits = [each for each in self.caught if "called a synchronizing" in str(each.message)]
            self.lines = [f"{w.filename}:{w.lineno}" for w in waits if "/lightning_gradkit/" in w.filename]


@pytest.mark.gpu
@pytest.mark.parametrize("rule", QUICK)
def test_clipping_never_waits(rule):
    waits = Waits(1, 3)
    fit(Tagger(), token_batches([9, 3, 20, 1]), QUICK[rule](), waits, log_every_n_steps=50, **ON_DEVICE)
    assert waits.lines == []


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-true"])
@pytest.mark.parametrize(
    ("weight_by", "most"),
    [("samples", 1), ("tokens", 1), ("auto", 4)],
)
def test_the_acting_pieces_together_wait_once_a_step(weight_by, most, precision):
    waits = Waits(9, 12)
    acting = kit.GradientGuard(), kit.GradientNormClipping(0.1), kit.OOMSplit(), kit.GradientAccumulation(3, weight_by)
    options = {"plugins": kit.GradKitPrecision(precision, 16), "log_every_n_steps": 50, **ON_DEVICE}
    fit(Tagger(), token_batches([5] * 13), waits, *acting, **options)
    assert 1 <= len(waits.lines) <= most, waits.lines
