"""The gradients that FSDP2 was told not to reduce yet, when the pass that should have done so never comes.

After `set_requires_gradient_sync(False)` or `set_requires_all_reduce(False)` they are in no `.grad`. The step would
miss them, and the next window would get them.
"""

from typing import Any

from torch import nn

from lightning_gradkit.distributed.fsdp2 import fsdp2_states, groups_of


def reduce_what_waits(model: nn.Module) -> None:
    """Run the end of a backward pass, with reduction turned on. Every rank must call this."""
    states = fsdp2_states(model)
    groups = [group for state in states for group in groups_of(state)]
    if not any(map(_is_waiting, groups)):
        return
    flags = [(group, group.reduce_grads, group.all_reduce_grads) for group in groups]
    for group in groups:
        group.reduce_grads = group.all_reduce_grads = True
    for state in states:
        if state._is_root:
            context = state._state_ctx
            was_last, context.is_last_backward = context.is_last_backward, True
            context.manual_backward_finalization_active = False  # torch 2.16 insists that it is set
            state._root_post_backward_final_callback()
            context.is_last_backward = was_last
    for group, reduces, all_reduces in flags:
        group.reduce_grads, group.all_reduce_grads = reduces, all_reduces
    if any(map(_is_waiting, groups)):
        raise RuntimeError(
            "A window has ended without its last batch, and this release of torch can't finish the reduction of the "
            "earlier ones. Remove `set_requires_all_reduce(False)`, or upgrade to torch 2.16."
        )


def _is_waiting(group: Any) -> bool:
    return group._partial_reduce_output is not None or any(
        each.unsharded_accumulated_grad is not None or each._unsharded_param.grad is not None
        for each in group.fsdp_params
        if hasattr(each, "_unsharded_param")
    )
