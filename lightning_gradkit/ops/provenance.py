"""What a tensor has to do with the rows of its batch, from the operation that made it and that one's inputs.

A loss may divide by a count of its batch, which the window's weights make up for. Nothing makes up for any other figure
of the batch, such as the mean that advantages are centred by. The graph does not show those that need no gradient.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_SUMS = frozenset({"sum", "nansum", "mean", "nanmean", "count_nonzero", "bincount", "unique"})
_NORMS = frozenset({"norm", "linalg_norm", "linalg_vector_norm"})
_STATISTICS = frozenset(
    {"std", "var", "std_mean", "var_mean", "max", "min", "amax", "amin", "aminmax", "median", "nanmedian"}
    | {"quantile", "nanquantile", "kthvalue", "topk", "softmax", "log_softmax", "logsumexp"}
)
# These take another argument ahead of `dim`.
_DIM_IS_THIRD = _NORMS | {"quantile", "nanquantile", "kthvalue", "topk"}
_LOSSES = ("_loss", "cross_entropy", "with_logits", "kl_div")
# These take only a shape, a type or a device from their other tensors, or from all.
_RESHAPES = frozenset({"view", "reshape", "flatten", "ravel", "view_as", "reshape_as"})
_OF_FIRST = _RESHAPES | {"to", "type_as", "expand", "expand_as", "repeat", "narrow", "pad", "split", "topk"}
_OF_NONE = frozenset({"arange", "zeros", "ones", "empty", "rand", "randn", "randint", "randperm", "eye", "linspace"})
_TURNS = frozenset({"t", "T", "mT", "transpose"})
_OFFSETS = frozenset({"add", "radd", "sub", "rsub", "stack", "cat"})
_DIVISIONS = frozenset({"div", "divide", "true_divide", "truediv"})
_INVERSIONS = frozenset({"rdiv", "rtruediv", "reciprocal", "pow", "rsqrt"})
_COMPARISONS = frozenset({"sub", "rsub", "lt", "le", "gt", "ge"})


class Role(Enum):
    """From the most harmless.

    Attributes:
        ROWS: Its first dimension runs over all the rows.
        COLUMNS: A matrix whose second dimension does.
        SUM: A sum over the rows, or a function of one. It may be a count, or a term of the loss.
        SHARE: One over such a sum.
        FIGURE: A ratio of sums, or a term cut off from its graph. It may be only logged.
        STATISTIC: It depends on which rows share the batch, in a way that is no count.
    """

    ROWS = auto()
    COLUMNS = auto()
    SUM = auto()
    SHARE = auto()
    FIGURE = auto()
    STATISTIC = auto()


class Call(NamedTuple):
    """One operation.

    Attributes:
        name: Without underscores at its ends, so that it is the same in place and as an operator.
        known: Those of its tensors that have a role.
    """

    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    known: Sequence[tuple[Tensor, Role]]

    def role(self, value: object) -> Role | None:
        return next((role for tensor, role in self.known if tensor is value), None)

    def having(self, *roles: Role) -> list[Tensor]:
        return [tensor for tensor, role in self.known if role in roles]


def role_of(result: Tensor, call: Call, samples: int) -> Role | None:
    call = call._replace(known=_that_matter(result, call))
    rows, pools = call.having(Role.ROWS), call.having(Role.SUM, Role.SHARE, Role.FIGURE)
    if call.having(Role.STATISTIC):
        # A single whole number or flag is a length to pad to, or a check.
        return Role.STATISTIC if result.is_floating_point() or result.numel() > 1 else None
    if call.having(Role.COLUMNS) and call.name in _TURNS:
        return Role.ROWS
    if not rows:
        return _of_pools(result, call) if pools and result.dtype is not torch.bool else None
    if any(_centres(pool, call) if pool.requires_grad else _acts_on_rows(pool, call) for pool in pools):
        return Role.STATISTIC
    if call.name in ("matmul", "mm") and [role for _, role in call.known] == [Role.ROWS, Role.COLUMNS]:
        return Role.STATISTIC
    if result.dim() == 2 and (call.name in _TURNS or (call.name == "stack" and not _stacks_behind(result, call))):
        return Role.COLUMNS
    if _reduces_rows(call):
        if call.name in _STATISTICS:
            return Role.STATISTIC if call.args[0].is_floating_point() else None
        return None if call.name == "unique" and result.is_floating_point() else Role.SUM
    if not result.dim():
        return Role.SUM if call.name.endswith(_LOSSES) else None
    return Role.ROWS if _keeps_rows(result, call, samples) else None


def _that_matter(result: Tensor, call: Call) -> list[tuple[Tensor, Role]]:
    name = call.name
    if name in _OF_NONE or name.endswith("_like") or name.startswith("new_"):
        return []
    # A custom Function's forward runs without gradients, and its result gets one afterwards.
    known = [(t, Role.SUM if t.requires_grad and role is Role.FIGURE else role) for t, role in call.known]
    if name in _OF_FIRST:
        return [each for each in known if call.args and each[0] is call.args[0]]
    if name in _OFFSETS and result.requires_grad:  # a constant term of a loss, or a shift ahead of `exp`
        return [(tensor, role) for tensor, role in known if tensor.requires_grad or tensor.numel() > 1]
    return known


def _of_pools(result: Tensor, call: Call) -> Role | None:
    pools = call.having(Role.SUM, Role.SHARE, Role.FIGURE)
    if call.name == "grad" and len(call.args) > 1:  # `autograd.grad`, and not the attribute
        # A gradient by the input is each row's own.
        by_weights = all(isinstance(each, nn.Parameter) for each in call.args[1])
        return Role.FIGURE if by_weights and not result.requires_grad else None
    if call.having(Role.FIGURE):
        return Role.STATISTIC if result.requires_grad else Role.FIGURE
    if result.numel() > sum(pool.numel() for pool in pools):
        return None
    if result.requires_grad:
        return Role.SUM
    if any(pool.requires_grad for pool in pools):
        return Role.FIGURE if result.is_floating_point() else None
    if call.name in _DIVISIONS and len(call.args) > 1 and call.role(call.args[1]):
        return Role.FIGURE if call.role(call.args[0]) else Role.SHARE
    return Role.SHARE if call.name in _INVERSIONS or call.having(Role.SHARE) else Role.SUM


def _centres(pool: Tensor, call: Call) -> bool:
    """As in `x - x.mean()`. Another pool that has a gradient may be a term that each row's loss is given."""
    source = pool.grad_fn.next_functions[0][0] if pool.grad_fn else None
    return call.name == "sub" and source is not None and any(e.grad_fn is source for e in call.having(Role.ROWS))


