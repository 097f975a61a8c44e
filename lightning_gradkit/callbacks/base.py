"""What all the pack's callbacks share."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ClassVar

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_gradkit.core.stage import FailSafe, Stage
from lightning_gradkit.trainer import strategies
from lightning_gradkit.trainer.attachment import attach, detach
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.deepspeed.support import is_deepspeed, refuse_callback
from lightning_gradkit.trainer.internals import is_tuners_checkpoint
from lightning_gradkit.trainer.packages import Callback
from lightning_gradkit.trainer.piece import Piece
from lightning_gradkit.utils.patches import Patches

# Lightning's own are empty, so people override these without calling `super()`.
_VITAL_HOOKS = ("setup", "teardown", "on_save_checkpoint", "on_load_checkpoint")
_STEP_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)


class GradKitCallback(Piece, Callback):
    """Attaches to the Trainer for each `fit`, and does nothing in validate, test and predict."""

    # Whether the state is another run's, now and once the present `validate`, `test` or `predict` has ended.
    _used = _used_after_evaluation = False
    # The name under which `GradKit` stores the state of a piece of this kind.
    _bundled_as: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in _VITAL_HOOKS:
            nearest = next(base for base in cls.__mro__ if base.__module__.startswith("lightning_gradkit."))
            ours, theirs = getattr(nearest, name), getattr(cls, name)
            is_users = not getattr(theirs, "__module__", "").startswith("lightning_gradkit.")
            if is_users and not hasattr(theirs, "_runs_ours_first"):
                setattr(cls, name, _both(ours, theirs))

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._refuse_strategy(trainer)
            self._hide_empty_hooks(attach(trainer).patches)
            # A checkpoint is loaded after this, and a second `fit` of the same Trainer goes on as it was.
            if (self._used or self._used_after_evaluation) and not trainer.global_step:
                self._forget_run()
            self._used = self._used_after_evaluation = False

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            detach(trainer)
        elif self._used_after_evaluation:
            self._used, self._used_after_evaluation = True, False

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._save_run_state(checkpoint)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":  # Lightning loads the state, though it only evaluates
            self._note_evaluated(checkpoint, is_own=is_tuners_checkpoint(trainer))
        self._load_run_state(checkpoint)

    def __getstate__(self) -> dict[str, Any]:
        # Lightning lends each callback the module's `log` methods, which would drag the module along.
        lent = {"log", "log_dict", *(name for name in _STEP_HOOKS if getattr(self, name) is None)}
        return {name: value for name, value in vars(self).items() if name not in lent}

    def _hide_empty_hooks(self, patches: Patches) -> None:
        """Lightning sets up its profiler for each hook of each callback, but passes over a hook that is None."""
        for name in _STEP_HOOKS:
            if getattr(getattr(self, name), "__func__", None) is getattr(Callback, name):
                patches.set(self, name, None)

    def _refuse_strategy(self, trainer: Trainer) -> None:
        """Raise a ValueError that names the remedy, if this callback can't work under the Trainer's strategy."""
        if is_deepspeed(trainer.strategy):
            refuse_callback(trainer, self)
            return
        strategies.refuse_foreign_engine(trainer.strategy, type(self).__name__)
        strategies.refuse_manual_flat_sharding(trainer.strategy, type(self).__name__)

    def _check_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        if state := self._state_in(checkpoint):
            self._check_state(state)

    def _load_run_state(self, checkpoint: Mapping[str, Any]) -> None:
        """A run may be resumed with this piece listed where it was part of `GradKit`, or the other way round."""
        super()._load_run_state(checkpoint)
        if self._bundled_as and (state := self._state_in(checkpoint)):
            self.load_state_dict(state)

    def _note_evaluated(self, checkpoint: Mapping[str, Any], *, is_own: bool) -> None:
        self._used_after_evaluation |= self._used or (not is_own and bool(self._state_in(checkpoint)))

    def _state_in(self, checkpoint: Mapping[str, Any]) -> Any:
        states = checkpoint.get("callbacks", {})
        bundle = states.get("GradKit")
        return states.get(self.state_key) or (bundle.get(self._bundled_as) if isinstance(bundle, dict) else None)

    def _check_state(self, state: Mapping[str, Any]) -> None:
        """Raise a ValueError that names the key at fault, if `load_state_dict` could not take the state whole."""

    def _lend(self, patches: Patches) -> None:
        before = dict(vars(self))
        self._forget_run()
        self._attachment = self._run_state = None
        set_aside = {name: value for name, value in before.items() if vars(self)[name] is not value}
        patches.callback(vars(self).update, set_aside, _used=False)

    def _leave(self) -> None:
        super()._leave()
        self._used = True

    def _forget_run(self) -> None:
        """Drop what was learned in an earlier run, because the callback now serves a new one.

        Attributes get new objects, since `_lend` keeps the old ones.
        """


class Watcher(GradKitCallback):
    """A callback that changes nothing in a run, and whose failure does not end one."""

    _modifies_training = False

    def _build_stage(self, context: RunContext) -> Stage:
        return FailSafe(self._watch(context), type(self).__name__, sharded=context.backend.sharding is not None)

    def _watch(self, context: RunContext) -> Stage:
        raise NotImplementedError


def refuse_several(pieces: Sequence[Piece], kind: type[Piece]) -> None:
    alike = [type(piece).__name__ for piece in pieces if isinstance(piece, kind)]
    if len(alike) > 1:
        raise ValueError(
            f"A run takes one {kind.__name__}, but this one has {' and '.join(alike)}. Remove all but one."
        )


def _both(ours: Callable[..., None], theirs: Callable[..., None]) -> Callable[..., None]:
    """Each of ours can be called twice to no effect, as it is when the override does call `super()`."""

    @wraps(theirs)
    def hook(*args: object, **kwargs: object) -> None:
        ours(*args, **kwargs)
        theirs(*args, **kwargs)

    hook._runs_ours_first = True  # type: ignore[attr-defined]
    return hook
