"""Lightning's averages of the weights, in runs that are not healthy or not fp32."""

import pytest
import torch
from lightning.pytorch import callbacks as stock
from torch.optim.swa_utils import get_ema_avg_fn, get_ema_multi_avg_fn

import lightning_gradkit as kit
from tests.helpers import Regressor, Shortage, fit, loader, make_trainer, pack_warnings, poisoned, regression, sgd
from tests.ranks import on_ranks, parallel

REFRESH_EPOCH = 2


class Refreshed(Regressor):
    """Keeps what BatchNorm gets in the epoch that refreshes it."""

    def __init__(self, bad=None, penalises=False):
        super().__init__(norm=True)
        self.bad, self.penalises, self.seen = bad, penalises, []

    def training_step(self, batch, batch_idx):
        if self.current_epoch == REFRESH_EPOCH and batch_idx == self.bad:
            return self.loss(poisoned(batch))
        loss = self.loss(batch)
        if self.penalises:
            assert loss.requires_grad
            torch.autograd.grad(loss, self.last.weight, retain_graph=True)
        if self.current_epoch == REFRESH_EPOCH:
            self.seen.append(self.first(batch[0]).detach().mean(0))
        return loss


def refresh(model, *callbacks, **options):
    averaging = stock.StochasticWeightAveraging(0.05, 1, device="cpu")
    with pack_warnings():
        fit(model, regression(5), averaging, *callbacks, max_epochs=REFRESH_EPOCH, **options)
    return model.norm.running_mean, torch.stack(model.seen).mean(0), int(model.norm.num_batches_tracked)


@pytest.mark.parametrize("bad", [0, 3, 4])
@pytest.mark.parametrize("piece", [kit.GradientGuard, kit.GradKit])
def test_a_nan_batch_costs_the_refreshed_statistics_only_that_batch(piece, bad):
    found, wanted, batches = refresh(Refreshed(bad), piece())
    torch.testing.assert_close(found, wanted)
    assert batches == 4


@pytest.mark.parametrize("ranks", [1, 2])
def test_batches_that_were_split_refresh_them_whole_and_without_a_graph(ranks):
    def run(rank):
        model = Refreshed()
        Shortage(model, model.first, lambda _, size: rank == 0 and size > 4 and torch.is_grad_enabled() and "forward")
        model.seen = [torch.zeros(1)]
        model.training_step = lambda batch, batch_idx: model.loss(batch)
        return refresh(model, kit.OOMSplit(), **(parallel("ddp") if ranks > 1 else {}))[2]

    assert (on_ranks(2, run) if ranks > 1 else [run(0)]) == [5] * ranks


@pytest.mark.parametrize("marked", [0, 2])
def test_one_rank_alone_may_need_a_graph_there(marked):
    class Penalised(Refreshed):
        def training_step(self, batch, batch_idx):
            self.penalises = self.global_rank == 1 and batch_idx == marked
            return super().training_step(batch, batch_idx)

    def run(rank):
        model = Penalised()
        Shortage(model, model.first, lambda _, size: size > 4 and model.global_step == 1 and "forward")
        return refresh(model, kit.OOMSplit(), **parallel("ddp"))[2]

    assert on_ranks(2, run) == [5, 5]


def test_a_step_that_takes_a_gradient_itself_still_gets_its_graph_there():
    model = Refreshed(penalises=True)
    Shortage(model, model.first, lambda _, size: size > 4 and model.global_step == 0 and "forward")
    found, wanted, batches = refresh(model, kit.OOMSplit())
    torch.testing.assert_close(found, wanted)
    assert batches == 5


@pytest.mark.skipif(not hasattr(stock, "WeightAveraging"), reason="WeightAveraging is newer than this Lightning")
@pytest.mark.parametrize("validates_first", [False, True])
@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
@pytest.mark.parametrize("rule", [{"avg_fn": get_ema_avg_fn(0.999)}, {"multi_avg_fn": get_ema_multi_avg_fn(0.999)}])
def test_a_slow_average_of_half_weights_loses_no_update(rule, precision, validates_first):
    class Validated(Regressor):
        def validation_step(self, batch):
            pass

    def run(**options):
        model, averaging = Validated().using(sgd(0.3)), stock.WeightAveraging(**rule)
        trainer = make_trainer(averaging, val_check_interval=10, **options)
        if validates_first:
            trainer.validate(model, loader(regression(1)), verbose=False)
        trainer.fit(model, loader(regression(100)), loader(regression(1)))
        return averaging._average_model.module.last.weight.detach()

    found, wanted = run(plugins=kit.GradKitPrecision(precision, 8)), run()
    assert found.dtype is torch.float32
    torch.testing.assert_close(found, wanted, rtol=0, atol=2e-3)
