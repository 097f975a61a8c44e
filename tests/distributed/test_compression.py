"""Under PowerSGD, what was wrong with a gradient that is not applied must not show in later steps."""

import math

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

from lightning_gradkit import DivergenceRollback, GradientGuard, GradientStatsLogger, OOMSkip, OOMSplit
from tests.helpers import MemoryLogger, Regressor, fit, regression, sgd, short_at, weights
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.filterwarnings("ignore::lightning_gradkit.GradKitWarning")

BATCHES, BAD = 120, 110


class Compressed(Regressor):
    def on_train_start(self):
        state = PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
        self.trainer.strategy.model.register_comm_hook(state, powerSGD_hook)


def train(rank, value, *callbacks, model=None, **options):
    """Rank 1 has `value` as the target of one sample."""
    model, batches = (model or Compressed()).using(sgd(0.01)), regression(BATCHES, seed=rank)
    if rank == 1:
        batches[BAD][1][0] = value
    trainer = fit(model, batches, *callbacks, **parallel("ddp"), **options)
    return weights(model), trainer.callback_metrics


def assert_all_alike(runs_by_rank):
    first, *others = (found for runs in runs_by_rank for found, _ in runs)
    assert first.isfinite().all()
    assert all(torch.equal(first, other) for other in others)


def test_a_skipped_step():
    found = on_ranks(2, lambda rank: [train(rank, v, GradientGuard(spike_sigmas=8)) for v in (1e4, -1e6, math.nan)])
    assert [metrics["grad/skipped_steps"] for _, metrics in found[0]] == [1, 1, 1]
    assert_all_alike(found)


def test_a_dropped_sample():
    found = on_ranks(
        2, lambda rank: [train(rank, v, GradientGuard(drop_bad_samples=True)) for v in (math.inf, math.nan)]
    )
    assert [(metrics["grad/bad_samples"], metrics["grad/skipped_steps"]) for _, metrics in found[0]] == [(1, 0)] * 2
    assert_all_alike(found)


def test_a_rollback():
    found = on_ranks(2, lambda rank: [train(rank, v, DivergenceRollback(5)) for v in (math.inf, math.nan)])
    assert [metrics["grad/rollbacks"] for _, metrics in found[0]] == [1, 1]
    assert_all_alike(found)


def test_a_window_that_ran_out_of_memory():
    def run(rank, value):
        model = Compressed()
        short_at(model, {BAD: "backward"} if rank else {})
        return train(rank, value, OOMSkip(), model=model)

    found = on_ranks(2, lambda rank: [run(rank, value) for value in (1.0, 1e4)])
    assert [metrics["grad/dropped_batches"] for _, metrics in found[0]] == [2, 2]
    assert_all_alike(found)


def test_healthy_steps_keep_their_error_feedback():
    def run(rank):
        pack = GradientGuard(drop_bad_samples=True), GradientStatsLogger(), DivergenceRollback(5), OOMSkip()
        return [train(rank, 1.0), train(rank, 1.0, *pack, logger=MemoryLogger())]

    assert_all_alike(on_ranks(2, run))


def test_a_second_round_is_no_step_of_a_hook():
    class PostLocal(Regressor):
        def on_train_start(self):
            state = PostLocalSGDState(None, torch.distributed.new_subgroups(1)[0], start_localSGD_iter=3)
            self.trainer.strategy.model.register_comm_hook(state, post_localSGD_hook)

    def run(rank, *callbacks):
        model = PostLocal()
        short_at(model, {0: "backward", 2: "backward"} if rank and callbacks else {}, fits=4)
        fit(model, regression(5, seed=rank), *callbacks, **parallel("ddp"))
        return weights(model)

    for split, stock in on_ranks(2, lambda rank: (run(rank, OOMSplit()), run(rank))):
        torch.testing.assert_close(split, stock, rtol=0, atol=1e-6)
