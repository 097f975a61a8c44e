"""Extra passes that show whether a submodule gives in chunks what it gives whole."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_gradkit.batches.chunk_collectors import Collectors
from lightning_gradkit.batches.chunk_escapes import Escapes, may_be_features
from lightning_gradkit.batches.chunk_inputs import Inputs, Run
from lightning_gradkit.batches.chunk_weights import counts_over_the_batch
from lightning_gradkit.batches.chunking import Chunker, Target
from lightning_gradkit.batches.trees import cloned, tensors_in
from lightning_gradkit.model.attributes import MOST_ENTRIES, MOST_SEARCHED, TORCHS_OWN, AttributeSnapshot
from lightning_gradkit.model.buffers import all_modules
from lightning_gradkit.model.groups import plain_name
from lightning_gradkit.model.randomness import Randomness
from lightning_gradkit.model.snapshots import ModuleState
from lightning_gradkit.ops.graph import has_graph
from lightning_gradkit.ops.noise import SameNoise
from lightning_gradkit.ops.outputs import differ, mismatch, rounding_step, values_of, whole_numbers_of
from lightning_gradkit.ops.passes import trial_pass
from lightning_gradkit.utils.eager import uncompiled
from lightning_gradkit.utils.messages import truncate_list

# Rounding may change an `argmax`, but not this share of them.
FLIPPED = 0.1
# A few rows may draw the same numbers twice.
REDRAWS = 4

_CONTAINERS = (list, tuple, dict, deque)
_UNREPEATABLE = (
    "it gives another result each time that it runs, so backward would not see what forward saw. If it draws from a "
    "generator, make that an attribute of a module. If it reads a counter, advance that in a hook"
)
_MIXES_ROWS = (
    "its result changes when its inputs are cut along dimension 0. If that dimension is time, use `batch_first=True`. "
    "Otherwise name a part of it that treats each row alone"
)
_ESCAPES = (
    "a hook or a layer in it keeps a tensor of shape {} elsewhere than in the output, and would keep only a chunk's. "
    "Return it from `forward`, or name the submodules before and after that layer, and the hooked layer itself. If it "
    "is appended to a list or added to a total, this one step has also counted the chunks'"
)
_RAGGED = (
    "its chunks give outputs of other widths or in other numbers, and joined they are not the whole batch's. Pad to a "
    "fixed width, turn LayerDrop off, and draw anything that holds for the whole batch outside it"
)
_WHOLE_NUMBERS = (
    "it returns indices, counts or a mask that can't be joined from those of its chunks. Compute them outside it"
)
_FREQUENCIES = "an embedding in it has `scale_grad_by_freq`, which counts over the batch. Name the layers after it"


class _Outcome(NamedTuple):
    """The tensors that a call returned or collected, and those that it left in attributes."""

    output: list[Tensor]
    whole_numbers: list[Tensor]
    attributes: dict[str, list[Tensor]]


class Saved:
    """What a forward pass may change in a model, apart from its parameters, which FSDP may be holding."""

    def __init__(self, model: nn.Module, randomness: Randomness) -> None:
        self.snapshot, self._random_state = ModuleState(model).snapshot(), randomness.state()
        self._attributes, self._collectors = AttributeSnapshot(all_modules(model)), Collectors()

    def restore(self) -> None:
        self._attributes.restore()
        self._collectors.restore()
        self.snapshot.restore()
        self._random_state.restore()


class Trials:
    """Each returns why the submodule must get the whole batch, or None. It runs on this rank alone.

    Args:
        chunker: Runs the chunks.
        target: The submodule's name and generators.
        module: The submodule.
        model: The whole model, where hooks on the submodule may keep things.
        alone: Makes the context for a trial.
        warn: Takes a topic and a message.
    """

    def __init__(
        self,
        chunker: Chunker,
        target: Target,
        module: nn.Module,
        model: nn.Module,
        alone: Callable[[], AbstractContextManager[None]],
        warn: Callable[[str, str], None],
    ) -> None:
        self._chunker, self._target, self._module, self._model = chunker, target, module, model
        self._alone, self._warn = alone, warn
        self._watched: list[str] = []

    def watch(self, earlier: dict[str, list[Tensor]], *, is_teacher: bool) -> None:
        """Compare the attributes that a call has set since then, and that a loss may read."""
        old = {id(each) for tensors in earlier.values() for each in tensors}
        self._watched = [
            name
            for name, tensors in attribute_tensors(self._model).items()
            if any(
                has_graph(each) or (is_teacher and id(each) not in old and may_be_features(each)) for each in tensors
            )
        ]

    def of_escapes(self, run: Run, inputs: Inputs, *, is_teacher: bool) -> str | None:
        """Makes the call again and drops it. The model's attributes are put back, and `of_rows` judges those."""
        if not (self._model.training or torch.is_grad_enabled()):
            return None
        with self._apart(), self._undone(run), Escapes() as escapes:
            self._chunker.attempt(self._target, partial(escapes.run, run), inputs)
        escaped = escapes.first(may_be_features if is_teacher else has_graph)
        return None if escaped is None else _ESCAPES.format("(jagged)" if escaped.is_nested else tuple(escaped.shape))

    def of_rows(self, run: Run, rows: Inputs) -> str | None:
        if torch.is_grad_enabled() and counts_over_the_batch(self._module):
            return _FREQUENCIES
        with self._apart(), _without_graph():
            return copy_context().run(self._compare, run, rows)

    def of_ragged_output(self, run: Run, inputs: Inputs) -> str | None:
        """It takes all rows, since a few may be of one width."""
        with torch.inference_mode(False), self._apart(), _without_graph():
            return None if copy_context().run(self._joins_to_the_whole, run, inputs) else _RAGGED

    def initialise(self, run: Run, inputs: Inputs) -> None:
        """Weights that are set once, as ActNorm's are, must be set from the whole batch. This pass is not undone."""
        start, collectors = self._target.randomness.state(), Collectors()
        try:
            with self._apart(), _without_graph():
                run(cloned(inputs))
        finally:
            collectors.restore()
            start.restore()

    def cannot_tell(self, why: str) -> None:
        self._warn(
            "unknown",
            f"can't tell whether `{self._target.name}` gives the same result in chunks: {why}. It does if it treats "
            "each row alone, which `find_sample_leaks` can check.",
        )

    @contextmanager
    def _apart(self) -> Iterator[None]:
        try:
            with uncompiled(), self._alone(), trial_pass():
                yield
        finally:
            torch.clear_autocast_cache()  # a weight that was cast without a graph would get no gradient

    def _joins_to_the_whole(self, run: Run, inputs: Inputs) -> bool:
        are_ragged: list[bool] = []

        def in_chunks(same_draws: Run, rows: Inputs) -> object:
            attempt = self._chunker.attempt(self._target, same_draws, rows)
            are_ragged.append(attempt.is_ragged)
            return attempt.accept()

        with self._undone(run) as (same_draws, _), SameNoise():  # type: ignore[no-untyped-call]
            chunked = self._outcome(partial(in_chunks, same_draws), inputs)
        if not all(are_ragged):  # it was chance, which the whole batch would have drawn once
            return False
        whole = self._without_noise(run, inputs, 1)
        is_alike = not differ(whole.output, chunked.output, step=rounding_step(self._module, whole.output))
        return is_alike and not self._whole_numbers_differ(run, inputs, whole, chunked, 0)

    def _compare(self, run: Run, rows: Inputs) -> str | None:
        with self._undone(run) as (same_draws, saved):
            first, again = (self._outcome(same_draws, rows) for _ in range(2))
            written = saved.snapshot.buffers.written()
        if written:
            return updated_again(list(map(plain_name, written)))
        differs = partial(differ, step=rounding_step(self._module, first.output))
        if differs(first.output, again.output):
            return _UNREPEATABLE
        whole, chunked = self._without_noise(run, rows, 1), self._without_noise(run, rows, 2)
        if differs(whole.output, chunked.output):
            if not differs(whole.output, self._redrawn(run, rows).output):
                return _MIXES_ROWS
            self.cannot_tell("it draws random numbers in a way that the check can't hold still")
        elif self._whole_numbers_differ(run, rows, whole, chunked, FLIPPED):
            return _WHOLE_NUMBERS
        elif stale := [name for name, left in whole.attributes.items() if differs(left, chunked.attributes[name])]:
            self._warn(
                "attributes",
                f"runs `{self._target.name}` once for each chunk, so {truncate_list(stale, 3)} is not what the whole "
                "batch would leave there. If the loss uses it, the gradient is wrong: return it from `forward`. If "
                "not, store it with `.detach()`.",
            )
        return None

    def _whole_numbers_differ(self, run: Run, rows: Inputs, whole: _Outcome, chunked: _Outcome, share: float) -> bool:
        """Those that are drawn, as a sampled action is, tell nothing."""
        if not mismatch(whole.whole_numbers, chunked.whole_numbers, share=share):
            return False
        redrawn = [self._redrawn(run, rows, times).whole_numbers for times in range(1, REDRAWS + 1)]
        return any(
            mismatch([one], [joined], share=share) and not mismatch([one] * REDRAWS, others, share=0)
            for one, joined, *others in zip(whole.whole_numbers, chunked.whole_numbers, *redrawn, strict=False)
        )

    def _redrawn(self, run: Run, rows: Inputs, times: int = 1) -> _Outcome:
        with self._undone(run):
            for _ in range(times):
                self._target.randomness.move_on()
            return self._without_noise(run, rows, 1)

    def _without_noise(self, run: Run, rows: Inputs, chunks: int) -> _Outcome:
        with self._undone(run) as (same_draws, _), SameNoise():  # type: ignore[no-untyped-call]
            in_chunks = partial(Chunker(chunks).forward, self._target, same_draws)
            return self._outcome(in_chunks if chunks > 1 else same_draws, rows)

    @contextmanager
    def _undone(self, run: Run) -> Iterator[tuple[Run, Saved]]:
        """Gives a `run` that starts from the same random state each time."""
        saved, start = Saved(self._model, self._target.randomness), self._target.randomness.state()

        def same_draws(inputs: Inputs) -> object:
            start.restore()
            return run(inputs)

        try:
            yield same_draws, saved
        finally:
            saved.restore()

    def _outcome(self, run: Run, rows: Inputs) -> _Outcome:
        collectors = Collectors()
        output = [tensor for _, tensor in tensors_in([run(cloned(rows)), collectors.new_entries()])]
        collectors.restore()
        found = attribute_tensors(self._model)
        left = {name: [each for each in found.get(name, ()) if not each.requires_grad] for name in self._watched}
        return _Outcome(
            values_of(output), whole_numbers_of(output), {name: values_of(tensors) for name, tensors in left.items()}
        )


def attribute_tensors(model: nn.Module) -> dict[str, list[Tensor]]:
    """The tensors in each plain attribute, where layers and hooks leave auxiliary losses."""
    return {
        f"`{plain_name(f'{path}.{name}').lstrip('.')}`": [each for each in _members(value) if type(each) is Tensor]
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in TORCHS_OWN and isinstance(value, (Tensor, *_CONTAINERS))
    }


def updated_again(names: list[str]) -> str:
    listed = truncate_list([f"`{name}`" for name in names], 3)
    return f"each chunk would update {listed} again. Name a part of it that has no such state"


@contextmanager
def _without_graph() -> Iterator[None]:
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")  # from reentrant checkpointing
        yield


def _members(value: Any, depth: int = 3) -> list[object]:
    """A long container holds data, and its entries are not looked into."""
    if not depth or not isinstance(value, _CONTAINERS):
        return [value]
    members = list(value.values() if isinstance(value, dict) else value)
    if len(members) > (MOST_ENTRIES if isinstance(value, dict) else MOST_SEARCHED):
        return members
    return [each for member in members for each in _members(member, depth - 1)]
