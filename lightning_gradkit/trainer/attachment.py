"""The pack's hold on a Trainer, from `setup` to the end of one `fit`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning.pytorch import Trainer

from lightning_gradkit.core.engine import Engine
from lightning_gradkit.core.state import CHECKPOINT_KEY, RunState
from lightning_gradkit.distributed.network_threads import let_workers_finish
from lightning_gradkit.trainer.deepspeed.run import start_run as start_deepspeed_run
from lightning_gradkit.trainer.deepspeed.support import is_deepspeed
from lightning_gradkit.trainer.exception_checkpoints import ExceptionCheckpoints
from lightning_gradkit.trainer.internals import callbacks_of, close_on_exception
from lightning_gradkit.trainer.latecomers import follow_wrapping
from lightning_gradkit.trainer.piece import InUseError, Piece
from lightning_gradkit.trainer.requeue import defer_requeue
from lightning_gradkit.trainer.run import start_run
from lightning_gradkit.trainer.seams import check_seams, wrap_seam
from lightning_gradkit.utils.patches import Patches

_ATTRIBUTE = "_gradkit_attachment"


def attach(trainer: Trainer) -> "Attachment":
    """The first piece to ask builds the attachment for all, so their order is of no account."""
    if vars(trainer).get(_ATTRIBUTE) is None:
        candidates = [*callbacks_of(trainer), trainer.precision_plugin]
        listed = list({id(piece): piece for piece in candidates if isinstance(piece, Piece)}.values())
        return Attachment(trainer, listed)
    attachment: Attachment = vars(trainer)[_ATTRIBUTE]
    return attachment


def detach(trainer: Trainer) -> None:
    """By the Trainer and not by the piece, which may be back with the `fit` that had lent it."""
    if (attachment := vars(trainer).get(_ATTRIBUTE)) is not None:
        attachment.close()


class Attachment:
    """Starts an engine for each run of the fit loop. There is one run, and one more for each trial of the Tuner.

    Attributes:
        patches: Undone when `fit` ends, in whatever way.
    """

    def __init__(self, trainer: Trainer, listed: Sequence[Piece]) -> None:
        check_seams(trainer)
        members = [(member, piece) for piece in listed for member in piece._members(trainer, listed)]
        self._listed_as = {id(member): id(piece) for member, piece in members}
        pieces = sorted((member for member, _ in members), key=lambda piece: piece._order())
        self._trainer, self._pieces = trainer, pieces
        self._thread = threading.current_thread()
        self._engine: Engine | None = None
        self._failed: Engine | None = None
        self.patches, self._run_patches = Patches(), Patches()
        try:
            self._attach()
        except BaseException:
            self.close()
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the Trainer or of a piece, such as a worker process gets, is not attached."""
        return type(None), ()

    def flush(self) -> None:
        if self._engine is not None:
            self._engine.flush()

    def load_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        for piece in self._pieces:
            piece._check_checkpoint(checkpoint)
        self._state.load_state_dict(checkpoint.get(CHECKPOINT_KEY, RunState().state_dict()))

    def holds(self, piece: Piece, *, against: Trainer) -> bool:
        is_running = self._trainer is not against and self._trainer.state.status == "running"
        return is_running and any(each is piece for each in self._pieces)

    def close(self) -> None:
        """Undo every patch and hook."""
        self._stop_engine()
        self.patches.close()

    def _attach(self) -> None:
        trainer, patches = self._trainer, self.patches
        patches.set(trainer, _ATTRIBUTE, self)
        if trainer.world_size > 1:
            patches.callback(let_workers_finish)
        for piece in self._pieces:
            if isinstance(other := piece._attachment, Attachment) and other.holds(piece, against=trainer):
                if other._thread is not self._thread:
                    raise InUseError.of(piece)
                piece._lend(patches)
        # A second `fit` of the same Trainer goes on as it was.
        earlier = (piece._run_state for piece in self._pieces if piece._run_state is not None and trainer.global_step)
        self._state: RunState = next(earlier, None) or RunState()
        for piece in self._pieces:
            piece._join(self, self._state)
            patches.callback(piece._leave)
        for piece in self._pieces:
            piece._prepare(trainer, self._pieces, patches)
        wrap_seam(patches, trainer, "fit", self._run_fit_loop)
        wrap_seam(patches, trainer, "train_start", self._train_start)
        wrap_seam(patches, trainer, "epoch", self._epoch)
        wrap_seam(patches, trainer, "checkpoint", self._dump_checkpoint)
        patches.wrap(trainer, "save_checkpoint", self._save_checkpoint)
        defer_requeue(trainer, patches)
        follow_wrapping(trainer, patches)
        close_on_exception(trainer, self.close, patches)
        ExceptionCheckpoints(trainer, self.close, self._has_bad_weights, patches)

    def _has_bad_weights(self) -> bool:
        return self._failed is not None and self._failed.has_bad_weights()

    def _save_checkpoint(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        if self._engine is not None:
            self._engine.before_save()
        return original(*args, **kwargs)

    def _before_checkpoint(self) -> None:
        if self._engine is not None:
            self._engine.before_checkpoint()

    def _dump_checkpoint(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        """No callback hears of a checkpoint that holds only the weights."""
        self._before_checkpoint()
        return original(*args, **kwargs)

    def _run_fit_loop(self, original: Callable[[], None]) -> None:
        self._before_checkpoint()  # the Tuner may run a trial in the middle of a run
        self._stop_engine()
        try:
            original()
        except BaseException as error:
            self._end_run(error)
            raise
        self._end_run(None)

    def _train_start(self, original: Callable[[], None]) -> None:
        """The engine starts after `on_train_start`, which may change the model, or earlier for a step taken there."""

        def early_step(_: object, *args: Any, **kwargs: Any) -> object:
            waiting.close()
            self._start_engine()
            return self._trainer.precision_plugin.optimizer_step(*args, **kwargs)

        with Patches() as waiting:
            wrap_seam(waiting, self._trainer, "optimizer_step", early_step)
            original()
        self._start_engine()

    def _epoch(self, original: Callable[[], None]) -> None:
        engine = self._engine or self._start_engine()
        original()
        engine.end_epoch()

    def _start_engine(self) -> Engine:
        self.flush()
        self._stop_engine()
        # The Tuner takes the callbacks away for its trials.
        present = set(map(id, callbacks_of(self._trainer)))
        pieces = [piece for piece in self._pieces if piece._shapes_gradient or self._listed_as[id(piece)] in present]
        start = start_deepspeed_run if is_deepspeed(self._trainer.strategy) else start_run
        self._state.lose_open_batches()
        self._engine = start(self._trainer, pieces, self._state, self._run_patches)
        return self._engine

    def _end_run(self, error: BaseException | None) -> None:
        self._failed = None if error is None else self._engine
        try:
            if self._engine is not None:
                self._engine.end_run(error)
        finally:
            self._stop_engine()

    def _stop_engine(self) -> None:
        self._engine = None
        self._run_patches.close()
