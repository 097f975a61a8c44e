"""Loops that share something between their rows or objects, as heads do."""

import pytest
import torch
import torch.nn.functional as F

from lightning_gradkit.ops.denominator import DenominatorReader, Doubt, Reduction
from tests.ops.test_denominator import HEADS, MEANS, Rows, filled, read_all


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


def cosine_head(b):
    weight = F.normalize(b.layer.weight, dim=1)
    return sum(F.cross_entropy(x @ weight.T, y) for x, y in zip(b.x, b.labels, strict=True)) / len(b.x)


def time_major_labels(b):
    out = b.layer(b.x.transpose(0, 1))
    return sum(F.cross_entropy(out[:, i], b.labels[i]) for i in range(len(b.x))) / len(b.x)


def time_major_vector(b):
    out = b.layer(b.x.transpose(0, 1))
    return filled([F.cross_entropy(out[:, i], b.labels[i]) for i in range(len(b.x))]).mean()


def masked_out_of_one_tensor(b):
    errors, row = b.layer(b.x[b.mask]).square().sum(1), b.mask.nonzero()[:, 0]
    return sum((errors * (row == i)).sum() / (row == i).sum() for i in range(len(b.x))) / len(b.x)


def packed(b):
    errors = b.layer(b.x[b.mask][None]).square().sum(2)
    return torch.stack([row.mean() for row in errors.split(b.mask.sum(1).tolist(), dim=1)]).mean()


def two_views(b):
    return sum(F.cross_entropy(b.layer(x[b.mask]), b.y[b.mask]) for x in (b.x, -b.x)) / 2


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


@pytest.mark.parametrize("rows", [2, 7, 8])
@pytest.mark.parametrize(
    "loss_of", [cosine_head, time_major_labels, time_major_vector, masked_out_of_one_tensor, packed]
)
def test_ragged_rows_that_share_a_tensor_are_no_heads(loss_of, rows):
    found, weighted, whole = read_all(loss_of, (rows, rows, rows))
    assert not any(each.mixed or each.doubt for each in found)
    torch.testing.assert_close(weighted, whole)


@pytest.mark.parametrize("sizes", [(2, 2, 2), (2, 3)])
def test_heads_that_were_taken_for_rows_are_owned_up_to(sizes):
    found, _, _ = read_all(two_views, sizes)
    assert Doubt.LOOP in {each.doubt for each in found}


def read_lengths(loss_of, rows):
    """For time-major batches of 4, 16 and 8 steps."""
    reader, layer = DenominatorReader(), torch.nn.Linear(3, 3)
    found = [reader.read(loss_of(layer(torch.ones(steps, rows, 3))), rows) for steps in (4, 16, 8)]
    return [each.count / found[0].count for each in found], any(each.mixed or each.doubt for each in found)


@pytest.mark.parametrize("rows", [2, 3])
def test_as_many_scales_as_rows_are_no_loop(rows):
    def scales(out):
        return sum(out.unflatten(0, (-1, 2**n)).mean(1).abs().mean() for n in range(rows)) / rows

    assert read_lengths(scales, rows) == ([1, 4, 2], False)


def test_masks_that_stay_in_proportion_are_doubted_as_rows():
    def masked(out):
        masks = [torch.ones_like(out) * torch.tensor(kept) for kept in ([1, 0, 0], [1, 1, 0])]
        return sum((out * mask).sum() / mask.sum() for mask in masks) / 2

    assert read_lengths(masked, 2)[1]


def test_one_row_over_one_is_no_loop_unless_terms_are_gathered():
    assert read_lengths(lambda out: out.transpose(0, 1)[0].abs().mean() / 1, 1) == ([1, 4, 2], False)


def test_single_rows_that_are_divided_by_one_are_a_loop_with_a_doubt():
    found, weighted, whole = read_all(MEANS["a pass for each row"], (1, 1, 1, 1))
    assert Doubt.LOOP in {each.doubt for each in found}
    torch.testing.assert_close(weighted, whole)


@pytest.mark.parametrize("loss_of", [packed, lambda b: torch.stack([b.errors[0][b.mask[0]].mean()]).mean() / 2])
def test_a_stack_of_one_term_for_one_row_is_doubted_once_its_count_changes(loss_of):
    found, _, _ = read_all(loss_of, (1, 1, 1, 1))
    assert found[0].doubt is None
    assert Doubt.LOOP in {each.doubt for each in found}


def test_rows_of_one_length_raise_no_doubt():
    found, _, _ = read_all(shared_positions, (2, 2, 2))
    assert not any(each.doubt for each in found)


def test_a_loop_after_a_term_over_all_rows_raises_no_doubt():
    found, weighted, whole = read_all(lambda b: b.errors.mean() + sum(b.each_row()) / len(b.x), (4, 3, 1))
    assert not any(each.doubt for each in found)
    torch.testing.assert_close(weighted, whole)


