"""A *piece* is one of the callbacks, or the precision plugin. This is what they have in common."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_gradkit.core.assembly import Plan
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.core.state import CHECKPOINT_KEY, RunState
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.utils.patches import Patches


class Attached(Protocol):
    """The pack's hold on a Trainer, as a piece sees it."""

    def flush(self) -> None: ...

    def load_checkpoint(self, checkpoint: Mapping[str, Any]) -> None: ...

    def holds(self, piece: "Piece", *, against: Trainer) -> bool:
        """Whether the piece serves a running `fit` of a Trainer other than this one."""

    def close(self) -> None: ...


class InUseError(ValueError):
    """Two Trainers want the same piece at once."""

    @classmethod
    def of(cls, piece: "Piece") -> "InUseError":
        return cls(
            f"This {type(piece).__name__} is in use by another Trainer's `fit`, and can serve only one at a time. "
            "Give each Trainer its own callbacks and plugins."
        )


class Piece:
    """Holds the user's arguments and what a checkpoint keeps. All that belongs to one run is in its stage.

    These methods are internal: users call and override none of them. They are in the order of their calls.
    """

    # A run without such a piece is bit-identical to a run without the pack.
    _modifies_training: ClassVar[bool] = True
    # Whether the piece shapes the gradient, and so takes part in the Tuner's trial runs.
    _shapes_gradient: ClassVar[bool] = False
    _needs_timer: ClassVar[bool] = False

    _attachment: Attached | None = None
    _run_state: RunState | None = None

    def _members(self, trainer: Trainer, listed: Sequence["Piece"]) -> Sequence["Piece"]:
        """The pieces that this one stands for in a `fit`, given all that the user has listed."""
        return [self]

    def _order(self) -> tuple[int, str]:
        """Pieces are sorted by this, so that their order in the user's list does not matter."""
        return 0, type(self).__name__

    def _lend(self, patches: Patches) -> None:
        """Serve a `fit` that runs inside the present one, until `patches` closes."""
        raise InUseError.of(self)

    def _join(self, attachment: Attached, state: RunState) -> None:
        self._attachment, self._run_state = attachment, state

    def _prepare(self, trainer: Trainer, pieces: Sequence["Piece"], patches: Patches) -> None:
        """`fit` is being set up, and the model is not wrapped yet. Refuse what can't work."""

    def _check_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Raise a ValueError if this piece's part of a checkpoint is damaged. Nothing has been loaded yet."""

    def _request(self, plan: Plan, trainer: Trainer) -> Plan:
        """The plan, with what this piece asks of the engine itself."""
        return plan

    def _master_weights(self) -> Callable[[Tensor], Tensor] | None:
        """What gives the tensor that the optimizer updates, if that is not the parameter itself."""
        return None

    def _build_stage(self, context: RunContext) -> Stage:
        return Stage()

    def _leave(self) -> None:
        self._attachment = None

    @property
    def last_step_applied(self) -> bool | None:
        """Whether the latest optimizer step changed the weights; None before the first one."""
        self._flush()
        return None if self._run_state is None else self._run_state.stats.last_applied

    def _flush(self) -> None:
        if self._attachment is not None:
            self._attachment.flush()

    def _save_run_state(self, checkpoint: dict[str, Any]) -> None:
        if self._run_state is not None:
            checkpoint[CHECKPOINT_KEY] = self._run_state.state_dict()

    def _load_run_state(self, checkpoint: Mapping[str, Any]) -> None:
        if self._attachment is not None:
            self._attachment.load_checkpoint(checkpoint)
