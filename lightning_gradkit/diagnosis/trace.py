"""Finding where NaN or inf first appears in one forward and backward pass."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from lightning_gradkit.batches.trees import tensors_in
from lightning_gradkit.model.groups import plain_name
from lightning_gradkit.ops.graph import nodes, preserve_grads
from lightning_gradkit.ops.losses import replaces_nan, returned_loss
from lightning_gradkit.ops.norms import tensor_norms
from lightning_gradkit.ops.tensors import not_finite, stored_values
from lightning_gradkit.trainer.numeric_errors import is_numeric_error, summary
from lightning_gradkit.utils.eager import uncompiled

ROOT = "training_step"


@dataclass(frozen=True)
class Finding:
    """Where a bad value arose.

    Attributes:
        phase: "input", "forward" or "backward".
        module: The dotted name of the first module to produce it, or for bad input to pass it on.
            "training_step" stands for code outside every submodule, such as the loss.
        detail: The tensor or the operation.
    """

    phase: str
    module: str
    detail: str

    def __str__(self) -> str:
        if self.phase == "input":
            return f"the fault is in the input: {self.detail}"
        return f"the fault arose in {self.phase}, in `{self.module}`: {self.detail}"


def loss_of(output: Any, divisor: float) -> Tensor | None:
    """The mean loss. The gradient of a sum could overflow fp16 where the run's did not."""
    loss = cast("Tensor | None", returned_loss(output))
    return loss if loss is None or divisor == 1 else loss / divisor


def bad_input(batch: Any) -> str | None:
    return next((f"{path} holds {kind}" for path, tensor in tensors_in(batch) if (kind := _fault(tensor))), None)


def nan_input(batch: Any) -> str | None:
    return next((f"{path} holds NaN" for path, tensor in tensors_in(batch) if _kind(tensor) == "NaN"), None)


def trace(model: nn.Module, batch: Any, compute_loss: Callable[[], Tensor | None]) -> Finding | None:
    """Run one pass under temporary hooks. No `.grad` changes. None means that every gradient came out finite."""
    in_input = bad_input(batch)
    tracer = _Tracer(model)
    with tracer.hooks(), uncompiled():
        try:
            loss = compute_loss()
        except Exception as error:
            if not is_numeric_error(error):
                raise
            cause = tracer.culprit(in_input) or Finding("forward", tracer.running, "a value is not finite")
            return replace(cause, detail=f"{cause.detail}, which ends in {summary(error)}")
    if replaces_nan(loss):
        cause = tracer.culprit(in_input) or Finding("forward", ROOT, "every module's output is finite")
        return replace(cause, detail=f"{cause.detail}, and the loss is replaced by a constant")
    if loss is None or not loss.requires_grad:
        return None
    if loss.isfinite().all():
        found = tracer.backward(loss)
        # Bad values that leave the loss finite are masked, as missing labels are, and may be innocent.
        return replace(found, detail=f"{found.detail} (also, {in_input})") if found and in_input else found
    detail = f"the loss is {_kind(loss)}, though every module's output is finite"
    return tracer.culprit(in_input) or Finding("forward", ROOT, detail)


def _kind(tensor: Tensor) -> str | None:
    return _name(not_finite(tensor))


def _name(ends: Sequence[float]) -> str | None:
    return None if not ends else "NaN" if any(map(math.isnan, ends)) else "inf"


def _fault(tensor: Tensor) -> str | None:
    """As `_kind`, but a constant whose only oddity is -inf is taken for an attention mask."""
    ends = not_finite(tensor)
    return None if set(ends) == {-math.inf} and not tensor.requires_grad else _name(ends)


def _any_fault(tree: Any) -> str | None:
    return next((kind for _, tensor in tensors_in(tree) if (kind := _fault(tensor))), None)


def _with_minus_inf(tree: Any) -> list[bool]:
    """For each tensor, whether it is one that `_fault` takes for a mask."""
    return [bool(_kind(tensor)) and not _fault(tensor) for _, tensor in tensors_in(tree)]


class _Call(NamedTuple):
    """A running module, the fault in its inputs, and which of them hold -inf."""

    name: str
    fault: str | None = None
    minus_inf: Sequence[bool] = ()


