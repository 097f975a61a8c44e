"""Mistakes in the module's code that let a run train on, but badly."""

from collections.abc import Iterator

import numpy as np

from lightning_gradkit.ops.misfits import Misfit
from lightning_gradkit.report.run import Run, label
from lightning_gradkit.report.series import LOSS
from lightning_gradkit.report.symptoms.finding import FEWEST_STEPS, Finding

_OF_MISFITS = {
    Misfit.SQUASHED: Finding(
        "A cross entropy that expects logits is given the output of a softmax or a sigmoid. The loss can't come near "
        "0, and the worst predictions get the smallest gradient.",
        "Remove that softmax or sigmoid from the training path: the loss applies its own.",
    ),
    Misfit.NO_LOG: Finding(
        "The loss is negative, and `nll_loss` is given logits or probabilities where it expects log-probabilities.",
        "Use `cross_entropy` on the logits, or put `log_softmax` before `nll_loss`.",
    ),
    Misfit.ACROSS_ROWS: Finding(
        "The `log_softmax` before `nll_loss` runs along dimension 0, which holds the rows and not the classes.",
        "Give it `dim=1`, or use `cross_entropy` on the logits.",
    ),
    Misfit.ALL_PAIRS: Finding(
        "The loss compares each row's output with every row's target, as when shapes (N, 1) and (N,) are broadcast "
        "to (N, N). The model can then only learn the targets' average.",
        "Give both the same shape, as in `output.view_as(target)`.",
    ),
    Misfit.LONE_ENTROPY: Finding(
        "The loss is a cross entropy and is negative, so the model is trained away from its labels.",
        "Unless that is intended, remove the minus sign: `cross_entropy` and `nll_loss` have their own.",
    ),
    Misfit.LONE_BINARY_ENTROPY: Finding(
        "The loss is a binary cross entropy and is negative.",
        "Check that the targets lie between 0 and 1, and are not -1 or 255, and that the loss has no minus sign.",
    ),
}
_IF_NEGATIVE = (Misfit.NO_LOG, Misfit.LONE_ENTROPY, Misfit.LONE_BINARY_ENTROPY)


def misfit_losses(run: Run) -> Iterator[Finding]:
    # `nll_loss` also serves to pick out the label's score, in losses that are bounded below.
    recent = [series.means[-FEWEST_STEPS:] for series in run.standing(LOSS).values()]
    is_negative = len(recent) == 1 and np.mean(recent[0] < 0) > 0.9  # a reward as the factor gives both signs
    for misfit, finding in _OF_MISFITS.items():
        if misfit.value in run.model.misfits and (is_negative or misfit not in _IF_NEGATIVE):
            yield finding


def uncleared_gradients(run: Run) -> Iterator[Finding]:
    for suffix in run.model.uncleared:
        yield Finding(
            f"The gradients{label(suffix)} are not cleared between steps, so each step applies all earlier ones again.",
            "In manual optimization, call the optimizer's `zero_grad()` before `manual_backward`.",
        )


def idle_optimizers(run: Run) -> Iterator[Finding]:
    if run.stats.counts["applied_steps"] >= 5 * FEWEST_STEPS and "unseen_step" not in run.stats.notices.messages:
        for index in run.model.idle:
            yield Finding(
                f"Optimizer {index} has never stepped, though its parameters get gradients.",
                "Call its `step()` in `training_step`. If its turn comes later in the run, nothing is wrong.",
            )
