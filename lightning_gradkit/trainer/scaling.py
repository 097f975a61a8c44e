"""Driving a precision plugin's GradScaler from inside its optimizer step."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.ops.shards import all_reduce_
from lightning_gradkit.ops.tensors import is_dtensor, local
from lightning_gradkit.utils.devices import to_device
from lightning_gradkit.utils.patches import Patches


class Scaling:
    """Wraps torch's GradScaler, FSDP's sharded one or our own."""

    def __init__(self, scaler: Any, device: torch.device, patches: Patches) -> None:
        self._scaler, self._device = scaler, device
        self._unscaled_here: set[int] = set()
        patches.wrap(scaler, "unscale_", self._unscale_once)
        # A failed step must not leave an optimizer marked as unscaled: the scaler then refuses to be pickled.
        patches.callback(lambda: scaler._per_optimizer_states.clear())

    @classmethod
    def of(cls, plugin: Any, device: torch.device, patches: Patches) -> "Scaling | None":
        scaler = getattr(plugin, "scaler", None)
        return cls(scaler, device, patches) if scaler is not None and scaler.is_enabled() else None

    @property
    def floor(self) -> float:
        """The scale at or below which an overflow is no longer the scale's doing."""
        return float(getattr(self._scaler, "min_scale", 1.0))

    def scale(self) -> Tensor:
        return current_scale(self._scaler, self._device)

    def scaled(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss)  # type: ignore[no-any-return]

    def unscale(self, optimizer: Optimizer) -> Tensor:
        """Unscale now, also for a fused optimizer. The result is above zero if a gradient overflowed."""
        device = self._device
        if self._state(optimizer)["stage"] is not OptState.UNSCALED:
            self._scaler.unscale_(optimizer)
            self._unscaled_here.add(id(optimizer))
        found = self._state(optimizer)["found_inf_per_device"].values()
        flags = [to_device(_as_scalar(local(flag)), device) for flag in found]
        if not flags:  # torch refuses to step an optimizer for which it has checked no gradient
            self.set_overflow(optimizer, False)
            return torch.zeros((), device=device)
        overflow = flags[0] if len(flags) == 1 else torch.stack(flags).sum()
        if dist.is_available() and dist.is_initialized() and any(map(is_dtensor, parameters_of(optimizer))):
            # torch shares the finding only along the axes on which the first gradient happens to be sharded.
            self.set_overflow(optimizer, all_reduce_(overflow, dist.ReduceOp.MAX))
        return overflow

    def is_unscaled(self, optimizer: Optimizer) -> bool:
        state = self._scaler._per_optimizer_states.get(id(optimizer))
        return state is not None and state["stage"] is OptState.UNSCALED

    def is_true(self, parameter: Tensor) -> bool:
        """Whether its gradient is known to carry no scale, though its optimizer has not been unscaled."""
        return hasattr(self._scaler, "is_true") and bool(self._scaler.is_true(parameter))

    def set_overflow(self, optimizer: Optimizer, overflow: Tensor | bool) -> None:
        """Overrule the scaler's finding. Given as a bool, it also spares the scaler its own read of the device."""
        shape = self._scaler._scale.shape
        if isinstance(overflow, Tensor):
            flag = overflow.to(torch.float32, copy=True).reshape(shape)
        else:
            flag = torch.full(shape, float(overflow), dtype=torch.float32)
        self._state(optimizer).update(stage=OptState.UNSCALED, found_inf_per_device={flag.device: flag})

    def end_without_step(self, optimizer: Optimizer, *, update: bool) -> None:
        """Leave the scaler ready for the next step, moving the scale or not."""
        if update and self._state(optimizer)["found_inf_per_device"]:
            self._state(optimizer)["stage"] = OptState.STEPPED
            self._scaler.update()
        else:
            self._scaler._per_optimizer_states.pop(id(optimizer), None)

    def _state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._scaler._per_optimizer_states[id(optimizer)]  # type: ignore[no-any-return]

    def _unscale_once(self, original: Callable[[Optimizer], None], optimizer: Optimizer) -> None:
        """The plugin unscales after the pipeline has, and torch takes a second call for a mistake.

        After a first call by the user, it is one: later micro-batches may have added scaled gradients.
        """
        optimizer = plain_optimizer(optimizer)
        if id(optimizer) not in self._unscaled_here or self._state(optimizer)["stage"] is not OptState.UNSCALED:
            self._unscaled_here.discard(id(optimizer))
            _start(self._scaler, self._device)  # this rank may have scaled no loss yet, and hold only others' gradients
            original(optimizer)


def current_scale(scaler: Any, device: torch.device) -> Tensor:
    """A copy of the scale, which stays on the device."""
    _start(scaler, device)
    return _as_scalar(scaler._scale.to(device, copy=True))


def _as_scalar(value: Tensor) -> Tensor:
    """FSDP's scaler keeps its numbers in vectors of one."""
    return value.reshape(()) if value.dim() else value


def _start(scaler: Any, device: torch.device) -> None:
    if scaler._scale is None:
        scaler._lazy_init_scale_growth_tracker(device)


def plain_optimizer(optimizer: Any) -> Optimizer:
    """The optimizer inside a LightningOptimizer."""
    return optimizer._optimizer if hasattr(type(optimizer), "_to_lightning_optimizer") else optimizer  # type: ignore[no-any-return]


def skips_on_device(optimizer: Optimizer) -> bool:
    """Whether the optimizer is fused, and can skip an overflowed step without the host's knowing.

    Fused SGD can't in its first step: it would keep momentum buffers that it never filled.
    """
    with_momentum = (p for group in optimizer.param_groups if group.get("momentum") for p in group["params"])
    fused = getattr(optimizer, "_step_supports_amp_scaling", False)
    return fused and all(parameter.grad is None or parameter in optimizer.state for parameter in with_momentum)