def test_a_token_loss_beside_a_loop_over_single_rows_is_called_mixed():
    found, _, _ = read_all(lambda b: sum(b.each_row()) / len(b.x) + b.tokens(), (1, 1, 1, 1))
    assert any(each.mixed for each in found)


@pytest.mark.parametrize("samples", [1, 2])
def test_a_loop_that_finds_no_row_to_learn_from_counts_nothing(samples):
    reader, batch = DenominatorReader(), Rows(slice(samples))
    assert reader.read(torch.stack(batch.each_row()).mean(), samples).count == samples
    assert reader.read(batch.out.sum() * 0, samples).count == 0


def test_a_count_of_shape_one_is_no_rows_own_length_in_single_rows():
    _, weighted, whole = read_all(lambda b: (b.errors[b.mask] / b.mask.sum()[None]).sum() / 2, (1, 1, 1, 1))
    torch.testing.assert_close(weighted, whole)


def over_python_lengths(b):
    return sum(row[:n].sum() / n for row, n in zip(b.errors, b.mask.sum(1).tolist(), strict=True)) / len(b.x)


def as_retinanet(b):
    """Two such loops that add up no further than they must, with a divisor that is 1 for the first row."""
    counts = [max(1, n - 5) if x.equal(Rows().x[0]) else n for x, n in zip(b.x, b.mask.sum(1).tolist(), strict=True)]
    loops = ([row.sum() / n for row, n in zip(rows, counts, strict=True)] for rows in (b.errors, b.errors.sqrt()))
    return sum(sum(terms[1:], terms[0]) / len(b.x) for terms in loops)


@pytest.mark.parametrize("sizes", [(1,) * 12, (1, 3, 2), (4, 1, 3, 2, 2)])
@pytest.mark.parametrize("loss_of", [over_python_lengths, as_retinanet])
def test_rows_that_are_each_divided_by_a_python_number_count_as_rows(loss_of, sizes):
    found, weighted, whole = read_all(loss_of, sizes)
    assert not any(each.mixed or each.doubt for each in found)
    torch.testing.assert_close(weighted, whole)


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (2, 2, 2)])
def test_summed_rows_over_python_tokens_and_one_rank_count_as_tokens(sizes):
    _, weighted, whole = read_all(lambda b: sum(row.sum() for row in b.errors * b.mask) / int(b.mask.sum()) / 1, sizes)
    torch.testing.assert_close(weighted, whole)


def row_means(b):
    return list(zip(b.each_row(), b.mask.sum(1).tolist(), strict=True))


WEIGHTED = {
    "over the sum": lambda rows, total: sum(loss * n for loss, n in rows) / total,
    "with an epsilon": lambda rows, total: sum(loss * n for loss, n in rows) / (total + 1e-8),
    "stacked and scaled": lambda rows, total: 3 * torch.stack([n * loss for loss, n in rows]).sum() / total,
    "two terms a row": lambda rows, total: sum((loss + 0.1 * loss.clone()) * n for loss, n in rows) / total,
}


@pytest.mark.parametrize("sizes", [(8, 8, 4), (4, 3, 7, 8), (3, 1, 2)])
@pytest.mark.parametrize("form", WEIGHTED)
def test_rows_that_are_weighted_by_python_numbers_count_as_their_sum(form, sizes):
    reader = DenominatorReader()
    for at, size in enumerate(sizes):
        batch = Rows(slice(5 * at, 5 * at + size))
        total = int(batch.mask.sum())
        found = reader.read(WEIGHTED[form](row_means(batch), total), size)
        assert (found.reduction, found.mixed, found.doubt) == (Reduction.MEAN, False, None)
        assert found.count == pytest.approx(total)


@pytest.mark.parametrize("epsilon", [0, 1e-8])
def test_such_weights_over_the_number_of_rows_count_as_the_rows(epsilon):
    reader = DenominatorReader()
    for at, size in enumerate((8, 8, 4)):
        total = sum(loss * n for loss, n in row_means(Rows(slice(5 * at, 5 * at + size))))
        found = reader.read(total / (size + epsilon), size)
        assert found.count == pytest.approx(size)


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda b: sum(0.5 * loss / 2 for loss in b.each_row()) / len(b.x),
        lambda b: sum(2 * loss for loss in b.each_row()) / 8 / len(b.x),
        lambda b: sum(0.5 * loss for loss in b.each_row()) * (1 / len(b.x)) / 2,
    ],
)
def test_fixed_factors_that_add_up_to_a_divisor_by_chance_leave_the_mean_exact(loss_of):
    _, found, wanted = read_all(loss_of, (4, 4, 3))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("term", [lambda loss, n, total: loss * (n / total), lambda loss, n, total: loss * n / total])
def test_such_weights_that_do_not_show_their_sum_are_not_taken_for_rows(term):
    batch = Rows()
    loss = sum(term(*row, int(batch.mask.sum())) for row in row_means(batch))
    assert DenominatorReader().read(loss, 8).reduction is Reduction.UNKNOWN
