"""All that training changes in a model and its optimizers, as named tensors that can be kept elsewhere."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gradkit.ops.quantised import parts
from lightning_gradkit.ops.tensors import is_opaque, local
from lightning_gradkit.utils.classes import is_a

WEIGHTS, BUFFERS = "weights/", "buffers/"


def with_inner(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """Also those that they wrap, where ZeroRedundancyOptimizer and the like keep their state."""
    found = list(optimizers)
    for optimizer in found:
        for value in vars(optimizer).values():
            members = value.values() if type(value) is dict else value if isinstance(value, (list, tuple)) else [value]
            found += [each for each in members if isinstance(each, Optimizer) and not any(each is f for f in found)]
    return found


def reshard(model: nn.Module) -> None:
    """After a forward pass alone, FSDP2 may have left gathered copies in place of the shards."""
    for module in model.modules():
        if is_a(module, "FSDPModule"):
            module.reshard()  # type: ignore[operator]


def model_tensors(model: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """This rank's parameters and buffers. They share their memory with the model."""
    named = [
        *((WEIGHTS + name, weight) for name, weight in model.named_parameters()),
        *((BUFFERS + name, buffer) for name, buffer in model.named_buffers()),
    ]
    built = (
        (prefix + name, local(t)) for name, t in named if not (nn.parameter.is_lazy(t) or t.is_meta or is_opaque(t))
    )
    return {key: part.detach() for name, tensor in built for key, part in parts(name, tensor).items()}


@torch.no_grad()
def load_model(model: nn.Module, tensors: Mapping[str, Tensor], prefix: str = "") -> None:
    """Copy in place. What has been added or resized since, such as a cache that grew, stays as it is."""
    for name, live in model_tensors(model, prefix).items():
        # Pruning renames a weight.
        saved = next(
            (tensors[each] for each in (name, name.removesuffix("_orig"), f"{name}_orig") if each in tensors), None
        )
        if saved is None or saved.shape != live.shape or live.is_inference():
            continue
        if live.layout is torch.strided:
            # An expanded tensor can be written only through one of its repeats.
            once = tuple(slice(1 if stride == 0 else None) for stride in live.stride())
            live[once].copy_(saved[once])
        else:
            live.copy_(saved)
