"""Reductions over the rows in the graph of a single row, where they change no value and so pass any comparison."""

from contextlib import suppress

from torch import Tensor

from lightning_gradkit.ops.nodes import SUMS, Value, ignores_batch, reduced_dims, saved_scalar
from lightning_gradkit.ops.pooling import LINEAR, has_rows_first
from lightning_gradkit.ops.row_loops import holds_one

_PASSED = LINEAR | SUMS | {"Mean", "Mul", "Slice"}
_MAKES_A_DIMENSION = frozenset({"Stack", "Unsqueeze", "Expand"})


def takes_the_row(pool: Value) -> bool:
    """Whether a reduction runs along the lone row's dimension, and leaves others that can't be it."""
    source = pool.inputs[0]
    dims, kept = _dimensions(pool)
    if 0 not in dims or source.shape[:1] != (1,) or not kept or 1 in kept or not has_rows_first(source, 1):
        return False
    is_made = any(each.op in _MAKES_A_DIMENSION and each.shape == source.shape for each in source.chain())
    return not (is_made or ignores_batch(source))


def may_sum_rows(loss: Tensor) -> bool:
    """Whether a sum that no count divides may run over the rows, as in `errors.sum(0).mean()`."""
    pending, seen = [] if loss.grad_fn is None else [Value(loss.grad_fn, loss.output_nr)], set()
    while pending:
        value = pending.pop()
        if (key := (value.node, value.output)) in seen:
            continue
        seen.add(key)
        with suppress(RuntimeError, AttributeError, IndexError):  # some nodes have no plain shape to give
            if value.op in SUMS and _may_take_the_row(value):
                return True
            # What a loop over the rows has stacked is one row's own.
            if (value.op in _PASSED and not holds_one(value)) or _divides_by_no_count(value):
                pending += value.inputs
    return False


def _dimensions(pool: Value) -> tuple[set[int], list[int]]:
    """Those that it reduces, and the lengths of the others."""
    shape = pool.inputs[0].shape
    dims = reduced_dims(pool.node, len(shape))
    return dims, [length for dim, length in enumerate(shape) if dim not in dims]


def _may_take_the_row(total: Value) -> bool:
    source = total.inputs[0]
    dims, kept = _dimensions(total)
    if not (source.shape and getattr(total.node, "_saved_dim", None)) or ignores_batch(source):
        return False
    if 0 in dims and source.shape[0] == 1:
        return bool(kept) or source.size == 1
    if not kept or 1 in kept or (source.op == "Stack" and len(source.inputs) > 1):
        return False
    return 0 in dims or any(source.shape[dim] == 1 for dim in dims)  # flattened rows, or time first


def _divides_by_no_count(value: Value) -> bool:
    """A tensor or a 1, as `len(x)` is here, makes a mean of a sum."""
    if value.op != "Div":
        return False
    divisor = saved_scalar(value.node, "other")
    return isinstance(divisor, float) and divisor != 1
