"""Keeping a gradient that was not applied out of later steps, under DDP's PowerSGD hook.

The hook adds what compression left out of one gradient to the next, and starts from the last one's factors. A
skipped spike would come back through the first, and NaN would stay in both for good. Both are cleared, as they are
in a resumed run: putting back the earlier ones would take memory for another set of gradients.
"""

from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.records import SkipReason
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.core.stats import RunStats
from lightning_gradkit.core.step import Step
from lightning_gradkit.utils.classes import is_a


class CompressionReset(Stage):
    """Acts on events that all ranks share, because their factors must stay equal.

    Args:
        ddp: The wrapped model. Its hook may be registered later.
        stats: The run's counts, which show a rollback.
    """

    def __init__(self, ddp: DistributedDataParallel, stats: RunStats) -> None:
        self._ddp, self._stats = ddp, stats
        self._rollbacks, self._awaits_verdict = stats.counts["rollbacks"], False

    @override
    def before_forward(self, batch: MicroBatch) -> None:
        # A pass before the verdict is the window running again, without its bad samples.
        if self._awaits_verdict or self._rollbacks != self._stats.counts["rollbacks"]:
            self._reset()

    @override
    def before_hooks(self, step: Step) -> None:
        self._awaits_verdict = True

    @override
    def after_step(self, step: Step) -> None:
        self._awaits_verdict = False
        if step.skip_reason not in (None, SkipReason.EMPTY):
            self._reset()

    def _reset(self) -> None:
        self._rollbacks, self._awaits_verdict = self._stats.counts["rollbacks"], False
        for _, state in self._ddp._comm_hooks:
            if is_a(state, "PowerSGDState"):
                for name in ("error_dict", "p_memory_dict", "q_memory_dict"):
                    getattr(state, name).clear()
