"""A lack of memory on one rank, between the optimizer steps of a manual `training_step`."""

import time

import pytest
import torch
from torch import nn

from lightning_gradkit import OOMSkip
from tests.distributed.test_waiting_ranks import DATA, STEPS
from tests.helpers import Regressor, assert_same_training, fit, out_of_memory, scheduler_steps, weights
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")


class TwoOptimizers(Regressor):
    """The last layer steps first, then the rest, then a scheduler."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.place = False, nn.Identity()

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(parameters, 0.1) for parameters in self.groups()]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 1.0)]

    def groups(self):
        return list(self.last.parameters()), [*self.first.parameters(), *self.middle.parameters()]

    def training_step(self, batch, batch_idx):
        for index, optimizer in enumerate(self.optimizers()):
            self.toggle_optimizer(optimizer)
            self.place((batch_idx, index))

            def closure(optimizer=optimizer):
                optimizer.zero_grad()
                self.manual_backward(loss := self.loss(batch))
                return loss

            self.log(f"loss{index}", optimizer.step(closure=closure), sync_dist=True, on_epoch=True)
            self.untoggle_optimizer(optimizer)
        self.place((batch_idx, 2))
        self.lr_schedulers().step()


def test_in_manual_optimisation_all_ranks_take_the_same_steps():
    failing = [(0, 0), (1, 1), (2, 2)]

    def run(rank):
        def fail(module, inputs):
            if rank and inputs[0] in failing:
                time.sleep(0.05)
                raise out_of_memory()

        model = TwoOptimizers()
        model.place.register_forward_pre_hook(fail)
        trainer = fit(model, DATA[rank], OOMSkip(), **parallel("ddp", find_unused_parameters=True))
        assert all(parameter.requires_grad for parameter in model.parameters())
        assert (trainer.global_step, scheduler_steps(trainer)) == (5, 1)
        return weights(model)

    wanted = TwoOptimizers().double()
    for index, group in [(1, 0), (2, 0), (2, 1), (3, 0), (3, 1)]:
        loss = sum(wanted.loss([each.double() for each in batch]) for batch in STEPS[index]) / 2
        parameters = wanted.groups()[group]
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.data -= 0.1 * gradient
    for found in on_ranks(2, run):
        assert_same_training(found, weights(wanted), Regressor())
