"""What a step does on part of a batch that the CPU allows, and an accelerator does not."""

import math
import re

import pytest
import torch
from torch.nn import functional as F

import lightning_gradkit as kit
from tests.gpu import ON_DEVICE
from tests.helpers import Regressor, fit, loader, make_trainer, pack_warnings, regression, weights


@pytest.fixture
def where():
    return ON_DEVICE.copy


class Limited(Regressor):
    def __init__(self, body, fits):
        super().__init__()
        self.body, self.fits = body, fits

    def training_step(self, batch, batch_idx):
        if len(batch[0]) > self.fits:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return self.body(self, self(batch[0]), *batch[1:])

    validation_step = predict_step = training_step

    def on_train_batch_end(self, outputs, *_):
        self.outputs = outputs

    on_validation_batch_end = on_predict_batch_end = on_train_batch_end


def marked(rows):
    return [(x, y, torch.isin(torch.arange(8), torch.tensor(rows))) for x, y in regression(2)]


def with_constants(model, out, y, mask):
    errors = (out - y).detach()[mask].abs()
    largest = errors.max() if mask.any() else torch.tensor(0.0)
    if not model.trainer.predicting:
        model.log("largest", largest, reduce_fx="max", batch_size=8)
        model.log("plain", largest, batch_size=8)
    found = errors[:, 0] if mask.any() else torch.tensor([])
    return {"loss": F.mse_loss(out, y), "max_error": largest, "found": found, "plain": largest}


@pytest.mark.parametrize("rows", [[0, 2], [5, 6]])
@pytest.mark.parametrize("loop", ["fit", "validate", "predict"])
def test_a_chunk_may_return_and_log_constants_on_the_cpu(where, loop, rows):
    results = []
    for fits, callbacks in ((8, []), (4, [kit.OOMSplit()])):
        model, trainer = Limited(with_constants, fits), make_trainer(*callbacks, **where())
        with pack_warnings():
            getattr(trainer, loop)(model, loader(marked(rows)))
        largest = trainer.callback_metrics.get("largest", torch.zeros(()))
        results.append([each.cpu() for each in (model.outputs["max_error"], model.outputs["found"], largest)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("rows", [[0, 2], [5, 6]])
def test_a_chunks_loss_may_be_a_constant_on_the_cpu(where, rows):
    def of_marked(_, out, y, mask):
        return F.mse_loss(out[mask], y[mask]) if mask.any() else torch.tensor(0.0, requires_grad=True)

    with pack_warnings():
        fit(model := Limited(of_marked, 4), marked(rows), kit.OOMSplit(), **where())
        fit(wanted := Limited(of_marked, 4), marked(rows), kit.OOMSplit())
    torch.testing.assert_close(weights(model), weights(wanted))


PLACES = {
    "index": lambda _, out, y, places: F.mse_loss(out[places], y),
    "index in a later dimension": lambda _, out, y, places: F.mse_loss(out.T[:, places].T, y),
    "index_select": lambda _, out, y, places: F.mse_loss(out.index_select(0, places), y),
    "gather": lambda _, out, y, places: out.gather(0, places[:, None]).square().mean(),
    "index_add": lambda _, out, y, places: F.mse_loss(y.index_add(0, places, out), y),
    "embedding": lambda _, out, y, places: F.mse_loss(F.embedding(places, out), y),
    "embedding_bag": lambda _, out, y, places: F.mse_loss(F.embedding_bag(places[:, None], out), y),
    "margins": lambda _, out, y, places: F.multi_margin_loss(out @ y.T, places),
    "labels": lambda _, out, y, places: F.cross_entropy(out @ y.T, places),
}


def with_places():
    return [(x, y, torch.arange(8)) for x, y in regression(3)]


@pytest.mark.parametrize("fits", [4, 2])
@pytest.mark.parametrize("name", PLACES)
def test_a_split_sets_off_no_assert_with_places_in_the_whole_batch(where, name, fits):
    with pack_warnings() as said:
        fit(model := Limited(PLACES[name], fits), with_places(), kit.OOMSplit(), **where())
    assert any(re.search("fails on a part of it, .*(out of bounds|out of range|valid range)", text) for text in said)
    assert torch.equal(weights(model), weights(Regressor()))


@pytest.mark.parametrize("name", PLACES)
def test_nor_does_the_search_for_bad_rows(where, name):
    batches = with_places()
    batches[1][0][3] = math.nan
    with pack_warnings() as said:
        fit(model := Limited(PLACES[name], 8), batches, kit.GradientGuard(drop_bad_samples=True), **where())
    fit(wanted := Limited(PLACES[name], 8), batches[::2])
    assert re.search("a pass over part of a batch gave .*(out of bounds|out of range|valid range)", said[0])
    torch.testing.assert_close(weights(model), weights(wanted))


def test_chunks_may_hold_pairs_that_their_halves_part(where):
    def of_pairs(_, out, y):
        partners = torch.arange(len(out), device=out.device) ^ 1
        return F.mse_loss(out + out[partners], y)

    with pack_warnings() as said:
        fit(model := Limited(of_pairs, 6), regression(2, 12), kit.OOMSplit(), **where())
    fit(wanted := Limited(of_pairs, 12), regression(2, 12))
    assert "trying a smaller chunk raised IndexError" in said[0]
    torch.testing.assert_close(weights(model), weights(wanted))


def test_a_bad_row_is_found_under_ctc_with_lengths_on_the_cpu(where):
    def transcribed(_, out, y):
        targets, ones = torch.ones(len(out), 1, dtype=torch.long, device=out.device), torch.ones(len(out), dtype=int)
        return F.ctc_loss(out.log_softmax(1).expand(3, -1, -1), targets, 3 * ones, ones)

    ((x, y),) = regression(1)
    x[0] = math.nan
    with pack_warnings():
        fit(model := Limited(transcribed, 8), [(x, y)], kit.GradientGuard(drop_bad_samples=True), **where())
    fit(wanted := Limited(transcribed, 8), [(x[1:], y[1:])])
    torch.testing.assert_close(weights(model), weights(wanted))


def test_indices_that_are_in_range_pass(where):
    def indexing(_, out, y, mask):
        columns = torch.tensor([1, -2], device=out.device)
        cube = out[:, None].expand(-1, 3, -1)[torch.ones(len(out), 3, dtype=torch.bool, device=out.device), 1]
        return F.cross_entropy(out[:, columns], torch.where(mask, 255, 1), ignore_index=255) + 0 * cube.mean()

    with pack_warnings():
        fit(model := Limited(indexing, 4), marked([1, 6]), kit.OOMSplit(), **where())
    fit(wanted := Limited(indexing, 8), marked([1, 6]))
    torch.testing.assert_close(weights(model), weights(wanted))
