"""Bringing all ranks to the same gradient after a micro-batch that went differently on each."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

from lightning_gradkit.distributed.control import ControlGroup


class RankStatus(NamedTuple):
    """How a micro-batch went on one rank. Summed over ranks, each flag becomes a number of ranks.

    Attributes:
        dropped: It added no gradient.
        failed: It was dropped for lack of memory.
        has_event: Memory ran out, whether or not a retry made up for it.
        split: It ran in chunks.
        spoils_window: Part of its gradient has reached the other ranks, and the rest never will.
        needs_second_reduce: It completed its gradient after the ranks had averaged theirs.
        stuck: The ranks' averaging was left unfinished.
        saw_collective: It came to a collective of the user's own, which plain DDP is not prepared for.
        raised: NaN made its `training_step` raise, so that it has logged less than on other ranks.
        count: The weight of the window's micro-batches so far.
        items: Their size, as it is logged.
        batches: Their number.
    """

    dropped: float = 0
    failed: float = 0
    has_event: float = 0
    split: float = 0
    spoils_window: float = 0
    needs_second_reduce: float = 0
    stuck: float = 0
    saw_collective: float = 0
    raised: float = 0
    count: float = 0  # type: ignore[assignment]
    items: float = 0
    batches: float = 0


class Action(Enum):
    PROCEED = auto()
    REDUCE_AGAIN = auto()
    DISCARD_WINDOW = auto()


class Agreement(NamedTuple):
    """What all ranks know after a micro-batch."""

    action: Action
    totals: RankStatus


def choose_action(totals: RankStatus) -> Action:
    if totals.stuck or totals.spoils_window:
        return Action.DISCARD_WINDOW
    return Action.REDUCE_AGAIN if totals.needs_second_reduce else Action.PROCEED


class GradSync:
    """For one process, or a strategy that reduces gradients with no help. Subclasses steer a reducer.

    A *synced* pass goes through the strategy's wrapper, with the other ranks. There is one in each
    micro-batch. Any further passes of that micro-batch run on this rank alone.

    Args:
        control: The ranks that exchange their status.
        needs_backward: What makes the other ranks wait for this rank's real backward pass, if anything.

    Attributes:
        has_reduced: Whether this rank has taken part in the micro-batch's reduction.
        is_stuck: Whether that reduction could not be completed.
    """

    # Whether a failed backward pass may have handed gradients to other ranks.
    sends_early = False

    def __init__(self, control: ControlGroup, needs_backward: str | None = None) -> None:
        self._control = control
        self.world_size = control.size
        self.needs_backward = needs_backward
        self.has_reduced = self.is_stuck = False

    def begin(self, on_forward: Callable[[], None]) -> None:
        """Start a micro-batch. `on_forward` is called once the ranks have shared their buffers."""
        on_forward()

    def alone(self) -> AbstractContextManager[None]:
        """The context for a forward pass that no other rank takes part in."""
        return nullcontext()

    def joint_passes(self) -> AbstractContextManager[None]:
        """The context for passes that all ranks run in lockstep, and may all abandon."""
        return nullcontext()

    def skip_forward(self) -> None:
        """Do this rank's part of the synced forward pass, with no data."""

    def end_forward(self) -> None:
        """The synced forward pass is over, whether or not it completed."""

    def before_backward(self, loss: Tensor) -> None:
        """The synced backward pass is about to begin."""

    def after_backward(self) -> None:
        """The synced backward pass has completed."""

    def abort(self, cause: BaseException) -> AbstractContextManager[None]:
        """Release the ranks that wait for a failed synced pass. The caller frees memory inside the block."""
        return nullcontext()

    def forget_gradients(self) -> None:
        """All gradients have been set to None."""

    def reconcile(self, status: RankStatus, known: Sequence[RankStatus]) -> Agreement:
        """Exchange statuses unless they are `known`, and finish any reduction they call for. All ranks call this."""
        assert not known or known[self._control.rank] == status
        totals = status
        if self._control.size > 1:
            totals = RankStatus(*map(sum, zip(*(known or self._control.table(status)), strict=True)))
        return Agreement(choose_action(totals), totals)
