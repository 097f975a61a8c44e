"""What the chunks of a batch gave, and what the whole batch would have."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from lightning_gradkit.batches.joining import Guess
from lightning_gradkit.batches.merging import Clues, merged
from lightning_gradkit.batches.rebuilding import Rebuilt, rebuilt
from lightning_gradkit.batches.weighing import Chunk
from lightning_gradkit.batches.writing_back import Written, write_back
from lightning_gradkit.ops.scalars import ObservedScalars
from lightning_gradkit.ops.tensors import on_one_device
from lightning_gradkit.trainer.deferred_logs import LogCall, is_nan, merged_calls, reduction_of


@dataclass(frozen=True)
class Result:
    """One step's output, its `self.log` calls, and for part of a batch how it computed its scalars.

    `given` is that part as it was before the step, which may write into it.
    """

    chunk: Chunk
    output: object
    calls: list[LogCall]
    scalars: ObservedScalars | None
    given: object = None


class Whole:
    """Puts the results of a batch's chunks together.

    Attributes:
        guesses: The names of the values that may not be those of the whole batch, by what was done with them.
    """

    def __init__(self, results: Sequence[Result]) -> None:
        self._results, self._sizes = results, [result.chunk.samples for result in results]
        self.guesses: dict[Guess, dict[str, None]] = {}

    def calls(self) -> list[LogCall]:
        calls = []
        for name in dict.fromkeys(call.name for result in self._results for call in result.calls):
            alike = [[call for call in result.calls if call.name == name] for result in self._results]
            values = [each[-1].value if each else None for each in alike]
            found = merged_calls(alike, self._weights(values), self._sizes, are_denominators=lambda _: False)
            is_once = all(len(each) <= 1 for each in alike)
            # In chunks of one size, the count in `mean * count` looks like a constant.
            is_clear = reduction_of(found[0]) == "mean" or len(set(self._sizes)) > 1
            whole = self._rebuilt(values) if is_once and is_clear else None
            is_sure = whole is not None and whole.is_sure
            is_guess = not (is_sure or self._says_its_counts(alike)) and reduction_of(found[-1]) == "mean"
            if whole is not None and (is_sure or is_guess):
                found = [replace(found[0], value=whole.value)]
            if is_guess and _may_differ(values):
                self._note(Guess.BY_ROWS, name)
            calls += found
        return calls

    def output(self, *, is_prediction: bool) -> object:
        outputs, chunks = [result.output for result in self._results], [result.chunk.data for result in self._results]
        clues = Clues(self._if_sure, self._weights, self._note, is_prediction)
        return merged(outputs, self._sizes, self._sizes, chunks, clues)

    def write_into(self, batch: object) -> None:
        write_back(batch, [Written(each.given, each.chunk.data, each.chunk.samples) for each in self._results])

    def _note(self, guess: Guess, name: str) -> None:
        self.guesses.setdefault(guess, {})[name] = None

    def _if_sure(self, values: Sequence[object]) -> object:
        return found.value if (found := self._rebuilt(values)) and found.is_sure else None

    def _rebuilt(self, values: Sequence[object]) -> Rebuilt | None:
        """A chunk may lack a value, as one without a row of some class does."""
        pairs = [(result, value) for result, value in zip(self._results, values, strict=True) if value is not None]
        scalars = [result.scalars.of(value) if result.scalars else None for result, value in pairs]
        return rebuilt(scalars, [result.chunk.samples for result, _ in pairs])

    def _weights(self, values: Sequence[object]) -> list[float]:
        """The rows, but none for a mean over nothing."""
        return [
            0 if is_nan(value) and result.scalars and result.scalars.has_empty_mean else result.chunk.samples
            for result, value in zip(self._results, values, strict=True)
        ]

    def _says_its_counts(self, alike: Sequence[Sequence[LogCall]]) -> bool:
        """Whether `batch_size` follows something other than the rows, and so is what the value is a mean over."""
        given = [each[-1].options.get("batch_size") if each else None for each in alike]
        return None not in given and len(set(given)) > 1 and given != self._sizes


def _may_differ(values: Sequence[object]) -> bool:
    """A value that all chunks share is taken for a constant, but for 0, which a contrastive loss gives a lone row."""
    tensors = on_one_device([value for value in values if isinstance(value, Tensor)])
    return any(not (each.equal(tensors[0]) and each) for each in tensors)
