"""Runs that learn nothing without an error, and healthy runs that resemble them."""

import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lightning_gradkit as kit
from tests.helpers import MemoryLogger, fit, pack_warnings, sgd
from tests.report.pages import Page
from tests.report.test_findings import At, Classifier, found_in, labelled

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
