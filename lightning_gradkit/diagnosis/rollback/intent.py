"""Changes that raise the loss on purpose, and so are no damage to undo."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gradkit.model.training_state import BUFFERS, model_tensors
from lightning_gradkit.ops.tensors import HALF_DTYPES

# After a warm restart, finite losses are not judged for this many steps.
SETTLING_STEPS = 32
# A gentle rise is undone this often from one snapshot.
MOST_TRIES = 2
_SWITCH_DTYPES = {
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.float32,
    torch.float64,
    *HALF_DTYPES,
}


class WarmRestarts:
    """A schedule that sets the rate back up, by a jump, to about what the run has had, and at most its base rate.

    Attributes:
        highest: For each group with a scheduler, its highest rate so far.
    """

    def __init__(self, highest: Sequence[float] = ()) -> None:
        self.highest = list(highest)
        self._rates: list[float] = []
        self._until = -1

    def observe(self, optimizers: Sequence[Optimizer], step: int) -> None:
        groups = [group for optimizer in optimizers for group in optimizer.param_groups if "initial_lr" in group]
        # Reading a rate that is a tensor would wait for its device.
        groups = [group for group in groups if not isinstance(group["lr"], Tensor)]
        rates = [float(group["lr"]) for group in groups]
        columns = zip(rates, self._rates, self.highest, (group["initial_lr"] for group in groups), strict=False)
        if any(0 < 2 * old < new <= min(2 * most, first) for new, old, most, first in columns):
            self._until = step + SETTLING_STEPS
        self._rates, self.highest = rates, list(map(max, zip_longest(rates, self.highest, fillvalue=0.0)))

    def is_settling(self, step: int) -> bool:
        return step <= self._until


class OwnCourse:
    """A gentle rise that comes back whenever the run starts again from its beginning.

    The loss then follows the model's own state: a queue that fills, a target network, the distance from a reference.

    Attributes:
        rises: Whether that has been seen. No later rise that is gentle counts as damage.
    """

    def __init__(self, *, rises: bool = False) -> None:
        self.rises = rises
        self._tries: list[int] = []

    def explains(self, snapshot_step: int, *, is_untrained: bool) -> bool:
        """Call it for each gentle rise that this snapshot would undo. A trained one has something to lose."""
        self.rises |= is_untrained and self._tries.count(snapshot_step) >= MOST_TRIES
        self._tries = [*self._tries[-MOST_TRIES:], snapshot_step]
        return self.rises


def flipped_switches(model: nn.Module, saved: Mapping[str, Tensor]) -> list[str]:
    """The buffers that have changed since, and hold only 0 and 1, as a mask or `fake_quant_enabled` does."""
    return [
        name
        for name, live in model_tensors(model).items()
        if name.startswith(BUFFERS) and (old := saved.get(name)) is not None and old.shape == live.shape
        if _is_switch(old) and _is_switch(now := live.cpu()) and not torch.equal(now, old)
    ]


def _is_switch(tensor: Tensor) -> bool:
    return (
        tensor.layout is torch.strided
        and tensor.dtype in _SWITCH_DTYPES
        and bool(((tensor == 0) | (tensor == 1)).all())
    )
