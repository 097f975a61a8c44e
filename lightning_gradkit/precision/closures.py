"""The closure that an optimizer gets in place of the user's, which has run before the masters came in."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.model.training_state import with_inner
from lightning_gradkit.precision.masters import MasterWeights
from lightning_gradkit.utils.messages import warn

# Looking for a move waits for the device, so only these first steps look. Some optimizers begin in their second.
TRIAL_STEPS = 3


class SpentClosures:
    """They give the loss, and notice an optimizer that expects the gradient at other weights."""

    def __init__(self, masters: MasterWeights, precision: str) -> None:
        self._masters, self._precision = masters, precision
        self._steps, self._has_warned = 0, False

    def of(self, optimizer: Optimizer, loss: object) -> Callable[[], object]:
        """For one step, with the masters in place."""
        # All of torch's but LBFGS call it once, and first.
        if type(optimizer).__module__.startswith("torch.optim") and not optimizer._optimizer_step_pre_hooks:
            return lambda: loss
        self._steps += 1
        stepped = [each for each in parameters_of(optimizer) if each.grad is not None]
        return partial(self._call, optimizer, loss, stepped, count())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call(self, optimizer: Optimizer, loss: object, stepped: list[Tensor], calls: Iterator[int]) -> object:
        is_first = next(calls) == 0
        has_cleared = any(each.grad is None for each in stepped)
        may_want_another = (has_cleared or not is_first) and not _has_several_parts(optimizer)
        if may_want_another and (has_cleared or self._masters.have_moved()):
            raise ValueError(self._message(optimizer, "and then asks for a new gradient, which it can't have"))
        if is_first and self._steps <= TRIAL_STEPS and not self._has_warned and self._masters.have_moved():
            self._has_warned = True
            warn(self._message(optimizer, "before it calls its closure, but gets the gradient from before that"))
        return loss

    def _message(self, optimizer: Optimizer, what: str) -> str:
        return (
            f"{type(optimizer).__name__} moves the weights {what} in {self._precision!r}. If its method needs that, as "
            "SAM's does, use the precision 'bf16-mixed' or '32-true'."
        )


def _has_several_parts(optimizer: Optimizer) -> bool:
    """Such a wrapper may hand the closure to each of its optimizers."""
    return sum(len(with_inner([each])) == 1 for each in with_inner([optimizer])) > 1
