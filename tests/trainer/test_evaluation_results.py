"""What a split evaluation logs, returns and stores is that of the whole batch, or else the run says so."""

from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only
from torchmetrics import functional as metrics

import lightning_gradkit as kit
from tests.helpers import loader, make_trainer, out_of_memory, pack_warnings
from tests.ranks import on_ranks, parallel

# The rows of a batch, and how many fit: chunks of several sizes, of one size, and single rows.
SPLITS = [(9, 5), (13, 3), (8, 4), (4, 2), (6, 2), (3, 1), (2, 1)]


class Scripted(pl.LightningModule):
    """`body(self, logits, labels)` is each loop's step. `first(self, labels)` runs before memory may run out."""

    def __init__(self, body, fits, first=lambda *_: None):
        super().__init__()
        self.body, self.fits, self.first = body, fits, first

    def validation_step(self, batch):
        self.first(self, batch[1])
        if len(batch[0]) > self.fits:
            raise out_of_memory()
        return self.body(self, *batch)

    predict_step = validation_step


def batches(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (2, rows, 5), generator=generator)
    labels[:, :, 0] = 1  # so that every row has a label other than 0
    return loader(list(zip(torch.randn(2, rows, 5, 3, generator=generator).double(), labels, strict=True)))


def both(loop, body, rows, fits, seed=0):
    """The results with and without a split, and what the run has said of them."""
    with pack_warnings() as said:
        found = getattr(make_trainer(kit.OOMSplit()), loop)(Scripted(body, fits), batches(rows, seed))
    wanted = getattr(make_trainer(), loop)(Scripted(body, rows), batches(rows, seed))
    return found, wanted, [text for text in said if text.startswith("After a split")]


def entropy(z, y, **options):
    return F.cross_entropy(z.flatten(0, 1), y.flatten(), ignore_index=0, **options)


def in_place(z, y):
    total = entropy(z, y)
    total += z.square().mean()
    total /= 3
    return total


def written(value):
    value.numpy()[...] += 1
    return value


def f1(z, y):
    hits, claimed, there = ((z[..., 0] > 0) & (y > 0)).sum(), (z[..., 0] > 0).sum(), (y > 0).sum()
    return (hits + hits) / (claimed + there + 1e-9)


