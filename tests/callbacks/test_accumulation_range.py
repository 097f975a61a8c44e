"""A window's weights keep the gradient in the range of fp16, however the counts change."""

import pytest
import torch

from lightning_gradkit import GradientAccumulation, GradKitPrecision, GradKitWarning
from tests.helpers import Module, Tagger, fit, sgd, stock_fp16, token_batches


@pytest.mark.parametrize("make_plugin", [stock_fp16, GradKitPrecision])
@pytest.mark.parametrize(("counts", "most"), [([2] + [3000] * 15, 1), ([300, 40, 900, 5] * 4, 1), ([200] * 16, 0)])
def test_weighting_does_not_overflow_fp16(make_plugin, counts, most):
    trainer = fit(Tagger(), token_batches(counts), GradientAccumulation(4, "tokens"), plugins=make_plugin())
    assert trainer.callback_metrics["grad/skipped_steps"] <= most


def test_a_tiny_last_window_does_not_overflow_the_next_epoch():
    batches = token_batches([2000, 2000, 1])
    trainer = fit(Tagger(), batches, GradientAccumulation(2, "tokens"), plugins=stock_fp16(), max_epochs=3)
    assert trainer.callback_metrics["grad/skipped_steps"] == 0


class Dense(Module):
    """Its loss is a mean over many small errors, as a trained image model's is."""

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 64, bias=False)
        self.net.weight.data.fill_(2**-12)
        self.errors = []
        self.using(sgd(0.0))

    def loss(self, batch):
        return self.net(batch).float().square().mean()

    def on_before_optimizer_step(self, optimizer):
        self.errors.append(abs(self.net.weight.grad.sum().item() * 2**11 - 1))


@pytest.mark.parametrize(("first", "then"), [("auto", "samples"), ("samples", "auto"), ("0.1.0", "auto")])
def test_a_resume_that_counts_something_else_stays_in_the_range_of_fp16(first, then):
    batches, scale = [torch.ones(2, 512, 1)] * 4, 2.0 ** (20 if then == "auto" else 16)
    accumulation = GradientAccumulation(2, first.replace("0.1.0", "samples"))
    fit(Dense(), batches, accumulation, plugins=stock_fp16(scale)).save_checkpoint("a.ckpt")
    if first == "0.1.0":
        del (checkpoint := torch.load("a.ckpt"))["lightning_gradkit"]["window"]["unit"]
        torch.save(checkpoint, "a.ckpt")
    fit(
        model := Dense(),
        batches,
        GradientAccumulation(2, then),
        plugins=stock_fp16(scale),
        max_epochs=2,
        ckpt_path="a.ckpt",
    )
    assert [error < 0.01 for error in model.errors] == [True, True]


@pytest.mark.parametrize("sizes", [[512] * 4 + [1], [8192] * 4 + [4], [4096] * 4 + [2] * 8])
def test_a_few_short_windows_cost_no_step_at_a_settled_scale(sizes):
    model = Dense()
    model.loss = lambda batch: model.net(batch)[:, 0].float().mean()
    batches, plugin = [torch.ones(size, 1) for size in sizes], stock_fp16(2.0**15)
    trainer = fit(model, batches, GradientAccumulation(2, "samples"), plugins=plugin, max_epochs=3)
    assert trainer.callback_metrics["grad/skipped_steps"] == 0


def test_counts_that_fall_far_for_good_are_soon_followed():
    batches = [torch.ones(2, 512, 1)] * 20
    counts = iter([1e7] * 2 + [1] * 18)
    with pytest.warns(GradKitWarning, match="out of proportion"):
        fit(model := Dense(), batches, GradientAccumulation(2, lambda _: next(counts)), plugins=stock_fp16())
    assert model.errors[-1] < 0.01
