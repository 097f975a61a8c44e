"""Takes a loss apart into the terms that it adds up, and finds what each of them is divided by."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import takewhile
from typing import NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_gradkit.ops.nodes import (
    SUMS,
    TRANSPARENT,
    Value,
    ignores_batch,
    python_divisor,
    reduced_and_kept,
    saved_scalar,
)
from lightning_gradkit.ops.row_loops import are_heads, ends_on_all_rows, holds_one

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
        factors: The tensors of one value that it multiplies the term by as well.
        is_guess: Whether a lone row's divisor may be its own length as well as its batch's count.
        width: How many values of each row it adds up first.
    """

    op: str
    kind: Kind
    coefficient: float
    size: float = 1.0
    divisors: tuple[Tensor, ...] = ()
    factors: tuple[Tensor, ...] = ()
    is_guess: bool = False
    width: float = 1.0


class _Scale(NamedTuple):
    """What the nodes between the loss and a term do to the term.

    Attributes:
        constants: The Python numbers that they divide it by, from the outermost.
        outer: What those do that lie between the loss and the first one that gathers terms, as a loop's sum does.
        stacks_one: Whether one of them stacks a single value, as a loop over a single row does.
        averages: Whether one of them takes the `mean()` of stacked terms.
        shared: What `Found.shared_count` gave in a batch of several rows. In one row, that looks like its own length.
    """

    factor: float = 1.0
    constants: tuple[float, ...] = ()
    divisors: tuple[Tensor, ...] = ()
    factors: tuple[Tensor, ...] = ()
    hidden_factor: bool = False
    outer: "_Scale | None" = None
    stacks_one: bool = False
    averages: bool = False
    shared: frozenset[tuple[str, int]] = frozenset()

    @property
    def constant(self) -> float | None:
        return math.prod(self.constants) if self.constants else None

    @property
    def divides(self) -> bool:
        return bool(self.constants or self.divisors)

    def gathering(self) -> "_Scale":
        return self if self.outer else self._replace(outer=self)

    def over(self, divisor: Tensor | float) -> "_Scale":
        if isinstance(divisor, Tensor):
            return self._replace(divisors=(*self.divisors, divisor))
        return self._replace(constants=(*self.constants, abs(divisor)))

    def times(self, factor: Tensor | float | None) -> "_Scale":
        if isinstance(factor, float):
            return self._replace(factor=self.factor * abs(factor))
        return self._replace(hidden_factor=True, factors=self.factors if factor is None else (*self.factors, factor))

    def mean(self, op: str, size: float, count: Tensor | None = None) -> Term:
        divisors = self.divisors if count is None else (*self.divisors, count)
        kind = Kind.TENSOR if divisors else Kind.SHAPE
        return Term(op, kind, self.factor / (self.constant or 1.0), size, divisors, self.factors)

    def sum(self) -> Term:
        if self.divisors:
            return self.mean("Div", 1.0)
        if self.constant is not None:
            return Term("Div", Kind.CONSTANT, self.factor, self.constant)
        # The factor may be one over a count.
        return self.unknown() if self.hidden_factor else Term("Sum", Kind.NOTHING, self.factor)

    def unknown(self) -> Term:
        return Term("", Kind.UNKNOWN, self.factor / (self.constant or 1.0))


class Found(NamedTuple):
    """A term, its place in the graph, and what lies between that and the loss."""

    term: Term
    value: Value
    scale: _Scale

    @property
    def shared_count(self) -> tuple[str, int] | None:
        """The term's operation and its count's dimensions, if it divides by that count before it reduces the rows."""
        term = self.term
        return (term.op, term.divisors[-1].dim()) if len(term.divisors) > len(self.scale.divisors) else None


def find_terms(loss: Tensor, samples: int, shared: frozenset[tuple[str, int]]) -> list[Found]:
    """Walks down from a loss through its linear operations, to the terms that depend on the batch. See `_Scale`."""
    found: list[Found] = []
    whole = Value(loss.grad_fn, loss.output_nr)
    pending = [(whole, _Scale(shared=shared))]
    for _ in range(MOST_NODES):
        if not pending:
            # Some term has the batch in it, even if one row times a weight of its shape looks like a penalty.
            return [each for each in found if len(found) == 1 or not ignores_batch(each.value)] or found
        value, scale = pending.pop()
        step = _step(value, scale, samples)
        if isinstance(step, Term):
            found.append(Found(step, value, scale))
        else:
            pending += reversed(step)
    return [Found(_Scale().unknown(), whole, _Scale())]


