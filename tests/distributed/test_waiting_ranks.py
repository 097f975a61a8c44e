"""`OOMSplit` and `OOMSkip` where ranks wait for each other inside a pass."""

import threading
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchmetrics import MeanMetric

from lightning_gradkit import (
    GradientAccumulation,
    GradientGuard,
    GradientNormClipping,
    GradKitPrecision,
    OOMSkip,
    OOMSplit,
)
from lightning_gradkit.distributed.control import ControlGroup
from tests.distributed.test_ddp import windows_of
from tests.helpers import (
    MemoryLogger,
    Regressor,
    Shortage,
    Tagger,
    assert_same_training,
    fit,
    flat,
    pack_warnings,
    plain_torch,
    regression,
    short_at,
    token_batches,
    weights,
)
from tests.ranks import on_ranks, parallel, whole_weights

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")

DATA = [regression(4, seed=rank) for rank in range(2)]
STEPS = windows_of(DATA, 1)


def assert_all_learned(found, steps=STEPS, **options):
    for each in found:
        assert_same_training(each, plain_torch(Regressor(), steps, **options), Regressor())


class Contrastive(Regressor):
    def training_step(self, batch):
        own = self(batch[0])
        everyone = self.all_gather(own, sync_grads=True).flatten(0, 1)
        return F.cross_entropy(own @ everyone.T, torch.arange(len(own)) + self.global_rank * len(own))


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
@pytest.mark.parametrize("on_inexact", ["warn", "skip", "raise"])
def test_a_contrastive_loss_over_all_ranks_is_called_inexact(on_inexact, kind):
    def run(rank):
        model = Contrastive()
        short_at(model, {1: "backward"} if rank else {}, fits=4)
        with pack_warnings() as texts:
            try:
                trainer = fit(model, DATA[rank], OOMSplit(on_inexact=on_inexact), **parallel(kind, model))
            except RuntimeError as error:
                return str(error)
        return f"{' '.join(texts)} steps skipped: {trainer.callback_metrics['grad/skipped_steps']:.0f}"

    wanted = {"warn": ("is inexact", "skipped: 0"), "skip": ("be inexact", "skipped: 1"), "raise": ("stops", "inexact")}
    found = on_ranks(2, run)[0]
    assert all(words in found for words in wanted[on_inexact]), found


class SharedCount(Regressor):
    """Divides by the ranks' mean count, as DETR does."""

    def training_step(self, batch):
        count = torch.tensor([float(batch[1].numel())])
        torch.distributed.all_reduce(count)
        return F.mse_loss(self(batch[0]), batch[1], reduction="sum") / (count.item() / 2)


