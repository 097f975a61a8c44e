"""Random operations that give every row of a batch the same values, however many rows there are."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_gradkit.ops.dispatch import OperatorMode, arguments_of

_GOLDEN = (math.sqrt(5) - 1) / 2
# Fused attention and cuDNN's recurrent layers take their dropout rate by these names, forward and backward.
_RATES = ("dropout_p", "dropout")


def _uniform(like: Tensor) -> Tensor:
    """Values spread evenly over (0, 1) along the last dimension, which is taken not to be the batch's."""
    width = like.shape[-1] if like.dim() > 1 else 1
    values = torch.arange(1, width + 1, dtype=torch.float64, device="cpu") * _GOLDEN % 1
    return (values if like.dim() else values[0]).float().to(like.device)


def _normal(like: Tensor) -> Tensor:
    return (2 * _uniform(like) - 1).erfinv() * math.sqrt(2)


def _between(like: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * _uniform(like)


def _bernoulli(like: Tensor, given: dict[str, Any]) -> Tensor:
    chance = given.get("p", given["self"])
    # One chance for all is dropout's, which then keeps everything.
    return _uniform(like) < chance if isinstance(chance, Tensor) else torch.ones((), device=like.device)


_VALUES: dict[str, Callable[[Tensor, dict[str, Any]], Tensor]] = {
    "rand": lambda like, _: _uniform(like),
    "randn": lambda like, _: _normal(like),
    "uniform": lambda like, given: _between(like, given["from"], given["to"]),
    "normal": lambda like, given: given["mean"] + given["std"] * _normal(like),
    "exponential": lambda like, given: -_uniform(like).log() / given["lambd"],
    "randint": lambda like, given: _between(like, given.get("low", 0), given["high"]).floor(),
    "bernoulli": _bernoulli,
    # Not the identity, which would hide that a shuffle of the rows mixes them.
    "randperm": lambda like, given: torch.arange(given["n"], device=like.device).roll(1),
}


class SameNoise(OperatorMode):
    """Makes dropout and sampled noise the same for each row, so that a batch and its halves can be compared.

    One seed can't do that: the values that a row gets depend on its place in the batch and on the batch's size.
    """

    @override
    def call(self, operator: Any, name: str, args: Any, kwargs: Any) -> Any:
        name = name.removesuffix("_like").removesuffix("_")
        if name == "native_dropout" and args[2] is not False and args[1] < 1:
            return args[0] / (1 - args[1]), torch.ones_like(args[0], dtype=torch.bool)
        if name in _VALUES:
            drawn = operator(*args, **kwargs)
            return drawn.copy_(_VALUES[name](drawn, arguments_of(operator, args, kwargs)))
        if "attention" in name or "attn" in name or "rnn" in name:
            rates = [index for index, argument in enumerate(operator._schema.arguments) if argument.name in _RATES]
            args = [0.0 if index in rates else value for index, value in enumerate(args)]
            kwargs = {key: 0.0 if key in _RATES else value for key, value in kwargs.items()}
        return operator(*args, **kwargs)
