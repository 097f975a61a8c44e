"""Loops that share something between their rows or objects, as heads do."""

import pytest
import torch
import torch.nn.functional as F

from lightning_gradkit.ops.denominator import DenominatorReader, Reduction
from tests.ops.test_denominator import HEADS, Rows, filled, read_all


def shared_positions(b):
    positions = F.embedding(torch.arange(b.x.size(1)) % len(b.layer.weight), b.layer.weight)
    return torch.stack([F.mse_loss(b.layer(x + positions), t) for x, t in zip(b.x, b.target, strict=True)]).mean()


def time_major(b):
    out = b.layer(b.x.transpose(0, 1)).tanh()
    return sum(F.mse_loss(out[:, i], b.target[i]) for i in range(len(b.x))) / len(b.x)


def a_head_for_each_task(b):
    rows = zip(b.x, b.labels, b.y[:, 0] % 2, strict=True)
    return sum(F.cross_entropy(F.linear(b.layer(x), *HEADS[task]), y) for x, y, task in rows) / len(b.x)


def a_vector_of_objects(b):
    found, wanted = b.out[b.mask], b.target[b.mask]
    return filled([F.smooth_l1_loss(found[i], wanted[i]) for i in range(len(found))]).mean()


def summed_rows_over_all_tokens(b):
    return sum(b.layer(x)[mask].square().sum() for x, mask in zip(b.x, b.mask, strict=True)) / b.mask.sum()


def boxes_edited_in_place(b):
    boxes = b.out[b.mask[:, 2], 0, :2].clone()
    boxes[:, 1] = boxes[:, 1].sigmoid()
    return boxes.abs().mean()


@pytest.mark.parametrize("sizes", [(8, 8, 4), (4, 3, 7, 8)])
@pytest.mark.parametrize(
    "loss_of",
    [
        shared_positions,
        time_major,
        a_head_for_each_task,
        a_vector_of_objects,
        summed_rows_over_all_tokens,
        boxes_edited_in_place,
    ],
)
def test_uneven_batches_give_the_gradient_of_one_big_batch(loss_of, sizes):
    found, weighted, whole = read_all(loss_of, sizes)
    assert not any(each.mixed for each in found)
    torch.testing.assert_close(weighted, whole)


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum])
def test_an_edit_to_a_vector_of_means_makes_it_neither_a_sum_nor_a_mean_of_its_entries(reduce):
    means = Rows().errors.mean(0)
    means[0] *= 0.1
    assert DenominatorReader().read(reduce(means), 8).reduction is Reduction.UNKNOWN


def test_a_count_of_shape_one_is_no_rows_own_length_in_single_rows():
    _, weighted, whole = read_all(lambda b: (b.errors[b.mask] / b.mask.sum()[None]).sum() / 2, (1, 1, 1, 1))
    torch.testing.assert_close(weighted, whole)
