import random
import warnings

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

from lightning_gradkit import GradientAccumulation, GradKitPrecision, GradKitWarning
from tests.helpers import (
    Applied,
    Given,
    MemoryLogger,
    Regressor,
    Tagger,
    adamw,
    assert_same_training,
    fit,
    flat,
    in_windows,
    joined,
    loader,
    pack_warnings,
    plain_torch,
    regression,
    relative_error,
    rows,
    scheduler_steps,
    sgd,
    stock_fp16,
    token_batches,
    weights,
)
from tests.ranks import on_ranks, parallel, whole_weights


def big_batch_gradient(batches):
    model = Tagger().double()
    model.loss(joined(batches)).backward()
    return flat(p.grad for p in model.parameters())


def count_labels(batch):
    return (batch["labels"] != -100).sum()


class Counted(Tagger):
    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "count": count_labels(batch)}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("weight_by", ["tokens", "Tokens", "output", count_labels, f"{__name__}.count_labels"])
def test_uneven_token_counts_give_the_big_batch_gradient(weight_by, reduction):
    batches, applied = token_batches([2, 6, 20, 100]), Applied()
    fit(Counted(reduction), batches, GradientAccumulation(4, weight_by, loss_reduction=reduction), applied)
    assert relative_error(applied.gradients[0], big_batch_gradient(batches)) < 1e-5


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("precision", "tolerance"), [("64", 1e-6), ("32", 1e-5), ("16", 5e-3)])
def test_any_lengths_window_and_ranks_equal_the_big_batch(precision, tolerance, seed):
    rng = random.Random(seed)
    ranks, size, count = 1 + seed % 3, rng.randint(1, 5), rng.randint(3, 9)
    data = [token_batches([rng.randint(1, 60) for _ in range(count)], seed + rank, width=16) for rank in range(ranks)]

    def run(rank):
        applied = Applied()
        options = {"plugins": stock_fp16(1024.0)} if precision == "16" else {"precision": precision}
        options.update(parallel("ddp", size=ranks) if ranks > 1 else {})
        fit(Tagger().using(sgd(0.0)), data[rank], GradientAccumulation(size, "tokens"), applied, **options)
        return applied.gradients

    windows = [sum(each, []) for each in zip(*(in_windows(batches, size) for batches in data), strict=True)]  # noqa: RUF017
    for gradients in on_ranks(ranks, run) if ranks > 1 else [run(0)]:
        for gradient, window in zip(gradients, windows, strict=True):
            assert relative_error(gradient, big_batch_gradient(window)) < tolerance


def test_samples_weigh_by_batch_size_and_batches_weigh_equally():
    batches = [torch.ones(1, 1), torch.full((3, 1), 5.0)]
    for weight_by, wanted in [("samples", 4.0), ("batches", 3.0)]:
        applied = Applied()
        with pack_warnings() as texts:
            fit(Given(), batches, GradientAccumulation(2, weight_by), applied)
        assert ["`weight_by='batches'`" in text for text in texts] == [True] * (weight_by == "batches")
        assert applied.values == pytest.approx([wanted])


@pytest.mark.parametrize("label_key", [1, -1, "1"])
def test_labels_by_position_with_a_shift(label_key):
    class Causal(Tagger):
        def loss(self, batch):
            return F.cross_entropy(self(batch[0])[:, :-1].flatten(0, 1), batch[1][:, 1:].flatten())

    batches = [(b["tokens"], b["labels"]) for b in token_batches([9, 20], width=6)]
    applied, wanted = Applied(), Causal()
    fit(Causal(), batches, GradientAccumulation(2, "tokens", label_key=label_key, shift_labels=True), applied)
    wanted.loss([torch.cat(parts) for parts in zip(*batches, strict=True)]).backward()
    assert relative_error(applied.gradients[0], flat(p.grad for p in wanted.parameters())) < 1e-5


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize(("size", "wanted"), [(4, [2.5, 5.0]), (8, [3.0]), (1, [1, 2, 3, 4, 5])])
def test_an_epochs_last_window_is_a_true_mean(size, wanted, sized):
    batches, applied = rows(1, 2, 3, 4, 5), Applied()
    data = batches if sized else DataLoader(Stream(batches), batch_size=None)
    trainer = fit(Given().using(scheduled=True), data, GradientAccumulation(size), applied, max_epochs=2)
    assert applied.values == pytest.approx(2 * wanted)
    assert trainer.global_step == scheduler_steps(trainer) == 2 * len(wanted)


