import gc
import weakref

import pytest
import torch
from torch import nn

import lightning_gradkit as kit
from tests.helpers import Module, assert_same_training, fit, in_windows, plain_torch, regression, weights


class Stepping(Module):
    """`step(self, hidden)` calls the encoder, and the loss is a mean square of what that gives."""

    def __init__(self, make, step=lambda self, x: self.encoder(x)):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.encoder, self.step = nn.Linear(4, 4), make(), step

    def loss(self, batch):
        return (self.step(self, self.stem(batch[0])) - 1).square().mean()


class Calling(nn.Linear):
    def __init__(self, body):
        super().__init__(4, 4)
        self.body = body

    def forward(self, x):
        return self.body(super().forward, x)


def assert_exact(*recipe, chunks=2, beside=(), steps=3):
    model, batches = Stepping(*recipe), regression(steps)
    fit(model, batches, kit.ChunkedForward("encoder", chunks), *beside)
    assert_same_training(weights(model), plain_torch(Stepping(*recipe), in_windows(batches, 1)), Stepping(*recipe))


def leaky(width=4):
    return nn.Sequential(nn.LeakyReLU(0.2, inplace=True), nn.Linear(4, width))


def skipping(self, x):
    return torch.cat([x, self.encoder(x)], 1)


@pytest.mark.parametrize("chunks", [1, 3, 8])
@pytest.mark.parametrize("step", [lambda self, x: self.encoder(x), skipping])
@pytest.mark.parametrize(
    "make", [leaky, lambda: leaky(1), lambda: nn.SiLU(inplace=True), lambda: Calling(lambda f, x: f(x.mul_(2)).tanh())]
)
def test_a_submodule_may_write_into_its_input(make, step, chunks):
    assert_exact(make, step, chunks=chunks)


def test_the_caller_sees_a_write_that_is_made_without_a_graph():
    def step(self, x):
        with torch.no_grad():
            target = skipping(self, x.clone())
        return x.repeat(1, 2) * target

    assert_exact(leaky, step)


def test_a_submodule_may_write_into_a_tensor_in_a_container():
    def step(self, x):
        return self.encoder({"levels": (x, x + 1)}) * x

    assert_exact(lambda: Calling(lambda f, d: f(d["levels"][0].mul_(2) + d["levels"][1]).tanh()), step)


@pytest.mark.parametrize("body", [lambda f, d: f(d.pop("x")).tanh(), lambda f, d: d.update(x=f(d["x"]).tanh()) or d])
def test_a_submodule_may_change_a_dict_that_it_is_given(body):
    def step(self, x):
        output = self.encoder({"x": x})
        return output["x"] if isinstance(output, dict) else output

    assert_exact(lambda: Calling(body), step)


def test_a_call_that_falls_back_to_the_whole_batch_writes_once():
    with pytest.warns(kit.GradKitWarning, match="cut along dimension 0"):
        assert_exact(lambda: Calling(lambda f, x: f(x.mul_(2) - x.mean(0))), skipping)


def test_a_gradient_penalty_is_exact():
    def step(self, x):
        (slope,) = torch.autograd.grad(self.encoder(x * 2).tanh().sum(), x, create_graph=True)
        return slope

    assert_exact(leaky, step)


def test_an_input_that_the_caller_changes_afterwards_is_refused():
    model = Stepping(lambda: nn.Sequential(nn.Tanh(), nn.Linear(4, 4)), lambda self, x: x.add_(self.encoder(x)))
    with pytest.raises(RuntimeError, match=r"`encoder` again .* changed in place"):
        fit(model, regression(1), kit.ChunkedForward("encoder", 2))
    assert model.global_step == 0


def test_a_written_input_is_freed_without_a_backward_pass():
    def step(self, x):
        unused = x.clone()
        self.encoder(unused)
        inputs.append(weakref.ref(unused))
        return x

    inputs = []
    fit(Stepping(leaky, step), regression(2), kit.ChunkedForward("encoder", 2))
    gc.collect()
    assert [each() for each in inputs] == [None, None]


def test_an_output_that_is_left_on_the_submodule_does_not_hold_all_earlier_ones():
    def step(self, x):
        self.encoder.last = self.encoder(x)
        unused.append(weakref.ref(self.encoder.last[1]))
        return self.encoder.last[0]

    unused = []
    model = Stepping(lambda: Calling(lambda f, x: (f(x), f(x).tanh())), step)
    fit(model, regression(6), kit.ChunkedForward("encoder", 2))
    gc.collect()
    assert sum(each() is not None for each in unused) == 1


class Grid(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.height = self.width = 0

    def forward(self, x, height, width):
        if (height, width) != (self.height, self.width):
            self.height, self.width, self.table = height, width, x.new_tensor(height + 10 * width).cos()
        return super().forward(x + self.table).tanh()


def test_a_cache_whose_key_lies_in_two_attributes_stays_whole():
    def step(self, x):
        self.calls = calls = getattr(self, "calls", 0) + 1
        return self.encoder(x, 1, calls) + self.encoder(x, 2, calls)

    assert_exact(Grid, step, steps=5)
