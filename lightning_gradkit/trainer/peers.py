"""The gradients of other optimizers that share a backward pass with the one that is stepping."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_gradkit.core.step import Step
from lightning_gradkit.trainer.context import RunContext
from lightning_gradkit.utils.devices import to_device, wide_dtype


@dataclass(frozen=True)
class PeerNorms:
    """One optimizer's parameters, with the norms of the true gradients that it will step on."""

    index: int
    names: Sequence[str]
    norms: Tensor


class Peers:
    """Follows *rounds*: the steps that follow one backward pass, one for each optimizer.

    Its owner calls `restart` before each batch and after each backward pass, and passes on `begin_step`.
    """

    def __init__(self, context: RunContext) -> None:
        self._backend = context.backend
        self._stepped: set[int] = set()
        self.round = 0

    def restart(self) -> None:
        self._stepped.clear()
        self.round += 1

    def begin_step(self, step: Step) -> None:
        """A second step of one optimizer opens a round, as after a backward pass that Lightning has not seen."""
        if step.optimizer_index in self._stepped:
            self.restart()
        self._stepped.add(step.optimizer_index)

    def waiting(self, step: Step, p: float) -> Iterator[PeerNorms]:
        """The optimizers that have yet to step in this round. A parameter that several hold counts once."""
        seen, scaling = set(map(id, step.gradients.parameters)), self._backend.scaling
        device = step.gradients.device
        for index, optimizer in enumerate(self._backend.optimizers):
            if index in self._stepped:
                continue
            gradients = self._backend.gradients(optimizer)
            # They can't be unscaled now: torch's scaler forgets that it has, once another optimizer steps.
            scale = None if scaling is None or scaling.is_unscaled(optimizer) else step.record.metrics["scale"]
            values = [
                None if id(each) in seen else step.preview(index, each, self._unscaled(each, scale))
                for each in gradients.parameters
            ]
            seen.update(map(id, gradients.parameters))
            norms = to_device(gradients.norms_of(values, p), device, wide_dtype(device))
            yield PeerNorms(index, gradients.names, norms)

    def _unscaled(self, parameter: Tensor, scale: Tensor | None) -> Tensor | None:
        gradient, scaling = parameter.grad, self._backend.scaling
        if gradient is None or scale is None or scaling is None or scaling.is_true(parameter):
            return gradient
        return gradient.float() / to_device(scale, gradient.device)
