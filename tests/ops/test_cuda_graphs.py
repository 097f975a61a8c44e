"""A stand-in on the CPU for a function compiled with `mode="reduce-overhead"`."""

import sys
from types import ModuleType

import pytest
import torch

import lightning_gradkit as kit
from tests.helpers import (
    Given,
    MemoryLogger,
    Regressor,
    assert_same_training,
    fit,
    out_of_memory,
    plain_torch,
    regression,
)
from tests.ranks import all_weights, on_ranks, parallel


class Replayed(torch.autograd.Function):
    """Every run writes its loss, its output and its gradient into the same memory."""

    memory = torch.zeros(64)

    @staticmethod
    def forward(ctx, weight, batch):
        ctx.batch, memory = batch, Replayed.memory.data.fill_(torch.nan)
        return memory[0].copy_((weight * batch).mean()).data, memory[2 : 2 + len(batch)].copy_(batch[:, 0]).data

    @staticmethod
    def backward(ctx, gradient, _):
        return Replayed.memory.data[1:2].copy_(gradient * ctx.batch.mean(dim=0)).data, None


class Graphed(Given):
    def __init__(self, fits):
        super().__init__()
        self.weight.data += 1
        self.fits, self.outputs = fits, []

    def training_step(self, batch):
        if len(batch) > self.fits:
            raise out_of_memory()
        loss, output = Replayed.apply(self.weight, batch)
        self.log("loss", loss)
        return {"loss": loss, "output": output.detach()}

    def on_train_batch_end(self, outputs, *_):
        self.outputs += outputs["output"].tolist()


@pytest.mark.filterwarnings("ignore:Out of memory at")
@pytest.mark.parametrize(("fits", "window"), [(2, 1), (4, 2), (2, 2)])
def test_later_chunks_and_batches_overwrite_nothing(fits, window, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._inductor.cudagraph_trees", ModuleType("stand-in"))
    values, model, logger = torch.arange(4.0 * window), Graphed(fits), MemoryLogger()
    acting = kit.OOMSplit(), kit.GradientGuard(), kit.GradientAccumulation(window, "samples")
    fit(model, list(values.view(window, 4, 1)), *acting, logger=logger)
    assert model.weight.item() == 1 - values.mean()
    assert model.outputs == values.tolist()
    assert logger.values("loss") == [values[-4:].mean()]
    assert logger.values("grad/window_loss") == [values.mean()]


@pytest.mark.parametrize(
    ("kind", "options"), [("ddp", {}), ("fsdp1", {}), ("fsdp1", {"use_orig_params": False}), ("fsdp2", {})]
)
def test_ranks_accumulate_in_a_process_that_has_graphs(kind, options, monkeypatch):
    def run(rank):
        model = Regressor()
        return all_weights(fit(model, data[rank], kit.GradientAccumulation(3), **parallel(kind, model, **options)))

    monkeypatch.setitem(sys.modules, "torch._inductor.cudagraph_trees", ModuleType("stand-in"))
    data = [regression(6, seed=rank) for rank in range(2)]
    windows = [[*data[0][start : start + 3], *data[1][start : start + 3]] for start in (0, 3)]
    for found in on_ranks(2, run):
        assert_same_training(found, plain_torch(Regressor(), windows), Regressor())
