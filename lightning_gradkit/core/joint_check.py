"""Finding out whether a split is exact, for a model that no rank can run alone.

Gradients may be sharded, so this compares losses: that of one chunk with those of its halves, on all ranks at once.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from lightning_gradkit.batches.exactness import (
    MARGIN,
    ROUNDING_STEPS,
    UNTRIED_WEIGHT,
    Exactness,
    SplitVerdict,
    mistaken_reduction,
)
from lightning_gradkit.batches.split_weighing import SplitWeigher
from lightning_gradkit.batches.splitting import Splitter
from lightning_gradkit.batches.weighing import Chunk
from lightning_gradkit.core.batch import Forward, MicroBatch
from lightning_gradkit.core.joint_attempts import JointAttempts, Setback
from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.ops.coupling import coupling
from lightning_gradkit.ops.graph import nodes
from lightning_gradkit.ops.losses import plain_value
from lightning_gradkit.ops.noise import SameNoise
from lightning_gradkit.ops.sketch import coarsest_epsilon
from lightning_gradkit.utils.eager import uncompiled

# Losses this close, relative to their size, are the same in fp32.
TOLERANCE = 1e-5
_COLLECTIVE = re.compile(r"all_?(gather|reduce|to_?all)|gather_?layer|sync", re.IGNORECASE)
_COUPLED = "its rows affect each other, as they do in a contrastive loss and in statistics of the batch"


@dataclass(frozen=True)
class _Loss:
    value: float
    count: float
    tolerance: float
    coupling: str | None
    crosses_ranks: bool
    is_guess: bool = False


class JointCheck:
    """Every rank must make the same calls, and all get the same verdict."""

    def __init__(self, attempts: JointAttempts, splitter: Splitter, control: ControlGroup) -> None:
        self._attempts, self._splitter, self._control = attempts, splitter, control
        self._verdict: SplitVerdict | None = None

    def verdict(self, batch: MicroBatch, parts: list[Chunk], weigher: SplitWeigher) -> SplitVerdict | Setback:
        """The check runs until some rows have told, which as a rule is once."""
        if self._verdict is not None:
            return self._verdict
        chunk = max(parts, key=lambda part: part.samples)
        halves = self._splitter.parts_if_any(chunk)
        passes = 2 + int(self._control.max([len(halves)])[0])
        losses = self._attempts.dry_run(batch, [chunk, chunk, *halves], passes, partial(_read, weigher), _same_noise)
        if isinstance(losses, Setback):
            if losses.abandoned.fault is None:
                return losses
            found = SplitVerdict(Exactness.UNKNOWN, f"trying a smaller chunk raised {losses.abandoned.fault[1][:200]}")
        else:
            found = self._worst(_compare(*losses, summed=weigher.summed))
        self._verdict = None if found.provisional else found
        return found

    def _worst(self, own: SplitVerdict) -> SplitVerdict:
        texts = self._control.texts(json.dumps([own.exactness.value, own.detail, own.provisional]))
        verdicts = [SplitVerdict(Exactness(name), *rest) for name, *rest in map(json.loads, texts)]
        order = [Exactness.INEXACT, Exactness.UNKNOWN, Exactness.EXACT]
        return min(verdicts, key=lambda each: (each.provisional, order.index(each.exactness)))


@contextmanager
def _same_noise() -> Iterator[None]:
    with uncompiled(), SameNoise():  # type: ignore[no-untyped-call]
        yield


def _read(weigher: SplitWeigher, chunk: Chunk, forward: Forward) -> _Loss:
    loss = forward.loss
    if loss is None:
        return _Loss(0.0, 0.0, TOLERANCE, None, False)
    count = weigher.weigh(chunk, forward.output, loss).count
    tolerance = max(TOLERANCE, ROUNDING_STEPS * coarsest_epsilon(loss))
    sign = coupling(loss, single_row=chunk.samples == 1)
    crosses_ranks = any(_COLLECTIVE.search(node.name()) for node in nodes(loss))
    return _Loss(float(plain_value(loss).sum()), count, tolerance, sign, crosses_ranks, weigher.is_guess)


def _inspect(row: _Loss) -> SplitVerdict:
    """A chunk that can't be halved has only its graph to tell."""
    if row.coupling:
        return SplitVerdict(Exactness.INEXACT, row.coupling)
    if row.crosses_ranks:
        return SplitVerdict(Exactness.UNKNOWN, "its loss uses other ranks' rows, and one row has no halves")
    if row.is_guess:
        return UNTRIED_WEIGHT
    return SplitVerdict(Exactness.EXACT, "the graph of one row shows no sign that rows affect each other")


def _compare(whole: _Loss, again: _Loss, *parts: _Loss, summed: bool) -> SplitVerdict:
    halves = [half for half in parts if half.count]
    if not (whole.count and math.isfinite(whole.value)) or (parts and not halves):
        return SplitVerdict(Exactness.UNKNOWN, "the chunks that were tried have nothing to count", provisional=True)
    if not parts:
        return _inspect(whole)
    total = sum(half.count for half in halves)
    terms = [half.value * (1.0 if summed else half.count / total) for half in halves]
    size = max(abs(whole.value), sum(map(abs, terms))) or 1.0
    error = abs(sum(terms) - whole.value) / size
    off = f"a chunk's loss is {100 * error:.2g}% off when it is split"
    if whole.coupling and not error <= TOLERANCE / 10:
        return SplitVerdict(Exactness.INEXACT, f"{off}: {whole.coupling}")
    if error <= whole.tolerance:
        return SplitVerdict(Exactness.EXACT, "a chunk and its halves have the same loss")
    if abs(again.value - whole.value) / size > error / 10:
        return SplitVerdict(Exactness.UNKNOWN, "`training_step` gives another loss each time it runs")
    if error <= MARGIN * whole.tolerance:
        return SplitVerdict(Exactness.UNKNOWN, f"{off}, which rounding may explain")
    other = sum(half.value * (half.count / total if summed else 1.0) for half in halves)
    is_mistaken = abs(other - whole.value) <= whole.tolerance * size
    return SplitVerdict(Exactness.INEXACT, f"{off}: {mistaken_reduction(summed) if is_mistaken else _COUPLED}")
