"""Being able to undo a step whose optimizer moves the weights before its gradient has been judged."""

from collections import Counter
from operator import attrgetter
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Optimizer

from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.model.snapshots import OptimizerSnapshot
from lightning_gradkit.ops.quantised import is_quantised
from lightning_gradkit.ops.tensors import gradient_dtype, is_dtensor, local

# An optimizer that is not torch's own is on trial for this many steps. Some begin to move early only in their second.
TRIAL_STEPS = 3


class BeforeStep(Protocol):
    def has_moved(self) -> bool:
        """Whether the weights are known to differ from those that the step began with."""

    def restore(self) -> bool:
        """Put back what can be. Returns whether that includes the weights."""

    def forget(self) -> None:
        """The weights have not moved, but the optimizer must not find the step's traces in its next one."""
        return


class _Versions(BeforeStep):
    """Costs next to nothing, and restores nothing. It does not see a write through `.data`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._parameters = parameters_of(optimizer)
        self._versions = self._read()

    def has_moved(self) -> bool:
        return self._read() != self._versions

    def _read(self) -> list[int]:
        return list(map(attrgetter("_version"), self._parameters))

    def restore(self) -> bool:
        return False


class _HostCopy(BeforeStep):
    """The weights and their gradients, where they take none of the accelerator's memory."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._parameters = [p for p in parameters_of(optimizer) if not (is_lazy(p) or is_quantised(local(p)))]
        self._weights = [local(p.detach()).to("cpu", copy=True) for p in self._parameters]
        self._gradients = [p.grad if p.grad is None else _on_host(p.grad) for p in self._parameters]
        self._state = {key: dict(own) if isinstance(own, dict) else own for key, own in optimizer.state.items()}

    def has_moved(self) -> bool:
        return not all(
            torch.equal(local(p.detach()).cpu(), w) for p, w in zip(self._parameters, self._weights, strict=True)
        )

    @torch.no_grad()
    def restore(self) -> bool:
        for parameter, weight in zip(self._parameters, self._weights, strict=True):
            local(parameter).copy_(weight)
        _restore_gradients(self._parameters, self._gradients)
        self._restore_state()
        return True

    def forget(self) -> None:
        """A sharpness-aware optimizer stands still only if it finds no gradient, and would next move by the bad one."""
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            if gradient is None:
                parameter.grad = None
        self._restore_state()

    def _restore_state(self) -> None:
        self._optimizer.state.clear()
        self._optimizer.state.update(self._state)


class _FullCopy(BeforeStep):
    """Weights, state and gradients. A sharpness-aware optimizer's next move goes by the gradient that it finds."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._snapshot, self._parameters = OptimizerSnapshot(optimizer), parameters_of(optimizer)
        reads_them = not isinstance(optimizer, LBFGS)
        self._gradients = [p.grad.clone() if reads_them and p.grad is not None else None for p in self._parameters]

    def has_moved(self) -> bool:
        return True

    def restore(self) -> bool:
        self._snapshot.restore()
        _restore_gradients(self._parameters, self._gradients)
        return True


def _on_host(gradient: Tensor) -> Tensor:
    """A sharded one stays where it is, as its mesh demands."""
    return gradient.clone() if is_dtensor(gradient) else gradient.to("cpu", copy=True)


def _is_torchs(optimizer: Optimizer) -> bool:
    """torch puts its own wrapper around every `step`, but leaves it the name of its module."""
    return type(optimizer).step.__module__.startswith("torch.")


def _restore_gradients(parameters: list[Tensor], gradients: list[Tensor | None]) -> None:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = None if gradient is None else gradient.to(parameter.device, gradient_dtype(parameter))


class EarlyMoves:
    """Learns which optimizers move early, so that only those pay for a copy in every step."""

    def __init__(self) -> None:
        self._known: set[int] = set()
        self._steps: Counter[int] = Counter()

    def note(self, optimizer: Optimizer) -> None:
        self._known.add(id(optimizer))

    def note_skip(self, optimizer: Optimizer) -> None:
        """A skipped step has shown nothing of how the optimizer goes on."""
        if 0 < self._steps[id(optimizer)] <= TRIAL_STEPS:
            self._steps[id(optimizer)] -= 1

    def before_step(self, optimizer: Optimizer, *, is_scaled: bool) -> BeforeStep | None:
        """With a loss scaler, the plugin runs the closure itself, and only then calls the optimizer."""
        if isinstance(optimizer, LBFGS) or id(optimizer) in self._known:
            return _FullCopy(optimizer)
        if is_scaled or not isinstance(optimizer, Optimizer) or _is_torchs(optimizer):
            return None
        self._steps[id(optimizer)] += 1
        return _HostCopy(optimizer) if self._steps[id(optimizer)] <= TRIAL_STEPS else _Versions(optimizer)