class GatheredCount(Regressor):
    def training_step(self, batch):
        count = self.all_gather(torch.tensor(float(batch[1].numel()))).mean()
        return F.mse_loss(self(batch[0]), batch[1], reduction="sum") / count


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize(
    ("make", "rows", "warns"),
    [(SharedCount, 1, True), (GatheredCount, 1, True), (SharedCount, 5, False), (Regressor, 1, False)],
)
def test_a_split_with_a_shared_count_is_exact_or_says_that_a_chunk_is_counted_twice(make, rows, warns, kind):
    data = [regression(3, rows), regression(3, 8, seed=1)]

    def run(rank):
        model = make()
        short_at(model, {1: "forward"} if rank else {}, fits=4)
        with pack_warnings() as texts:
            trainer = fit(model, data[rank], OOMSplit(), GradientAccumulation(1), **parallel(kind, model))
        assert trainer.callback_metrics["grad/split_batches"] >= 1
        return whole_weights(trainer), sum("counted twice" in text for text in texts)

    found, warnings = zip(*on_ranks(2, run), strict=True)
    assert warnings == (warns, warns)
    if not warns:
        assert_all_learned(found, windows_of(data, 1))


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2"])
def test_logs_metrics_buffers_and_hooks_count_each_row_once(kind):
    """Rank 0 has one row a batch, so it fills the other passes with that row at no weight."""
    data = [regression(3, 1), regression(3, 8, seed=1)]

    class Counting(Regressor):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(()))
            self.mean, self.hooks = MeanMetric(sync_on_compute=False), []

        def training_step(self, batch):
            self.rows += len(batch[0])
            self.mean.update(batch[0])
            self.log("input", batch[0].mean(), sync_dist=True)
            return self.loss(batch)

        def on_before_zero_grad(self, optimizer):
            self.hooks.append("zero")

        def on_before_backward(self, loss):
            self.hooks.append(f"before {self.all_gather(torch.ones(())).sum():.0f}")

        def on_after_backward(self):
            self.hooks.append("after")

    def run(rank):
        model, logger = Counting(), MemoryLogger()
        short_at(model, {0: "forward", 1: "backward"} if rank else {}, layer=model.middle, fits=2)
        trainer = fit(model, data[rank], OOMSplit(), logger=logger, **parallel(kind, model))
        rows = torch.cat([x for x, _ in data[rank]])
        assert model.rows == len(rows)
        assert model.mean.compute() == pytest.approx(float(rows.mean()), abs=1e-6)
        assert model.hooks == ["zero", "before 2", "after"] * 3
        return whole_weights(trainer), logger.values("input")

    (first, logged), (second, _) = on_ranks(2, run)
    assert logged == pytest.approx([float(a[0].mean() + b[0].mean()) / 2 for a, b in zip(*data, strict=True)], abs=1e-6)
    # Each rank's batch weighs the same, as it does without the callback.
    repeated = [[*[a] * 8, b] for a, b in zip(*data, strict=True)]
    assert_all_learned([first, second], repeated)


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2"])
def test_a_lasting_shortage_is_split_up_front_between_validations_and_beside_other_pieces(kind):
    data = [regression(8, seed=rank) for rank in range(2)]

    class Validating(Regressor):
        def validation_step(self, batch):
            return self.loss(batch)

    def run(rank):
        model = Validating()
        Shortage(model, model.middle, lambda _, size: rank and model.training and size > 2 and "backward")
        pieces = OOMSplit(), GradientGuard(), GradientNormClipping(0.1)
        options = {"val": torch.utils.data.DataLoader(data[0][:1], None), "val_check_interval": 3}
        trainer = fit(model, data[rank], *pieces, accumulate_grad_batches=2, **options, **parallel(kind, model))
        assert trainer.callback_metrics["grad/oom_events"] == 2
        assert trainer.callback_metrics["grad/split_batches"] == 16
        return whole_weights(trainer)

    assert_all_learned(on_ranks(2, run), windows_of(data, 2), max_norm=0.1)


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2"])
@pytest.mark.parametrize("plan", [{}, {0: "forward"}], ids=["from the start", "after a split"])
def test_a_healthy_micro_batch_takes_one_exchange_which_carries_the_counts(plan, kind):
    data = [token_batches(counts, rank) for rank, counts in enumerate([[5, 9, 20, 3, 8, 14], [11, 2, 1, 17, 6, 4]])]

    def counting(name):
        return patch.object(ControlGroup, name, autospec=True, side_effect=getattr(ControlGroup, name))

    def run(rank):
        model, so_far = Tagger(), []
        model.on_train_batch_end = lambda *_: so_far.append(tables.call_count + maxima.call_count)
        short_at(model, plan if rank else {}, layer=model.head, fits=2)
        with counting("table") as tables, counting("max") as maxima:
            trainer = fit(model, data[rank], OOMSplit(), GradientAccumulation(2, "tokens"), **parallel(kind, model))
        return whole_weights(trainer), [count - so_far[1] for count in so_far[1:]]

    for found, exchanges in on_ranks(2, run):
        assert exchanges == [0, 1, 2, 3, 4]
        assert_same_training(found, plain_torch(Tagger(), windows_of(data, 2)), Tagger())


def test_a_large_frozen_unit_that_fsdp2_leaves_gathered_comes_through_dry_runs():
    data = [token_batches([10, 12, 9, 11], seed=rank) for rank in range(2)]

    def make():
        model = Tagger()
        torch.manual_seed(0)
        model.embed = nn.Sequential(nn.Embedding(model.embed.num_embeddings, 4096), nn.Linear(4096, 8))
        model.embed.requires_grad_(False)
        return model

    def run(rank):
        short_at(model := make(), dict.fromkeys(range(4), "forward"), fits=2)
        trainer = fit(model, data[rank], OOMSplit(), **parallel("fsdp2", model))
        return flat(trainer.optimizers[0].param_groups[0]["params"])

    for found in on_ranks(2, run):
        assert_same_training(found, plain_torch(make(), windows_of(data, 1)), make())


