"""A pass that is run again draws the same numbers from the device's generator."""

import pytest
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


class Recurrent(Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.outputs = nn.LSTM(4, 2, 2, batch_first=True, dropout=0.5), []

    def loss(self, batch):
        self.outputs.append(self.rnn(batch[0][:, None].expand(-1, 3, -1).contiguous())[0])
        return self.outputs[-1].float().square().mean()


def test_a_chunk_keeps_the_dropout_between_an_lstms_layers():
    class Recording(nn.LSTM):
        def forward(self, x):
            output = super().forward(x)[0]
            passes.extend([output.detach().clone()] if torch.is_grad_enabled() else [])
            return output.tanh(), None  # so that the second pass does not stop early

    model, passes = Recurrent(), []
    model.rnn.__class__ = Recording
    fit(model, regression(1), kit.ChunkedForward("rnn", 2), **ON_DEVICE)
    assert len(passes) == 6  # the first call's check repeats it before backward does
    assert all(map(torch.allclose, passes[:2], passes[:3:-1]))


@pytest.mark.gpu
def test_an_lstm_stays_in_bf16_and_can_be_probed():
    model = Recurrent()
    fit(model, regression(1), plugins=kit.GradKitPrecision("bf16-true"), **ON_DEVICE)
    assert model.outputs[0].dtype is torch.bfloat16
    lstm = nn.Sequential(nn.LSTM(4, 2, batch_first=True)).cuda()
    lstm.register_forward_hook(lambda _, __, output: output[0])
    assert kit.find_sample_leaks(lstm, torch.randn(3, 5, 4, device="cuda")) == {}
