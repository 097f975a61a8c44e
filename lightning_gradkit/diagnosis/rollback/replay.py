"""Running a held batch again, for its loss alone."""

import math
from collections.abc import Mapping
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_gradkit.batches.parking import Parked
from lightning_gradkit.batches.trees import mapped
from lightning_gradkit.core.batch import MicroBatchStatus
from lightning_gradkit.distributed.collectives import why_no_stand_ins
from lightning_gradkit.distributed.lockstep import Abandoned, Lockstep
from lightning_gradkit.distributed.rollback import Rollback
from lightning_gradkit.model.bindings import Bindings
from lightning_gradkit.model.isolation import untouched
from lightning_gradkit.model.randomness import RandomState
from lightning_gradkit.model.training_state import reshard
from lightning_gradkit.model.weights import with_gradient
from lightning_gradkit.ops.losses import plain_value, returned_loss
from lightning_gradkit.ops.memory import emptied, is_out_of_memory, release_memory
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.recovery import make_lockstep, make_rollback
from lightning_gradkit.trainer.seams import wrap_seam
from lightning_gradkit.trainer.wiring import gloo_ranks
from lightning_gradkit.utils.patches import Patches


class Moment(NamedTuple):
    """What `training_step` may read beside its batch: the modules' plain attributes, and where the run stood."""

    attributes: Bindings
    step: int
    epoch: int


class Held(NamedTuple):
    """A copy of a batch, and the random state that gives all its replays the same dropout."""

    arguments: Parked
    random_state: RandomState
    status: MicroBatchStatus
    moment: Moment


class Replayer:
    """Runs `training_step` for its loss alone, and leaves no trace. All ranks do so together."""

    def __init__(self, context: RunContext) -> None:
        self._trainer, self._backend, self._notices = context.trainer, context.backend, context.stats.notices
        self._model, self._needs_graph = context.backend.model, False

    def loss(self, held: Held) -> float | None:
        """NaN after an error, as some models raise on bad weights; None if the batch is declined or does not fit."""
        try:
            return self._loss(held)
        except Exception as error:
            if self._backend.sharding is not None:  # the other ranks are waiting for this one's shards
                raise
            if not (self._needs_graph or is_out_of_memory(error)):
                # The step may take a gradient itself, as for a penalty.
                self._needs_graph = True
                return self.loss(held)
            self._warn(f"{type(error).__name__}: {error}")
            return None if is_out_of_memory(emptied(error)) else math.nan

    def _warn(self, cause: str) -> None:
        self._notices.warn_once(
            "rollback_replay",
            f"DivergenceRollback ran `training_step` again, and it failed with {cause[:220]}. If it always does, only "
            "weights that are not finite can be rolled back.",
        )

    def _loss(self, held: Held) -> float | None:
        reshard(self._model)
        trained = None if self._backend.sharding else with_gradient(self._model.parameters())
        with Patches() as patches, untouched(self._model, trained), torch.set_grad_enabled(self._needs_graph):
            wrap_seam(patches, self._trainer, "log", _drop)
            patches.callback(reshard, self._model)
            held.random_state.restore()
            held.moment.attributes.restore()
            self._backend.progress.pretend(patches, held.moment.step, held.moment.epoch)
            output = self._backend.step_alone(copied(held.arguments.fetched(held.arguments.batch)))
            loss = returned_loss(output)
            return float(plain_value(loss)) if isinstance(loss, Tensor) else None


class JointReplayer(Replayer):
    """For ranks that recover from a lack of memory. If the replay fails on one, all give it up, and none waits."""

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._patches = context.patches

    @override
    def loss(self, held: Held) -> float | None:
        if self._recovery is None:
            return super().loss(held)
        lockstep, rollback = self._recovery
        outcome = lockstep.run(partial(self._loss, held))
        if isinstance(outcome, Abandoned) or self._needs_graph:  # a sharded model is waiting for the rest of the pass
            rollback.set_aside()
            rollback.roll_back()
        if not isinstance(outcome, Abandoned):
            return outcome
        if outcome.fault is None:
            release_memory(self._backend.device, thorough=False)
            self._warn("a lack of memory")
            return None
        if not self._needs_graph:
            self._needs_graph = True
            return self.loss(held)
        self._warn(outcome.fault[1])
        return math.nan

    @cached_property
    def _recovery(self) -> tuple[Lockstep, Rollback] | None:
        """Made for the first trial. None over a process group whose collectives can't be followed."""
        if why_no_stand_ins(self._backend.device):
            return None
        strategy, ranks = self._trainer.strategy, gloo_ranks(self._trainer, "DivergenceRollback")
        return make_lockstep(strategy, ranks, self._patches), make_rollback(strategy, list)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _drop(*_: object, **__: object) -> None: ...


def copied(arguments: Mapping[str, object]) -> dict[str, object]:
    """`training_step` may write into its batch."""
    return {name: mapped(value, _clone) for name, value in arguments.items()}


def _clone(leaf: object) -> object:
    return leaf.detach().clone().requires_grad_(leaf.requires_grad) if isinstance(leaf, Tensor) else leaf
