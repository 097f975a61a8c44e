"""Taking FSDP2 (`fully_shard`) back to where it was before a pass that was cut short."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed._composable_state import _get_module_state

from lightning_gradkit.distributed.rollback import Rollback
from lightning_gradkit.ops.memory import synchronize
from lightning_gradkit.utils.classes import is_a

# From torch 2.16 on: which parameter each part of an unreduced gradient is for, and whether any is waiting.
_BOOKKEEPING = ("_partial_reduce_output_layout", "_post_backward_pending")


def fsdp2_states(model: nn.Module) -> list[Any]:
    states = (_get_module_state(module) for module in model.modules())
    return list(dict.fromkeys(state for state in states if is_a(state, "FSDPState")))


class FSDP2Rollback:
    """`sharded` keeps the sharded gradients. This adds FSDP's own state, and gradients that it has not reduced."""

    def __init__(self, model: nn.Module, sharded: Rollback) -> None:
        self._sharded = sharded
        self._states = fsdp2_states(model)
        self._groups = [group for state in self._states for group in groups_of(state)]
        self._parameters = [parameter for group in self._groups for parameter in group.fsdp_params]
        self._unreduced: list[tuple[Any, str, object]] = []

    @torch.no_grad()
    def set_aside(self) -> None:
        self._sharded.set_aside()
        # These exist only after `set_requires_gradient_sync(False)`. The next pass must find them, hence the copy.
        self._unreduced = [
            (owner, name, value.clone()) for owner, name in self._slots() if (value := getattr(owner, name)) is not None
        ]
        self._unreduced += [
            (group, name, copy.copy(getattr(group, name)))
            for group in self._groups
            for name in _BOOKKEEPING
            if hasattr(group, name)
        ]

    def commit(self) -> None:
        for state in self._states:
            if state._is_root and not state._state_ctx.is_last_backward:
                synchronize(state._device)  # FSDP has not waited for its reductions.
        self._sharded.commit()
        self._unreduced = []

    def roll_back(self) -> None:
        """The device must be idle."""
        # From torch 2.16 on, FSDP's reset clears these too, though they may hold a window that was not set aside.
        sharded = [(parameter.sharded_param, parameter.sharded_param.grad) for parameter in self._parameters]
        for state in self._states:
            _reset_state(state)
        for parameter, gradient in sharded:
            parameter.grad = gradient
        for group in self._groups:
            _reset_group(group)
        for owner, name in self._slots():
            setattr(owner, name, None)
        for owner, name, value in self._unreduced:
            setattr(owner, name, value)
        self._unreduced = []
        self._sharded.roll_back()

    def _slots(self) -> Iterator[tuple[Any, str]]:
        """Where FSDP keeps gradients on their way to the shards."""
        for group in self._groups:
            yield group, "_partial_reduce_output"
        for parameter in self._parameters:
            if "unsharded_accumulated_grad" in vars(parameter):  # torch 2.16 has made it another name for the next
                yield parameter, "unsharded_accumulated_grad"
            if hasattr(parameter, "_unsharded_param"):
                yield parameter._unsharded_param, "grad"


def groups_of(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _reset_state(state: Any) -> None:
    if hasattr(state, "_reset_iter_state") and state._is_root:
        state._reset_iter_state()
        return
    # Older releases of torch have no reset of their own.
    state._training_state = type(state._training_state).IDLE
    state._modules_to_run_forward.clear()
    state._state_ctx.iter_forward_root = None
    state._state_ctx.post_backward_final_callback_queued = False
    _forget(state._comm_ctx, "all_gather_state", "reduce_scatter_state", "reduce_scatter_states", "post_forward_order")


def _reset_group(group: Any) -> None:
    work = getattr(group._all_gather_result, "all_gather_work", None)
    if work is not None:
        work.wait()
    group._training_state = type(group._training_state).IDLE
    _forget(group, "_all_gather_result", "_all_reduce_state", "_post_forward_indices")
    _forget(group, "_post_reduce_event", "_reshard_after_forward_event")
    # A group that failed while it was being gathered still calls itself sharded, so each parameter is told.
    for parameter in group.fsdp_params:
        parameter.to_sharded()
    group._sharded_state = type(group._sharded_state).SHARDED


def _forget(owner: Any, *names: str) -> None:
    for name in names:
        if hasattr(owner, name):
            setattr(owner, name, [] if isinstance(getattr(owner, name), list) else None)
