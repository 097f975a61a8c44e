"""Noticing a module whose own `backward` goes round the loss that it is given, and so round that loss's weight."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_gradkit.ops.graph import leaves, nodes
from lightning_gradkit.trainer.automatic_backend import AutomaticBackend
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.internals import overriders

_SEEDS = ("gradient", "grad_tensors")
_MESSAGE = (
    "`backward` starts from other tensors than the `loss` that it is given, which carries the weight of a micro-batch "
    "or chunk. So a batch that is accumulated, split or has lost rows gets a gradient of the wrong size. Take every "
    "gradient from `loss`, or use manual optimisation, where GradientAccumulation weighs the gradients themselves."
)


class _Passes(TorchFunctionMode):
    """Sees the backward passes that the block starts, and none that run inside those."""

    def __init__(self, loss: Tensor) -> None:
        super().__init__()
        self._node = loss.grad_fn
        self._has_reached = self._has_other = self._has_stray = False

    @property
    def lose_weight(self) -> bool:
        return self._has_stray or (self._has_other and not self._has_reached)

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        # On torch 2.6, `autograd.backward` shows only by the seed that it makes for each loss.
        is_seed = func is torch.ones_like and bool(args) and args[0].numel() == 1
        if is_seed or func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            roots = [args[0]] if isinstance(args[0], Tensor) else [each for each in args[0] if isinstance(each, Tensor)]
            others = [root for root in roots if self._node not in nodes(root)]
            self._has_reached |= len(others) < len(roots)
            trains = any(isinstance(leaf, nn.Parameter) for root in others for leaf in leaves(root))
            self._has_other |= trains
            # A second stage starts from a gradient of the first. `grad` may only be a measurement.
            if func is not torch.autograd.grad and all(kwargs.get(name) is None for name in _SEEDS):
                self._has_stray |= trains
        return func(*args, **kwargs)


def watch_own_backward(context: RunContext) -> None:
    backend, notices = context.backend, context.stats.notices
    assert isinstance(backend, AutomaticBackend)

    def backward(original: Callable[..., object], loss: Tensor, *args: object, **kwargs: object) -> object:
        if not backend.is_loss_weighted or backend.loses_weight:
            return original(loss, *args, **kwargs)
        with _Passes(loss) as passes:
            result = original(loss, *args, **kwargs)
        if passes.lose_weight:
            backend.loses_weight = True
            notices.warn_once("own_backward", _MESSAGE)
        return result

    if any(owner is backend.model for owner in overriders(context.trainer, "backward")):
        context.patches.wrap(backend.model, "backward", backward)
