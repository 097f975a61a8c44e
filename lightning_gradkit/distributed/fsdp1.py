"""Taking FSDP1 (`FullyShardedDataParallel`) back to where it was before a pass that was cut short."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import _runtime_utils, _traversal_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState
from typing_extensions import override

from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.distributed.rollback import GradientRollback
from lightning_gradkit.distributed.sync import GradSync
from lightning_gradkit.ops.tensors import assign_gradient


class FSDP1Sync(GradSync):
    """Reduces in every pass. Under `no_sync`, the window's gradient is unsharded and too large to keep twice."""

    def __init__(self, root: Any, control: ControlGroup) -> None:
        super().__init__(control)
        self._states: list[Any] = _traversal_utils._get_fsdp_states(root)

    @override
    @contextmanager
    def joint_passes(self) -> Iterator[None]:
        before = [state._sync_gradients for state in self._states]
        for state in self._states:
            state._sync_gradients = True
        try:
            yield
        finally:
            for state, syncs in zip(self._states, before, strict=True):
                state._sync_gradients = syncs


class OffloadedFSDP1Sync(FSDP1Sync):
    """With CPU offload, each pass overwrites a unit's one gradient buffer. This adds up the passes of an attempt."""

    def __init__(self, root: Any, control: ControlGroup) -> None:
        super().__init__(root, control)
        self._handles: list[Any] = [s._handle for s in self._states if s._handle and s._handle._offload_params]
        self._reached: list[Any] = []
        self._earlier: list[tuple[Any, Tensor]] = []

    @override
    @contextmanager
    def joint_passes(self) -> Iterator[None]:
        try:
            with super().joint_passes():
                yield
        finally:
            self._reached, self._earlier = [], []

    @override
    def before_backward(self, loss: Tensor) -> None:
        self._earlier = [(handle, handle.flat_param._cpu_grad.clone()) for handle in self._reached]
        for handle in self._handles:
            _assign(handle, None)
            handle.flat_param._cpu_grad.zero_()  # FSDP hands it out even for a unit that the pass leaves out

    @override
    def after_backward(self) -> None:
        for handle in self._handles:
            # A unit that was left out must keep None, or weight decay would act on it.
            if handle._use_orig_params and all(parameter.grad is None for parameter in handle.flat_param._params):
                _assign(handle, None)
        earlier, self._earlier = self._earlier, []
        for handle, gradient in earlier:
            _assign(handle, handle.flat_param._cpu_grad.add_(gradient))
        self._reached = [handle for handle in self._handles if handle.flat_param.grad is not None]


class FSDP1Rollback:
    """A gradient belongs to a flat parameter. With `use_orig_params`, each parameter has a view of it."""

    def __init__(self, model: nn.Module) -> None:
        self._states: list[Any] = _traversal_utils._get_fsdp_states(model)
        # FSDP would do this in the first pass, and can't do it again if it fails halfway. Outer units come first, and
        # there are several roots if `configure_model` has wrapped only some layers.
        for state in self._states:
            _runtime_utils._lazy_init(state, state)
        roots: list[Any] = [state for state in self._states if state._is_root]
        self._orders = [root._exec_order_data for root in roots]
        self._handles: list[Any] = [state._handle for state in self._states if state._handle]
        for handle in self._handles:
            if handle._offload_params:
                # `_lazy_init` has made a pinned copy of the shard. Edits before the first pass must go into the copy.
                handle._use_sharded_flat_param()
        self._ignored = GradientRollback(lambda: list({p for s in self._states for p in s._ignored_params}))
        self._earlier: list[tuple[Any, Tensor]] = []
        self._passes = [order._iter for order in self._orders]

    def set_aside(self) -> None:
        self._ignored.set_aside()
        self._earlier = [
            (handle, gradient.clone() if handle._offload_params else gradient)
            for handle in self._handles
            if (gradient := handle.flat_param.grad) is not None
        ]
        for handle, _ in self._earlier:
            _assign(handle, None)

    @torch.no_grad()
    def commit(self) -> None:
        self._ignored.commit()
        for handle, earlier in self._earlier:
            new = handle.flat_param.grad
            _assign(handle, earlier if new is None else earlier.add_(new))
        self._earlier = []
        self._passes = [order._iter for order in self._orders]

    def roll_back(self) -> None:
        """The device must be idle."""
        self._ignored.roll_back()
        for state in self._states:
            state.training_state = TrainingState.IDLE
            state._post_backward_callback_queued = False
        for handle in self._handles:
            _reset(handle)
        for order, passes in zip(self._orders, self._passes, strict=True):
            self._reset_order(order, passes)
        for handle, earlier in self._earlier:
            _assign(handle, earlier)
        self._earlier = []

    def _reset_order(self, order: Any, passes: int) -> None:
        """FSDP prefetches in the order of its first pass, of which each rank may have seen a different part."""
        order._iter, order.current_order_index = passes, 0
        order.handles_post_forward_order.clear()
        if order.is_first_iter:
            order.handles_pre_forward_order.clear()
            for handle in order.all_handles:
                handle._pre_forward_order_index = None


def _reset(handle: Any) -> None:
    flat = handle.flat_param
    handle._training_state = HandleTrainingState.IDLE
    handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = handle._prefetched = False
    handle._post_forward_index = None
    if hook := vars(flat).pop("_post_backward_hook_state", None):
        hook[-1].remove()
    vars(flat).pop("_saved_grad_shard", None)
    flat._post_backward_called = False
    _assign(handle, None)
    if handle._offload_params:
        flat._cpu_grad.zero_()  # Resharding shows it as the parameters' gradients.
    handle.reshard(handle.uses_sharded_strategy)
    handle.post_reshard()


def _assign(handle: Any, gradient: Tensor | None) -> None:
    flat = handle.flat_param
    if gradient is not None:
        assign_gradient(flat, flat._cpu_grad.copy_(gradient) if handle._offload_params else gradient)
        if handle._use_orig_params:
            handle._use_sharded_grad_views()
        return
    flat.grad = None
    if handle._use_orig_params:
        for parameter in (*flat._params, *flat._shared_params):
            parameter.grad = None
