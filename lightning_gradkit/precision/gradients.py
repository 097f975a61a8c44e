"""The form that gradients are in: scaled or true, half or fp32."""

from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.precision.masters import MasterWeights
from lightning_gradkit.precision.scaler import LossScaler


class GradientForm:
    """Converts the trained parameters' gradients for a backward pass, and back for a step.

    Args:
        scaler: The loss scaler, in fp16.
        masters: The master weights, with half weights.
        trained: Gives the parameters of all optimizers.

    Attributes:
        includes_frozen: Whether a pass also meets the gradients of parameters that are frozen for it, as DDP's does.
    """

    def __init__(
        self, scaler: LossScaler | None, masters: MasterWeights | None, trained: Callable[[], list[Tensor]]
    ) -> None:
        self._scaler, self._masters, self._trained = scaler, masters, trained
        self.includes_frozen = False

    def before_backward(self) -> None:
        if self._scaler is not None:
            self._scaler.before_backward(self._trained(), self.widen, self._takes_part)
        if self._masters is not None:
            self._masters.narrow_gradients(filter(self._takes_part, self._trained()))

    def widen(self, parameters: list[Tensor]) -> None:
        if self._scaler is not None:  # first, since it knows them as objects
            self._scaler.find_assigned(parameters)
        if self._masters is not None:
            self._masters.widen_gradients(parameters)

    def unscale(self, optimizer: Optimizer) -> None:
        self.widen(parameters_of(optimizer))
        if self._scaler is not None:
            self._scaler.unscale_(optimizer)

    def after_steps(self, *, narrow: bool) -> None:
        """Move the loss scale, now that all optimizers of the batch have stepped."""
        if self._scaler is not None:
            self._scaler.settle(self._trained(), self.widen)
        if self._masters is not None and narrow:
            self._masters.narrow_gradients(self._trained())

    def after_deferred_steps(self) -> None:
        """The next batch starts from true gradients, as it does after real steps."""
        if self._scaler is not None:
            self._scaler.unscale_the_rest(self._trained(), self.widen)

    def _takes_part(self, parameter: Tensor) -> bool:
        return parameter.requires_grad or self.includes_frozen
