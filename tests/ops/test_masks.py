"""Masks that are divided by their own mean, and those that only look so."""

import pytest
import torch

from lightning_gradkit.ops.denominator import DenominatorReader
from lightning_gradkit.ops.masks import Mask
from tests.ops.test_denominator import MEANS, read_all


def kept(*lengths, width=10):
    return (torch.arange(width) < torch.tensor(lengths)[:, None]).double()


def read(masks, samples=None):
    """The count of `(errors * mask).mean()` in each batch, and whether any was doubted."""
    reader = DenominatorReader()
    losses = [(torch.ones_like(mask, requires_grad=True).exp() * mask).mean() for mask in masks]
    found = [reader.read(loss, samples or len(mask)) for loss, mask in zip(losses, masks, strict=True)]
    return pytest.approx([each.count for each in found]), any(each.doubt for each in found)


def normalised(mask, epsilon=0.0):
    return (mask / (mask.mean() + epsilon)).nan_to_num()


@pytest.mark.parametrize("epsilon", [0, 1e-8, 1e-5])
def test_a_normalised_mask_counts_what_it_keeps(epsilon):
    masks = [kept(*lengths, width=100) for lengths in [(20, 9), (1, 2), (0, 0), (100, 100), (60, 40)]]
    assert read([normalised(mask, epsilon) for mask in masks]) == ([29, 3, 0, 200, 100], False)


@pytest.mark.parametrize(
    "masks",
    [
        [2 * kept(length, width=20)[0] for length in (10, 3, 10, 0)],
        [kept(1, 2) / 0.4, kept(5, 3) / 0.4, kept(2, 6) / 0.4],
        [kept(6, 6) / 0.6] * 3,
        [kept(0, 0), kept(10, 10), kept(3, 4)],
    ],
    ids=["a whole factor that fits at first", "a factor that fits later", "a fixed share", "no factor"],
)
def test_a_mask_times_a_constant_hides_no_count(masks):
    assert read(masks) == ([20] * len(masks), False)


def test_a_constant_that_fitted_by_chance_is_owned_up_to_and_not_read_again():
    assert read([kept(*lengths) / 0.4 for lengths in [(5, 3), (1, 2), (2, 6)]]) == ([8, 20, 20], True)


@pytest.mark.parametrize("first", [(0, 0), (4, 4)])
def test_a_first_batch_that_could_not_tell_is_owned_up_to(first):
    assert read([normalised(kept(*lengths)) for lengths in [first, (1, 2)]]) == ([20, 3], True)


@pytest.mark.parametrize("layout", [lambda mask: mask, torch.t, torch.flatten], ids=["rows", "time-major", "flat"])
def test_single_rows_never_show_whether_a_mask_is_normalised_by_row(layout):
    assert read([layout(normalised(kept(length))) for length in (3, 7, 4)], samples=1) == ([10] * 3, True)


def test_single_rows_raise_no_doubt_once_several_have_shown_it():
    for name in ("normalised mask", "masks normalised by row", "rows over their shares"):
        found, weighted, whole = read_all(MEANS[name], (3, 1, 1))
        assert not any(each.doubt for each in found)
        torch.testing.assert_close(weighted, whole)


def test_weights_that_are_divided_by_their_mean_are_doubted():
    weights = torch.tensor([[1.0, 2, 4], [1, 1, 7]]).double()
    assert read([normalised(each) for each in weights]) == ([3, 3], True)


def test_fixed_weights_with_a_mean_of_one_are_not():
    assert read([torch.tensor([0.5, 1, 1.5])] * 3) == ([3, 3, 3], False)


def test_a_mask_that_is_ruled_out_is_not_measured_again(monkeypatch):
    measured, figures = [], Mask.figures
    monkeypatch.setattr(Mask, "figures", lambda mask: measured.append(mask) or figures(mask))
    assert read([kept(3, 4)] * 5) == ([20] * 5, False)
    assert len(measured) == 1
