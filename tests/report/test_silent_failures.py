"""Runs that learn nothing without an error, and healthy runs that resemble them."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lightning_gradkit as kit
from lightning_gradkit.report.findings import findings
from tests.helpers import MemoryLogger, fit, pack_warnings, sgd
from tests.report.pages import Page
from tests.report.test_findings import At, Classifier, found_in, labelled, with_losses

pytestmark = pytest.mark.usefixtures("no_charts")


def page_of(model, batches, *callbacks, **options):
    report = kit.GradientReport(print_summary=False)
    fit(model, batches, report, *callbacks, **options)
    return Page(report.path), report.findings


@pytest.mark.parametrize("beside", [(), (kit.GradientGuard, kit.OOMSplit)])
@pytest.mark.parametrize(("start", "stop"), [(10, 40), (0, 40), (10, 15)])
def test_a_nan_loss_with_a_finite_gradient_is_found(start, stop, beside):
    batches = [(x, y.fill_(-100) if start <= index < stop else y) for index, (x, y) in enumerate(labelled(40))]
    page, (finding,) = page_of(Classifier(), batches, *(make() for make in beside))
    assert f"NaN or inf in {stop - start} steps that were applied, the first at step {start}." in finding
    assert page.after("Loss not finite") == f"in {stop - start} applied steps, from step {start} to {stop - 1}"
    if start:
        assert page.after("Loss").endswith("last not finite") == (stop == 40)


def test_a_nan_loss_that_comes_with_a_nan_gradient_is_one_finding():
    page, (finding,) = page_of(Classifier(), labelled(9), At(4, lambda model, _: model.head.bias.fill_(torch.nan)))
    assert "applied with a non-finite gradient" in finding
    assert page.after("Loss").endswith("last not finite")


def test_a_network_that_is_dead_as_a_whole_has_stopped_learning():
    model = Classifier()
    nn.init.constant_(model.head.bias, -100)
    model.head.register_forward_hook(lambda _, __, output: output.relu())
    (finding,) = found_in(model, labelled(30))
    assert "the whole gradient has been exactly zero" in finding


def test_a_hinge_that_is_satisfied_has_not():
    model, (batch,) = Classifier(), labelled(1, 4)
    model.loss = lambda batch: F.multi_margin_loss(model.head(model.second(model.first(batch[0]))), batch[1])
    page, found = page_of(model, [batch] * 100)
    assert (found, page.after("Loss")[-6:]) == ([], "last 0")


def test_a_flat_loss_is_put_down_to_a_rate_that_has_fallen_to_zero():
    stop = At(5, lambda _, optimizer: optimizer.param_groups[0].update(lr=0))
    page, _ = page_of(Classifier(), labelled(1) * 120, stop)
    assert "has been 0 since step 5" in page.after("Loss trend")


def test_masked_scores_are_not_exploding():
    model = Classifier()
    model.head.register_forward_hook(lambda _, __, output: F.pad(output, (0, 1), value=-1e9))
    assert found_in(model, labelled(30), kit.ActivationStatsLogger(10)) == []


def test_the_limit_of_configure_gradient_clipping_is_known():
    class Clipping(Classifier):
        def configure_gradient_clipping(self, optimizer, *_, **__):
            self.clip_gradients(optimizer, 0.01, "norm")

    logger = MemoryLogger()
    (finding,) = found_in(Clipping(), labelled(25), kit.GradientStatsLogger(), logger=logger)
    assert "the limit is 0.01" in finding
    assert set(logger.values("grad/clip_threshold")) == {0.01}


def test_a_head_that_was_replaced_is_not_said_to_be_in_no_optimizer():
    class Replacing(Classifier):
        def on_train_epoch_start(self):
            self.head = nn.Linear(32, 4)
            self.trainer.strategy.setup_optimizers(self.trainer)

    report = kit.GradientReport(print_summary=False)
    trainer = fit(Replacing(), labelled(3), report, max_epochs=2)
    assert "In no optimizer" not in Path(report.path).read_text()
    assert (report.findings, trainer.global_step) == ([], 6)


@pytest.mark.parametrize("epochs", [1, 2])
def test_an_epoch_without_a_loss_is_a_finding_only_until_the_run_trains(epochs):
    class Waiting(Classifier):
        def training_step(self, batch):
            return self.loss(batch) if self.current_epoch else None

    with pack_warnings() as texts, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`training_step` returned `None`")
        found = found_in(Waiting(), labelled(3), max_epochs=epochs)
    assert ["returns its loss" in text for text in texts] == [True]
    assert found == (texts if epochs == 1 else [])


@pytest.mark.parametrize(("rate", "advice"), [(0.1, "why the loss has hardly fallen"), (100.0, "first lower the rate")])
def test_a_lower_rate_is_advised_with_a_higher_limit_only_if_the_run_learns(rate, advice):
    (finding,) = found_in(Classifier().using(sgd(rate)), labelled(100), gradient_clip_val=1e-3)
    assert advice in finding


def test_a_flat_loss_is_put_down_to_clipping_by_value():
    page, _ = page_of(Classifier(), labelled(1) * 120, gradient_clip_val=1e-6, gradient_clip_algorithm="value")
    assert "try a higher limit" in page.after("Loss trend")


@pytest.mark.parametrize(("target", "is_found"), [(300, False), (30_000, True)])
def test_a_head_that_grows_to_the_size_of_its_targets_is_not_exploding(target, is_found):
    model = Classifier().using(lambda _: torch.optim.SGD([model.head.bias], 0.5))
    model.loss = lambda batch: F.mse_loss(model.head(model.first(batch[0])), batch[0][:, :4] + target)
    assert any("exploding" in each for each in found_in(model, labelled(35), kit.ActivationStatsLogger(10))) == is_found


@pytest.mark.parametrize("seed", range(8))
def test_the_hard_rows_of_a_trained_model_in_small_batches_are_no_divergence(seed):
    random = np.random.default_rng(seed)
    rows = np.where(random.random((300, 4)) < 0.08, random.exponential(1, (300, 4)), 0.002)
    rows[0], rows[8:10, 0] = 0.001, 3
    assert not any("diverged at" in each.text for each in findings(with_losses(rows.mean(1))))


def test_a_norm_that_grows_while_the_loss_falls_is_no_divergence():
    class Sharpening(Classifier):
        def loss(self, batch):
            return (self.head.bias.sum() - self.head.bias.sum().detach()) * 1.1**self.global_step + next(losses)

    for course, is_found in ((np.linspace(2, 1, 80), False), (np.full(80, 2.0), True)):
        losses = iter(course)
        found = found_in(Sharpening().using(sgd(1e-6)), labelled(80))
        assert any("norm grew" in each for each in found) == is_found


def test_a_flat_loss_is_put_down_to_parameters_in_no_optimizer():
    model = Classifier().using(lambda parameters: sgd(1e-6)([next(iter(parameters))]))
    assert "in no optimizer" in page_of(model, labelled(1) * 120)[0].after("Loss trend")


def test_nor_to_a_warm_up_that_is_over():
    warm_up = [
        At(step, lambda _, optimizer, step=step: optimizer.param_groups[0].update(lr=1e-7 * step)) for step in (1, 40)
    ]
    page, _ = page_of(Classifier().using(sgd(0.0)), labelled(1) * 120, *warm_up)
    assert "10 times lower, then higher" in page.after("Loss trend")


@pytest.mark.parametrize("has_it", [False, True])
def test_a_rollback_is_advised_only_to_a_run_without_one(has_it):
    run = with_losses(np.concatenate([np.linspace(2, 0.1, 100), np.linspace(0.1, 2, 100)]))
    (finding,) = findings(replace(run, model=replace(run.model, can_roll_back=has_it)))
    assert ("DivergenceRollback" in finding.remedy) != has_it
