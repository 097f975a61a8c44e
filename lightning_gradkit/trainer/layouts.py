"""Checking, before the first step, that the ranks hold and read what the strategy leads us to believe."""

from lightning.pytorch import Trainer

from lightning_gradkit.ops.tensors import is_dtensor
from lightning_gradkit.trainer import strategies
from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.messages import Notices, truncate_list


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
