"""Takes a loss apart into the terms that it adds up, and finds what each of them is divided by."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from lightning_gradkit.ops.masks import NormalisedMask, mask_under
from lightning_gradkit.ops.nodes import SUMS, TRANSPARENT, Value, ignores_batch, reduced_dims, saved_scalar
from lightning_gradkit.ops.row_loops import are_heads, ends_on_all_rows, is_loop_over_rows, takes_all_rows

MOST_NODES = 8192
_MEAN, _SUM = 1, 2  # The values of `reduction` in torch's own losses.
_ADDITIVE = frozenset({"Add", "Sub", "Rsub", "Where", "Stack", "Cat"})
_ROW_LOSSES = frozenset({"MultiMarginLoss", "MultilabelMarginLoss"})


class Kind(IntEnum):
    """What a term is divided by, from the most telling to the least."""

    TENSOR = 0
    SHAPE = 1
    CONSTANT = 2
    NOTHING = 3
    UNKNOWN = 4


@dataclass
class Term:
    """One reduction in a loss. Its denominator is `size` times the `divisors`.

    Attributes:
        op: The operation that divides, by which the term is known again in the next batch.
        coefficient: The size of the constant that the loss multiplies the term by.
        is_doubtful: Whether it has a mask that may hide a count, if it has a mask.
    """

    op: str
    kind: Kind
    coefficient: float
    size: float = 1.0
    divisors: tuple[Tensor, ...] = ()
    is_doubtful: Tensor | None = None


class _Scale(NamedTuple):
    """What the nodes between the loss and a term do to the term."""

    factor: float = 1.0
    constant: float | None = None
    divisors: tuple[Tensor, ...] = ()
    hidden_factor: bool = False

    def over(self, divisor: Tensor | float) -> "_Scale":
        if isinstance(divisor, Tensor):
            return self._replace(divisors=(*self.divisors, divisor))
        return self._replace(constant=abs(divisor) * (1.0 if self.constant is None else self.constant))

    def times(self, factor: Tensor | float | None) -> "_Scale":
        if isinstance(factor, float):
            return self._replace(factor=self.factor * abs(factor))
        return self._replace(hidden_factor=True)

    def mean(self, op: str, size: float, count: Tensor | None = None) -> Term:
        divisors = self.divisors if count is None else (*self.divisors, count)
        return Term(op, Kind.TENSOR if divisors else Kind.SHAPE, self.factor / (self.constant or 1.0), size, divisors)

    def sum(self) -> Term:
        if self.divisors:
            return self.mean("Div", 1.0)
        if self.constant is not None:
            return Term("Div", Kind.CONSTANT, self.factor, self.constant)
        # The factor may be one over a count.
        return self.unknown() if self.hidden_factor else Term("Sum", Kind.NOTHING, self.factor)

    def unknown(self) -> Term:
        return Term("", Kind.UNKNOWN, self.factor)


class TermFinder:
    """Walks down from a loss through its linear operations. It keeps what one batch alone may leave in doubt."""

    def __init__(self) -> None:
        self._loops_over_rows: bool | None = None
        self._masks: dict[int, NormalisedMask] = defaultdict(NormalisedMask)

    def terms(self, loss: Tensor, samples: int) -> list[Term]:
        """The terms that depend on the batch, from left to right."""
        found: list[tuple[Term, Value]] = []
        pending = [(Value(loss.grad_fn, loss.output_nr), _Scale())]
        for _ in range(MOST_NODES):
            if not pending:
                # Some term has the batch in it, even if one row times a weight of its shape looks like a penalty.
                of_batch = [each for each in found if not ignores_batch(each[1])] if len(found) > 1 else found
                return self._join_rows(self._with_masks(of_batch or found, samples), samples)
            value, scale = pending.pop()
            step = _step(value, scale, samples)
            if isinstance(step, Term):
                found.append((step, value))
            else:
                pending += reversed(step)
        return [_Scale().unknown()]

    def _with_masks(self, found: list[tuple[Term, Value]], samples: int) -> list[tuple[Term, Value]]:
        if not self._loops_over_rows:
            for position, (term, value) in enumerate(found):
                if term.op == "Mean" and (mask := mask_under(value)) is not None:
                    share, term.is_doubtful = self._masks[position].read(mask, samples)
                    term.divisors += (share,)
        return found

    def _join_rows(self, found: list[tuple[Term, Value]], samples: int) -> list[Term]:
        """A loop over the rows leaves a term for each. Their own denominators say nothing of the batch's."""
        terms = [term for term, _ in found]
        if not terms or self._loops_over_rows is False:
            return terms
        if self._loops_over_rows is None:
            self._loops_over_rows = _is_loop(found, samples)
            if not self._loops_over_rows:
                return terms
        rows = terms
        if len(terms) % samples:
            rows = [term for term, value in found if not takes_all_rows(value, samples)]
        if not rows:
            return terms
        others = [term for term in terms if not any(term is row for row in rows)]
        # The number of rows that the loop divides by is in the coefficient, or in a sum's constant.
        share = rows[0].coefficient / (rows[0].size if rows[0].kind is Kind.CONSTANT else 1.0)
        if share >= 1 and samples > 1 and len(rows) > 1:
            return [Term("Sum", Kind.NOTHING, share), *others]
        looped = round(1 / share) if share and math.isclose(share * len(rows), 1.0) else samples
        return [Term("Rows", Kind.SHAPE, share * looped, looped), *others]


