import math
import re
from contextlib import suppress

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lightning_gradkit as kit
from lightning_gradkit.core.stats import RunStats
from lightning_gradkit.report import page
from lightning_gradkit.report.checkpoints import load_run
from lightning_gradkit.report.findings import findings
from lightning_gradkit.report.run import Run
from tests.helpers import Module, Regressor, adamw, fit, pack_warnings, poisoned, regression, sgd, short_at, stock_fp16
from tests.report.pages import Page, curves_of

pytestmark = pytest.mark.usefixtures("no_charts")


class Classifier(Module):
    def __init__(self):
        super().__init__()
        self.first, self.first_relu = nn.Linear(8, 32), nn.ReLU()
        self.second, self.second_relu = nn.Linear(32, 32), nn.ReLU()
        self.head = nn.Linear(32, 4)

    def loss(self, batch):
        x, y = batch
        return F.cross_entropy(self.head(self.second_relu(self.second(self.first_relu(self.first(x))))), y)


def labelled(count, size=32):
    return [(x, (x[:, :4] + 0.3 * torch.randn(size, 4)).argmax(1)) for x in torch.randn(count, size, 8)]


class At(pl.Callback):
    def __init__(self, step, change):
        self.step, self.change = step, change

    @torch.no_grad()
    def on_train_batch_start(self, trainer, model, *_):
        if trainer.global_step == self.step:
            self.change(model, trainer.optimizers[0])


def found_in(model, batches, *callbacks, **options):
    report = kit.GradientReport(print_summary=False, update_ratio_every_n_steps=10)
    fit(model, batches, report, *callbacks, **options)
    return report.findings


def activations():
    return kit.ActivationStatsLogger(10, ["first", "*_relu", "head"])


def with_losses(*curves):
    run = Run("", RunStats(), {})
    for index, losses in enumerate(curves):
        for step, loss in enumerate(losses.tolist()):
            run.curves.add("loss", f"/opt{index}" if len(curves) > 1 else "", step, loss)
    return run


@pytest.mark.parametrize("optimizer", [adamw(0.01), sgd(0.05, momentum=0.9)], ids=["adamw", "sgd"])
@pytest.mark.parametrize("size", [2, 32])
def test_a_healthy_classifier_never_has_a_finding(optimizer, size):
    report, seen = kit.GradientReport(print_summary=False, refresh_seconds=1e-9, update_ratio_every_n_steps=10), []
    watcher = pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: seen.extend(report.findings))
    fit(Classifier().using(optimizer), labelled(120, size), report, watcher, activations())
    assert seen + report.findings == []


def test_a_run_that_diverges_under_clipping_is_found():
    burst = At(80, lambda _, optimizer: optimizer.param_groups[0].update(lr=1.0))
    found = found_in(Classifier().using(adamw()), labelled(120), burst, kit.GradientNormClipping(1.0))
    assert "the run has diverged" in found[0]
    assert "the learning rate, which jumped from 0.01 to 1 at step 80." in found[0]
    assert 70 <= int(re.search(r"after step (\d+)", found[0])[1]) <= 80


@pytest.mark.parametrize("steps", [40, 300, 20_000])
@pytest.mark.parametrize(("start", "best", "end"), [(2.3, 0.8, 6.9), (10.8, 2.5, 7.0), (1, -5, -1), (1, 1, 50)])
def test_a_loss_that_climbs_back_is_found(start, best, end, steps):
    time = np.linspace(0, 1, steps)
    losses = best + (start - best) * np.exp(-10 * time) + (end - best) * np.clip(10 * time - 7, 0, 1)
    (finding,) = findings(with_losses(losses + np.random.default_rng(0).normal(0, 0.05, steps)))
    assert "diverged" in finding.text
    assert "DivergenceRollback" in finding.remedy