def test_validation_in_mid_window_and_max_steps():
    class Validated(Given):
        def validation_step(self, batch):
            self.log("val", self.loss(batch))

    applied = Applied()
    options = {"val": loader(rows(0)), "val_check_interval": 2, "max_steps": 2}
    fit(Validated(), rows(*range(1, 10)), GradientAccumulation(3), applied, **options)
    assert applied.values == pytest.approx([2, 5])


def test_the_window_loss_and_items_are_logged_and_hooks_see_the_final_gradient():
    class Watching(Given):
        def training_step(self, batch):
            return self.loss(batch) + batch.mean()

        def on_before_optimizer_step(self, optimizer):
            self.seen = float(self.weight.grad)

    model, logger = Watching(), MemoryLogger()
    fit(model, rows(1, 2, 3, 10), GradientAccumulation(8), logger=logger, plugins=stock_fp16(256.0))
    assert logger.series("grad/window_loss") == {0: 4.0}
    assert logger.series("grad/window_items") == {0: 4.0}
    assert model.seen == 4.0


def test_a_schedule_changes_between_windows_and_uses_each_batch_once():
    applied = Applied()
    fit(Given(), rows(*range(1, 11)), GradientAccumulation({0: 2, 1: 3}), applied)
    assert applied.values == pytest.approx([1.5, 4, 7, 9.5])


@pytest.mark.parametrize("seed", range(8))
def test_one_cycle_ends_on_the_last_step_under_any_schedule(seed):
    class OneCycle(Given):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=1)
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    rng = random.Random(seed)
    schedule = {step: rng.randint(1, 6) for step in rng.sample(range(15), 3)}
    options = {"max_epochs": rng.randint(2, 4), "max_steps": rng.choice([-1, -1, 9])}
    trainer = fit(OneCycle(), rows(*[1] * rng.randint(8, 20)), GradientAccumulation(schedule), **options)
    assert trainer.lr_scheduler_configs[0].scheduler.total_steps == trainer.global_step == scheduler_steps(trainer)
    assert type(trainer) is pl.Trainer


class Refusing(Given):
    def training_step(self, batch):
        return None if batch.sum() < 0 else self.loss(batch)


@pytest.mark.parametrize("plugin", [list, lambda: stock_fp16(256.0), lambda: GradKitPrecision(init_scale=256)])
def test_none_drops_its_micro_batch_alone_and_an_empty_window_is_skipped(plugin):
    applied = Applied()
    batches = rows(1, 3, -1, -1, 5, 7, -1, -1, -1, 2)
    with pytest.warns(GradKitWarning, match="Step 2 was skipped"):
        trainer = fit(Refusing().using(scheduled=True), batches, GradientAccumulation(3), applied, plugins=plugin())
    assert applied.values == pytest.approx([2, 6, 2])
    assert (trainer.global_step, scheduler_steps(trainer)) == (4, 3)
    assert trainer.callback_metrics["grad/dropped_batches"] == 5
    assert trainer.callback_metrics["grad/skipped_empty"] == 1


def test_a_run_of_empty_windows_is_capped():
    with pack_warnings(), pytest.raises(RuntimeError, match="max_consecutive=3"):
        fit(Refusing(), rows(*[-1] * 9), GradientAccumulation(1, max_consecutive=3))


def test_a_micro_batch_without_tokens_does_no_harm():
    class Logging(Tagger):
        def training_step(self, batch):
            self.log("loss", loss := self.loss(batch), on_epoch=True, batch_size=1)
            return loss

    batches, applied = token_batches([0, 7, 12, 0]), Applied()
    trainer = fit(Logging(), batches, GradientAccumulation(4, "tokens"), applied)
    assert relative_error(applied.gradients[0], big_batch_gradient(batches)) < 1e-5
    assert trainer.callback_metrics["loss_epoch"].isfinite()


