"""The host tensors that a batch on an accelerator was copied from, which can be read without waiting for it."""

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_ORIGINS = WeakTensorKeyDictionary()


def note_origin(copy: Tensor, origin: Tensor) -> None:
    """The note lasts as long as the copy."""
    plain = type(copy) is type(origin) is Tensor and not (copy.is_inference() or origin.is_inference())
    if plain and origin.is_cpu and not copy.is_cpu:
        _ORIGINS[copy] = origin, (copy._version, origin._version)


def on_host_if_known(tensor: Tensor) -> Tensor:
    """The tensor's origin if neither has been edited since, or else the tensor itself."""
    if tensor.is_cpu:
        return tensor
    origin, versions = _ORIGINS.get(tensor, (None, None))
    return origin if origin is not None and versions == (tensor._version, origin._version) else tensor
