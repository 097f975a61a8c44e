import copy
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional as F

import lightning_gradkit as kit
from tests.helpers import (
    Module,
    Shortage,
    assert_same_training,
    fit,
    in_windows,
    pack_warnings,
    plain_torch,
    regression,
    weights,
)
from tests.ranks import all_weights, on_ranks, parallel


class Encoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(width, 8), nn.Identity(), nn.Linear(8, 3)

    def forward(self, x, *, gain=1.0):
        return {"vector": gain * self.last(self.middle(self.first(x)).tanh())}


class Contrastive(Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.left, self.right = Encoder(4), Encoder(2)

    def loss(self, batch, gather=lambda vectors: vectors):
        left, right = gather(self.left(batch[0], gain=2.0)["vector"]), gather(self.right(x=batch[1])["vector"])
        return F.cross_entropy(left @ right.T, torch.arange(len(left)))

    def training_step(self, batch):
        return self.loss(batch, lambda vectors: self.all_gather(vectors, sync_grads=True).reshape(-1, 3))


def chunked(chunks=4):
    return kit.ChunkedForward(["left", "right"], chunks)


def note_rows_with_a_graph(layer, sizes):
    layer.register_forward_hook(lambda _, __, output: sizes.append(len(output)) if output.requires_grad else None)


@pytest.mark.parametrize("chunks", [1, 3, 50])
def test_a_contrastive_loss_is_exact(chunks):
    batches, model, sizes = regression(0, [10, 7]), Contrastive(), []
    note_rows_with_a_graph(model.left.first, sizes)
    fit(model, batches, chunked(chunks))
    assert max(sizes) == -(-10 // chunks)
    assert_same_training(weights(model), plain_torch(Contrastive(), in_windows(batches, 1)), Contrastive())
    assert "forward" not in vars(model.left)


@pytest.mark.parametrize(
    "generator",
    [random, np.random, torch.Generator(), random.Random(0), np.random.default_rng(0), np.random.RandomState(0)],
)
def test_draws_from_any_generator_are_the_same_in_backward(generator):
    def scaled(module, inputs, output):
        gains.append(
            float(torch.rand((), generator=generator)) if type(generator) is torch.Generator else generator.random()
        )
        return gains[-1] * output

    model, wanted, (batch,), gains = Contrastive(), Contrastive(), regression(1), []
    model.left.generator = generator
    model.left.middle.register_forward_hook(scaled)
    fit(model, [batch], chunked(2))
    by_row = torch.tensor(gains[:2]).repeat_interleave(torch.tensor([5, 3]))[:, None]
    wanted.left.middle.register_forward_hook(lambda _, __, output: by_row * output)
    assert_same_training(weights(model), plain_torch(wanted, [[batch]]), Contrastive())


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("whole", [True, False])
def test_a_compiled_model_is_chunked_too(whole):
    def backend(graph, _):
        return lambda *inputs: sizes.extend(len(each) for each in inputs if each.shape[1:] == (4,)) or graph(*inputs)

    batches, model, sizes = regression(2, 10), Contrastive(), []
    torch.compiler.reset()
    if whole:
        note_rows_with_a_graph(model.left.first, sizes)
    model.left = torch.compile(model.left, backend=backend, dynamic=False)
    fit(torch.compile(model, backend="aot_eager") if whole else model, batches, chunked(2))
    assert set(sizes) == ({6, 4} if whole else {6, 4, 8})  # the chunks, and in a graph the first layer's weight
    assert_same_training(weights(model), plain_torch(Contrastive(), in_windows(batches, 1)), Contrastive())


@pytest.mark.parametrize("way", ["checkpointed", "in place"])
def test_other_ways_to_compile_the_submodule(way):
    batches, model, counter = regression(2, 8), Contrastive(), CompileCounter()
    torch.compiler.reset()
    if way == "in place":
        model.left.compile(backend=counter, fullgraph=True)
    else:
        model.left = torch.compile(checkpoint_wrapper(model.left), backend=counter, fullgraph=True)
    with pack_warnings() as said:
        fit(model, batches, chunked(2))
    assert ["runs `left` uncompiled" in text for text in said] == [True] * (way == "in place")
    assert bool(counter.frame_count) == (way == "checkpointed")
    assert_same_training(weights(model), plain_torch(Contrastive(), in_windows(batches, 1)), Contrastive())


@pytest.mark.parametrize("wrap", [lambda module: module, checkpoint_wrapper])
@pytest.mark.parametrize("is_inside", [True, False])
def test_a_hook_on_a_compiled_submodule_sees_the_whole_batch(wrap, is_inside):
    batches, model, sizes = regression(2, 8), Contrastive(), []
    torch.compiler.reset()
    inner = model.left
    model.left = torch.compile(wrap(inner), backend="eager")
    (inner if is_inside else model.left).register_forward_hook(lambda *given: sizes.append(len(given[2]["vector"])))
    with pack_warnings() as said:
        fit(model, batches, chunked(2))
    assert (set(sizes), ["runs `left` uncompiled" in text for text in said]) == ({8}, [True] * is_inside)
    assert_same_training(weights(model), plain_torch(Contrastive(), in_windows(batches, 1)), Contrastive())


def test_dropout_keeps_its_masks_for_backward():
    model, (batch,) = Contrastive(), regression(1)
    model.left.middle = nn.Dropout()
    masks, wanted = [], copy.deepcopy(model)
    model.left.middle.register_forward_hook(lambda module, inputs, output: masks.append(output != 0))
    fit(model, [batch], chunked(2))
    wanted.left.middle = nn.Identity()
    wanted.left.middle.register_forward_hook(lambda module, inputs, output: 2 * output * torch.cat(masks[:2]))
    assert_same_training(weights(model), plain_torch(wanted, [[batch]]), wanted)


@pytest.mark.filterwarnings("ignore:torch.distributed.nn.functional.all_gather is deprecated")
@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2"])
def test_it_is_exact_with_all_gather(kind):
    data = [regression(3, seed=rank) for rank in range(2)]

    def run(rank):
        model = Contrastive()
        return all_weights(fit(model, data[rank], chunked(), **parallel(kind, model)))

    wanted = plain_torch(Contrastive(), [list(pair) for pair in zip(*data, strict=True)])
    for found in on_ranks(2, run):
        assert_same_training(found, wanted, Contrastive())


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_oom_split_raises_the_chunks_before_it_splits(phase):
    batches, model = regression(3, 16), Contrastive()
    Shortage(model, model.left.first, lambda index, size: size > 2 and phase)
    with pytest.warns(kit.GradKitWarning, match="Out of memory"):
        trainer = fit(model, batches, chunked(2), kit.OOMSplit())
    assert trainer.callback_metrics["grad/split_batches"] == 0
    assert_same_training(weights(model), plain_torch(Contrastive(), in_windows(batches, 1)), Contrastive())


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ("lefft", "`lefft`, which the model does not have. Did you mean 'left'"),
        ("right", "right.middle uses batch statistics"),
        (["left", "left.first"], "which holds it"),
        ([], "`modules` must be a list"),
    ],
)
def test_what_cannot_be_chunked_is_named_at_the_start(modules, message):
    model = Contrastive()
    model.right.middle = nn.BatchNorm1d(8)
    with pytest.raises(ValueError, match=message):
        fit(model, regression(1), kit.ChunkedForward(modules, 2))
    assert model.global_step == 0


