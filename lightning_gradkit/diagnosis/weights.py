"""Noticing that the weights themselves have gone bad."""

import math

from lightning.pytorch import Trainer
from torch import nn

from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.ops.norms import tensor_norms
from lightning_gradkit.ops.tensors import stored_values
from lightning_gradkit.trainer.backend import TrainerBackend
from lightning_gradkit.trainer.exception_checkpoints import savers_on_exception, withhold
from lightning_gradkit.utils.messages import log, truncate_list


class WeightCheck:
    """Each look waits for the device, so a healthy step takes none.

    Weights that are not finite from the start don't count: a table of transitions may hold -inf on purpose.
    """

    def __init__(self, backend: TrainerBackend, control: ControlGroup) -> None:
        self._parameters, self._device, self._control = backend.parameters, backend.device, control
        self._is_sharded = bool(backend.sharding)
        self._from_the_start = set(self._not_finite())
        self._last_update: tuple[int, str] | None = None
        self._has_stopped = False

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

    def spare_checkpoints(self, trainer: Trainer, error: BaseException) -> None:
        """One that is saved for the error would put NaN in the place of `last.ckpt`. The other ranks may be gone."""
        savers = savers_on_exception(trainer)
        if savers and (self._has_stopped or (not self._is_sharded and self.damaged())):
            for saver in savers:
                withhold(saver, error)
            log.warning("GradientGuard lets no checkpoint be saved for this error, since a weight holds NaN or inf.")

    def error(self, names: list[str]) -> RuntimeError:
        self._has_stopped = True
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
        named = {
            name: stored_values(p.detach())
            for name, p in self._parameters.by_name.items()
            if p.requires_grad and not nn.parameter.is_lazy(p) and not p.is_meta and p.element_size() > 1
        }
        norms = tensor_norms(list(named.values()), math.inf, self._device).tolist()
        return {name: norm for name, norm in zip(named, norms, strict=True) if not math.isfinite(norm)}
