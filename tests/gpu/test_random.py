"""A pass that is run again draws the same numbers from the device's generator."""

import torch
from torch import nn
from torch.nn import functional as F

import lightning_gradkit as kit
from tests.gpu import ON_DEVICE
from tests.helpers import Applied, Module, fit, regression, relative_error


class Encoder(nn.Sequential):
    def forward(self, features):
        return super().forward(features["x"])


class Encoding(Module):
    def __init__(self, sizes):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.sizes = Encoder(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 2)), sizes

    def loss(self, batch):
        return F.mse_loss(torch.cat([self.encoder({"x": part}) for part in batch[0].split(self.sizes)]), batch[1])


def test_a_chunk_of_nested_input_keeps_its_dropout_masks():
    found, wanted, batches = Applied(), Applied(), regression(1)
    fit(Encoding([8]), batches, found, kit.ChunkedForward("encoder", 2), **ON_DEVICE)
    fit(Encoding([5, 3]), batches, wanted, **ON_DEVICE)
    assert relative_error(found.gradients[0].cpu(), wanted.gradients[0].cpu()) < 1e-5
