import random

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.checkpoint import checkpoint

from lightning_gradkit import GradientAccumulation, GradientGuard, GradKitPrecision, OOMSkip, OOMSplit
from tests.helpers import (
    Regressor,
    Tagger,
    assert_same_training,
    fit,
    out_of_memory,
    plain_torch,
    regression,
    sgd,
    short_at,
    token_batches,
    weights,
)
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")

# So small that each parameter has a bucket of its own, and a failure finds some of them sent.
TINY_BUCKETS = {"bucket_cap_mb": 1e-5}


class Featureful(Tagger):
    def __init__(self, feature=None):
        super().__init__(sparse=feature == "sparse")
        self.feature = feature
        self.register_buffer("passes", torch.zeros(()))
        if feature == "unused":
            self.unused = nn.Parameter(torch.ones(3))
        if feature == "tied":
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        self.passes += 1
        if self.feature not in ("checkpoint", "reentrant"):
            return super().forward(tokens)
        hidden = torch.tanh(self.layers[0](self.embed(tokens)))
        return self.head(torch.tanh(checkpoint(self.layers[1], hidden, use_reentrant=self.feature == "reentrant")))

    def training_step(self, batch):
        self.log("before", 1.0, sync_dist=True)
        loss = self.loss(batch)
        self.log("loss", loss, sync_dist=True, on_epoch=True)
        return loss

    def on_after_backward(self):
        self.log("after", 1.0, sync_dist=True)

    def on_train_start(self):
        if self.feature == "comm_hook":
            self.trainer.strategy.model.register_comm_hook(None, default_hooks.allreduce_hook)


FEATURES = ["plain", "unused", "bucket_view", "comm_hook", "tied", "checkpoint", "reentrant", "sparse", "fp16"]


def options_for(feature, size):
    options = parallel(
        "ddp",
        size=size,
        find_unused_parameters=feature == "unused",
        gradient_as_bucket_view=feature == "bucket_view",
        **TINY_BUCKETS,
    )
    return {**options, **({"plugins": GradKitPrecision(init_scale=256)} if feature == "fp16" else {"precision": 64})}


def optimizer_for(feature):
    # Weight decay would show up a parameter that got zeros where it should have got None.
    return sgd(weight_decay=0.0 if feature == "sparse" else 0.1)


def windows_of(data, size):
    return [[b for batches in data for b in batches[i : i + size]] for i in range(0, len(data[0]), size)]


@pytest.mark.parametrize("feature", FEATURES)
def test_three_ranks_with_random_failures_match_the_run_without(feature):
    rng = random.Random(feature)
    size = rng.choice([1, 2, 3])
    data = [token_batches([rng.randint(1, 30) for _ in range(12)], rank, samples=5, width=8) for rank in range(3)]
    plans = [{i: rng.choice([None, None, "forward", "backward"]) for i in range(12)} for _ in range(3)]
    plans[1].update(dict.fromkeys(range(size), "backward"))

    def run(rank):
        model = Featureful(feature).using(optimizer_for(feature))
        shortage = short_at(model, plans[rank], layer=[model.layers[0], model.layers[0], model.head][rank], fits=2)
        trainer = fit(model, data[rank], OOMSplit(), GradientAccumulation(size, "tokens"), **options_for(feature, 3))
        return weights(model), shortage.failures, trainer.callback_metrics["grad/dropped_samples"]

    found, failures, dropped = zip(*on_ranks(3, run), strict=True)
    assert min(failures) > 0
    assert not any(dropped)
    assert all(torch.equal(found[0], other) for other in found)
    wanted = plain_torch(Featureful(feature), windows_of(data, size), make_optimizer=optimizer_for(feature))
    assert_same_training(found[0], wanted, Featureful(feature), 5e-3 if feature == "fp16" else 1e-10)


