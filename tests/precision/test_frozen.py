"""Half weights that no optimizer moves."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from lightning_gradkit import GradKitPrecision
from tests.helpers import Module, fit, pack_warnings, regression, relative_error, weights


class Distilling(Module):
    def __init__(self, update, warmup=0):
        super().__init__()
        torch.manual_seed(0)
        self.student = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.update, self.warmup = update, warmup

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.003)
        return [optimizer], [{"scheduler": LambdaLR(optimizer, lambda step: step >= self.warmup), "interval": "step"}]

    def loss(self, batch):
        return (self.student(batch[0]) - self.teacher(batch[0]) - batch[1] - 1).float().square().mean()

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        for teacher, student in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            self.update(teacher, student, self.global_step)


AVERAGES = {
    "lerp_": lambda teacher, student, _: teacher.lerp_(student, 0.001),
    "in place": lambda teacher, student, _: teacher.data.mul_(0.999).add_(student, alpha=0.001),
    "assigned": lambda teacher, student, _: setattr(teacher, "data", teacher * 0.999 + student * 0.001),
}
HARMLESS = {
    "untouched": lambda *_: None,
    "copied now and then": lambda teacher, student, step: step % 2 or teacher.copy_(student),
    "a quick average": lambda teacher, student, _: teacher.lerp_(student, 0.5),
    "a queue": lambda teacher, _, step: teacher[step % 2].normal_(),
}


def warnings_of(model, steps, precision):
    with pack_warnings() as texts:
        fit(model, regression(steps), plugins=GradKitPrecision(precision, 256))
    return texts


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
@pytest.mark.parametrize("name", AVERAGES)
def test_a_momentum_teacher_gets_one_warning(name, precision):
    (text,) = warnings_of(Distilling(AVERAGES[name]), 70, precision)
    assert "teacher." in text
    assert "student." not in text


def test_also_when_its_student_starts_late():
    assert len(warnings_of(Distilling(AVERAGES["lerp_"], warmup=24), 56, "bf16-true")) == 1


@pytest.mark.parametrize("name", HARMLESS)
def test_other_frozen_weights_get_none(name):
    assert not warnings_of(Distilling(HARMLESS[name]), 40, "bf16-true")


def test_the_remedy_gives_the_teacher_of_fp32():
    model, wanted = (Distilling(lambda teacher, student, _: teacher.lerp_(student.float(), 0.001)) for _ in range(2))
    model.on_fit_start = model.teacher.float
    start = weights(wanted.teacher)
    assert not warnings_of(model, 40, "bf16-true")
    fit(wanted, regression(40))
    assert relative_error(weights(model.teacher) - start.bfloat16(), weights(wanted.teacher) - start) < 0.05
