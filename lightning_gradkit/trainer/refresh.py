"""The last epoch of `StochasticWeightAveraging`, which runs forward passes alone to refresh BatchNorm's statistics."""

from collections.abc import Callable

import torch

from lightning_gradkit.model.snapshots import ModuleState
from lightning_gradkit.ops.memory import is_out_of_memory
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.trainer.seams import wrap_own_step, wrap_seam
from lightning_gradkit.trainer.strategies import is_sharded
from lightning_gradkit.utils.patches import Patches


class WithoutGraph:
    """Chunks would have statistics of their own. So a run that has lacked memory runs whole batches, with no graph."""

    def __init__(self, context: RunContext) -> None:
        self._trainer, self._stats = context.trainer, context.stats
        self._state, self._needs_graph = ModuleState(context.backend.model), False
        if not is_sharded(context.trainer.strategy):  # there no rank can try again alone
            wrap_seam(context.patches, context.trainer, "epoch", self._epoch)

    def _epoch(self, original: Callable[[], None]) -> None:
        with Patches() as patches:
            if self._trainer.fit_loop._skip_backward and self._stats.counts["oom_events"]:
                wrap_own_step(patches, self._trainer, self._step)
            original()

    def _step(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        if self._trainer.training and not self._needs_graph:
            before, module = self._state.snapshot(), self._trainer.lightning_module
            forward = module.forward
            try:
                with torch.no_grad():
                    return original(*args, **kwargs)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
            self._needs_graph = True  # the step may take a gradient itself, as for a penalty
            before.restore()
            if module.forward != forward:  # under DDP, Lightning leads it to the step for one call
                module.forward = forward  # type: ignore[method-assign]
        return original(*args, **kwargs)
