"""The parts of putting an engine together that are the same under every strategy."""

from collections.abc import Callable, Sequence

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_gradkit.batches.layout import BatchReader
from lightning_gradkit.core.assembly import Plan
from lightning_gradkit.core.engine import Engine
from lightning_gradkit.core.state import RunState
from lightning_gradkit.core.timer import PhaseTimer, Timer
from lightning_gradkit.distributed.ban import CollectiveBan
from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.trainer.backend import TrainerBackend
from lightning_gradkit.trainer.changes import Changes
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.data import loader_settings
from lightning_gradkit.trainer.internals import callbacks_of
from lightning_gradkit.trainer.layouts import say_what_is_assumed
from lightning_gradkit.trainer.piece import Piece
from lightning_gradkit.trainer.seams import wrap_seam
from lightning_gradkit.utils.patches import Patches

_TAG_PREFIXES = ("grad/", "grad_norm/", "weight_norm/", "update_ratio/", "activation_")


def plan_of(trainer: Trainer, pieces: Sequence[Piece]) -> Plan:
    plan = Plan()
    for piece in pieces:
        plan = piece._request(plan, trainer)
    return plan


def make_context(
    trainer: Trainer, plan: Plan, backend: TrainerBackend, state: RunState, patches: Patches
) -> RunContext:
    if trainer.is_global_zero:
        say_what_is_assumed(trainer, state.stats.notices)
    watchers = (*callbacks_of(trainer), *trainer.lr_scheduler_configs)
    context = RunContext(
        trainer,
        backend,
        state.stats,
        ControlGroup(trainer.world_size, trainer.global_rank, backend.device),
        BatchReader(*loader_settings(trainer)),
        CollectiveBan(trainer.world_size),
        patches,
        is_monitored=any(str(getattr(each, "monitor", None)).startswith(_TAG_PREFIXES) for each in watchers),
        is_guarded=plan.is_guarded,
        recovers=plan.recovery is not None,
    )
    Changes(context)
    return context


def make_timer(pieces: Sequence[Piece], device: torch.device) -> Timer:
    return PhaseTimer(device) if any(piece._needs_timer for piece in pieces) else Timer()


def window_ranks(plan: Plan, context: RunContext) -> ControlGroup:
    """Only a window needs the ranks to agree after each micro-batch, and so only it needs a gloo group."""
    if not plan.needs_window:
        return ControlGroup()
    who = "GradientAccumulation" if plan.accumulation else "GradientGuard"
    who = plan.recovery.who if plan.recovery else who
    return gloo_ranks(context.trainer, who)


def gloo_ranks(trainer: Trainer, who: str) -> ControlGroup:
    """Every rank must call this. It raises `NoGlooError` if they can't connect."""
    ranks = ControlGroup(trainer.world_size, trainer.global_rank)
    return ranks.on_cpu(getattr(trainer.strategy, "_timeout", None), who)


def route_backward(trainer: Trainer, engine: Engine, patches: Patches) -> None:
    def backward(original: Callable[..., Tensor], loss: Tensor, *args: object, **kwargs: object) -> Tensor:
        return engine.backward(loss, lambda weighted: original(weighted, *args, **kwargs))

    wrap_seam(patches, trainer, "backward", backward)
