"""Noticing a module whose own `backward` goes round the loss that it is given, and so round that loss's weight."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

from lightning_gradkit.model.parameters import trained_by
from lightning_gradkit.ops.graph import leaves, nodes
from lightning_gradkit.ops.watching_mode import WatchingMode
from lightning_gradkit.trainer.automatic_backend import AutomaticBackend
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.internals import overriders

_SEEDS = ("gradient", "grad_tensors")
_MESSAGE = (
    "`backward` starts from other tensors than the `loss` that it is given, which carries the weight of a micro-batch "
    "or chunk. So a batch that is accumulated, split or has lost rows gets a gradient of the wrong size. Take every "
    "gradient from `loss`, or use manual optimisation, where GradientAccumulation weighs the gradients themselves."
)


class _Passes(WatchingMode):
    """Sees the backward passes that the block starts, and none that run inside those.

    Attributes:
        has_stray: Whether one has trained the model from a root that the loss has no part in.
    """

    def __init__(self, loss: Tensor) -> None:
        super().__init__()
        self._node = loss.grad_fn
        self.has_stray = False

    @override
    def call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        # On torch 2.6, `autograd.backward` shows only by the seed that it makes for each loss.
        is_seed = func is torch.ones_like and "memory_format" in kwargs and args[0].numel() == 1
        is_second_stage = any(kwargs.get(name) is not None for name in _SEEDS)
        if (is_seed or func in (Tensor.backward, torch.autograd.backward)) and not is_second_stage:
            roots = [args[0]] if isinstance(args[0], Tensor) else [each for each in args[0] if isinstance(each, Tensor)]
            others = [root for root in roots if self._node not in nodes(root)]
            self.has_stray |= any(isinstance(leaf, nn.Parameter) for root in others for leaf in leaves(root))
        return func(*args, **kwargs)


def _gradients(backend: AutomaticBackend) -> list[Tensor]:
    """From the optimizers, since FSDP1 shows views in the parameters' place during a pass."""
    return [parameter.grad for parameter in trained_by(backend.optimizers) if parameter.grad is not None]


def watch_own_backward(context: RunContext) -> None:
    backend, notices = context.backend, context.stats.notices
    assert isinstance(backend, AutomaticBackend)

    def backward(original: Callable[..., object], loss: Tensor, *args: object, **kwargs: object) -> object:
        if not (backend.is_loss_weighted and loss.requires_grad) or backend.loses_weight:
            return original(loss, *args, **kwargs)
        versions = WeakIdKeyDictionary({gradient: gradient._version for gradient in _gradients(backend)})
        arrivals: list[None] = []
        passes = _Passes(loss)
        with loss.register_hook(lambda _: arrivals.append(None)), passes.watching():
            result = original(loss, *args, **kwargs)
        # One that takes no gradient from `loss` and writes none has left the batch out, as for a loss of NaN.
        goes_round = not arrivals and any(versions.get(each) != each._version for each in _gradients(backend))
        if goes_round or passes.has_stray:
            backend.loses_weight = True
            notices.warn_once("own_backward", _MESSAGE)
        return result

    if any(owner is backend.model for owner in overriders(context.trainer, "backward")):
        context.patches.wrap(backend.model, "backward", backward)
