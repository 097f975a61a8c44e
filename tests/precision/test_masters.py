"""fp32 master weights in the true half modes."""

import pytest
import torch
from lightning.pytorch.plugins import HalfPrecision
from torch import nn
from torch.nn import functional as F

from lightning_gradkit import (
    GradientAccumulation,
    GradientGuard,
    GradientNormClipping,
    GradientStatsLogger,
    GradKitPrecision,
)
from tests.helpers import (
    Applied,
    Given,
    MemoryLogger,
    Regressor,
    adamw,
    assert_same_training,
    fit,
    flat,
    loader,
    make_trainer,
    plain_torch,
    regression,
    rows,
    sgd,
    weights,
)
from tests.ranks import on_ranks, parallel


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
@pytest.mark.parametrize("make", [adamw(), adamw(fused=True), lambda p: torch.optim.Adagrad(p, 0.05)])
def test_half_weights_train_like_fp32(precision, make):
    model, wanted = (Regressor(norm=True).using(make, scheduled=True) for _ in range(2))
    batches = regression(1, 32) * 20
    trainer = fit(model, batches, GradientNormClipping(0.5), plugins=GradKitPrecision(precision, 256))
    fit(wanted, batches, gradient_clip_val=0.5)
    half = torch.float16 if precision == "16-true" else torch.bfloat16
    assert (model.first.weight.dtype, model.norm.weight.dtype) == (half, torch.float32)
    assert all(v.dtype == torch.float32 for state in trainer.optimizers[0].state.values() for v in state.values())
    assert model.float().loss(batches[0]).item() == pytest.approx(wanted.loss(batches[0]).item(), rel=0.02)


def test_masters_gather_updates_too_small_for_half_and_follow_edits():
    class Clamping(Given):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 99:
                self.weight.data[1].fill_(4)

    model = Clamping(2).using(sgd(1e-3))
    nn.init.ones_(model.weight)
    fit(model, rows(*[[1, 1]] * 125), plugins=GradKitPrecision("bf16-true"))
    assert model.weight.tolist() == [0.875, torch.tensor(3.975).bfloat16().item()]


@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-true"])
def test_resume_is_bit_identical(precision):
    def run(epochs, checkpoint=None):
        plugin = GradKitPrecision(precision, 2.0**19, growth_interval=3, hysteresis=2)
        model = Regressor(norm=True).using(adamw(), scheduled=True)
        fit(model, regression(5), plugins=plugin, max_epochs=epochs, ckpt_path=checkpoint).save_checkpoint("a.ckpt")
        saved = torch.load("a.ckpt", weights_only=True)
        return [saved[key] for key in ("state_dict", "GradKitPrecision")], saved["optimizer_states"][0]["state"]

    whole = run(4)
    run(2)
    torch.testing.assert_close(run(4, "a.ckpt"), whole, rtol=0, atol=0)


