import copy
import random
from contextvars import ContextVar

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torchmetrics import MeanSquaredError

import lightning_gradkit as kit
from tests.helpers import MemoryLogger, Module, fit, needs_torchscript, out_of_memory, pack_warnings, weights
from tests.ranks import on_ranks, parallel

ELSEWHERE = torch.Generator()


class Layer(nn.Module):
    """A linear layer, and then whatever `after(self, output)` does."""

    def __init__(self, after=lambda self, y: y, **buffers):
        super().__init__()
        self.linear, self.after, self.calls = nn.Linear(4, 4), after, 0
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, x):
        return self.after(self, self.linear(x).tanh())


class Encoded(Module):
    def __init__(self, make):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = make()

    def loss(self, batch):
        output = self.encoder(batch[0])
        return F.mse_loss(output[0] if isinstance(output, tuple) else output, batch[1])


def sequences(count=2, rows=8):
    generator = torch.Generator().manual_seed(0)
    return [tuple(torch.randn(2, rows, 3, 4, generator=generator)) for _ in range(count)]


def run(make, *callbacks, batches=None, **options):
    model = Encoded(make)
    ELSEWHERE.manual_seed(0)
    with pack_warnings() as caught:
        fit(model, batches or sequences(), *callbacks, **options)
    return model, [str(each) for each in caught]


def chunked():
    return kit.ChunkedForward("encoder", 2)


def counting(self, y):
    self.calls += 1
    return y * self.calls


def averaging(self, y):
    self.mean.lerp_(y.detach().mean((0, 1)), 0.1)
    return y


def stashing(self, y):
    self.balance = y.mean((0, 1)).square().sum()
    return y


def collecting(self, y):
    self.losses = [*getattr(self, "losses", [])[-1:], y.square().mean()]
    return y


def caching(self, y):
    if self.table.shape != y.shape:
        self.table = torch.arange(4.0).expand_as(y).clone()
    return y * self.table


def without_dropout(**options):
    return nn.TransformerEncoderLayer(4, 2, 8, 0.0, **options)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (without_dropout, "batch_first=True"),
        (lambda: nn.LSTM(4, 4), "batch_first=True"),
        (lambda: nn.Sequential(nn.Dropout(), Layer(lambda _, y: y - y.mean(0))), "cut along dimension 0"),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), "update `encoder.parametrizations.weight"),
        (lambda: Layer(averaging, mean=torch.zeros(4)), "update `encoder.mean`"),
        (lambda: Layer(counting), "another result each time"),
    ],
)
def test_a_submodule_that_chunks_would_change_trains_as_it_does_whole(make, cause):
    (model, (message,)), (wanted, _) = run(make, chunked()), run(make)
    assert "runs `encoder` on the whole batch" in message
    assert cause in message
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def test_a_generator_that_cannot_be_found_gives_the_gradient_of_the_numbers_it_drew():
    def noisy(self, y):
        drawn.append(torch.rand(4, generator=ELSEWHERE))
        return y * drawn[-1]

    drawn = []
    model, (message,) = run(lambda: Layer(noisy), chunked(), batches=sequences(1))
    wanted, _ = run(lambda: Layer(lambda _, y: y * drawn[-1]), batches=sequences(1))
    assert "make that an attribute of a module" in message
    torch.testing.assert_close(model.state_dict(), wanted.state_dict())


def test_mixing_that_starts_later_is_found_by_a_later_check():
    class Opening(Layer):
        gate = 0.0

    class Opens(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.encoder.gate = 1.0

    def make():
        return Opening(lambda self, y: y + self.gate * y.mean(0))

    assert run(make, chunked(), Opens(), batches=sequences(15))[1] == []
    assert "cut along dimension 0" in run(make, chunked(), Opens(), batches=sequences(16))[1][0]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("rows", [2, 3, 8])
@pytest.mark.parametrize(
    "make",
    [
        lambda: without_dropout(batch_first=True),
        lambda: nn.GRU(4, 4, batch_first=True),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        lambda: Layer(caching, table=torch.zeros(0)),
        lambda: nn.LazyLinear(4),
        lambda: Layer(lambda _, y: checkpoint(torch.sin, y, use_reentrant=True)),
    ],
)
@pytest.mark.filterwarnings("ignore:The total number of parameters detected may be inaccurate")
def test_a_submodule_that_treats_rows_apart_raises_no_alarm(make, rows, precision):
    options = {"batches": sequences(3, rows), "precision": precision}
    (model, messages), (wanted, _) = run(make, chunked(), **options), run(make, **options)
    assert messages == []
    tolerance = 1e-5 if precision == "32-true" else 5e-3
    torch.testing.assert_close(weights(model), weights(wanted), rtol=0, atol=tolerance)


@pytest.mark.parametrize("noise", [lambda _, y: F.dropout(y) + torch.randn_like(y), lambda _, y: y * random.random()])
def test_noise_raises_no_alarm_and_the_check_draws_none(noise):
    def in_two_calls(self, x):
        return torch.cat([Layer.forward(self, part) for part in x.split([5, 3])])

    by_hand = type("ByHand", (Layer,), {"forward": in_two_calls})
    random.seed(0)
    model, messages = run(lambda: Layer(noise), chunked())
    random.seed(0)
    assert messages == []
    torch.testing.assert_close(model.state_dict(), run(lambda: by_hand(noise))[0].state_dict())


@pytest.mark.parametrize(("after", "name"), [(stashing, "balance"), (collecting, "losses")])
def test_a_loss_that_is_left_in_an_attribute_is_named(after, name):
    _, (message,) = run(lambda: Layer(after), chunked())
    assert f"`encoder.{name}` is not what the whole batch would leave" in message


def test_a_loss_that_a_hook_leaves_outside_the_submodule_is_named():
    model = Encoded(Layer)
    model.encoder.linear.register_forward_hook(lambda _, __, output: setattr(model, "penalty", output.abs().mean()))
    with pytest.warns(kit.GradKitWarning, match="so `penalty` is not what the whole batch would leave"):
        fit(model, sequences(), chunked())


@needs_torchscript
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_scripted_submodule_is_chunked():
    def make():
        return torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))

    torch.testing.assert_close(weights(run(make, chunked())[0]), weights(run(make)[0]))


