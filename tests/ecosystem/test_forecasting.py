"""These models are LightningModules themselves, and run their own `training_step`."""

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_forecasting import MAE, DecoderMLP, DeepAR, QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet

from lightning_gradkit.batches.trees import mapped
from tests.ecosystem.harness import SAMPLES, Case, assert_exact, each_plan


def series():
    """Windows whose histories and horizons differ in length."""
    generator = np.random.default_rng(0)
    rows = [(str(group), time, generator.normal() + group) for group in range(3) for time in range(14)]
    return TimeSeriesDataSet(
        pd.DataFrame(rows, columns=["group", "time", "value"]),
        time_idx="time",
        target="value",
        group_ids=["group"],
        min_encoder_length=3,
        max_encoder_length=6,
        min_prediction_length=1,
        max_prediction_length=4,
        static_categoricals=["group"],
        time_varying_known_reals=["time"],
        time_varying_unknown_reals=["value"],
    )


def case(kind, **options):
    data = series()

    class Model(kind):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def loss_of(self, batch):
            x, (target, _) = batch
            errors = self.loss.loss(self(x)["prediction"], target)
            return errors[torch.arange(target.shape[1]) < x["decoder_lengths"][:, None]].mean()

    def collate(samples):
        batch, dtype = data._collate_fn(samples), torch.get_default_dtype()
        return mapped(batch, lambda x: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x)

    picks = np.random.default_rng(1).permutation(len(data))[:SAMPLES]
    model = Model.from_dataset(data, hidden_size=8, dropout=0.0, **options)
    return Case(model, [data[int(index)] for index in picks], collate, lambda batch: len(batch[0]["groups"]))


MODELS = {
    "mlp": lambda: case(DecoderMLP, loss=MAE()),
    "deepar": lambda: case(DeepAR),
    "tft": lambda: case(TemporalFusionTransformer, loss=QuantileLoss()),
}


@each_plan
@pytest.mark.parametrize("name", MODELS)
def test_the_gradient_is_that_of_one_big_batch(name, plan):
    assert_exact(MODELS[name](), plan)
