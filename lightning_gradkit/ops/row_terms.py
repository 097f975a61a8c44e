"""Joining the terms that a loop over the rows leaves, whose own denominators say nothing of the batch's."""

import math
from itertools import product

from lightning_gradkit.ops.row_loops import Looks, looks_of, takes_all_rows
from lightning_gradkit.ops.tensors import read
from lightning_gradkit.ops.terms import Found, Kind, Term

# A guess is checked for this many batches, each of which may wait for the device.
MOST_CHECKED = 16
# It allows for an epsilon that guards a division.
TOLERANCE = 1e-6


class RowLoop:
    """A run's first loss decides whether it loops over the rows.

    A mean of as many terms as there are rows may also be one of heads, and the graph does not always tell. Terms that
    mask different numbers of values out of one tensor are then taken for rows. While the counts stay the same, either
    reading gives the same weights. If they move in proportion, as those of heads would, the guess matters.

    Attributes:
        is_loop: None until a loss has decided it.
        is_doubtful: Whether that was a guess, and the latest batch would have another weight if it is wrong.
    """

    def __init__(self) -> None:
        self.is_loop: bool | None = None
        self.is_doubtful = False
        # The first batch's rows and terms, until another has shown whether the terms follow the rows.
        self._first: tuple[int, int] | None = None
        self._op, self._checks_left = "", 0
        self._first_counts: list[float] = []
        # Whether the loss is divided by the sum of its rows' own factors. None while that was the number of rows.
        self._is_weighted_mean: bool | None = None

    def joined(self, found: list[Found], samples: int) -> list[Term]:
        """The terms, with one in place of all the rows'."""
        self.is_doubtful, terms = False, [each.term for each in found]
        if not any(term.coefficient for term in terms):
            return terms
        if self.is_loop is None:
            self._decide(found, samples)
        elif self._first:
            self._check(self._watched(terms), samples, *self._first)
        return self._joined(found, samples) if self.is_loop else terms

    def _joined(self, found: list[Found], samples: int) -> list[Term]:
        rows = found
        if len(found) % samples or samples == 1:
            rows = [each for each in found if not takes_all_rows(each.value, samples)] or (
                found if samples == 1 else []
            )
        others = [each.term for each in found if not any(each is row for row in rows)]
        return [self._weighted(rows, samples) or _whole(rows, samples), *others] if rows else others

    def _weighted(self, rows: list[Found], samples: int) -> Term | None:
        """For rows with Python numbers as weights, as in `sum(loss * n for ...) / sum(lengths)`."""
        scale, outer = rows[0].scale, rows[0].scale.outer
        if outer is None or outer.divisors or not outer.factor or _is_just(outer.constants, samples):
            return None
        firsts = rows if len(rows) % samples else rows[:: len(rows) // samples]  # a row may have several terms
        weights = [row.scale.factor / outer.factor for row in firsts]
        total = outer.constants[0] if len(outer.constants) == 1 else math.nan
        is_their_sum = math.isclose(total, sum(weights), rel_tol=TOLERANCE)
        if self._is_weighted_mean is None and not _is_just(outer.constants, len(firsts)):
            self._is_weighted_mean = is_their_sum
        if self._is_weighted_mean:
            return Term("Rows", Kind.SHAPE, outer.factor, total) if is_their_sum else scale.unknown()
        divisors = product((*scale.constants, 1 / outer.factor), (samples, len(firsts)))
        is_over_rows = any(math.isclose(each, count, rel_tol=TOLERANCE) for each, count in divisors)
        is_sum = not scale.constants and scale.factor >= 1
        is_alike = len({row.term.op for row in firsts}) == 1
        return scale.unknown() if is_alike and len(set(weights)) > 1 and not (is_over_rows or is_sum) else None

    def _decide(self, found: list[Found], samples: int) -> None:
        terms = [each.term for each in found]
        are_sums = all(term.kind in (Kind.CONSTANT, Kind.NOTHING) or term.op == "Rows" for term in terms)
        own_sizes = {each.term.size for each in found if _has_own_constant(each, samples)}
        if are_sums and len(own_sizes) < min(samples, 2):
            self.is_loop = False
            return
        alike = [
            value
            for term, value, scale in found
            if term.op == terms[0].op
            if (math.isclose(term.coefficient * samples, 1.0) if samples > 1 else scale.constant == 1 and scale.outer)
        ]
        looks = looks_of([each.value for each in found], alike, samples)
        if looks is Looks.HEADS and samples == 1 and any(each.scale.stacks_one for each in found):
            looks = Looks.MAYBE_HEADS
        self.is_loop = looks in (Looks.LOOP, Looks.MAYBE_LOOP)
        rows = [each.term for each in found if looks is Looks.LOOP and not takes_all_rows(each.value, samples)]
        self._op = (rows or terms)[0].op
        self._first = None if looks is Looks.HEADS else (samples, len(self._watched(terms)))
        if looks in (Looks.MAYBE_LOOP, Looks.MAYBE_HEADS):
            self._first_counts, self._checks_left = _own_counts(self._watched(terms)), MOST_CHECKED
            self.is_loop |= terms[0].kind is Kind.TENSOR and len(set(self._first_counts)) > 1

    def _check(self, terms: list[Term], samples: int, first_samples: int, first_terms: int) -> None:
        if len(terms) != first_terms or samples != first_samples:
            self._first, self.is_doubtful = None, bool(self.is_loop) and len(terms) == first_terms
        elif self._checks_left:
            counts, first = _own_counts(terms), self._first_counts
            in_proportion = all(
                math.isclose(a * sum(first), b * sum(counts)) for a, b in zip(counts, first, strict=True)
            )
            self._checks_left = self._checks_left - 1 if in_proportion else 0
            # Heads that keep different sizes in proportion are no rows by chance.
            is_settled = not self.is_loop and len(set(first)) > 1
            self.is_doubtful = in_proportion and not is_settled and 0 < sum(counts) != sum(first)

    def _watched(self, terms: list[Term]) -> list[Term]:
        """Those that may be the rows'."""
        return [term for term in terms if term.op == self._op]


def _is_just(constants: tuple[float, ...], count: int) -> bool:
    return len(constants) == 1 and math.isclose(constants[0], count, rel_tol=TOLERANCE)


def _has_own_constant(row: Found, samples: int) -> bool:
    """Whether it is divided by a Python number, and then with the others by the number of rows."""
    constants, outer = row.scale.constants, row.scale.outer
    return len(constants) > max(1, len(outer.constants) if outer else 0) and constants[0] == samples


def _own_counts(terms: list[Term]) -> list[float]:
    divisors = iter(read([divisor.reshape(()) for term in terms for divisor in term.divisors]))
    return [term.size * math.prod(abs(next(divisors)) for _ in term.divisors) for term in terms]


def _whole(rows: list[Found], samples: int) -> Term:
    term, outer = rows[0].term, rows[0].scale.outer
    counts = [next(iter(row.scale.divisors), None) for row in rows]
    if outer and outer.divisors and all(count is outer.divisors[0] for count in counts):  # the rows' sum over a count
        size = outer.constant or 1.0
        if term.op != "Div" and rows[0].scale.constant == size * len(rows):  # or their mean over a temperature
            size *= len(rows)
        return Term("Div", Kind.TENSOR, term.coefficient * size, size, outer.divisors)
    # The number of rows that the loop divides by is in the coefficient, or in a sum's constant.
    share = term.coefficient
    if term.kind is Kind.CONSTANT:
        share /= samples if _has_own_constant(rows[0], samples) else term.size
    is_mean = outer is not None and (outer.averages or not {len(rows), samples}.isdisjoint(outer.constants))
    if share >= 1 and samples > 1 and len(rows) > 1 and not is_mean:
        return Term("Sum", Kind.NOTHING, share)
    looped = round(1 / share) if share and math.isclose(share * len(rows), 1.0) else samples
    return Term("Rows", Kind.SHAPE, share * looped, looped)
