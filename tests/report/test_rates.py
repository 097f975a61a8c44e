"""The learning rate on the page, and as the cause of a divergence."""

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

import lightning_gradkit as kit
from lightning_gradkit.core.stats import RunStats
from lightning_gradkit.report.findings import findings
from lightning_gradkit.report.history import History
from lightning_gradkit.report.run import Run
from lightning_gradkit.report.summary import rows
from tests.helpers import adamw, fit, pack_warnings
from tests.report.pages import Page, curves_of
from tests.report.test_findings import At, Classifier, found_in, labelled, with_losses


class Scheduled(Classifier):
    def __init__(self, factor, interval="step", rate=float):
        super().__init__()
        self.factor, self.interval, self.rate = factor, interval, rate

    def configure_optimizers(self):
        groups = [{"params": self.first.parameters(), "lr": self.rate(0.01)}, {"params": list(self.parameters())[2:]}]
        optimizer = torch.optim.SGD(groups, self.rate(0.1))
        return [optimizer], [{"scheduler": LambdaLR(optimizer, self.factor), "interval": self.interval}]


@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_the_curve_has_the_highest_rate_that_each_step_used(rate):
    report = kit.GradientReport(print_summary=False)
    trainer = fit(Scheduled(lambda step: [0.5, 1, 0.25, 0][step], rate=rate), labelled(3), report)
    assert curves_of(trainer, "learning_rate") == {"": pytest.approx({0: 0.05, 1: 0.1, 2: 0.025})}
    page = Page(report.path)
    assert page.after("Learning rate") == "first 0.05, highest 0.1, last 0.025"
    assert page.texts.count("Learning rate") == 2  # the row and the chart


def test_a_constant_rate_needs_no_chart():
    report = kit.GradientReport(print_summary=False)
    fit(Scheduled(lambda _: 1), labelled(3), report)
    page = Page(report.path)
    assert (page.after("Learning rate"), page.texts.count("Learning rate")) == ("0.1", 1)


@pytest.mark.usefixtures("no_charts")
def test_a_warm_up_that_counts_epochs_by_mistake_is_found():
    assert found_in(Scheduled(lambda count: min(count / 10, 1)), labelled(30)) == []
    (finding,) = found_in(Scheduled(lambda count: min(count / 10, 1), "epoch"), labelled(30))
    assert "the learning rate has been 0 at every step" in finding


@pytest.mark.usefixtures("no_charts")
def test_a_decay_that_counts_steps_by_mistake_is_found():
    assert found_in(Scheduled(lambda count: 0.5**count, "epoch"), labelled(120)) == []
    assert found_in(Scheduled(lambda count: 0.9**count), labelled(120)) == []
    (finding,) = found_in(Scheduled(lambda count: 0.5**count), labelled(120))
    assert "fell from 0.1 to 6.1e-06 by step 14" in finding


@pytest.mark.parametrize(("warm_up", "advice"), [(10, "10 times lower"), (10_000, "still rising")])
def test_a_flat_loss_is_put_down_to_a_warm_up_that_is_not_over(warm_up, advice):
    run = with_losses(np.full(400, 1.4))
    for step in range(400):
        run.curves.add("learning_rate", "", step, min((step + 1) / warm_up, 1))
    assert advice in dict(rows(run))["Loss trend"]


@pytest.mark.usefixtures("no_charts")
def test_rollbacks_after_a_jump_of_the_rate_point_at_it():
    jump = At(60, lambda _, optimizer: optimizer.param_groups[0].update(lr=10.0))
    with pack_warnings():
        found = found_in(
            Classifier().using(adamw(0.01)), labelled(80), jump, kit.DivergenceRollback(20, lr_factor=1e-3)
        )
    assert "rolled back" in found[0]
    assert "jumped from 0.01 to 10 at step 60" in found[0]


@pytest.mark.parametrize("steps", [400, 40_000])
@pytest.mark.parametrize("peak", [5, 5e3], ids=["climbs", "blows up"])
@pytest.mark.parametrize(
    ("schedule", "is_blamed"),
    [
        (lambda time: 0.01 + (time >= 0.6), True),
        (lambda time: time, False),
        (lambda time: np.minimum(10 * time, 1), False),
        (lambda time: 0.01 + (time >= 0.9), False),
        (lambda time: 1 - time % 0.3, False),
    ],
    ids=["jump", "long warm-up", "short warm-up", "jump after the divergence", "restarts"],
)
def test_the_rate_is_blamed_only_if_it_jumped_then(schedule, is_blamed, peak, steps):
    time = np.arange(steps) / steps
    run = with_losses(np.interp(time, [0, 0.2, 0.6, 0.62, 0.64, 1], [2, 0.1, 0.1, peak, 2, 2]))
    for step, rate in enumerate(schedule(time).tolist()):
        run.curves.add("learning_rate", "", step, rate)
    (finding,) = findings(run)
    assert finding.remedy.startswith("The likely cause is the learning rate") == is_blamed


@pytest.mark.parametrize("step", [30, 190, 5100])
def test_a_rollback_during_a_warm_up_is_not_put_down_to_the_rate(step):
    run = Run("", RunStats(), {"": History([], 0)})
    for each in range(100_000 if step > 1000 else 400):
        run.curves.add("learning_rate", "", each, min(each / 10_000, 1))
    run.stats.record_rollback({"step": step, "restored_step": step // 100 * 100, "cause": "the loss rose"})
    (finding,) = findings(run)
    assert finding.remedy.startswith("Look at the data")


@pytest.mark.parametrize(("end", "is_flat"), [(1.39, True), (1.2, False), (0.1, False)])
def test_a_flat_loss_is_named_in_the_summary_and_is_no_finding(end, is_flat):
    run = with_losses(np.linspace(1.4, end, 400) + np.random.default_rng(0).normal(0, 0.03, 400))
    assert findings(run) == []
    assert ("Loss trend" in dict(rows(run))) == is_flat
