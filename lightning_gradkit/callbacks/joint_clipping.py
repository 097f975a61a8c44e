"""Limiting the total norm over all optimizers that share a backward pass."""

import torch
from torch import Tensor

from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.core.step import Step
from lightning_gradkit.model.parameters import Grouping
from lightning_gradkit.ops.norms import total_norm
from lightning_gradkit.ops.rules import clip_factor
from lightning_gradkit.trainer.peers import PeerNorms, Peers


class JointClippingStage(Stage):
    """The first optimizer of a round measures for all, and each is scaled by the same factor as it steps."""

    def __init__(self, peers: Peers, grouping: Grouping | None, max_norm: float, norm_type: float) -> None:
        self._peers, self._grouping, self._max_norm, self._p = peers, grouping, max_norm, norm_type
        self._measured_in: int | None = None
        self._factors: dict[str, Tensor] = {}

    def before_forward(self, batch: MicroBatch) -> None:
        self._peers.restart()

    def after_backward(self, batch: MicroBatch) -> None:
        self._peers.restart()

    def begin_step(self, step: Step) -> None:
        self._peers.begin_step(step)

    def clip(self, step: Step) -> None:
        gradients = step.gradients
        own = PeerNorms(step.optimizer_index, gradients.names, gradients.norms(self._p))
        if self._measured_in != self._peers.round:
            self._measured_in, self._factors = self._peers.round, self._measure(step, own)
        for group, members in self._groups(own).items():
            part = gradients if self._grouping is None else gradients.subset(members)
            if self._p == 2:
                part.set_limit(self._max_norm)
            part.scale_(self._factors[group])

    def _measure(self, step: Step, own: PeerNorms) -> dict[str, Tensor]:
        parts: dict[str, list[Tensor]] = {}
        for each in (own, *self._peers.waiting(step, self._p)):
            # A gradient that is not finite must not leave the other optimizers unclipped.
            norms = each.norms.nan_to_num(0.0, 0.0)
            for group, members in self._groups(each).items():
                parts.setdefault(group, []).append(norms if self._grouping is None else norms[members])
        totals = {group: total_norm(torch.cat(norms), self._p) for group, norms in parts.items()}
        return {group: clip_factor(total, self._max_norm) for group, total in totals.items()}

    def _groups(self, optimizer: PeerNorms) -> dict[str, list[int]]:
        return {"": []} if self._grouping is None else self._grouping.positions(optimizer.names, str(optimizer.index))
