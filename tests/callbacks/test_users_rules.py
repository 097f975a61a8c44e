"""Clipping rules that users write, and the state that any rule keeps in a checkpoint."""

import enum
import math
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_gradkit import AutoClip, GradientClipping
from tests.callbacks.rules import QUICK
from tests.helpers import Applied, Given, Tagger, fit, rows, token_batches, weights


class Level(enum.Enum):
    LOW = 0.5


class Median(GradientClipping):
    """A user's rule with the kinds of state that break a stock checkpoint."""

    def __init__(self, window=3):
        super().__init__()
        self.window = window

    def threshold(self, norm, state):
        state.setdefault("norms", deque(maxlen=self.window)).append(float(norm))
        state.update(median=np.median(state["norms"]), level=Level.LOW, path=Path("a"), all=np.array(state["norms"]))
        return 0.5 * state["median"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: [QUICK["autoclip"]()],
        lambda: [QUICK["zclip"]()],
        lambda: [QUICK["adagc"]()],
        lambda: [Median(2), Median(5)],
        lambda: [AutoClip(groups="head"), AutoClip(groups="layers"), AutoClip(90)],
    ],
)
def test_a_resumed_run_is_bit_identical(make):
    batches, whole, resumed = token_batches([9, 3, 20, 1]), Tagger(), Tagger()
    fit(whole, batches, *make(), max_epochs=3)
    fit(Tagger(), batches, *make()).save_checkpoint("a.ckpt")
    assert len(torch.load("a.ckpt", weights_only=True)["callbacks"]) == len(make())
    fit(resumed, batches, *make(), max_epochs=3, ckpt_path="a.ckpt")
    assert torch.equal(weights(whole), weights(resumed))


def test_a_users_rule_never_sees_a_non_finite_gradient():
    class Sign(GradientClipping):
        def clip(self, gradients, state):
            state["calls"] = state.get("calls", 0) + 1
            for parameter in gradients.parameters:
                parameter.grad.sign_()

    applied, rule = Applied(), Sign()
    fit(Given(), rows(-5, 7, math.nan), rule, applied)
    assert applied.values[:2] == [-1, 1]
    assert rule.state_dict()["states"] == {"0/": {"calls": 2}}


def test_a_rule_that_cannot_work_fails_in_the_first_step():
    class Unsavable(GradientClipping):
        def threshold(self, norm, state):
            state["thing"] = object()
            return 1.0

    with pytest.raises(TypeError, match="holds a object"):
        fit(Given(), rows(1), Unsavable())
    with pytest.raises(TypeError, match="Override `threshold` or `clip`"):
        fit(Given(), rows(1), GradientClipping())