class _Tracer:
    """Follows the modules' nesting in forward, and remembers which of them made each autograd node.

    Attributes:
        suspect: The start of the latest run of bad values. A module that takes bad values and gives
            finite ones ends a run, as softmax does with masked logits.
        inherited: Whether that run began outside any submodule, as it does with bad input.
        first_to_pass_on: The first module in that run to give bad values.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._stack = [_Call(ROOT)]
        self._starts, self._owners = [-1], [ROOT]
        self.suspect: Finding | None = None
        self.inherited = False
        self.first_to_pass_on: str | None = None

    @property
    def running(self) -> str:
        return self._stack[-1].name

    def culprit(self, in_input: str | None) -> Finding | None:
        """What is to blame for a bad forward pass, given what is wrong with the input."""
        if in_input and (self.suspect is None or self.inherited):
            return Finding("input", self.first_to_pass_on or ROOT, in_input)
        return self.suspect

    def hooks(self) -> ExitStack:
        hooks = ExitStack()
        for raw_name, module in self._model.named_modules():
            if (name := plain_name(raw_name)) and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
        return hooks

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        kind = _any_fault((args, kwargs))
        if kind and self.suspect is None:
            self.suspect = Finding("forward", self.running, f"it passes {kind} to `{name}`")
            self.inherited = len(self._stack) == 1
        self._stack.append(_Call(name, kind, _with_minus_inf((args, kwargs))))
        self._mark(name)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        call = self._stack.pop()
        self._mark(self.running)
        if kind := _any_fault(output):
            self.first_to_pass_on = self.first_to_pass_on or call.name
            if self.suspect is None:
                self.suspect, self.inherited = self._blame(call, module, kind), False
        elif call.fault and any(tensor.requires_grad for _, tensor in tensors_in(output)):
            self.suspect, self.inherited, self.first_to_pass_on = None, False, None

    def _blame(self, call: _Call, module: nn.Module, kind: str) -> Finding:
        """For a module that gave bad values, though `_fault` found none in its inputs."""
        if broken := [key for key, value in module.named_parameters(recurse=False) if _kind(value)]:
            cause = f"its `{broken[0]}` is not finite"
        elif any(call.minus_inf[:1]):
            # A first input is data and no mask, so the fault lies with whoever began to pass it down.
            caller = next(each for each in reversed(self._stack) if not any(each.minus_inf[:1]))
            return Finding("forward", caller.name, f"it passes -inf to `{call.name}`, as a log of 0 would give")
        elif any(call.minus_inf):
            cause = f"it gives {kind} from an input that holds -inf, such as a mask that hides a whole row"
        else:
            cause = f"it gives {kind} from finite inputs"
        return Finding("forward", call.name, f"{cause} ({type(module).__name__})")

    def _mark(self, owner: str) -> None:
        self._starts.append(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]
        self._owners.append(owner)

    def backward(self, loss: Tensor) -> Finding | None:
        named = {p: plain_name(name) for name, p in self._model.named_parameters() if p.requires_grad}
        # Each node that gives a bad gradient, in order, with the node that it had one from.
        origin: dict[Any, Any] = {}
        reached: list[Any] = []

        def check(node: Any, produced: Any, _: Any) -> None:
            for (following, _), gradient in zip(node.next_functions, produced, strict=False):
                if following is not None and gradient is not None and _kind(gradient):
                    origin.setdefault(following, origin.get(node, node))
                    if hasattr(following, "variable"):
                        reached.append(origin[following])

        with ExitStack() as hooks:
            for node in nodes(loss):
                if not hasattr(node, "variable"):
                    hooks.enter_context(node.register_hook(partial(check, node)))
            norms = gradient_norms(loss, list(named))
        broken = [parameter for parameter, norm in zip(named, norms, strict=True) if not math.isfinite(norm)]
        if not broken:
            return None
        node = next(iter(reached or origin.values()), None)
        if node is None:
            module, _, key = named[broken[0]].rpartition(".")
            return Finding("backward", module or ROOT, f"a hook or a sum makes the gradient of its `{key}` non-finite")
        owner = self._owners[bisect_right(self._starts, node._sequence_nr()) - 1]
        return Finding("backward", owner, f"{node.name()} is the first operation to give a non-finite gradient")


def gradient_norms(loss: Tensor, parameters: Sequence[Tensor]) -> list[float]:
    """The norm of each parameter's gradient. No `.grad` changes."""

    def norms(gradients: Sequence[Tensor | None]) -> list[float]:
        values = [None if gradient is None else stored_values(gradient) for gradient in gradients]
        return tensor_norms(values, 2.0, loss.device).tolist()

    if not any("CheckpointFunction" in node.name() for node in nodes(loss)):
        return norms(torch.autograd.grad(loss, parameters, allow_unused=True))
    # Reentrant checkpointing refuses `autograd.grad`, and may give a parameter its gradient in several parts.
    found = dict.fromkeys(parameters, 0.0)

    def note(parameter: Tensor) -> None:
        found[parameter] += norms([parameter.grad])[0]

    with ExitStack() as hooks:
        for parameter in parameters:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(note))
        with preserve_grads(parameters):
            loss.backward()
    return list(found.values())
