"""What raises the loss on purpose is not rolled back."""

import copy
import math

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelPruning
from torch import nn
from torch.optim import lr_scheduler as schedulers

from lightning_gradkit import DivergenceRollback, GradKitWarning
from tests.callbacks.rollbacks import run
from tests.healing import Damage
from tests.helpers import Module, fit, weights


class Fitted(Module):
    rate = 0.1

    def __init__(self, schedule=None):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.schedule = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)), schedule

    def loss(self, batch):
        return (self.net(batch) - batch[:, :4].relu().sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.rate if self.schedule else 0.02)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, self.schedule or (lambda _: 1))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def data(count):
    return list(torch.randn(count, 64, 8, generator=torch.Generator().manual_seed(0)))


def test_pruning(caplog):
    watched, plain = Fitted(), Fitted()
    with caplog.at_level("INFO", "lightning_gradkit"):
        assert run(watched, data(110), halving(), max_epochs=2)[0] == []
    assert "drops its snapshots from before step 111" in caplog.text
    fit(plain, data(110), halving(), max_epochs=2)
    assert torch.equal(weights(watched), weights(plain))


def halving():
    return ModelPruning("l1_unstructured", amount=0.5, parameter_names=["weight"])


def damage_at(step, factor):
    def damage(trainer, model, *_):
        if trainer.global_step == step:
            layer = model.net[2]
            getattr(layer, "weight_orig", layer.weight).data.mul_(factor)

    return LambdaCallback(on_train_batch_start=damage)


def test_a_nan_weight_right_after_the_first_pruning_goes_back_under_its_new_name():
    with pytest.warns(GradKitWarning, match="from step 31 to the weights of step 20"):
        fit(model := Fitted(), data(30), DivergenceRollback(20), halving(), damage_at(30, math.nan), max_epochs=2)
    assert weights(model).isfinite().all()


def test_a_pruning_while_an_alarm_stands_says_that_it_ends_the_trial():
    with pytest.warns(GradKitWarning, match="since step 55, and the model was pruned or changed before step 61"):
        fit(Fitted(), data(60), DivergenceRollback(20), halving(), damage_at(55, -4), max_epochs=2)


def test_a_nan_weight_that_no_snapshot_has_stops_the_run_at_once():
    def grow(trainer, model, *_):
        if trainer.global_step == 5:
            model.late = nn.Parameter(torch.tensor(math.nan))

    with pytest.raises(RuntimeError, match="`late` is not finite, and the snapshot of step 0 has no good values"):
        fit(Fitted(), data(10), DivergenceRollback(20), LambdaCallback(on_train_batch_start=grow))


@pytest.mark.parametrize(("factor", "is_damage"), [(1, False), (30, True)])
def test_a_warm_restart_but_not_a_burst_above_the_first_rate(factor, is_damage):
    def schedule(step):
        return factor if 200 <= step < 215 else 1 if step < 60 else 0.02

    events, _ = run(Fitted(schedule), data(240))
    assert bool(events) == is_damage


def test_nor_a_jump_to_a_base_rate_that_the_run_has_never_had():
    model = Fitted(lambda step: 1 if 200 <= step < 215 else 0.002)
    model.rate = 3.0
    assert run(model, data(240))[0]


def test_a_warm_restart_is_known_after_a_resume():
    def schedule(step):
        return 1 if step < 60 or step >= 200 else 0.02

    fit(Fitted(schedule), data(150), DivergenceRollback()).save_checkpoint("run.ckpt")
    trainer = fit(Fitted(schedule), data(150), DivergenceRollback(), ckpt_path="run.ckpt", max_epochs=2)
    assert (trainer.global_step, trainer.callback_metrics["grad/rollbacks"]) == (300, 0)


class Filling(Fitted):
    """Its loss grows with a state of its own, as MoCo's does with the queue."""

    def __init__(self):
        super().__init__()
        self.last = self.net[2]
        self.register_buffer("filled", torch.zeros(()))

    def loss(self, batch):
        self.filled += 1
        return 0.01 * super().loss(batch) + 1 + self.filled.clamp(max=100) / 100


def test_a_gentle_rise_that_keeps_coming_back_is_left_alone():
    model, rollback = Filling(), DivergenceRollback()
    events, said = run(model, data(300), rollback=rollback)
    assert [restored for _, restored in events] == [0, 0]
    assert ["own course" in text for text in said] == [False, False, True]
    assert model.filled == 300 - events[-1][0]

    resumed = DivergenceRollback()
    resumed.load_state_dict({**rollback.state_dict(), "losses": []})
    assert run(Filling(), data(100), rollback=resumed)[0] == []


