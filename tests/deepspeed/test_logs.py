"""What `training_step` logs under DeepSpeed, where the pack runs the passes."""

import pytest

import lightning_gradkit as kit
from tests.deepspeed.cpu import ZERO, under
from tests.helpers import Tagger, fit, sgd, token_batches
from tests.ranks import on_ranks


class Logging(Tagger):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=1, sync_dist=True)
        return loss


def test_a_batch_without_labels_is_not_in_the_epochs_mean():
    batches = token_batches([9, 0, 4, 7], width=6)

    def run(rank):
        model = Logging().using(sgd(0.0))
        trainer = fit(model, batches, kit.GradientAccumulation(2, "tokens"), **under(next(iter(ZERO)), ranks=1))
        return trainer.callback_metrics["loss"].item()

    losses = [Tagger().loss(batches[index]).item() for index in (0, 2, 3)]
    assert on_ranks(1, run) == [pytest.approx(sum(losses) / 3)]
