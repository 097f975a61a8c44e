"""Finds a loss that is attached to an activation, and whose gradient so ignores the weight of the main loss."""

from itertools import islice

from lightning_gradkit.ops.nodes import Value, ignores_batch
from lightning_gradkit.ops.pooling import LINEAR_POOLS

ATTACHED = (
    "a custom autograd Function gives an auxiliary loss a gradient of its own, as DeepSeek's `AddAuxiliaryLoss` does, "
    "and no weight on the main loss reaches that. Add it to the loss that `training_step` returns"
)
MOST_NODES = 4096
_LAYERS = frozenset({"Addmm", "Bmm", "Convolution", "Embedding", "Mm"})
# Their Functions pass on whatever a module takes or gives.
_FRAMEWORKS = ("torch", "deepspeed")


def attaches_loss(value: Value) -> bool:
    """Whether a Function takes a tensor and a number that depends on the batch, and gives back only the tensor."""
    function = getattr(value.node, "_forward_cls", None)
    if function is None or function.__module__.partition(".")[0] in _FRAMEWORKS:
        return False
    if len(value.inputs) != 2 or len(value.node._input_metadata) != 1:
        return False
    number, tensor = sorted(value.inputs, key=lambda each: len(each.shape))
    if number.size != 1 or not tensor.shape == value.shape != number.shape:
        return False
    is_pooled = any(each.op in LINEAR_POOLS or hasattr(each.node, "_saved_reduction") for each in number.chain())
    return (is_pooled or _follows_a_layer(number)) and not ignores_batch(number)


def _follows_a_layer(number: Value) -> bool:
    """A scale that is taken from a weight or learned does not, even if that weight is a product, as in LoRA."""
    found = [number]
    for value in islice(found, MOST_NODES):
        if value.op in _LAYERS and not ignores_batch(value):
            return True
        found += value.inputs
    return False
