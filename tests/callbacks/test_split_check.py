"""The check that a batch's chunks add up to it."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lightning_gradkit as kit
from tests.callbacks.losses import WIDTH, Net, assert_exact, batch_of, big_batch, errors, root, run, tokens
from tests.helpers import Applied, Regressor, Shortage, fit, pack_warnings, regression, relative_error


def preference(out, labels):
    chosen, rejected = out.mean((1, 2)).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def all_pairs(out, labels):
    return (out[:, None, 0] - out[None, :, 0]).pow(2).mean()


def contrastive(out, labels):
    return F.cross_entropy(out[:, 0] @ out[:, 1].T, torch.arange(len(out)))


# The check of a split

COUPLED = {
    "preference": (lambda: Net(preference, 4), "paired"),
    "all pairs in single rows": (lambda: Net(all_pairs, 1), "each other"),
    "contrastive": (lambda: Net(contrastive, 4), "contrastive"),
    "contrastive in single rows": (lambda: Net(contrastive, 1), "each other"),
    "root": (lambda: Net(root, 4), "root"),
    "batch norm": (lambda: Net(tokens, 4, nn.BatchNorm1d(WIDTH)), "BatchNorm"),
}


def full(count=3, rows=8):
    return [batch_of(*[WIDTH] * rows, seed=seed) for seed in range(count)]


@pytest.mark.parametrize("name", ["contrastive", "batch norm"])
def test_accumulation_says_once_that_rows_affect_each_other(name):
    make, cause = COUPLED[name]
    (warning,) = run(make(), full(4, rows=4), kit.GradientAccumulation(2))[2]
    assert cause in warning
    for accepted in (kit.GradientAccumulation(1), kit.GradientAccumulation(2, "samples")):
        assert not run(make(), full(2, rows=4), accepted)[2]


@pytest.mark.parametrize("name", COUPLED)
def test_an_inexact_split_is_said_once_with_its_cause(name):
    make, cause = COUPLED[name]
    gradients, _, said = run(make(), full(), kit.OOMSplit())
    (warning,) = [text for text in said if "on_inexact" in text]
    assert cause in warning
    assert len(gradients) == 3


@pytest.mark.parametrize(
    ("loss_of", "fits", "options", "warns"),
    [
        (lambda out, _: out.square().sum() * (1 / len(out)), 1, {}, True),
        (lambda out, _: out.square().sum() / 8, 1, {}, True),
        (lambda out, _: out.square().sum() / len(out), 1, {}, False),
        (lambda out, _: out.square().sum(), 1, {"loss_reduction": "sum"}, False),
        (lambda out, _: out.square().sum(), 2, {}, False),
    ],
)
def test_single_rows_cannot_tell_a_sum_from_a_mean(loss_of, fits, options, warns):
    model = Net(loss_of, fits)
    (gradient,), _, said = run(model, full(1), kit.OOMSplit(**options))
    assert ["a sum or a mean" in text for text in said] == [True] * warns
    assert warns != (relative_error(gradient, big_batch(model, full(1))[0]) < 1e-5)


@pytest.mark.parametrize("name", COUPLED)
def test_an_inexact_split_can_raise(name):
    make, cause = COUPLED[name]
    with pytest.raises(RuntimeError, match=cause):
        run(make(), full(), kit.OOMSplit(on_inexact="raise"))


@pytest.mark.parametrize("name", ["preference", "batch norm"])
def test_an_inexact_split_can_be_skipped_without_a_trace(name):
    model, batches = COUPLED[name][0](), [*full(2), *full(1, rows=4)]
    (gradient,), logger, _ = run(model, batches, kit.OOMSplit(on_inexact="skip"))
    assert relative_error(gradient, big_batch(model, batches[2:])[0]) < 1e-5
    assert logger.values("grad/dropped_batches")[-1] == 2


def test_a_split_that_cannot_be_judged_says_so_once():
    def noisy(out, labels):
        return tokens(out + torch.tensor([random.gauss(0, 1) for _ in out.flatten()]).view_as(out), labels)

    gradients, _, said = run(Net(noisy, 4), full(), kit.OOMSplit())
    assert len(gradients) == 3
    assert len(said) == 1
    assert "each time" in said[0]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("fits", [4, 1])
def test_dropout_raises_no_alarm(fits, precision):
    model = Net(lambda out, labels: tokens(out.float(), labels), fits, nn.Dropout())
    gradients, _, said = run(model, full(), kit.OOMSplit(on_inexact="raise"), precision=precision)
    assert (len(gradients), said) == (3, [])


def test_the_check_costs_nothing_until_a_batch_is_split_and_runs_once():
    model = Net(tokens, 4)
    with pack_warnings():
        fit(model, [*full(2, rows=4), *full(3)], kit.OOMSplit())
    assert model.calls.sizes[:3] == (4, 4, 8)
    assert model.calls.sizes.count(2) == 2


def test_groups_of_rows_are_caught_when_a_later_split_cuts_into_them():
    def ranking(out, labels):
        scores = out.mean((1, 2)).view(-1, min(len(out), 4))
        return -scores.log_softmax(1)[:, 0].mean()

    class Tightening(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.fits = 8 if batch_idx == 0 else 2

    assert_exact(Tightening(ranking), full(1, rows=16), kit.OOMSplit())
    _, _, said = run(Tightening(ranking), full(2, rows=16), kit.OOMSplit())
    assert [text for text in said if "on_inexact" in text]


def test_a_model_that_needs_its_longest_row_is_dropped_with_the_cause():
    def trimmed(out, labels):
        lengths = (labels >= 0).sum(1)
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        return (errors(out, labels) * mask).sum() / mask.sum()

    model, batches = Net(trimmed, 2), [batch_of(24, 20, 4, 2), batch_of(24, 3)]
    applied = Applied()
    with pack_warnings() as said:
        fit(model, batches, applied, kit.OOMSplit())
    (gradient,) = applied.gradients
    assert relative_error(gradient, big_batch(Net(trimmed), batches[1:])[0]) < 1e-5
    assert any("dropped" in text and "must match" in text for text in said)


def test_an_unknown_choice_is_refused():
    with pytest.raises(ValueError, match="on_inexact"):
        kit.OOMSplit(on_inexact="ignore")


def test_a_check_that_has_no_room_says_so(monkeypatch):
    def short(*_, **__):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("lightning_gradkit.batches.exactness.gradient_sketch", short)
    model = Regressor()
    Shortage(model, model.first, lambda _, rows: rows > 4 and "forward")
    with pack_warnings() as said:
        trainer = fit(model, regression(2), kit.OOMSplit())
    assert trainer.callback_metrics["grad/split_batches"] == 2
    assert sum("its check ran out of memory" in text for text in said) == 1