def _is_loop(found: list[tuple[Term, Value]], samples: int) -> bool:
    if all(term.kind in (Kind.CONSTANT, Kind.NOTHING) or term.op == "Rows" for term, _ in found):
        return False
    op = found[0][0].op
    alike = [value for term, value in found if term.op == op and math.isclose(term.coefficient * samples, 1.0)]
    return is_loop_over_rows([value for _, value in found], alike, samples)


def _step(value: Value, scale: _Scale, samples: int) -> Term | list[tuple[Value, _Scale]]:
    """The term that a value is, or the values that it is a linear function of."""
    op, node, inputs = value.op, value.node, value.inputs
    if op in TRANSPARENT or op in _ADDITIVE:
        if op in ("Add", "Sub") and node.next_functions[-1][0] is not None and len(node.next_functions) == 2:
            return [*((each, scale) for each in inputs[:-1]), (inputs[-1], scale.times(float(node._saved_alpha)))]
        return [(each, scale) for each in inputs]
    if entries := _filled_with(value):  # they may have been scaled in place, which the graph does not show
        return [(each, scale.times(None)) for each in entries]
    if op in ("Mul", "Div"):
        return _product(value, scale)
    if op == "Mean" or op in SUMS:
        return _reduction(value, scale, samples)
    reduction = getattr(node, "_saved_reduction", None)
    if reduction == _SUM:
        return scale.sum()
    if reduction != _MEAN:
        return scale.unknown()
    if op.startswith("NllLoss"):
        count = saved_scalar(node, "total_weight")
        return scale.mean("NllLoss", 1.0, count) if isinstance(count, Tensor) else scale.unknown()
    shape = inputs[0].shape
    return scale.mean(op, math.prod(shape[:-1] if op in _ROW_LOSSES else shape))


def _product(value: Value, scale: _Scale) -> Term | list[tuple[Value, _Scale]]:
    node, inputs, divides = value.node, value.inputs, value.op == "Div"
    if len(inputs) == 2:
        if ignores_batch(inputs[1]):
            return [(inputs[0], scale)]
        return [(inputs[1], scale)] if not divides and ignores_batch(inputs[0]) else scale.unknown()
    is_first = node.next_functions[0][0] is not None
    if not divides:
        return [(inputs[0], scale.times(saved_scalar(node, "other" if is_first else "self")))]
    divisor = saved_scalar(node, "other") if is_first else None
    if divisor is None:
        return scale.unknown()
    if len(node.next_functions) == 1 and isinstance(divisor, float) and _is_sum(inputs[0]):
        # Python's `/` never makes this node. Cross entropy does, to average over probability targets.
        return scale.mean("Div", divisor)
    return [(inputs[0], scale.over(divisor))]


def _is_sum(value: Value) -> bool:
    return next((each.op for each in value.chain() if each.op not in TRANSPARENT), "") in SUMS


