"""Steps that run a backward pass of their own, as adversarial training does."""

import pytest
import torch

import lightning_gradkit as kit
from tests.helpers import (
    Regressor,
    Shortage,
    assert_same_training,
    fit,
    in_windows,
    joined,
    regression,
    short_at,
    weights,
)
from tests.ranks import all_weights, on_ranks, parallel

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")


class Adversarial(Regressor):
    """FGSM, from the batch with index `start` on."""

    def __init__(self, clears=False, start=0):
        super().__init__()
        self.clears, self.start = clears, start

    def training_step(self, batch, batch_idx):
        x, y = batch
        if batch_idx >= self.start:
            self.loss((x := x.clone().requires_grad_(), y)).backward()
            x = x.detach() + 0.1 * x.grad.sign()
        if self.clears:
            self.zero_grad()
        return self.loss((x, y))


def in_stock_lightning(windows, start=0):
    fit(model := Adversarial(start=start), [tuple(part.float() for part in joined(window)) for window in windows])
    return weights(model)


@pytest.mark.parametrize("clears", [False, True])
@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("in_attack", [False, True])
@pytest.mark.parametrize("phase", [None, "forward", "backward"])
def test_a_backward_pass_inside_the_step_adds_nothing(phase, in_attack, window, clears):
    batches, model, attacks = regression(4), Adversarial(clears), []
    model.first.register_forward_pre_hook(lambda _, inputs: attacks.append(inputs[0].requires_grad))
    Shortage(model, model.middle, lambda index, size: size > 2 and index % 2 and attacks[-1] == in_attack and phase)
    fit(model, batches, kit.OOMSplit(), kit.GradientAccumulation(window))
    assert_same_training(weights(model), in_stock_lightning(in_windows(batches, window)), Regressor())


@pytest.mark.parametrize("gathers", [False, True])
def test_a_backward_pass_inside_the_step_adds_nothing_on_several_ranks(gathers):
    class Gathering(Adversarial):
        def training_step(self, batch, batch_idx):
            self.all_gather(torch.ones(()))
            return super().training_step(batch, batch_idx)

    data = [regression(4, seed=rank) for rank in range(2)]

    def run(rank):
        model = Gathering() if gathers else Adversarial()
        short_at(model, {2 + rank: "forward"}, fits=4)
        return all_weights(fit(model, data[rank], kit.OOMSplit(), kit.GradientAccumulation(2), **parallel("ddp")))

    wanted = in_stock_lightning([data[0][:2] + data[1][:2], data[0][2:] + data[1][2:]])
    for found in on_ranks(2, run):
        assert_same_training(found, wanted, Regressor())


def test_an_attack_that_starts_later_is_left_out_or_named():
    batches, model = regression(6), Adversarial(start=2)
    fit(model, batches, kit.GradientAccumulation(2))
    assert_same_training(weights(model), in_stock_lightning(in_windows(batches, 2), start=1), Regressor())
    with pytest.warns(kit.GradKitWarning, match="written into `.grad` in mid-window"):
        fit(Adversarial(start=3), batches, kit.GradientAccumulation(2))


def test_a_step_that_only_reads_the_gradient_still_sees_it():
    class Reading(Regressor):
        def training_step(self, batch):
            seen.append(self.last.weight.grad is not None)
            return self.loss(batch)

    seen = []
    fit(Reading(), regression(4), kit.GradientAccumulation(2))
    assert seen == [False, True, True, True]