EXACT = {
    "a loss and a penalty": lambda z, y: entropy(z, y) + 0.01 * z.square().mean(),
    "class weights": lambda z, y: entropy(z, y, weight=torch.tensor([1.0, 5, 0.2]).double()),
    "weighted distances": lambda z, y: F.l1_loss(z, z.sin(), reduction="none", weight=z.abs()).mean(),
    "their weighted mean": lambda z, y: F.l1_loss(z, z.sin(), weight=z.abs()),
    "that of squares": lambda z, y: F.mse_loss(z, z.sin(), weight=z.abs()),
    "perplexity": lambda z, y: entropy(z, y).exp(),
    "a Python float": lambda z, y: entropy(z, y).item(),
    "in place": in_place,
    "per cent": lambda z, y: 100 * (z.argmax(-1) == y)[y > 0].float().mean(),
    "a masked root": lambda z, y: F.mse_loss(z[y > 0], z[y > 0].sin()).sqrt(),
    "a masked sum": lambda z, y: (z[..., 0] * (y > 0)).sum() / (y > 0).sum().clamp(min=1),
    "a sum": lambda z, y: entropy(z, y, reduction="sum"),
    "a sum over the rows": lambda z, y: z.sum() / len(z),
    "a sum over the values": lambda z, y: 100 * z.sum() / z.numel(),
    "a sum over a Python count": lambda z, y: z[y > 0].sum() / int((y > 0).sum()),
    "a loop over the rows": lambda z, y: sum(map(entropy, z[:, None], y[:, None])) / len(z),
    "a product over a count": lambda z, y: z[..., 0].flatten().dot((y > 0).flatten().double()) / (y > 0).sum(),
    "F1": f1,
    "a guarded ratio": lambda z, y: torch.where((y > 0).sum() != 0, (y > 1).sum() / (y > 0).sum(), torch.zeros(())),
    "a maximum": lambda z, y: z.max() - z.min(),
    "a constant": lambda z, y: 0.5,
    "a count": lambda z, y: (y > 1).sum().float(),
    "a cast": lambda z, y: entropy(z, y).to(z),
    "into a zero": lambda z, y: torch.tensor(0.0).double().add_((y > -1).double().mean()).add_(entropy(z, y)),
    "many terms": lambda z, y: sum([entropy(z, y)] * 600),
    "a divergence": lambda z, y: F.kl_div(z.log_softmax(-1), z.cos().softmax(-1), reduction="batchmean"),
}
DOUBTFUL = {
    "a sum of column means": lambda z, y: z.mean(0).sum(),
    "a sum times a fraction": lambda z, y: z.sum() * (1 / len(z)),
    "a mean times the rows": lambda z, y: z.mean() * len(z),
    "the rows less a sum": lambda z, y: len(z) - (y[:, 1] > 0).sum().float(),
    "a Python count over a sum": lambda z, y: int((y == 1).sum()) / (y > 0).sum(),
    "R squared": lambda z, y: metrics.r2_score(z[..., 0].flatten(), z[..., 1].flatten()),
    "average precision": lambda z, y: metrics.average_precision(
        z.sigmoid().flatten(), (z.cos() > 0.7).long().flatten(), "binary"
    ),
    "a sum of shares": lambda z, y: (z.square() / len(z)).sum(),
    "a weighted sum": lambda z, y: (z * z.abs() / z.abs().sum()).sum(),
    "a count times a share": lambda z, y: (y[:, 1] > 0).sum().float().mul_(100.0 / len(y)),
    "stacked losses": lambda z, y: torch.stack([entropy(z, y), z.mean()]).sum(),
    "a guarded count": lambda z, y: z[:, 0, 0][y[:, 1] > 1].sum() / max((y[:, 1] > 1).sum(), 1),
    "an unseen write": lambda z, y: written(z.mean()),
    "a mean over a constant": lambda z, y: z.square().mean() / torch.arange(4.0).mean(),
    "a weighted mean of classes": lambda z, y: (
        (z.square().mean((0, 1)) * torch.arange(3)).sum() / torch.arange(3).sum()
    ),
    "under vmap": lambda z, y: torch.vmap(lambda row, labels: F.cross_entropy(row, labels) / 2)(z, y).mean(),
    "by way of fp8": lambda z, y: z.mean().float().to(torch.float8_e4m3fn).float() * 0 + z.mean(),
    "a median": lambda z, y: z.median(),
    "a spread": lambda z, y: z.std(),
    "a contrastive loss": lambda z, y: F.cross_entropy(z[:, 0] @ z[:, 1].T, torch.arange(len(z))) + z.mean(),
    "a macro average": lambda z, y: ((z * (z > 0)).sum((0, 1)) / (z.abs().sum((0, 1)))).mean(),
}


@pytest.mark.parametrize(("rows", "fits"), SPLITS)
def test_scalars_are_computed_again_from_the_whole_batchs_sums_and_means(rows, fits):
    def body(self, z, y):
        self.log_dict({name: value(z, y) for name, value in EXACT.items()})

    found, wanted, said = both("validate", body, rows, fits)
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-6)
    assert said == []


@pytest.mark.parametrize(("rows", "fits"), SPLITS)
@pytest.mark.parametrize("name", DOUBTFUL)
def test_any_other_scalar_is_right_or_named(name, rows, fits):
    found, wanted, said = both("validate", lambda self, z, y: self.log("x", DOUBTFUL[name](z, y)), rows, fits)
    assert found[0] == pytest.approx(wanted[0], rel=1e-5) or "`x` is the mean of the chunks' values" in said[0]


def test_a_term_that_can_not_be_rebuilt_leaves_the_others_exact():
    found, wanted, said = both("validate", lambda self, z, y: self.log("x", entropy(z, y) + 1e-6 * z.std()), 9, 5)
    assert (found[0], len(said)) == (pytest.approx(wanted[0], rel=1e-5), 1)


def test_rows_in_pairs_stay_together():
    def body(self, z, y):
        return z.mul_(2).view(-1, 2, 15).diff(dim=1)

    def run(fits, *callbacks):
        return make_trainer(*callbacks).predict(Scripted(body, fits), batches(16))

    with pack_warnings():
        torch.testing.assert_close(run(9, kit.OOMSplit()), run(16))


@pytest.mark.parametrize(("rows", "fits"), SPLITS)
def test_a_prediction_keeps_the_shape_of_its_loss_and_its_constants(rows, fits):
    def body(_, z, y):
        return {
            "loss": z.square().sum((1, 2)).cumsum(0)[-1] / len(z),
            "table": torch.ones(12, 3),
            "heat": torch.tensor(2.0),
        }

    found, wanted, _ = both("predict", body, rows, fits)
    torch.testing.assert_close(found, wanted)


