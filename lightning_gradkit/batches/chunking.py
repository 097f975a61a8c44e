"""Running a submodule on a few rows at a time, and computing its activations again in backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from lightning_gradkit.batches.chunk_collectors import CallContext, Collectors
from lightning_gradkit.batches.chunk_inputs import ChunkInputs, Inputs, Run, Writes
from lightning_gradkit.batches.chunk_repeats import Repeats
from lightning_gradkit.batches.chunk_settings import Settings
from lightning_gradkit.batches.layout import BatchReader, UnknownLayoutError
from lightning_gradkit.batches.merging import merged
from lightning_gradkit.batches.trees import children, tensors_in
from lightning_gradkit.model.randomness import Randomness, RandomState
from lightning_gradkit.ops.kernels import KernelChoice
from lightning_gradkit.ops.memory import is_out_of_memory

T = TypeVar("T")


class Peers(Protocol):
    """The ranks that must call a submodule equally often, since each call gathers weights from all of them."""

    def max(self, values: Sequence[float]) -> list[float]: ...


class Target(NamedTuple):
    """A submodule's name, the ranks that call it together, its generators, and a way to note its settings."""

    name: str
    peers: Peers
    randomness: Randomness
    settings: Callable[[], Settings]


class Attempt(NamedTuple):
    """A call's output, what hooks collected in it, and its effects on the caller.

    The effects wait, so that the call can still be made another way. `is_ragged` says that the chunks' outputs differ
    in more than their rows, so that the way in which they are joined is a guess.
    """

    output: object
    collected: Sequence[object] = ()
    effects: Sequence[Callable[[], object]] = ()
    is_ragged: bool = False

    def accept(self) -> object:
        for effect in self.effects:
            effect()
        return self.output


class Chunker:
    """Wraps the `forward` of any number of submodules.

    Attributes:
        chunks: The number of chunks. It only rises.
    """

    def __init__(self, chunks: int) -> None:
        self.chunks = chunks
        self._most_rows = 0
        # The submodules whose output, for a single row, does not show where the rows are.
        self._needs_a_pair: set[str] = set()

    def use_more_chunks(self) -> bool:
        """Double the chunks. Returns False if each has had only one row already."""
        if self.chunks >= self._most_rows:
            return False
        self.chunks *= 2
        return True

    def forward(self, target: Target, run: Run, inputs: Inputs) -> object:
        return self.attempt(target, run, inputs).accept()

    def attempt(self, target: Target, run: Run, inputs: Inputs, repeats: Repeats | None = None) -> Attempt:
        name, peers = target.name, target.peers
        while True:
            parts, sizes, fewest_rows = self._cut(name, inputs, peers)
            if not parts:
                return Attempt(run(inputs))
            chunks, collectors = ChunkInputs(name, parts), Collectors()
            results = _run_chunks(target, run, chunks, collectors, repeats)
            outputs, writes = [output for output, _ in results], [each for _, some in results for each in some]
            ragged = [collectors.is_ragged]
            merge = partial(merged, sizes=sizes, weights=sizes, chunks=parts, on_ragged=partial(ragged.append, True))
            lists = collectors.joined(merge)
            is_unclear = max(sizes) == 1 and (bool(lists) or _hides_its_rows(outputs[0]))
            if not 1 < len(parts) == fewest_rows or not peers.max([is_unclear])[0]:
                effects = [partial(chunks.write_back, writes), *(partial(held.extend, new) for held, new in lists)]
                return Attempt(merge(outputs), [each for _, new in lists for each in new], effects, any(ragged))
            self._needs_a_pair.add(name)

    def _cut(self, name: str, inputs: Inputs, peers: Peers) -> tuple[list[Any], list[int], int]:
        """The chunks, their sizes, and the fewest rows that any of the peers has."""
        reader = BatchReader(collated=True)
        with _explained(name):
            rows = reader.size(inputs)
            *negated, needs_a_pair = peers.max([-self.chunks, -rows, name in self._needs_a_pair])
            chunks, fewest_rows = (-int(each) for each in negated)
            most = fewest_rows - 1 if fewest_rows > 1 and needs_a_pair else fewest_rows
            spans = list(pairwise(_edges(rows, min(chunks, most))))
            parts = [reader.take(inputs, start, stop) for start, stop in spans]
        self._most_rows = max(self._most_rows, fewest_rows)
        return parts, [stop - start for start, stop in spans], fewest_rows


