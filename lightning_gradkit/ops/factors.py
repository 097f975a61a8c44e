"""Noticing a factor on a loss that follows its batch, as in `errors.mean() * mask.numel() / mask.sum()`."""

import math
from itertools import product
from typing import NamedTuple

from lightning_gradkit.ops.tensors import read
from lightning_gradkit.ops.terms import Term

# Factors that are tensors are read for this many batches, each of which may wait for the device.
MOST_READ = 16
TOLERANCE = 1e-6


class _Reading(NamedTuple):
    factor: float
    size: float
    denominator: float
    samples: int
    width: float


class FactorWatch:
    """Such a factor is a part of the denominator that the count lacks. One that follows a schedule is not.

    Only the first change is judged, since in a long run a schedule would sooner or later fit the batch by chance.

    Attributes:
        first: The factor in the first batch that counted anything.
    """

    def __init__(self) -> None:
        self._last: _Reading | None = None
        self.first: float | None = None
        self._batches = 0
        self._is_settled = False

    def follows_batch(self, term: Term, count: float, samples: int) -> bool:
        """Call it with the main term of each batch. It is true at most once."""
        self._batches += 1
        is_early = self._batches <= MOST_READ
        if self._is_settled or (term.factors and not is_early):
            return False
        factor = term.coefficient * abs(math.prod(read([each.reshape(()) for each in term.factors])))
        if not all(0 < each < math.inf for each in (factor, term.size, count, samples)):
            return False
        now, last = _Reading(factor, term.size, count, samples, term.width or 1.0), self._last
        self._last, self.first = now, self.first or factor
        if last is None or math.isclose(now.factor, last.factor, rel_tol=TOLERANCE):
            return False
        self._is_settled = True
        are_whole = last.factor.is_integer() and now.factor.is_integer()  # small ones divide most sizes
        undoes_mask = is_early and not are_whole and _undoes_a_mask(last) and _undoes_a_mask(now)
        return undoes_mask or _moves_with_sizes(last, now)


def _moves_with_sizes(last: _Reading, now: _Reading) -> bool:
    """The width may only divide: a warm-up doubles at first, and so do padded widths."""
    change, *others, width = (new / old for new, old in zip(now, last, strict=True))
    products = (math.prod(map(pow, others, powers)) for powers in product((-1, 0, 1), repeat=len(others)))
    return any(math.isclose(change, each / by, rel_tol=TOLERANCE) for each in products for by in (1, width))


def _undoes_a_mask(reading: _Reading) -> bool:
    """Whether it could be one over the share of the values that a mask keeps."""
    kept = reading.size / reading.factor
    return reading.factor >= 1 and math.isclose(kept, round(kept), rel_tol=TOLERANCE)
