"""Finds a loss that pools the rows of a batch and then bends the result, as Dice, RMSE and a correlation do.

No weights make such losses of the parts add up to that of the whole. Only the arithmetic at the end of the graph is
read, since inside a model a first dimension as long as the batch may be anything.
"""

from collections.abc import Callable, Iterator

from torch import Tensor

from lightning_gradkit.ops.nodes import (
    SUMS,
    TRANSPARENT,
    Value,
    arrangements,
    ignores_batch,
    python_divisor,
    reduced_dims,
    saved_scalar,
    tail,
)
from lightning_gradkit.ops.row_loops import holds_one

MOST_STEPS = 16
LINEAR_POOLS = SUMS | {"Mean"}
_BENT_POOLS = frozenset({"LinalgVectorNorm", "Logsumexp", "Std", "Var"})
_PLACING = frozenset({"Cat", "Expand", "Index", "IndexPut", "MaskedFill", "Select", "Stack", "Unbind", "Where"})
LINEAR = TRANSPARENT | _PLACING | {"Add", "Rsub", "Sub"}
_BENT = frozenset(
    {"Abs", "Clamp", "ClampMin", "Exp", "Log", "Log10", "Log1P", "Log2", "Pow", "Reciprocal", "Relu", "Rsqrt", "Sqrt"}
)
_DISTANCES = frozenset({"HuberLoss", "MseLoss", "SmoothL1Loss"})
ARITHMETIC = LINEAR_POOLS | _BENT_POOLS | LINEAR | _BENT | {"Mul", "Div"}


def bends_pooled_rows(loss: Tensor, samples: int) -> bool:
    pools = list(bent_pools(loss, samples)) if samples >= 1 else []
    if any(_pools_rows(pool, samples) for pool in pools):
        return True
    selections = {each.node for pool in pools if (each := _selection(pool, samples)) is not None}
    # A loop may mask out each row in turn.
    return bool(selections) and (len(selections) != samples if samples > 1 else not loops_over_one_row(loss))


def bent_pools(loss: Tensor, samples: int, stops_at: Callable[[Value], bool] = lambda _: False) -> Iterator[Value]:
    """The reductions that the loss is not linear in."""
    if loss.grad_fn is None:
        return
    pending, seen = [(Value(loss.grad_fn, loss.output_nr), False)], set()
    while pending:
        value, bent = pending.pop()
        if (key := (value.node, value.output, bent)) in seen or stops_at(value):
            continue
        seen.add(key)
        if (norm := _norm_as_sum(value)) is not None and not bent:
            pending += [(each, True) for each in norm.inputs]
            continue
        bent = bent or value.op in _BENT or value.op in _BENT_POOLS or _is_bent_product(value)
        is_pool = value.op in LINEAR_POOLS or value.op in _BENT_POOLS
        is_reduced_loss = hasattr(value.node, "_saved_reduction") and not value.shape
        if bent and (is_pool or is_reduced_loss):
            yield value
        if value.op in ARITHMETIC:
            pending += [(each, bent) for each in value.inputs]
        elif samples > 1 and value.op in _DISTANCES:
            pending += [(each, True) for each in value.inputs]


def _norm_as_sum(value: Value) -> Value | None:
    """The p-norm that the value is the p-th power of, which makes it a plain sum."""
    is_power = type(value.node).__name__ == "PowBackward0"  # whose exponent is a Python number
    norm, power = (value.inputs[0], saved_scalar(value.node, "exponent")) if is_power else (value, 1.0)
    return norm if norm.op == "LinalgVectorNorm" and norm.node._saved_ord == power else None


def _is_bent_product(value: Value) -> bool:
    """A learned weight or a constant keeps a product linear in the batch."""
    if value.op == "Mul":
        return len(value.inputs) == 2 and not any(map(ignores_batch, value.inputs))
    if value.op == "Div" and len(edges := value.node.next_functions) == 2 and edges[1][0] is not None:
        return not ignores_batch(value.inputs[-1])
    return False


def has_rows_first(value: Value, samples: int) -> bool:
    """Whether these values have, or had in an earlier arrangement."""
    earlier = arrangements(value)
    return any(each.shape[:1] == (samples,) for each in earlier) and not any(map(_picks_a_row, earlier))


def loops_over_one_row(loss: Tensor) -> bool:
    """Whether it stacks a single value, or divides by a `len(x)` of 1."""
    return any(map(ends_loop_of_one, tail(loss, lambda each: each.op in ARITHMETIC)))


def ends_loop_of_one(value: Value) -> bool:
    return holds_one(value) or python_divisor(value) == 1


def pools_everything(pool: Value, samples: int) -> bool:
    """Whether it reduces all of the batch's values, or all that a mask has kept, without naming a dimension."""
    return _takes_all(pool) and (has_rows_first(pool.inputs[0], samples) or _selection(pool, samples) is not None)


def _takes_all(pool: Value) -> bool:
    return not (pool.shape or getattr(pool.node, "_saved_dim", None) or ignores_batch(pool.inputs[0]))


def _selection(pool: Value, samples: int) -> Value | None:
    """Where the values that it reduces to one number were masked out of the batch, if they were."""
    for each in pool.inputs[0].chain(MOST_STEPS) if _takes_all(pool) else ():
        if _picks_a_row(each) or not each.inputs:
            break
        if each.op in ("Index", "MaskedSelect"):
            return each if has_rows_first(each.inputs[0], samples) else None
        if each.inputs[0].size != each.size and each.op != "Select":
            break
    return None


def _pools_rows(pool: Value, samples: int) -> bool:
    source = pool.inputs[0]
    if not has_rows_first(source, samples):
        return False
    dims = reduced_dims(pool.node, len(source.shape))
    # A mean over the first dimension alone that leaves as many rows may be one over an ensemble.
    takes_first = 0 in dims and source.shape[0] == samples and (len(dims) > 1 or samples not in pool.shape)
    return (takes_first or not pool.shape or pool.size % samples > 0) and not ignores_batch(source)


def _picks_a_row(value: Value) -> bool:
    return value.op in ("Select", "Unbind") and value.node._saved_dim == 0
