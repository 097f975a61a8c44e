"""What single nodes of an autograd graph say about the forward pass, read without running any of it again."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from lightning_gradkit.ops.tensors import is_dtensor, local

# torch has no common type for its own nodes and those of a custom Function, and none declares its saved values.
Node = Any

# These pass on the same values, but for their sign, dtype, device or arrangement.
TRANSPARENT = frozenset(
    {"Alias", "Clone", "Neg", "NanToNum", "Permute", "ReshapeAlias", "Squeeze", "T", "ToCopy", "Transpose"}
    | {"UnsafeView", "Unsqueeze", "View", "Redistribute", "_FromTorchTensor", "_ToTorchTensor"}
)
SUMS = frozenset({"Sum", "Nansum"})
# What penalties on the weights are made of. Each of these also has to keep its input's size, or shrink it.
_PENALTY_OPS = (
    TRANSPARENT
    | SUMS
    | {
        "Select",
        "Slice",
        "Unbind",
        "Abs",
        "Add",
        "Clamp",
        "ClampMin",
        "Div",
        "Exp",
        "LinalgVectorNorm",
        "Log",
        "Log1P",
        "Mean",
        "Mul",
        "Norm",
    }
    | {"Pow", "Reciprocal", "Relu", "Rsub", "Sigmoid", "Softmax", "Softplus", "Sqrt", "Sub", "Tanh"}
)
_HALF = torch.zeros((), dtype=torch.float16, device="cpu")
_BYTE = torch.zeros((), dtype=torch.int8, device="cpu")
# ZeRO 3 passes each module's inputs and outputs through these, which change no value.
_ZERO3_HOOKS = ("PreBackwardFunctionForModuleBackward", "PostBackwardFunctionModuleBackward")


class Value:
    """A tensor of the forward pass, known by the node that made it and its place among that node's outputs.

    Attributes:
        op: The operation's name, as "Mean" for MeanBackward0.
    """

    __slots__ = ("_inputs", "_shape", "node", "op", "output")

    def __init__(self, node: Node, output: int) -> None:
        if type(node).__name__ == "_DDPSinkBackward":
            # DDP passes all that `training_step` returns through one node, after a first argument of its own.
            edges = [edge for edge in node.next_functions if edge[0] is not None]
            if node.needs_input_grad[output + 1]:
                node, output = edges[sum(node.needs_input_grad[: output + 1])]
        while type(node).__name__ in _ZERO3_HOOKS:
            node, output = node.next_functions[0]
        self.node, self.output = node, output
        self.op = type(node).__name__.partition("Backward")[0]
        self._shape: tuple[int, ...] | None = None
        self._inputs: list[Value] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if self._shape is None:
            self._shape = tuple(self.node._input_metadata[self.output].shape)
        return self._shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def inputs(self) -> list["Value"]:
        """The inputs that need a gradient."""
        if self._inputs is None:
            self._inputs = [Value(node, output) for node, output in self.node.next_functions if node is not None]
        return self._inputs

    @property
    def uncast(self) -> "Value":
        """Before any change of dtype. Where autocast makes one differs between devices."""
        return next((each for each in self.chain() if each.op != "ToCopy"), self)

    def chain(self, most: int = 8) -> Iterator["Value"]:
        """This value, its first input, that one's first input, and so on."""
        value = self
        for _ in range(most):
            yield value
            if not (inputs := value.inputs):
                return
            value = inputs[0]


def arrangements(value: Value) -> list[Value]:
    """The start of its chain that has as many values as it has."""
    return list(takewhile(lambda each: each.size == value.size, value.chain()))


def tail(loss: Tensor, passes: Callable[[Value], bool]) -> Iterator[Value]:
    """The values at the end of a loss's graph that pass, as far as they lead, with one for each node."""
    pending, seen = [] if loss.grad_fn is None else [Value(loss.grad_fn, loss.output_nr)], set()
    while pending:
        value = pending.pop()
        if value.node not in seen and passes(value):
            seen.add(value.node)
            yield value
            pending += value.inputs


