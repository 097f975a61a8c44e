import random

import pytest
import torch
from torch import nn

from lightning_gradkit.ops.gradients import Gradients

pytestmark = pytest.mark.usefixtures("both_paths")


def gradients_of(*values):
    parameters = [nn.Parameter(torch.zeros(1)) for _ in values]
    for parameter, value in zip(parameters, values, strict=True):
        parameter.grad = torch.tensor([value])
    return Gradients(parameters, [str(index) for index in range(len(values))])


@pytest.mark.parametrize(
    "view",
    [Gradients.uncached, lambda whole: whole.subset([0]).uncached(), lambda whole: whole.uncached().subset([0])],
    ids=["whole", "of a subset", "its subset"],
)
def test_an_uncached_view_sees_direct_edits_and_reports_its_factor(view):
    whole = gradients_of(100.0, 0.0)
    assert whole.norm() == 100
    gradients = view(whole)
    assert gradients.norm() == 100
    gradients.parameters[0].grad.clamp_(max=1)
    gradients.scale_(0.5 / gradients.norm())
    assert whole.parameters[0].grad == 0.5
    assert whole.least_factor() == 0.5
    gradients.parameters[0].grad.mul_(4)
    assert whole.norm() == 2


def test_an_uncached_view_passes_its_limit_on():
    whole = gradients_of(1.0)
    whole.uncached().set_limit(3.0)
    assert whole.limit == 3
    whole.uncached().limit = 4.0
    assert whole.limit == whole.uncached().limit == 4


@pytest.mark.parametrize("seed", range(20))
def test_kept_norms_follow_any_order_of_scaling_and_asking(seed):
    draw, whole = random.Random(seed), gradients_of(3.0, -4.0, 12.0)
    for _ in range(12):
        view, p = whole if draw.random() < 0.5 else whole.subset([0, 2]), draw.choice([1.0, 2.0])
        if draw.random() < 0.5:
            view.scale_(draw.choice([0.5, -2.0, torch.linspace(0.5, 2, len(view.parameters))]))
        if draw.random() < 0.5:
            values = torch.cat([parameter.grad for parameter in view.parameters])
            assert view.norm(p).item() == pytest.approx(values.norm(p).item())


@pytest.mark.parametrize("seed", range(30))
def test_a_ceiling_never_changes_what_clipping_gives(seed):
    def train(with_ceiling):
        draw, whole, norms = random.Random(seed), gradients_of(3.0, -4.0, 12.0), []
        for _ in range(12):
            if draw.random() < 0.5 and with_ceiling:
                whole.note_ceiling(whole.norm().item())
            view, p = draw.choice([whole, whole.subset([0, 2])]), draw.choice([1.0, 2.0])
            if (edit := draw.random()) < 0.3:
                view.scale_(3.0)
            elif edit < 0.6:
                view = view.uncached()
                view.parameters[0].grad.mul_(5)
            view.clip_norm_(view.norm(p), draw.uniform(5, 20), p)
            norms.append(torch.cat([parameter.grad for parameter in whole.parameters]).norm().item())
        return norms

    assert train(with_ceiling=True) == pytest.approx(train(with_ceiling=False), rel=1e-5)
