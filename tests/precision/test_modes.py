"""Schedule-free optimizers, whose `eval()` and `train()` move the weights, with master weights."""

import copy

import pytest
import torch

from lightning_gradkit import GradKitPrecision
from tests.helpers import Given, Regressor, fit, loader, regression, rows, weights
from tests.ranks import on_ranks, parallel

HALVES = ["16-true", "bf16-true"]


class Averaging(torch.optim.Optimizer):
    """Takes gradients half way between SGD's iterate and the mean of the iterates, and evaluates at the mean."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-3, "steps": 0, "training": True})

    @torch.no_grad()
    def _move(self, share, training):
        for group in self.param_groups:
            for parameter in group["params"] if group["training"] != training and group["steps"] else []:
                parameter.lerp_(self.state[parameter]["iterate"], share)
            group["training"] = training

    def eval(self):
        self._move(-1.0, False)

    def train(self):
        self._move(0.5, True)

    def step(self, closure=None):
        if closure is not None:
            closure()
        self.eval()
        for group in self.param_groups:
            group["steps"] += 1
            for mean in group["params"]:
                iterate = self.state[mean].setdefault("iterate", mean.detach().clone())
                mean.data.lerp_(iterate.sub_(mean.grad, alpha=group["lr"]), 1 / group["steps"])
        self.train()


class Switching(Given):
    def __init__(self, wrapped=True):
        super().__init__()
        self.using(Averaging)
        self.weight.data.fill_(1)
        self.wrapped, self.seen = wrapped, []

    def on_validation_start(self):
        self.optimizers(self.wrapped).eval()

    def on_validation_end(self):
        self.optimizers(self.wrapped).train()

    def validation_step(self, batch):
        self.seen.append(self.weight.item())


def mean_of_iterates(steps):
    return pytest.approx(1 - 1e-3 * (steps + 1) / 2, abs=2**-9)


def train(model, precision, **options):
    plugin = GradKitPrecision(precision, 16)
    return fit(model, rows(*[1] * 100), val=loader(rows(0)), val_check_interval=2, plugins=plugin, **options)


@pytest.mark.parametrize("wrapped", [True, False])
@pytest.mark.parametrize("precision", HALVES)
def test_validation_sees_the_mean_and_the_masters_lose_nothing(precision, wrapped):
    trainer = train(model := Switching(wrapped), precision)
    assert model.seen == [mean_of_iterates(steps) for steps in range(2, 101, 2)]
    master = trainer.precision_plugin.state_dict()["masters"]["weight"]
    assert master.item() == pytest.approx((0.9 + 0.9495) / 2, abs=1e-5)
    for owner in (trainer.strategy, *trainer.optimizers, model.optimizers()):
        assert not {"eval", "train", "setup_precision_plugin"} & vars(owner).keys()


def test_in_an_evaluation_after_the_fit():
    trainer = train(model := Switching(), "bf16-true")
    trainer.validate(model, loader(rows(0)), verbose=False)
    assert model.seen[-1] == mean_of_iterates(100)
    assert not trainer.precision_plugin.state_dict()["masters"]["weight"].is_inference()


def test_a_copy_of_the_optimizer_moves_its_own_weights():
    class Copying(Switching):
        def on_train_end(self):
            before = self.weight.item()
            twin = copy.deepcopy(self.trainer.optimizers[0])
            twin.param_groups[0]["steps"] = 0
            twin.eval()
            assert (self.weight.item(), twin.param_groups[0]["training"]) == (before, False)

    train(Copying(), "bf16-true")


def test_a_call_that_changes_nothing_may_come_before_backward():
    class Eager(Regressor):
        def training_step(self, batch):
            loss = self.loss(batch)
            self.optimizers().train()
            return loss

    models = [kind().using(Averaging) for kind in (Eager, Regressor)]
    for model in models:
        fit(model, regression(3), plugins=GradKitPrecision("bf16-true"))
    assert torch.equal(*map(weights, models))


def test_under_ddp():
    def run(rank):
        train(model := Switching(), "bf16-true", **parallel("ddp"))
        return model.seen[-1]

    assert on_ranks(2, run) == [mean_of_iterates(100)] * 2
