import copy
import math

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_gradkit import GradientAccumulation, GradientGuard, GradientNormClipping, GradKitPrecision
from tests.helpers import (
    Applied,
    Given,
    MemoryLogger,
    Regressor,
    Tagger,
    assert_same_training,
    fit,
    in_windows,
    joined,
    pack_warnings,
    plain_torch,
    regression,
    rows,
    stock_fp16,
    token_batches,
    weights,
)
from tests.ranks import on_ranks, parallel, whole_weights


class GAN(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        self.critic = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.2, momentum=0.5) for part in (self.critic, self.generator)]

    def critic_loss(self, noise, real):
        return (F.softplus(self.critic(self.generator(noise).detach())) + F.softplus(-self.critic(real))).mean()

    def generator_loss(self, noise, real):
        return F.softplus(-self.critic(self.generator(noise))).mean()

    def training_step(self, batch):
        for optimizer, loss in zip(self.optimizers(), (self.critic_loss, self.generator_loss), strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss(*batch))
            optimizer.step()


def by_hand(model, windows):
    optimizers = model.double().configure_optimizers()
    for window in windows:
        sums = [[0] * 4, [0] * 4]
        for batch in window:
            for player, (part, loss) in enumerate(
                [(model.critic, model.critic_loss), (model.generator, model.generator_loss)]
            ):
                share = len(batch[0]) / sum(len(x) for x, _ in window)
                gradients = torch.autograd.grad(share * loss(*joined([batch])), list(part.parameters()))
                sums[player] = [total + gradient for total, gradient in zip(sums[player], gradients, strict=True)]
                if batch is window[-1]:
                    for parameter, total in zip(part.parameters(), sums[player], strict=True):
                        parameter.grad = total
                    optimizers[player].step()
    return weights(model)


@pytest.mark.parametrize(
    ("plugin", "tolerance"),
    [
        (list, 1e-5),
        (lambda: stock_fp16(256.0, growth_interval=3), 5e-3),
        (lambda: GradKitPrecision(init_scale=256, growth_interval=3), 5e-3),
        (lambda: GradKitPrecision("16-true", 256, growth_interval=3), 1e-2),
    ],
)
def test_a_gan_matches_a_hand_written_loop(plugin, tolerance):
    model, batches = GAN(), regression(0, [3, 8, 5, 2, 9, 4, 6])
    start = copy.deepcopy(model)
    fit(model, batches, GradientAccumulation(3), max_epochs=2, plugins=plugin())
    assert_same_training(weights(model), by_hand(copy.deepcopy(start), in_windows(batches, 3) * 2), start, tolerance)


class ManualGiven(Given):
    def __init__(self, calls=lambda batch_idx: 1):
        super().__init__()
        self.automatic_optimization, self.calls = False, calls

    def training_step(self, batch, batch_idx):
        for call in range(self.calls(batch_idx)):
            self.manual_backward(self.loss(batch + call))
            self.optimizers().step()
            self.optimizers().zero_grad()


@pytest.mark.parametrize("plugin", [list, lambda: stock_fp16(8.0), GradKitPrecision])
@pytest.mark.parametrize(
    ("calls", "size", "wanted"),
    [
        (lambda index: 1, {0: 1, 1: 3}, [10, 30, 50]),
        (lambda index: index % 3 == 0, 3, [25]),
        (lambda index: 2, 4, [15.5, 35.5, 50.5]),
    ],
)
def test_every_kth_call_and_the_epochs_end_really_step(calls, size, wanted, plugin):
    applied = Applied()
    fit(
        ManualGiven(calls),
        rows(10, 20, 30, 40, 50),
        GradientAccumulation(size),
        applied,
        plugins=plugin(),
        max_epochs=1,
    )
    assert applied.values == pytest.approx(wanted)


def test_max_steps_applies_what_is_waiting_and_the_window_is_logged():
    applied, logger = Applied(), MemoryLogger()
    fit(ManualGiven(), rows(1, 2, 3, 4, 5, 6), GradientAccumulation(3), applied, max_steps=5, logger=logger)
    assert applied.values == [2, 4.5]
    assert logger.values("grad/window_items") == [3, 2]
    assert logger.values("grad/window_loss") == [0, -9]


@pytest.mark.parametrize("plugin", [list, lambda: stock_fp16(8.0), GradKitPrecision])
def test_the_guard_and_clipping_act_on_the_whole_window(plugin):
    applied = Applied()
    callbacks = GradientAccumulation(2), GradientGuard(), GradientNormClipping(3), applied
    with pack_warnings() as texts:
        fit(ManualGiven(), rows(math.nan, 1, 4, 0, 9, 1), *callbacks, plugins=plugin())
    assert applied.values == pytest.approx([2, 3])
    assert len(texts) == 1


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_the_count_spans_ranks(kind, reduction):
    class ManualTagger(Tagger):
        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    data = [token_batches([3, 0, 8, 30, 1], 1, width=16), token_batches([50, 21, 0, 2, 9], 2, width=16)]

    def run(rank):
        model = ManualTagger(reduction)
        model.automatic_optimization = False
        accumulation = GradientAccumulation(2, "tokens", loss_reduction=reduction)
        return whole_weights(fit(model, data[rank], accumulation, GradientNormClipping(0.3), **parallel(kind, model)))

    first, second = on_ranks(2, run)
    windows = [a + b for a, b in zip(in_windows(data[0], 2), in_windows(data[1], 2), strict=True)]
    assert torch.equal(first, second)
    assert_same_training(first, plain_torch(Tagger(), windows, 0.3), Tagger())


def test_manual_optimisation_under_fsdp1_is_refused():
    def run(rank):
        with pytest.raises(ValueError, match="manual optimisation") as raised:
            fit(ManualGiven(), rows(1), GradientAccumulation(2), **parallel("fsdp1"))
        return str(raised.value)

    assert all("FSDP2" in message for message in on_ranks(2, run))


@pytest.mark.parametrize(("weight_by", "warnings"), [("auto", 1), ("samples", 0)])
def test_a_gradient_that_bypasses_manual_backward_is_weighted_by_samples_and_auto_says_so(weight_by, warnings):
    class Assigning(Regressor):
        automatic_optimization = False

        def training_step(self, batch):
            parameters = list(self.parameters())
            for parameter, gradient in zip(parameters, torch.autograd.grad(self.loss(batch), parameters), strict=True):
                parameter.grad = gradient
            self.optimizers().step()

    batches = [*regression(1, size=8), *regression(1, size=3, seed=1)]
    with pack_warnings() as said:
        fit(model := Assigning(), batches, GradientAccumulation(2, weight_by))
    assert_same_training(weights(model), plain_torch(Regressor(), [batches]), Regressor())
    assert sum("did not come from `self.manual_backward`" in text for text in said) == len(said) == warnings
