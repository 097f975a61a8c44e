"""Finding the weights and optimizer moments that have turned NaN or inf."""

import math
from collections.abc import Mapping

from torch import Tensor, nn

from lightning_gradkit.model.training_state import reshard, with_inner
from lightning_gradkit.ops.norms import tensor_norms
from lightning_gradkit.ops.tensors import float_parts, main_device
from lightning_gradkit.trainer.context import RunContext


class Faults:
    """Each look waits for the device.

    Attributes:
        exempt: Those that were not finite at the start, and later additions that came with inf. That may be by design,
            as in the forbidden transitions of a CRF.
    """

    def __init__(self, context: RunContext) -> None:
        self._backend, self._control = context.backend, context.control
        self._seen: set[int] = set()
        self.exempt: set[str] = set()
        self.exempt |= set(self._not_finite())

    def here(self) -> str:
        """The first on this rank, or nothing."""
        return next((name for name in self._not_finite() if name not in self.exempt), "")

    def anywhere(self) -> str:
        """The first on any rank, or nothing. Every rank must call this."""
        fault = self.here()
        return next(filter(None, self._control.gather(fault))) if self._control.any(bool(fault)) else ""

    def _not_finite(self) -> list[str]:
        model = self._backend.model
        reshard(model)
        names: dict[Tensor, str] = {
            p: f"`{name}`" for name, p in model.named_parameters() if not nn.parameter.is_lazy(p)
        }
        added = {name for parameter, name in names.items() if id(parameter) not in self._seen}
        self._seen = set(map(id, names))
        named = [(name, parameter) for parameter, name in names.items()] + self._moments(names)
        values = [(name, part) for name, tensor in named for part in float_parts(tensor)]
        tensors = [tensor for _, tensor in values]
        norms = tensor_norms(tensors, math.inf, main_device(tensors)).tolist()
        found = [(name, norm) for (name, _), norm in zip(values, norms, strict=True) if not math.isfinite(norm)]
        self.exempt |= {name for name, norm in found if name in added and math.isinf(norm)}
        return [name for name, _ in found]

    def _moments(self, names: Mapping[Tensor, str]) -> list[tuple[str, Tensor]]:
        return [
            (f"the optimizer's `{key}` of {names[parameter]}", value)
            for optimizer in with_inner(self._backend.optimizers)
            for parameter, state in optimizer.state.items()
            if parameter in names and isinstance(state, Mapping)
            for key, value in state.items()
            if isinstance(value, Tensor) and value.shape == parameter.shape
        ]