def fussy(self, y):
    if len(y) == 1:
        raise RuntimeError("one row")
    return y


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        (fussy, "raised RuntimeError: one row"),
        (lambda _, y: y * torch.from_numpy(np.random.rand(*y.shape)).float(), "random numbers"),  # noqa: NPY002
    ],
)
def test_it_says_when_it_cannot_tell(after, cause):
    _, (message,) = run(lambda: Layer(after), chunked())
    assert "can't tell" in message
    assert cause in message


@pytest.mark.parametrize(("shortages", "said"), [(3, "cut along dimension 0"), (99, "raised OutOfMemoryError")])
def test_a_check_that_runs_out_of_memory_is_tried_again(shortages, said):
    def mixing(self, y):
        if not torch.is_grad_enabled() and next(left, False):
            raise out_of_memory()
        return y - y.mean(0)

    left = iter([True] * shortages)
    _, (message,) = run(lambda: Layer(mixing), chunked(), batches=sequences(10))
    assert said in message


def test_the_check_makes_no_collective_call():
    def reducing(self, y):
        torch.distributed.all_reduce(torch.ones(1))
        return y

    def on_rank(rank):
        model, messages = run(lambda: Layer(reducing), chunked(), **parallel("ddp"))
        return copy.deepcopy(model.state_dict()), messages

    for found, (message,) in on_ranks(2, on_rank):
        assert "collective call" in message
        torch.testing.assert_close(found, run(Layer)[0].state_dict())


def test_logged_activations_are_those_of_the_real_pass():
    def logged(*callbacks):
        logger = MemoryLogger()
        run(Layer, kit.ActivationStatsLogger(1, "encoder.linear"), *callbacks, logger=logger)
        return logger.values("activation_rms/encoder.linear")

    assert logged(chunked()) == pytest.approx(logged())
    assert len(logged()) == 2


def test_outputs_that_are_collected_in_a_context_variable_are_those_of_the_real_pass():
    collected = ContextVar("collected", default=None)

    def collect(self, y):
        if (outputs := collected.get()) is not None:
            outputs.append(y)
        return y

    class Collecting(Encoded):
        def loss(self, batch):
            token = collected.set(outputs := [])
            loss = super().loss(batch)
            collected.reset(token)
            return loss + torch.cat(outputs).mean(0).square().sum()

    found, wanted = (
        fit(Collecting(lambda: Layer(collect)), sequences(), *callbacks).lightning_module
        for callbacks in ([chunked()], [])
    )
    torch.testing.assert_close(weights(found), weights(wanted))


def test_a_hook_that_the_first_pass_installs_is_there_once_after_the_fallback():
    class Hooking(Layer):
        def forward(self, x):
            if not hasattr(self, "is_hooked"):
                self.linear.register_forward_hook(lambda _, __, output: 2 * output)
                self.is_hooked = True
            return super().forward(x)

    (model, _), (wanted, _) = (run(lambda: Hooking(lambda _, y: y - y.mean(0)), *each) for each in ([chunked()], []))
    torch.testing.assert_close(model.state_dict(), wanted.state_dict())


def test_a_call_in_inference_mode_leaves_the_metrics_writable():
    class Probing(Encoded):
        def __init__(self):
            super().__init__(Layer)
            self.head, self.metric = nn.Linear(4, 4), MeanSquaredError()

        def loss(self, batch):
            with torch.inference_mode():
                features = self.encoder(batch[0])
            self.metric.update(features.clone(), batch[1])
            return F.mse_loss(self.head(features.clone()), batch[1])

    found, wanted = (fit(Probing(), sequences(), *each).lightning_module for each in ([chunked()], []))
    torch.testing.assert_close(found.metric.compute(), wanted.metric.compute())


def test_a_loss_that_the_submodule_returns_is_named():
    _, (message,) = run(lambda: Layer(lambda _, y: (y, y.square().mean())), chunked())
    assert "averages a scalar that `encoder` returns" in message
