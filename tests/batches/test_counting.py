import pytest
import torch

from lightning_gradkit.batches.counting import MOST_LISTED, Counting


@pytest.mark.parametrize("width", [1, 7, MOST_LISTED])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.float32])
@pytest.mark.parametrize("shift", [False, True])
def test_few_labels_and_many_are_counted_alike(width, dtype, shift):
    labels = (torch.arange(3 * width) % 3 - 100).reshape(width, 3).T.to(dtype)
    found = Counting("tokens", shift_labels=shift).of_batch({"labels": labels}, None)
    assert found == 2 * (width - shift)


@pytest.mark.parametrize("shape", [(6,), (2, 3), (1, 2, 3)])
def test_labels_may_have_any_number_of_dimensions(shape):
    labels = torch.tensor([-100, 1, 2, -100, 0, 5]).reshape(shape)
    assert Counting("tokens").of_batch({"labels": labels}, None) == 4
