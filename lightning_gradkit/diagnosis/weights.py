"""Noticing that the weights themselves have gone bad."""

import math
from collections.abc import Mapping

from torch import Tensor, nn

from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.ops.norms import tensor_norms
from lightning_gradkit.ops.tensors import float_parts
from lightning_gradkit.trainer.backend import TrainerBackend
from lightning_gradkit.utils.messages import truncate_list


class WeightCheck:
    """Each look waits for the device, so a healthy step takes none.

    Weights that are not finite from the start don't count, nor do those that are added with inf: a table of
    transitions may hold -inf on purpose.
    """

    def __init__(self, backend: TrainerBackend, control: ControlGroup) -> None:
        self._parameters, self._device, self._control = backend.parameters, backend.device, control
        self._is_sharded = bool(backend.sharding)
        self._known = self._parameters.by_name
        self._from_the_start = set(self._norms_not_finite(self._known))
        self._last_update: tuple[int, str] | None = None
        self.has_stopped = False

    def before_update(self) -> None:
        """Look at the parameters that an optimizer has just been given."""
        known, self._known = self._known, self._parameters.by_name
        if known is not self._known:
            added = {name: parameter for name, parameter in self._known.items() if known.get(name) is not parameter}
            self._from_the_start |= {name for name, norm in self._norms_not_finite(added).items() if math.isinf(norm)}

    def note_update(self, step: int, optimizer: object) -> None:
        self._last_update = step, type(optimizer).__name__

    def damaged(self) -> list[str]:
        """The names of those that have turned NaN or inf. Under sharding, every rank must call this."""
        names = [name for name in self._not_finite() if name not in self._from_the_start]
        return self.on_any_rank(names) if self._is_sharded else names

    def are_to_blame(self) -> bool:
        """Whether one is damaged, or holds NaN, which is never on purpose. Every rank must call this."""
        found = self._not_finite().items()
        return self._control.any(any(math.isnan(norm) or name not in self._from_the_start for name, norm in found))

    def on_any_rank(self, names: list[str]) -> list[str]:
        return list(dict.fromkeys(name for each in self._control.gather(names) for name in each))

    def error(self, names: list[str]) -> RuntimeError:
        self.has_stopped = True
        cause = "No optimizer has stepped yet, so look for code that edits the weights."
        if self._last_update is not None:
            step, optimizer = self._last_update
            cause = (
                f"Every gradient that was applied was finite, so the fault is in {optimizer}'s update, at step {step} "
                "or shortly before, or in code that edits the weights. Check its learning rate, its `eps` and the "
                "precision of its state."
            )
        return RuntimeError(
            f"GradientGuard stops the run: NaN or inf has been written into {truncate_list(names)}. {cause} Restart "
            "from the last checkpoint, or add DivergenceRollback."
        )

    def _not_finite(self) -> dict[str, float]:
        return self._norms_not_finite({name: p for name, p in self._parameters.by_name.items() if p.requires_grad})

    def _norms_not_finite(self, parameters: Mapping[str, Tensor]) -> dict[str, float]:
        named = [
            (name, part)
            for name, parameter in parameters.items()
            if not nn.parameter.is_lazy(parameter)
            for part in float_parts(parameter)
        ]
        norms = tensor_norms([part for _, part in named], math.inf, self._device).tolist()
        return {name: norm for (name, _), norm in zip(named, norms, strict=True) if not math.isfinite(norm)}
