"""Finding out whether the chunks of a batch add up to the batch's gradient, by trying it on one chunk."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_gradkit.batches.trees import mapped
from lightning_gradkit.model.isolation import untouched
from lightning_gradkit.model.randomness import Randomness
from lightning_gradkit.ops.coupling import coupling
from lightning_gradkit.ops.memory import is_out_of_memory
from lightning_gradkit.ops.noise import SameNoise
from lightning_gradkit.ops.sketch import coarsest_epsilon, gradient_sketch
from lightning_gradkit.utils.eager import uncompiled

# Gradients this close, relative to their size, are the same in fp32. Coarser types get some steps of their rounding.
TOLERANCE, ROUNDING_STEPS = 1e-4, 2
# A difference is blamed on the split only from this many times the tolerance.
MARGIN = 3
# Without a loss scale, small fp16 gradients vanish.
FP16_SCALE = 256.0

Evaluate = Callable[[Any], tuple[Tensor, float] | None]


class Exactness(Enum):
    EXACT = "exact"
    INEXACT = "inexact"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class SplitVerdict:
    """What the check found.

    Attributes:
        detail: A clause that names the likely cause.
        provisional: Whether the fault lies with these rows, such as that none has a label, so that others may tell.
    """

    exactness: Exactness
    detail: str
    provisional: bool = False


# For a chunk that can't be halved, if its weight is a guess.
UNTRIED_WEIGHT = SplitVerdict(
    Exactness.UNKNOWN,
    "only single rows fit, and one row does not show whether its loss is a sum or a mean over rows "
    "(for a sum, set `loss_reduction='sum'`; for a mean, divide by `len(x)` or take the `mean()` over the rows)",
)


@dataclass(frozen=True)
class _Pass:
    """One forward and backward pass: the sketch of its gradient, and what its graph showed."""

    gradient: Tensor
    weight: float
    tolerance: float
    coupling: str | None

    @property
    def is_finite(self) -> bool:
        return bool(self.gradient.isfinite().all())


def check_split(
    model: nn.Module, evaluate: Evaluate, chunk: Any, parts: Sequence[Any], *, summed: bool
) -> SplitVerdict:
    """Compare the gradient of a chunk with what its parts give when they are weighted as in a split.

    It leaves `.grad`, buffers, metrics, random state and the data as they were. It lets only two errors through:
    running out of memory, and a warning that the user has made an error.

    Args:
        evaluate: Runs `training_step` on this rank alone. It returns the loss with its graph and the weight that a
            split would give it, or None if there is no loss.
        chunk: Data that probably fits.
        parts: Its halves, or nothing if it is one row. Then only the graph and a missing gradient can tell.
        summed: Whether the parts' gradients are added up, rather than averaged.
    """
    if any(is_lazy(parameter) for parameter in model.parameters()):
        return SplitVerdict(Exactness.UNKNOWN, "the model has lazy layers that are not built yet", provisional=True)
    # Some operations, such as flex attention in torch 2.6, refuse to run under a dispatch mode.
    for same_noise in (True, False):
        try:
            trial = _Trial(model, evaluate, same_noise)
            trial.warm_up(chunk)
            return _compare(trial, chunk, parts, summed) if parts else _inspect(trial, chunk)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, Warning):
                raise
            verdict = failed_on_a_half(error)
    return verdict


def failed_on_a_half(error: Exception) -> SplitVerdict:
    first_line = str(error).partition("\n")[0][:200].rstrip(".")
    return SplitVerdict(Exactness.UNKNOWN, f"trying a smaller chunk raised {type(error).__name__}: {first_line}")


class _Trial:
    """Runs passes that all start from the same state."""

    def __init__(self, model: nn.Module, evaluate: Evaluate, same_noise: bool) -> None:
        self._model, self._evaluate, self._same_noise = model, evaluate, same_noise
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._scale: float | None = None

    def warm_up(self, data: Any) -> None:
        """One forward pass as training runs it, so that what `evaluate` learns from its first loss holds there too."""
        with untouched(self._model):
            self._evaluate(_copy(data))

    def run(
        self, data: Any, *, total: float | None = None, single_row: bool = False, after: Any = None
    ) -> _Pass | None:
        """A pass, or None without a loss. With `total`, the backward pass starts from the data's share of it.

        With `after`, it starts from what a forward pass over that data leaves in the model.
        """
        with untouched(self._model), ExitStack() as stack:
            if after is not None:
                start = Randomness(self._model).state()
                self._evaluate(_copy(after))
                start.restore()
            if self._same_noise:
                stack.enter_context(uncompiled())
                stack.enter_context(SameNoise())  # type: ignore[no-untyped-call]
            evaluated = self._evaluate(_copy(data))
            if evaluated is None or evaluated[0].grad_fn is None:
                return None
            loss, weight = evaluated
            epsilon, sign = coarsest_epsilon(loss), coupling(loss, single_row=single_row)
            if self._scale is None:
                self._scale = FP16_SCALE if epsilon == torch.finfo(torch.float16).eps else 1.0
            # Each row then gets the very gradient that it gets in the whole chunk, and is rounded alike.
            scale = self._scale * (weight / total if total and weight else 1.0)
            gradient = gradient_sketch(loss, self._parameters, scale) / scale
        return _Pass(gradient, weight, max(TOLERANCE, ROUNDING_STEPS * epsilon), sign)

    def first(self, data: Any, *, single_row: bool = False) -> _Pass | None:
        found = self.run(data, single_row=single_row)
        if found is not None and not found.is_finite and self._scale != 1:
            self._scale = 1.0
            return self.run(data, single_row=single_row)
        return found

    def redrawn(self, data: Any) -> _Pass | None:
        """A pass under another random state."""
        with untouched(self._model):
            Randomness(self._model).move_on()
            return self.run(data)


def _copy(data: Any) -> Any:
    """`training_step` may edit its batch in place."""
    return mapped(data, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf)


def _inspect(trial: _Trial, row: Any) -> SplitVerdict:
    found = trial.first(row, single_row=True)
    if found is not None and found.coupling:
        return SplitVerdict(Exactness.INEXACT, found.coupling)
    if found is None or not found.weight:
        return SplitVerdict(Exactness.UNKNOWN, "the row that was tried has nothing to count", provisional=True)
    if not found.is_finite or not found.gradient.any():
        kind = "zero" if found.is_finite else "NaN"
        detail = f"a chunk of one row has a gradient of {kind}, as it does when the loss compares rows with each other"
        return SplitVerdict(Exactness.INEXACT, detail, provisional=True)
    carried = _carried_state(found, trial.run(row, after=row))
    return carried or SplitVerdict(Exactness.EXACT, "the graph of one row shows no sign that rows affect each other")


def _compare(trial: _Trial, chunk: Any, parts: Sequence[Any], summed: bool) -> SplitVerdict:
    whole = trial.first(chunk)
    if whole is None or not whole.weight:
        return SplitVerdict(Exactness.UNKNOWN, "the chunk that was tried has nothing to count", provisional=True)
    if not whole.is_finite:
        return SplitVerdict(Exactness.UNKNOWN, "the chunk that was tried has no finite gradient", provisional=True)
    # First, since the halves of a chunk may not even fit a state that it has left.
    carried = _carried_state(whole, trial.run(chunk, after=chunk))
    if carried and not whole.coupling and _is_steady(trial, chunk, whole):
        return carried
    tried = [trial.run(part, total=None if summed else whole.weight) for part in parts]
    halves = [half for half in tried if half is not None and half.weight]
    if not halves or not all(half.is_finite for half in halves):
        detail = "a chunk has a gradient but its halves have none that is finite, so the loss needs rows together"
        return SplitVerdict(Exactness.INEXACT, whole.coupling or detail)
    if not any(each.gradient.any() for each in (whole, *halves)):
        return SplitVerdict(Exactness.UNKNOWN, "the chunk that was tried has a gradient of zero", provisional=True)
    error = _error(whole, halves, _shares(halves, summed))
    off = f"a chunk's gradient is {_percent(error)} off when it is split"
    # In half precision the tolerance is too wide to clear a loss whose graph speaks against it.
    if whole.coupling and error > TOLERANCE / 10:
        return SplitVerdict(Exactness.INEXACT, f"{off}: {whole.coupling}")
    if error <= whole.tolerance:
        return carried or SplitVerdict(Exactness.EXACT, "a chunk and its halves have the same gradient")
    again = trial.redrawn(chunk)
    if again is None or not _error(whole, [again], [1.0]) <= error / 10:
        detail = "`training_step` gives another gradient each time it runs, in a way that the check can't hold still"
        return SplitVerdict(Exactness.UNKNOWN, detail)
    if error <= MARGIN * whole.tolerance:
        return SplitVerdict(Exactness.UNKNOWN, f"{off}, which rounding may explain")
    return SplitVerdict(Exactness.INEXACT, f"{off}: {_cause(whole, halves, summed)}")


def _is_steady(trial: _Trial, chunk: Any, first: _Pass) -> bool:
    """A random generator that the check can't put back also gives each pass another gradient."""
    again = trial.run(chunk)
    return again is not None and _error(first, [again], [1.0]) <= first.tolerance


