"""What kind of parallelism a strategy stands for, and what the pack can't do under it."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import Strategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_gradkit.distributed.collectives import why_no_stand_ins
from lightning_gradkit.ops.shards import Sharding
from lightning_gradkit.ops.tensors import is_dtensor
from lightning_gradkit.utils.classes import is_a


def is_flat_sharded(strategy: Strategy) -> bool:
    return is_a(strategy, "FSDPStrategy")


def is_sharded(strategy: Strategy) -> bool:
    return is_a(strategy, "FSDPStrategy", "ModelParallelStrategy")


def refuse_foreign_engine(strategy: Strategy, who: str) -> None:
    """XLA runs backward, scaling and the step inside its own engine. So does DeepSpeed, for the precision plugin."""
    if is_a(strategy, "DeepSpeedStrategy"):
        remedy = "set `Trainer(precision=...)`"
    elif is_a(strategy, "XLAStrategy", "SingleDeviceXLAStrategy"):
        remedy = "use the Trainer's `gradient_clip_val`, `accumulate_grad_batches` and `precision`"
    else:
        return
    raise ValueError(
        f"{who} can't work under {type(strategy).__name__}, which owns the gradients and the optimizer step. "
        f"Remove it and {remedy}, or use the DDP or FSDP strategy."
    )


def refuse_manual_flat_sharding(strategy: Strategy, who: str) -> None:
    """Lightning runs a manual `training_step` inside FSDP1's forward, where gradients are never finalised."""
    if is_flat_sharded(strategy) and not getattr(strategy.lightning_module, "automatic_optimization", True):
        raise ValueError(
            f"{who} can't work with manual optimisation under {type(strategy).__name__}, where Lightning steps on "
            "gradients that FSDP has not finished. Use automatic optimisation, or FSDP2 through ModelParallelStrategy."
        )


def sharding(strategy: Strategy) -> Sharding | None:
    """How the wrapped model is spread over ranks; None if every rank holds all of it."""
    if _world_size(strategy) == 1:
        return None
    if is_flat_sharded(strategy):
        return Sharding(_world_size(strategy), _flat_copies(strategy))
    model = _model(strategy)
    has_shards = any(map(is_dtensor, model.parameters())) or any(is_a(each, "FSDPModule") for each in model.modules())
    return Sharding(_world_size(strategy)) if has_shards else None


def _flat_copies(strategy: Strategy) -> dict[int, int]:
    """Each unit of FSDP1 may be sharded in a way of its own."""
    units: list[Any] = [each for each in _model(strategy).modules() if is_a(each, "FullyShardedDataParallel")]
    return {
        id(parameter): _world_size(strategy) // (handle.world_size if handle.uses_sharded_strategy else 1)
        for handle in (unit._handle for unit in units if unit._handle)
        for parameter in (handle.flat_param, *(handle.flat_param._params or ()))
    }


def batch_copies(strategy: Strategy) -> int:
    """How many ranks work on each batch, as those of a tensor-parallel group do."""
    options = getattr(strategy, "distributed_sampler_kwargs", None) or {}
    return int(_world_size(strategy) // options.get("num_replicas", _world_size(strategy)))


def has_static_graph(strategy: Strategy) -> bool:
    return bool(getattr(strategy, "_ddp_kwargs", {}).get("static_graph"))


def why_backward_is_needed(strategy: Strategy) -> str | None:
    """What makes the other ranks wait for this rank's real backward pass, so that it can't be left out."""
    if _world_size(strategy) == 1:
        return None
    if is_sharded(strategy):
        return "FSDP"
    if has_static_graph(strategy):
        return "`static_graph=True`"
    return "SyncBatchNorm" if any(isinstance(m, nn.SyncBatchNorm) for m in _model(strategy).modules()) else None


def why_unrecoverable(trainer: Trainer) -> str | None:
    """The reason, and its remedy, why an out-of-memory error can't be survived in this run.

    Some reasons show only once the model is wrapped, so this is asked at setup and again before training.
    """
    strategy, module = trainer.strategy, trainer.lightning_module
    options = getattr(strategy, "_ddp_kwargs", {})
    if any(hasattr(type(optimizer), "grad_samples") for optimizer in trainer.optimizers):
        return "Opacus keeps a gradient for each sample, which a failed pass would spoil. Use its BatchMemoryManager"
    if ranks_wait_in_pass(trainer) and (reason := why_no_stand_ins(strategy.root_device)):
        return reason
    if is_sharded(strategy):
        return None
    if has_static_graph(strategy):
        return "with `static_graph=True`, DDP lets ranks diverge when a pass is cut short. Set it to False"
    if options.get("delay_all_reduce_named_params") or options.get("mixed_precision"):
        return "DDP's `delay_all_reduce_named_params` and `mixed_precision` reduce outside its buckets. Unset them"
    if _world_size(strategy) == 1:
        return None
    if not is_a(strategy, "DDPStrategy") or not isinstance(strategy.model, (DistributedDataParallel, type(module))):
        return f"it does not know how {type(strategy).__name__} reduces gradients. Use DDP"
    if not module.automatic_optimization and "powerSGD" in repr(getattr(strategy, "_ddp_comm_hook", None)):
        return "PowerSGD keeps state that an abandoned batch would spoil. Use automatic optimisation or another hook"
    return None


def ranks_wait_in_pass(trainer: Trainer) -> bool:
    """Whether it is known before the first batch that no rank can recover from a failed pass alone."""
    strategy, module = trainer.strategy, trainer.lightning_module
    if is_sharded(strategy):
        return True
    has_sync_norm = any(isinstance(each, nn.SyncBatchNorm) for each in module.modules())
    return trainer.world_size > 1 and (has_sync_norm or not module.automatic_optimization)


def _world_size(strategy: Strategy) -> int:
    return getattr(strategy, "world_size", 1)


def _model(strategy: Strategy) -> nn.Module:
    assert strategy.model is not None
    return strategy.model
