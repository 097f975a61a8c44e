"""The usual pieces as one callback."""

from collections.abc import Mapping, Sequence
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
from lightning_gradkit.trainer.attachment import attach
from lightning_gradkit.trainer.piece import Piece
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
        self._own: dict[str, GradKitCallback] = {
            "GradientHistogramLogger": GradientHistogramLogger(),
            "GradientStatsLogger": GradientStatsLogger(),
            "GradientGuard": GradientGuard(),
            "OOMSplit": _Split(),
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
        self._hide_empty_hooks(attach(trainer).patches)
        for piece in self._active:
            piece.setup(trainer, pl_module, stage)

    @override
    def state_dict(self) -> dict[str, Any]:
        stored = {name: self._own[name] for name in _STORED if self._own[name] in self._active}
        return with_version(**{name: piece.state_dict() for name, piece in stored.items()})

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_state(state_dict)
        for name in state_dict.keys() & _STORED:
            self._own[name].load_state_dict(state_dict[name])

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
        if left_out and trainer.is_global_zero:
            _say_left_out(left_out)
        return [self, *self._active]


class _Split(OOMSplit):
    """Leaves an epoch's short last window as stock Lightning has it, so that healthy runs match."""

    def _request(self, plan: Plan, trainer: Trainer) -> Plan:
        try:
            return replace(super()._request(plan, trainer), default_policy=AsFramework)
        except ValueError as refusal:  # some reasons show only once the model is wrapped
            if trainer.is_global_zero:
                _say_left_out({"OOMSplit": str(refusal)})
            return plan


_Split.__name__ = "OOMSplit"  # for messages


def _say_left_out(reasons: Mapping[str, str]) -> None:
    warn(f"GradKit leaves out {', '.join(reasons)}, and training goes on. {' '.join(dict.fromkeys(reasons.values()))}")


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
