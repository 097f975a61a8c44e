"""Small questions about a loss."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_gradkit.ops.cuda_graphs import lasting
from lightning_gradkit.ops.tensors import is_dtensor


def returned_loss(output: object) -> object:
    """What `training_step` gave as its loss, alone or in a mapping. It need not be a tensor."""
    return output.get("loss") if isinstance(output, Mapping) else output


def plain_value(loss: Tensor) -> Tensor:
    """The loss without its graph, and as an ordinary tensor where it is a DTensor."""
    loss = lasting(loss)
    return loss.full_tensor() if is_dtensor(loss) else loss  # type: ignore[attr-defined]


def as_scalar(loss: Tensor) -> Tensor:
    """A module that overrides `backward` may return a loss for each sample."""
    return loss.mean() if loss.dim() else loss


def replaces_nan(loss: object) -> bool:
    """Whether it is a constant, as pytorch-forecasting gives for a loss of NaN. A 0 says that nothing was counted."""
    return isinstance(loss, Tensor) and not loss.requires_grad and torch.is_grad_enabled() and bool(loss.any())


def trains_nothing(loss: Tensor, is_trained: Callable[[Tensor], bool]) -> bool:
    """Whether the loss is a stand-in, such as `torch.zeros((), requires_grad=True)`, that reaches no parameter."""
    if loss.grad_fn is None:
        return loss.requires_grad and not is_trained(loss)
    waiting, seen = [loss.grad_fn], {loss.grad_fn}
    while waiting:
        node = waiting.pop()
        # A custom function may run a backward pass of its own, as reentrant checkpointing does.
        if isinstance(node, BackwardCFunction) and not node.name().startswith("_DDPSink"):
            return False
        if hasattr(node, "variable") and is_trained(node.variable):
            return False
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                waiting.append(following)
    return True
