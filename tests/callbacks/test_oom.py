import logging
from collections import Counter

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import powerSGD_hook

from lightning_gradkit import GradientAccumulation, GradKitPrecision, OOMSkip, OOMSplit
from tests.helpers import (
    Applied,
    Given,
    Regressor,
    Tagger,
    adamw,
    assert_same_training,
    fit,
    in_windows,
    out_of_memory,
    pack_warnings,
    plain_torch,
    regression,
    rows,
    sgd,
    short_at,
    stock_fp16,
    token_batches,
    weights,
)
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.filterwarnings("ignore:Out of memory at step")


class Raising(Given):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def training_step(self, batch, batch_idx):
        if batch_idx == 1:
            raise self.error
        return self.loss(batch)


@pytest.mark.parametrize(
    "error",
    [
        out_of_memory(),
        MemoryError(),
        RuntimeError("HIP out of memory. Tried to allocate 20.00 MiB"),
        RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GB)"),
        RuntimeError("XPU out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA failed with error out of memory"),
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear"),
        RuntimeError("Unable to find a valid cuDNN algorithm to run convolution"),
        RuntimeError("FIND was unable to find an engine to execute this computation"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("[enforce fail at alloc_cpu.cpp] DefaultCPUAllocator: can't allocate memory: you tried"),
    ],
    ids=str,
)
def test_every_kind_of_allocation_failure_is_recognised(error):
    applied = Applied()
    fit(Raising(error), rows(1, 2, 3), OOMSkip(), applied)
    assert applied.values == [1, 3]


@pytest.mark.parametrize(
    "error", [RuntimeError("CUDA error: an illegal memory access"), ValueError("out of memory"), KeyError("x")], ids=str
)
def test_other_errors_pass_through_unchanged(error):
    with pytest.raises(type(error)) as raised:
        fit(Raising(error), rows(1, 2, 3), OOMSplit())
    assert raised.value is error


def test_a_failure_in_the_optimizer_is_fatal_and_explained():
    class Hungry(torch.optim.SGD):
        def step(self, closure):
            closure()
            raise out_of_memory()

    with pytest.raises(RuntimeError, match="inside the optimizer step") as raised:
        fit(Given().using(Hungry), rows(1), OOMSplit())
    assert isinstance(raised.value.__cause__, torch.cuda.OutOfMemoryError)


@pytest.mark.parametrize("own_accumulation", [False, True])
@pytest.mark.parametrize(
    ("plan", "kept"),
    [
        ({1: "forward"}, [[0, 2], [3, 4, 5]]),
        ({0: "forward", 5: "forward"}, [[1, 2], [3, 4]]),
        ({1: "backward"}, [[2], [3, 4, 5]]),
        ({2: "backward"}, [[3, 4, 5]]),
        (dict.fromkeys([3, 4, 5], "forward"), [[0, 1, 2]]),
    ],
)
def test_skip_applies_the_exact_mean_of_whole_micro_batches(plan, kept, own_accumulation):
    batches, model = regression(6), Regressor().using(sgd(), scheduled=False)
    short_at(model, plan)
    if own_accumulation:
        trainer = fit(model, batches, OOMSkip(), accumulate_grad_batches=3)
    else:
        trainer = fit(model, batches, OOMSkip(), GradientAccumulation(3))
    wanted = plain_torch(Regressor(), [[batches[i] for i in window] for window in kept])
    assert_same_training(weights(model), wanted, Regressor())
    assert trainer.callback_metrics["grad/dropped_samples"] == 8 * (6 - sum(map(len, kept)))
    assert trainer.callback_metrics["grad/skipped_steps"] == 2 - len(kept)


def test_a_backward_failure_before_any_gradient_spares_the_window():
    batches, model = regression(3), Regressor()
    short_at(model, {2: "backward"}, layer=model.last)
    fit(model, batches, OOMSkip(), GradientAccumulation(3))
    assert_same_training(weights(model), plain_torch(Regressor(), [batches[:2]]), Regressor())


