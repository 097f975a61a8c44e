"""Reads what a loss is the mean of from the loss's own graph."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Enum

from torch import Tensor

from lightning_gradkit.ops.empty import EmptySums
from lightning_gradkit.ops.factors import FactorWatch
from lightning_gradkit.ops.masks import Mask, NormalisedMask, masks_under
from lightning_gradkit.ops.memory import is_out_of_memory
from lightning_gradkit.ops.row_terms import RowLoop
from lightning_gradkit.ops.tensors import local, read
from lightning_gradkit.ops.terms import Found, Kind, Term, find_terms

# A term with at most this share of the largest coefficient is an auxiliary loss.
MINOR = 0.1
# Counts this close are in proportion. It allows for an epsilon that guards a division.
TOLERANCE = 1e-4


class Reduction(Enum):
    MEAN = "mean"
    SUM = "sum"
    SCALED_SUM = "scaled_sum"
    UNKNOWN = "unknown"


class Doubt(Enum):
    """What may have given a batch, or an earlier one, a wrong count."""

    MASK = "mask"
    LOOP = "loop"
    LONE_ROW = "lone_row"
    FACTOR = "factor"
    EMPTY = "empty"
    ZERO = "zero"
    NEW_MEAN = "new_mean"


@dataclass(frozen=True)
class Denominator:
    """What a loss is divided by.

    Attributes:
        reduction: MEAN where the graph tells a count. SCALED_SUM for a sum over a Python number, which may be a
            count, as `len(x)` is, or a constant.
        count: The count of a MEAN, or the divisor of a SCALED_SUM.
        mixed: Whether no one weight suits all terms of the loss. `count` is then that of the main term.
        doubt: Why the count may be wrong.
        is_stand_in: Whether the loss is just something times 0.
        has_empty_term: Whether some term is a mean over nothing.
    """

    reduction: Reduction
    count: float | None = None
    mixed: bool = False
    doubt: Doubt | None = None
    is_stand_in: bool = False
    has_empty_term: bool = field(default=False, compare=False)


_REDUCTIONS = {
    Kind.TENSOR: Reduction.MEAN,
    Kind.SHAPE: Reduction.MEAN,
    Kind.CONSTANT: Reduction.SCALED_SUM,
    Kind.NOTHING: Reduction.SUM,
    Kind.UNKNOWN: Reduction.UNKNOWN,
}


@dataclass(frozen=True)
class _MainTerm:
    """How to find the main term again: it is number `position` of the `siblings` terms that divide by `op`."""

    reduction: Reduction
    op: str
    position: int
    siblings: int
    siblings_agree: bool
    coefficient: float
    samples: int


# A term, one of its masks, and what earlier batches have shown of that mask.
_Masks = list[tuple[Term, Mask, NormalisedMask]]


class DenominatorReader:
    """Reads the denominators of one run's losses, all in the same unit.

    Only the ratios of counts matter, so a count of tokens beside a count of rows would be a wrong weight. The first
    loss therefore fixes the main term and the reduction. The choice rests on the graph's structure and constants and
    never on its values, so that every rank makes the same one.
    """

    def __init__(self) -> None:
        self._loop, self._factor, self._empty = RowLoop(), FactorWatch(), EmptySums()
        self._masks: dict[tuple[int, int], NormalisedMask] = defaultdict(NormalisedMask)
        self._main: _MainTerm | None = None
        self._ratios: dict[tuple[str, int, int], float] = {}
        self._counted = self._samples = 0.0
        self._shared = frozenset[tuple[str, int]]()
        self._had_several_rows = False
        # Whether a summed loss had a mean among its first terms.
        self._had_mean: bool | None = None

    @property
    def unit(self) -> str | None:
        """A name for what is counted, by which ranks can compare their choices. None until a loss has fixed it."""
        if (main := self._main) is None:
            return None
        return f"{main.op} {main.position} of {main.siblings}" if self._counts() else "samples"

    @property
    def first_factor(self) -> float | None:
        return self._factor.first

    def read(self, loss: Tensor, samples: int) -> Denominator:
        """The denominator of a loss as `training_step` returned it, before its backward pass.

        It raises only for lack of memory.

        Args:
            loss: The loss, with its graph.
            samples: The number of rows that it was computed from.
        """
        try:
            found = self._find(loss, samples) if loss.grad_fn is not None else []
            terms = self._loop.joined(found, samples)
            return self._read(terms, [] if self._loop.is_loop else self._masks_of(found, samples), loss, samples)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # Any library may add nodes and tensor types, and a loss that can't be read must still train.
            return self._estimate(samples)

    def _find(self, loss: Tensor, samples: int) -> list[Found]:
        """One row's length looks like a count of its batch, so a single row is read as several have been."""
        found = find_terms(loss, samples, self._shared)
        if samples > 1:
            self._had_several_rows = True
            self._shared = frozenset(filter(None, (each.shared_count for each in found)))
        return found

    def _masks_of(self, found: list[Found], samples: int) -> _Masks:
        return [
            (term, mask, known)
            for position, (term, value, _) in enumerate(found)
            if term.op == "Mean"
            for depth, mask in enumerate(masks_under(value, samples))
            if not (known := self._masks[position, depth]).is_ruled_out
        ]

    def _read(self, found: list[Term], masks: _Masks, loss: Tensor, samples: int) -> Denominator:
        terms = [term for term in found if term.coefficient]
        if found and not terms:
            # `output.sum() * 0` is how a step says that its batch has nothing to learn from.
            if all(term.kind is Kind.NOTHING for term in found) and self._counts():
                return Denominator(self._main.reduction if self._main else Reduction.MEAN, 0.0, is_stand_in=True)
            terms = found
        if not terms:
            return self._estimate(samples)
        counts, is_doubtful, is_zero = _counts(terms, masks, loss, samples)
        counts = self._empty.corrected(terms, counts, samples, is_zero=is_zero)
        main = self._main or _choose(terms, counts, samples)
        if main.reduction in (Reduction.SUM, Reduction.UNKNOWN):
            self._main = main
            return self._read_sum(terms) if main.reduction is Reduction.SUM else Denominator(main.reduction)
        count = _count_of(main, terms, counts, samples)
        if count is None:
            return self._estimate(samples)
        if count or self._main:
            self._main = main
        self._counted += count
        self._samples += samples
        self._empty.note(count, samples)
        doubt = self._doubt(main, terms, count, samples) or (Doubt.MASK if is_doubtful else None)
        return Denominator(main.reduction, count, self._differ(terms, counts, count), doubt, has_empty_term=0 in counts)

    def _read_sum(self, terms: list[Term]) -> Denominator:
        """A later phase of training may have a mean beside it, or in its place. A loop of few rows only looks so."""
        has_mean = not self._loop.is_loop and any(term.kind < Kind.NOTHING and not term.is_guess for term in terms)
        if self._had_mean is None:
            self._had_mean = has_mean
        mixed = any(term.kind is not Kind.NOTHING for term in terms)
        return Denominator(Reduction.SUM, None, mixed, Doubt.NEW_MEAN if has_mean and not self._had_mean else None)

    def _doubt(self, main: _MainTerm, terms: list[Term], count: float, samples: int) -> Doubt | None:
        if not self._had_several_rows and any(term.is_guess for term in terms):
            return Doubt.LONE_ROW
        siblings = [term for term in terms if term.op == main.op]
        if len(siblings) == main.siblings and self._factor.follows_batch(siblings[main.position], count, samples):
            return Doubt.FACTOR
        if self._empty.is_guess:
            return Doubt.ZERO
        return Doubt.EMPTY if self._empty.is_doubtful else Doubt.LOOP if self._loop.is_doubtful else None

    def _counts(self) -> bool:
        return self._main is None or self._main.reduction in (Reduction.MEAN, Reduction.SCALED_SUM)

    def _estimate(self, samples: int) -> Denominator:
        """For a loss without the main term: its samples, in the unit of the counts so far."""
        if self._main is None:
            return Denominator(Reduction.UNKNOWN)
        if not self._counts():
            return Denominator(self._main.reduction)
        return Denominator(self._main.reduction, samples * self._counted / (self._samples or 1), mixed=True)

    def _differ(self, terms: list[Term], counts: list[float], main: float) -> bool:
        """Whether some term's count has left its proportion to the main one. In proportion, one weight suits both."""
        if len(terms) == 1:
            return False
        if any(term.kind >= Kind.NOTHING for term in terms):
            return True
        if not main:
            return any(count > TOLERANCE for count in counts)
        siblings, seen = Counter(term.op for term in terms), Counter[str]()
        differ = False
        for term, count in zip(terms, counts, strict=True):
            seen[term.op] += 1
            first = self._ratios.setdefault((term.op, seen[term.op], siblings[term.op]), count / main)
            differ |= not math.isclose(count / main, first, rel_tol=TOLERANCE)
        return differ


