"""Finds a loss function that is given another kind of output than it is made for."""

from collections.abc import Iterator
from enum import Enum

from torch import Tensor

from lightning_gradkit.ops.graph import nodes
from lightning_gradkit.ops.nodes import SUMS, TRANSPARENT, Value, reduced_dims

# A change of sign is a hint that the author knows what the values are.
_SAME_VALUES = TRANSPARENT - {"Neg"}
_LAYERS = ("Addmm", "Mm", "Convolution")
_DISTANCES = ("MseLoss", "SmoothL1Loss", "HuberLoss")


class Misfit(str, Enum):
    """The values are stored in checkpoints."""

    SQUASHED = "squashed"
    NO_LOG = "no_log"
    ACROSS_ROWS = "across_rows"
    ALL_PAIRS = "all_pairs"
    # These two and `NO_LOG` are sound unless the loss is negative.
    LONE_ENTROPY = "lone_entropy"
    LONE_BINARY_ENTROPY = "lone_binary_entropy"


def misfits(loss: Tensor) -> Iterator[Misfit]:
    yield from _of_whole(loss)
    for node in nodes(loss):
        value = Value(node, 0)
        if value.op.startswith("NllLoss"):
            yield from _of_scores(_source(value))
        elif value.op == "BinaryCrossEntropyWithLogits" and _is_squashed(value):
            yield Misfit.SQUASHED
        elif _compares_all_pairs(value):
            yield Misfit.ALL_PAIRS


def _of_whole(loss: Tensor) -> Iterator[Misfit]:
    """Whether the loss is one cross entropy, but for its sign and a factor."""
    for value in Value(loss.grad_fn, loss.output_nr).chain() if loss.grad_fn is not None else ():
        if value.shape:
            return
        if value.op.startswith("NllLoss") and _source(value).op == "LogSoftmax":
            yield Misfit.LONE_ENTROPY
        elif value.op.startswith("BinaryCrossEntropy"):
            yield Misfit.LONE_BINARY_ENTROPY
        if value.op not in (*TRANSPARENT, "Mul", "Div") or len(value.inputs) != 1:
            return


def _source(value: Value) -> Value:
    """The operation that made the values of the first input. The value itself if that input needs no gradient."""
    if value.node.next_functions[0][0] is None:
        return value
    return next((each for each in value.inputs[0].chain() if each.op not in _SAME_VALUES), value)


def _is_squashed(value: Value) -> bool:
    return _source(value).op in ("Softmax", "Sigmoid")


def _of_scores(scores: Value) -> Iterator[Misfit]:
    if scores.op in (*_LAYERS, "Softmax"):
        yield Misfit.NO_LOG
    elif scores.op == "LogSoftmax":
        source = _source(scores)
        if _is_squashed(scores):
            yield Misfit.SQUASHED
        elif scores.inputs[0].uncast.op == source.op == "Addmm" and reduced_dims(scores.node, 2) == {0}:
            yield Misfit.ACROSS_ROWS


def _compares_all_pairs(value: Value) -> bool:
    """Whether a loss adds up the distance from each row's output to each row's target, which broadcasting has made."""
    if value.op in _DISTANCES and not value.shape:
        table = value.inputs[0].uncast
        return len(value.inputs) == 1 and table.op == "Expand" and _is_spread_over_rows(table)
    if (value.op != "Mean" and value.op not in SUMS) or value.shape or value.inputs[0].uncast.op not in ("Pow", "Abs"):
        return False
    table = value.inputs[0].uncast.inputs[0].uncast
    if table.op != "Sub" or len(table.inputs) != 1:
        return False
    return _is_spread_over_rows(first if (first := table.inputs[0].uncast).op == "Expand" else table)


def _is_spread_over_rows(table: Value) -> bool:
    if len(table.shape) < 2 or table.inputs[0].op == "AccumulateGrad":  # a parameter is no row's output
        return False
    rows, columns, *rest = table.shape
    # Quantile regression spreads its last dimension on purpose, and that may be as long as the batch.
    return rows == columns > 1 and rest != [rows] and table.inputs[0].shape in ((rows, 1, *rest), (rows, *rest))
