"""The part of the engine that turns several micro-batches into one gradient."""

from collections.abc import Mapping

from torch import Tensor

from lightning_gradkit.batches.weighing import Weight
from lightning_gradkit.core.batch import MicroBatch, MicroBatchResult, MicroBatchStatus
from lightning_gradkit.core.records import DroppedData
from lightning_gradkit.core.step import Step
from lightning_gradkit.distributed.sync import Agreement, RankStatus


class Accumulator:
    """Owns the *window*: the micro-batches since the last optimizer step.

    This class is for a run that leaves accumulation to the framework or to the user's code. The
    methods are in the order of their calls.

    A micro-batch has four measures. Its *samples* are its rows. Its *count* is what its loss averages
    over, and so its weight. Its *items* are what `grad/window_items` logs for it. Its *size* is what
    `samples_per_step` or `tokens_per_step` goes by.
    """

    @property
    def is_empty(self) -> bool:
        """Whether no rank has a gradient waiting in the window."""
        return True

    @property
    def holds_gradient(self) -> bool:
        """Whether this rank's `.grad` has anything in it from the window's earlier micro-batches."""
        return False

    @property
    def promises_mean(self) -> bool:
        """Whether a step gets its window's true mean, also where the framework by itself would give it another."""
        return False

    def begin(self, batch: MicroBatch) -> None:
        """A micro-batch has arrived. Every rank must call this."""

    def enter(self, batch: MicroBatch) -> None:
        """It is about to run. Optimizers such as LBFGS run a batch several times."""

    @property
    def prepares_alone(self) -> bool:
        """Whether `prepare_backward` will neither wait for other ranks nor run the user's code. All ranks agree."""
        return True

    def prepare_backward(self, count: float | None) -> None:
        """Its forward pass is over, or has failed. Every rank must call this."""

    def weighted(self, loss: Tensor, weight: Weight) -> Tensor:
        """The loss for the runner to run backward from."""
        return loss

    def share_of(self, loss: Tensor) -> float:
        """The factor on a loss that the user's code runs backward from."""
        return 1.0

    def status_with(self, result: MicroBatchResult) -> RankStatus:
        """What `add` will return for a micro-batch that has come through. Nothing changes yet."""
        return result.status

    def add(self, batch: MicroBatch, result: MicroBatchResult) -> RankStatus:
        """Keep or drop the micro-batch on this rank."""
        if result.failed:
            batch.status.drop()
        return result.status

    def agree(self, result: MicroBatchResult, agreement: Agreement) -> DroppedData:
        """Follow what all ranks have decided. Returns what this rank has given up in this micro-batch."""
        return DroppedData(1, result.samples) if result.failed else DroppedData()

    def window_loss(self, step: Step, loss: object) -> object:
        """What the optimizer's closure should return in place of the last batch's loss. Skips an empty window."""
        return loss

    def defers(self, step: Step) -> bool:
        """Whether a `step()` call is only to add to the window."""
        return False

    def absorb(self, step: Step) -> None:
        """Take in the gradients of such a call."""

    def normalize(self, step: Step) -> None:
        """Make `.grad` the window's mean."""

    def end_step(self) -> None:
        """The optimizer has stepped on that mean, or the step was skipped."""

    def preview(self, index: int, parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
        """What `normalize` would make of an unscaled gradient of optimizer `index`, which has yet to step."""
        return gradient

    def restart(self, shares: Mapping[MicroBatchStatus, float]) -> None:
        """Empty the window, to be filled again. Where batches weigh the same, those in `shares` weigh that much."""
        raise NotImplementedError("Only a window that the engine runs itself can be run again.")

    def end_window(self) -> None:
        """The framework has closed the window."""

    def step_open_windows(self) -> None:
        """Step on whatever the user's own `step()` calls have left waiting."""

    def state_dict(self) -> dict[str, float]:
        """What a resumed run needs. "batches" is how many, over all ranks, wait for a step."""
        return {}