def test_two_means_that_are_equal_in_a_chunk_keep_their_own_counts():
    def body(self, _, y):
        self.log("tokens", (y == 1)[y > 0].float().mean())
        self.log("rows", (y == 1).all(1).float().mean())

    labels = torch.tensor([[1, 1, 1], [1, 1, 1], [1, 2, 0], [2, 2, 0]])
    with pack_warnings():
        (found,) = make_trainer(kit.OOMSplit()).validate(Scripted(body, 2), loader([(labels, labels)]))
    assert found == pytest.approx({"tokens": 0.7, "rows": 0.5})


@pytest.mark.parametrize(("rows", "fits"), SPLITS[:5])
def test_a_fixed_batch_size_and_a_summed_total_are_kept(rows, fits):
    def body(self, z, y):
        self.log("fixed", z.mean(), batch_size=1)
        self.log("total", z.mean() * len(z), reduce_fx="sum")

    data = [next(iter(batches(size))) for size in (rows, 2)]
    with pack_warnings():
        found = make_trainer(kit.OOMSplit()).validate(Scripted(body, fits), loader(data))
    torch.testing.assert_close(found, make_trainer().validate(Scripted(body, rows), loader(data)), rtol=1e-5, atol=1e-6)


OUTPUTS = {
    "beams": lambda z, y: y.repeat_interleave(3, 0),
    "crops": lambda z, y: z[:, 0].repeat_interleave(7, 0),
    "texts": lambda z, y: [f"{row.sum():.3f}/{beam}" for row in z for beam in range(3)],
    "draws": lambda z, y: torch.stack([z[:, 0, 0] + draw for draw in range(7)]),
    "draws of logits": lambda z, y: torch.stack([z[:, 0] + draw for draw in range(5)]),
    "squeezed": lambda z, y: z[:, 0, :1].squeeze(),
    "a nested loss": lambda z, y: {"losses": {"mean": entropy(z, y)}, "rows": y},
}


@pytest.mark.parametrize(("rows", "fits"), SPLITS)
@pytest.mark.parametrize("name", OUTPUTS)
def test_no_prediction_is_averaged_with_another(name, rows, fits):
    found, wanted, said = both("predict", lambda _, z, y: OUTPUTS[name](z, y), rows, fits)
    if name == "texts":
        assert found == wanted
    else:
        torch.testing.assert_close(found, wanted)
    assert not said or (rows, fits) in SPLITS[2:]


def test_rows_along_a_later_dimension_are_found_by_chunks_of_several_sizes():
    found, wanted, said = both("predict", lambda _, z, y: z.permute(1, 2, 0), 9, 5)
    torch.testing.assert_close(found, wanted)
    assert said == []


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (lambda z, y: {"ids": y[:, : len(y)][:, 1:]}, "`ids` has another width in each chunk and is padded with 0"),
        (lambda z, y: z[:, 0] @ z[:, 0].T, "the output has a value for each pair of rows"),
        (lambda z, y: {"best": f"{z.max()}"}, "`best` differs between the chunks, and is only the last one's"),
    ],
)
def test_an_output_that_can_not_be_rebuilt_is_named_once(output, message):
    (said,) = both("predict", lambda _, z, y: output(z, y), 9, 5)[2]
    assert message in said


def test_a_dict_that_each_step_fills_again_keeps_each_chunks_rows():
    def body(self, z, _):
        vars(self).setdefault("features", {})["layer"] = z
        return self.features

    with pack_warnings():
        _, last = make_trainer(kit.OOMSplit()).predict(Scripted(body, 5), batches(8))
    assert last["layer"].equal(list(batches(8))[1][0])


STORES = {
    "by_index": (
        lambda self, z: self.by_index.update({self.trainer.validate_loop.batch_progress.total.ready: z}),
        True,
    ),
    "bank": (lambda self, z: self.bank[: len(z)].copy_(z), True),
    "latest": (lambda self, z: setattr(self, "latest", z), True),
    "outputs": (lambda self, z: self.outputs.append(z), False),
    "total": (lambda self, z: self.total.add_(z.sum((0, 1, 2))), False),
}


@pytest.mark.parametrize("name", STORES)
def test_rows_that_each_chunk_stores_in_the_same_place_are_named(name):
    store, is_lost = STORES[name]
    model = Scripted(lambda self, z, _: store(self, z), 5)
    model.by_index, model.outputs, model.total = {}, [], torch.zeros(5)
    model.register_buffer("bank", torch.zeros(16, 5, 3))
    model.register_buffer("lazy", nn.UninitializedBuffer())  # it has no length to look at
    with pack_warnings() as said:
        make_trainer(kit.OOMSplit()).validate(model, batches(9))
    assert sum(f"`self.{name}` has only one chunk's rows" in text for text in said) == is_lost