def first_rows(name: str, inputs: Inputs, most: int, chunks: int) -> Inputs | None:
    """At least two, and otherwise no more than one of so many chunks has. None if there is only one."""
    reader = BatchReader(collated=True)
    with _explained(name):
        rows = reader.size(inputs)
        return cast("Inputs", reader.take(inputs, 0, max(2, min(most, -(-rows // chunks))))) if rows > 1 else None


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UnknownLayoutError as error:
        if error.__cause__ is not None and is_out_of_memory(error.__cause__):
            raise error.__cause__ from None
        raise ValueError(
            f"ChunkedForward can't cut the inputs of `{name}` along dimension 0: {error}. Name a submodule all of "
            "whose inputs have a row for each sample."
        ) from None


def _edges(rows: int, count: int) -> list[int]:
    """Chunks of different sizes show which dimension of an output holds the rows. An LSTM's state has them in 1."""
    edges = [rows * index // (count or 1) for index in range(count + 1)]
    if 1 < count < rows and not rows % count:
        edges[1] += 1
    return edges


def _hides_its_rows(output_of_one_row: object) -> bool:
    is_square = any(tensor.shape[:2] == (1, 1) for _, tensor in tensors_in(output_of_one_row))
    return is_square or _has_a_one(output_of_one_row)


def _has_a_one(node: object, depth: int = 4) -> bool:
    """A list of one may hold the row or a distribution's transform, and a 1 in a shape may count rows or channels."""
    if (isinstance(node, list) and len(node) == 1) or (isinstance(node, torch.Size) and 1 in node):
        return True
    return depth > 0 and any(_has_a_one(each, depth - 1) for each in (children(node) or {}).values())


def _run_chunks(
    target: Target, run: Run, chunks: ChunkInputs, collectors: Collectors, repeats: Repeats | None
) -> list[tuple[object, Writes]]:
    def first(index: int) -> tuple[object, Writes]:
        output, writes = chunks.run(index, run)
        collectors.end_chunk()
        if repeats:
            repeats.note(index, output)
        return output, writes

    if not torch.is_grad_enabled():
        return [first(index) for index in range(len(chunks))]
    settings, context, kernels = target.settings(), CallContext(), KernelChoice()

    def again(index: int) -> None:
        chunks.require_unchanged()
        with settings.restored(), kernels.restored():
            output, _ = chunks.run(index, run)
        if repeats:
            repeats.compare(index, output)

    # Backward's pass otherwise ends at the last activation that it needs, before there is an output.
    with set_checkpoint_early_stop(False) if repeats else nullcontext():
        passes = [(partial(first, i), partial(context.run, partial(again, i))) for i in range(len(chunks))]
        results = [_recomputed(*pair, target.randomness) for pair in passes]
    settings.end_call()
    return results


def _recomputed(run: Callable[[], T], again: Callable[[], None], randomness: Randomness) -> T:
    """Checkpointing by itself keeps only torch's random state, only on its arguments' devices, and not on MPS."""
    first: list[RandomState] = []
    waiting = [run]  # the graph holds this function, and must not hold what the first pass collected

    def with_the_same_draws(*_: Tensor) -> T | None:
        now = randomness.state()
        if not first:
            first.append(now)
            now.restore()  # This makes cuDNN's RNNs seed their own dropout anew, as they will the second time.
            return waiting.pop()()
        first[0].restore()
        try:
            again()
        finally:
            now.restore()
        return None

    # These tell it whose autocast to keep.
    marks = [torch.empty(0, device=device) for device in randomness.accelerators]
    return cast("T", checkpoint(with_the_same_draws, *marks, use_reentrant=False, preserve_rng_state=False))
