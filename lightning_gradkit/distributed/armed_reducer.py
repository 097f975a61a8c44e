"""DDP's reducer in manual optimisation, where it reduces inside the attempt, at each backward pass."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class ArmedReducer:
    """Every rank must make the same calls. They do nothing for a model that DDP has not wrapped.

    Attributes:
        may_rebuild: Whether the next pass may start by rebuilding the buckets. Zeros in that exchange
            would break the reducer, so `rebuild_buckets` must do it first, outside the attempt.
    """

    def __init__(self, model: nn.Module) -> None:
        self._ddp: Any = model if isinstance(model, DistributedDataParallel) else None
        self.may_rebuild = self._rebuilds = self._ddp is not None and not self._ddp.find_unused_parameters

    def rebuild_buckets(self) -> None:
        if self.may_rebuild and self._ddp.reducer._rebuild_buckets():
            self.may_rebuild = False

    def reset(self, *, after_backward: bool) -> None:
        """Bring all ranks' wrappers to one state, wherever each was stopped."""
        if self._ddp is None:
            return
        self._ddp.require_backward_grad_sync = self._ddp.require_forward_param_sync = True
        if after_backward:
            dist.barrier(self._ddp.process_group)  # Buckets may be in flight.
            self._ddp.reducer._reset_state()
            self.may_rebuild = self._rebuilds
