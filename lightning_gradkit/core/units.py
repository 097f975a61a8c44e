"""Making sure that the ranks' counts are of the same thing."""

import math
import zlib
from collections.abc import Sequence

from typing_extensions import override

from lightning_gradkit.batches.weighing import TOLERANCE, Weigher
from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.records import StepRecord
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.distributed.control import ControlGroup


class UnitAgreement(Stage):
    """Each rank picks the main term of its own first loss, and a term that only some batches have can set them apart.

    One rank's pixels would then outweigh another's boxes for the whole run. The ranks compare their
    choices after each batch until all have made one, which is nearly always at the first. They also compare the
    factors on those terms, which no schedule would set apart.
    """

    def __init__(self, weigher: Weigher, control: ControlGroup) -> None:
        self._weigher, self._control = weigher, control
        self._is_settled = control.size == 1 or not weigher.counting.reads_loss

    @override
    def after_batch(self, batch: MicroBatch, records: Sequence[StepRecord]) -> None:
        if self._is_settled:
            return
        unit = self._weigher.unit
        code = float(zlib.crc32(unit.encode())) if unit else None
        own, factor = [-1, -(2**32), 1] if code is None else [code, -code, 0], self._weigher.factor
        factors = [0, -math.inf] if factor is None else [factor, -factor]
        highest, negated_lowest, undecided, largest, negated_least = self._control.max([*own, *factors])
        differ = highest > -negated_lowest
        self._is_settled = differ or not undecided
        if differ:
            self._weigher.fall_back_to_samples()
        elif largest > -negated_least * (1 + TOLERANCE):
            self._weigher.say_ranks_are_weighted()
