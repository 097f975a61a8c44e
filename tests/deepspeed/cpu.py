"""Real DeepSpeed on CPU ranks, where Lightning's strategy insists on CUDA. Nothing is compiled."""

import argparse
import logging
import os
import warnings

import torch
from lightning.pytorch.plugins import DeepSpeedPrecision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

os.environ["DS_ACCELERATOR"] = "cpu"
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # it uses deprecated parts of torch and pydantic
    import deepspeed

    # Each forked rank would otherwise import this anew, and torch's compiler with it.
    import deepspeed.runtime.zero.muon.original_muon

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# DeepSpeed asks for fp16 instructions, but torch computes in fp16 on any CPU.
deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True

ZERO = {
    "ZeRO 1": {"stage": 1},
    "ZeRO 2": {"stage": 2},
    "ZeRO 3": {"stage": 3},
    "ZeRO 1, offload": {"stage": 1, "offload_optimizer": True},
    "ZeRO 2, offload": {"stage": 2, "offload_optimizer": True},
    "ZeRO 3, offload": {"stage": 3, "offload_optimizer": True},
}


class CPUDeepSpeedStrategy(DeepSpeedStrategy):
    """For ranks whose process group exists already."""

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._set_node_environment_variables()
        deepspeed.init_distributed("gloo", verbose=False)

    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        engine, zero, _, _ = deepspeed.initialize(
            args=argparse.Namespace(),
            config=self.config,
            model=model,
            model_parameters=[parameter for parameter in model.parameters() if parameter.requires_grad],
            optimizer=optimizer,
            lr_scheduler=lr_scheduler,
            dist_init_required=False,
        )
        return engine, zero


def under(setup, precision="32-true", config=None, zero=None, ranks=2, **arguments):
    """Trainer arguments for one of `ZERO`. `config` and `zero` add to DeepSpeed's config and to its ZeRO section."""
    sizes = {"reduce_bucket_size": 1_000_000, "allgather_bucket_size": 1_000_000, "logging_batch_size_per_gpu": 1}
    arguments = {**sizes, "initial_scale_power": 8, "hysteresis": 1, **ZERO[setup], **arguments}
    strategy = CPUDeepSpeedStrategy(logging_level=logging.ERROR, **arguments)
    # DeepSpeed's Adam for the CPU would have to be compiled.
    strategy.config.update({"zero_force_ds_cpu_optimizer": False, **(config or {})})
    strategy.config.get("zero_optimization", {}).update(zero or {})
    # The Trainer's own flag would turn fp16 into bf16 on a CPU.
    return {"strategy": strategy, "devices": ranks, "plugins": DeepSpeedPrecision(precision)}


def master_weights(model):
    """The whole fp32 weights as one vector, gathered by DeepSpeed's own functions."""
    parts = []
    for parameter in model.parameters():
        has_master = parameter.requires_grad and parameter.dtype is not torch.float32
        whole = deepspeed.utils.safe_get_full_fp32_param(parameter) if has_master else None
        with deepspeed.zero.GatheredParameters([parameter]):
            parts.append((parameter if whole is None else whole).detach().flatten().double().clone())
    return torch.cat(parts)
