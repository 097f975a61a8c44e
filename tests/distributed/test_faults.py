"""Seeded random failures under each way of training on several ranks, against plain torch in float64.

A failure strikes any operator of a pass, on any rank or on several. With `SOAK=n`, the cases on 2 and 3 ranks
inject at least n failures, in many small cases that pytest-xdist can spread over its workers.
"""

import math
import os
import random
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.nn import functional as with_gradients
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from lightning_gradkit import GradientAccumulation, OOMSkip, OOMSplit
from tests.distributed.faults import FailAt
from tests.helpers import VOCABULARY, Module, fit, in_windows, joined, relative_error, token_batches, weights
from tests.ranks import TIMEOUT, all_weights, on_ranks, parallel

# Some runs split single rows without a label.
pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed.nn.functional.all_reduce is deprecated",
    "ignore:Out of memory at step",
    "ignore:OOMSplit can't tell",
)

SOAK = int(os.environ.get("SOAK", "0"))
FAILURES_A_CASE = 25 if SOAK else 6
BATCHES, LR = 6, 0.3


class SharedStatistics(nn.SyncBatchNorm):
    """torch's SyncBatchNorm needs a GPU. This one makes the same exchanges, in forward and in backward."""

    def forward(self, x):
        rows = x.flatten(0, -2)
        sums = torch.cat([rows.sum(0), rows.square().sum(0), rows.new_tensor([len(rows)])])
        first, second, count = (with_gradients.all_reduce(sums) if self.shared else sums).split(self.num_features)
        mean = first / count
        self.running_mean.lerp_(mean.detach(), 0.1)
        return (x - mean) * (second / count - mean.square() + self.eps).rsqrt() * self.weight + self.bias


class Network(Module):
    """Its loss is the mean over labels. `extra` adds something that makes ranks wait for each other."""

    def __init__(self, extra=None, recomputes=False, shared=True):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.up, self.down = nn.Embedding(VOCABULARY, 5), nn.Linear(5, 6), nn.Linear(6, 5)
        self.norm = SharedStatistics(5) if extra == "norm" else nn.Identity()
        self.head = nn.Linear(5, VOCABULARY)
        self.unused = nn.Parameter(torch.ones(2)) if extra == "unused" else None
        self.extra, self.recomputes, self.norm.shared = extra, recomputes, shared
        self.double()

    def block(self, hidden):
        return self.down(torch.tanh(self.up(hidden)))

    def forward(self, tokens):
        hidden = self.embed(tokens)
        hidden = checkpoint(self.block, hidden, use_reentrant=False) if self.recomputes else self.block(hidden)
        if self.extra in ("gather", "unused") and self.norm.shared:
            # Each rank's gradient travels through the collective, though no rank uses another's values.
            hidden = hidden + 0 * self.all_gather(hidden.sum(), sync_grads=True).sum()
        return self.head(torch.tanh(self.norm(hidden)))

    def loss(self, batch):
        return F.cross_entropy(self(batch["tokens"]).flatten(0, 1), batch["labels"].flatten())


class Faulty(Network):
    """Fails in the passes that `rng` picks, and notes the batches that count."""

    shard = None

    def arm(self, rng, chance, least_rows):
        self.rng, self.chance, self.least_rows = rng, chance, least_rows
        self.fault, self.failures, self.counted, self.most_operators = None, 0, [], None

    def configure_model(self):
        if self.shard is not None:
            self.shard()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LR)

    @contextmanager
    def striking(self):
        fault = self.fault
        had_fired = fault is not None and fault.fired
        try:
            with fault or nullcontext():
                yield
        finally:
            self.failures += fault is not None and fault.fired and not had_fired

    def training_step(self, batch, batch_idx):
        if self.fault is not None and not self.fault.fired:
            self.most_operators = max(self.fault.count, 40)
        strikes = self.rng.random() < self.chance and len(batch["tokens"]) >= self.least_rows
        number = self.rng.randint(1, self.most_operators or 150) if strikes else None
        self.fault = number and FailAt(number)
        with self.striking():
            loss = self.loss(batch)
        self.log("loss", loss, sync_dist=True, on_step=True, on_epoch=True, batch_size=len(batch["tokens"]))
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        self.counted.append(batch_idx)
        return None

    def backward(self, loss, *args, **kwargs):
        with self.striking():
            loss.backward()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if outputs:
            self.counted.append(batch_idx)


def shard_fully(model, mesh=None, **options):
    mesh = mesh or model.device_mesh["data_parallel"]
    for layer in (model.embed, model.up, model.down, model.head):
        fully_shard(layer, mesh=mesh, **options)