def test_resume_at_an_edge_is_bit_identical(tmp_path):
    batches, whole, resumed = token_batches([3, 17, 40, 9, 22, 5, 31]), Tagger(), Tagger()
    fit(whole.using(adamw()), batches, GradientAccumulation({0: 2, 4: 3}, "tokens"), max_epochs=3)
    fit(Tagger().using(adamw()), batches, GradientAccumulation({0: 2, 4: 3}, "tokens")).save_checkpoint("a.ckpt")
    fit(resumed.using(adamw()), batches, GradientAccumulation({0: 2, 4: 3}, "tokens"), max_epochs=3, ckpt_path="a.ckpt")
    assert torch.equal(weights(whole), weights(resumed))


def test_resume_in_mid_window_takes_the_mean_of_the_rest_and_counts_the_lost():
    class SaveAfterTwo(pl.Callback):
        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            if batch_idx == 1:
                trainer.save_checkpoint("mid.ckpt")

    class ByIndex(Given):
        def training_step(self, batch, batch_idx):
            return self.loss(batch * (batch_idx + 1))

    applied = Applied()
    fit(ByIndex(), rows(*[1] * 8), GradientAccumulation(4), SaveAfterTwo())
    trainer = fit(ByIndex(), rows(*[1] * 8), GradientAccumulation(4), applied, ckpt_path="mid.ckpt")
    assert applied.values == pytest.approx([3.5, 6.5])
    assert trainer.callback_metrics["grad/lost_batches"] == 2


