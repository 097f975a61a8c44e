"""Truncated backpropagation through time, whose hidden state has a row for each row of the batch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lightning_gradkit as kit
from tests.diagnosis.marked import dropping, spoiled
from tests.helpers import Module, Shortage, assert_same_training, fit, pack_warnings, regression, weights


class Streaming(Module):
    """`resets` says from the module and the batch's index whether the state starts anew."""

    def __init__(self, resets, in_buffer=False):
        super().__init__()
        torch.manual_seed(0)
        self.entry, self.cell, self.resets = nn.Identity(), nn.GRUCell(4, 2), resets
        if in_buffer:
            self.register_buffer("state", None)
        self.state = None

    def training_step(self, batch, batch_idx):
        x = self.entry(batch[0])
        hidden = self.cell(x, None if self.resets(self, batch_idx, len(x)) else self.state)
        self.state = hidden.detach()
        return F.mse_loss(hidden, batch[1])


RESETS = {
    "at index 0": lambda model, index, rows: index == 0,
    "at step 0": lambda model, index, rows: model.global_step == 0,
    "at steps 0 and 1": lambda model, index, rows: model.global_step < 2,
    "at another size": lambda model, index, rows: model.state is not None and len(model.state) != rows,
    "never": lambda model, index, rows: False,
}


def split(model, batches=4, **options):
    shortage = Shortage(model, model.entry, lambda _, size: size > 4 and "forward")
    with pack_warnings() as said:
        fit(model, regression(batches), kit.OOMSplit(**options))
    assert shortage.failures
    return [text for text in said if not text.startswith("Out of memory")]


@pytest.mark.parametrize("in_buffer", [False, True])
@pytest.mark.parametrize("name", RESETS)
def test_a_split_names_the_state(name, in_buffer):
    assert ["a hidden state" in text for text in split(Streaming(RESETS[name], in_buffer))] == [True]


def test_a_reset_at_index_0_does_not_let_even_that_batch_through():
    model = Streaming(RESETS["at index 0"])
    with pytest.raises(RuntimeError, match="a hidden state"):
        split(model, 1, on_inexact="raise")


def test_a_tensor_that_is_only_kept_is_no_fault():
    model, wanted = (Streaming(lambda *_: True) for _ in range(2))
    assert split(model, 6) == []
    fit(wanted, regression(6))
    assert_same_training(weights(model), weights(wanted), Streaming(None))


@pytest.mark.parametrize("window", [1, 2])
def test_no_row_is_dropped_if_the_next_batch_would_miss_its_state(window):
    model, wanted = (Streaming(RESETS["at index 0"]) for _ in range(2))
    bad, clean = spoiled(regression(4), {0: [3]})
    with pack_warnings() as said:
        fit(model, bad, dropping(), kit.GradientAccumulation(window))
    assert "hidden state that is too small" in said[0]
    fit(wanted, clean[window:], kit.GradientAccumulation(window))
    assert_same_training(weights(model), weights(wanted), Streaming(None))


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
@pytest.mark.parametrize("window", [1, 2])
def test_nor_in_the_first_batch_of_a_document(window, hook):
    def clear(self, *arguments):
        if arguments[-1] % 4 == (3 if hook.endswith("end") else 0):
            self.state = None

    model = type("ByDocument", (Streaming,), {hook: clear})(RESETS["never"])
    bad, _ = spoiled(regression(8), {4: [3]})
    with pack_warnings() as said:
        trainer = fit(model, bad, dropping(), kit.GradientAccumulation(window))
    assert "hidden state that is too small" in said[0]
    assert trainer.callback_metrics["grad/skipped_steps"] == 1
    assert weights(model).isfinite().all()


class ClearedByAHook(Streaming):
    def on_train_batch_start(self, *_):
        self.state = None


KEPT = {
    "never read": lambda: Streaming(lambda *_: True),
    "with a table by index": lambda: Streaming(lambda model, index, rows: [True, True][index]),
    "cleared by a hook": lambda: ClearedByAHook(RESETS["never"]),
}


@pytest.mark.parametrize("name", KEPT)
def test_but_one_is_if_the_tensor_is_only_kept(name):
    model, wanted = KEPT[name](), KEPT[name]()
    bad, clean = spoiled(regression(2), {1: [3]})
    with pytest.warns(kit.GradKitWarning, match="dropped 1 bad sample"):
        fit(model, bad, dropping())
    fit(wanted, clean)
    assert_same_training(weights(model), weights(wanted), Streaming(None))