def test_a_gentle_rise_after_the_run_has_learned_is_damage_each_time():
    class Drifting(Filling):
        def on_train_batch_start(self, batch, index):
            self.filled *= index > 50

    with pytest.raises(RuntimeError, match="allows no more rollbacks"):
        run(Drifting(), data(300), rollback=DivergenceRollback(40))


def test_a_steep_rise_is_undone_all_the_same():
    class Blast(pl.Callback):
        def on_train_batch_start(self, trainer, model, batch, index):
            model.last.bias.data += 100 * (index == 280)

    events, _ = run(Filling(), data(300), Blast(), rollback=DivergenceRollback())
    assert [step > 280 and restored > 100 for step, restored in events] == [False, False, True]


class Masked(Fitted):
    def __init__(self, kept):
        super().__init__()
        self.last, self.kept = self.net[2], kept
        self.register_buffer("mask", torch.ones(32))
        self.net[1].register_forward_hook(lambda module, inputs, output: output * self.mask)

    def on_train_batch_start(self, batch, index):
        if index == 110:
            self.mask[self.kept :] = 0


def test_a_mask_of_the_user_s_own():
    watched, plain = Masked(8), Masked(8)
    assert run(watched, data(150)) == ([], [])
    fit(plain, data(150))
    assert torch.equal(weights(watched), weights(plain))


@pytest.mark.parametrize("finite", [False, True])
def test_damage_beside_it_is_undone_and_the_mask_is_named(finite):
    events, (said,) = run(Masked(31), data(130), Damage(110, finite=finite))
    assert [restored for _, restored in events] == [100]
    assert said.endswith("meant to last: mask.")


