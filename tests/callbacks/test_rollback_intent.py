"""What raises the loss on purpose is not rolled back."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelPruning
from torch import nn

from tests.callbacks.rollbacks import run
from tests.helpers import Module, fit, weights


class Fitted(Module):
    def __init__(self, schedule=None):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.schedule = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)), schedule

    def loss(self, batch):
        return (self.net(batch) - batch[:, :4].relu().sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1 if self.schedule else 0.02)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, self.schedule or (lambda _: 1))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def data(count):
    return list(torch.randn(count, 64, 8, generator=torch.Generator().manual_seed(0)))


def test_pruning():
    def pruning():
        return ModelPruning("l1_unstructured", amount=0.5, parameter_names=["weight"])

    watched, plain = Fitted(), Fitted()
    assert run(watched, data(110), pruning(), max_epochs=2)[0] == []
    fit(plain, data(110), pruning(), max_epochs=2)
    assert torch.equal(weights(watched), weights(plain))


@pytest.mark.parametrize(("factor", "is_damage"), [(1, False), (30, True)])
def test_a_warm_restart_but_not_a_burst_above_the_first_rate(factor, is_damage):
    def schedule(step):
        return factor if 200 <= step < 215 else 1 if step < 60 else 0.02

    events, _ = run(Fitted(schedule), data(240))
    assert bool(events) == is_damage
