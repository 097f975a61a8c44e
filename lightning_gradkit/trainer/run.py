"""Putting an engine together for one run of a Trainer's fit loop."""

from collections.abc import Sequence

from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_gradkit.core.accumulator import Accumulator
from lightning_gradkit.core.assembly import Plan, make_policy, make_weigher
from lightning_gradkit.core.audit import Audit
from lightning_gradkit.core.buffered import BufferedAccumulator
from lightning_gradkit.core.compression import CompressionReset
from lightning_gradkit.core.drift import Drift
from lightning_gradkit.core.drops import DropLog
from lightning_gradkit.core.engine import Engine
from lightning_gradkit.core.in_place import InPlaceAccumulator
from lightning_gradkit.core.state import RunState
from lightning_gradkit.core.units import UnitAgreement
from lightning_gradkit.core.window_stage import EmptySteps
from lightning_gradkit.trainer import strategies
from lightning_gradkit.trainer.automatic_backend import AutomaticBackend
from lightning_gradkit.trainer.automatic_loop import AutomaticLoop, WindowedLoop
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.latecomers import Latecomers
from lightning_gradkit.trainer.manual_backend import ManualBackend
from lightning_gradkit.trainer.manual_loop import ManualLoop
from lightning_gradkit.trainer.optimizer_step import OptimizerSteps
from lightning_gradkit.trainer.own_backward import watch_own_backward
from lightning_gradkit.trainer.piece import Piece
from lightning_gradkit.trainer.recovery import PassBuilder
from lightning_gradkit.trainer.refresh import WithoutGraph
from lightning_gradkit.trainer.shared_counts import watch_for_shared_counts
from lightning_gradkit.trainer.statistics_watch import StatisticsWatch
from lightning_gradkit.trainer.wiring import make_context, make_timer, plan_of, route_backward, window_ranks
from lightning_gradkit.utils.patches import Patches


def start_run(trainer: Trainer, pieces: Sequence[Piece], state: RunState, patches: Patches) -> Engine:
    """Build the engine, and hook it into the Trainer's loop until `patches` closes."""
    plan = plan_of(trainer, pieces)
    weight_of = next(filter(None, (piece._master_weights() for piece in pieces)), Tensor.detach)
    kind = AutomaticBackend if trainer.lightning_module.automatic_optimization else ManualBackend
    backend = kind(trainer, patches, weight_of, plan)
    if plan.recovery is not None:
        backend.interruptions.watch()
    context = make_context(trainer, plan, backend, state, patches)
    stages = [*(piece._build_stage(context) for piece in pieces), Audit(backend, state.stats.notices, patches)]
    modifies_training = any(piece._modifies_training for piece in pieces)
    if isinstance(trainer.strategy.model, DistributedDataParallel):
        stages += [CompressionReset(trainer.strategy.model, state.stats)] if modifies_training else []
        stages += [Latecomers(trainer.strategy.model, state.stats.notices)] if trainer.world_size > 1 else []

    control = window_ranks(plan, context)
    if plan.accumulation is None and control.size > 1:
        stages.append(EmptySteps(state.stats, control))
    passes = PassBuilder(plan, context, control)
    sync = passes.sync
    weigher = make_weigher(plan, context.reader, state.stats)
    if plan.counting.reads_loss and isinstance(trainer.strategy.model, DistributedDataParallel):
        watch_for_shared_counts(trainer.strategy.model, weigher, patches)
    if weigher.vouches_for_windows and trainer.is_global_zero:
        stages.append(StatisticsWatch(context))
        stages += [Drift(backend, state.stats.notices)] if kind is AutomaticBackend else []
    policy = make_policy(plan, backend.progress, context.reader, control, strategies.batch_copies(trainer.strategy))
    accumulator = Accumulator()
    if isinstance(backend, AutomaticBackend) and plan.needs_window:
        skips = plan.accumulation is not None or trainer.world_size > 1
        accumulator = InPlaceAccumulator(backend, sync, control, policy, plan.counting, state.window, skips_empty=skips)
    elif plan.accumulation is not None:
        accumulator = BufferedAccumulator(backend, control, policy, weigher, state.window, state.stats.notices)
    engine = Engine(
        backend,
        state,
        [UnitAgreement(weigher, control), *stages],
        accumulator,
        passes.runner(accumulator, weigher),
        sync,
        DropLog(state.stats, control, backend.progress, plan.recovery, is_manual=kind is ManualBackend),
        make_timer(pieces, backend.device),
        modifies_training=modifies_training,
    )
    _hook_into_loop(plan, context, engine, accumulator)
    return engine


def _hook_into_loop(plan: Plan, context: RunContext, engine: Engine, accumulator: Accumulator) -> None:
    trainer, backend, patches = context.trainer, context.backend, context.patches
    steps = OptimizerSteps(trainer, backend, engine, patches, plan.recovery)
    route_backward(trainer, engine, patches)
    if isinstance(backend, ManualBackend):
        ManualLoop(trainer, backend, engine, patches, steps)
    elif isinstance(backend, AutomaticBackend) and isinstance(accumulator, InPlaceAccumulator):
        WindowedLoop(trainer, backend, engine, patches, accumulator, plan.counting)
        WithoutGraph(context)
        watch_own_backward(context)
    else:
        AutomaticLoop(trainer, backend, engine, patches)
