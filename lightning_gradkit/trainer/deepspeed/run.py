"""Putting an engine together for one run of a Trainer's fit loop under DeepSpeed."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer

from lightning_gradkit.core.accumulator import Accumulator
from lightning_gradkit.core.assembly import make_policy, make_weigher
from lightning_gradkit.core.drops import DropLog
from lightning_gradkit.core.engine import Engine
from lightning_gradkit.core.in_place import InPlaceAccumulator
from lightning_gradkit.core.runner import ChunkRunner, PlainRunner
from lightning_gradkit.core.stage import Stage, overrides
from lightning_gradkit.core.state import RunState
from lightning_gradkit.core.units import UnitAgreement
from lightning_gradkit.distributed.sync import GradSync
from lightning_gradkit.trainer.automatic_loop import AutomaticLoop, WindowedLoop
from lightning_gradkit.trainer.deepspeed.backend import DeepSpeedBackend
from lightning_gradkit.trainer.deepspeed.partitions import partitions_of
from lightning_gradkit.trainer.deepspeed.steps import DeepSpeedSteps, WindowedSteps
from lightning_gradkit.trainer.deepspeed.support import check_entry_points, refuse_configuration
from lightning_gradkit.trainer.piece import Piece
from lightning_gradkit.trainer.wiring import make_context, make_timer, plan_of, route_backward, window_ranks
from lightning_gradkit.utils.messages import Notices
from lightning_gradkit.utils.patches import Patches

_ENGINE_USES = (
    "dp_world_size",
    "fp16_enabled",
    "gradient_accumulation_steps",
    "is_gradient_accumulation_boundary",
    "world_size",
    "zero_optimization_stage",
)


def start_run(trainer: Trainer, pieces: Sequence[Piece], state: RunState, patches: Patches) -> Engine:
    """Build the engine, and hook it into the Trainer's loop and DeepSpeed's step until `patches` closes."""
    deepspeed: Any = trainer.strategy.model
    check_entry_points(deepspeed, _ENGINE_USES)
    refuse_configuration(deepspeed)
    plan = plan_of(trainer, pieces)
    partitions, modifies = partitions_of(deepspeed), any(piece._modifies_training for piece in pieces)
    backend = DeepSpeedBackend(trainer, patches, partitions, plan, modifies_training=modifies)
    context = make_context(trainer, plan, backend, state, patches)
    stages = [piece._build_stage(context) for piece in pieces]

    control = window_ranks(plan, context)
    sync = GradSync(control, "DeepSpeed" if trainer.world_size > 1 else None)
    accumulator = Accumulator()
    if plan.needs_window:
        policy = make_policy(plan, backend.progress, context.reader, control)
        accumulator = InPlaceAccumulator(backend, sync, control, policy, plan.counting, state.window)
    weigher = make_weigher(plan, context.reader, state.stats)
    chunks = ChunkRunner(backend, accumulator, sync, drops_stand_ins=True)
    engine = Engine(
        backend,
        state,
        [UnitAgreement(weigher, control), *stages],
        accumulator,
        PlainRunner(chunks, weigher, sync),
        sync,
        DropLog(state.stats, control, backend.progress, None, is_manual=False),
        make_timer(pieces, backend.device),
        modifies_training=modifies,
    )
    route_backward(trainer, engine, patches)
    if isinstance(accumulator, InPlaceAccumulator):
        WindowedLoop(trainer, backend, engine, patches, accumulator, plan.counting)
        WindowedSteps(trainer, backend, engine, patches, partitions)
    else:
        AutomaticLoop(trainer, backend, engine, patches)
        DeepSpeedSteps(trainer, backend, engine, patches)
    if trainer.is_global_zero:
        _warn_of_overlaps(deepspeed, stages, state.stats.notices)
    return engine


def _warn_of_overlaps(deepspeed: Any, stages: Sequence[Stage], notices: Notices) -> None:
    if (limit := deepspeed.optimizer.clip_grad) > 0 and any(overrides(stage, "clip") for stage in stages):
        notices.warn_once(
            "deepspeed_clipping",
            f"DeepSpeed's own `gradient_clipping` of {limit:g} is on, and clips again after the pack's rules. Set it "
            "to 0 in DeepSpeed's config, unless you want both.",
        )
    if (size := deepspeed.gradient_accumulation_steps()) > 1:
        notices.warn_once(
            "deepspeed_accumulation",
            f"With `accumulate_grad_batches={size}`, Lightning and DeepSpeed both divide the loss, so 1/{size} of the "
            f"mean gradient is logged, clipped and applied. Use GradientAccumulation(batches={size}) in its place.",
        )
