"""The usual pieces as one callback."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_gradkit.callbacks.base import GradKitCallback
from lightning_gradkit.callbacks.evaluating import RecoversInEvaluation
from lightning_gradkit.callbacks.guard import GradientGuard
from lightning_gradkit.callbacks.histograms import GradientHistogramLogger
from lightning_gradkit.callbacks.oom import OOMSkip, OOMSplit
from lightning_gradkit.callbacks.report import GradientReport
from lightning_gradkit.callbacks.stats import GradientStatsLogger
from lightning_gradkit.core.assembly import Plan, Splitting
from lightning_gradkit.core.drops import MemoryLimit
from lightning_gradkit.core.schedule import AsFramework
from lightning_gradkit.distributed.control import NoGlooError
from lightning_gradkit.trainer.piece import Piece
from lightning_gradkit.trainer.wiring import gloo_ranks
from lightning_gradkit.utils.messages import warn
from lightning_gradkit.utils.patches import Patches
from lightning_gradkit.utils.versions import check_state, with_version

_STORED = ("GradientGuard", "GradientReport")


class GradKit(RecoversInEvaluation):
    """Histograms, statistics, the guard, out-of-memory splitting and the report, each with its defaults.

    A healthy run gets the weights that it would get without this callback. To change a piece's arguments,
    list that piece beside this callback, and it takes the place of the built-in one. A piece that can't
    work in the run is left out, with one warning.
    """

    def __init__(self) -> None:
        self._split = _Split()
        self._own: dict[str, GradKitCallback] = {
            "GradientHistogramLogger": GradientHistogramLogger(),
            "GradientStatsLogger": GradientStatsLogger(),
            "GradientGuard": GradientGuard(),
            "OOMSplit": self._split,
            "GradientReport": GradientReport(),
        }
        self._active: list[GradKitCallback] = []

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if all(_obstacle(piece, trainer) for piece in self._own.values()):
            self._members(trainer, [self])  # under such a strategy the pack stays out altogether
            return
        super().setup(trainer, pl_module, stage)
        for piece in self._active:
            piece.setup(trainer, pl_module, stage)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        for piece in self._own.values():
            piece.teardown(trainer, pl_module, stage)

    @override
    def state_dict(self) -> dict[str, Any]:
        stored = {name: self._own[name] for name in _STORED if self._own[name] in self._active}
        return with_version(**{name: piece.state_dict() for name, piece in stored.items()})

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_state(state_dict)
        for name in state_dict.keys() & _STORED:
            self._own[name].load_state_dict(state_dict[name])

    def _refuse_strategy(self, trainer: Trainer) -> None:
        """The pieces that can't work are left out."""

    def _begin(self, trainer: Trainer, step_name: str) -> None:
        with self._split.unless_without_gloo(trainer):
            if self._split.has_gloo:
                super()._begin(trainer, step_name)

    def _splitting(self) -> Splitting:
        return Splitting()

    @property
    def _precedence(self) -> int:
        return 0  # below any that the user lists

    @property
    def _memory_limit(self) -> MemoryLimit:
        return MemoryLimit("GradKit", OOMSplit().max_consecutive)

    def _save_run_state(self, checkpoint: dict[str, Any]) -> None:
        for piece in self._active:
            piece._save_run_state(checkpoint)

    def _load_run_state(self, checkpoint: Mapping[str, Any]) -> None:
        for piece in self._active:
            piece._load_run_state(checkpoint)

    def _note_evaluated(self, checkpoint: Mapping[str, Any], *, is_own: bool) -> None:
        for piece in self._own.values():
            piece._note_evaluated(checkpoint, is_own=is_own)

    def _check_state(self, state: Mapping[str, Any]) -> None:
        check_state(state, {}, "The checkpoint's GradKit state")
        for name in state.keys() & _STORED:
            self._own[name]._check_state(state[name])

    def _members(self, trainer: Trainer, listed: Sequence[Piece]) -> Sequence[Piece]:
        if sum(isinstance(piece, GradKit) for piece in listed) > 1:
            raise ValueError("A run takes one GradKit, but this one has several. Remove all but one.")
        self._active, left_out = [], {}
        for name, piece in self._own.items():
            kinds = (OOMSplit, OOMSkip) if isinstance(piece, OOMSplit) else type(piece)
            if any(isinstance(other, kinds) for other in listed):
                continue
            if obstacle := _obstacle(piece, trainer):
                left_out[name] = obstacle
            else:
                self._active.append(piece)
        if left_out:
            _say_left_out(trainer, left_out)
        return [self, *self._active]


class _Split(OOMSplit):
    """Leaves an epoch's short last window as stock Lightning has it, so that healthy runs match."""

    has_gloo = True

    @contextmanager
    def unless_without_gloo(self, trainer: Trainer) -> Iterator[None]:
        """Connecting may take long to fail, so it is not tried again."""
        try:
            yield
        except NoGlooError as error:
            self.has_gloo = False
            _say_left_out(trainer, {"OOMSplit": error.reason})

    def _request(self, plan: Plan, trainer: Trainer) -> Plan:
        try:
            wanted = replace(super()._request(plan, trainer), default_policy=AsFramework)
        except ValueError as refusal:  # some reasons show only once the model is wrapped
            _say_left_out(trainer, {"OOMSplit": str(refusal)})
            return plan
        with self.unless_without_gloo(trainer):
            if self.has_gloo:
                gloo_ranks(trainer, "OOMSplit")
        return wanted if self.has_gloo else plan


_Split.__name__ = "OOMSplit"  # for messages


def _say_left_out(trainer: Trainer, reasons: Mapping[str, str]) -> None:
    if trainer.is_global_zero:
        why = " ".join(dict.fromkeys(reasons.values()))
        warn(f"GradKit leaves out {', '.join(reasons)}, and training goes on. {why}")


def _obstacle(piece: GradKitCallback, trainer: Trainer) -> str | None:
    if isinstance(piece, (GradientHistogramLogger, GradientStatsLogger)) and not trainer.loggers:
        return "The Trainer has no logger to write to."
    try:
        piece._refuse_strategy(trainer)
        with Patches() as patches:
            piece._prepare(trainer, [piece], patches)
    except ValueError as refusal:
        return str(refusal)
    return None
