"""What works under DeepSpeed. Anything else is refused, since a stage that finds no `.grad` would do nothing."""

from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import Strategy

from lightning_gradkit.utils.classes import is_a

# A user's subclass counts as the nearest of the pack's classes. Each name here has a row of tests.
_TESTED = frozenset(
    {
        "GradientHistogramLogger",
        "GradientStatsLogger",
        "GradientReport",
        "ActivationStatsLogger",
        "GradientClipping",
        "GradientNormClipping",
        "GradientValueClipping",
        "AutoClip",
        "ZClip",
        "AdaGC",
        "GradientGuard",
        "GradientAccumulation",
    }
)
_NO_RETRY = (
    "DeepSpeed reduces gradients during backward, and can't take back a pass that has failed",
    "lower the batch size and add GradientAccumulation",
)
_CAUSES = {
    "OOMSkip": _NO_RETRY,
    "OOMSplit": _NO_RETRY,
    "AdaptiveGradientClipping": (
        "it needs each parameter's rows, which ZeRO flattens into shards",
        "clip with AdaGC or GradientNormClipping",
    ),
    "FinalGradientHook": (
        "ZeRO leaves every parameter's `.grad` None",
        "subclass GradientClipping, whose `clip` gets this rank's shards",
    ),
    "GradientNoiseScale": (
        "it needs each micro-batch's own gradient, which ZeRO reduces during backward",
        "measure the noise scale in a short run on one device",
    ),
    "ChunkedForward": (
        "it runs modules again inside backward, which is untested with ZeRO's hooks",
        "lower the batch size",
    ),
    "DivergenceRollback": (
        "DeepSpeed holds the weights and the optimizer's state in partitions of its own",
        "skip bad steps with GradientGuard",
    ),
}
_UNTESTED = ("DeepSpeed runs the passes and keeps the gradients in its own way, which it does not follow", "do without")
_OFFLOADS = ("offload_optimizer", "offload_param")
_ZERO_OPTIMIZERS = ("DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3")


def is_deepspeed(strategy: Strategy) -> bool:
    return is_a(strategy, "DeepSpeedStrategy")


def refuse_callback(trainer: Trainer, callback: object) -> None:
    """Raise a ValueError unless the callback is known to work in this run."""
    ours = next(kind.__name__ for kind in type(callback).__mro__ if kind.__module__.startswith("lightning_gradkit."))
    opening = f"{type(callback).__name__} can't work under {type(trainer.strategy).__name__}"
    if ours not in _TESTED:
        cause, remedy = _CAUSES.get(ours, _UNTESTED)
        raise ValueError(f"{opening}: {cause}. Remove it and {remedy}, or use the DDP or FSDP strategy.")
    if not trainer.lightning_module.automatic_optimization:
        raise ValueError(
            f"{opening} with manual optimisation, where only `training_step` knows which backward pass ends a step. "
            "Use automatic optimisation, or the DDP strategy."
        )
    zero = trainer.strategy.config.get("zero_optimization") or {}  # type: ignore[attr-defined]
    if zero is True:  # the old way to ask for stage 1
        return
    if not zero.get("stage"):
        raise ValueError(f"{opening} without ZeRO. Set `stage` to 1, 2 or 3, or use the DDP strategy.")
    if any((zero.get(key) or {}).get("device") == "nvme" for key in _OFFLOADS):
        raise ValueError(f"{opening} with NVMe offload, which keeps gradients or weights on disk. Offload to the CPU.")


def refuse_configuration(deepspeed: Any) -> None:
    """Raise a ValueError if the engine is set up in a way that puts gradients where the pack does not look."""
    if problem := _problem_with(deepspeed):
        raise ValueError(f"lightning_gradkit can't work under DeepSpeed {problem}, or remove the pack's callbacks.")


def _problem_with(deepspeed: Any) -> str | None:
    zero = deepspeed.optimizer
    if type(zero).__name__ not in _ZERO_OPTIMIZERS:
        return (
            f"with its {type(zero).__name__}, which keeps gradients in its own way. Use plain ZeRO, without MiCS, "
            "ZenFlow or SuperOffload, and in stage 1 without `grad_accum_dtype`"
        )
    if getattr(deepspeed, "has_moe_layers", False) or deepspeed.dp_world_size != deepspeed.world_size:
        return "with expert, tensor or sequence parallelism, where ranks hold different models. Use ZeRO alone"
    if "muon" in type(zero.optimizer).__name__.lower():
        return "with Muon, whose update takes the place of the gradient before the step. Use another optimizer"
    if getattr(zero, "torch_autocast_gradscaler", None) is not None:
        return "with `torch_autocast` in fp16, which has a loss scaler of its own. Set `Trainer(precision=...)` instead"
    if getattr(deepspeed, "is_deepcompile_enabled", bool)():
        return "with DeepCompile, which reduces gradients in its own way. Turn `deepcompile` off"
    if not getattr(deepspeed, "managed_gradient_accumulation", lambda: True)():
        return "with `managed_gradient_accumulation` off, which completes gradients only inside the step. Turn it on"
    return None


def check_entry_points(owner: object, names: Iterable[str]) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise RuntimeError(
                f"lightning_gradkit needs `{type(owner).__name__}.{name}`, which DeepSpeed {version('deepspeed')} does "
                "not have. Upgrade lightning-gradkit, or install the DeepSpeed release that it is tested with (0.20)."
            )
