"""Keeping results that `torch.compile(mode="reduce-overhead")` would overwrite.

Its CUDA graphs write every run's outputs and gradients into the same memory. Whatever has to outlive the next
forward pass needs a copy of its own.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor

from lightning_gradkit.ops.foreach import clone_all
from lightning_gradkit.ops.tensors import is_flattened


def may_replay_graphs() -> bool:
    """torch imports this module when it first makes a CUDA graph of compiled code."""
    return "torch._inductor.cudagraph_trees" in sys.modules


def lasting(tensor: Tensor) -> Tensor:
    """The detached values, in memory that the next forward pass leaves alone."""
    return tensor.detach().clone() if may_replay_graphs() else tensor.detach()


@contextmanager
def lasting_gradients(parameters: Callable[[], Iterable[Tensor]]) -> Iterator[None]:
    """Around a backward pass that another will add to. Autograd takes a graph's memory itself for a first `.grad`."""
    empty = [each for each in parameters() if _owns_gradient(each) and each.grad is None] if may_replay_graphs() else []
    try:
        yield
    finally:
        filled = [(parameter, parameter.grad) for parameter in empty if parameter.grad is not None]
        for (parameter, _), copy in zip(filled, clone_all([gradient for _, gradient in filled]), strict=True):
            parameter.grad = copy


def _owns_gradient(parameter: Tensor) -> bool:
    """FSDP1 joins a unit's gradients in memory of its own, and gives them shapes that can't be assigned."""
    return parameter.is_leaf and not is_flattened(parameter)
