"""The scalar that a whole batch would have given, from how each of its chunks computed it."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gradkit.batches.merging import weighted_mean
from lightning_gradkit.ops.scalars import DIVISIONS, Derived, Fold, Reduced, Scalar

_Parts = tuple[Any, ...]


class _Growth(Enum):
    """Whether a value grows with the batch. The terms of a plain sum may have been divided by their number already."""

    NONE = "none"
    CERTAIN = "certain"
    LIKELY = "likely"


class Rebuilt(NamedTuple):
    """A whole batch's value. Unless it `is_sure`, some part of it is the chunks' mean by their rows."""

    value: Any
    is_sure: bool = True
    growth: _Growth = _Growth.NONE


def rebuilt(scalars: Sequence[Scalar | None], sizes: Sequence[int]) -> Rebuilt | None:
    """None if the chunks show nothing of it. `sizes` are their samples."""
    if any(each is None for each in scalars):
        return None
    try:
        found = _Rebuilding(sizes).of(tuple(scalars))
    except (RuntimeError, TypeError, ValueError):  # a function of the user's choice has been given other values
        return None
    is_finite = found.is_sure or bool(torch.as_tensor(found.value).isfinite())
    return found if is_finite and found.growth is not _Growth.LIKELY else None


class _Rebuilding:
    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes, self._are_even = list(sizes), len(set(sizes)) == 1
        self._done: dict[tuple[int, ...], Rebuilt] = {}

    def of(self, root: _Parts) -> Rebuilt:
        """Without recursion, since a loop may add up thousands of terms."""
        pending = [root]
        while pending:
            columns = _arguments(pending[-1])
            if waiting := [column for column in columns if _key(column) not in self._done]:
                pending += waiting
                continue
            parts = pending.pop()
            found = self._derived(parts, [self._done[_key(each)] for each in columns]) if columns else self._leaf(parts)
            self._done[_key(parts)] = found
        return self._done[_key(root)]

    def _leaf(self, parts: _Parts) -> Rebuilt:
        first = parts[0]
        if not any(isinstance(part, Scalar) or part != first for part in parts):
            # In chunks of one size, `len(x)` looks like a constant.
            return Rebuilt(first, is_sure=not (self._are_even and _is_number(first) and first == self._sizes[0]))
        if not all(isinstance(part, Reduced) and part.fold is first.fold for part in parts):
            return self._by_rows(parts)
        values, counts = [part.value for part in parts], [float(part.count) for part in parts]
        # One over the classes or the weights has the same count in every chunk.
        are_chosen = all(part.are_chosen for part in parts)
        has_rows = len(set(counts)) > 1 or are_chosen or (self._are_even and first.rows == self._sizes[0])
        if first.fold is Fold.OTHER or not has_rows:
            return self._by_rows(parts)
        if first.fold is Fold.MEAN:
            return Rebuilt(weighted_mean(values, counts))
        whole = getattr(torch.stack(values), first.fold.value.removeprefix("loss "))()
        is_certain = first.fold is Fold.LOSS_SUM or not whole.is_floating_point()
        grows = _Growth.CERTAIN if is_certain else _Growth.LIKELY
        return Rebuilt(whole, growth=grows if first.fold in (Fold.SUM, Fold.LOSS_SUM) else _Growth.NONE)

    def _derived(self, parts: Sequence[Derived], arguments: list[Rebuilt]) -> Rebuilt:
        first, growing = parts[0], [each.growth is not _Growth.NONE for each in arguments]
        is_sure = all(each.is_sure for each in arguments)
        if first.name in DIVISIONS and len(arguments) == 2:
            if is_sure and all(growing):
                return Rebuilt(_applied(first, arguments))
            top, bottom = first.arguments
            may_be_loop = isinstance(top, Derived) and _is_number(bottom)  # as in `sum(losses) / len(x)`
            is_mean = arguments[0].is_sure and not (growing[0] or _is_number(top) or may_be_loop)
            # What a sum is divided by may grow too, and chunks of one size would not show that.
            may_count = not is_sure or growing[1] or (growing[0] and self._are_even)
            if may_count and not is_mean and (found := self._by_divisors(parts, grows=growing[1])):
                return found
        numbers = [each for each, own in zip(arguments, first.arguments, strict=True) if _is_number(own)]
        # Only floats go on with a mean in their place: a term that can't be rebuilt then spoils no other.
        is_same_kind = all(each.is_sure or _is_float(own) for each, own in zip(arguments, first.arguments, strict=True))
        if not is_sure and (any(growing) or not is_same_kind or not all(each.is_sure for each in numbers)):
            return self._by_rows(parts)
        if getattr(first.value, "dtype", None) is torch.bool:  # a comparison, as in a guard against dividing by 0
            return Rebuilt(_applied(first, arguments), is_sure)
        is_certain = not numbers and all(each.growth is not _Growth.LIKELY for each in arguments)
        growth = _Growth.NONE if not any(growing) else _Growth.CERTAIN if is_certain else _Growth.LIKELY
        return Rebuilt(_applied(first, arguments), is_sure, growth)

    def _by_divisors(self, parts: Sequence[Derived], *, grows: bool) -> Rebuilt | None:
        """Each chunk's quotient is a mean, if what it divides by is a count. `max(count, 1)` is none."""
        divisors = [part.arguments[1] for part in parts]
        counts = [float(_value(each)) for each in divisors]
        is_constant = len(set(counts)) == 1 and not (grows or (self._are_even and _is_number(divisors[0])))
        if is_constant or len(set(map(_is_number, divisors))) > 1 or min(counts) < 0:
            return None
        return Rebuilt(weighted_mean([part.value for part in parts], counts))

    def _by_rows(self, parts: Sequence[Any]) -> Rebuilt:
        values = list(map(_value, parts))
        is_mean = all(_is_number(each) and getattr(each, "dtype", None) is not torch.bool for each in values)
        return Rebuilt(weighted_mean(values, self._sizes) if is_mean else values[-1], is_sure=False)


def _arguments(parts: _Parts) -> list[_Parts]:
    """Each argument in all chunks. Nothing, unless they have all called one function."""
    forms = [
        (each.function, len(each.arguments), each.options) if isinstance(each, Derived) else None for each in parts
    ]
    if forms[0] is None or any(form != forms[0] for form in forms):
        return []
    return list(zip(*(part.arguments for part in parts), strict=True))


def _applied(part: Derived, arguments: Sequence[Rebuilt]) -> Any:
    values = (each.value.clone() if isinstance(each.value, Tensor) else each.value for each in arguments)
    return part.function(*values, **part.options)


def _key(parts: _Parts) -> tuple[int, ...]:
    return tuple(map(id, parts))


def _value(part: Any) -> Any:
    return part.value if isinstance(part, Scalar) else part


def _is_number(part: object) -> bool:
    return type(part) in (int, float, Tensor)


def _is_float(part: object) -> bool:
    value = _value(part)
    return type(value) is float or (isinstance(value, Tensor) and value.is_floating_point())