def _acts_on_rows(pool: Tensor, call: Call) -> bool:
    """Whole numbers that are counted and looked up, as in a router's dispatch, only arrange the work."""
    rows, role = call.having(Role.ROWS), call.role(pool)
    if role is Role.FIGURE or (call.name in _DIVISIONS and pool.numel() > 1):  # each column has a count of its own
        return True
    is_table = pool is call.kwargs.get("weight") or (call.name == "getitem" and pool is call.args[0])
    if pool.is_floating_point() and ((is_table and pool.numel() > 1) or pool is call.kwargs.get("pos_weight")):
        return True
    if call.name in ("where", "setitem"):
        return pool.is_floating_point() and not any(each.requires_grad for each in rows)
    are_data = all(each.is_floating_point() and not each.requires_grad for each in rows)
    return are_data and (call.name in _COMPARISONS or (call.name in ("mul", "rmul") and role is Role.SUM))


def _reduces_rows(call: Call) -> bool:
    name, args = call.name, call.args
    if not (name in _SUMS or name in _NORMS or name in _STATISTICS) or not args or call.role(args[0]) is not Role.ROWS:
        return False
    place = 2 if name in _DIM_IS_THIRD else 1
    default = args[place] if len(args) > place else -1 if name in ("topk", "kthvalue") else None
    dim = call.kwargs.get("dim", call.kwargs.get("axis", default))
    if isinstance(dim, Tensor) or "other" in call.kwargs:  # `max` of two tensors, or the weights of `bincount`
        return name == "bincount"
    if dim is None or isinstance(dim, bool):  # `std(False)`
        return not name.endswith("softmax") or args[0].dim() == 1
    dims = [dim] if isinstance(dim, int) else dim
    return not dims or any(each % args[0].dim() == 0 for each in dims)


def _keeps_rows(result: Tensor, call: Call, samples: int) -> bool:
    """Any dimension may be as long as the batch, so that length alone shows nothing."""
    rows = call.having(Role.ROWS)
    if call.name in _RESHAPES:
        return result.shape[0] % samples == 0
    if call.name in ("getitem", "masked_select") and result.dim() == 1 and rows[-1].dtype is torch.bool:
        return len(rows) == 2 or rows[0].shape == result.shape
    if call.name == "setitem":
        return call.role(result) is Role.ROWS or _fills_rows(result, call.args[1], rows[0])
    if call.name == "stack":
        return _stacks_behind(result, call)
    if call.name in ("vstack", "einsum") or (call.name in ("repeat", "tile") and result.dim() > rows[0].dim()):
        return False
    if result._base is (rows[0] if rows[0]._base is None else rows[0]._base):
        return result.shape[0] == rows[0].shape[0] and result.stride(0) == rows[0].stride(0)
    # An operand with more dimensions has put its own first.
    most = max(each.dim() for each in (*call.args, *rows) if isinstance(each, Tensor))
    return any(each.shape[0] == result.shape[0] and (each.dim() == most or call.name == "embedding") for each in rows)


def _stacks_behind(result: Tensor, call: Call) -> bool:
    return bool(call.kwargs.get("dim", call.args[1] if len(call.args) > 1 else 0) % result.dim())


def _fills_rows(target: Tensor, index: object, value: Tensor) -> bool:
    """As in `advantages[:, step] = later`."""
    if not isinstance(index, tuple) or not (
        index[0] is Ellipsis or (isinstance(index[0], slice) and index[0] == slice(None))
    ):
        return False
    numbers = [each for each in index if not isinstance(each, slice) and each is not Ellipsis]
    are_single = all(isinstance(each, Integral) or (isinstance(each, Tensor) and not each.dim()) for each in numbers)
    return are_single and value.dim() == target.dim() - len(numbers)
