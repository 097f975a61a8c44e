"""The last epoch of `StochasticWeightAveraging`, which runs forward passes alone to refresh BatchNorm's statistics."""

from collections.abc import Callable

import torch

from lightning_gradkit.model.snapshots import ModuleState
from lightning_gradkit.ops.memory import is_out_of_memory
from lightning_gradkit.trainer.context import RunContext


class WithoutGraph:
    """Chunks would have statistics of their own. So a run that has lacked memory runs whole batches, with no graph."""

    def __init__(self, context: RunContext) -> None:
        self._stats, self._state, self._needs_graph = context.stats, ModuleState(context.backend.model), False

    def __call__(self, step: Callable[[], object]) -> object:
        if self._stats.counts["oom_events"] and not self._needs_graph:
            before = self._state.snapshot()
            try:
                with torch.no_grad():
                    return step()
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                self._needs_graph = True  # the step may take a gradient itself, as for a penalty
                before.restore()
        return step()
