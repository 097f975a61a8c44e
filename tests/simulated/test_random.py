"""Each device has a generator of its own. Whatever runs a pass again must go by all of them, and leave them alone."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lightning_gradkit as kit
from tests.helpers import Applied, Module, fit, pack_warnings, poisoned, regression, relative_error, sgd, weights
from tests.simulated.device import GENERATORS
from tests.simulated.test_devices import LAYOUTS, Spread
from tests.simulated.trainers import on_sim

WRAPPERS = {
    "tensor": lambda x: x,
    "dict": lambda x: {"x": x},
    "list": lambda x: [x],
    "host tensor": lambda x: x.cpu(),
}


def seed():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 2)

    def forward(self, x):
        x = x["x"] if isinstance(x, dict) else x[0] if isinstance(x, list) else x
        gain = random.random() + np.random.rand()  # noqa: NPY002
        return self.last(F.dropout(self.first(x.to(self.first.weight.device)).tanh()) * gain)


class Encoding(Module):
    def __init__(self, wrap, sizes):
        super().__init__()
        seed()
        self.encoder, self.wrap, self.sizes = Encoder(), wrap, sizes

    def loss(self, batch):
        return F.mse_loss(torch.cat([self.encoder(self.wrap(part)) for part in batch[0].split(self.sizes)]), batch[1])


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_chunk_is_computed_again_with_the_same_random_numbers(wrapper):
    found, wanted, batches = Applied(), Applied(), regression(2)
    fit(Encoding(WRAPPERS[wrapper], [8]), batches, found, kit.ChunkedForward("encoder", 2), **on_sim())
    fit(Encoding(WRAPPERS[wrapper], [5, 3]), batches, wanted, **on_sim())
    for ours, by_hand in zip(found.gradients, wanted.gradients, strict=True):
        assert relative_error(ours.cpu(), by_hand.cpu()) < 1e-5


class Dropping(Spread):
    def __init__(self, layout):
        super().__init__(layout)
        self.first.register_forward_hook(lambda _, __, output: F.dropout(output, 0.1))
        self.middle.register_forward_hook(lambda _, __, output: F.dropout(output, 0.1))

    def forward(self, x):
        return F.dropout(super().forward(x), 0.1)


def trained(layout, batches, *callbacks):
    model = Dropping(layout).using(sgd(1e-3))
    seed()
    with pack_warnings():
        fit(model, batches, *callbacks, **on_sim())
    return weights(model)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_guards_replay_leaves_every_generator_alone(layout):
    batches = regression(6)
    batches[2] = poisoned(batches[2])
    runs = [
        trained(layout, batches, kit.GradientGuard(diagnose=diagnose), kit.GradientAccumulation(2))
        for diagnose in (True, False)
    ]
    assert torch.equal(*runs)


class OwnDropout(nn.Module):
    """As cuDNN's RNNs: it seeds a generator of its own from the device's, whenever that one's state has been set."""

    def __init__(self):
        super().__init__()
        self.generator, self.masks = None, []

    def forward(self, x):
        if self.generator is None:
            self.generator = torch.Generator().manual_seed(int(torch.randint(1 << 30, (), device=x.device)))
        self.masks.append(torch.rand(x.shape, generator=self.generator) > 0.5)
        return x * self.masks[-1].to(x.device)


def test_a_chunk_keeps_the_masks_of_a_layer_with_a_generator_like_cudnns(monkeypatch):
    def set_rng_state(*arguments, original=torch.sim.set_rng_state):
        dropout.generator = None
        original(*arguments)

    monkeypatch.setattr(torch.sim, "set_rng_state", set_rng_state)
    model, dropout = Encoding(lambda x: x, [8]), OwnDropout()
    model.encoder.last = nn.Sequential(dropout, model.encoder.last)
    fit(model, regression(1), kit.ChunkedForward("encoder", 2), **on_sim())
    assert all(map(torch.equal, dropout.masks[:2], dropout.masks[:1:-1]))
    assert len(dropout.masks) == 4


@pytest.mark.parametrize("place", ["cpu", "sim:1"])
def test_the_probes_leave_every_generator_alone(place):
    before = [each.get_state() for each in GENERATORS]
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout()).to(place)
    assert kit.find_sample_leaks(model, torch.randn(2, 3).to(place), training=True) == {}
    assert kit.receptive_field(nn.Sequential(nn.Conv1d(1, 1, 3)), "0", torch.zeros(1, 1, 8)).size == (3,)
    assert all(map(torch.equal, before, [each.get_state() for each in GENERATORS]))
