"""A micro-batch, and what came of running it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from lightning_gradkit.batches.weighing import Weight, stands_for_error
from lightning_gradkit.core.timer import Phase
from lightning_gradkit.distributed.sync import RankStatus


class MicroBatchStatus:
    """What became of a micro-batch. A window holds on to this, and not to the data.

    Attributes:
        kept: Whether its gradient still counts.
        divisor: What turns its loss into a mean.
        factor: What its gradient is multiplied by after backward, beside the window's own correction.
        parts: The samples and the count of each chunk that added a gradient, if the engine ran them.
    """

    def __init__(self) -> None:
        self.kept, self.divisor, self.factor = True, 1.0, 1.0
        self.parts: Sequence[tuple[int, float]] = ()

    def keep(self, divisor: float, parts: Sequence[tuple[int, float]] = ()) -> None:
        self.kept, self.divisor, self.parts = True, divisor, parts

    def rescale(self, factor: float) -> None:
        self.factor = factor

    def drop(self) -> None:
        self.kept = False


@dataclass(frozen=True)
class MicroBatch:
    """One call of `training_step`.

    Attributes:
        arguments: Its arguments by name. There are none if the loader gave None, and no "batch" if the
            step fetches its own data.
        index: Its index in the epoch.
        opens_window: Whether no gradient from an earlier batch is waiting for a step.
        is_filler: Whether it stands for no batch of the loader, and only carries an optimizer step.
    """

    arguments: Mapping[str, object]
    index: int
    opens_window: bool
    is_filler: bool = False
    status: MicroBatchStatus = field(default_factory=MicroBatchStatus)

    @property
    def data(self) -> object:
        return self.arguments.get("batch")


def as_next(arguments: Mapping[str, object]) -> dict[str, object]:
    """The arguments of `training_step` with the next index, which does not reset a state that index 0 does."""
    index = arguments.get("batch_idx")
    return {**arguments, **({"batch_idx": index + 1} if isinstance(index, int) else {})}


@dataclass(frozen=True)
class Forward:
    """What a forward pass gave.

    Attributes:
        output: What `training_step` returned. None means that it declined the batch.
        loss: The loss in it, or None if `training_step` runs backward by itself.
        logs: What it logged, held back until it is known that the batch counts.
    """

    output: object
    loss: Tensor | None
    logs: Sequence[object] = ()


@dataclass(frozen=True)
class ChunkResult:
    """A whole batch, or part of one, that came through.

    `loss` is detached, and None if it added no gradient. A part keeps its `data`, whose shapes guide the merging.
    """

    forward: Forward
    loss: Tensor | None
    samples: int
    weight: Weight
    data: object = None


@dataclass(frozen=True)
class MemoryFailure:
    """Memory ran out in a micro-batch.

    Attributes:
        phase: Where it first did.
        error: That first error; None for a batch that was cut up front, because its like had failed lately.
        shapes: The shapes of the batch's tensors.
        recovered: Whether the batch came through all the same.
        reason: If not, why it was not split. It completes "The batch was dropped because ...".
        stop: The message with which all ranks must stop, if they must.
        is_other_fault: Whether `error` has turned out not to be a lack of memory, and is raised as it was.
    """

    phase: Phase
    error: BaseException | None
    shapes: list[str]
    recovered: bool
    reason: str | None = None
    stop: str | None = None
    is_other_fault: bool = False


@dataclass(frozen=True)
class MicroBatchResult:
    """How a micro-batch went on this rank.

    Attributes:
        samples: Its size.
        chunks: The chunks that it came through in: one as a rule, and none if it failed or had no data.
        failure: The lack of memory that it met, if any.
        has_partial_grad: Whether it failed after part of its gradient had reached `.grad`.
        has_reduced: Whether this rank has averaged its gradients with the others in this micro-batch.
        abandoned: Whether it was given up because memory ran out on another rank.
        statuses: Every rank's status, if the runner has exchanged them on its way. It has on all ranks, or on none.
    """

    samples: int = 0
    chunks: Sequence[ChunkResult] = ()
    failure: MemoryFailure | None = None
    has_partial_grad: bool = False
    has_reduced: bool = False
    abandoned: bool = False
    statuses: Sequence[RankStatus] = ()

    @property
    def count(self) -> float:
        """Its weight in the window."""
        return sum(chunk.weight.count for chunk in self.chunks)

    @property
    def failed(self) -> bool:
        return self.abandoned or (self.failure is not None and not self.failure.recovered)

    @property
    def status(self) -> RankStatus:
        return RankStatus(
            dropped=not self.count,
            failed=self.failed,
            has_event=self.failure is not None,
            split=len(self.chunks) > 1,
            spoils_window=self.has_partial_grad and self.has_reduced,
            raised=any(stands_for_error(chunk.forward.output) for chunk in self.chunks),
        )
