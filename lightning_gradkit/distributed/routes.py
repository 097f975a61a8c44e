"""Keeping ranks from taking different ways through a sharded model, as the chunks of routed rows may.

FSDP pairs the ranks' collectives by their order alone. Ranks that call different units would compute with each other's
weights or wait for ever, and ranks that use different parameters of a unit would average unlike gradients.
"""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from lightning_gradkit.distributed.fsdp2 import fsdp2_states, groups_of
from lightning_gradkit.distributed.lockstep import Lockstep
from lightning_gradkit.ops.graph import leaves
from lightning_gradkit.utils.classes import is_a


class SameRoutes:
    """Raises on all ranks alike where they part. Each comparison is an exchange, so whole batches go without."""

    def __init__(self, model: nn.Module, lockstep: Lockstep) -> None:
        self._lockstep = lockstep
        self._units = [each for each in model.modules() if is_a(each, "FSDPModule", "FullyShardedDataParallel")]
        self._groups = [group for state in fsdp2_states(model) for group in groups_of(state)]

    @contextmanager
    def through_units(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for index, unit in enumerate(self._units):
                hooks.enter_context(unit.register_forward_pre_hook(partial(self._compare, -1 - index), prepend=True))
            yield

    def to_parameters(self, loss: Tensor) -> None:
        """Call it after the forward pass."""
        if not self._units:
            return
        reached = set(map(id, leaves(loss)))
        groups = [group for group in self._groups if not getattr(group, "reduce_scatter_unused_params", False)]
        used = (id(getattr(each, "_unsharded_param", None)) in reached for g in groups for each in g.fsdp_params)
        self._compare(zlib.crc32(bytes(used)))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _compare(self, place: int, *_: object) -> None:
        if not self._lockstep.all_have(place):
            raise RuntimeError("the ranks' chunks use different layers, as routed rows do, which FSDP can't run")
