"""What clipping rules learn from, and what users' own rules and hooks may do."""

import math

import pytest
import torch
from torch import nn

import lightning_gradkit as kit
from tests.helpers import Applied, Given, MemoryLogger, Module, fit, rows, sgd

RULES = {
    "autoclip": lambda groups: kit.AutoClip(groups=groups),
    "zclip": lambda groups: kit.ZClip(warmup_steps=4, max_norm=None, groups=groups),
    "adagc": lambda groups: kit.AdaGC(warmup_steps=4, groups=groups),
}


class Resting(Module):
    """The gradient of `late` is the batch's value. It rests, in the way given, where that value is NaN."""

    def __init__(self, how):
        super().__init__()
        self.how = how
        self.early, self.late = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
        self.using(sgd(1.0))

    def on_train_batch_start(self, batch, batch_idx):
        self.late.requires_grad_(self.how != "frozen" or not batch.isnan().any())

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=self.how != "zeroed")

    def loss(self, batch):
        unused = self.how in ("unused", "zeroed") and batch.isnan().any()
        return self.early.sum() + (0 if unused else (self.late * batch.nan_to_num()).sum())


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("start", [0, 2, 8])
@pytest.mark.parametrize("how", ["frozen", "unused", "zeroed", "times zero"])
@pytest.mark.parametrize("rule", RULES)
def test_a_resting_group_teaches_a_rule_nothing(rule, how, start):
    """The group is clipped as if the steps in which it rested had never been."""

    def applied_to_late(values):
        applied = Applied()
        fit(Resting(how), rows(*values), RULES[rule](["early", "late"]), applied)
        return [float(each[1]) for each, value in zip(applied.gradients, values, strict=True) if not math.isnan(value)]

    values = [2 + math.sin(step) + 5 * (step == 11) for step in range(14)]
    wanted = applied_to_late(values)
    assert min(wanted) > 0.5
    assert applied_to_late(values[:start] + [math.nan] * 10 + values[start:]) == pytest.approx(wanted)


def test_a_users_threshold_is_not_asked_about_a_frozen_group():
    class Least(kit.GradientClipping):
        def threshold(self, norm, state):
            state["least"] = min(state.get("least", math.inf), float(norm))
            return state["least"]

    model = Resting("frozen")
    fit(model, rows(math.nan, 2, math.nan, 3), Least(groups=["late"]))
    assert model.late.item() == pytest.approx(-4)


@pytest.mark.parametrize("hook", ["setup", "teardown", "on_exception", "on_fit_start", "on_train_start", "__init__"])
def test_a_rule_that_overrides_a_hook_without_super_clips_or_says_so(hook):
    rule = type("Own", (kit.GradientClipping,), {"threshold": lambda *_: 1.0, hook: lambda *_, **__: None})
    model, refusal = Given(), None
    try:
        fit(model, rows(100), rule())
    except (TypeError, ValueError, RuntimeError) as error:
        refusal = str(error)
    if refusal is None:
        assert model.weight.item() == pytest.approx(-1)
    else:
        assert "super()" in refusal
        assert model.weight.item() == 0


EDITS = {
    "in place": lambda parameter: parameter.grad.clamp_(-1, 1),
    "through data": lambda parameter: parameter.grad.data.clamp_(-1, 1),
    "replaced": lambda parameter: setattr(parameter, "grad", parameter.grad.clamp(-1, 1)),
}


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("groups", [None, ["weight"]])
@pytest.mark.parametrize("measure", [lambda g: g.norm(), lambda g: g.norms()[0]], ids=["norm", "norms"])
def test_a_users_clip_measures_the_gradient_as_it_is_now(measure, groups, edit):
    class Own(kit.GradientClipping):
        def clip(self, gradients, state):
            assert measure(gradients) == 100
            EDITS[edit](gradients.parameters[0])
            gradients.scale_(0.5 / measure(gradients))

    model, logger = Given(), MemoryLogger()
    fit(model, rows(100), Own(groups), kit.GradientStatsLogger(), logger=logger)
    assert model.weight.item() == pytest.approx(-0.5)
    assert logger.values("grad/norm") + logger.values("grad/norm_clipped") == pytest.approx([100, 0.5])


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("edit", [*EDITS, "times ten"])
@pytest.mark.parametrize("clipping", [False, True])
def test_the_logged_norm_is_that_of_what_the_final_hook_leaves(clipping, edit):
    def hook(trainer, module, optimizer):
        EDITS.get(edit, lambda parameter: parameter.grad.mul_(10))(module.weight)

    model, logger = Given(), MemoryLogger()
    pieces = [kit.GradientStatsLogger(), kit.FinalGradientHook(hook), *[kit.GradientNormClipping(2)] * clipping]
    fit(model, rows(4), *pieces, logger=logger)
    applied = 1 if edit in EDITS else 20 if clipping else 40
    assert model.weight.item() == pytest.approx(-applied)
    assert logger.values("grad/norm") + logger.values("grad/norm_clipped") == pytest.approx([4, applied])
    if clipping:
        assert logger.values("grad/clip_rate") == [1]
