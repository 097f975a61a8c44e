"""A model whose structure is changed in mid-run is never joined with a snapshot from before that."""

import math
import re

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn.utils import parametrizations

from lightning_gradkit import DivergenceRollback, GradientGuard
from tests.callbacks.rollbacks import run
from tests.callbacks.test_rollback_intent import Fitted, data
from tests.helpers import fit, pack_warnings, weights
from tests.ranks import on_ranks, parallel


def retrained(trainer, model):
    """The one optimizer goes on, with the parameters that the model has now."""
    optimizer = trainer.optimizers[0]
    held = optimizer.param_groups[0]["params"] = list(model.parameters())
    for gone in set(optimizer.state) - set(held):
        del optimizer.state[gone]


def replace_head(trainer, model):
    model.net[2] = nn.Linear(32, 1)
    retrained(trainer, model)


def normalise(trainer, model):
    parametrizations.weight_norm(model.net[2])
    retrained(trainer, model)


def widen(trainer, model):
    for parameter, dim in ((model.net[0].weight, 0), (model.net[0].bias, 0), (model.net[2].weight, 1)):
        parameter.data, parameter.grad = torch.cat([parameter.data, 0 * parameter.data], dim), None
        trainer.optimizers[0].state.pop(parameter)


def rename(trainer, model):
    model.net = nn.Sequential(model.net)


def add_layer(trainer, model):
    model.net.append(layer := nn.PReLU(init=1.0))
    trainer.optimizers[0].param_groups[0]["params"].append(layer.weight)


def new_optimizer(trainer, model):
    trainer.strategy.setup_optimizers(trainer)


CHANGES = [replace_head, normalise, widen, rename, add_layer, new_optimizer]


def at(step, action):
    def act(trainer, model, *_):
        if trainer.global_step == step:
            action(trainer, model)

    return LambdaCallback(on_train_batch_start=act)


def scaled(factor, which=-1):
    return lambda _, model: [p for p in model.parameters() if p.ndim == 2][which].data.mul_(factor)


@pytest.mark.parametrize("step", [60, 70], ids=["between epochs", "within one"])
@pytest.mark.parametrize("factor", [math.nan, math.inf, -4])
@pytest.mark.parametrize("change", CHANGES)
def test_damage_after_a_change_goes_back_to_the_changed_model(change, factor, step):
    damage = at(110, lambda trainer, model: [p.data.mul_(factor) for p in model.parameters()])
    events, said = run(Fitted(), data(60), at(step, change), damage, rollback=DivergenceRollback(200), max_epochs=3)
    assert len(events) == len(said) == 1
    assert step < events[0][1] <= step + 2


def test_a_new_optimizer_keeps_the_earlier_snapshots():
    with pack_warnings() as said:
        fit(Fitted(), data(100), at(57, scaled(-4)), at(60, new_optimizer), DivergenceRollback(20))
    assert ["to the weights of step 40" in text for text in said] == [True]


@pytest.mark.parametrize("factor", [math.nan, -4])
def test_so_do_optimizers_that_come_often(factor):
    def renew(trainer, model, *_):
        if trainer.global_step % 5 == 0:
            new_optimizer(trainer, model)

    callbacks = LambdaCallback(on_train_batch_start=renew), at(72, scaled(factor)), DivergenceRollback(50)
    with pack_warnings() as said:
        fit(model := Fitted(), data(120), *callbacks)
    (restored,) = re.findall(r"to the weights of step (\d+)", " ".join(said))
    assert 50 < int(restored) < 55  # the one that was due, and none of a later optimizer
    assert weights(model).isfinite().all()


def test_an_optimizer_that_is_newer_than_the_snapshot_loses_its_damaged_moments():
    callbacks = at(60, new_optimizer), at(75, new_optimizer), at(82, scaled(1e4)), DivergenceRollback(50)
    with pack_warnings() as said:
        trainer = fit(Fitted(), data(120), *callbacks)
    (restored,) = re.findall(r"to the weights of step (\d+)", " ".join(said))
    assert int(restored) < 75
    moments = [state["exp_avg_sq"].max() for state in trainer.optimizers[0].state.values()]
    assert max(moments) < 1


def test_a_parameter_that_each_step_replaces_is_no_change():
    class Averaged(Fitted):
        def loss(self, batch):
            self.average = nn.Parameter(0.9 * self.average + 0.1 * batch.mean())
            return super().loss(batch)

    model = Averaged()
    model.average = nn.Parameter(torch.zeros(()))
    events, _ = run(model, data(100), at(70, scaled(-4)), rollback=DivergenceRollback(60))
    assert [restored for _, restored in events] == [60]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_alone_is_left_alone(change):
    watched = Fitted()
    assert run(watched, data(120), at(65, change)) == ([], [])
    fit(plain := Fitted(), data(120), at(65, change))
    assert weights(watched).equal(weights(plain))


@pytest.mark.parametrize("change", [replace_head, widen, add_layer])
def test_a_rollback_across_a_change_says_so_and_leaves_a_run_that_trains_and_saves(change, tmp_path):
    model, damage = Fitted(), at(44, lambda _, model: model.net[2].bias.data.fill_(math.nan))
    if change is replace_head:
        damage = at(44, scaled(math.nan, 0))
    with pack_warnings() as said:
        trainer = fit(model, data(60), at(44, change), damage, DivergenceRollback(20), GradientGuard())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert sum("has changed since that step" in text for text in said) == 1
    assert weights(model).isfinite().all()


def test_unfreezing_a_layer_keeps_the_snapshots():
    class Finetuned(Fitted):
        def configure_optimizers(self):
            return torch.optim.Adam(self.net[2].parameters(), 0.02)

    unfreeze = at(30, lambda trainer, model: trainer.optimizers[0].add_param_group({"params": model.net[0].weight}))
    callbacks = unfreeze, at(35, scaled(math.nan)), DivergenceRollback(20)
    with pack_warnings() as said:
        fit(Finetuned(), data(30), *callbacks, max_epochs=2)
    assert len(said) == 1
    assert said[0].endswith("at most 5.")
    assert "to the weights of step 20" in said[0]


def test_a_change_on_one_rank_makes_all_start_afresh():
    def train(rank):
        renamed = at(30, lambda trainer, model: rank and rename(trainer, model))
        return run(Fitted(), data(40), renamed, at(35, scaled(math.nan)), **parallel("ddp"))[0]

    assert on_ranks(2, train) == [[(36, 31)]] * 2
