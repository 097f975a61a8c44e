"""The gradients that FSDP2 was told not to reduce yet, when the pass that should have done so never comes.

After `set_requires_gradient_sync(False)` or `set_requires_all_reduce(False)` they are in no `.grad`. The step would
miss them, and the next window would get them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_gradkit.distributed.fsdp2 import groups_of
from lightning_gradkit.ops.tensors import gradient_dtype


def prepare_step(states: Sequence[Any], parameters: Sequence[Tensor]) -> None:
    """Reduce what waits, and free the gathered weights, which the step would leave stale. Every rank must call this."""
    stepped = set(map(id, parameters))
    for root in (state for state in states if state._is_root):
        groups = [group for state in root._state_ctx.all_states for group in groups_of(state)]
        own = [group for group in groups if any(id(each.sharded_param) in stepped for each in group.fsdp_params)]
        if any(map(_is_waiting, own)):
            _reduce(root, groups)
        elif not root._state_ctx.is_last_backward:
            _end_backward(root)
        for group in own:
            group.reshard()


def forget_what_waits(states: Sequence[Any]) -> None:
    """No `zero_grad` reaches it, so a window that a run ends in would be part of the next run's first step."""
    for group in (group for state in states for group in groups_of(state)):
        group._partial_reduce_output = None
        for each in filter(has_gradient, group.fsdp_params):
            each._unsharded_param.grad = None
            if "unsharded_accumulated_grad" in vars(each):  # torch 2.16 has made it another name for that
                each.unsharded_accumulated_grad = None


def _reduce(root: Any, groups: Sequence[Any]) -> None:
    """Run the end of a backward pass, with reduction turned on."""
    flags = [(group, group.reduce_grads, group.all_reduce_grads) for group in groups]
    for group in groups:
        group.reduce_grads = group.all_reduce_grads = True
        _add_zeros(group)
        group.post_backward()  # at once, so that only one unit has its zeros at a time
    _end_backward(root)
    for group, reduces, all_reduces in flags:
        group.reduce_grads, group.all_reduce_grads = reduces, all_reduces
    if any(map(_is_waiting, groups)):
        raise RuntimeError(
            "A window has ended without a pass that reduces its gradients, and this release of torch can't finish "
            "the reduction. Remove `set_requires_all_reduce(False)`, or upgrade to torch 2.16."
        )


def _end_backward(root: Any) -> None:
    """Only after a last backward pass does the compute stream wait for the reductions."""
    context = root._state_ctx
    was_last, context.is_last_backward = context.is_last_backward, True
    context.manual_backward_finalization_active = False  # torch 2.16 insists that it is set
    root._root_post_backward_final_callback()
    context.is_last_backward = was_last


def _add_zeros(group: Any) -> None:
    """FSDP packs the gradients that it finds, so each rank needs one wherever any rank, or an earlier pass, had one."""
    partial, parameters = group._partial_reduce_output, group.fsdp_params
    # Before torch 2.16 a partial sum does not say whose it is. Its size does, if it is of all that are trained.
    sizes = [each.padded_sharded_param_size.numel() for each in parameters if each.sharded_param.requires_grad]
    is_of_all = partial is not None and partial.numel() == sum(sizes)
    found = [has_gradient(each) or (is_of_all and each.sharded_param.requires_grad) for each in parameters]
    needed = torch.tensor(found, dtype=torch.int32, device=group.device)
    for ranks in group.mesh_info.mesh.get_all_groups():
        dist.all_reduce(needed, dist.ReduceOp.MAX, ranks)
    for each, is_needed in zip(parameters, needed.tolist(), strict=True):
        if is_needed and not has_gradient(each):
            whole = each._unsharded_param
            whole.grad = torch.zeros_like(whole, dtype=gradient_dtype(whole))
            if hasattr(each, "to_accumulated_grad_if_needed"):  # before torch 2.16, for a `reduce_dtype`
                each.to_accumulated_grad_if_needed()


def _is_waiting(group: Any) -> bool:
    return group._partial_reduce_output is not None or any(map(has_gradient, group.fsdp_params))


def has_gradient(parameter: Any) -> bool:
    return hasattr(parameter, "_unsharded_param") and (
        parameter.unsharded_accumulated_grad is not None or parameter._unsharded_param.grad is not None
    )