def reduced_and_kept(pool: Value) -> tuple[set[int], list[int]]:
    """The dimensions that a reduction takes away, and the lengths of the others."""
    shape = pool.inputs[0].shape
    dims = reduced_dims(pool.node, len(shape))
    return dims, [length for dim, length in enumerate(shape) if dim not in dims]


def reduced_dims(node: Node, ndim: int) -> set[int]:
    """The dimensions that a sum or a mean takes away, or the one that a softmax or a sort runs along."""
    saved = getattr(node, "_saved_dim", None)
    # A negative dimension comes back as an unsigned 64-bit number.
    dims = [dim - (1 << 64) if dim >= 1 << 63 else dim for dim in ([saved] if isinstance(saved, int) else saved or ())]
    return {dim % max(ndim, 1) for dim in dims} or set(range(ndim))


def saved_tensor(node: Node, name: str) -> object:
    """An operand that a node saved, which may be a number, or None.

    Unpacking runs a saved-tensor hook, which may recompute a checkpoint or hand over an offloaded tensor for the only
    time. So a value that a hook packed is taken only if it is in plain sight.
    """
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw is not None and not hasattr(raw, "unpack_hook"):
        return _unless_packed(node, name)
    if raw is None or raw.unpack_hook is None:
        return getattr(node, f"_saved_{name}")
    packed = raw.data
    value = packed[1] if isinstance(packed, tuple) and isinstance(packed[0], torch.device) else packed
    return value if isinstance(value, Tensor) and value.element_size() >= 4 else None


def saved_scalar(node: Node, name: str) -> Tensor | float | None:
    """The same: a float for a Python number, a tensor for one value, else None."""
    value = saved_tensor(node, name)
    if not isinstance(value, Tensor):
        return float(value) if isinstance(value, (int, float)) else None
    if value.numel() != 1 or (is_dtensor(value) and any(p.is_partial() for p in value.placements)):  # type: ignore[attr-defined]
        return None
    # A dispatch mode would turn a saved number back into a Python one, which no operation on tensors accepts.
    with torch._C._DisableTorchDispatch():
        return float(value) if _was_python_number(value) else local(value)


def python_divisor(value: Value) -> float | None:
    divisor = saved_scalar(value.node, "other") if value.op == "Div" else None
    return divisor if isinstance(divisor, float) else None


def _unless_packed(node: Node, name: str) -> Tensor | None:
    """Older versions of torch show that a saved tensor has hooks only by refusing a second pair."""
    key = f"lightning_gradkit.{name}"

    def pack(tensor: Tensor) -> list[Tensor]:
        kept.append(tensor)
        return kept

    if key not in node.metadata:
        kept: list[Tensor] = node.metadata.setdefault(key, [])
        with suppress(RuntimeError), torch._C._DisableTorchDispatch():
            getattr(node, f"_raw_saved_{name}").register_hooks(pack, lambda packed: packed[0])
    return next(iter(node.metadata[key]), None)


def _was_python_number(value: Tensor) -> bool:
    """Autograd saves a Python number as a tensor. It differs from a real one only in that it promotes no dtype."""
    narrow = _HALF if value.dtype is torch.float64 else _BYTE if value.dtype is torch.int64 else None
    return narrow is not None and type(value) is Tensor and torch.result_type(value, narrow) is narrow.dtype


def ignores_batch(value: Value, most: int = 4096) -> bool:
    """Whether a value comes from parameters alone, as a penalty on the weights or a learned loss weight does."""
    pending: list[Value] = [value]
    elementwise: list[Value] = []
    for _ in range(most):
        if not pending:
            # Data has no node. It shows where a parameter is broadcast against it.
            return all(value.size <= max(each.size for each in value.inputs) for value in elementwise)
        value = pending.pop()
        op, inputs = value.op, value.inputs
        if op == "AccumulateGrad":
            # An input that requires a gradient is a leaf too.
            if not isinstance(value.node.variable, torch.nn.Parameter):
                return False
        elif op in _PENALTY_OPS and inputs:
            elementwise.append(value)
        elif op not in ("Cat", "Stack", "Mm") or len(inputs) < len(value.node.next_functions):
            return False
        pending += inputs
    return False