@pytest.mark.parametrize("plugin", [list, lambda: stock_fp16(256.0), lambda: GradKitPrecision(init_scale=256)])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_dropped_batch_is_as_if_absent(phase, plugin):
    batches = regression(4)
    model, wanted = (Regressor(norm=True).using(adamw(), scheduled=True) for _ in range(2))
    short_at(model, {0: phase, 2: phase}, layer=model.middle)
    fit(model, batches, OOMSkip(), plugins=plugin())
    fit(wanted, batches[1::2], plugins=plugin())
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("callback", [OOMSkip, OOMSplit])
def test_healthy_runs_are_bit_identical_to_stock(callback):
    model, stock = Regressor(norm=True), Regressor(norm=True)
    fit(model, regression(6), callback(), accumulate_grad_batches=3)
    fit(stock, regression(6), accumulate_grad_batches=3)
    assert torch.equal(weights(model), weights(stock))


def test_events_are_logged_without_flooding_and_capped(caplog):
    model = Regressor()
    short_at(model, dict.fromkeys(range(1, 50), "backward"))
    caplog.set_level(logging.INFO, "lightning_gradkit")
    with pack_warnings() as texts, pytest.raises(RuntimeError, match="max_consecutive=20") as raised:
        fit(model, regression(50), OOMSkip(20))
    assert isinstance(raised.value.__cause__, torch.cuda.OutOfMemoryError)
    assert len([record for record in caplog.records if record.name == "lightning_gradkit"]) == 20
    assert len(texts) == 5
    assert "step 1 (batch 1) on rank 0, in backward, with batch[0] (8, 4), batch[1] (8, 2)" in texts[0]


def test_a_run_that_loses_every_window_is_stopped():
    model = Regressor()
    short_at(model, dict.fromkeys(range(1, 20, 2), "backward"))
    with pytest.raises(RuntimeError, match="max_consecutive=3"):
        fit(model, regression(20), OOMSkip(3), GradientAccumulation(2))


class TwoPlayers(pl.LightningModule):
    def __init__(self, in_closure=False):
        super().__init__()
        self.automatic_optimization, self.in_closure = False, in_closure
        self.players = nn.ModuleList([Regressor(), Regressor(seed=1)])
        self.steps = Counter()

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(player.parameters(), lr=0.1) for player in self.players]
        for index, optimizer in enumerate(optimizers):
            optimizer.register_step_post_hook(lambda *_, index=index: self.steps.update([index]))
        return optimizers

    def training_step(self, batch):
        for player, optimizer in zip(self.players, self.optimizers(), strict=True):
            self.toggle_optimizer(optimizer)
            if self.in_closure:
                optimizer.step(lambda player=player: self.manual_backward(player.loss(batch)))
            else:
                self.manual_backward(player.loss(batch))
                optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)


@pytest.mark.parametrize("in_closure", [False, True])
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("callback", [OOMSkip, OOMSplit])
def test_manual_optimisation_skips_the_rest_of_the_batch(callback, phase, in_closure):
    batches, model = regression(3), TwoPlayers(in_closure)
    short_at(model, {1: phase}, layer=model.players[1].first)
    fit(model, batches, callback(), profiler="simple")
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert model.steps == {0: 3, 1: 2}
    for seed, seen in enumerate([batches, batches[::2]]):
        start = Regressor(seed=seed)
        assert_same_training(weights(model.players[seed]), plain_torch(start, in_windows(seen, 1)), start)


def test_what_cannot_be_recovered_is_refused():
    with pytest.raises(ValueError, match="takes one OOMSplit"):
        fit(Given(), rows(1), OOMSplit(), OOMSplit())
    with pytest.raises(ValueError, match="`loss_reduction='sum'`"):
        fit(Given(), rows(1), OOMSplit(loss_reduction="sum"), GradientAccumulation(2))
    private = type("PerSample", (torch.optim.SGD,), {"grad_samples": ()})
    with pytest.raises(ValueError, match="Opacus"):
        fit(Given().using(lambda parameters: private(parameters, 0.1)), rows(1), OOMSkip())

    def run(rank):
        cases = [
            (Tagger(), {"strategy": DDPStrategy(static_graph=True), "devices": 2}, "static_graph"),
            (TwoPlayers(), parallel("ddp", ddp_comm_hook=powerSGD_hook), "PowerSGD"),
        ]
        for model, options, reason in cases:
            with pytest.raises(ValueError, match=reason):
                fit(model, token_batches([4]), OOMSplit(), **options)
        return len(cases)

    assert on_ranks(2, run) == [2, 2]
