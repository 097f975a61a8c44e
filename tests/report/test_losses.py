"""The loss curve, against plain torch. The learning rate is 0, so each loss can be computed afterwards."""

import math

import pytest
import torch

import lightning_gradkit as kit
from tests.helpers import (
    ReadsPerBatch,
    Regressor,
    Tagger,
    fit,
    in_windows,
    joined,
    pack_warnings,
    poisoned,
    regression,
    sgd,
    short_at,
    stock_fp16,
    token_batches,
)
from tests.ranks import on_ranks, parallel
from tests.report.pages import curves_of

pytestmark = pytest.mark.usefixtures("no_charts")


def report():
    return kit.GradientReport(print_summary=False)


def still(model=None):
    return (model or Regressor()).using(sgd(0.0))


def true_losses(windows, model=Regressor):
    return {step: model().double().loss(joined(window)).item() for step, window in enumerate(windows)}


class Manual(Regressor):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        for _ in range(2):
            self.manual_backward(self.loss(batch) / 2)
        self.optimizers().step()


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("others", [list, lambda: [kit.OOMSplit()]], ids=["alone", "with a window"])
def test_it_is_the_mean_of_the_trainers_window_even_a_short_one(window, others):
    batches = regression(7)
    trainer = fit(still(), batches, report(), *others(), accumulate_grad_batches=window)
    assert curves_of(trainer)[""] == pytest.approx(true_losses(in_windows(batches, window)), rel=1e-5)


def test_it_is_the_mean_over_tokens_with_accumulation():
    batches = token_batches([2, 19, 7, 11, 3])
    trainer = fit(still(Tagger()), batches, report(), kit.GradientAccumulation(2, "tokens"))
    assert curves_of(trainer)[""] == pytest.approx(true_losses(in_windows(batches, 2), Tagger), rel=1e-5)


def test_it_is_free_of_the_loss_scale():
    batches = regression(3)
    trainer = fit(still(), batches, report(), plugins=stock_fp16(256.0))
    assert curves_of(trainer)[""] == pytest.approx(true_losses(in_windows(batches, 1)), rel=1e-2)


@pytest.mark.parametrize("window", [1, 2])
def test_in_manual_optimisation_it_is_the_sum_of_the_passes(window):
    batches = regression(4, [3, 8, 5, 2])
    others = [kit.GradientAccumulation(window, "samples")] if window > 1 else []
    trainer = fit(still(Manual()), batches, report(), *others)
    wanted = list(true_losses(in_windows(batches, window)).values())
    assert list(curves_of(trainer)[""].values()) == pytest.approx(wanted, rel=1e-5)


def test_lbfgs_gives_each_steps_first_loss():
    (batch,), model = regression(1), Regressor().using(lambda parameters: torch.optim.LBFGS(parameters, max_iter=4))
    fit(model, [batch])
    second = model.loss(batch).item()
    trainer = fit(Regressor().using(model.make_optimizer), [batch] * 2, report())
    assert curves_of(trainer)[""] == pytest.approx({0: Regressor().loss(batch).item(), 1: second})


def test_a_split_is_marked_and_a_bad_step_leaves_a_gap():
    model, batches = still(), regression(5)
    wanted = true_losses(in_windows(batches, 1))
    batches[3] = poisoned(batches[3], math.nan)
    del wanted[3]
    short_at(model, {1: "backward"}, fits=4)
    with pack_warnings():
        trainer = fit(model, batches, report(), kit.OOMSplit(), kit.GradientGuard())
    assert curves_of(trainer)[""] == pytest.approx(wanted, rel=1e-5)
    assert curves_of(trainer, "event") == {"split_batches": {1: 1}}


def test_a_manual_pass_that_ran_out_of_memory_is_not_added_to_the_next():
    model, batches = still(Manual()), regression(3)
    short_at(model, {1: "backward"})
    with pack_warnings():
        trainer = fit(model, batches, report(), kit.OOMSkip())
    assert list(curves_of(trainer)[""].values()) == pytest.approx(
        list(true_losses([batches[:1], batches[2:]]).values())
    )


@pytest.mark.parametrize("others", [list, lambda: [kit.GradientAccumulation(1, "samples")]], ids=["alone", "window"])
def test_on_several_ranks_it_is_that_of_rank_zero(others):
    def run(rank):
        model = still()
        trainer = fit(model, regression(3, 3 + 4 * rank, seed=rank), report(), *others(), **parallel("ddp", model))
        return trainer.callbacks[0]._details.curves.of("loss")[""].means.tolist()

    wanted = true_losses(in_windows(regression(3, 3), 1))
    assert on_ranks(2, run)[0] == pytest.approx(list(wanted.values()), rel=1e-5)


@pytest.mark.usefixtures("accelerator_paths")
def test_neither_the_loss_nor_a_refresh_reads_the_device():
    reads = ReadsPerBatch()
    fit(Regressor(), regression(6), kit.GradientReport(print_summary=False, refresh_seconds=1e-9), reads)
    assert reads.counts[1:] == [0] * 5


def test_the_curve_survives_a_resume():
    fit(Regressor(), regression(4), report()).save_checkpoint("a.ckpt")
    resumed = curves_of(fit(Regressor(), regression(4), report(), max_epochs=2, ckpt_path="a.ckpt"))
    assert len(resumed[""]) == 8
    assert resumed == curves_of(fit(Regressor(), regression(4), report(), max_epochs=2))
