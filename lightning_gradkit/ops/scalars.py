"""How each scalar of a pass was computed, where there is no autograd graph to read it from.

A scalar begins as a reduction over some values, and may go on through arithmetic with other scalars. `rebuilding` puts
the reductions of a batch's chunks together, and does that arithmetic again.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from typing_extensions import override

from lightning_gradkit.ops.passes import in_function_transform
from lightning_gradkit.ops.watching_mode import WatchingMode

DIVISIONS = ("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__")
# What torch raises for a dtype, such as fp8, that a comparison or an index does not take.
_UNUSUAL = (RuntimeError, IndexError, TypeError)
_LABEL_LOSSES = (F.cross_entropy, F.nll_loss)
_ENTRYWISE_LOSSES = (
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
    *(F.huber_loss, F.l1_loss, F.mse_loss, F.smooth_l1_loss, F.gaussian_nll_loss, F.kl_div, F.poisson_nll_loss),
    *(F.cosine_embedding_loss, F.margin_ranking_loss, F.triplet_margin_loss),
)


class Fold(Enum):
    MEAN = "mean"
    SUM = "sum"
    LOSS_SUM = "loss sum"
    MAX = "max"
    MIN = "min"
    OTHER = "other"


_FOLDS = {each.value: each for each in Fold} | {"amax": Fold.MAX, "amin": Fold.MIN, "count_nonzero": Fold.SUM}
_REDUCTIONS = {"mean": Fold.MEAN, "batchmean": Fold.MEAN, "sum": Fold.LOSS_SUM}


@dataclass(frozen=True, eq=False)
class Reduced:
    """A reduction of `count` values.

    Attributes:
        rows: The length of their first dimension.
        are_chosen: Whether labels or a mask chose them, so that chunks of any size may have the same count.
    """

    value: Any
    fold: Fold
    count: Tensor | float
    rows: int
    are_chosen: bool


@dataclass(frozen=True, eq=False)
class Derived:
    """A function of scalars. Each of its `arguments` whose making is known stands there as a `Scalar`."""

    value: Any
    function: Callable[..., Any]
    arguments: Sequence[Any]
    options: Mapping[str, Any]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")


Scalar = Reduced | Derived


class ObservedScalars(WatchingMode):
    """Follows the scalars inside the block by their identity, also through `item()`."""

    def __init__(self) -> None:
        super().__init__()
        # Each object is held, so that no other takes its id.
        self._known: dict[int, tuple[object, Scalar | None]] = {}
        self._chosen_lengths: set[int] = set()
        self._counts: list[Tensor | float] = []

    @override
    def call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        if not args or in_function_transform():
            return func(*args, **kwargs)
        name, arguments = getattr(func, "__name__", ""), None
        is_cast = name in ("to", "type_as") and _is_scalar(args[0])
        if name != "__get__" and (is_cast or all(map(_is_plain, (*args, *kwargs.values())))):
            # The call may write into them.
            arguments = [self.of(each) or _kept(each) for each in (args[:1] if is_cast else args)]
        result = func(*args, **kwargs)
        if name == "__setitem__" and _is_scalar(args[0]):
            self._known[id(args[0])] = args[0], _opaque(args[0])
        elif type(result) is float or _is_scalar(result):
            making: Scalar | None = _opaque(result)
            with suppress(*_UNUSUAL):
                if arguments is None:
                    making = self._reduced(result, func, args, kwargs) or making
                elif is_cast:
                    making = self._derived(result, Tensor.to, [*arguments, result.dtype], {})
                else:
                    making = self._derived(result, func, arguments, kwargs)
            self._known[id(result)] = result, making
        elif type(result) is Tensor and not result.is_nested and _selects_by_mask(name, args):
            self._chosen_lengths.add(len(result))
        return result

    @property
    def has_empty_mean(self) -> bool:
        return not all(self._counts)

    def of(self, value: Any) -> Scalar | None:
        """None for a constant. What has been written to unseen, as by `all_reduce`, is of unknown making."""
        found = self._known.get(id(value), (None, None))[1]
        if found is None or not isinstance(value, Tensor):
            return found
        with suppress(*_UNUSUAL):
            if torch.isclose(value.detach(), found.value, 0, 0, equal_nan=True):
                return found
        return _opaque(value)

    def _derived(
        self, result: Any, func: Callable[..., Any], arguments: list[Any], kwargs: Mapping[str, Any]
    ) -> Scalar | None:
        last = arguments[-1]
        is_division = getattr(func, "__name__", "") in DIVISIONS and isinstance(last, (Tensor, Reduced, Derived))
        if is_division:
            self._counts.append(last if isinstance(last, Tensor) else last.value)
        is_known = is_division or any(isinstance(each, Scalar) for each in arguments)
        if any(isinstance(each, Tensor) for each in kwargs.values()):
            return _opaque(result)
        return Derived(_kept(result), func, arguments, kwargs) if is_known else None

    def _reduced(
        self, result: Any, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Scalar | None:
        has_rows = isinstance(args[0], Tensor) and not args[0].is_nested and args[0].dim()
        if not has_rows or (found := _reduction(func, args, kwargs)) is None:
            return None
        fold, count = found
        self._counts.append(count)
        are_chosen = func in _LABEL_LOSSES or len(args[0]) in self._chosen_lengths
        return Reduced(_kept(result), fold, count, len(args[0]), are_chosen)


def _opaque(value: object) -> Reduced:
    return Reduced(_kept(value), Fold.OTHER, 0, 0, are_chosen=False)


def _is_scalar(value: object) -> bool:
    return type(value) is Tensor and not value.dim() and not value.is_meta


def _kept(value: object) -> object:
    """`loss += ...` will write into it."""
    return value.detach().clone() if isinstance(value, Tensor) else value


def _is_plain(argument: object) -> bool:
    if isinstance(argument, Tensor):
        return _is_scalar(argument)
    if isinstance(argument, (tuple, list)):
        return not argument  # a scalar's shape
    return argument is None or isinstance(argument, (Number, str, torch.dtype, torch.device, torch.memory_format))


def _selects_by_mask(name: str, args: Sequence[Any]) -> bool:
    if name not in ("__getitem__", "masked_select") or len(args) < 2:
        return False
    index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
    return isinstance(index, Tensor) and index.dtype is torch.bool


def _reduction(
    func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Fold, Tensor | float] | None:
    if func not in (*_LABEL_LOSSES, *_ENTRYWISE_LOSSES):
        fold = _FOLDS.get(getattr(func, "__name__", ""))
        return fold and (fold, args[0].numel())
    if len(args) < 2 or (fold := _REDUCTIONS.get(kwargs.get("reduction", "mean"))) is None:
        return None
    scores, labels, weight = args[0], args[1], kwargs.get("weight")
    if func in (F.l1_loss, F.mse_loss) and weight is not None:
        return fold, weight.sum()
    if func in _ENTRYWISE_LOSSES:
        return fold, scores.numel()
    if labels.is_floating_point():
        return fold, scores.numel() // scores.size(min(1, scores.dim() - 1))
    if scores.shape == labels.shape * 2 and labels.tolist() == list(range(len(labels))):
        return None  # the classes are the batch's own rows
    counted = labels[labels != kwargs.get("ignore_index", -100)]
    return fold, counted.numel() if weight is None else weight[counted].sum()
