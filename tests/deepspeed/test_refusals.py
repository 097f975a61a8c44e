"""What can't work says so before the first step."""

import pytest
from lightning.pytorch import Callback

import lightning_gradkit as kit
from lightning_gradkit.callbacks.base import GradKitCallback
from tests.deepspeed.cpu import deepspeed, under
from tests.helpers import Regressor, fit, regression
from tests.ranks import on_ranks


def refused(kind, pattern, options, *callbacks, model=None):
    model = model or Regressor()
    with pytest.raises(kind, match=pattern):
        fit(model, regression(1), *callbacks, **options)
    assert model.global_step == 0


def test_setups_that_keep_gradients_elsewhere():
    def run(rank):
        fp32_sums = {"data_types": {"grad_accum_dtype": "fp32"}}
        for pattern, options in {
            "without ZeRO. Set `stage`": under("ZeRO 1", zero_optimization=False),
            "BF16_Optimizer.*without `grad_accum_dtype`": under("ZeRO 1", "bf16-true", fp32_sums),
            "NVMe.*Offload to the CPU": under("ZeRO 3, offload", offload_optimizer_device="nvme"),
            "Turn it on": under("ZeRO 2", config={"managed_gradient_accumulation": False}),
        }.items():
            refused(ValueError, pattern, options, kit.GradientGuard())

    on_ranks(2, run)


@pytest.mark.parametrize(
    ("pattern", "change"),
    [
        ("expert, tensor or sequence", lambda engine: setattr(engine, "has_moe_layers", True)),
        ("expert, tensor or sequence", lambda engine: setattr(engine, "dp_world_size", 1)),
        ("torch_autocast", lambda engine: setattr(engine.optimizer, "torch_autocast_gradscaler", object())),
    ],
)
def test_setups_that_need_other_hardware(pattern, change):
    """They can't start on a CPU, so an ordinary engine is given the attribute that marks each."""

    class Marking(Callback):
        def on_train_start(self, trainer, pl_module):
            change(trainer.strategy.model)

    on_ranks(2, lambda rank: refused(ValueError, pattern, under("ZeRO 3"), kit.GradientGuard(), Marking()))


def test_manual_optimisation_two_limits_and_an_untested_callback():
    def run(rank):
        model = Regressor()
        model.automatic_optimization = False
        refused(ValueError, "manual optimisation.*Use automatic", under("ZeRO 2"), kit.GradientGuard(), model=model)
        refused(ValueError, "would both clip", {**under("ZeRO 2"), "gradient_clip_val": 1}, kit.ZClip())
        refused(ValueError, "New can't work under.*Remove it", under("ZeRO 2"), type("New", (GradKitCallback,), {})())

    on_ranks(2, run)


@pytest.mark.parametrize(
    ("setup", "name"),
    [
        ("ZeRO 2", "finalize_gradient_accumulation_boundary"),
        ("ZeRO 2", "_update_scale"),
        ("ZeRO 3", "_get_fp32_grad_state_partition"),
    ],
)
def test_a_release_without_an_entry_point(setup, name):
    def run(rank):
        zero = deepspeed.runtime.zero
        kind = (
            zero.stage3.DeepSpeedZeroOptimizer_Stage3
            if setup == "ZeRO 3"
            else zero.stage_1_and_2.DeepSpeedZeroOptimizer
        )
        delattr(kind, name)
        refused(RuntimeError, f"{name}`, which DeepSpeed 0.* Upgrade", under(setup), kit.GradientGuard())

    on_ranks(2, run)
