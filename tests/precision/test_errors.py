"""What torch's error says when half and fp32 tensors meet."""

import pytest
import torch

from lightning_gradkit import GradKitPrecision
from tests.helpers import Given, fit, rows


def averaging(hook, cast=lambda weight: weight):
    def update(*_):
        model.average.lerp_(cast(model.weight.detach()), 0.001)

    model = Given()
    model.register_buffer("average", torch.ones(1))
    setattr(model, hook, update)
    return model


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
@pytest.mark.parametrize("hook", ["on_fit_start", "on_after_backward", "on_train_batch_end"])
def test_the_error_names_the_cause_and_a_remedy_that_works(hook, precision):
    with pytest.raises(RuntimeError, match=rf"(?s)dtype.*GradKitPrecision\('{precision}'\).*weight\.float\(\)"):
        fit(averaging(hook), rows(0), plugins=GradKitPrecision(precision))
    fit(model := averaging(hook, torch.Tensor.float), rows(0), plugins=GradKitPrecision(precision))
    assert model.average.item() == pytest.approx(0.999)


@pytest.mark.parametrize(
    ("precision", "cast"),
    [("bf16-mixed", torch.Tensor.bfloat16), ("bf16-true", torch.Tensor.double)],
)
def test_other_errors_are_left_alone(precision, cast):
    with pytest.raises(RuntimeError, match="dtype") as caught:
        fit(averaging("on_train_batch_end", cast), rows(0), plugins=GradKitPrecision(precision))
    assert "GradKit" not in str(caught.value)