@pytest.mark.parametrize("saved", ["16-true", "bf16-true"])
@pytest.mark.parametrize("resumed", ["bf16-mixed", "32-true"])
def test_a_resume_with_fp32_weights_starts_from_the_masters_and_keeps_a_later_edit(saved, resumed):
    trainer = fit(first := Regressor(), regression(3), plugins=GradKitPrecision(saved, init_scale=8))
    first.first.weight.data[0, 0] = 7
    trainer.save_checkpoint("run.ckpt")
    wanted = torch.load("run.ckpt")["GradKitPrecision"]["masters"]
    assert not torch.equal(wanted["last.weight"], first.last.weight.float())
    wanted["first.weight"][0, 0] = 7
    fit(model := Regressor(), regression(3), plugins=GradKitPrecision(resumed), ckpt_path="run.ckpt")
    torch.testing.assert_close(dict(model.state_dict()), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_masters_under_ddp_start_from_rank_zero(precision):
    data = [regression(6, seed=rank) for rank in range(2)]

    def run(rank):
        model, plugin = Regressor(), GradKitPrecision(precision, 256)
        model.first.weight.data.mul_(1 + 1e-5 * rank)
        fit(model, data[rank], plugins=plugin, **parallel("ddp", gradient_as_bucket_view=True))
        return flat(plugin.state_dict()["masters"].values())

    first, second = on_ranks(2, run)
    assert torch.equal(first, second)
    wanted = plain_torch(Regressor(), list(zip(*data, strict=True)))
    assert_same_training(first, wanted, Regressor(), 5e-3 if precision == "16-true" else 3e-2)


def test_validating_first_does_not_round_the_masters():
    model, trainer = Regressor().using(sgd(0.0)), make_trainer(plugins=GradKitPrecision("bf16-true"))
    model.validation_step = lambda batch: None
    trainer.validate(model, loader(regression(1)), verbose=False)
    trainer.fit(model, loader(regression(1)))
    assert torch.equal(flat(trainer.precision_plugin.state_dict()["masters"].values()), weights(Regressor()))


class ClampingBeforeTheStep(Given):
    def on_before_optimizer_step(self, optimizer):
        self.weight.data.clamp_(-0.5, 0.5)


class ClampingByHand(Given):
    automatic_optimization = False

    def training_step(self, batch):
        (optimizer := self.optimizers()).zero_grad()
        self.manual_backward(self.loss(batch))
        self.clip_gradients(optimizer, 10.0, "norm")
        self.weight.data.clamp_(-0.5, 0.5)
        optimizer.step()


@pytest.mark.parametrize("make", [ClampingBeforeTheStep, ClampingByHand])
@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_an_edit_after_unscaling_goes_into_the_step(make, precision):
    fit(model := make(), rows(*[1] * 5), plugins=GradKitPrecision(precision, 256))
    assert model.weight.item() == -1.5


def test_logged_weights_follow_a_frozen_layer_that_a_hook_moves():
    class Following(Regressor):
        def on_train_batch_end(self, *_):
            self.middle.weight.data.mul_(2)

    model, logger = Following(), MemoryLogger()
    model.middle.requires_grad_(False)
    stats = GradientStatsLogger(1, groups=["middle.weight"])
    fit(model, regression(3), stats, logger=logger, plugins=GradKitPrecision("bf16-true"))
    start = Regressor().middle.weight.norm().item()
    assert logger.values("weight_norm/middle.weight") == pytest.approx([start, 2 * start, 4 * start], rel=0.01)


class Delegating(torch.optim.Optimizer):
    """Shares its groups with the optimizer that it wraps."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.Adam(self.param_groups, 0.01)
        self.param_groups = self.inner.param_groups

    def step(self, closure=None):
        return self.inner.step(closure)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


class Uninitialised(Delegating):
    def __init__(self, parameters):
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = {}, {}
        self.inner = torch.optim.Adam(parameters, 0.01)
        self.param_groups, self.defaults, self.state = self.inner.param_groups, self.inner.defaults, self.inner.state


class Composite(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters := list(parameters), {})
        self.parts = [torch.optim.Adam(parameters[:2], 0.01), torch.optim.Adam(parameters[2:], 0.01)]

    def step(self, closure):
        closure()
        for part in self.parts:
            part.step()


@pytest.mark.parametrize("wrapper", [Delegating, Uninitialised, Composite])
def test_a_wrapped_optimizer_steps_on_the_masters(wrapper):
    def masters(make, epochs, checkpoint=None):
        plugin, model = GradKitPrecision("bf16-true"), Regressor().using(make)
        fit(model, regression(4), plugins=plugin, max_epochs=epochs, ckpt_path=checkpoint).save_checkpoint("a.ckpt")
        return flat(plugin.state_dict()["masters"].values())

    wanted = [masters(lambda parameters: torch.optim.Adam(parameters, 0.01), epochs) for epochs in (1, 2)]
    assert masters(wrapper, 1).equal(wanted[0])
    if wrapper is not Composite:  # which saves no state
        assert masters(wrapper, 2, "a.ckpt").equal(wanted[1])


@pytest.mark.filterwarnings("ignore:The total number of parameters detected may be inaccurate")
def test_a_layer_that_is_built_or_grown_in_the_run_gets_a_master():
    class Growing(Regressor):
        def loss(self, batch):
            return F.mse_loss(self(batch[0])[:, :2].float(), batch[1].float())

        def on_train_epoch_end(self):
            for parameter in self.last.parameters():
                parameter.data, parameter.grad = torch.cat([parameter.data, parameter.data[:1]]), None

    model, plugin = Growing(), GradKitPrecision("bf16-true")
    model.first = nn.LazyLinear(8)
    fit(model, regression(2), plugins=plugin, max_epochs=2)
    masters = plugin.state_dict()["masters"]
    assert masters["first.weight"].bfloat16().equal(model.first.weight)
    assert masters["last.weight"].bfloat16().equal(model.last.weight[:3])


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this torch has no `grad_dtype`")
@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("has_masters", [False, True])
def test_half_weights_may_ask_for_fp32_gradients(has_masters, manual):
    class Wide(Given):
        automatic_optimization = not manual

        def on_train_start(self):
            self.weight.grad_dtype = torch.float32

        def training_step(self, batch):
            if not manual:
                return self.loss(batch)
            self.manual_backward(self.loss(batch))
            self.optimizers().step()
            return self.optimizers().zero_grad()

    model, applied = Wide(), Applied()
    plugin = GradKitPrecision("bf16-true") if has_masters else HalfPrecision("bf16-true")
    fit(model, rows(512, 1, 2, 4), GradientAccumulation(2), GradientGuard(), applied, plugins=plugin)
    assert applied.values == [256.5, 3]  # bf16 would round the first to 256
