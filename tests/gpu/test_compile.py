"""Under `mode="reduce-overhead"`, each run of a compiled function overwrites the results of the one before."""

import pytest
import torch

import lightning_gradkit as kit
from tests.gpu import ON_DEVICE
from tests.helpers import (
    MemoryLogger,
    Regressor,
    assert_same_training,
    fit,
    in_windows,
    out_of_memory,
    plain_torch,
    regression,
    weights,
)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Out of memory at")]


class Graphed(Regressor):
    def __init__(self, fits=8, compiled=True):
        super().__init__()
        self.fits, self.predictions = fits, []
        self.register_buffer("table", torch.zeros(1 << 20))
        self.run = torch.compile(self.run, mode="reduce-overhead", dynamic=False) if compiled else self.run

    def run(self, x, y):
        predictions = self(x)
        return (predictions - y).square().mean() + self.table[:2].sum(), predictions.detach()

    def training_step(self, batch):
        if len(batch[0]) > self.fits:
            raise out_of_memory()
        loss, predictions = self.run(*batch)
        self.log("loss", loss)
        return {"loss": loss, "predictions": predictions}

    def on_train_batch_end(self, outputs, *_):
        self.predictions.append(outputs["predictions"].cpu())


@pytest.mark.parametrize(("fits", "window"), [(8, 1), (4, 1), (8, 2)], ids=["whole", "split", "accumulated"])
def test_cuda_graphs(fits, window):
    def train(model):
        logger, acting = MemoryLogger(), [kit.GradientGuard(), kit.OOMSplit()]
        acting += [kit.GradientAccumulation(window)] if window > 1 else []
        fit(model, regression(6), *acting, logger=logger, **ON_DEVICE)
        return model.predictions, logger.values("loss")

    model = Graphed(fits)
    torch.testing.assert_close(train(model), train(Graphed(compiled=False)), rtol=1e-4, atol=1e-5)
    assert_same_training(weights(model), plain_torch(Regressor(), in_windows(regression(6), window)), Regressor(), 1e-4)
