"""Models that span devices, and a device without float64, train as they do on the CPU."""

import math
from contextlib import nullcontext
from copy import deepcopy

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

import lightning_gradkit as kit
from tests.callbacks.rules import QUICK
from tests.diagnosis.marked import spoiled
from tests.helpers import (
    MemoryLogger,
    Module,
    Regressor,
    Tagger,
    assert_same_training,
    fit,
    in_windows,
    loader,
    make_trainer,
    plain_torch,
    poisoned,
    regression,
    short_at,
    token_batches,
    weights,
)
from tests.report.pages import curves_of
from tests.simulated import device
from tests.simulated.trainers import on_sim

expects_warnings = pytest.mark.filterwarnings("ignore:Out of memory at", "ignore:GradientGuard skipped")

LAYOUTS = {
    "one device": ("sim:0", "sim:0", "sim:0"),
    "first on the CPU": ("cpu", "sim:0", "sim:0"),
    "two devices": ("sim:1", "sim:0", "sim:1"),
    "all three": ("sim:0", "sim:1", "cpu"),
    "all offloaded": ("cpu", "cpu", "cpu"),
}
WITHOUT_FLOAT64 = [("one device", False), ("first on the CPU", False), ("all offloaded", False)]


class Spread(Regressor):
    """Puts its layers on their devices once Lightning has moved it, as a model-parallel module does."""

    def __init__(self, layout):
        super().__init__()
        self.places = list(zip((self.first, self.middle, self.last), LAYOUTS[layout], strict=True))

    def on_fit_start(self):
        for layer, place in self.places:
            layer.to(place)

    def forward(self, x):
        for layer, place in self.places:
            x = layer(x.to(place, layer.weight.dtype))
            x = x if layer is self.last else x.tanh()
        return x.to(self.device)


def figures(logger):
    return {tag: logger.values(tag) for tag in logger.tags if "time" not in tag}


def assert_same_figures(found, wanted, tolerance=1e-3):
    found, wanted = figures(found), figures(wanted)
    assert found.keys() == wanted.keys()
    for tag, values in wanted.items():
        # A quantile may fall into the next bucket.
        near = 0.07 if tag.startswith(("gradients", "weights")) else tolerance
        assert found[tag] == pytest.approx(values, rel=near, abs=1e-6, nan_ok=True), tag


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rule", QUICK)
def test_every_rule_on_several_devices(rule, layout):
    spread, plain = Spread(layout), Regressor()
    fit(spread, regression(4), QUICK[rule](), **on_sim())
    fit(plain, regression(4), QUICK[rule]())
    assert_same_training(weights(spread), weights(plain), Regressor(), 1e-4)


def whole_pack():
    watching = kit.GradientHistogramLogger(1), kit.GradientStatsLogger(), kit.GradientReport(print_summary=False)
    clipping = kit.GradientNormClipping(0.1), kit.ZClip(max_norm=None, groups=["first", "last"])
    return *watching, *clipping, kit.GradientGuard(), kit.OOMSplit(), kit.GradientAccumulation(2, "samples")


@expects_warnings
@pytest.mark.parametrize(("layout", "float64"), [*((layout, True) for layout in LAYOUTS), *WITHOUT_FLOAT64])
def test_the_whole_pack_through_a_bad_step_and_a_lack_of_memory(layout, float64):
    batches = regression(6, [8, 3, 4, 4, 2, 7])
    batches[2] = poisoned(batches[2])
    spread, plain, found, wanted = Spread(layout), Regressor(), MemoryLogger(), MemoryLogger()
    for model in (spread, plain):
        short_at(model, {0: "backward", 5: "forward"}, layer=model.middle, fits=4)
    with nullcontext() if float64 else device.without_float64():
        fit(spread, batches, *whole_pack(), logger=found, **on_sim())
    fit(plain, batches, *whole_pack(), logger=wanted)
    exact = plain_torch(Regressor(), in_windows(batches, 2)[::2], max_norm=0.1)
    assert_same_training(weights(spread), exact, Regressor(), 1e-4)
    assert_same_figures(found, wanted)


@pytest.mark.filterwarnings("ignore:GradientGuard dropped")
@pytest.mark.parametrize(("layout", "float64"), [*((layout, True) for layout in LAYOUTS), *WITHOUT_FLOAT64])
def test_the_inner_loggers_chunks_and_dropped_samples_on_several_devices(layout, float64):
    def pieces():
        inner = kit.ActivationStatsLogger(1), kit.GradientNoiseScale(1), kit.ChunkedForward(["middle"], 2)
        return *inner, kit.GradientGuard(drop_bad_samples=True), kit.GradientAccumulation(2), kit.GradKit(), quiet()

    def quiet():
        return kit.GradientReport(print_summary=False)

    batches, clean = spoiled(regression(6), {2: [1, 5]})
    spread, found, wanted = Spread(layout), MemoryLogger(), MemoryLogger()
    with nullcontext() if float64 else device.without_float64():
        fit(spread, batches, *pieces(), logger=found, **on_sim())
    fit(Regressor(), batches, *pieces(), logger=wanted)
    assert_same_training(weights(spread), plain_torch(Regressor(), in_windows(clean, 2)), Regressor(), 1e-4)
    assert {"activation_grad_rms/middle", "grad/noise_scale"} <= set(wanted.tags)
    assert_same_figures(found, wanted)


