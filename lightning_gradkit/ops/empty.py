"""Telling a sum over nothing from a sum whose items happen to give a loss of 0."""

from lightning_gradkit.ops.terms import Kind, Term

# A divisor this close to 0 or 1 may be only what guards the division.
GUARD = 1e-3


class EmptySums:
    """An empty sum is 0, over `count + eps`, `count.clamp(min=1)` or `max(count, 1)`.

    So is one row with no reward, or under a satisfied hinge, over `len(x)`. Earlier batches tell whether a count of 1
    is what this one would have with all its items. If it may be `len(x)`, a Python number is taken at its word. A
    tensor is not, since `len(x)` seldom is one.

    Attributes:
        is_doubtful: Whether the latest batch was called empty for no other reason than that.
        is_guess: Whether it was taken at its word, though no batch of several rows has shown the divisor to be rows.
    """

    def __init__(self) -> None:
        self.is_doubtful = self.is_guess = self._has_counted = False
        self._were_rows = self._were_one = True

    def corrected(self, terms: list[Term], counts: list[float], samples: int, *, is_zero: bool) -> list[float]:
        """The terms' counts, with 0 for those that have counted nothing."""
        self.is_doubtful = self.is_guess = False
        if not is_zero:
            return counts
        return [0.0 if self._is_empty(term, n, samples) else n for term, n in zip(terms, counts, strict=True)]

    def note(self, count: float, samples: int) -> None:
        """The main term's count."""
        if count:
            self._has_counted, self.is_doubtful = True, False
            self._were_rows &= abs(count - samples) < GUARD
            self._were_one &= abs(count - 1) < GUARD

    def _is_empty(self, term: Term, count: float, samples: int) -> bool:
        if term.op != "Div" or term.kind is Kind.SHAPE:
            return False
        if abs(count - 1) > GUARD:
            return count <= GUARD
        may_be_rows = samples == 1 and self._were_rows
        if term.kind is Kind.CONSTANT and may_be_rows:
            self.is_guess |= self._were_one
            return False
        self.is_doubtful |= self._has_counted and (may_be_rows or self._were_one)
        return True