@pytest.mark.parametrize("window", [{"batches": 4}, {"samples_per_step": 32}])
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_backward", "on_train_batch_end"])
@pytest.mark.parametrize("index", [4, 6])
def test_a_batch_that_an_error_cut_short_counts_once_towards_its_windows_edge(window, hook, index):
    def fail(trainer, *_):
        if trainer.fit_loop.epoch_loop.batch_idx == index:
            raise ZeroDivisionError

    failing = pl.callbacks.LambdaCallback(**{hook: fail}, on_exception=lambda t, *_: t.save_checkpoint("run.ckpt"))
    with pytest.raises(ZeroDivisionError):
        fit(Regressor(), regression(12), GradientAccumulation(**window), failing)
    edges = []
    note = pl.callbacks.LambdaCallback(
        on_before_optimizer_step=lambda t, *_: edges.append(t.fit_loop.epoch_loop.batch_idx)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the lost batches, and of a loader that can't resume
        fit(Regressor(), regression(12), GradientAccumulation(**window), note, ckpt_path="run.ckpt")
    assert edges == [7, 11]


def test_step_checkpoints_resume_on_the_same_log_axis():
    whole, resumed = MemoryLogger(), MemoryLogger()
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1)
    fit(Given(), rows(*[1] * 8), GradientAccumulation(2), saver, enable_checkpointing=True, logger=whole)
    fit(Given(), rows(*[1] * 8), GradientAccumulation(2), ckpt_path="saved/step=2.ckpt", logger=resumed)
    assert list(whole.series("grad/window_items")) == [0, 1, 2, 3]
    assert list(resumed.series("grad/window_items")) == [2, 3]


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2"])
def test_the_count_spans_ranks(kind, size):
    data = [token_batches([3, 0, 8, 30, 1], 1, width=16), token_batches([50, 21, 0, 2, 9], 2, width=16)]

    def run(rank):
        model, logger = Tagger(), MemoryLogger()
        trainer = fit(model, data[rank], GradientAccumulation(size, "tokens"), logger=logger, **parallel(kind, model))
        return whole_weights(trainer), logger.values("grad/window_items")

    (first, items), (second, _) = on_ranks(2, run)
    windows = [a + b for a, b in zip(in_windows(data[0], size), in_windows(data[1], size), strict=True)]
    assert torch.equal(first, second)
    assert_same_training(first, plain_torch(Tagger(), windows), Tagger())
    assert items == [count_labels(joined(window)) for window in windows]


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("find_unused", [False, True])
def test_none_on_one_ddp_rank_and_one_reduction_a_window(find_unused, fp16):
    data = [rows(1, 2, -1, -1, -1, -1), rows(-1, 6, 7, 8, -1, 3)]

    class Synced(Refusing):
        def training_step(self, batch):
            loss = super().training_step(batch)
            if loss is not None:
                self.log("loss", loss, sync_dist=True)
            return loss

        def on_train_start(self):
            self.reductions = 0

            def count(_, bucket):
                self.reductions += 1
                work = torch.distributed.all_reduce(bucket.buffer().div_(2), async_op=True)
                return work.get_future().then(lambda done: done.value()[0])

            self.trainer.strategy.model.register_comm_hook(None, count)

    def run(rank):
        model, applied = Synced(), Applied()
        options = parallel("ddp", find_unused_parameters=find_unused)
        plugins = GradKitPrecision(init_scale=256) if fp16 else None
        fit(model, data[rank], GradientAccumulation(2), applied, plugins=plugins, **options)
        return applied.values, model.reductions

    for values, reductions in on_ranks(2, run):
        assert values == pytest.approx([3, 7.5, 3])
        assert reductions == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": 0}, "`batches` must be a whole number of at least 1"),
        ({"batches": 2.5}, "`batches`"),
        ({"batches": None}, "`batches`.*blank"),
        ({"batches": {}}, "`batches` must be a count, or a schedule"),
        ({"batches": [2, 4]}, "`batches` must be a count, or a schedule"),
        ({"batches": {-1: 2}}, "keys of a `batches` schedule"),
        ({"batches": {0: 2, 5: 0}}, r"`batches\[5\]`"),
        ({"batches": 2, "weight_by": "token"}, "`weight_by` must be one of 'auto', 'samples', 'tokens'"),
        ({"batches": 2, "weight_by": "no_such.count"}, "`weight_by`.*can't be imported"),
        ({"batches": 2, "loss_reduction": "none"}, "`loss_reduction`"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        GradientAccumulation(**arguments)


@pytest.mark.parametrize(
    ("batch", "arguments", "message"),
    [
        ({"tokens": torch.ones(2), "y": 1}, {"weight_by": "tokens"}, r"`label_key` 'labels'.*\['tokens', 'y'\]"),
        ((torch.ones(2), torch.ones(2)), {"weight_by": "tokens"}, r"`label_key` to one of \[0, 1\]"),
        (
            {"a": torch.ones(2), "b": torch.ones(3)},
            {"weight_by": "samples"},
            "can't tell the size.*Give `weight_by` a callable",
        ),
        (object(), {"weight_by": "samples"}, "can't tell the size"),
        (torch.ones(1, 1), {"weight_by": lambda _: -1}, "`weight_by` callable returned -1"),
        (torch.ones(1, 1), {"weight_by": "output"}, "`count_key`"),
    ],
)
def test_a_batch_that_cannot_be_counted_is_explained(batch, arguments, message):
    with pytest.raises(ValueError, match=message):
        fit(Given(), [batch], GradientAccumulation(2, **arguments))


def test_lightnings_own_accumulation_is_refused():
    with pytest.raises(ValueError, match="Remove `accumulate_grad_batches`"):
        fit(Given(), rows(1), GradientAccumulation(2), accumulate_grad_batches=2)
    with pytest.raises(ValueError, match="Remove the scheduler"):
        fit(Given(), rows(1), GradientAccumulation(2), GradientAccumulationScheduler({0: 2}))


def test_a_rank_without_tokens_still_joins_a_collective_in_backward():
    class Coupled(Tagger):
        def loss(self, batch):
            return super().loss(batch) + 0 * self.all_gather(self.head.bias, sync_grads=True).sum()

    data = [token_batches([0, 5], 1, width=4), token_batches([7, 0], 2, width=4)]

    def run(rank):
        with pytest.raises(ValueError, match="static_graph"):
            fit(Tagger(), data[rank], GradientAccumulation(2), **parallel("ddp", static_graph=True))
        return whole_weights(fit(Coupled(), data[rank], GradientAccumulation(2, "tokens"), **parallel("ddp")))

    for found in on_ranks(2, run):
        assert_same_training(found, plain_torch(Tagger(), [data[0] + data[1]]), Tagger())


def test_an_epoch_cut_at_an_edge_and_a_run_stopped_in_mid_window():
    class Impatient(Given):
        def on_train_batch_start(self, batch, batch_idx):
            self.trainer.should_stop = (self.current_epoch, batch_idx) == (1, 4)
            return -1 if (self.current_epoch, batch_idx) == (0, 3) else None

    applied = Applied()
    trainer = fit(Impatient(), rows(*range(9)), GradientAccumulation(3), applied, max_epochs=2)
    assert applied.values == [1, 1]
    assert trainer.callback_metrics["grad/lost_batches"] == 2