@pytest.mark.parametrize(("layers", "rows", "chunks"), [(1, 8, 8), (2, 8, 4), (1, 2, 2), (2, 10, 4), (4, 8, 2)])
def test_rows_in_dimension_1_are_joined_there_whatever_the_size_of_a_chunk(layers, rows, chunks):
    class Recurrent(Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.encoder = nn.LSTM(4, 2, layers, batch_first=True).double()

        def loss(self, batch):
            _, (hidden, _) = self.encoder(batch[0])
            return F.mse_loss(hidden[-1], batch[1])

    batches, model = [(torch.randn(rows, 5, 4).double(), torch.randn(rows, 2).double()) for _ in range(2)], Recurrent()
    fit(model, batches, kit.ChunkedForward("encoder", chunks))
    assert_same_training(weights(model), plain_torch(Recurrent(), in_windows(batches, 1)), Recurrent())


def test_batch_norm_that_is_unfrozen_later_gets_the_whole_batch():
    class Thawing(Contrastive):
        def __init__(self):
            super().__init__()
            self.left.middle = nn.BatchNorm1d(8).eval()

        def on_train_epoch_start(self):
            self.left.middle.train(self.current_epoch > 0)

    model, plain, batches = Thawing(), Thawing(), regression(2, 16)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Found 1 module.* in eval mode")
        with pytest.warns(kit.GradKitWarning, match="whole batch while left.middle uses batch statistics"):
            fit(model, batches, chunked(), max_epochs=2)
        fit(plain, batches, max_epochs=2)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_key_value_cache_is_refused():
    class Cache:
        pass

    class Caching(Contrastive):
        def training_step(self, batch):
            return self.left(batch[0], gain=Cache())

    with pytest.raises(ValueError, match="use_cache=False"):
        fit(Caching(), regression(1), chunked())