def test_a_failed_attempt_leaves_no_trace_in_a_plain_dict_of_metrics_and_other_traces_are_named():
    def first(self, labels):
        self.metrics["rows"].update(len(labels))
        self.meter.count += len(labels)
        self.evaluator.seen.append(labels)

    model = Scripted(lambda *_: None, 5, first)
    model.metrics, model.meter = {"rows": torchmetrics.SumMetric()}, SimpleNamespace(count=0)
    model.evaluator = nn.Module()
    model.evaluator.seen = []
    with pack_warnings() as said:
        make_trainer(kit.OOMSplit()).validate(model, batches(8))
    assert model.metrics["rows"].compute() == 16
    assert sum("had changed `self.meter`, `self.seen`" in text for text in said) == 1


class Forecaster(pl.LightningModule):
    """As neuralforecast's recurrent models, it lowers its horizon inside a step. It also writes into its batch."""

    def __init__(self, fits):
        super().__init__()
        self.fits, self.horizon, self.seen = fits, 4, []
        self.weight = nn.Parameter(torch.ones(()))

    def predict_step(self, batch):
        windows, self.horizon = batch.mul_(2)[:, : self.horizon], 1
        if len(batch) > self.fits:
            raise out_of_memory()
        self.horizon = 4
        self.seen += windows.tolist()
        return windows

    def training_step(self, batch):
        self.rows = len(batch)
        return self.weight * self.predict_step(batch.clone()).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize(("rows", "fits"), SPLITS)
def test_a_setting_that_the_failed_attempt_had_not_put_back_reaches_no_chunk(rows, fits):
    data = torch.arange(3 * rows * 6.0).view(3, rows, 6)
    with pack_warnings() as said:
        found = make_trainer(kit.OOMSplit()).predict(model := Forecaster(fits), loader(list(data.clone())))
    assert torch.stack(found).equal(2 * data[..., :4])
    assert model.seen == torch.cat(found).tolist()
    assert not any("had changed" in text for text in said)


def test_in_training_such_a_setting_is_named():
    with pack_warnings() as said:
        make_trainer(kit.OOMSkip()).fit(Forecaster(2), loader([torch.ones(8, 6), torch.ones(4, 6)]))
    assert ["`self.horizon`" in text for text in said if "had lowered" in text] == [True]


def test_an_error_in_a_chunk_is_put_down_to_the_split(caplog):
    with pytest.raises(RuntimeError, match="shape"):
        make_trainer(kit.OOMSplit()).validate(Scripted(lambda _, z, y: z.view(8, 15), 5), batches(8))
    assert "had cut a batch of 8 in `validation_step`" in caplog.text


@pytest.mark.parametrize("loop", ["validate", "fit"])
@pytest.mark.parametrize(
    ("order", "labels", "is_sure"),
    [((0, 1), [[1, 1, 0, 0]], False), ((1, 0), [[0, 0, 1, 0]], True), ((1, 0), [[1, 0], [0, 0, 1, 1]], True)],
)
def test_a_rank_that_splits_syncs_its_logs_in_the_order_of_the_others(loop, order, labels, is_sure):
    class ByClass(Scripted):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def training_step(self, batch):
            return Scripted.validation_step(self, batch)

    def body(self, _, y):
        for each in (each for each in order if (y == each).any()):
            self.log(f"class {each}", (100.0 * y)[y == each].mean(), sync_dist=True)
        return self.weight.square()

    def run(rank):
        model = ByClass(body, 2 if rank else 9)
        model.weight = nn.Parameter(torch.ones(()))
        trainer = make_trainer(kit.OOMSplit(), limit_val_batches=float(loop == "validate"), **parallel("ddp"))
        with pack_warnings() as said:
            getattr(trainer, loop)(model, loader([(torch.tensor(each),) * 2 for each in labels]))
        return [float(trainer.callback_metrics[f"class {each}"]) for each in (0, 1)], "in which order" in str(said)

    assert on_ranks(2, run) == [([0, 100], False), ([0, 100], not is_sure)]


