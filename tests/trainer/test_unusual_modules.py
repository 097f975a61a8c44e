"""Modules that train in stock Lightning through its less used doors, and must train the same under the pack."""

import copy
import math

import lightning.pytorch as pl
import pytest
import torch
from torch.nn import functional as F

import lightning_gradkit as kit
from tests.helpers import (
    Applied,
    Given,
    MemoryLogger,
    Module,
    Regressor,
    fit,
    loader,
    needs_torchscript,
    pack_warnings,
    regression,
    rows,
    short_at,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.(script|trace).* is deprecated")


def everything():
    return kit.GradKit(), kit.ActivationStatsLogger(1), kit.GradientReport(print_summary=False)


def assert_as_stock(make, batches, **options):
    """Returns the model that trained under the pack, and its Trainer."""
    model, stock = make(), make()
    trainer = fit(model, batches, *everything(), logger=MemoryLogger(), **options)
    assert trainer.global_step == fit(stock, batches, **options).global_step
    assert weights(model).equal(weights(stock))
    return model, trainer


@needs_torchscript
@pytest.mark.parametrize("how", ["script", "trace"])
def test_a_torchscript_block(how):
    def make():
        model = Regressor()
        model.middle = (
            torch.jit.script(model.middle) if how == "script" else torch.jit.trace(model.middle, torch.ones(1, 8))
        )
        return model

    _, trainer = assert_as_stock(make, regression(3))
    assert "activation_rms/first" in trainer.logger.tags


@needs_torchscript
def test_a_copy_that_is_made_in_mid_step_keeps_no_hook():
    class Copying(Regressor):
        def on_before_backward(self, loss):
            copies.append(copy.deepcopy(self.middle))

    copies = []
    fit(Copying(), regression(1), kit.ActivationStatsLogger(1), logger=MemoryLogger())
    assert not copies[0]._forward_hooks
    assert torch.jit.script(copies[0])(torch.ones(8)).shape == (8,)


class PerSample(Regressor):
    def training_step(self, batch):
        losses = F.mse_loss(self(batch[0]), batch[1], reduction="none").mean(1)
        self.log("loss", losses.mean(), batch_size=len(losses))
        return losses

    def backward(self, loss):
        loss.mean().backward()

    def on_train_batch_end(self, outputs, *_):
        self.latest = outputs["loss"]


@pytest.mark.parametrize("window", [1, 2])
def test_a_loss_for_each_sample_that_backward_reduces(window):
    assert_as_stock(PerSample, regression(0, [8, 8, 8, 3]), accumulate_grad_batches=window)


def test_a_loss_for_each_sample_is_split():
    batches, model, stock = regression(1, 7), PerSample(), PerSample()
    short_at(model, {0: "forward"}, fits=4)
    with pack_warnings():
        fit(model, batches, kit.OOMSplit(), logger=MemoryLogger())
    fit(stock, batches, logger=MemoryLogger())
    torch.testing.assert_close((weights(model), model.latest), (weights(stock), stock.latest))


@pytest.mark.parametrize("pieces", [everything, lambda: [kit.GradientAccumulation(1)]])
def test_a_value_can_be_read_back_in_the_batch_that_logged_it(pieces):
    class Reading(Regressor):
        def training_step(self, batch):
            self.log("loss", loss := self.loss(batch), on_epoch=True)
            self.read()
            return loss

        def read(self, *_):
            seen.extend(float(self.trainer.callback_metrics[name]) for name in ("loss", "loss_step"))

        on_before_backward = on_after_backward = on_before_optimizer_step = read

    seen = []
    fit(Reading(), regression(3), logger=MemoryLogger())
    in_stock, seen = seen, []
    fit(Reading(), regression(3), *pieces(), logger=MemoryLogger())
    assert seen == in_stock


def test_lbfgs_with_accumulation_is_warned_of():
    def make():
        return Regressor().using(lambda parameters: torch.optim.LBFGS(parameters, lr=0.1, max_iter=3))

    with pytest.warns(kit.GradKitWarning, match="earlier batches are gone"):
        assert_as_stock(make, regression(4), accumulate_grad_batches=2)


class Stopping(Regressor):
    def training_step(self, batch, batch_idx):
        if batch_idx == 3:
            raise StopIteration
        return self.loss(batch)


class Declining(Regressor):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 3 else None


@pytest.mark.parametrize("make", [Stopping, Declining])
def test_an_epoch_that_is_ended_in_mid_window(make):
    _, trainer = assert_as_stock(make, regression(6), accumulate_grad_batches=2, max_epochs=2)
    assert trainer.logger.values("grad/lost_batches")[:2] == [0, 1]


def test_a_run_that_repairs_its_gradient_in_clipping_is_told_where_to_do_that():
    class Repairing(Given):
        def configure_gradient_clipping(self, *_, **__):
            self.weight.grad.nan_to_num_()

    class AsTold(Given):
        def on_before_optimizer_step(self, optimizer):
            self.weight.grad.nan_to_num_()

    batches = rows(*[[math.nan, 1.0]] * 3)
    with pack_warnings(), pytest.raises(RuntimeError, match="do that in `on_before_optimizer_step`"):
        fit(Repairing(2), batches, kit.GradientGuard(2, diagnose=False))
    fit(model := AsTold(2), batches, kit.GradientGuard(2, diagnose=False))
    assert model.weight.tolist() == [0, -3]


class Hermitian(Module):
    """Its gradient is a conjugate view."""

    def __init__(self, automatic=True):
        super().__init__()
        self.automatic_optimization = automatic
        self.weight = torch.nn.Parameter(
            torch.randn(4, 4, dtype=torch.cfloat, generator=torch.Generator().manual_seed(0))
        )

    def training_step(self, batch):
        loss = (batch[0].cfloat() @ self.weight.mH).abs().mean()
        if not self.automatic_optimization:
            self.zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss


def update_of(*pieces, automatic=True, sizes=(8,)):
    ((x, _),) = regression(1)
    fit(model := Hermitian(automatic), [(part,) for part in x.split(sizes)], *pieces)
    return torch.view_as_real((Hermitian().weight - model.weight).detach()) / 0.1


@pytest.mark.parametrize("automatic", [True, False])
def test_a_conjugate_gradient_is_accumulated(automatic):
    torch.testing.assert_close(update_of(kit.GradientAccumulation(2), automatic=automatic, sizes=(3, 5)), update_of())


def test_a_conjugate_gradient_is_clipped():
    plain = update_of()
    torch.testing.assert_close(update_of(kit.GradientNormClipping(0.1)), 0.1 * plain / plain.norm())
    torch.testing.assert_close(update_of(kit.GradientValueClipping(0.01)), plain.clamp(-0.01, 0.01))
    limits = 0.01 * Hermitian().weight.detach().norm(dim=1) / plain.norm(dim=(1, 2))
    torch.testing.assert_close(update_of(kit.AdaptiveGradientClipping(0.01)), plain * limits[:, None, None])


def test_a_second_fit_after_a_stop_in_mid_window_begins_a_whole_window():
    class Stop(pl.Callback):
        def on_validation_end(self, trainer, _):
            trainer.should_stop = trainer.current_epoch == 0 and trainer.fit_loop.epoch_loop.batch_idx == 3

    def gradients(*pieces, **options):
        model, batches = Given(), rows(*[2**power for power in range(6)])
        model.validation_step = lambda batch: None
        trainer = fit(model, batches, Stop(), *pieces, val=loader(rows(1)), val_check_interval=2, **options)
        trainer.should_stop, trainer.fit_loop.max_epochs = False, 2
        trainer.callbacks.append(applied := Applied())
        trainer.fit(model, loader(batches), loader(rows(1)))
        return applied.values

    assert gradients(kit.GradientAccumulation(3)) == pytest.approx(gradients(accumulate_grad_batches=3))
