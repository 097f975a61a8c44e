"""Turning what NaN or inf has caused in `training_step`, an error or a constant loss, into a bad step."""

import math
import re
import traceback
from collections.abc import Callable, Iterable

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_gradkit.batches.trees import tensors_in
from lightning_gradkit.batches.weighing import ERROR_KEY
from lightning_gradkit.distributed.exchange import collectives_issued
from lightning_gradkit.ops.losses import replaces_nan, returned_loss
from lightning_gradkit.ops.tensors import stored_values
from lightning_gradkit.trainer import strategies
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.internals import overriders
from lightning_gradkit.trainer.seams import wrap_own_step

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_gradkit")
_KINDS = (ValueError, RuntimeError, AssertionError)
# The checks of torch, torchmetrics, SciPy, torchdiffeq and transformers. One of the user's own still ends the run.
_MESSAGES = re.compile(
    r"but found invalid values"
    r"|probability tensor contains either|invalid multinomial distribution"
    r"|all elements of (input|target) should be between 0 and 1|Expected p_in >= 0|normal expects .*std >= 0"
    r"|linalg\.\w+: The (algorithm failed to converge|factorization could not be completed)"
    r"|Encountered `nan` values in tensor|matrix contains invalid numeric entries|cost matrix is infeasible"
    r"|underflow in dt|non-finite values in state|boxes\d must be in"
)


def is_numeric_error(error: BaseException) -> bool:
    """Whether a library has refused some values, and there is NaN or inf among those that it was working on."""
    if not isinstance(error, _KINDS) or not _MESSAGES.search(str(error)):
        return False
    if re.search(r"\bnan\b.*\]", str(error), re.DOTALL) or "invalid numeric entries" in str(error):
        return True
    values = (value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values())
    return _any_not_finite(values)


def _any_not_finite(values: Iterable[object]) -> bool:
    tensors = (value for value in values if isinstance(value, Tensor) and value.is_floating_point())
    return any(not tensor.is_nested and not stored_values(tensor.detach()).isfinite().all() for tensor in tensors)


class NumericErrors:
    """Gives such a batch a loss of NaN that reaches every parameter, so that all ranks go on alike.

    That takes passes without collectives, since the other ranks would wait in those that this one leaves out.
    `can_heal` is asked for each such error.

    Attributes:
        latest: What `training_step` did in the latest such batch.
    """

    def __init__(self, context: RunContext, can_heal: Callable[[], bool] = lambda: True) -> None:
        trainer, backend = context.trainer, context.backend
        self._trainer, self._interruptions, self._can_heal = trainer, backend.interruptions, can_heal
        self.latest: str | None = None
        # None until a pass has come through.
        self._makes_collectives: bool | None = None if trainer.world_size > 1 else False
        self._has_had_graph = False
        self._needs_graph = not _may_take_constant(trainer)
        strategy = trainer.strategy
        # Other ranks may be waiting inside the forward pass, and a manual step may be half taken.
        if strategies.why_backward_is_needed(strategy) or not trainer.lightning_module.automatic_optimization:
            return
        backend.interruptions.watch()
        wrap_own_step(context.patches, trainer, self._catch)
        context.patches.wrap(backend, "step_chunk", self._catch)

    def forget(self) -> None:
        self.latest = None

    def _catch(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        if not self._trainer.training or self._makes_collectives:
            return original(*args, **kwargs)
        before = self._collectives()
        try:
            output = original(*args, **kwargs)
        except _KINDS as error:
            is_alone = self._makes_collectives is not None and self._collectives() == before
            if not (is_alone and is_numeric_error(error) and self._can_heal()):
                raise
            self.latest = f"raised {summary(error)}"
            self._interruptions.tidy_up()
        else:
            if output is not None:
                self._makes_collectives = self._collectives() != before
            if self._makes_collectives or not self._has_lost_graph(returned_loss(output), (args, kwargs)):
                return output
            self.latest = "returned a loss that has no graph, as some libraries do in place of NaN"
        parameters = [p for p in self._trainer.lightning_module.parameters() if p.requires_grad]
        total = torch.stack([p.sum().real.float().to(parameters[0].device) for p in parameters]).sum()
        return {"loss": total * math.nan, ERROR_KEY: self.latest}

    def _has_lost_graph(self, loss: object, given: object) -> bool:
        """A loss that never had one is a mistake, such as a `detach()`, which torch's own error tells best."""
        if not self._needs_graph:
            return False
        if not replaces_nan(loss):
            self._has_had_graph |= isinstance(loss, Tensor) and loss.requires_grad
            return False
        is_news = self._has_had_graph or _any_not_finite(tensor for _, tensor in tensors_in(given))
        return is_news and self._can_heal()

    def _collectives(self) -> float:
        return collectives_issued() if self._trainer.world_size > 1 else 0


def _may_take_constant(trainer: Trainer) -> bool:
    """Whether code of the user's own comes between the loss and its backward pass."""
    methods = (type(each).backward for each in (trainer.strategy, trainer.precision_plugin))
    is_foreign = any(method.__module__.partition(".")[0] not in _PACKAGES for method in methods)
    return is_foreign or any(overriders(trainer, hook) for hook in ("backward", "on_before_backward"))


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).splitlines()[0][:200].rstrip(':.')}"
