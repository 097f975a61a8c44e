"""Passes over some rows of a held batch, which add no gradient and leave no trace."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gradkit.batches.counting import samples_in
from lightning_gradkit.batches.layout import BatchReader
from lightning_gradkit.batches.trees import tensors_in
from lightning_gradkit.core.batch import as_next
from lightning_gradkit.core.retries import SHAPE_ERRORS
from lightning_gradkit.diagnosis.trace import bad_input, gradient_norms, nan_input
from lightning_gradkit.diagnosis.window import HeldBatch, HeldWindow
from lightning_gradkit.model.bindings import assigned_since, held_tensors
from lightning_gradkit.ops.denominator import Denominator, DenominatorReader, Reduction
from lightning_gradkit.ops.graph import leaves
from lightning_gradkit.ops.indexing import CheckedIndices
from lightning_gradkit.ops.losses import replaces_nan
from lightning_gradkit.ops.memory import emptied, is_out_of_memory
from lightning_gradkit.ops.ranking import halves_rows
from lightning_gradkit.ops.tensors import is_cpu
from lightning_gradkit.trainer.numeric_errors import is_numeric_error
from lightning_gradkit.utils.eager import uncompiled

_AFTER_INPUT = ", and "
TOO_LARGE = "memory ran out"


class Outcome(NamedTuple):
    """What is wrong with a pass, if anything, what its loss averages over, and the norm of its gradient.

    Attributes:
        pairs_rows: Whether the loss goes by where in the batch a row is.
        reached: How many parameters it depends on.
    """

    fault: str | None
    denominator: Denominator = Denominator(Reduction.UNKNOWN)
    norm: float = 0.0
    pairs_rows: bool = False
    reached: int = 0


class Rows:
    """One batch's rows. No set of them is run twice.

    Attributes:
        held: The batch.
        size: The number of its rows.
    """

    def __init__(self, window: HeldWindow, held: HeldBatch, reader: BatchReader) -> None:
        self._window, self.held, self._reader = window, held, reader
        self.size = samples_in(held.data, reader.size)
        self._denominators = DenominatorReader()
        self._outcomes: dict[tuple[int, ...], Outcome] = {}
        self._checks_indices = not is_cpu(window.device)

    @torch.enable_grad()  # an input may need a gradient
    def select(self, rows: Sequence[int]) -> object:
        data = self.held.fetched(self.held.data)
        return data if list(rows) == list(range(self.size)) else self._reader.select(data, rows)

    def run(self, rows: Sequence[int]) -> Outcome:
        if (key := tuple(rows)) not in self._outcomes:
            try:
                with self._window.alone():
                    self._outcomes[key] = self._attempt(rows)
            except Exception as error:
                if isinstance(error, IndexError) or not self._checks_indices:
                    raise
                self._checks_indices = False  # under any dispatch mode, `ctc_loss` refuses lengths on the CPU
                return self.run(rows)
        return self._outcomes[key]

    def fault(self, rows: Sequence[int]) -> str | None:
        """Rows that don't fit together are tried in halves, as `OOMSplit` would run them."""
        if (fault := self.run(rows).fault) != TOO_LARGE:
            return fault
        halves = _halves(rows)
        # A half with nothing to count has a loss of NaN, and adds no gradient.
        return next(filter(None, (self.fault(half) for half in halves if self.run(half).denominator.count != 0)), None)

    @cached_property
    def with_bad_input(self) -> set[int]:
        """The rows in which NaN or inf can be seen. A mask's -inf is not counted."""
        found: set[int] = set()
        for _, tensor in tensors_in(self.held.data):
            if _has_rows(tensor, self.size):
                greatest = tensor.unsqueeze(1).amax(dim=tuple(range(1, tensor.dim() + 1))).tolist()
                found.update(row for row, value in enumerate(greatest) if not value < math.inf)
        return found

    def cause(self, row: int, fault: str) -> str:
        data = self.select([row])
        # Lists of samples and graphs have no tensor with rows. An inf there may be a constant that all rows share.
        in_input = bad_input(data) if row in self.with_bad_input else nan_input(data)
        return f"{in_input}{_AFTER_INPUT}{fault}" if in_input else fault

    def leave_unfit_state(self, rows: Sequence[int]) -> bool:
        """Whether a whole batch fails on the hidden state that these rows leave, and not on that of all rows."""
        return self._breaks_next_batch(rows) and not self._breaks_next_batch(range(self.size))

    def _breaks_next_batch(self, rows: Sequence[int]) -> bool:
        model = self._window.model
        with self._window.alone(), uncompiled(), self._with_checks():
            held = held_tensors(model)
            try:
                self._window.loss(self.held, self.select(rows))
                if any(key in held or self._window.may_carry(key) for key in assigned_since(model, held)):
                    self._window.loss(replace(self.held, arguments=as_next(self.held.arguments)))
            except SHAPE_ERRORS as error:
                return not (is_numeric_error(error) or is_out_of_memory(error))
        return False

    def share(self, rows: Sequence[int]) -> float:
        """How much the rows hold of what the batch's loss averages over. A sum has no denominator to lose."""
        whole, part = self._denominators_of(range(self.size)), self._denominators_of(rows)
        if any(each.reduction is Reduction.SUM for each in part) or self._divides_by_constant([*whole, *part]):
            return 1.0
        counts = [sum(math.nan if each.count is None else each.count for each in side) for side in (part, whole)]
        share = counts[0] / counts[1] if counts[1] else math.nan
        return share if 0 < share <= 1 else len(rows) / self.size

    def _denominators_of(self, rows: Sequence[int]) -> list[Denominator]:
        """One for each of the chunks in which the rows fit."""
        if (outcome := self.run(rows)).fault != TOO_LARGE:
            return [outcome.denominator]
        return [each for half in _halves(rows) for each in self._denominators_of(half)]

    def _divides_by_constant(self, chunks: Sequence[Denominator]) -> bool:
        """Chunks of one size have the same divisor also if it is a count, so a single row is asked as well."""
        if {each.reduction for each in chunks} != {Reduction.SCALED_SUM} or len({each.count for each in chunks}) > 1:
            return False
        fitted = {len(rows) for rows, outcome in self._outcomes.items() if outcome.denominator in chunks}
        return len(fitted) > 1 or (fitted != {1} and self.run([0]).denominator.count == chunks[0].count)

    def _with_checks(self) -> AbstractContextManager[object]:
        return CheckedIndices() if self._checks_indices else nullcontext()  # type: ignore[no-untyped-call]

    def _attempt(self, rows: Sequence[int]) -> Outcome:
        try:
            return self._pass(rows)
        except Exception as error:
            if is_numeric_error(error):
                return Outcome(f"`training_step` raises {type(error).__name__}")
            if not is_out_of_memory(error):
                raise
            emptied(error)
            return Outcome(TOO_LARGE)

    def _pass(self, rows: Sequence[int]) -> Outcome:
        with uncompiled():  # each new size would be compiled anew
            with self._with_checks():
                loss = self._window.loss(self.held, self.select(rows))
            if loss is None or not loss.requires_grad:
                return Outcome("the loss is replaced by a constant" if replaces_nan(loss) else None)
            denominator, pairs = self._denominators.read(loss, len(rows)), halves_rows(loss, len(rows))
            reached = len(leaves(loss))
            # A head with no label in these rows has a loss of NaN, which is no fault unless its gradient has.
            if not (loss.isfinite().all() or denominator.has_empty_term):
                return Outcome("the loss is not finite", denominator, 0.0, pairs, reached)
            norm = math.hypot(*gradient_norms(loss, self._window.trained))
        return Outcome(None if math.isfinite(norm) else "the gradient is not finite", denominator, norm, pairs, reached)


def blames_input(cause: str) -> bool:
    """Whether a text from `Rows.cause` names NaN or inf in the row itself."""
    return _AFTER_INPUT in cause


def _halves(rows: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
    if len(rows) == 1:
        raise MemoryError("a single row does not fit")
    return rows[: len(rows) // 2], rows[len(rows) // 2 :]


def _has_rows(tensor: Tensor, size: int) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.is_floating_point() and tensor.shape[:1] == (size,) and tensor.numel() > 0
