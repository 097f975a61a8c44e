"""Finding out whether a submodule gives in chunks what it gives whole, by trying both on a few rows."""

import warnings
from collections import Counter, deque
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
from lightning_gradkit.batches.chunk_repeats import Repeats
from lightning_gradkit.batches.chunking import Attempt, Chunker, Target, first_rows
from lightning_gradkit.batches.trees import cloned, tensors_in
from lightning_gradkit.model.attributes import MOST_ENTRIES, MOST_SEARCHED, TORCHS_OWN, AttributeSnapshot
from lightning_gradkit.model.buffers import all_modules
from lightning_gradkit.model.groups import plain_name
from lightning_gradkit.model.randomness import Randomness
from lightning_gradkit.model.snapshots import ModuleState
from lightning_gradkit.ops.graph import has_graph
from lightning_gradkit.ops.memory import emptied, is_out_of_memory
from lightning_gradkit.ops.noise import SameNoise
from lightning_gradkit.ops.outputs import differ, rounding_step, values_of
from lightning_gradkit.ops.passes import in_backward, trial_pass
from lightning_gradkit.utils.eager import uncompiled
from lightning_gradkit.utils.messages import Notices, truncate_list

# These make two chunks of different sizes, neither of them a single row.
ROWS_TRIED = 5
# A branch that starts at zero hides what it mixes, so the check is repeated.
CHECKED_CALLS = (1, 16, 256, 4096)
MOST_SHORTAGES = 8

_CONTAINERS = (list, tuple, dict, deque)
_UNREPEATABLE = (
    "it gives another result each time that it runs, so backward would not see what forward saw. If it draws from a "
    "generator, make that an attribute of a module. If it reads a counter, advance that in a hook"
)
_MIXES_ROWS = (
    "its result changes when its inputs are cut along dimension 0. If that dimension is time, use `batch_first=True`. "
    "Otherwise name a part of it that treats each row alone"
)
_SWITCHED = (
    "backward computed it again and got another result, so this step's gradient is wrong. Something that it reads had "
    "changed since the call, such as a global, a config object or a buffer's values. Pass that as an argument, or "
    "assign it to an attribute of the submodule"
)
_ESCAPES = (
    "a hook or a layer in it keeps a tensor of shape {} elsewhere than in the output, and would keep only a chunk's. "
    "Return it from `forward`, or name the submodules before and after that layer, and the hooked layer itself. If it "
    "is appended to a list or added to a total, this one step has also counted the chunks'"
)
_BY_ROWS = (
    "over the chunks, by their rows. If it is a loss that averages over tokens, and rows differ in their number, the "
    "gradient is wrong. Return a value for each row or token, and take the mean outside"
)


class _Outcome(NamedTuple):
    """The tensors that a call returned or collected, and those that it left in attributes."""

    output: list[Tensor]
    attributes: dict[str, list[Tensor]]


class _Saved:
    """What a forward pass may change in a model, apart from its parameters, which FSDP may be holding."""

    def __init__(self, model: nn.Module, randomness: Randomness) -> None:
        self.snapshot, self._random_state = ModuleState(model).snapshot(), randomness.state()
        self._attributes, self._collectors = AttributeSnapshot(all_modules(model)), Collectors()

    def restore(self) -> None:
        self._attributes.restore()
        self._collectors.restore()
        self.snapshot.restore()
        self._random_state.restore()