@pytest.mark.skipif(not hasattr(pl.callbacks, "WeightAveraging"), reason="it is newer than this Lightning")
@pytest.mark.parametrize("finite", [False, True])
def test_an_average_of_the_weights_goes_back_too(finite):
    """It becomes the final model. Each step that stands counts once in it."""

    class Recording(pl.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            steps[trainer.global_step] = weights(model).clone()

    model, steps = Masked(32), {}
    ((at, restored),), _ = run(model, data(100), Damage(70, finite=finite), Recording(), pl.callbacks.WeightAveraging())
    standing = [value for step, value in steps.items() if not restored <= step < at]
    torch.testing.assert_close(weights(model), torch.stack(standing).mean(0), rtol=1e-4, atol=1e-5)


def cosine(step):
    return 0.5 + 0.5 * math.cos(math.pi * step)


class Restarting(Fitted):
    """On large batches, a restart raises its loss well above the noise."""

    def loss(self, batch):
        return super().loss(batch).sqrt()

    def configure_optimizers(self):
        rate, make = self.schedule
        optimizer = torch.optim.Adam(self.parameters(), rate)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": make(optimizer), "interval": "step"}}


SCHEDULES = {
    "a rounding above the base rate": (0.02, lambda o: schedulers.CosineAnnealingWarmRestarts(o, 300, eta_min=0.002)),
    "a tensor": (torch.tensor(0.02), lambda o: schedulers.CosineAnnealingWarmRestarts(o, 300)),
    "from a rate of 0": (0.02, lambda o: schedulers.LambdaLR(o, lambda step: 1 - step % 300 / 299)),
    "a warm-up": (0.02, lambda o: schedulers.LambdaLR(o, lambda s: min(s % 300 / 30, cosine(s % 300 / 300)))),
    "cyclic": (0.02, lambda o: schedulers.CyclicLR(o, 1e-4, 0.02, 150, cycle_momentum=False)),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_other_kinds_of_warm_restart(name):
    batches = list(torch.randn(800, 256, 8, generator=torch.Generator().manual_seed(0)))
    assert run(Restarting(copy.deepcopy(SCHEDULES[name])), batches, rollback=DivergenceRollback()) == ([], [])


class Shifted(Fitted):
    """Its loss falls from about 100 to about 0."""

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(1, 1, bias=False)
        self.net.weight.data.fill_(10)

    def loss(self, batch):
        return self.net.weight.square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx in self.burst and not self.trainer.callback_metrics["grad/rollbacks"]:
            self.net.weight.data.fill_(self.size)


@pytest.mark.parametrize(
    ("size", "length", "rollbacks", "notes"), [(0.4, 20, 0, 0), (0.1, 250, 0, 1), (0.4, 250, 1, 0), (3, 7, 1, 0)]
)
def test_a_rise_that_is_slight_beside_the_first_loss_is_left_alone(size, length, rollbacks, notes):
    model, rollback = Shifted(), DivergenceRollback()
    model.burst, model.size = range(250, 250 + length), size
    events, said = run(model, data(520), rollback=rollback)
    assert (len(events), sum("it is slight" in text for text in said)) == (rollbacks, notes)
    resumed = DivergenceRollback()
    resumed.load_state_dict(rollback.state_dict())
    assert resumed.state_dict()["first_loss"] == pytest.approx(100 * (0.64**3 + 0.64**4) / 2)


@pytest.mark.parametrize("place", ["the model, for each step", "the model", "a loss module"])
def test_a_loss_weight_in_a_buffer(place):
    class Weighted(Fitted):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.zeros(()))
            self.criterion = nn.BCEWithLogitsLoss(torch.zeros(8))

        def loss(self, batch):
            return super().loss(batch) + self.weight + self.criterion(batch * 0, batch * 0)

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx >= 150:
                buffer = self.criterion.weight if place == "a loss module" else self.weight
                buffer.fill_(2 + batch_idx / 100 * place.endswith("step"))

    events, said = run(Weighted(), data(200))
    assert (events, ["takes that for a setting" in text for text in said]) == ([], [True])


@pytest.mark.parametrize("growth", [0, 0.01])
def test_a_loss_weight_of_any_name_costs_one_rollback(growth):
    class Weighted(Fitted):
        def __init__(self):
            super().__init__()
            self.register_buffer("strength", torch.zeros(()))

        def loss(self, batch):
            return super().loss(batch) + self.strength

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx >= 150:
                self.strength.fill_(2 + growth * batch_idx + 3 * (batch_idx >= 300))

    events, said = run(model := Weighted(), data(350))
    assert (len(events), len(said)) == (1, 2)
    assert "Set again any meant to last: strength" in said[0]
    assert model.strength >= 5


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
@pytest.mark.parametrize("growth", [0, 1])
def test_a_loss_weight_that_is_set_once_an_epoch_costs_one_rollback(hook, growth):
    class Weighted(Fitted):
        def loss(self, batch):
            return super().loss(batch) + self.penalty

    model = Weighted()
    model.register_buffer("penalty", torch.zeros(()))
    raises = LambdaCallback(
        **{hook: lambda *_: model.current_epoch >= 3 and model.penalty.fill_(2 + growth * model.current_epoch)}
    )
    events, _ = run(model, data(50), raises, max_epochs=8)
    assert (len(events), model.penalty) == (1, 2 + growth * 7)


def test_a_subclass_of_a_loss_has_its_weights_too():
    class Focal(nn.BCEWithLogitsLoss):
        pass

    class Weighted(Fitted):
        def loss(self, batch):
            return super().loss(batch) + self.criterion(batch * 0, batch * 0)

    model = Weighted()
    model.criterion = Focal(torch.zeros(8))
    raises = LambdaCallback(on_train_batch_start=lambda *given: given[-1] == 150 and model.criterion.weight.fill_(2))
    events, _ = run(model, data(200), raises)
    assert (events, model.criterion.weight.tolist()) == ([], [2] * 8)


@pytest.mark.parametrize("name", ["largest", "weight_sum"])
def test_a_running_maximum_that_one_row_has_spoilt_is_no_setting(name):
    class Normalised(Fitted):
        def __init__(self):
            super().__init__()
            self.register_buffer(name, torch.tensor(5.0))
            self.net.register_forward_pre_hook(lambda _, inputs: inputs[0] * 5 / getattr(self, name))

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx in (170, 180, 250):
                getattr(self, name).fill_(9999)

    events, _ = run(model := Normalised(), data(280))
    assert (len(events), events[0][1], getattr(model, name)) == (3, 160, 5)


@pytest.mark.parametrize("step", [310, 420])
def test_a_collapse_is_undone_while_the_rate_ramps(step):
    model = Restarting(SCHEDULES["cyclic"])
    assert len(run(model, data(step + 20), damage_at(step, -4))[0]) == 1


@pytest.mark.parametrize("end", range(165, 169))
def test_a_term_that_ends_during_a_trial(end):
    class Phased(Fitted):
        def loss(self, batch):
            return super().loss(batch) + 2 * (150 <= self.global_step < end)

    assert run(Phased(), data(200)) == ([], [])


def test_a_trial_gives_each_batch_what_a_hook_has_set_for_it():
    class Tasks(Fitted):
        def on_train_batch_start(self, batch, batch_idx):
            self.sign = (-1) ** batch_idx

        def training_step(self, batch, batch_idx):
            return self.loss(batch) + 99 * (self.sign != (-1) ** batch_idx)

    assert run(Tasks(), data(200), damage_at(170, -4))[0] == [(177, 160)]


def test_a_steep_rise_on_a_ramp_is_undone_though_the_first_loss_was_far_higher():
    class Offset(Restarting):
        def loss(self, batch):
            return super().loss(batch) + 50 * (self.global_step < 10)

    assert len(run(Offset(SCHEDULES["cyclic"]), data(440), damage_at(420, -4))[0]) == 1
