import copy
import random

import pytest
import torch
from torch import nn

from lightning_gradkit import find_sample_leaks, receptive_field
from tests.helpers import Regressor


@pytest.mark.parametrize("seed", range(12))
def test_receptive_fields_of_strided_and_dilated_stacks_match_the_formula(seed):
    rng = random.Random(seed)
    layers, size, jump = [], [1, 1], 1
    for _ in range(rng.randint(1, 3)):
        kernel, stride, dilation = (rng.choice([1, 3, 5]), rng.choice([2, 3])), rng.randint(1, 2), rng.randint(1, 3)
        layers += [nn.Conv2d(1, 1, kernel, stride, dilation=dilation), nn.BatchNorm2d(1), nn.ReLU(inplace=True)]
        size = [extent + (k - 1) * dilation * jump for extent, k in zip(size, kernel, strict=True)]
        jump *= stride
        if rng.random() < 0.3:
            layers.append(nn.MaxPool2d(2))
            size, jump = [extent + jump for extent in size], 2 * jump
    found = receptive_field(nn.Sequential(*layers), str(len(layers) - 1), torch.zeros(1, 1, 400, 400))
    assert (found.size, found.touches_border) == (tuple(size), False)


def test_a_position_and_a_field_that_the_input_cuts_off():
    model = nn.Sequential(nn.Conv1d(1, 1, 5, stride=2, padding=2), nn.ReLU(inplace=True), nn.Flatten())
    assert receptive_field(model, "0", torch.zeros(1, 1, 32), [3]).start == (4,)
    corner = receptive_field(model, "0", torch.zeros(1, 1, 32), [0])
    assert (corner.size, corner.touches_border) == ((3,), True)


class WrongReshape(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        hidden = self.inner(x)
        return hidden.reshape(hidden.shape[1], len(x), -1).transpose(0, 1)  # should be a transpose alone


@pytest.mark.parametrize(
    ("inner", "batch"), [(nn.Linear(2, 2), torch.randn(3, 4, 2)), (nn.Embedding(99, 2), torch.arange(12).view(3, 4))]
)
def test_a_wrong_reshape_is_caught(inner, batch):
    assert find_sample_leaks(inner, batch) == {}
    assert find_sample_leaks(WrongReshape(inner), batch) == {0: [1, 2], 1: [0, 2], 2: [0, 1]}


def test_batch_norm_leaks_only_in_training_mode():
    model, x = Regressor(norm=True), torch.randn(2, 4)
    assert find_sample_leaks(model, x) == {}
    assert find_sample_leaks(model, x, training=True) == {0: [1], 1: [0]}


def test_probes_leave_everything_as_it_was():
    model = nn.Sequential(nn.Conv1d(1, 2, 3), nn.BatchNorm1d(2), nn.Dropout())
    x = torch.randn(4, 1, 9)
    model(x).square().sum().backward()
    model[2].eval()
    before = copy.deepcopy([model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()])
    receptive_field(model, "1", x)
    find_sample_leaks(model, x, training=True)
    after = [model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert [module.training for module in model] == [True, True, False]
    assert not model[1]._forward_hooks


def test_bad_input_is_explained():
    model = nn.Sequential(nn.Conv1d(1, 1, 3))
    model.add_module("encoder", nn.Identity())
    for call, message in [
        (lambda: receptive_field(model, "encodr", torch.zeros(1, 1, 9)), "Did you mean 'encoder'"),
        (lambda: receptive_field(model, "0", torch.zeros(1, 9, dtype=torch.long)), "float tensor"),
        (lambda: receptive_field(model, "0", torch.zeros(1, 1, 9), [7]), "`position`"),
        (lambda: find_sample_leaks(model, torch.zeros(1, 1, 9)), "at least 2 samples"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