def shard_hybrid(model):
    shard_fully(model, init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards")))


def split_layers(model):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(model, model.device_mesh["tensor_parallel"], plan)


def split_and_shard(model):
    split_layers(model)
    shard_fully(model)


@dataclass
class Setup:
    """`copies` is how many ranks work on each batch; 0 stands for all."""

    kind: str
    shard: Callable | None = None
    extra: str | None = None
    options: dict = field(default_factory=dict)
    sizes: tuple = (2, 3)
    copies: int = 1
    manual: bool = False

    def trainer_options(self, size, copies):
        if self.kind != "mesh":
            return parallel(self.kind, size=size, **self.options)
        strategy = ModelParallelStrategy(size // copies, copies, timeout=TIMEOUT)
        return {"strategy": strategy, "devices": size}


TINY_BUCKETS = {"bucket_cap_mb": 1e-5}
SETUPS = {
    "fsdp2": Setup("mesh", shard_fully),
    "fsdp2 offload": Setup("mesh", partial(shard_fully, offload_policy=CPUOffloadPolicy(pin_memory=False))),
    "fsdp1": Setup("fsdp1", options={"use_orig_params": True}),
    "fsdp1 flat": Setup("fsdp1", options={"use_orig_params": False, "sharding_strategy": "SHARD_GRAD_OP"}),
    "fsdp1 offload": Setup("fsdp1", options={"use_orig_params": True, "cpu_offload": True}),
    "fsdp1 flat offload": Setup("fsdp1", options={"use_orig_params": False, "cpu_offload": True}),
    "fsdp2 hybrid": Setup("mesh", shard_hybrid, sizes=(4,)),
    "tensor parallel": Setup("mesh", split_layers, copies=0),
    "fsdp2 and tensor parallel": Setup("mesh", split_and_shard, sizes=(4,), copies=2),
    "ddp all_gather": Setup("ddp", extra="gather", options={"gradient_as_bucket_view": True, **TINY_BUCKETS}),
    "ddp unused": Setup("ddp", extra="unused", options={"find_unused_parameters": True}),
    "ddp sync norm": Setup("ddp", extra="norm", options=TINY_BUCKETS),
    "manual ddp": Setup("ddp", extra="gather", options=TINY_BUCKETS, manual=True),
    "manual fsdp2": Setup("mesh", shard_fully, manual=True),
}


def plain_training(extra, windows, by_tokens):
    """Without `by_tokens` each batch weighs the same, as under stock DDP."""
    model = Network(extra, shared=False)
    optimizer = torch.optim.SGD(model.parameters(), LR)
    for window in filter(None, windows):
        optimizer.zero_grad()
        for batches in window:
            logits = model(joined(batches)["tokens"]).split([len(batch["tokens"]) for batch in batches])
            losses = [
                F.cross_entropy(x.flatten(0, 1), b["labels"].flatten()) for x, b in zip(logits, batches, strict=True)
            ]
            sum(weight_of(batch, by_tokens) * loss for batch, loss in zip(batches, losses, strict=True)).backward()
        total = sum(weight_of(batch, by_tokens) for batches in window for batch in batches)
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad /= total
        optimizer.step()
    return weights(model)


def weight_of(batch, by_tokens):
    return int((batch["labels"] != -100).sum()) if by_tokens else 1


def one_run(setup, rank, size, seed):
    """Train with failures, compare, and return how many there were on all ranks."""
    rng, copies = random.Random(seed), setup.copies or size
    window, by_tokens, recomputes = rng.choice([1, 2, 3]), rng.random() < 0.5 or setup.manual, rng.random() < 0.3
    # Statistics of the batch change with a split, so that there only a drop has a known answer.
    splits = rng.random() < 0.7 and setup.extra != "norm" and not setup.manual
    # With few rows, a rank runs out of parts before its peers do.
    rows = [[rng.choice([1, 2, 3, 4, 7, 8]) for _ in range(BATCHES)] for _ in range(size // copies)]
    data = [[token_batches([rng.randint(1, 3 * n)], rng.randrange(999), n, 3)[0] for n in each] for each in rows]

    model = Faulty(setup.extra, recomputes)
    model.automatic_optimization, model.shard = not setup.manual, setup.shard and (lambda: setup.shard(model))
    model.arm(random.Random(f"{seed} {rank}"), (0.8 if splits else 0.5) / size, rng.choice([1, 2, 2]) if splits else 1)
    callbacks, options = [(OOMSplit if splits else OOMSkip)(99)], setup.trainer_options(size, copies)
    if by_tokens:
        callbacks.append(GradientAccumulation(window))
    else:
        options["accumulate_grad_batches"] = window
    trainer = fit(model, data[rank // copies], *callbacks, **options)

    everyone = [None] * size
    dist.all_gather_object(everyone, (model.counted, model.failures))
    counted = [each for each, _ in everyone]
    assert all(each == counted[0] for each in counted), (seed, counted)
    if splits and model.least_rows > 1:
        assert counted == [list(range(BATCHES))] * size, (seed, counted)
    assert trainer.callback_metrics.get("grad/dropped_batches", 0) == size * BATCHES - sum(map(len, counted)), seed
    # A manual window counts calls of `step`, and an automatic one batches.
    indices = counted[0] if setup.manual else range(BATCHES)
    kept = [[each[i] for r, each in enumerate(data) if i in counted[r * copies]] for i in indices]
    wanted = plain_training(setup.extra, [list(filter(None, each)) for each in in_windows(kept, window)], by_tokens)
    if any(counted):
        error = relative_error(all_weights(trainer), wanted, weights(Network(setup.extra)))
        # Lightning's FSDP1 casts the model to fp32.
        assert error < (2e-5 if setup.kind == "fsdp1" else 1e-9), f"seed {seed}: the updates differ by {error:.2e}"
    return sum(failures for _, failures in everyone)


CASES = math.ceil(SOAK / FAILURES_A_CASE / sum(max(each.sizes) <= 3 for each in SETUPS.values())) or 1


@pytest.mark.parametrize("case", range(CASES))
@pytest.mark.parametrize("name", SETUPS)
def test_random_failures_give_the_exact_gradient_of_the_batches_that_count(name, case, record_property, monkeypatch):
    # DDP turns SyncBatchNorm away on a CPU.
    monkeypatch.setattr(DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None)
    setup = SETUPS[name]
    size = setup.sizes[(case + len(name)) % len(setup.sizes)]

    def run(rank):
        failures = runs = 0
        while failures < FAILURES_A_CASE:
            failures += one_run(setup, rank, size, f"{name} {case} {runs}")
            runs += 1
        return failures

    record_property("failures", on_ranks(size, run)[0])