def _carried_state(alone: _Pass, later: _Pass | None) -> SplitVerdict | None:
    """A split runs its chunks in turn, so each finds what the one before has written."""
    if later is None or not (error := _error(alone, [later], [1.0])) > MARGIN * alone.tolerance:
        return None
    return SplitVerdict(
        Exactness.INEXACT,
        f"a chunk's gradient is {_percent(error)} off when it follows another: `training_step` changes something "
        "that it reads, such as a queue, a running centre or a hidden state",
    )


def _shares(halves: list[_Pass], summed: bool) -> list[float]:
    total = sum(half.weight for half in halves)
    return [1.0 if summed else half.weight / total for half in halves]


def _error(whole: _Pass, halves: list[_Pass], shares: list[float]) -> float:
    """The distance relative to the halves' own sizes, since their sum may cancel to little but rounding."""
    terms = torch.stack([share * half.gradient for share, half in zip(shares, halves, strict=True)])
    size = max(float(terms.norm(dim=1).sum()), float(whole.gradient.norm()))
    return float((terms.sum(0) - whole.gradient).norm()) / size if size else 0.0


def mistaken_reduction(summed: bool) -> str:
    taken, found = ("sum", "mean") if summed else ("mean", "sum")
    return f"the loss is a {found} over rows but is taken for a {taken}, so set `loss_reduction={found!r}`"


def _cause(whole: _Pass, halves: list[_Pass], summed: bool) -> str:
    if _error(whole, halves, _shares(halves, not summed)) <= whole.tolerance:
        return mistaken_reduction(summed)
    basis = torch.stack([half.gradient for half in halves], dim=1)
    best = (torch.linalg.pinv(basis) @ whole.gradient).tolist()
    if _error(whole, halves, best) <= whole.tolerance and whole.gradient.count_nonzero() > len(halves):
        return "the loss is a mean over something other than what the chunks are weighted by, which `weight_by` sets"
    return "its rows affect each other, as they do in a contrastive or paired loss and in statistics of the batch"


def _percent(error: float) -> str:
    return f"{error:.0%}" if error >= 0.1 else f"{100 * error:.2g}%"
