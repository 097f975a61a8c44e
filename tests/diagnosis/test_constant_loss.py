"""A step that gives a constant in place of a loss of NaN, as pytorch-forecasting's do. Stock Lightning then raises."""

import math

import lightning.pytorch as pl
import pytest
import torch

import lightning_gradkit as kit
from tests.helpers import (
    Regressor,
    assert_same_training,
    fit,
    pack_warnings,
    plain_torch,
    poisoned,
    regression,
    weights,
)
from tests.ranks import all_weights, on_ranks, parallel


class Capped(Regressor):
    def loss(self, batch):
        loss = super().loss(batch)
        return loss if loss.isfinite() else torch.tensor(1e9)


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("diagnose", [False, True])
def test_the_guard_skips_the_step(place, diagnose, tmp_path):
    batches, model = regression(3), Capped()
    given = [poisoned(batch) if index == place else batch for index, batch in enumerate(batches)]
    with pack_warnings() as said:
        fit(model, given, kit.GradientGuard(diagnose=diagnose, incident_dir=tmp_path))
    cause = "holds NaN, and the loss is replaced by a constant" if diagnose else "returned a loss that has no graph"
    assert [cause in text for text in said] == [True]
    assert_same_training(
        weights(model), plain_torch(Capped(), [[b] for b in batches if b is not batches[place]]), Capped()
    )


@pytest.mark.filterwarnings("ignore:GradientGuard")
@pytest.mark.parametrize("ranks", [1, 2])
def test_its_good_rows_are_trained_on(ranks, tmp_path):
    batches = regression(3)
    x, y = batches[1]

    def run(rank):
        given = [batches[0], (x.index_fill(0, torch.tensor(0), math.nan), y), batches[2]] if rank == 0 else batches
        guard, options = kit.GradientGuard(drop_bad_samples=True), parallel("ddp") if ranks > 1 else {}
        return all_weights(fit(Capped(), given, guard, default_root_dir=tmp_path, **options))

    windows = [[batches[0]], [(x[1:], y[1:]), *[(x, y)] * (ranks - 1)], [batches[2]]]
    for found in on_ranks(ranks, run):
        assert_same_training(found, plain_torch(Capped(), windows), Capped())


def test_a_rollback_mends_weights_of_nan():
    class Damage(pl.Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            if batch_idx == 12:
                model.last.bias.data.fill_(math.nan)

    with pack_warnings() as said:
        fit(model := Capped(), regression(24), kit.DivergenceRollback(5), Damage())
    assert ["went back" in text for text in said] == [True]
    assert weights(model).isfinite().all()


@pytest.mark.parametrize("first_step", [0, 1])
def test_a_loss_that_is_detached_by_mistake_still_ends_the_run(first_step, tmp_path):
    class Detached(Regressor):
        def loss(self, batch):
            return super().loss(batch).detach() if self.global_step >= first_step else super().loss(batch)

    cause = "replaced by a constant" if first_step else "does not require grad"
    with pack_warnings(), pytest.raises(RuntimeError, match=cause):
        fit(Detached(), regression(8), kit.GradientGuard(max_consecutive=3, incident_dir=tmp_path))


class OwnBackward(Capped):
    def backward(self, loss):
        if loss.requires_grad:
            loss.backward()


class OwnHook(Capped):
    def on_before_backward(self, loss):
        loss.requires_grad_()


class OwnPlugin(pl.plugins.Precision):
    def backward(self, tensor, *args, **kwargs):
        if tensor.requires_grad:
            super().backward(tensor, *args, **kwargs)


@pytest.mark.parametrize("make", [OwnBackward, OwnHook, Capped])
def test_the_users_own_code_may_take_the_constant(make):
    (first, bad, last), model = regression(3), make()
    fit(model, [first, poisoned(bad), last], kit.GradientGuard(), plugins=[OwnPlugin()] * (make is Capped))
    assert_same_training(weights(model), plain_torch(Capped(), [[first], [last]]), Capped())


def test_no_rank_is_left_waiting_in_a_collective_of_the_backward_pass():
    class Gathering(Capped):
        def forward(self, x):
            return self.all_gather(super().forward(x), sync_grads=True)[self.global_rank]

    def run(rank):
        (batch,) = regression(1)
        with pytest.raises(RuntimeError) as raised:
            fit(Gathering(), [poisoned(batch)] if rank else [batch], kit.GradientGuard(), **parallel("ddp"))
        return str(raised.value)

    assert "does not require grad" in on_ranks(2, run)[1]