@pytest.mark.parametrize("place", ["cpu", "sim:0"])
def test_the_report_reads_a_learning_rate_that_is_a_tensor(place):
    class WithTensorRate(torch.optim.Optimizer):
        def step(self, closure):
            return closure()

    model = Regressor().using(lambda p: WithTensorRate(p, {"lr": torch.tensor(0.25, device=place)}))
    with device.without_float64():
        trainer = fit(model, regression(2), kit.GradientReport(print_summary=False), **on_sim())
    assert curves_of(trainer, "learning_rate") == {"": {0: 0.25, 1: 0.25}}


@expects_warnings
@pytest.mark.parametrize("layout", ["first on the CPU", "two devices", "all offloaded"])
@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-true"])
def test_the_precision_plugin_on_several_devices(precision, layout):
    batches, model = regression(3), Spread(layout)
    batches[1] = poisoned(batches[1])
    acting = kit.GradientNormClipping(0.1), kit.GradientGuard()
    fit(model, batches, *acting, plugins=kit.GradKitPrecision(precision, 256), **on_sim())
    exact = plain_torch(Regressor(), [batches[:1], batches[2:]], max_norm=0.1)
    # Half weights show only the rounded masters.
    assert_same_training(
        weights(model), exact, Regressor(), {"16-mixed": 0.01, "16-true": 0.1, "bf16-true": 0.5}[precision]
    )


@pytest.mark.parametrize("precision", [None, "16-mixed"])
@pytest.mark.parametrize(("layout", "float64"), [*((layout, True) for layout in LAYOUTS), *WITHOUT_FLOAT64])
@pytest.mark.parametrize("order", [1, -1])
def test_clipping_across_optimizers_on_several_devices(order, layout, float64, precision):
    class OneForEachLayer(Spread):
        def configure_optimizers(self):
            return [torch.optim.SGD(layer.parameters(), 0.1) for layer, _ in self.places[::order]]

        def training_step(self, batch):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            for optimizer in self.optimizers():
                optimizer.step()

    batches, model = regression(3), OneForEachLayer(layout)
    model.automatic_optimization = False
    acting = kit.GradientNormClipping(0.1, across_optimizers=True), kit.GradientGuard(across_optimizers=True)
    with nullcontext() if float64 else device.without_float64():
        fit(model, batches, *acting, plugins=precision and kit.GradKitPrecision(precision, 256), **on_sim())
    exact = plain_torch(Regressor(), in_windows(batches, 1), max_norm=0.1)
    assert_same_training(weights(model), exact, Regressor(), 0.01 if precision else 1e-4)


def test_evaluation_does_not_copy_the_dataset_that_a_batch_is_a_view_of():
    class Launching(Regressor):
        def predict_step(self, batch):
            batch.data_ptr()  # as a Triton kernel does, which torch takes for a write
            self.used = device.native.sim_used()

    data, model = torch.zeros(100 * 8192, 4, device="sim:0"), Launching()
    before = device.native.sim_used()
    with pytest.warns(UserWarning, match="predict returned None"):
        make_trainer(kit.OOMSplit(), **on_sim()).predict(model, loader([data[:8192]]))
    assert model.used - before < data.nbytes / 10


@pytest.mark.parametrize("direction", ["onto it", "off it"])
@pytest.mark.parametrize("rule", ["autoclip", "zclip", "adagc"])
def test_adaptive_rules_resume_across_devices_with_and_without_float64(rule, direction):
    batches, unbroken, resumed = regression(3), Regressor(), Regressor()
    first, second = ({}, on_sim()) if direction == "onto it" else (on_sim(), {})
    fit(unbroken, batches, QUICK[rule](), max_epochs=2)
    with device.without_float64():
        fit(Regressor(), batches, QUICK[rule](), **first).save_checkpoint("half.ckpt")
        fit(resumed, batches, QUICK[rule](), max_epochs=2, ckpt_path="half.ckpt", **second)
    assert_same_training(weights(resumed), weights(unbroken), Regressor(), 1e-4)


