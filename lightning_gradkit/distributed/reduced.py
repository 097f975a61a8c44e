"""The parameters whose gradients DDP averages: those that were trainable when it wrapped the model."""

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_gradkit.utils.patches import Patches

_ATTRIBUTE = "_gradkit_reduced"


def note_reduced(model: object, patches: Patches) -> None:
    """Call it as soon as the model is wrapped, since DDP keeps no list of them."""
    if isinstance(model, DistributedDataParallel):
        patches.set(model, _ATTRIBUTE, [each for each in reduced_by(model) if each.requires_grad])


def reduced_by(ddp: DistributedDataParallel) -> list[Tensor]:
    """For a wrapper that was not noted, all that it has not been told to ignore."""
    if _ATTRIBUTE in vars(ddp):
        return list(vars(ddp)[_ATTRIBUTE])
    return [each for name, each in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]
