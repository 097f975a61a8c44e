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
from lightning_gradkit.report.findings import findings
from lightning_gradkit.report.run import Run
from tests.helpers import Module, adamw, fit, pack_warnings, poisoned, sgd, short_at, stock_fp16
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
    assert "DivergenceRollback" in found[0]
    assert 70 <= int(re.search(r"after step (\d+)", found[0])[1]) <= 80


@pytest.mark.parametrize("steps", [40, 300, 20_000])
@pytest.mark.parametrize(("start", "best", "end"), [(2.3, 0.8, 6.9), (10.8, 2.5, 7.0), (1, -5, -1), (1, 1, 50)])
def test_a_loss_that_climbs_back_is_found(start, best, end, steps):
    time = np.linspace(0, 1, steps)
    losses = best + (start - best) * np.exp(-10 * time) + (end - best) * np.clip(10 * time - 7, 0, 1)
    (finding,) = findings(with_losses(losses + np.random.default_rng(0).normal(0, 0.05, steps)))
    assert "diverged" in finding.text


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


@pytest.mark.parametrize(
    "change",
    [lambda model, _: model.first.requires_grad_(False), lambda _, optimizer: optimizer.param_groups[0].update(lr=0)],
    ids=["frozen", "the schedule has ended"],
)
@pytest.mark.parametrize("step", [0, 20])
def test_what_is_stopped_on_purpose_is_no_finding(change, step):
    assert found_in(Classifier(), labelled(60), At(step, change)) == []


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


@pytest.mark.parametrize("steps", [200, 5000])
def test_odd_batches_on_a_plateau_are_none(steps):
    losses = np.random.default_rng(0).normal(1.1, 0.02, steps)
    losses[[50, 120]] = 300
    assert findings(with_losses(losses)) == []
