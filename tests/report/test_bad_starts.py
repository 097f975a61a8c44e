"""Runs that are broken from their first step, whose loss falls all the same."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lightning_gradkit as kit
from lightning_gradkit.ops.classes import count_classes
from lightning_gradkit.report.checkpoints import load_run
from lightning_gradkit.report.findings import findings
from tests.helpers import MemoryLogger, adamw, fit, sgd
from tests.report.test_findings import Classifier, found_in, labelled, with_losses
from tests.report.test_silent_failures import page_of

pytestmark = pytest.mark.usefixtures("no_charts")

GUESS = "An even guess among the 4 classes gives 1.39"
RUNS = {
    "alone": lambda: ([], {}),
    "GradKit": lambda: ([kit.GradKit()], {"accumulate_grad_batches": 2, "logger": MemoryLogger()}),
    "Lightning's windows": lambda: ([], {"accumulate_grad_batches": 2}),
    "our windows": lambda: ([kit.GradientAccumulation(2)], {}),
    "bf16": lambda: ([], {"precision": "bf16-mixed"}),
}


def unnormalized(count):
    return [(1000 * x + 5000, y) for x, y in labelled(count)]


@pytest.mark.parametrize("run", RUNS)
def test_inputs_that_are_not_normalized_are_found(run):
    callbacks, options = RUNS[run]()
    (finding,) = found_in(Classifier().using(adamw(1e-3)), unnormalized(50), *callbacks, **options)
    assert GUESS in finding
    assert "Check that the inputs are normalized" in finding


def test_large_initial_weights_are_found_in_a_checkpoint_too():
    model, report = Classifier().using(adamw(1e-3)), kit.GradientReport(print_summary=False)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    fit(model, labelled(30), report).save_checkpoint("run.ckpt")
    assert [GUESS in each for each in report.findings] == [True]
    assert list(map(str, findings(load_run("run.ckpt")))) == report.findings


def test_a_classifier_that_recovers_from_such_a_start_has_no_finding():
    model = Classifier().using(adamw(0.01))
    model.head.bias.data[0] = 25
    page, found = page_of(model, labelled(150))
    assert float(page.after("Loss").split()[1].rstrip(",")) > 13.9
    assert found == []


@pytest.mark.parametrize(
    ("loss", "classes"),
    [
        (lambda x, y: F.cross_entropy(x[:, :, 0], y[:, 0]), 5),
        (lambda x, y: F.cross_entropy(x, y).float() / 4, 5),
        (lambda x, y: F.cross_entropy(x[0, :, 0], y[0, 0]), 5),
        (lambda x, y: F.nll_loss(x.transpose(1, 2).log_softmax(-1).view(-1, 5), y.view(-1)), 5),
        (lambda x, y: F.cross_entropy(x, y, reduction="sum"), None),
        (lambda x, y: F.cross_entropy(x, y) * 100, None),
        (lambda x, y: F.cross_entropy(x, y) / 0.01, None),
        (lambda x, y: F.cross_entropy(x, y) / torch.tensor(0.01), None),
        (lambda x, y: F.cross_entropy(x, y) + x.square().sum(), None),
        (lambda x, y: F.cross_entropy(x, y) + 100, None),
        (lambda x, y: F.nll_loss(x, y), None),
        (lambda x, y: F.cross_entropy(x, y).detach(), None),
    ],
)
def test_classes_are_counted_only_if_a_guess_would_get_at_most_their_log(loss, classes):
    scores, labels = torch.zeros(3, 5, 7, requires_grad=True), torch.randint(5, (3, 7))
    assert count_classes(value := loss(scores, labels)) == classes
    assert classes is None or value <= np.log(classes) + 1e-6


@pytest.mark.parametrize("steps", [200, 5000])
@pytest.mark.parametrize("is_stuck", [True, False])
def test_a_blow_up_is_found_behind_a_first_loss_that_is_huge(is_stuck, steps):
    rest = np.random.default_rng(0).normal(1.4, 0.02, steps) * (1 if is_stuck else np.geomspace(1, 0.01, steps))
    run = with_losses(np.concatenate([[402, 8e7], rest]))
    run.curves.add("first_loss", "", 0, 402)
    assert ["reached 8e+07 and has been stuck" in each.text for each in findings(run)] == [True] * is_stuck


def test_the_summary_has_the_peak_of_a_loss_that_has_blown_up():
    page, found = page_of(Classifier().using(sgd(0.01)), unnormalized(120))
    assert found[0].startswith("The run diverged at about step 0")
    assert "highest" in page.after("Loss")


@pytest.mark.parametrize("first", [-2.0, 0.0, 1e-8])
@pytest.mark.parametrize(("last", "diverges"), [(5e3, True), (-5.0, False)])
def test_a_blow_up_is_found_from_a_first_loss_that_is_not_positive(first, last, diverges):
    run = with_losses(np.concatenate([np.full(30, first), [2e13], np.full(30, last)]))
    assert ["diverged at about step 29" in each.text for each in findings(run)] == [True] * diverges


@pytest.mark.parametrize("first", [-1e-8, 0.0, 1e-8])
def test_a_penalty_that_grows_from_zero_is_no_divergence(first):
    assert not findings(with_losses(np.concatenate([[first], np.linspace(1e-3, 0.1, 200)])))


def test_nor_is_a_large_loss_that_is_warmed_up():
    assert not findings(with_losses(np.concatenate([np.linspace(0, 5000, 100), np.linspace(5000, 3000, 200)])))


@pytest.mark.parametrize("offset", [0, -1])
def test_a_loss_without_a_gradient_is_found_whatever_its_sign(offset):
    class Unrewarded(Classifier):
        def loss(self, batch):
            return super().loss(batch) * 0 + offset

    (finding,) = found_in(Unrewarded(), labelled(30))
    assert "Learning has stopped" in finding