@pytest.mark.parametrize("seed", range(40))
def test_noise_restarts_and_passing_spikes_are_no_divergence(seed):
    rng = np.random.default_rng(seed)
    time = np.linspace(0, 1, steps := int(rng.choice([20, 50, 400, 3000])))
    falling = np.exp(-8 * time)
    healthy = {
        "flat": rng.normal(0, 1, steps),
        "one sample a batch": (0.3 + 2 * falling) * rng.exponential(size=steps),
        "fitted": np.exp(-20 * time + 2 * np.sin(30 * time) + rng.normal(0, 1, steps)),
        "warm restarts": 0.5 + 2 * falling + 0.15 * np.sin(20 * time + seed) + rng.normal(0, 0.02, steps),
        "a spike": 0.5 + 2 * falling + 50 * (np.arange(steps) == rng.integers(steps)),
    }
    assert [name for name, losses in healthy.items() if findings(with_losses(losses))] == []


@pytest.mark.parametrize(("optimizer", "steps"), [(adamw(3.0), 100), (sgd(30.0), 40)], ids=["adamw", "sgd"])
def test_a_rate_that_is_far_too_high_leads_the_findings(optimizer, steps):
    class Regression(Classifier):
        def loss(self, batch):
            return F.mse_loss(self.head(self.second(self.first(batch[0]))), batch[0][:, :4])

    report = kit.GradientReport(print_summary=False)
    with pack_warnings(), suppress(RuntimeError):  # the guard may stop the run
        fit(Regression().using(optimizer), labelled(steps), report, kit.GradientGuard())
    assert report.findings[0].startswith("The run diverged at about step 0")
    assert sum("was bad" in each for each in report.findings) <= 1
    assert "drop_bad_samples" not in " ".join(report.findings)
    assert "Clip rate" not in Page(report.path).texts


def test_adversaries_do_not_diverge():
    assert findings(with_losses(np.linspace(0.7, 5, 100), np.linspace(1.4, 0.2, 100))) == []


def test_steps_that_were_rolled_back_do_not_count():
    run = with_losses(np.concatenate([np.linspace(2, 0.8, 90), np.full(10, 6.9), [0.8, 0.8]]))
    assert "diverged" in findings(run)[0].text
    run.stats.record_rollback({"step": 99, "restored_step": 80, "cause": "<i>the loss rose</i>"})
    assert [each.text for each in findings(run)] == ["The run was damaged and rolled back from step 99 to 80."]
    assert b"<td>99</td><td>80</td><td>&lt;i&gt;the loss rose" in page.render([run])


def test_a_layer_behind_dead_units_has_stopped_learning():
    kill = At(30, lambda model, _: model.second.bias.fill_(-1e3))
    found = found_in(Classifier().using(adamw()), labelled(60), kill)
    assert any("Learning has stopped in first, second: the gradient" in each for each in found)


def test_dead_activations_are_found():
    kill = At(30, lambda model, _: model.second.bias.fill_(-1e3))
    found = found_in(Classifier().using(adamw()), labelled(45), kill, activations())
    assert any("Activations are dead in second_relu: " in each for each in found)


def test_exploding_activations_are_found_but_not_one_odd_batch():
    grow = At(20, lambda model, _: model.second.weight.mul_(1e4))
    found = found_in(Classifier().using(sgd(0.0)), labelled(35), grow, activations())
    assert any("Activations are exploding in second_relu, head: " in each for each in found)
    batches = labelled(35)
    batches[30][0].mul_(1e4)
    assert not any("Activations" in each for each in found_in(Classifier().using(sgd(0.0)), batches, activations()))


def test_activations_near_the_end_of_fp16_are_found():
    def found(**options):
        model = Classifier().using(sgd(0.0))
        model.first.bias.data[0], model.second.weight.data[:, 0] = 4e4, 0
        return " ".join(found_in(model, labelled(3), kit.ActivationStatsLogger(1, "first"), **options))

    assert "Activations in first reach 4e+04, and fp16 ends at 65,504" in found(plugins=stock_fp16(2.0))
    assert "Activations" not in found()


def test_the_activations_are_kept_under_their_own_names():
    model, batches = Classifier().using(sgd(0.0)), labelled(1)
    trainer = fit(model, batches, kit.GradientReport(print_summary=False), activations())
    output = model.first(batches[0][0]).relu().detach()
    wanted = {"rms": output.square().mean().sqrt(), "max": output.max(), "zero_fraction": (output == 0).float().mean()}
    for kind, value in wanted.items():
        assert curves_of(trainer, kind)["first_relu"] == {0: pytest.approx(value.item())}


