"""BatchNorm's running statistics, which `DivergenceRollback` mends without a rollback."""

import math

import pytest

import lightning_gradkit as kit
from tests.callbacks.rollbacks import clean_accuracy, run
from tests.healing import Classifier, accuracy, blobs
from tests.helpers import MemoryLogger, loader

pytestmark = pytest.mark.filterwarnings("ignore:.training_step. returned .None.")


class Declining(Classifier):
    def training_step(self, batch, batch_idx):
        return loss if (loss := self.loss(batch)).isfinite() else None


@pytest.mark.parametrize("place", [30, 39, 59])
@pytest.mark.parametrize(("value", "is_guarded"), [(math.nan, False), (math.nan, True), (1e30, True)])
def test_running_statistics_that_are_not_finite(place, value, is_guarded):
    """The guard mends them after a batch without a loss. A huge input spoils them and leaves the gradient finite."""
    model, batches = Declining(norm=True), blobs(60)
    batches[place][0][0, 0] = value
    events, said = run(model, batches, *[kit.GradientGuard()] * is_guarded)
    assert (events, sum("running statistics" in text for text in said)) == ([], not is_guarded or value == 1e30)
    assert all(buffer.isfinite().all() for buffer in model.buffers())
    assert accuracy(model) > 0.95 * clean_accuracy()


def test_a_validation_does_not_see_spoilt_statistics():
    class Validated(Declining):
        def validation_step(self, batch):
            self.log("held out", self.loss(batch))

    batches, logger = blobs(15), MemoryLogger()
    batches[12][0][0, 0] = math.nan
    run(Validated(norm=True), batches, val=loader(blobs(1, 1)), logger=logger)
    assert math.isfinite(*logger.values("held out"))
