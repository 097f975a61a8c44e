"""Finds a loss that sets the rows of a batch against each other, as hard-example mining and a Cox loss do.

As in `pooling`, only the arithmetic at the end of the graph is read.
"""

from collections.abc import Iterator

from torch import Tensor

from lightning_gradkit.ops.nodes import TRANSPARENT, Value, ignores_batch, reduced_dims, saved_tensor, tail
from lightning_gradkit.ops.pooling import ARITHMETIC, has_rows_first

# Each value that these give depends on all that lie along one dimension.
_ALONG = frozenset({"Cumsum", "LogSoftmax", "Logcumsumexp", "Softmax", "Sort", "Topk"})
_PASSED = (
    ARITHMETIC | _ALONG | {"Flip", "LogSigmoid", "MaskedFill", "MaskedSelect", "Sigmoid", "Slice", "Softplus", "Split"}
)


def ranks_rows(loss: Tensor, samples: int) -> bool:
    return samples > 1 and any(_runs_along_rows(each, samples) or _pairs_rows(each, samples) for each in _tail(loss))


def matches_rows(loss: Tensor, samples: int) -> bool:
    """Whether each row's label is its own place in a table of scores, however that table was made.

    A lone row has no others to tell by, but its table may have a single column.
    """
    for value in _tail(loss):
        if value.op != "NllLoss" or len(shape := value.inputs[0].shape) != 2:
            continue
        (rows, columns), labels = shape, saved_tensor(value.node, "target")
        if shape == (1, 1):
            return True
        if rows > 1 and not (rows % samples or columns % rows) and isinstance(labels, Tensor) and not _is_head(value):
            places = labels.tolist()
            if places in (list(range(rows)), list(range(0, columns, columns // rows))):
                return True
    return False


def halves_rows(loss: Tensor, samples: int) -> bool:
    """Whether it takes half of the rows by their place, as from chosen answers that are stacked on rejected ones."""
    return samples > 2 and any(
        each.shape[0] * 2 == each.inputs[0].shape[0] == samples and not ignores_batch(each)
        for each in _tail(loss)
        if each.op in ("Slice", "Split")
    )


def balances_experts(loss: Tensor) -> bool:
    """Whether the tokens' mean probabilities are multiplied by a vector, which is then the experts' load."""
    for value in _tail(loss):
        if value.op == "Mul" and len(value.inputs) == 1 and _is_mean_probability(value.inputs[0]):
            load = saved_tensor(value.node, "self" if value.node.next_functions[0][0] is None else "other")
            if isinstance(load, Tensor) and load.numel() == value.size > 1:
                return True
    return False


def _tail(loss: Tensor) -> Iterator[Value]:
    return tail(loss, lambda each: each.op in _PASSED or hasattr(each.node, "_saved_reduction"))


def _runs_along_rows(value: Value, samples: int) -> bool:
    if value.op not in _ALONG:
        return False
    source = value.inputs[0]
    is_first = reduced_dims(value.node, len(source.shape)) == {0}
    is_flat_or_rows = len(source.shape) == 1 or source.shape[:1] == (samples,)
    return is_first and is_flat_or_rows and has_rows_first(source, samples) and not ignores_batch(source)


def _pairs_rows(value: Value, samples: int) -> bool:
    """As in `scores[:, None] - scores`."""
    if value.op != "Sub" or value.shape != (samples, samples) or len(value.inputs) != 2:
        return False
    return all(each.size == samples and not ignores_batch(each) for each in value.inputs)


def _is_head(loss: Value) -> bool:
    """Whether the scores come from a layer with a weight for each class, and so the labels are classes."""
    scores = loss.inputs[0]
    source = next((each for each in scores.chain() if each.op not in _PASSED or each.size != scores.size), loss)
    return source.op in ("Addmm", "Convolution") or any(map(ignores_batch, source.inputs))


def _is_mean_probability(value: Value) -> bool:
    steps = [each for each in value.chain() if each.op not in TRANSPARENT and each.op != "Index"]
    if [each.op for each in steps[:2]] != ["Mean", "Softmax"]:
        return False
    dims = len(steps[0].inputs[0].shape)
    return dims > 1 and reduced_dims(steps[0].node, dims) == set(range(dims - 1))
