"""Choosing how the ranks of a Trainer recover from a lack of memory: each alone, or all in lockstep."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from lightning.pytorch.strategies import Strategy
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.constants import default_pg_timeout
from torch.nn.parallel import DistributedDataParallel

from lightning_gradkit.batches.weighing import Weigher
from lightning_gradkit.core.accumulator import Accumulator
from lightning_gradkit.core.assembly import Plan, make_attempts, make_joint_runner, make_runner, recovering_runner
from lightning_gradkit.core.escalation import EscalatingRunner
from lightning_gradkit.core.joint_attempts import JointAttempts
from lightning_gradkit.core.runner import MicroBatchRunner
from lightning_gradkit.distributed.armed_reducer import ArmedReducer
from lightning_gradkit.distributed.collectives import why_no_stand_ins
from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.distributed.ddp import DDPSync, RecoveringDDPSync
from lightning_gradkit.distributed.draws import SharedDraws
from lightning_gradkit.distributed.fsdp1 import FSDP1Rollback, FSDP1Sync, OffloadedFSDP1Sync
from lightning_gradkit.distributed.fsdp2 import FSDP2Rollback
from lightning_gradkit.distributed.handshake import Handshake
from lightning_gradkit.distributed.interception import interceptor
from lightning_gradkit.distributed.lockstep import PATIENCE, Lockstep
from lightning_gradkit.distributed.rollback import GradientRollback, Rollback
from lightning_gradkit.distributed.stores import job_store
from lightning_gradkit.distributed.sync import GradSync
from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.trainer import strategies
from lightning_gradkit.trainer.automatic_backend import AutomaticBackend
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.manual_backend import ManualBackend
from lightning_gradkit.trainer.manual_lockstep import ManualLockstepRunner
from lightning_gradkit.utils.patches import Patches


def make_lockstep(strategy: Strategy, ranks: ControlGroup, patches: Patches) -> Lockstep:
    return Lockstep(ranks, strategy.root_device, patches, min(PATIENCE, _timeout(strategy)))


def make_rollback(strategy: Any, trained: Callable[[], Sequence[Tensor]]) -> Rollback:
    """`trained` gives the parameters whose `.grad` a pass adds to."""
    if strategies.is_flat_sharded(strategy):
        return FSDP1Rollback(strategy.model)
    return FSDP2Rollback(strategy.model, GradientRollback(trained))


def _timeout(strategy: Strategy) -> timedelta:
    return getattr(strategy, "_timeout", None) or default_pg_timeout


class PassBuilder:
    """Builds the sync, and later the runner, for a run. Every rank must build this.

    Attributes:
        sync: The reducer.
    """

    def __init__(self, plan: Plan, context: RunContext, control: ControlGroup) -> None:
        self._plan, self._context, self._control = plan, context, control
        self._strategy: Any = context.trainer.strategy
        self._in_lockstep = plan.recovery is not None and strategies.ranks_wait_in_pass(context.trainer)
        self._handshake: Handshake | None = None
        self.sync = self._make_sync()

    def runner(self, accumulator: Accumulator, weigher: Weigher) -> MicroBatchRunner:
        plan, context, sync = self._plan, self._context, self.sync
        if self._in_lockstep:
            return self._joint_runner(accumulator, weigher)
        parts = plan, context.backend, accumulator, sync, weigher, context.reader, context.stats
        if self._handshake is None:
            return make_runner(*parts, context.patches)
        attempts = make_attempts(plan, context.backend, accumulator, sync, context.patches)
        joint = partial(self._after_collective, accumulator, weigher)
        return EscalatingRunner(recovering_runner(*parts, attempts), attempts, joint, self._handshake, self._control)

    def _make_sync(self) -> GradSync:
        backend, control, model = self._context.backend, self._control, self._strategy.model
        if not (isinstance(backend, AutomaticBackend) and self._plan.needs_window):
            return GradSync(control)
        # In lockstep, a rank without a loss makes all ranks drop the batch.
        needs_backward = None if self._in_lockstep else strategies.why_backward_is_needed(self._strategy)
        if self._in_lockstep and strategies.is_flat_sharded(self._strategy):
            return (OffloadedFSDP1Sync if self._strategy.cpu_offload.offload_params else FSDP1Sync)(model, control)
        if not isinstance(model, DistributedDataParallel):
            return GradSync(control, needs_backward)
        if self._plan.recovery is None or self._in_lockstep:
            return DDPSync(model, control, backend.empty_forward, needs_backward)
        # The job's store outlives this run, so each run takes a part of its own.
        run = control.texts(str(job_store().add("lightning_gradkit/runs", 1)) if control.rank == 0 else "")[0]
        self._handshake = Handshake(PrefixStore(f"lightning_gradkit/{run}", job_store()), _timeout(self._strategy))
        self._context.patches.enter_context(interceptor.installed())
        return RecoveringDDPSync(model, control, backend.empty_forward, self._handshake, self._context.patches)

    def _after_collective(self, accumulator: Accumulator, weigher: Weigher) -> MicroBatchRunner:
        """It is too late to refuse the run, and what trains without the pack must train with it."""
        context = self._context
        if (reason := why_no_stand_ins(context.backend.device)) is None:
            return self._joint_runner(accumulator, weigher)
        if self._control.rank == 0:
            context.stats.notices.warn_once(
                "no_lockstep",
                f"`training_step` makes a collective call, so from here on a lack of memory ends the run: {reason}.",
            )
        plan = replace(self._plan, recovery=None)
        return make_runner(
            plan, context.backend, accumulator, self.sync, weigher, context.reader, context.stats, context.patches
        )

    def _joint_runner(self, accumulator: Accumulator, weigher: Weigher) -> MicroBatchRunner:
        context, control, backend = self._context, self._control, self._context.backend
        lockstep = make_lockstep(self._strategy, control, context.patches)
        rollback = make_rollback(self._strategy, self._trained)
        if isinstance(backend, ManualBackend):
            reducer = ArmedReducer(self._strategy.model)
            return ManualLockstepRunner(context.trainer, backend, weigher, control, lockstep, rollback, reducer)
        attempts = JointAttempts(
            backend, accumulator, self.sync, lockstep, rollback, SharedDraws(backend.model, control)
        )
        return make_joint_runner(self._plan, backend, attempts, weigher, context.reader, context.stats, control)

    def _trained(self) -> list[Tensor]:
        """From the optimizers, since a sharded module shows other parameters while it is gathered."""
        return list(
            dict.fromkeys(p for optimizer in self._context.backend.optimizers for p in parameters_of(optimizer))
        )