@pytest.mark.parametrize("feature", FEATURES)
def test_skip_on_any_rank_applies_the_exact_mean_of_what_is_left(feature):
    data = [token_batches([5, 9, 20, 3, 8, 14, 2, 7, 11, 6, 4, 16], rank, width=6) for rank in range(2)]
    plans = [
        {1: "backward", 2: "forward", 8: "forward", 9: "forward"},
        {3: "forward", 4: "backward", 8: "forward", 9: "forward", 10: "backward", 11: "forward"},
    ]
    # Window 0 is spoiled in its reducing pass, and window 4 is empty.
    kept = [[(0, 3), (1, 2)], [(0, 4), (0, 5), (1, 5)], [(0, 6), (0, 7), (1, 6), (1, 7)], [(0, 10), (0, 11)]]

    def run(rank):
        model = Featureful(feature).using(optimizer_for(feature))
        short_at(model, plans[rank])
        trainer = fit(model, data[rank], OOMSkip(), GradientAccumulation(2, "tokens"), **options_for(feature, 2))
        return weights(model), trainer.callback_metrics

    (first, metrics), (second, _) = on_ranks(2, run)
    windows = [[data[rank][index] for rank, index in window] for window in kept]
    assert torch.equal(first, second)
    wanted = plain_torch(Featureful(feature), windows, make_optimizer=optimizer_for(feature))
    assert_same_training(first, wanted, Featureful(feature), 5e-3 if feature == "fp16" else 1e-10)
    assert metrics["grad/dropped_samples"] == 4 * (24 - 11)
    assert metrics["grad/skipped_out_of_memory"] == 2


@pytest.mark.parametrize("find_unused", [False, True])
@pytest.mark.parametrize("callback", [OOMSkip, OOMSplit])
@pytest.mark.parametrize("at", [0, 2])
def test_a_failure_after_the_last_parameter_drops_that_step_on_all_ranks(at, callback, find_unused):
    class InputGradient(Regressor):
        def __init__(self):
            super().__init__()
            self.entry = nn.Identity()

        def forward(self, x):
            return super().forward(self.entry(x.clone().requires_grad_()).clone())

    data = [regression(5, seed=rank) for rank in range(2)]

    def run(rank):
        model = InputGradient()
        short_at(model, {at: "backward"} if rank else {}, layer=model.entry, fits=4)
        fit(model, data[rank], callback(), **parallel("ddp", find_unused_parameters=find_unused, **TINY_BUCKETS))
        return weights(model)

    first, second = on_ranks(2, run)
    windows = [window for index, window in enumerate(windows_of(data, 1)) if index != at]
    assert torch.equal(first, second)
    assert_same_training(first, plain_torch(Regressor(), windows), Regressor())


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_failure_in_a_parameters_own_hook(register):
    data = [regression(4, seed=rank) for rank in range(2)]

    def run(rank):
        model, calls = Regressor(), iter(range(100))

        def hook(tensor):
            assert tensor is not None
            if next(calls) == 1 and rank:
                raise out_of_memory()

        getattr(model.middle.weight, register)(hook)
        fit(
            model, data[rank], OOMSplit(), GradientGuard(), accumulate_grad_batches=2, **parallel("ddp", **TINY_BUCKETS)
        )
        return weights(model)

    first, second = on_ranks(2, run)
    assert torch.equal(first, second)
    assert_same_training(first, plain_torch(Regressor(), windows_of(data, 2)), Regressor())


def test_all_ranks_stop_together():
    def run(rank):
        model = Regressor()
        short_at(model, dict.fromkeys(range(9), "forward") if rank else {})
        with pytest.raises(RuntimeError, match=r"max_consecutive=3.*rank 1") as raised:
            fit(model, regression(9), OOMSkip(3), **parallel("ddp"))
        return type(raised.value.__cause__)

    assert on_ranks(2, run) == [MemoryError, torch.cuda.OutOfMemoryError]


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_retry_reads_the_buffers_that_ddp_shared(phase):
    class Drifting(Regressor):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.ones(()))

        def forward(self, x):
            return super().forward(x) * self.gain

        def on_train_batch_end(self, *_):
            self.gain += 5 * self.global_rank

    data = [regression(3, seed=rank) for rank in range(2)]

    def run(rank):
        model = Drifting()
        short_at(model, {1: phase} if rank else {}, fits=4)
        fit(model, data[rank], OOMSplit(), **parallel("ddp"))
        return weights(model)

    assert_same_training(on_ranks(2, run)[0], plain_torch(Regressor(), windows_of(data, 1)), Regressor())