def _step(value: Value, scale: _Scale, samples: int) -> Term | list[tuple[Value, _Scale]]:
    """The term that a value is, or the values that it is a linear function of."""
    op, node, inputs = value.op, value.node, value.inputs
    if op in TRANSPARENT or op in _ADDITIVE:
        if op in ("Stack", "Cat") or (op == "Add" and len(inputs) == 1):  # Python's `sum` begins with `0 + term`
            scale = scale.gathering()
        if holds_one(value):
            scale = scale._replace(stacks_one=True)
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
    linear, between = True, 0.0  # `between` is the Python number that divides the values, if any does

    def nested(inner: Value) -> Term:
        # Over a sum, that number may be a count which batches of some sizes would show, and others not.
        divided = scale.over(between) if between and inner.op == "Mean" else scale
        return _nested(inner, size, linear and (not between or inner.op == "Mean"), is_mean, divided, samples) or outer

    for inner, inputs in _batch_chain(source):
        op = inner.op
        if not inputs or inner.size != size:
            break
        if op in ("Slice", "Index") and (inputs[0].op == "Mean" or inputs[0].op in SUMS):
            return nested(inputs[0])
        if (op in ("Stack", "Cat") and _are_scalars(inputs)) or (is_mean and _holds_terms(inner, samples)):
            # Any other number than theirs may be a constant under a sum.
            if not linear or (not is_mean and between not in (0, size)):
                return outer if size == samples else scale.unknown()
            return [(source, scale.over(float(size))._replace(averages=True) if is_mean else scale)]
        if not inner.shape and (samples > 1 or _reduces_all(inner)):
            return [(source, scale)]
        # A lone row's slice of a vector is all of it.
        if _filled_with(inner) or (op == "Copy" and size == samples == 1 and _is_scalar(inputs[0])):
            return replace(outer, op="Rows") if is_mean and size == samples else outer
        if op == "Mean" or op in SUMS:
            return replace(nested(inner), width=inputs[0].size / (size or 1) if op in SUMS else 1.0)
        if linear and len(inputs) == 1 and (number := python_divisor(inner)):
            between = (between or 1.0) * number
            continue
        if linear and not between and (count := _count_dividing(inner)) is not None:
            is_shared = samples > 1 or ("Mean" if is_mean else "Div", count.dim()) in scale.shared
            # A lone row's length is one value too, but it has the row's dimensions, and the rows' sum is divided again.
            fits_row = samples == 1 and count.dim() == len(inner.shape) and inner.shape[:1] == (1,)
            if not is_mean and (is_shared or not (fits_row and scale.divides)):
                return replace(scale.over(count).sum(), is_guess=fits_row)
            # Under a mean, one value may as well be a temperature, unless it divides sums.
            divides_sums = is_mean and inputs[0].op in SUMS and bool(inputs[0].shape)
            is_over_one_row = scale.constant == 1 and not scale.divisors
            outer.is_guess = (divides_sums and not count.dim()) if is_mean else not is_over_one_row
            if divides_sums and is_shared:
                scale = scale.over(count)
                outer = scale.mean("Mean", size)
                continue
        linear &= op in TRANSPARENT or (op in ("Mul", "Add", "Sub", "Rsub") and len(inputs) == 1)
    return outer


def _reduces_all(scalar: Value) -> bool:
    """One row's own loss has no dimensions either once it is squeezed, but it comes from a reduction along some."""
    if scalar.op in ("Mean", "LinalgVectorNorm") or scalar.op in SUMS:
        return not getattr(scalar.node, "_saved_dim", None)
    if isinstance(scalar.node, BackwardCFunction):  # a fused or compiled loss
        return any(each.shape for each in scalar.inputs)
    return getattr(scalar.node, "_saved_reduction", None) in (_MEAN, _SUM)


def _count_dividing(value: Value) -> Tensor | None:
    """The divisor, if the value is a division by one number for the whole batch."""
    if value.op != "Div" or len(value.inputs) != 1 or value.node.next_functions[0][0] is None:
        return None
    return divisor if isinstance(divisor := saved_scalar(value.node, "other"), Tensor) else None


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
        return len(entries) == samples and are_heads(entries, samples)
    return bool(entries) and (ends_on_all_rows(entries[0], samples) or are_heads(entries, samples))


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
    """Also with dimensions of length 1, which a view or a loss weight of shape (1,) gives it."""
    singles = takewhile(lambda each: each.size == 1, (each for each, _ in _batch_chain(value)))
    return any(not each.shape for each in singles)


def _are_scalars(values: list[Value]) -> bool:
    """A learned loss weight of shape (1,) may stand among them."""
    others = [each for each in values if not _is_scalar(each)]
    return len(others) < len(values) and all(each.size == 1 and ignores_batch(each) for each in others)


def _nested(inner: Value, used: int, linear: bool, is_mean: bool, scale: _Scale, samples: int) -> Term | None:
    """The term, if it is the inner of two reductions that runs over the rows. The outer takes `used` of its values."""
    shape = inner.inputs[0].shape
    dims, kept = reduced_and_kept(inner)
    if 0 not in dims or (samples == 1 and _reduces_squeezed_row(inner)):
        return None
    if inner.op == "Mean" and linear and (is_mean or shape[0] == samples or samples not in kept):
        return scale.mean("Mean", math.prod(shape[dim] for dim in dims) * (used if is_mean else 1))
    if shape[0] == samples and (samples > 1 or len(dims) > 1) and samples not in kept:
        return scale.sum() if linear else scale.unknown()
    return None


def _reduces_squeezed_row(reduction: Value) -> bool:
    """Once `squeeze()` has taken a lone row's dimension, the last one is also the first."""
    row = reduction.inputs[0]
    is_last = len(row.shape) == 1 and any(getattr(reduction.node, "_saved_dim", None) or ())
    return is_last and any(each.op == "Squeeze" and each.inputs[0].shape == (1, *row.shape) for each in row.chain())
