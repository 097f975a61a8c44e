"""Signs in a loss's graph that the rows of a batch affect each other."""

from torch import Tensor

from lightning_gradkit.ops.attached import ATTACHED, attaches_loss
from lightning_gradkit.ops.graph import nodes
from lightning_gradkit.ops.lone_rows import bends_lone_row
from lightning_gradkit.ops.nodes import SUMS, Value, ignores_batch
from lightning_gradkit.ops.pooling import bends_pooled_rows
from lightning_gradkit.ops.ranking import balances_experts, matches_rows, ranks_rows

BATCH_NORM = "BatchNorm in training mode normalizes each chunk by that chunk's own statistics"
ROOT = "the loss takes a root or a logarithm of a mean over the batch, which is not a mean over rows"
PAIRS = "the loss compares the rows of a batch with each other, and a chunk of one row has none to compare"
POOLED = "the loss takes a ratio, root or power of sums over each micro-batch's rows, as Dice and RMSE do"
_CONTRASTIVE = "the loss compares each row with the others of its own micro-batch only, as a contrastive loss does"


def coupling(loss: Tensor, *, single_row: bool) -> str | None:
    """The first such sign, in words. Some show only as a degenerate shape, in the graph of a single row."""
    for node in nodes(loss):
        value = Value(node, 0)
        if value.op.endswith("BatchNorm") and _uses_batch_statistics(value):
            return BATCH_NORM
        if attaches_loss(value):
            return ATTACHED
        if _is_root_of_mean(value, single_row):
            return ROOT
        if single_row and _pairs_rows(value):
            return PAIRS
    return POOLED if single_row and bends_lone_row(loss) else None


def needs_other_rows(loss: Tensor, samples: int) -> str | None:
    """Why a micro-batch's rows would get another gradient beside the rest of the window, if the graph shows that."""
    for node in nodes(loss):
        value = Value(node, 0)
        if value.op.endswith("BatchNorm") and _uses_batch_statistics(value):
            return "BatchNorm in training mode normalizes each micro-batch by its own statistics"
        if attaches_loss(value):
            return ATTACHED
        if value.op == "Pdist" or (samples > 1 and any(_is_table_of_pairs(value, n * samples) for n in (1, 2))):
            return _CONTRASTIVE
    if matches_rows(loss, samples):
        return _CONTRASTIVE
    if bends_pooled_rows(loss, samples):
        return POOLED
    if ranks_rows(loss, samples):
        return "the loss ranks the rows of each micro-batch, as hard-example mining and Cox and ranking losses do"
    return "a term of the loss balances the experts within each micro-batch" if balances_experts(loss) else None


def _is_table_of_pairs(value: Value, rows: int) -> bool:
    if value.op in ("Mm", "Cdist", "EuclideanDist"):
        is_table = value.shape == (rows, rows)
    else:
        is_table = value.op == "Bmm" and value.shape == (1, rows, rows) and all(map(_is_einsums, value.inputs))
    if not is_table or len(value.inputs) != 2:
        return False
    return not any(ignores_batch(each) for each in value.inputs)


def _is_einsums(operand: Value) -> bool:
    """`einsum` gives each operand a dimension for the other's rows, and then puts the dimensions in order."""
    return any(each.op == "Permute" and each.inputs[0].op == "Unsqueeze" for each in operand.chain(5))


def _uses_batch_statistics(value: Value) -> bool:
    if not getattr(value.node, "_saved_training", True):
        return False
    # InstanceNorm runs the same kernel, on a view that has moved the rows into the channels.
    return not (value.shape[0] == 1 and value.inputs[0].op == "View" and len(value.inputs) != 3) and not any(
        each.op == "Repeat" for each in value.inputs
    )


def _is_root_of_mean(value: Value, single_row: bool) -> bool:
    if value.op not in ("Sqrt", "Log", "Log10") or value.shape or ignores_batch(value):
        return False
    for each in value.inputs[0].uncast.chain(3):
        if each.op == "Mean" or hasattr(each.node, "_saved_reduction") or (each.op in SUMS and not single_row):
            return True
    return False


def _pairs_rows(value: Value) -> bool:
    if value.op == "Pdist" or _is_table_of_pairs(value, 1):
        return True
    if value.op in ("LogSoftmax", "Softmax"):
        return value.shape == (1, 1)
    return (
        value.op in ("Index", "MaskedSelect")
        and not value.size
        and value.inputs[0].shape == (1, 1)
        and any(each.op in ("Mm", "Cdist", "Sub") and len(each.inputs) == 2 for each in value.chain())
    )
