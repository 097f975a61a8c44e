"""Parameters that the forward pass itself moves, in the ways in which EMA codebooks are written."""

import pytest
import torch
from torch import nn

import lightning_gradkit as kit
from lightning_gradkit.model import moving
from tests.diagnosis.marked import dropping
from tests.helpers import Regressor, fit, poisoned, regression, stock_fp16, weights

pytestmark = pytest.mark.filterwarnings("ignore:GradientGuard (dropped|skipped)", "ignore:.*had no gradient")


def in_place(layer, value):
    layer.code.data.copy_(value)


def new_data(layer, value):
    layer.code.data = value


def new_parameter(layer, value):
    layer.code = nn.Parameter(value, layer.code.requires_grad)


class Codebook(nn.Module):
    def __init__(self, write, trainable):
        super().__init__()
        self.write, self.code = write, nn.Parameter(torch.ones(8), trainable)

    def forward(self, x):
        code = self.code.detach().clone()
        self.write(self, code.lerp(x.detach().mean(0), 0.3))
        return x + code


def quantiser(write, trainable):
    model = Regressor()
    model.norm = Codebook(write, trainable)
    return model


def in_stock_lightning(write, trainable, batches):
    fit(model := quantiser(write, trainable), batches)
    return weights(model)


def each_kind(test):
    test = pytest.mark.parametrize("write", [in_place, new_data, new_parameter])(test)
    return pytest.mark.parametrize("trainable", [False, True])(test)


@each_kind
@pytest.mark.parametrize("bad", [1, 6])
def test_a_skip_keeps_nan_out_of_a_codebook(write, trainable, bad, tmp_path):
    batches, model = regression(8), quantiser(write, trainable)
    fit(model, [*batches[:bad], poisoned(batches[0]), *batches[bad:]], kit.GradientGuard(incident_dir=tmp_path))
    assert weights(model).equal(in_stock_lightning(write, trainable, batches))


@each_kind
def test_dropping_a_sample_moves_a_codebook_once(write, trainable, tmp_path):
    batches, model = regression(8), quantiser(write, trainable)
    spoiled = tuple(torch.cat([part, bad[:1]]) for part, bad in zip(batches[6], poisoned(batches[0]), strict=True))
    fit(model, [*batches[:6], spoiled, batches[7]], dropping(), default_root_dir=tmp_path)
    torch.testing.assert_close(weights(model), in_stock_lightning(write, trainable, batches))


@each_kind
def test_the_replays_of_a_rollback_do_not_move_a_codebook(write, trainable):
    batches, model, passes = regression(60), quantiser(write, trainable), []
    batches[45:] = [(x, y + 30) for x, y in batches[45:]]  # new data, which is tried and found to be no damage
    model.last.register_forward_hook(lambda *_: passes.append(None))
    fit(model, batches, kit.DivergenceRollback(10))
    assert len(passes) > len(batches)
    assert weights(model).equal(in_stock_lightning(write, trainable, batches))


def test_weights_beyond_the_limit_are_not_kept(monkeypatch):
    monkeypatch.setattr(moving, "MOST_VALUES", 4)
    model, (good, bad) = quantiser(in_place, trainable=False), regression(2)
    fit(model, [good, poisoned(bad)], kit.GradientGuard(diagnose=False))
    assert model.norm.code.isnan().all()


@pytest.mark.parametrize("options", [{}, {"diagnose": False}, {"drop_bad_samples": True}])
@pytest.mark.parametrize("as_buffer", [False, True])
def test_an_overflow_in_the_first_step_keeps_what_that_step_has_initialised(as_buffer, options):
    class Centred(Regressor):
        def __init__(self):
            super().__init__()
            self.centre = nn.Buffer(torch.zeros(2)) if as_buffer else nn.Parameter(torch.zeros(2), False)

        def loss(self, batch):
            if self.global_step == 0:
                self.centre.data.copy_(batch[1].mean(0) + 5)
            return super().loss((batch[0], self.centre.expand_as(batch[1])))

    model, stock = Centred(), Centred()
    trainer = fit(model, regression(8), kit.GradientGuard(**options), plugins=stock_fp16())
    fit(stock, regression(8), plugins=stock_fp16())
    assert trainer.callback_metrics["grad/skipped_overflow"] > 0
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
