"""A module's own `backward`, which may go round the weight that the pack has put on the loss."""

import pytest
import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

import lightning_gradkit as kit
from tests.helpers import (
    Regressor,
    Shortage,
    assert_same_training,
    fit,
    pack_warnings,
    plain_torch,
    poisoned,
    regression,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")


def in_two_stages(model, loss):
    trained = list(model.last.parameters())
    *gradients, inner = torch.autograd.grad(loss, [*trained, model.hidden])
    torch.autograd.backward(trained, gradients)
    model.hidden.backward(inner)


def measuring(model, loss):
    torch.autograd.grad(model.tasks[0], model.last.weight, retain_graph=True)
    loss.backward()


def measuring_with_a_seed(model, loss):
    torch.autograd.grad(model.tasks[0], model.last.weight, torch.ones_like(model.tasks[0]), retain_graph=True)
    loss.backward()


def add(model, gradients):
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient


def by_hand(model, loss, seed=None):
    for task in model.tasks:
        add(model, torch.autograd.grad(task, list(model.parameters()), seed, retain_graph=True))


def functionally(model, loss):
    def errors(values):
        return (model.hidden.detach() @ values["weight"].T + values["bias"]).square().mean()

    add(model.last, torch.func.grad(errors)({k: v.detach() for k, v in model.last.named_parameters()}).values())


FAITHFUL = {
    "plain": lambda model, loss: loss.backward(),
    "derived": lambda model, loss: torch.autograd.backward([loss / 2, loss / 2]),
    "in two stages": in_two_stages,
    "with a measurement": measuring,
    "with a seeded measurement": measuring_with_a_seed,
    "from an edge": lambda model, loss: torch.autograd.backward([get_gradient_edge(loss)], [torch.ones_like(loss)]),
    "beside another graph": lambda model, loss: (loss.backward(), torch.ones(2, requires_grad=True).sum().backward()),
}
STRAY = {
    "the tasks": lambda model, loss: torch.autograd.backward(model.tasks),
    "one more task": lambda model, loss: (loss.backward(retain_graph=True), model.tasks[0].backward()),
    "by hand": by_hand,
    "by hand with a seed": lambda model, loss: by_hand(model, loss, torch.ones_like(loss)),
    "with torch.func": functionally,
    "with no pass at all": lambda model, loss: add(model, map(torch.ones_like, model.parameters())),
}


class Tasks(Regressor):
    def __init__(self, way=None, fits=None):
        super().__init__()
        self.way = way
        if fits:
            Shortage(self, self.first, lambda _, size: size > fits and "forward")

    def loss(self, batch):
        self.hidden = self.middle(self.first(batch[0]).tanh()).tanh()
        self.tasks = [errors.square().mean() for errors in (self.last(self.hidden) - batch[1]).T]
        return sum(self.tasks)

    def backward(self, loss):
        self.way(self, loss)


def train(model, batches, *callbacks, **options):
    with pack_warnings() as said:
        trainer = fit(model, batches, *callbacks, **options)
    assert "backward" not in vars(model)
    return trainer, [text for text in said if not text.startswith("Out of memory")]


@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.parametrize("name", [*FAITHFUL, *STRAY])
def test_it_is_exact_or_said_once(name, splits):
    model, batches = Tasks({**FAITHFUL, **STRAY}[name], 4 * splits), regression(0, [8] if splits else [7, 2, 3])
    _, said = train(model, batches, kit.OOMSplit() if splits else kit.GradientAccumulation(3, "samples"))
    assert ["starts from other tensors" in text for text in said] == [True] * (name in STRAY)
    if name in FAITHFUL:
        assert_same_training(weights(model), plain_torch(Tasks(), [batches]), Tasks())


def test_a_batch_that_needs_no_weight_gets_no_warning():
    assert train(Tasks(STRAY["the tasks"]), regression(3), kit.OOMSplit(), kit.GradientGuard())[1] == []


def test_nor_does_one_that_leaves_out_a_bad_loss():
    model, batches = Tasks(lambda _, loss: loss.isfinite() and loss.backward()), regression(4)
    batches[1] = poisoned(batches[1])
    assert train(model, batches, kit.GradientAccumulation(2))[1] == []


def test_or_one_without_a_graph():
    class Idle(Tasks):
        def training_step(self, batch, batch_idx):
            return torch.zeros(()) if batch_idx == 1 else self.loss(batch)

    model, batches = Idle(lambda _, loss: loss.requires_grad and loss.backward()), regression(2)
    assert train(model, batches, kit.GradientAccumulation(2, "samples"))[1] == []
    assert not torch.equal(weights(model), weights(Tasks()))


def test_passes_inside_a_pass_are_not_strays():
    class Checkpointed(Tasks):
        def loss(self, batch):
            return (checkpoint(self, batch[0].requires_grad_(), use_reentrant=True) - batch[1]).square().mean()

    model = Checkpointed(FAITHFUL["plain"])
    options = {"plugins": kit.GradKitPrecision("16-mixed", 16)}
    assert train(model, regression(2), kit.GradientAccumulation(2), **options)[1] == []


def test_such_a_split_can_be_skipped_without_a_trace():
    model, batches = Tasks(STRAY["the tasks"], 4), regression(0, [8, 8, 4])
    trainer, _ = train(model, batches, kit.OOMSplit(on_inexact="skip"))
    assert trainer.callback_metrics["grad/dropped_batches"] == 2
    assert_same_training(weights(model), plain_torch(Tasks(), [batches[2:]]), Tasks())


def test_or_stop_the_run():
    model = Tasks(STRAY["the tasks"], 4)
    with pytest.raises(RuntimeError, match="does not start from the loss"):
        train(model, regression(1), kit.OOMSplit(on_inexact="raise"))
    assert torch.equal(weights(model), weights(Tasks()))
