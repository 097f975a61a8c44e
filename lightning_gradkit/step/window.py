"""The accumulation window of automatic optimisation.

Each loss is weighted by `count / (size * reference)`, where `reference` is a typical count that all
ranks share, and the sum is corrected once, when the true total is known. That needs no look-ahead
and is linear, so it suits DDP, FSDP and dropped batches. Weighting by the raw count would overflow
fp16, and dividing by a rank's own count would let ranks diverge.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_gradkit.batches.counting import Counting
from lightning_gradkit.core.schedule import Schedule
from lightning_gradkit.core.stats import Ledger
from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.ops.tensors import HALF_DTYPES
from lightning_gradkit.step.context import Fate
from lightning_gradkit.trainer.backend import Host

# The reference falls slowly, so that one short window can't make the next one overflow.
REFERENCE_DECAY = 0.9


class Window:
    """Without a schedule, the edges are those of the Trainer's own `accumulate_grad_batches`.

    Attributes:
        count: The items of the micro-batches that this rank has kept.
        kept: The fate and the number of samples of each.
        total: The items of all ranks, as of the latest micro-batch.
        out_of_memory: Whether any rank has dropped data for lack of memory.
    """

    count: float
    _losses: list[tuple[Tensor, float]]
    kept: list[tuple[Fate, int]]
    corrected: bool

    def __init__(
        self, host: Host, ranks: ControlGroup, ledger: Ledger, schedule: Schedule | None, counting: Counting
    ) -> None:
        self._host, self._ranks, self._ledger = host, ranks, ledger
        self._schedule = schedule
        self.counting = counting
        self._reference = 1.0 if counting.weight_by == "batches" else ledger.window.get("reference", 0.0)
        # Gradients are not checkpointed, so a resumed window keeps its edge but has lost its batches.
        ledger.lose_open_batches()
        self._begin_at(host.batches_begun - int(ledger.window.get("seen", 0)))

    @property
    def size(self) -> int:
        # StochasticWeightAveraging sets the Trainer's own count for its last epoch.
        own: int = self._host.trainer.accumulate_grad_batches
        return own if self._schedule is None or own != 1 else self._schedule(self._host.trainer.global_step)

    def is_full(self, by_trainer: Callable[[], bool]) -> bool:
        """The window test. It counts from the last edge, since a modulo applies batches twice when sizes change."""
        if self._schedule is None or self._host.trainer.accumulate_grad_batches != 1:
            return by_trainer()
        seen = self._host.batches_begun - self._start
        return seen == 0 or seen >= self.size

    def enter(self) -> None:
        self.entered += 1
        self._ledger.window.update(batches=self.entered, seen=self._host.batches_begun - self._start)

    def calibrate(self, count: float | None) -> None:
        """Settle the reference before the first backward pass. Every rank must call this once a window."""
        if not self._reference:
            self._reference = max(self._ranks.gather(count or 0.0)) or 1.0
        elif count and self._ranks.size == 1 and self.size == 1 and self.counting.weight_by != "batches":
            self._reference = count

    def weighted(self, loss: Tensor, count: float) -> Tensor:
        """The loss to run backward from, given one that Lightning has divided by `accumulate_grad_batches`."""
        items = 1.0 if self.counting.summed else count
        weight = items * self._host.trainer.accumulate_grad_batches / (self.size * self._reference)
        return loss if weight == 1 else (loss.float() if loss.dtype in HALF_DTYPES else loss) * weight

    def keep(self, fate: Fate, loss: Tensor, count: float, samples: int) -> None:
        items = 1.0 if self.counting.summed else count
        self._losses.append((loss, items * self._host.trainer.accumulate_grad_batches))
        self.count += count
        fate.divisor = count if self.counting.summed else 1.0
        self.kept.append((fate, samples))

    def mean_loss(self) -> Tensor:
        """The mean loss of this rank's items, or zero if it has none."""
        if len(self._losses) == 1 and self._losses[0][1] == self.count:
            return self._losses[0][0]
        if not self._losses:
            return torch.zeros(())
        losses = torch.stack([loss.reshape(()) for loss, _ in self._losses])
        losses = losses.float() if losses.dtype in HALF_DTYPES else losses
        shares = torch.tensor([items / self.count for _, items in self._losses], dtype=losses.dtype)
        return losses @ shares.to(losses.device, non_blocking=True)

    def discard(self) -> list[tuple[Fate, int]]:
        """Forget this rank's micro-batches, and return them."""
        dropped, self.kept = self.kept, []
        self.count, self._losses = 0.0, []
        return dropped

    def take_correction(self) -> float:
        """The factor that turns the accumulated gradient into the true mean. Asked again, it is 1."""
        if self.corrected:
            return 1.0
        self.corrected = True
        return self.size * self._reference * self._ranks.size / self.total

    def finish(self) -> None:
        if self.total and self.counting.weight_by != "batches":
            mean = self.total / (self._ranks.size * self.entered)
            self._reference = self._ledger.window["reference"] = max(mean, REFERENCE_DECAY * self._reference)
        self._begin_at(self._host.batches_begun)

    def _begin_at(self, position: int) -> None:
        self._start = position
        self._ledger.window.update(batches=0, seen=self._host.batches_begun - position)
        self.entered = 0
        self.count = self.total = 0.0
        self._losses = []
        self.kept = []
        self.corrected = self.out_of_memory = False