def test_a_layer_whose_weights_do_not_move_has_stopped_learning():
    model = Classifier()
    rest = [*model.second.parameters(), *model.head.parameters()]
    model.using(lambda _: torch.optim.SGD([{"params": model.first.parameters(), "lr": 1e-12}, {"params": rest}], 0.1))
    (finding,) = found_in(model, labelled(40))
    assert "Learning has stopped in first: there is a gradient, but the weights don't move" in finding


@pytest.mark.parametrize("step", [0, 20])
def test_a_frozen_layer_is_named_and_is_no_finding(step):
    report = kit.GradientReport(print_summary=False, update_ratio_every_n_steps=10)
    fit(Classifier(), labelled(60), report, At(step, lambda model, _: model.first.requires_grad_(False)))
    assert report.findings == []
    assert Page(report.path).after("Frozen") == "first.weight, first.bias"


def test_a_schedule_that_has_ended_is_no_finding():
    assert (
        found_in(Classifier(), labelled(60), At(20, lambda _, optimizer: optimizer.param_groups[0].update(lr=0))) == []
    )


def test_layers_that_no_optimizer_holds_are_named_but_not_a_teacher():
    model, report = Classifier(), kit.GradientReport(print_summary=False)
    model.using(lambda _: torch.optim.SGD([*model.second.parameters(), *model.head.parameters()], 0.1))
    model.teacher = nn.Linear(8, 4)
    trainer = fit(model, labelled(5), report)
    assert report.findings == []  # it may be a linear probe
    assert Page(report.path).after("In no optimizer") == "first.weight, first.bias"
    texts = Page(report.path).texts
    assert texts[texts.index("first") :][:3] == ["first", "288", "-"]
    trainer.save_checkpoint("run.ckpt")
    assert load_run("run.ckpt").model.left_out == ["first.weight", "first.bias"]


@pytest.mark.parametrize(("value", "remedy"), [(math.nan, "Fix or remove them"), (0.0, "the model or the loss")])
def test_dropped_samples_are_blamed_only_if_their_input_is_bad(value, remedy):
    class Logarithm(Classifier):
        def loss(self, batch):
            return super().loss((batch[0].abs().log(), batch[1]))

    batches = labelled(3)
    batches[1][0][5, 0] = value
    with pack_warnings() as said:
        (finding,) = found_in(Logarithm(), batches, kit.GradientGuard(drop_bad_samples=True))
    assert remedy in finding
    assert ("the model or the loss" in said[0]) == (value == 0)


@pytest.mark.parametrize(("fault", "advised"), [("input", True), ("loss", False)])
def test_dropping_samples_is_advised_only_for_bad_input(fault, advised):
    model, batches = Classifier(), labelled(3)
    if fault == "input":
        batches[1] = poisoned(batches[1])
    else:
        model.loss = lambda batch: Classifier.loss(model, batch) / (model.global_step != 1)
    with pack_warnings():
        found = found_in(model, batches, kit.GradientGuard())
    assert "Steps skipped for non-finite gradient: 1." in found[1]
    assert ("drop_bad_samples" in " ".join(found)) == advised


def test_every_finding_says_what_to_try(monkeypatch):
    runs, model, batches = [], Classifier(), labelled(30)
    monkeypatch.setattr(page, "render", lambda given, _: runs.extend(given) or b"")
    model.spare, batches[3] = nn.Linear(1, 1), poisoned(batches[3])
    short_at(model, {5: "forward"})
    with pack_warnings(), pytest.raises(ZeroDivisionError):
        found_in(
            model, batches, kit.GradientGuard(), kit.OOMSkip(), kit.GradientNormClipping(1e-3), At(28, lambda *_: 1 / 0)
        )
    (run,) = runs
    for name in ("skipped_spike", "skipped_empty", "skipped_overflow", "nonfinite_applied", "bad_samples"):
        run.stats.count(name, 50)
    assert [bool(each.remedy) for each in findings(run)] == [True] * 11


