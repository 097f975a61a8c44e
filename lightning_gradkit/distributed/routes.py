"""Keeping ranks from taking different ways through a sharded model, as the chunks of routed rows may.

FSDP pairs the ranks' collectives by their order alone. Ranks that call different units would compute with each other's
weights or wait for ever, and ranks that use different parameters of a unit would average unlike gradients.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_gradkit.distributed.fsdp2 import fsdp2_states, groups_of
from lightning_gradkit.distributed.unreduced import has_gradient
from lightning_gradkit.ops.passes import in_backward
from lightning_gradkit.utils.classes import is_a
from lightning_gradkit.utils.patches import Patches

UNITS = "FSDPModule", "FullyShardedDataParallel"
# The place that follows a forward pass. A rank that has called fewer units would otherwise go on to other collectives.
END = -1

Visit = Callable[[int], None]


class Routes:
    """Gives each place where FSDP is about to exchange something a number, other than 0, that all ranks share."""

    def __init__(self, units: Sequence[nn.Module]) -> None:
        self.units = units
        states = dict.fromkeys(state for unit in units for state in fsdp2_states(unit))
        self.groups = [group for state in states for group in groups_of(state)]

    @classmethod
    def of(cls, model: nn.Module) -> "Routes":
        return cls([each for each in model.modules() if is_a(each, *UNITS)])

    @contextmanager
    def through_units(self, visit: Visit) -> Iterator[None]:
        with Patches() as hooks:
            for index, unit in enumerate(self.units):
                hooks.enter_context(
                    unit.register_forward_pre_hook(partial(_enter, visit, END - 1 - index), prepend=True)
                )
            yield
        if self.units:
            visit(END)

    @contextmanager
    def through_reductions(self, visit: Visit) -> Iterator[None]:
        """The graph does not tell which parameters get a gradient, since a reentrant checkpoint hides them."""
        with Patches() as patches:
            for index, group in enumerate(self.groups):
                patches.wrap(group, "post_backward", partial(_reduce, visit, index, group))
            yield


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _enter(visit: Visit, place: int, unit: Any, *_: object) -> None:
    """In backward, a checkpoint goes the way that it went in forward."""
    if not in_backward() and (torch.is_grad_enabled() or _gathers(unit)):
        visit(place)


def _gathers(unit: Any) -> bool:
    """Ranks may call a unit that has kept its weights as often as each likes, as in generation."""
    if is_a(unit, "FSDPModule"):
        return not all(group.is_unsharded for group in groups_of(unit._get_fsdp_state()))
    return unit._handle is not None and (
        not hasattr(unit._handle.flat_param, "_local_shard") or unit._handle.needs_unshard()
    )


def _reduce(visit: Visit, index: int, group: Any, original: Callable[..., None], *arguments: object) -> None:
    if group.reduce_grads and not getattr(group, "reduce_scatter_unused_params", False):
        visit(1 + zlib.crc32(bytes(map(has_gradient, group.fsdp_params)), index))
    original(*arguments)
