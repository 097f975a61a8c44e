"""NaN that makes `training_step` raise, or return a constant, in a batch that is also split."""

import math

import pytest
import torch

import lightning_gradkit as kit
from tests.helpers import (
    Regressor,
    assert_same_training,
    fit,
    in_windows,
    out_of_memory,
    pack_warnings,
    plain_torch,
    regression,
    weights,
)
from tests.ranks import all_weights, on_ranks, parallel

BAD_BATCH = 3


class Small(Regressor):
    """Only 4 rows fit, and from the third batch on they are cut without a try."""

    def training_step(self, batch, batch_idx):
        if len(batch[0]) > 4:
            raise out_of_memory()
        self.log("loss", loss := self.loss(batch))
        return {"loss": loss, "targets": batch[1], "count": len(batch[1])}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert len(outputs.get("targets", batch[1])) == len(batch[1])


class Capped(Small):
    def loss(self, batch):
        loss = super().loss(batch)
        return loss if loss.isfinite() else torch.tensor(1e9)


class Likelihood(Small):
    def loss(self, batch):
        return -torch.distributions.Normal(self(batch[0]), 1.0).log_prob(batch[1]).mean()


def with_nan(batches, place, row):
    x, y = batches[place]
    return [*batches[:place], (x.index_fill(0, torch.tensor(row), math.nan), y), *batches[place + 1 :]]


@pytest.mark.parametrize("make", [Capped, Likelihood])
@pytest.mark.parametrize(("place", "row"), [(0, 0), (0, 7), (BAD_BATCH, 0), (BAD_BATCH, 7)])
@pytest.mark.parametrize(("window", "weight_by"), [(1, "auto"), (2, "auto"), (2, "output")])
def test_the_guard_skips_the_step_and_memory_is_not_blamed(make, place, row, window, weight_by, tmp_path):
    batches, model = regression(6), make()
    callbacks = [kit.GradientGuard(incident_dir=tmp_path), kit.OOMSplit(), kit.GradientAccumulation(window, weight_by)]
    with pack_warnings() as said:
        trainer = fit(model, with_nan(batches, place, row), *callbacks)
    others = [text for text in said if "ran in 2 chunks" not in text]
    assert [text.startswith(f"GradientGuard skipped step {place // window}") for text in others] == [True]
    assert trainer.callback_metrics["grad/dropped_batches"] == 0
    windows = [each for index, each in enumerate(in_windows(batches, window)) if index != place // window]
    assert_same_training(weights(model), plain_torch(make(), windows), make())


@pytest.mark.filterwarnings("ignore::lightning_gradkit.GradKitWarning")
@pytest.mark.parametrize("make", [Capped, Likelihood])
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_good_rows_are_trained_on(make, ranks, tmp_path):
    batches = regression(5)

    def run(rank):
        given = batches if rank else with_nan(batches, BAD_BATCH, 0)
        callbacks, options = [kit.GradientGuard(drop_bad_samples=True), kit.OOMSplit()], parallel("ddp")
        return all_weights(fit(make(), given, *callbacks, default_root_dir=tmp_path, **(options if ranks > 1 else {})))

    x, y = batches[BAD_BATCH]
    windows = in_windows(batches, 1)
    windows[BAD_BATCH] = [(x[1:], y[1:]), *[(x, y)] * (ranks - 1)]
    for found in on_ranks(ranks, run):
        assert_same_training(found, plain_torch(make(), windows), make())
