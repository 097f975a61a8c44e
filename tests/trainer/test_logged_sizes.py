"""The `batch_size` of a `self.log` call weighs a split batch in its epoch as it would have weighed the whole one."""

import pytest
import torch

import lightning_gradkit as kit
from tests.helpers import Regressor, Shortage, fit, loader, make_trainer, pack_warnings, regression, sgd

SIZES = {
    "the loader's": lambda x: 8,
    "the number of targets": lambda x: 5,
    "the rows": len,
    "the tokens": lambda x: 20 * len(x),
    "the values, as a tensor": lambda x: torch.tensor(x.numel()),
    "some values": lambda x: int((x > -1).sum()),
}


class Logging(Regressor):
    def __init__(self, size_of, fits):
        super().__init__()
        self.size_of = size_of
        Shortage(self, self.first, lambda _, rows: rows > fits and "forward")

    def training_step(self, batch):
        # A constant, so that only the batch's weight in its epoch matters.
        self.log("value", batch[1][0, 0], on_step=False, on_epoch=True, batch_size=self.size_of(batch[0]))
        return self.loss(batch)

    validation_step = training_step


def logged(loop, size_of, rows, fits):
    batches = [(x, torch.full_like(y, index)) for index, (x, y) in enumerate(regression(0, rows))]
    model = Logging(size_of, fits).using(sgd(0.0))
    with pack_warnings():
        if loop == "fit":
            return float(fit(model, batches, kit.OOMSplit()).callback_metrics["value"])
        return make_trainer(kit.OOMSplit()).validate(model, loader(batches))[0]["value"]


@pytest.mark.parametrize("loop", ["fit", "validate"])
@pytest.mark.parametrize(
    ("name", "rows", "fits"),
    [(name, *split) for name in SIZES for split in [([8, 8, 7], 4), ([7, 4, 3], 3), ([8, 8, 4], 2)]]
    # On single rows, any other fixed number than the batch's rows looks like a count of tokens.
    + [(name, [8, 8, 3], 1) for name in SIZES if name != "the number of targets"],
)
def test_the_epochs_value_is_that_of_whole_batches(name, rows, fits, loop):
    assert logged(loop, SIZES[name], rows, fits) == pytest.approx(logged(loop, SIZES[name], rows, 8))


@pytest.mark.parametrize("loop", ["fit", "validate"])
@pytest.mark.parametrize("size_of", [lambda x: 20 * len(x), lambda x: len(x) // 2], ids=["tokens", "pairs"])
def test_a_count_is_no_fixed_number_where_each_half_is_like_the_batch_before(size_of, loop):
    assert logged(loop, size_of, [4, 8], 4) == pytest.approx(logged(loop, size_of, [4, 8], 8))
