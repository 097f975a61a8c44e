"""Reductions over the rows in the graph of a single row, where they change no value and so pass any comparison."""

from contextlib import suppress

from torch import Tensor

from lightning_gradkit.ops.nodes import (
    SUMS,
    Value,
    arrangements,
    ignores_batch,
    python_divisor,
    reduced_and_kept,
    saved_scalar,
    tail,
)
from lightning_gradkit.ops.pooling import (
    LINEAR,
    LINEAR_POOLS,
    bent_pools,
    ends_loop_of_one,
    has_rows_first,
    pools_everything,
)
from lightning_gradkit.ops.row_loops import holds_one

_PASSED = LINEAR | LINEAR_POOLS | {"Mul", "Slice"}
# After these, a first dimension of length 1 may be one head, or one row of a loop.
_MAKE_A_DIMENSION = frozenset({"Stack", "Unsqueeze", "Expand", "Split", "SplitWithSizes"})
_TURNS = frozenset({"T", "Transpose", "Permute"})


def bends_lone_row(loss: Tensor) -> bool:
    """Whether the loss takes a ratio, root or power of a sum along the rows, and not in a loop over them."""
    pools = bent_pools(loss, 1, stops_at=ends_loop_of_one)
    return any(pools_everything(each, 1) or (each.op in LINEAR_POOLS and _takes_the_row(each)) for each in pools)


def may_sum_rows(loss: Tensor) -> bool:
    """Whether a sum that no count divides may run over the rows, as in `errors.sum(0).mean()`."""
    with suppress(RuntimeError, AttributeError, IndexError):  # some nodes have no plain shape to give
        sums = (each for each in tail(loss, _keeps_a_sum) if each.op in SUMS)
        return any(_may_take_the_row(each) or _sums_a_ratio(each) for each in sums)
    return False


def _keeps_a_sum(value: Value) -> bool:
    """A tensor or a 1, as `len(x)` is here, divides it into a mean. What a loop has stacked is one row's own."""
    return (value.op in _PASSED and not holds_one(value)) or python_divisor(value) not in (None, 1)


def _sums_a_ratio(total: Value) -> bool:
    """As a sum of relative errors does. With the row's dimensions, its divisor may be the row's own or the batch's."""
    quotient = next((each for each in total.inputs[0].chain() if each.op == "Div" or each.op not in _PASSED), None)
    if quotient is None or quotient.op != "Div" or len(quotient.inputs) != 1 or quotient.shape[:1] != (1,):
        return False
    divisor = saved_scalar(quotient.node, "other")
    return isinstance(divisor, Tensor) and divisor.dim() == len(quotient.shape)


def _takes_the_row(pool: Value) -> bool:
    source = pool.inputs[0]
    dims, kept = reduced_and_kept(pool)
    # Where one dimension of length 1 goes and another stays, either may be the row.
    is_unclear = not kept or (1 in kept and len(dims) == 1)
    if 0 not in dims or source.shape[:1] != (1,) or is_unclear or not has_rows_first(source, 1):
        return False
    return not (any(each.op in _MAKE_A_DIMENSION for each in arrangements(source)) or ignores_batch(source))


def _may_take_the_row(total: Value) -> bool:
    source = total.inputs[0]
    if not (source.shape and getattr(total.node, "_saved_dim", None)) or ignores_batch(source):
        return False
    (dims, kept), earlier = reduced_and_kept(total), arrangements(source)
    if any(each.op == "Stack" and (each.size == 1 or not holds_one(each)) for each in earlier):  # terms or heads
        return False
    if 0 in dims and source.shape[0] == 1:
        return bool(kept) or source.size == 1
    if not kept or 1 in kept:
        return False
    # With time first the row has moved, and flattened rows are first. A last dimension of 1 is as a rule one output.
    inner = source.shape if any(each.op in _TURNS for each in earlier) else source.shape[:-1]
    return 0 in dims or any(length == 1 for dim, length in enumerate(inner) if dim in dims)
