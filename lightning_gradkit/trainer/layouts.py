"""Checking, before the first step, that the ranks hold and read what the strategy leads us to believe."""

from dataclasses import replace

from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.model.parameters import ParameterIndex
from lightning_gradkit.ops.foreach import is_plain
from lightning_gradkit.ops.norms import tensor_norms
from lightning_gradkit.ops.shards import Sharding
from lightning_gradkit.ops.tensors import is_dtensor, main_device
from lightning_gradkit.trainer import strategies
from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.messages import Notices, truncate_list


def with_own_parameters(sharding: Sharding, parameters: ParameterIndex, ranks: ControlGroup) -> Sharding:
    """A parameter that is not sharded is a replica, unless it differs between the ranks, as an expert does.

    Every rank must call this.
    """
    whole = {
        place: parameter
        for place, parameter in enumerate(parameters.by_name.values())
        if sharding.is_whole(parameter) and parameter.requires_grad and _has_values(parameter)
    }
    values = [parameter.detach() for parameter in whole.values()]
    norms = dict(zip(whole, tensor_norms(values, 2.0, main_device(values)).tolist(), strict=True)) if whole else {}
    counts, others = zip(*ranks.gather((len(parameters.by_name), norms)), strict=True)
    if len(set(counts)) > 1:
        raise ValueError(
            f"lightning_gradkit adds up each parameter's figures over the ranks, but these have {min(counts)} to "
            f"{max(counts)} parameters. Give each rank as many, as with an equal number of experts, or remove it."
        )
    own = {id(whole[place]): 1 for place in whole if len({each.get(place) for each in others}) == ranks.size}
    return replace(sharding, known_copies={**sharding.known_copies, **own})


def _has_values(parameter: Tensor) -> bool:
    return is_plain(parameter) and not (parameter.is_meta or nn.parameter.is_lazy(parameter))


def say_what_is_assumed(trainer: Trainer, notices: Notices) -> None:
    strategy, module = trainer.strategy, trainer.lightning_module
    ignored = getattr(strategy.model, "parameters_to_ignore", ())
    if own := [name for name, each in module.named_parameters() if name in ignored and each.requires_grad]:
        notices.warn_once(
            "own_parameters",
            f"DDP ignores {truncate_list(own, 3)}, so norms, histograms and clipping cover only this rank's copy. If "
            "their gradients differ between the ranks, as experts' do, a rule that clips the total norm makes the "
            "ranks' shared weights drift apart. Give it `groups` that leave them out.",
        )
    copies = strategies.batch_copies(strategy)
    if copies > 1 and is_a(strategy, "ModelParallelStrategy") and not _may_share_batches(trainer):
        notices.warn_once(
            "batch_copies",
            f"ModelParallelStrategy has a `tensor_parallel_size` of {copies}, so that many ranks are taken to read the "
            "same batch, but no parameter is tensor parallel. If each rank reads its own, sample counts and activation "
            "gradients are off by that factor. Set `tensor_parallel_size=1` and `data_parallel_size`.",
        )


def _may_share_batches(trainer: Trainer) -> bool:
    """Lightning's own sampler gives those ranks the same batch, whatever the model does with it."""
    meshes = {each.device_mesh for each in trainer.lightning_module.parameters() if is_dtensor(each)}  # type: ignore[attr-defined]
    is_parallel = any(mesh.ndim > 1 or "tensor_parallel" in (mesh.mesh_dim_names or ()) for mesh in meshes)
    has_fsdp_alone = any(is_a(each, "FSDPModule") for each in trainer.lightning_module.modules()) and not is_parallel
    return trainer._accelerator_connector.use_distributed_sampler or not has_fsdp_alone