class CheckedChunks:
    """Runs one submodule in chunks, and whole from the call on in which chunks are found to change its result.

    Training and eval mode are judged apart. Calls are also counted apart in validation and without a graph, so that
    those don't use up the checks of training.

    Args:
        chunker: Runs the chunks.
        target: The submodule's name and generators. It must have no peers, since this rank runs its trials alone.
        module: The submodule.
        model: The whole model, where hooks on the submodule may keep things.
        alone: Makes the context for a trial.
        notices: Where warnings go.
    """

    def __init__(
        self,
        chunker: Chunker,
        target: Target,
        module: nn.Module,
        model: nn.Module,
        alone: Callable[[], AbstractContextManager[None]],
        notices: Notices,
    ) -> None:
        self._chunker, self._target, self._module, self._model = chunker, target, module, model
        self._alone, self._notices = alone, notices
        self._calls: Counter[tuple[bool, ...]] = Counter()
        self._whole_in: set[bool] = set()
        self._watched: list[str] = []
        self._shortages = 0
        # From a checked call until the next backward pass, so that all calls of that step are compared.
        self._is_comparing = False
        self._most_hooks: Counter[tuple[bool, ...]] = Counter()

    def __call__(self, run: Run, inputs: Inputs) -> object:
        mode = self._module.training
        if mode in self._whole_in:
            return run(inputs)
        if (rows := self._rows_to_try(inputs)) is None:
            # A check that this call can't have waits for the next.
            self._calls[self._kind] += self._calls[self._kind] + 1 not in CHECKED_CALLS
            return self._attempt(run, inputs).accept()
        self._is_comparing |= torch.is_grad_enabled()
        # The real pass comes first, so that whatever it caches is computed as training needs it.
        before, earlier = _Saved(self._model, self._target.randomness), self._attributes()
        attempt = self._attempt(run, inputs)
        self._calls[self._kind] += 1
        self._most_hooks[self._kind] = max(self._most_hooks[self._kind], self._hooks())
        results = [tensor for _, tensor in tensors_in([attempt.output, attempt.collected])]
        is_teacher = self._model.training and not any(map(has_graph, results))
        self._watched = self._left_by_the_call(earlier, is_teacher)
        if (fault := self._fault(run, inputs, rows, may_be_features if is_teacher else has_graph)) is None:
            if any(not tensor.dim() and has_graph(tensor) for tensor in results):
                self._warn("scalar", f"averages a scalar that `{self._target.name}` returns {_BY_ROWS}.")
            return attempt.accept()
        self._stop_chunking(mode, fault)
        del attempt, results
        before.restore()
        return run(inputs)

    def _attempt(self, run: Run, inputs: Inputs) -> Attempt:
        repeats = Repeats(self._module, partial(self._compared, self._module.training)) if self._is_comparing else None
        attempt = self._chunker.attempt(self._target, run, inputs, repeats)
        if torch.is_grad_enabled() and not any(has_graph(each) for _, each in tensors_in(attempt.output)):
            self._is_comparing = False  # it is frozen, so no backward pass will come
        return attempt

    def _compared(self, mode: bool, differs: bool) -> None:
        self._is_comparing = False
        if differs:
            self._stop_chunking(mode, _SWITCHED, "switched")

    def _stop_chunking(self, mode: bool, fault: str, topic: str = "whole") -> None:
        self._whole_in.add(mode)
        self._warn(topic, f"runs `{self._target.name}` on the whole batch, which saves no memory: {fault}.")

    @property
    def _kind(self) -> tuple[bool, ...]:
        return self._module.training, self._model.training, torch.is_grad_enabled()

    @property
    def _is_due(self) -> bool:
        """A hook that is added in mid-run, as for a second phase of training, calls for a check too."""
        return self._calls[self._kind] + 1 in CHECKED_CALLS or self._hooks() > self._most_hooks[self._kind]

    def _hooks(self) -> int:
        return sum(len(each._forward_hooks) + len(each._forward_pre_hooks) for each in all_modules(self._module))

    def _rows_to_try(self, inputs: Inputs) -> Inputs | None:
        if not self._is_due or self._chunker.chunks < 2 or in_backward():
            return None
        if torch.is_inference_mode_enabled():  # what a trial puts back could never be written to again
            return None
        if any(map(nn.parameter.is_lazy, self._module.parameters())):
            return None
        return first_rows(self._target.name, inputs, ROWS_TRIED, self._chunker.chunks)

    def _left_by_the_call(self, earlier: dict[str, list[Tensor]], is_teacher: bool) -> list[str]:
        """The attributes that a loss may read."""
        old = {id(each) for tensors in earlier.values() for each in tensors}
        return [
            name
            for name, tensors in self._attributes().items()
            if any(
                has_graph(each) or (is_teacher and id(each) not in old and may_be_features(each)) for each in tensors
            )
        ]

    def _fault(self, run: Run, inputs: Inputs, rows: Inputs, counts: Callable[[Tensor], bool]) -> str | None:
        try:
            with uncompiled():
                return self._escape(run, inputs, counts) or copy_context().run(self._try, run, rows)
        except Warning:  # the user has asked for warnings to be errors
            raise
        except Exception as error:
            self._give_up(emptied(error))
            return None
        finally:
            torch.clear_autocast_cache()  # a weight that was cast without a graph would get no gradient

    def _give_up(self, error: BaseException) -> None:
        """Memory may be short only for now, so the next call tries again."""
        self._shortages += is_out_of_memory(error)
        if is_out_of_memory(error) and self._shortages <= MOST_SHORTAGES:
            self._calls[self._kind] -= 1
            del self._most_hooks[self._kind]
        else:
            detail = str(error).partition("\n")[0][:200]
            self._cannot_tell(f"trying it on a few rows raised {type(error).__name__}: {detail}")

    def _escape(self, run: Run, inputs: Inputs, counts: Callable[[Tensor], bool]) -> str | None:
        """Makes the call again and drops it. The model's attributes are put back, and `_compare` judges those."""
        if not (self._model.training or torch.is_grad_enabled()):
            return None
        with self._alone(), trial_pass(), self._undone(run), Escapes() as escapes:
            self._chunker.attempt(self._target, partial(escapes.run, run), inputs)
        if (escaped := escapes.first(counts)) is None:
            return None
        self._whole_in |= {True, False}  # validation has no graph to show it
        return _ESCAPES.format("(jagged)" if escaped.is_nested else tuple(escaped.shape))

    def _try(self, run: Run, rows: Inputs) -> str | None:
        with self._alone(), trial_pass(), _without_graph():
            return self._compare(run, rows)

    def _compare(self, run: Run, rows: Inputs) -> str | None:
        with self._undone(run) as (same_draws, saved):
            first, again = (self._outcome(same_draws, rows) for _ in range(2))
            written = saved.snapshot.buffers.written()
        if written:
            names = truncate_list([f"`{plain_name(name)}`" for name in written], 3)
            return f"each chunk would update {names} again. Name a part of it that has no such buffers"
        differs = partial(differ, step=rounding_step(self._module, first.output))
        if differs(first.output, again.output):
            return _UNREPEATABLE
        whole, chunked = self._without_noise(run, rows, 1), self._without_noise(run, rows, 2)
        if differs(whole.output, chunked.output):
            with self._undone(run):
                self._target.randomness.move_on()
                redrawn = self._without_noise(run, rows, 1)
            if not differs(whole.output, redrawn.output):
                return _MIXES_ROWS
            self._cannot_tell("it draws random numbers in a way that the check can't hold still")
        elif stale := [name for name, left in whole.attributes.items() if differs(left, chunked.attributes[name])]:
            self._warn(
                "attributes",
                f"runs `{self._target.name}` once for each chunk, so {truncate_list(stale, 3)} is not what the whole "
                "batch would leave there. If the loss uses it, the gradient is wrong: return it from `forward`. If "
                "not, store it with `.detach()`.",
            )
        return None

    def _without_noise(self, run: Run, rows: Inputs, chunks: int) -> _Outcome:
        with self._undone(run) as (same_draws, _), SameNoise():  # type: ignore[no-untyped-call]
            in_chunks = partial(Chunker(chunks).forward, self._target, same_draws)
            return self._outcome(in_chunks if chunks > 1 else same_draws, rows)

    @contextmanager
    def _undone(self, run: Run) -> Iterator[tuple[Run, _Saved]]:
        """Gives a `run` that starts from the same random state each time."""
        saved, start = _Saved(self._model, self._target.randomness), self._target.randomness.state()

        def same_draws(inputs: Inputs) -> object:
            start.restore()
            return run(inputs)

        try:
            yield same_draws, saved
        finally:
            saved.restore()

    def _outcome(self, run: Run, rows: Inputs) -> _Outcome:
        collectors = Collectors()
        output = values_of(tensor for _, tensor in tensors_in([run(cloned(rows)), collectors.new_entries()]))
        collectors.restore()
        found = self._attributes()
        left = {name: [each for each in found.get(name, ()) if not each.requires_grad] for name in self._watched}
        return _Outcome(output, {name: values_of(tensors) for name, tensors in left.items()})

    def _attributes(self) -> dict[str, list[Tensor]]:
        """The tensors in each plain attribute, where layers and hooks leave auxiliary losses."""
        return {
            f"`{plain_name(f'{path}.{name}').lstrip('.')}`": [each for each in _members(value) if type(each) is Tensor]
            for path, module in self._model.named_modules()
            for name, value in vars(module).items()
            if name not in TORCHS_OWN and isinstance(value, (Tensor, *_CONTAINERS))
        }

    def _cannot_tell(self, why: str) -> None:
        self._warn(
            "unknown",
            f"can't tell whether `{self._target.name}` gives the same result in chunks: {why}. It does if it treats "
            "each row alone, which `find_sample_leaks` can check.",
        )

    def _warn(self, topic: str, message: str) -> None:
        self._notices.warn_once(f"chunked_{topic}_{self._target.name}", f"ChunkedForward {message}")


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
