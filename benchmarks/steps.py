"""Whole training steps against stock Lightning.

The two runs live in processes of their own and take turns, a step at a time, so that a drifting
machine slows both alike. Each turn covers the whole loop, logging included.
"""

import os
import statistics
import tempfile
import time

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F

import lightning_gradkit as kit
from benchmarks.common import CONTEXT, DEVICE, make_trainer, row, start, table, wait_for_device

WARMUP = 5


class Transformer(pl.LightningModule):
    def __init__(self, width=256, layers=4, heads=4):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(256, width), nn.Linear(width, 256)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, batch_first=True, norm_first=True)
                for _ in range(layers)
            )
        )

    def training_step(self, batch):
        logits = self.head(self.layers(self.embed(batch["tokens"])))
        loss = F.cross_entropy(logits.float().flatten(0, 1), batch["labels"].flatten())
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


def tiny():
    return Transformer(width=4, layers=0)


def batches(count, samples=16, length=24):
    generator = torch.Generator().manual_seed(int(os.environ.get("LOCAL_RANK", 0)))
    for _ in range(count):
        tokens, labels = torch.randint(256, (2, samples, length), generator=generator)
        labels[torch.rand(samples, length, generator=generator) < 0.2] = -100
        yield {"tokens": tokens, "labels": labels}


def pack(window=1, kit=kit):
    return [
        kit.GradientHistogramLogger(),
        kit.GradientStatsLogger(),
        kit.GradientGuard(),
        kit.GradientNormClipping(1.0),
        kit.OOMSplit(),
        kit.GradientAccumulation(window, "tokens"),
    ]


class Turns(pl.Callback):
    def __init__(self, pipe, first, batches_per_turn):
        self.pipe, self.first, self.batches_per_turn = pipe, first, batches_per_turn
        self.seconds, self.began = [], None

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx % self.batches_per_turn:
            return
        if self.began is not None:
            wait_for_device()
            self.seconds.append(time.perf_counter() - self.began)
        if self.began is not None or not self.first:
            self.pipe.send(None)
        self.pipe.recv()
        time.sleep(0.003)  # the other run's idle threads spin for a moment
        trainer.strategy.barrier()
        self.began = time.perf_counter()

    def on_train_end(self, trainer, module):
        self.pipe.send(None)


def _run(make_options, case, pipe, first, rank, folder):
    options = make_options()
    if case["ranks"] > 1:
        torch.set_num_threads(1)
        os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=case["ranks"], rank=rank)
        options = {"strategy": "ddp", "devices": case["ranks"], **options}
    turns = Turns(pipe, first, case["batches"])
    data = list(batches((case["turns"] + WARMUP + 1) * case["batches"], *case["shape"]))
    trainer = make_trainer([turns, *options.pop("callbacks", [])], logger=TensorBoardLogger(folder), **options)
    trainer.fit(case["model"](), torch.utils.data.DataLoader(data, batch_size=None))
    return sum(turns.seconds[WARMUP:]) / case["turns"]


def race(stock, ours, repeats=12, **case):
    """The seconds of a turn, for stock and for ours, in each of several pairs of fresh runs."""
    case = {"model": Transformer, "batches": 1, "turns": 50, "ranks": 1, "shape": (), **case}
    results = []
    for repeat in range(repeats):
        pipes = [CONTEXT.Pipe() for _ in range(case["ranks"])]
        with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
            waiting = [
                [
                    start(_run, make, case, pair[side], side == repeat % 2, rank, folder)
                    for rank, pair in enumerate(pipes)
                ]
                for side, (make, folder) in enumerate([(stock, one), (ours, other)])
            ]
            results.append([max(result() for result in side) for side in waiting])
    return results


def report(name, results):
    """Two fresh runs of the same code can differ by several percent, so one pair says little."""
    costs = [100 * (ours / stock - 1) for stock, ours in results]
    error = statistics.stdev(costs) / len(costs) ** 0.5
    step = 1000 * statistics.median(stock for stock, _ in results)
    row(name, f"{step:.0f} ms", f"{statistics.mean(costs):+.1f}% ± {error:.1f}")


def stock_fp16():
    return {"plugins": MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE))}


def clipped():
    return {"gradient_clip_val": 1.0}


def whole_pack():
    return {"callbacks": pack()}


def steps():
    table("Cost of a training step", "Case", "Stock step", "Extra time")
    report("Stock against itself", race(dict, dict))
    # 100 steps hold one histogram step.
    report("The pack, against stock with clipping", race(clipped, whole_pack, turns=100))
    report("The same under 2-rank DDP", race(clipped, whole_pack, repeats=6, ranks=2, turns=100))
    accumulation = lambda: {"callbacks": [kit.GradientAccumulation(4, "tokens")]}  # noqa: E731
    report(
        "`GradientAccumulation(4, 'tokens')`",
        race(lambda: {"accumulate_grad_batches": 4}, accumulation, batches=4, turns=15),
    )
    for callback in (kit.OOMSkip, kit.OOMSplit):
        ours = lambda callback=callback: {"callbacks": [callback()]}  # noqa: E731
        report(f"`{callback.__name__}`", race(dict, ours))
    report("`OOMSplit` under 2-rank DDP", race(dict, ours, ranks=2, turns=30))
    # Many CPUs have no matrix units for half types and are slow at full size, which would flatter the plugin.
    half = {"turns": 40, "shape": (2, 12) if DEVICE == "cpu" else ()}
    report("`GradKitPrecision('16-mixed')`", race(stock_fp16, lambda: {"plugins": kit.GradKitPrecision()}, **half))
    bf16 = lambda: {"plugins": kit.GradKitPrecision("bf16-mixed")}  # noqa: E731
    report("`GradKitPrecision('bf16-mixed')`", race(lambda: {"precision": "bf16-mixed"}, bf16, **half))


def fixed_cost():
    table("Fixed cost on a tiny model", "Case", "Stock step", "Extra time")
    cases = {
        "The pack, against stock with clipping": (clipped, whole_pack),
        "`GradientNormClipping`, against stock with clipping": (
            clipped,
            lambda: {"callbacks": [kit.GradientNormClipping(1)]},
        ),
        "`GradKitPrecision('16-mixed')`": (stock_fp16, lambda: {"plugins": kit.GradKitPrecision(init_scale=1024)}),
    }
    for name, (stock, ours) in cases.items():
        results = race(stock, ours, repeats=3, model=tiny, batches=100, turns=10, shape=(2, 2))
        extra = statistics.median(mine - theirs for theirs, mine in results)
        row(name, f"{10 * statistics.median(theirs for theirs, _ in results):.2f} ms", f"{10 * extra:+.2f} ms")
