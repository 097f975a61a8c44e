"""Validation, test and predict under a lack of memory, against the same loop without one."""

from collections import defaultdict

import pytest
import torch
import torchmetrics
from torch.nn import functional as F

import lightning_gradkit as kit
from tests.helpers import VOCABULARY, Tagger, loader, make_trainer, out_of_memory, pack_warnings, token_batches
from tests.ranks import on_ranks, parallel


class Evaluated(Tagger):
    """A pass of more than `fits` rows fails, after it has logged and updated a metric."""

    def __init__(self, fits=99):
        super().__init__()
        self.fits, self.outputs = fits, []
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=VOCABULARY, ignore_index=-100)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        labels = batch.pop("labels")
        logits = self(batch["tokens"])
        self.accuracy.update(logits.flatten(0, 1), labels.flatten())
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        mask = labels != -100
        values = {"loss": loss, "masked": (logits[..., 0] * mask).sum() / mask.sum(), "mean": logits.mean()}
        self.log_dict({**values, "accuracy": self.accuracy}, sync_dist=True)
        self.log("rows", float(len(labels)), reduce_fx="sum", sync_dist=True)
        self.check(logits)
        return {"loss": loss, "classes": logits.argmax(-1)}

    test_step = validation_step

    def on_validation_batch_end(self, outputs, *_):
        self.outputs.append(outputs)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.check(self(batch["tokens"]))

    def check(self, logits):
        if len(logits) > self.fits:
            raise out_of_memory()
        return logits


def data(seed=0):
    return loader([dict(batch) for batch in token_batches([3, 20, 9], seed, samples=7, width=5)])


@pytest.mark.parametrize("fits", [1, 4])
@pytest.mark.parametrize("loop", ["validate", "test", "predict"])
@pytest.mark.parametrize("callbacks", [[kit.OOMSplit], [kit.OOMSkip, kit.OOMSplit], [kit.GradKit]])
def test_a_split_loop_gives_what_the_whole_one_gives(callbacks, loop, fits):
    model, whole, trainer = Evaluated(fits), Evaluated(), make_trainer(*(make() for make in callbacks))
    with pytest.warns(kit.GradKitWarning, match="Out of memory in .* chunks"):
        found = getattr(trainer, loop)(model, [data(), data(1)])
    torch.testing.assert_close(found, getattr(make_trainer(), loop)(whole, [data(), data(1)]), rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(model.outputs, whole.outputs)
    assert not [name for owner in (model, trainer.strategy) for name in vars(owner) if name.endswith("_step")]


def test_the_sanity_check_and_validation_during_fit():
    def run(model, *callbacks):
        trainer = make_trainer(*callbacks, num_sanity_val_steps=1)
        batches = torch.utils.data.DataLoader(data().dataset, batch_size=None, collate_fn=dict)
        trainer.fit(model, loader(token_batches([4, 6])), batches)
        return {tag: value for tag, value in trainer.callback_metrics.items() if "/" not in tag}

    with pack_warnings():
        found = run(Evaluated(2), kit.OOMSplit())
    torch.testing.assert_close(found, run(Evaluated()))


@pytest.mark.filterwarnings("ignore:predict returned None")
def test_a_drop_is_never_silent_and_leaves_no_trace():
    def batches(sizes):
        return loader([token_batches([4], size, samples=size)[0] for size in sizes])

    with pack_warnings() as texts:
        found = make_trainer(kit.OOMSkip()).validate(Evaluated(4), batches([3, 6, 4]))
        predictions = make_trainer(kit.OOMSkip()).predict(Evaluated(4), batches([3, 6, 4]))
    assert found == make_trainer().validate(Evaluated(), batches([3, 4]))
    assert [each is None for each in predictions] == [False, True, False]
    assert sum("dropped 6 samples" in text for text in texts) == 2

    trainer = make_trainer(kit.OOMSplit(max_consecutive=2))
    with pack_warnings(), pytest.raises(RuntimeError, match="max_consecutive=2") as raised:
        trainer.validate(Evaluated(0), data())
    assert isinstance(raised.value.__cause__, torch.cuda.OutOfMemoryError)
    assert "validation_step" not in vars(trainer.strategy)


def test_one_ddp_rank_splits_alone():
    def run(rank):
        with pack_warnings():
            found = make_trainer(kit.OOMSplit(), **parallel("ddp")).validate(Evaluated(2 if rank else 9), data(rank))
        return found, make_trainer(**parallel("ddp")).validate(Evaluated(), data(rank))

    for found, wanted in on_ranks(2, run):
        torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("inference_mode", [True, False])
def test_a_failed_step_leaves_nothing_in_its_batch_and_what_it_leaves_in_the_module_is_named(inference_mode):
    class Collecting(Evaluated):
        def on_validation_start(self):
            self.begun, self.seen = 0, defaultdict(list)

        def validation_step(self, batch, batch_idx):
            self.begun += 1
            logits = self.check(self(batch["tokens"].add_(1).remainder_(VOCABULARY)))
            self.seen["logits"].append(logits)

    def run(model, *callbacks):
        batches = torch.utils.data.DataLoader([{"tokens": torch.arange(5) * i % VOCABULARY} for i in range(14)], 7)
        make_trainer(*callbacks, inference_mode=inference_mode).validate(model, batches)
        return torch.cat(model.seen["logits"])

    with pack_warnings() as texts:
        found = run(Collecting(2), kit.OOMSplit())
    torch.testing.assert_close(found, run(Collecting()))
    assert "had changed `self.begun`. If" in texts[1]


@pytest.mark.parametrize("loop", ["fit", "validate"])
def test_a_mean_over_labels_that_is_logged_with_the_number_of_rows_stays_a_mean_over_labels(loop):
    class Counted(Evaluated):
        def training_step(self, batch, batch_idx):
            logits = self.check(self(batch["tokens"]))
            loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
            values = {"loss": loss, "mean": logits.mean()}
            self.log_dict(values, on_step=False, on_epoch=True, batch_size=len(logits))
            return loss

        validation_step = training_step

    def run(model, *callbacks):
        trainer = make_trainer(*callbacks, limit_val_batches=float(loop == "validate"))
        getattr(trainer, loop)(model, data())
        return {tag: trainer.callback_metrics[tag] for tag in ("loss", "mean")}

    with pack_warnings():
        found = run(Counted(4), kit.OOMSplit())
    torch.testing.assert_close(found, run(Counted()))


def test_no_guess_at_a_batchs_size_is_given_for_the_samples_that_were_dropped():
    class Short(Tagger):
        def validation_step(self, batch):
            raise out_of_memory()

    with pack_warnings() as said:
        make_trainer(kit.OOMSkip()).validate(Short(), loader([(torch.ones(2, 99), torch.ones(16))] * 3))
    assert "dropped 3 batches of unknown size in" in said[-1]