@pytest.mark.parametrize("steps", [200, 5000])
def test_a_loss_that_shoots_up_and_falls_back_to_chance_is_a_divergence(steps):
    run = with_losses(np.concatenate([[1.13, 75, 320, 350, 50], np.random.default_rng(0).normal(1.1, 0.02, steps)]))
    run.curves.add("first_loss", "", 0, 1.13)
    (finding,) = findings(run)
    assert finding.text.startswith("The run diverged at about step 0: the loss began at 1.13, reached 350")
    assert finding.remedy.startswith("Lower the learning rate")


def test_a_late_collapse_says_what_was_lost():
    run = with_losses(
        np.concatenate([np.linspace(1.6, 0.1, 50), np.full(100, 0.1), [900, 4e3, 300], np.full(150, 1.6)])
    )
    run.curves.add("first_loss", "", 0, 1.6)
    (finding,) = findings(run)
    assert "It had been down to 0.1," in finding.text
    assert "DivergenceRollback" in finding.remedy


@pytest.mark.parametrize("steps", [200, 5000])
def test_odd_batches_on_a_plateau_are_none(steps):
    losses = np.random.default_rng(0).normal(1.1, 0.02, steps)
    losses[[50, 120]] = 300
    assert findings(with_losses(losses)) == []


@pytest.mark.parametrize(("late", "length", "is_found"), [(5e-3, 30, False), (5e-3, 300, True), (1e-4, 300, False)])
def test_a_slight_rise_near_a_loss_of_0_has_to_last(late, length, is_found):
    losses = np.concatenate([np.geomspace(1, 2e-5, 50), np.linspace(2e-5, 1e-5, 4000), np.full(length, late)])
    assert any("diverged" in finding.text for finding in findings(with_losses(losses))) == is_found


def test_a_critics_loss_that_starts_next_to_0_has_not_blown_up():
    generator = np.concatenate([[0.0014], np.linspace(-0.5, 2, 100), np.full(200, 2.0)])
    assert findings(with_losses(generator, -generator)) == []


@pytest.mark.parametrize("turn", [1, 60])
def test_heads_that_take_turns_have_not_stopped_learning(turn):
    class Tasks(Module):
        def __init__(self):
            super().__init__()
            self.body, self.heads = nn.Linear(8, 8), nn.ModuleList(nn.Linear(8, 4) for _ in range(4))

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.heads[batch_idx // turn % 4](self.body(batch[0])), batch[1])

    assert [text for text in found_in(Tasks().using(adamw()), labelled(480)) if "has stopped" in text] == []


def test_a_trained_model_whose_first_batch_is_easy_has_not_blown_up():
    assert findings(with_losses(np.concatenate([[4e-6], np.tile([0.02, 0.05], 100)]))) == []


def test_a_trained_model_that_the_first_step_ruins_has_blown_up():
    class Tuned(Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1), nn.Sigmoid())

        def loss(self, batch):
            return F.mse_loss(self.net(batch[0]), batch[1])

    model = Tuned().using(adamw(1.0))
    batches = [(x, model.net(x).detach() + 0.003 * torch.randn(64, 1)) for x in torch.randn(100, 64, 8)]
    assert found_in(model, batches)[0].startswith("The run diverged at about step 0")


def test_a_parameter_as_long_as_the_batch_is_no_output_for_each_row():
    class Centre(Module):
        def __init__(self):
            super().__init__()
            self.centre = nn.Parameter(torch.zeros(8))

        def loss(self, batch):
            return (batch[0] - self.centre).pow(2).mean()

    assert found_in(Centre(), labelled(5, size=8)) == []


@pytest.mark.filterwarnings("ignore:GradientGuard skipped")
def test_a_skipped_spike_in_the_last_step_is_no_divergence():
    *batches, (x, y) = regression(80)
    found = found_in(Regressor(), [*batches, (x, y * 1e4)], kit.GradientGuard(spike_sigmas=6))
    assert [("spike" in text, "diverged" in text) for text in found] == [(True, False)]