@pytest.mark.parametrize("float64", [True, False])
@pytest.mark.parametrize("home", ["cpu", "sim:0"])
def test_the_histogram_metric_takes_tensors_from_any_device(home, float64):
    values = torch.tensor([-2.0, 0.0, 1e-9, 3.0, math.nan, math.inf])
    with nullcontext() if float64 else device.without_float64():
        metric = kit.TensorHistogram().to(home)
        metric.update(values.to("sim:0"), 2 * values, (-4 * values).to("sim:1"))
        found = metric.compute()
    assert (found.count, found.nan, found.inf, found.quantile(0), found.quantile(1)) == (12, 3, 3, -12, 8)


@pytest.mark.parametrize("hook", [None, "on_after_batch_transfer", "transfer_batch_to_device", "on_train_batch_start"])
def test_labels_that_are_masked_on_the_device_are_counted_there(hook):
    def masked(batch):
        batch["labels"][1:] = -100
        return batch

    hooks = {
        "on_after_batch_transfer": lambda self, batch, _: masked({k: v.clone() for k, v in batch.items()}),
        "transfer_batch_to_device": lambda self, batch, to, _: {
            k: v.to(to) for k, v in masked(deepcopy(batch)).items()
        },
        "on_train_batch_start": lambda self, batch, _: masked(batch) and None,
    }
    model, batches = type("Masking", (Tagger,), {hook: hooks[hook]} if hook else {})(), token_batches([20, 11])
    fit(model, batches, kit.GradientAccumulation(2, "tokens"), **on_sim())
    exact = plain_torch(Tagger(), [list(map(masked, batches)) if hook else batches])
    assert_same_training(weights(model), exact, Tagger(), 1e-4)


class Normalised(Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(
            nn.Linear(4, 4), nn.LayerNorm(4), nn.GroupNorm(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)
        )

    def loss(self, batch):
        return (self.net(batch[0]).float() - batch[1]).square().mean()


def test_normalisation_layers_take_half_input_outside_autocast():
    class Samples(pl.Callback):
        def on_train_epoch_end(self, trainer, model):
            self.output = model.net(torch.randn(3, 4).to("sim", torch.bfloat16))

    model, samples = Normalised(), Samples()
    fit(model, regression(2), samples, plugins=kit.GradKitPrecision("bf16-true"), **on_sim())
    after = model.to("sim").net(torch.randn(3, 4).to("sim", torch.bfloat16))
    assert samples.output.dtype is after.dtype is torch.bfloat16


def test_normalisation_weights_keep_their_precision_between_the_cpu_and_an_accelerator():
    def resume(model, path, **options):
        plugin = kit.GradKitPrecision("bf16-true")
        return fit(model, regression(2), plugins=plugin, ckpt_path=path, **options)

    start, end = Normalised(), Normalised()
    resume(start, None).save_checkpoint("cpu.ckpt")
    resume(Normalised(), "cpu.ckpt", **on_sim()).save_checkpoint("sim.ckpt")
    resume(end, "sim.ckpt")
    assert not torch.equal(start.net[1].weight, start.net[1].weight.bfloat16().float())
    assert torch.equal(end.net[1].weight, start.net[1].weight)


def test_half_rows_are_added_into_new_zeros():
    def loss(batch):
        total = torch.zeros(1, 2, device="sim").index_add_(
            0, torch.zeros(8, dtype=torch.long).to("sim"), model(batch[0])
        )
        seen.append(total.dtype)
        return total.sum()

    model, seen = Regressor(), []
    model.loss = loss
    fit(model, regression(1), plugins=kit.GradKitPrecision("bf16-true"), **on_sim())
    assert seen == [torch.float32]
    assert (model.last.bias - Regressor().last.bias).tolist() == pytest.approx([-0.8, -0.8], abs=0.01)


def test_recurrent_layers_stay_in_bf16_where_cudnn_would_take_fp16():
    class AsCudnn(nn.RNN):
        def forward(self, x, hx):
            dtype = torch.float16 if torch.is_autocast_enabled("sim") else self.weight_ih_l0.dtype
            seen.append((x.dtype, hx.dtype, dtype))
            return x.to(dtype) @ self.weight_ih_l0.to(dtype).T

    model, seen = Regressor(), []
    model.rnn = AsCudnn(4, 2)
    model.loss = lambda batch: model.rnn(batch[0].float(), hx=torch.zeros(1, device="sim")).float().square().mean()
    fit(model, regression(1), plugins=kit.GradKitPrecision("bf16-true"), **on_sim())
    assert seen == [(torch.bfloat16,) * 3]
    assert "forward" not in vars(model.rnn)


def test_spectral_norm_in_half_works_on_the_cpu_after_a_run():
    model, batches = Regressor(), regression(2)
    nn.utils.parametrizations.spectral_norm(model.middle)
    for _ in range(2):
        fit(model, batches, plugins=kit.GradKitPrecision("bf16-true"), **on_sim())
        assert model(batches[0][0].bfloat16()).isfinite().all()
