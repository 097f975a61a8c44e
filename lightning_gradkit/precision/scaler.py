"""A GradScaler with a floor, a ceiling and hysteresis, which any number of optimizers can share."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.ops.gradients import scale_all_
from lightning_gradkit.ops.tensors import as_real, as_stored, is_dtensor, local, main_device
from lightning_gradkit.trainer.scaling import plain_optimizer
from lightning_gradkit.utils.devices import to_device


class LossScaler(GradScaler):
    """It knows which gradients are still scaled, so none is unscaled twice or by the wrong scale.

    The scale moves in `settle`, not in `update`, so that all optimizers of one backward pass see the
    same scale, and one overflow halves it once. Nothing here reads the device.
    """

    def __init__(
        self, init_scale: float, min_scale: float, max_scale: float, growth_interval: int, hysteresis: int
    ) -> None:
        super().__init__("cpu", init_scale=init_scale, growth_interval=growth_interval)
        self.min_scale, self.max_scale, self.hysteresis = min_scale, max_scale, hysteresis
        self.strikes: Tensor | int = 0
        self._found: Tensor | None = None
        self._unscaled: set[int] = set()
        self._all_unscaled = True
        # What `unscaled_grad` has given out, with each one's count of writes.
        self._given = WeakIdKeyDictionary()
        # The plugin's preparation for a backward pass. It hangs here, since a module may call `scale` itself.
        self.before_scale: Callable[[], None] | None = None

    def scale(self, outputs: Any) -> Any:
        if self.before_scale is not None:
            self.before_scale()
        return super().scale(outputs)

    def use_device(self, device: torch.device) -> None:
        self._device = device.type
        if self._scale is not None and self._growth_tracker is not None:
            self._scale, self._growth_tracker = self._scale.to(device), self._growth_tracker.to(device)

    def expect_scaled(self) -> None:
        """From here on, take every gradient for a scaled one."""
        self._unscaled.clear()
        self._all_unscaled = False

    def is_true(self, parameter: Tensor) -> bool:
        """Whether its gradient is free of the scale."""
        return self._all_unscaled or id(parameter) in self._unscaled

    def note_true(self, gradients: Iterable[Tensor | None]) -> None:
        """These are free of the scale, and may be assigned to `.grad` at any time."""
        self._given.update((each, each._version) for each in gradients if each is not None)

    def find_assigned(self, parameters: list[Tensor]) -> None:
        for parameter in parameters if self._given else ():
            if (gradient := parameter.grad) is not None and self._given.pop(gradient, None) == gradient._version:
                self._unscaled.add(id(parameter))

    def before_backward(
        self, parameters: list[Tensor], widen: Callable[[list[Tensor]], None], takes_part: Callable[[Tensor], bool]
    ) -> None:
        """Scale again the true gradients that the coming pass adds to."""
        self.find_assigned(parameters)
        self.settle(parameters, widen)
        if not self._all_unscaled and not self._unscaled:
            return
        true = list(filter(self.is_true, parameters))
        gradients = [p.grad for p in true if takes_part(p)]
        with torch.no_grad():
            scale_all_(gradients, self._init_scale if self._scale is None else self._scale)
        self.expect_scaled()
        self._unscaled.update(id(p) for p in true if not takes_part(p))
        self._per_optimizer_states.clear()

    def unscale_(self, optimizer: Optimizer) -> None:
        """Unscale what is still scaled, and look for overflow in all of the optimizer's gradients."""
        optimizer = plain_optimizer(optimizer)
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is not OptState.UNSCALED:
            state.update(found_inf_per_device=self._unscale(parameters_of(optimizer)), stage=OptState.UNSCALED)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Note the step's finding for `settle`."""
        if new_scale is not None:
            self.load_state_dict({**self.state_dict(), "scale": float(new_scale)})
        for key, state in list(self._per_optimizer_states.items()):
            # Another optimizer may be unscaled and clipped, and have its step still to come.
            if state["stage"] is OptState.STEPPED and self._scale is not None:
                for flag in self._per_optimizer_states.pop(key)["found_inf_per_device"].values():
                    found = to_device(local(flag), self._scale.device)
                    self._found = found if self._found is None else self._found + found

    @torch.no_grad()
    def settle(self, parameters: list[Tensor], widen: Callable[[list[Tensor]], None]) -> None:
        """Move the scale if a step has been taken, first unscaling the gradients that still carry the old one."""
        if self._found is None:
            return
        found, self._found = self._found, None
        self.unscale_the_rest(parameters, widen)
        scale, tracker = self._check_scale_growth_tracker("update")
        if self.hysteresis == 1:
            torch._amp_update_scale_(scale, tracker, found, 2.0, 0.5, self._growth_interval)
        else:
            self._update_with_hysteresis(scale, tracker, found > 0)
        scale.clamp_(self.min_scale, self.max_scale)

    @torch.no_grad()
    def unscale_the_rest(self, parameters: list[Tensor], widen: Callable[[list[Tensor]], None]) -> None:
        if not self._all_unscaled:
            if waiting := [p for p in parameters if id(p) not in self._unscaled and p.grad is not None]:
                widen(waiting)
                self._unscale(waiting)
            self._all_unscaled = True

    def _update_with_hysteresis(self, scale: Tensor, tracker: Tensor, overflow: Tensor) -> None:
        """From the `hysteresis`-th overflow since the scale last grew, each one halves it."""
        strikes = overflow.int() + (
            to_device(self.strikes, scale.device) if isinstance(self.strikes, Tensor) else self.strikes
        )
        tracker.copy_(torch.where(overflow, 0, tracker + 1))
        grows = tracker >= self._growth_interval
        scale.mul_(torch.where(grows, 2.0, torch.where(overflow & (strikes >= self.hysteresis), 0.5, 1.0)))
        tracker.mul_(~grows)
        self.strikes = torch.where(grows, 0, strikes.clamp(max=self.hysteresis))

    def _unscale(self, parameters: list[Tensor]) -> dict[torch.device, Tensor]:
        if self._scale is None:
            self._lazy_init_scale_growth_tracker(main_device(parameters) if parameters else torch.device(self._device))
        assert self._scale is not None
        scaled = [] if self._all_unscaled else [p for p in parameters if id(p) not in self._unscaled]
        inverse = self._scale.reciprocal()
        flags = self._check(scaled, inverse)
        if len(scaled) < len(parameters):
            true = list(filter(self.is_true, parameters))
            for device, flag in self._check(true, torch.ones_like(inverse)).items():
                flags[device] = flags[device] + flag if device in flags else flag
        self._unscaled.update(map(id, scaled))
        return flags or {self._scale.device: torch.zeros_like(self._scale)}

    def _check(self, parameters: Iterable[Tensor], inverse: Tensor) -> dict[torch.device, Tensor]:
        """torch's own method would not wait for the scale to reach the host, and would mix meshes."""
        places: dict[tuple[torch.device, torch.dtype, Any], list[Tensor]] = {}
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                mesh = gradient.device_mesh if is_dtensor(gradient) else None  # type: ignore[attr-defined]
                values = gradient._values() if gradient.is_sparse else gradient
                values = as_real(as_stored(values))
                places.setdefault((values.device, values.dtype, mesh), []).append(values)
        if any(dtype is torch.float16 for _, dtype, _ in places):
            raise ValueError(
                "Attempting to unscale FP16 gradients. Under '16-mixed' the trained weights must be fp32: call "
                "`float()` on them, or use '16-true', which keeps fp32 masters."
            )
        flags: dict[torch.device, Tensor] = {}
        with torch.no_grad():
            for (device, _, _), gradients in places.items():
                near = to_device(inverse, device)
                if device not in flags:
                    flags[device] = torch.zeros_like(near)
                torch._amp_foreach_non_finite_check_and_unscale_(gradients, flags[device], near)
        return flags

    def __getstate__(self) -> dict[str, Any]:
        """A copy that is made in mid-step, as for a loader's workers, leaves that step's findings behind."""
        findings = self._per_optimizer_states
        self._per_optimizer_states = defaultdict(findings.default_factory)  # type: ignore[attr-defined]
        try:
            return {name: value for name, value in super().__getstate__().items() if name != "_given"}
        finally:
            self._per_optimizer_states = findings

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _given=WeakIdKeyDictionary())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the scale and its progress. The settings stay those of this run."""
        scale = min(max(float(state_dict["scale"]), self.min_scale), self.max_scale)
        tracker = min(state_dict["_growth_tracker"], self._growth_interval - 1)
        super().load_state_dict({**self.state_dict(), "scale": scale, "_growth_tracker": tracker})
        self._found = None
