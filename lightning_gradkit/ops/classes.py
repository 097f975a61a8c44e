"""How many classes a cross entropy chooses among, which says what loss a blind guess would get."""

from torch import Tensor

from lightning_gradkit.ops.nodes import TRANSPARENT, Value, python_divisor

_MEAN = 1  # as `reduction` in torch's own losses


def count_classes(loss: Tensor) -> int | None:
    """None unless the loss is one mean cross entropy, or a fraction of one, as accumulation makes it."""
    for value in Value(loss.grad_fn, loss.output_nr).chain() if loss.grad_fn is not None else ():
        if value.op.startswith("NllLoss"):
            return _classes_under(value) if value.node._saved_reduction == _MEAN else None
        if value.op not in TRANSPARENT and not _takes_a_fraction(value):
            break
    return None


def _takes_a_fraction(value: Value) -> bool:
    return (python_divisor(value) or 0) >= 1


def _classes_under(mean: Value) -> int | None:
    scores = mean.inputs[0]
    source = next((each.op for each in scores.chain() if each.op not in TRANSPARENT), "")
    return scores.shape[min(1, len(scores.shape) - 1)] if source == "LogSoftmax" else None
