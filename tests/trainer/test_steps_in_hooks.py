"""Manual optimizer steps that are taken outside `training_step`."""

import pytest

import lightning_gradkit as kit
from tests.helpers import Given, loader, rows
from tests.pieces import build, trainer_with

pytestmark = pytest.mark.usefixtures("no_charts")

OUTSIDE_A_BATCH = ["on_train_start", "on_train_epoch_start", "on_train_epoch_end", "on_train_end"]


@pytest.mark.parametrize("hook", [*OUTSIDE_A_BATCH, "on_train_batch_start", "on_train_batch_end"])
@pytest.mark.parametrize("name", ["histograms", "stats", "report", "hook", "guard", "skip", "mixed"])
def test_a_manual_step_in_a_hook_is_as_stock(name, hook):
    class Eager(Given):
        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    setattr(Eager, hook, lambda self, *_: self.training_step(rows(10)[0]))
    model = Eager()
    model.automatic_optimization = False
    trainer_with(*build(name)).fit(model, loader(rows(1, 2)))
    assert model.weight.item() == -3 - (10 if hook in OUTSIDE_A_BATCH else 20)


@pytest.mark.parametrize("hook", OUTSIDE_A_BATCH)
@pytest.mark.parametrize("accumulating", [False, True])
def test_a_manual_step_in_a_hook_is_clipped(hook, accumulating):
    class Eager(Given):
        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    setattr(Eager, hook, lambda self: self.training_step(rows(10)[0]))
    model = Eager()
    model.automatic_optimization = False
    pieces = [kit.GradientValueClipping(4), *([kit.GradientAccumulation(1, "batches")] if accumulating else [])]
    trainer_with(*pieces).fit(model, loader(rows(1, 2)))
    assert model.weight.item() == -7
