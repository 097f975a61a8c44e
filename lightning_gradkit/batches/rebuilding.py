"""The scalar that a whole batch would have given, from how each of its chunks computed it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_gradkit.batches.merging import weighted_mean
from lightning_gradkit.ops.scalars import DIVISIONS, Derived, Fold, Reduced, Scalar

# What is added to a sum only to guard a division is smaller than this.
EPSILON = 1e-3


class _UnknownError(Exception):
    pass


def rebuilt(scalars: Sequence[Scalar | None], sizes: Sequence[int]) -> Any:
    """None if the chunks do not show it. `sizes` are their samples."""
    if None in scalars:
        return None
    try:
        return _Rebuilding(sizes).of(scalars)
    except (_UnknownError, RecursionError):
        return None


class _Rebuilding:
    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes, self._are_even = list(sizes), len(set(sizes)) == 1
        self._done: dict[tuple[int, ...], Any] = {}
        self._sums: set[int] = set()

    def of(self, parts: Sequence[Any]) -> Any:
        key = tuple(map(id, parts))
        if key not in self._done:
            if all(isinstance(part, Reduced) for part in parts):
                self._done[key] = self._reduced(parts)
            elif all(isinstance(part, Derived) for part in parts):
                self._done[key] = self._derived(parts)
            elif any(isinstance(part, Scalar) or part != parts[0] for part in parts):
                raise _UnknownError
            else:
                self._done[key] = parts[0]
        return self._done[key]

    def _reduced(self, parts: Sequence[Reduced]) -> Tensor:
        fold, values, counts = parts[0].fold, [part.value for part in parts], [float(part.count) for part in parts]
        if (
            fold is Fold.OTHER
            or any(part.fold is not fold for part in parts)
            or not self._runs_over_rows(parts, counts)
        ):
            raise _UnknownError
        if fold is Fold.MEAN:
            return weighted_mean(values, counts)  # type: ignore[no-any-return]
        if fold is Fold.SUM:
            self._sums.add(id(parts[0]))
        return getattr(torch.stack(values), fold.value)()  # type: ignore[no-any-return]

    def _runs_over_rows(self, parts: Sequence[Reduced], counts: list[float]) -> bool:
        """One over the classes or the weights has the same count in every chunk."""
        if len(set(counts)) > 1 or all(part.are_chosen for part in parts):
            return True
        return self._are_even and parts[0].rows == self._sizes[0]

    def _derived(self, parts: Sequence[Derived]) -> Any:
        first = parts[0]
        if any(_form(part) != _form(first) for part in parts):
            raise _UnknownError
        columns = list(zip(*(part.arguments for part in parts), strict=True))
        try:
            arguments = [each.clone() if isinstance(each, Tensor) else each for each in map(self.of, columns)]
            self._check_constants(first)
        except _UnknownError:
            if first.name in DIVISIONS and len(columns) == 2:
                return self._by_divisors(parts)
            raise
        return first.function(*arguments, **first.options)

    def _check_constants(self, part: Derived) -> None:
        """A number that is the same in all chunks may yet be larger in the whole batch, as `len(x)` is."""
        numbers = [float(each) for each in part.arguments if type(each) in (int, float, Tensor)]
        are_sums = [id(each) in self._sums for each in part.arguments]
        is_ratio = part.name in DIVISIONS and are_sums[1:] == [True]
        is_over_sum = is_ratio or (part.name in ("__rdiv__", "__rtruediv__") and are_sums[0])
        if numbers and is_over_sum:
            raise _UnknownError
        if self._are_even and "clamp" not in part.name:
            is_harmless = all(each >= 1 if "mul" in part.name else abs(each) < EPSILON for each in numbers)
            if self._sizes[0] in numbers or (any(are_sums) and not is_harmless):
                raise _UnknownError
        if any(are_sums) and not is_ratio:
            self._sums.add(id(part))

    def _by_divisors(self, parts: Sequence[Derived]) -> Any:
        """Each chunk's quotient is a mean, if what it divides by is a count."""
        divisors = [part.arguments[1] for part in parts]
        counts = [float(each.value if isinstance(each, Scalar) else each) for each in divisors]
        if (len(set(counts)) == 1 and not self._are_even and type(divisors[0]) in (int, float)) or min(counts) < 0:
            raise _UnknownError
        return weighted_mean([part.value for part in parts], counts)


def _form(part: Derived) -> tuple[object, ...]:
    return part.function, len(part.arguments), part.options
