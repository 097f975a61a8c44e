"""fp32 master weights in the true half modes."""

import pytest
import torch
from torch import nn

from lightning_gradkit import GradientNormClipping, GradKitPrecision
from tests.helpers import (
    Given,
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