@pytest.mark.parametrize(("rows", "fits"), SPLITS)
@pytest.mark.parametrize(
    "body",
    [
        lambda _, z, y: [{"label": int(score > 0), "score": float(score)} for score in z[:, :2, 0].flatten()],
        lambda _, z, y: {"logits": z.flatten().tolist()},
        lambda _, z, y: {"correct": int(y[:, 0].sum()) * 3, "batch_idx": 2},
    ],
)
def test_several_entries_for_each_row_and_counts_that_tie(body, rows, fits):
    found, wanted, said = both("predict", body, rows, fits)
    assert (found, said) == (wanted, [])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda _, z, y: {"middle": z.median()}, "`middle` is the mean of the chunks' values"),
        (lambda _, z, y: {"total": z.square().sum().item()}, "`total` is the mean of the chunks' values"),
        (lambda _, z, y: {"scores": tuple(z[:, 0] for _ in range(len(z) - 1))}, "`scores` has another number"),
    ],
)
def test_an_output_that_chunks_do_not_give_is_named(body, message):
    assert [message in text for text in both("predict", body, 9, 5)[2]] == [True]


def detections(z):
    return [{"image_id": int(1e6 * row[0, 0]), "class": k, "bbox": row[k].tolist()} for row in z for k in range(2)]


@pytest.mark.parametrize(("rows", "fits"), SPLITS)
@pytest.mark.parametrize(
    "body",
    [
        lambda _, z, y: {"class_probs": z[:, 0].softmax(1), "class_ids": y[:, 1], "class_logits": z.flatten(0, 1)},
        lambda _, z, y: {"class_labels": y[:, 1].tolist(), "class_names": [f"class {each}" for each in y[:, 1]]},
        lambda _, z, y: {"per_class_counts": y.flatten().bincount(minlength=8).tolist()},
        lambda _, z, y: detections(z),
        lambda _, z, y: {"preds": list(z[:, 0].topk(2).indices.numpy().ravel()), "logits": list(z.numpy().ravel())},
        lambda _, z, y: {"logits": [float(each) if each > 0 else None for each in z.flatten()]},
    ],
)
def test_rows_that_tell_a_class_and_values_for_each_class(body, rows, fits):
    found, wanted, said = both("predict", body, rows, fits)
    torch.testing.assert_close(*(tree_map_only(str, hash, each) for each in (found, wanted)))
    assert not said


@pytest.mark.parametrize(("rows", "fits"), SPLITS)
@pytest.mark.parametrize(
    "body",
    [
        lambda z, y: {
            "share_correct": y[:, 1].double().mean(),
            "pct_correct": 100 * float(y[:, 1].double().mean()),
        },
        lambda z, y: {"per_class": [{"class": k, "logit": float(z[..., k].mean())} for k in range(3)]},
        lambda z, y: {"table": [{"class": k, "logit": float(z[..., k].mean())} for k in range(3)]},
        lambda z, y: {"class_counts": y.flatten().bincount(minlength=4).tolist()},
        lambda z, y: {"per_class_scores": z[:, :, 0], "found": detections(z)},
        lambda z, y: {
            "correct": y[:, 1].double().sum(),
            "val_correct": float(y[:, 1].sum()),
            "top_correct": 1.0 * len(y),
        },
        lambda z, y: {"class_correct": y.flatten().bincount(minlength=4).float(), "class_probs_mean": z.mean((0, 2))},
        lambda z, y: {"class_true": y[:, 1].tolist(), "class_confidence": z[:, 0].amax(1)},
        lambda z, y: {"top": [{"user": int(1e6 * row[0, 0]), "score": float(k)} for row in z for k in row[0]]},
        lambda z, y: {"per_class": detections(z)},
    ],
)
def test_a_hook_gets_shares_and_records_as_the_whole_batch_gives_them(body, rows, fits):
    class Keeping(Scripted):
        def on_validation_batch_end(self, outputs, *_):
            self.outputs = outputs

    split, whole = (Keeping(lambda _, z, y: body(z, y), size) for size in (fits, rows))
    with pack_warnings():
        make_trainer(kit.OOMSplit()).validate(split, batches(rows))
    make_trainer().validate(whole, batches(rows))
    torch.testing.assert_close(split.outputs, whole.outputs)


def test_classes_that_are_as_many_as_a_chunks_rows_are_named():
    said = both("predict", lambda _, z, y: {"per_class_mean": z.mean((0, 1))}, 6, 3)[2]
    assert ["`per_class_mean` has the same shape" in text for text in said] == [True]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_encoder_may_be_compiled_in_place():
    def body(module, z, y):
        is_padding = torch.arange(5) > 1 + y[:, 1:2]
        module.log("l1", F.l1_loss(encoder(z[..., :2].float(), src_key_padding_mask=is_padding)[:, 0], y[:, :2]))

    torch.compiler.reset()
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 4, batch_first=True), 1).eval()
    encoder.compile(backend="aot_eager")
    found, wanted, said = both("validate", body, 9, 5)
    assert (found[0]["l1"], said) == (pytest.approx(wanted[0]["l1"]), [])
