"""Memory may run out at any allocation of a batch, the pack's own and a hook's among them."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_gradkit as kit
from tests.helpers import Module, fit, out_of_memory, pack_warnings, sgd
from tests.ranks import on_ranks, parallel

LENGTHS = [[1, 3, 2, 3], [2, 1, 1, 1], [3, 3, 1, 2], [1, 2, 2, 1]]


class FailingAllocation(TorchDispatchMode):
    """While it is on, fails the operator with this number among those that return a new tensor."""

    def __init__(self, number, only=None):
        super().__init__()
        self.number, self.only, self.count, self.is_on = number, only, 0, False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        allocates = any("Tensor" in str(each.type) and each.alias_info is None for each in func._schema.returns)
        if self.is_on and allocates and func.namespace == "aten" and self.only in (None, func):
            self.count += 1
            if self.count == self.number:
                raise out_of_memory()
        return func(*args, **(kwargs or {}))


class Masked(Module):
    """Its gradient is the mean of the values under the mask."""

    def __init__(self, fault, failing_batch):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros((), dtype=torch.float64) for _ in range(2))
        self.fault, self.failing_batch = fault, failing_batch
        self.using(sgd(1.0))

    def loss(self, batch):
        values, mask = batch
        return (sum(self.parts) * values * (mask / mask.mean())).mean()

    def on_train_batch_start(self, batch, index):
        self.fault.is_on = index == self.failing_batch

    def on_train_batch_end(self, *_):
        self.fault.is_on = False

    def on_before_zero_grad(self, _):
        self.average = self.parts[0].detach() * 0.01


class Manual(Masked):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


def batches_of(seed):
    generator = torch.Generator().manual_seed(seed)
    masks = [(torch.arange(3) < torch.tensor(row)[:, None]).double() for row in LENGTHS]
    return [(torch.randn(4, 3, generator=generator, dtype=torch.float64), mask) for mask in masks]


def after(windows):
    means = (torch.cat([values[mask > 0] for values, mask in window]).mean() for window in windows if window)
    return pytest.approx([-float(sum(means))] * 2, rel=1e-6)


def trained(model, batches, *callbacks, **options):
    with pack_warnings(), model.fault:
        trainer = fit(model, batches, *callbacks, kit.GradientAccumulation(2), **options)
    return [part.item() for part in model.parts], int(trainer.callback_metrics["grad/dropped_batches"])


def endings(build, failing_batch, *callbacks):
    """The weights and the dropped batches, for each allocation after whose failure the run goes on."""
    for number in itertools.count(1):
        fault = FailingAllocation(number)
        try:
            yield trained(build(fault, failing_batch), batches_of(0), *(make() for make in callbacks))
        except RuntimeError as error:
            if "memory" not in str(error).lower():
                raise
        if fault.count < number:
            return


@pytest.mark.parametrize("failing_batch", [0, 2])
def test_a_split_is_exact(failing_batch):
    batches, found = batches_of(0), list(endings(Masked, failing_batch, kit.OOMSplit))
    assert len(found) > 15
    assert found == [(after([batches[:2], batches[2:]]), 0)] * len(found)


@pytest.mark.parametrize("failing_batch", [0, 2])
@pytest.mark.parametrize("build", [Masked, Manual])
def test_a_skip_leaves_no_part_of_its_batch(build, failing_batch):
    batches = batches_of(0)
    rest = [batch for index, batch in enumerate(batches) if index != failing_batch]
    # In manual optimisation a window counts the calls of `step`.
    edge = 1 if build is Masked and failing_batch == 0 else 2
    *found, healthy = endings(build, failing_batch, kit.OOMSkip)
    assert healthy == (after([batches[:2], batches[2:]]), 0)
    assert len(found) > 15
    assert found == [(after([rest[:edge], rest[edge:]]), 1)] * len(found)


def test_watchers_that_cannot_measure_let_training_go_on():
    batches = batches_of(0)
    found = list(endings(Masked, 1, kit.GradientGuard, lambda: kit.GradientNormClipping(100), kit.GradientReport))
    assert [weights for weights, _ in found] == [after([batches[:2], batches[2:]])] * len(found)


ON_ONE_RANK = {
    "a hook": (torch.ops.aten.mul.Tensor, 3, {}),
    "DDP's copy of the output": (torch.ops.aten.clone.default, 1, {"find_unused_parameters": True}),
    "the weighing of the loss": (torch.ops.aten.div.Tensor, 2, {}),
}


@pytest.mark.parametrize("failing_batch", [0, 3])
@pytest.mark.parametrize("where", ON_ONE_RANK)
def test_a_failure_between_forward_and_backward_leaves_no_rank_waiting(where, failing_batch):
    operator, number, options = ON_ONE_RANK[where]

    def run(rank):
        fault = FailingAllocation(number * rank, operator)
        found = trained(Masked(fault, failing_batch), batches_of(rank), kit.OOMSplit(), **parallel("ddp", **options))
        return found, fault.count >= number

    first, second = batches_of(0), batches_of(1)
    wanted = (after([first[:2] + second[:2], first[2:] + second[2:]]), 0), True
    assert on_ranks(2, run) == [wanted] * 2


class FailsBeforeBackward(Masked):
    def loss(self, batch):
        self.fault.is_on = False
        loss = super().loss(batch)
        self.fault.is_on = self.trainer.fit_loop.epoch_loop.batch_idx == 0
        return loss

    def on_before_backward(self, _):
        self.fault.is_on = False


def test_no_allocation_upsets_the_ranks_first_exchange():
    def run(rank):
        found, counts = [], [0, 0]
        while counts[1] >= len(found):
            fault = FailingAllocation((len(found) + 1) * rank)
            found.append(trained(FailsBeforeBackward(fault, None), batches_of(rank), kit.OOMSplit(), **parallel("ddp")))
            torch.distributed.all_gather_object(counts, fault.count)
        return found

    first, second = batches_of(0), batches_of(1)
    for found in on_ranks(2, run):
        assert len(found) > 5
        assert found == [(after([first[:2] + second[:2], first[2:] + second[2:]]), 0)] * len(found)
