"""When to check a submodule that runs in chunks, and what to do about the result."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import nn

from lightning_gradkit.batches.chunk_inputs import Inputs, Run
from lightning_gradkit.batches.chunk_repeats import Repeats
from lightning_gradkit.batches.chunk_trials import Saved, Trials, attribute_tensors, updated_again
from lightning_gradkit.batches.chunk_weights import WrittenWeights
from lightning_gradkit.batches.chunking import Attempt, Chunker, Target, first_rows
from lightning_gradkit.batches.trees import tensors_in
from lightning_gradkit.model.buffers import all_modules
from lightning_gradkit.ops.graph import has_graph
from lightning_gradkit.ops.memory import emptied, is_out_of_memory
from lightning_gradkit.ops.passes import in_backward
from lightning_gradkit.utils.messages import Notices

# These make two chunks of different sizes, neither of them a single row.
ROWS_TRIED = 5
# A branch that starts at zero hides what it mixes, so the check is repeated.
CHECKED_CALLS = (1, 16, 256, 4096)
# A bias that starts at zero makes padding look right for one step.
CHECKED_RAGGED_CALLS = (2, 4, *CHECKED_CALLS)
MOST_SHORTAGES = 8
_SWITCHED = (
    "backward computed it again and got another result, so this step's gradient is wrong. Something that it reads had "
    "changed since the call, such as a global, a config object or a buffer's values. Pass that as an argument, or "
    "assign it to an attribute of the submodule"
)
_BY_ROWS = (
    "over the chunks, by their rows. If it is a loss that averages over tokens, and rows differ in their number, the "
    "gradient is wrong. Return a value for each row or token, and take the mean outside"
)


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
        self._trials, self._notices = Trials(chunker, target, module, model, alone, self._warn), notices
        self._calls: Counter[tuple[bool, ...]] = Counter()
        self._whole_in: set[bool] = set()
        self._shortages = 0
        self._ragged_calls = 0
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
            return self._unchecked(run, inputs)
        return self._checked(run, inputs, rows)

    def _unchecked(self, run: Run, inputs: Inputs) -> object:
        start = self._target.randomness.state()
        attempt = self._attempt(run, inputs)
        if not attempt.is_ragged or in_backward() or (fault := self._ragged_fault(run, inputs)) is None:
            return attempt.accept()
        self._stop_chunking(self._module.training, fault)
        del attempt
        start.restore()
        return run(inputs)

    def _checked(self, run: Run, inputs: Inputs, rows: Inputs) -> object:
        self._is_comparing |= torch.is_grad_enabled()
        # The real pass comes first, so that whatever it caches is computed as training needs it.
        before, earlier = Saved(self._model, self._target.randomness), attribute_tensors(self._model)
        weights = WrittenWeights(self._module, with_trained=not self._calls[self._kind])
        attempt = self._attempt(run, inputs)
        has_set_weights = weights.end_call()
        self._calls[self._kind] += 1
        self._most_hooks[self._kind] = max(self._most_hooks[self._kind], self._hooks())
        results = [tensor for _, tensor in tensors_in([attempt.output, attempt.collected])]
        is_teacher = self._model.training and not any(map(has_graph, results))
        self._trials.watch(earlier, is_teacher=is_teacher)
        fault = _tried(partial(self._fault, run, inputs, rows, is_teacher=is_teacher), self._give_up)
        if fault is None and attempt.is_ragged:
            fault = self._ragged_fault(run, inputs)
        if moved := weights.written_again():
            fault = updated_again(moved)
        if fault is None and any(not tensor.dim() and has_graph(tensor) for tensor in results):
            self._warn("scalar", f"averages a scalar that `{self._target.name}` returns {_BY_ROWS}.")
        if fault is None and not has_set_weights:
            return attempt.accept()
        del attempt, results
        before.restore()
        weights.restore()
        if fault is not None:
            self._stop_chunking(self._module.training, fault)
            return run(inputs)
        _tried(partial(self._trials.initialise, run, inputs), self._has_raised)
        return self._unchecked(run, inputs)

    def _fault(self, run: Run, inputs: Inputs, rows: Inputs, *, is_teacher: bool) -> str | None:
        if fault := self._trials.of_escapes(run, inputs, is_teacher=is_teacher):
            self._whole_in |= {True, False}  # validation has no graph to show it
        return fault or self._trials.of_rows(run, rows)

    def _ragged_fault(self, run: Run, inputs: Inputs) -> str | None:
        self._ragged_calls += 1
        if self._ragged_calls not in CHECKED_RAGGED_CALLS:
            return None
        fault = _tried(partial(self._trials.of_ragged_output, run, inputs), self._has_raised)
        self._ragged_calls *= fault is None  # the other mode has yet to find it
        return fault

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
        if not (self._is_due and self._chunker.chunks > 1 and self._can_try()):
            return None
        return first_rows(self._target.name, inputs, ROWS_TRIED, self._chunker.chunks)

    def _can_try(self) -> bool:
        """In inference mode, what a trial puts back could never be written to again."""
        is_lazy = any(map(nn.parameter.is_lazy, self._module.parameters()))
        return not (is_lazy or in_backward() or torch.is_inference_mode_enabled())

    def _give_up(self, error: BaseException) -> None:
        """Memory may be short only for now, so the next call tries again."""
        self._shortages += is_out_of_memory(error)
        if is_out_of_memory(error) and self._shortages <= MOST_SHORTAGES:
            self._calls[self._kind] -= 1
            del self._most_hooks[self._kind]
        else:
            self._has_raised(error, "a few rows")

    def _has_raised(self, error: BaseException, rows: str = "the whole batch") -> None:
        detail = str(error).partition("\n")[0][:200]
        self._trials.cannot_tell(f"trying it on {rows} raised {type(error).__name__}: {detail}")

    def _warn(self, topic: str, message: str) -> None:
        self._notices.warn_once(f"chunked_{topic}_{self._target.name}", f"ChunkedForward {message}")


def _tried(trial: Callable[[], str | None], on_error: Callable[[BaseException], None]) -> str | None:
    try:
        return trial()
    except Warning:  # the user has asked for warnings to be errors
        raise
    except Exception as error:
        on_error(emptied(error))
        return None
