"""Noticing when the gradient that is applied is not the one that the engine has seen."""

from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_gradkit.core.backend import Backend
from lightning_gradkit.core.batch import MicroBatch
from lightning_gradkit.core.stage import Stage
from lightning_gradkit.core.step import Step
from lightning_gradkit.model.parameters import parameters_of
from lightning_gradkit.ops.passes import in_backward
from lightning_gradkit.utils.messages import Notices
from lightning_gradkit.utils.patches import Patches

_UNSEEN = "lightning_gradkit can't log, guard, clip or accumulate what is applied"
_USE_LIGHTNINGS = (
    "Return every optimizer from `configure_optimizers`, and step those that `self.optimizers()` gives, not the raw "
    "ones."
)
# A run whose steps have had no gradient is called out after this many batches, or at the end of a shorter epoch.
PATIENCE = 50
# After this many steps, only the 8th, 16th and so on are checked for a replaced gradient.
FIRST_CHECKS = 4


class Audit(Stage):
    """Each warning is given once a run.

    Args:
        backend: The framework.
        notices: Where warnings go.
        patches: Where the hook on all optimizers is registered.
    """

    def __init__(self, backend: Backend, notices: Notices, patches: Patches) -> None:
        self._backend, self._notices = backend, notices
        self._stepping: Optimizer | None = None
        self._has_seen_gradient = self._has_seen_other_step = self._has_trained = self._wants_step = False
        self._batches = self._steps = 0
        self._final: list[tuple[Tensor, Tensor | None]] = []
        self._examined: WeakSet[Optimizer] = WeakSet()
        patches.enter_context(register_optimizer_step_pre_hook(self._before_any_step))

    def before_backward(self, batch: MicroBatch, loss: Tensor) -> None:
        # Where the loop takes the steps, a window may just not have closed yet.
        self._wants_step = self._wants_step or self._has_trained or not self._backend.progress.accumulating

    def begin_step(self, step: Step) -> None:
        self._stepping = step.optimizer
        self._steps += 1

    def before_unscale(self, step: Step) -> None:
        if not self._has_seen_gradient and step.has_gradients:
            self._has_seen_gradient = True
            self._notices.withdraw("no_gradient")

    def finalize(self, step: Step) -> None:
        if self._steps <= FIRST_CHECKS or self._steps.bit_count() == 1:
            self._final = [(parameter, parameter.grad) for parameter in step.gradients.parameters]

    def after_step(self, step: Step) -> None:
        self._stepping = None
        self._has_trained |= not step.skip_reason
        self._has_seen_gradient |= step.skip_reason is not None
        final, self._final = self._final, []
        if not step.skip_reason and any(p.grad is not None and p.grad is not seen for p, seen in final):
            self._notices.warn_once(
                "replaced_gradient",
                f"{type(step.optimizer).__name__} replaces `.grad` inside its step, so {_UNSEEN}. It acts on the "
                "gradients from before that. Rely on the optimizer's own clipping and figures.",
            )

    def after_batch(self, batch: MicroBatch, records: object) -> None:
        self._stepping = None
        self._has_trained, self._wants_step = self._has_trained or (self._wants_step and batch.status.kept), False
        self._batches += 1
        if self._batches == PATIENCE:
            self.after_epoch()

    def after_epoch(self) -> None:
        is_explained = self._has_seen_gradient or self._has_seen_other_step
        if self._has_trained and not is_explained and any(map(parameters_of, self._backend.optimizers)):
            self._notices.warn_once(
                "no_gradient",
                f"No optimizer step with a gradient has gone through Lightning, so {_UNSEEN}. Check that "
                "`training_step` returns its loss, that the optimizer holds the module's own parameters, and that "
                f"nothing clears the gradients between backward and the step. {_USE_LIGHTNINGS}",
            )

    def _before_any_step(self, optimizer: Optimizer, *_: object) -> None:
        stepping = None if in_backward() else self._stepping
        if optimizer is stepping or optimizer in self._examined:
            return
        self._examined.add(optimizer)
        # A wrapper such as Lookahead calls an inner optimizer on its own parameters, or on some of them.
        seen = set(map(id, parameters_of(stepping))) if stepping else set()
        unseen = set(map(id, self._backend.model.parameters())) - seen
        if any(id(parameter) in unseen for parameter in parameters_of(optimizer)):
            where = "inside backward" if in_backward() else "outside Lightning"
            self._has_seen_other_step = True
            self._notices.warn_once(
                "unseen_step",
                f"An optimizer, {type(optimizer).__name__}, steps the module's parameters {where}, so {_UNSEEN}. "
                f"{_USE_LIGHTNINGS}",
            )
