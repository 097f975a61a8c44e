"""Spectral norm with half weights."""

import pytest
import torch
from torch import nn

from lightning_gradkit import GradKitPrecision
from tests.helpers import Regressor, assert_same_training, fit, plain_torch, regression, weights


@pytest.mark.parametrize(("precision", "tolerance"), [("16-true", 1e-2), ("bf16-true", 6e-2)])
@pytest.mark.parametrize("spectral_norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_trains_as_in_float64(spectral_norm, precision, tolerance):
    def make():
        model = Regressor()
        torch.manual_seed(0)
        spectral_norm(model.middle)
        return model

    model, batches = make(), regression(8)
    fit(model, batches, plugins=GradKitPrecision(precision, 256))
    assert_same_training(weights(model), plain_torch(make(), [[batch] for batch in batches]), make(), tolerance)
    assert model(batches[0][0].to(model.first.weight.dtype)).isfinite().all()