def _reduction(value: Value, scale: _Scale, samples: int) -> Term | list[tuple[Value, _Scale]]:
    """A sum or mean runs over the batch, unless what it reduces has no rows left."""
    source, is_mean = value.inputs[0], value.op == "Mean"
    size = source.size
    outer = scale.mean("Mean", size) if is_mean else scale.sum()
    linear = True
    for inner, inputs in _batch_chain(source):
        op = inner.op
        if not inputs or inner.size != size:
            break
        if (op in ("Stack", "Cat") and all(map(_is_scalar, inputs))) or (is_mean and _holds_terms(inner, samples)):
            if not linear:
                return outer if size == samples else scale.unknown()
            return [(source, scale.over(float(size)) if is_mean else scale)]
        if _filled_with(inner):
            return replace(outer, op="Rows") if is_mean and size == samples else outer
        if not inner.shape and (samples > 1 or getattr(inner.node, "_saved_reduction", None) == _MEAN):
            return [(source, scale)]
        if op == "Mean" or op in SUMS:
            return _nested(inner, linear, is_mean, scale, samples) or outer
        if (
            op == "Div"
            and linear
            and not is_mean
            and len(inner.inputs) == 1
            and inner.node.next_functions[0][0] is not None
        ):
            divisor = saved_scalar(inner.node, "other")
            # In a batch of one row, the rows' own lengths are one value too, but they have the rows' dimensions.
            is_by_row = samples == 1 and scale.constant == 1
            if isinstance(divisor, Tensor) and not (is_by_row and divisor.dim() == len(inner.shape) > 0):
                return scale.over(divisor).sum()
        linear &= op in TRANSPARENT or (op in ("Mul", "Add", "Sub", "Rsub") and len(inputs) == 1)
    return outer


def _batch_chain(value: Value, most: int = 8) -> Iterator[tuple[Value, list[Value]]]:
    """As `Value.chain`, but past learned loss weights. Each value comes with its inputs that are not such weights."""
    for _ in range(most):
        inputs = value.inputs
        if len(inputs) == 2 and value.op in ("Mul", "Add", "Sub"):
            inputs = [each for each in inputs if not ignores_batch(each)] or inputs
        yield value, inputs
        if not inputs:
            return
        value = inputs[0]


def _holds_terms(vector: Value, samples: int) -> bool:
    """Whether it was filled with the losses of several heads, and not with those of rows or of objects in them."""
    entries = _filled_with(vector)
    if vector.size == samples:
        return len(entries) == samples and are_heads(entries)
    return bool(entries) and (ends_on_all_rows(entries[0], samples) or are_heads(entries))


def _filled_with(vector: Value) -> list[Value]:
    """The scalars that were written into a vector of zeros, as by `losses[0] = ...`. Nothing for any other value."""
    entries: list[Value] = []
    while vector.op == "CopySlices":
        has_base, inputs = vector.node.next_functions[0][0] is not None, vector.inputs
        # `losses[0] += ...` ends by writing the entry onto itself.
        entries += [each for each in inputs[has_base:] if each.op != "AsStrided"]
        if not has_base:
            return entries[::-1] if all(map(_is_scalar, entries)) else []
        vector = inputs[0]
    return []


def _is_scalar(value: Value) -> bool:
    return not value.shape or (value.op in TRANSPARENT and value.size == 1 and not value.inputs[0].shape)


def _nested(inner: Value, linear: bool, is_mean: bool, scale: _Scale, samples: int) -> Term | None:
    """The term, if it is the inner of two reductions that runs over the rows."""
    shape = inner.inputs[0].shape
    dims = reduced_dims(inner.node, len(shape))
    if 0 not in dims:
        return None
    kept = [length for dim, length in enumerate(shape) if dim not in dims]
    if inner.op == "Mean" and linear:
        if is_mean:
            return scale.mean("Mean", math.prod(shape))
        if shape[0] == samples or samples not in kept:
            return scale.mean("Mean", math.prod(shape[dim] for dim in dims))
    if shape[0] == samples > 1 and samples not in kept:
        return scale.sum() if linear else scale.unknown()
    return None