def test_fp16_with_a_loss_scale_under_fsdp2():
    def run(rank):
        model = Regressor()
        short_at(model, {0: "backward", 3: "forward"} if rank else {}, fits=4)
        options = {"plugins": GradKitPrecision("16-mixed", 256), "accumulate_grad_batches": 2}
        fit(model, DATA[rank], OOMSplit(), **options, **parallel("fsdp2", model))
        return weights(model)

    assert_same_training(on_ranks(2, run)[0], plain_torch(Regressor(), windows_of(DATA, 2)), Regressor(), 5e-3)


@pytest.mark.parametrize("callback", [OOMSkip, OOMSplit])
@pytest.mark.parametrize("how", ["loader", "returns None", "stand-in"])
def test_under_fsdp2_a_rank_without_a_loss_makes_all_ranks_drop_that_batch(how, callback):
    def run(rank):
        class Declining(Regressor):
            def training_step(self, batch, batch_idx):
                if rank and batch_idx == 1:
                    return None if how == "returns None" else torch.zeros((), requires_grad=True)
                return self.loss(batch)

        model, data = Declining(), list(DATA[rank])
        if rank and how == "loader":
            data[1] = None
        trainer = fit(model, data, callback(), accumulate_grad_batches=2, **parallel("fsdp2", model))
        assert trainer.callback_metrics["grad/dropped_batches"] == 2
        return weights(model)

    assert_all_learned(on_ranks(2, run), [STEPS[0], STEPS[2] + STEPS[3]])


def test_under_fsdp2_all_ranks_stop_at_the_cap_and_at_another_error_and_nothing_stays_behind():
    def run(rank):
        model = Regressor()
        short_at(model, dict.fromkeys(range(9), "backward") if rank else {})
        with pytest.raises(RuntimeError, match=r"max_consecutive=3.*rank 1"):
            fit(model, regression(9), OOMSplit(3), **parallel("fsdp2", model))
        threads = threading.active_count()

        model = Regressor()
        model.middle.register_forward_hook(lambda *_: {}["typo"] if rank else None)
        with pytest.raises(KeyError if rank else RuntimeError, match="typo"):
            fit(model, regression(9), OOMSplit(), **parallel("fsdp2", model))
        assert "BackendSelect" not in torch._C._dispatch_dump("c10d::allreduce_")
        return threading.active_count() - threads

    assert on_ranks(2, run) == [0, 0]


@pytest.mark.parametrize("kind", [None, "ddp", "fsdp2"])
@pytest.mark.parametrize("fits", [2, 0])
def test_a_message_of_cudnn_is_tried_in_halves_and_raised_as_it_was_if_one_row_fails(fits, kind):
    error = RuntimeError("GET was unable to find an engine to execute this computation")

    def run(rank):
        def fail(module, inputs):
            if rank == 0 and len(inputs[0]) > fits:
                raise error

        model = Regressor()
        model.middle.register_forward_pre_hook(fail)
        try:
            fit(model, DATA[rank], OOMSplit(), **(parallel(kind, model) if kind else {}))
        except RuntimeError as raised:
            return raised is error if rank == 0 else "unable to find an engine" in str(raised)
        return weights(model)

    found = on_ranks(2, run) if kind else [run(0)]
    if fits:
        assert_all_learned(found, STEPS if kind else [[batch] for batch in DATA[0]])
    else:
        assert all(each is True for each in found)


@pytest.mark.parametrize("kind", [None, "ddp", "fsdp2"])
@pytest.mark.parametrize("enough", [2, 9])
def test_remedies_come_before_a_split(enough, kind):
    def run(rank):
        used = []

        class WithRemedy(OOMSplit):
            def _request(self, plan, trainer):
                return replace(
                    super()._request(plan, trainer), remedies=(lambda: len(used) < 3 and not used.append(1),)
                )

        model = Regressor()
        Shortage(model, model.first, lambda i, n: rank == 0 and i == 1 and n > 4 and len(used) < enough and "backward")
        trainer = fit(
            model, DATA[rank], WithRemedy(), accumulate_grad_batches=2, **(parallel(kind, model) if kind else {})
        )
        assert len(used) == (0 if rank and kind == "ddp" else min(enough, 3))
        assert trainer.callback_metrics["grad/oom_events"] == 1
        assert bool(trainer.callback_metrics["grad/split_batches"]) == (enough > 3)
        return weights(model)

    assert_all_learned(on_ranks(2, run) if kind else [run(0)], windows_of(DATA if kind else DATA[:1], 2))