def _counts(terms: list[Term], masks: _Masks, loss: Tensor, samples: int) -> tuple[list[float], bool, bool]:
    """Each term's denominator, whether a mask is in doubt, and whether the loss is 0, with at most one device read."""
    divisors = [divisor.reshape(()) if divisor.dim() else divisor for term in terms for divisor in term.divisors]
    guarded = any(term.op == "Div" and (term.divisors or term.size == 1) for term in terms)
    if not (divisors or guarded or masks):
        return [term.size for term in terms], False, False
    figures = [mask.figures() for _, mask, _ in masks]
    values = read([*figures, *divisors, *([local(loss).detach().reshape(())] if guarded else [])])
    remaining, shares, is_doubtful = iter(values), dict[int, float](), False
    for term, mask, known in masks:
        share, doubts = known.read(next(remaining), mask.values.numel(), samples)
        shares[id(term)], is_doubtful = min(share, shares.get(id(term), 1.0)), is_doubtful or doubts
    counts = [t.size * shares.get(id(t), 1.0) * math.prod(abs(next(remaining)) for _ in t.divisors) for t in terms]
    return counts, is_doubtful, guarded and values[-1] == 0


def _choose(terms: list[Term], counts: list[float], samples: int) -> _MainTerm:
    largest = max(term.coefficient for term in terms)
    main = min(terms, key=lambda term: (term.coefficient <= MINOR * largest, term.kind))
    siblings = [(term, count) for term, count in zip(terms, counts, strict=True) if term.op == main.op]
    position = next(index for index, (term, _) in enumerate(siblings) if term is main)
    agree = len({count for _, count in siblings}) == 1
    return _MainTerm(_REDUCTIONS[main.kind], main.op, position, len(siblings), agree, main.coefficient, samples)


def _count_of(main: _MainTerm, terms: list[Term], counts: list[float], samples: int) -> float | None:
    siblings = [count for term, count in zip(terms, counts, strict=True) if term.op == main.op]
    if len(siblings) == main.siblings:
        count = siblings[main.position]
    elif main.siblings_agree and len(set(siblings)) == 1:
        # A mean of terms whose number follows the rows is a loop over them, which the first batch did not show.
        growth, term = len(siblings) / main.siblings, next(term for term in terms if term.op == main.op)
        is_loop = math.isclose(growth * main.samples, samples) and math.isclose(
            growth * term.coefficient, main.coefficient
        )
        count = siblings[0] * (growth if is_loop else 1)
    else:
        return None
    return float(count) if math.isfinite(count) else None
