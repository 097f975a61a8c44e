"""The benchmarks of `python -m benchmarks.gpu`, which prints them as rows of its table. On a CPU they are tiny.

Starting CUDA takes seconds, so all of them share one process, and stock and ours alternate whole runs.
"""

import gc
import statistics
import tempfile
import time
from functools import partial

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger

import lightning_gradkit as kit
from benchmarks import gradients
from benchmarks.common import DEVICE, make_trainer, peak, reset_peak, row, wait_for_device
from benchmarks.steps import Transformer, batches, pack

REAL = DEVICE == "cuda"
WARMUP = 5 if REAL else 1
# Width, layers, samples and tokens in a sample. The small model is bound by the host's launches.
SIZES = {"152M": (1024, 12, 32, 512), "3M": (256, 4, 16, 24)}


class Stopwatch(pl.Callback):
    """Times all steps after the warm-up as one stretch, so that the host may run ahead of the device."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == WARMUP:
            wait_for_device()
            reset_peak()
            self.began = time.perf_counter()

    def on_train_epoch_end(self, trainer, module):
        wait_for_device()
        self.seconds, self.megabytes = time.perf_counter() - self.began, peak()


def train(size, steps, make_options, buffer_values=0):
    """The milliseconds of a step, and the peak megabytes."""
    gc.collect()  # a Trainer is part of a cycle, which would keep the last run's model on the device
    width, layers, *shape = SIZES[size] if REAL else (8, 1, 2, 4)
    with torch.device(DEVICE):
        model = Transformer(width, layers, heads=max(4, width // 64))
        model.register_buffer("table", torch.zeros(buffer_values) if buffer_values else None)
    data = list(batches(WARMUP + steps, *shape))
    options, stopwatch = make_options(), Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer([stopwatch, *options.pop("callbacks", [])], logger=TensorBoardLogger(folder), **options)
        trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=None, pin_memory=REAL))
    return 1000 * stopwatch.seconds / steps, stopwatch.megabytes


def compare(work, peer, size, stock, ours, *, steps, rounds, **model):
    steps, rounds = (steps, rounds) if REAL else (2, 1)
    runs = {stock: [], ours: []}
    for turn in range(rounds):
        for make_options in (stock, ours)[:: 1 - 2 * (turn % 2)]:
            runs[make_options].append(train(size, steps, make_options, **model))
    costs = [100 * (mine[0] / theirs[0] - 1) for theirs, mine in zip(*runs.values(), strict=True)]
    cells = ["{:.2f} ms, {:.0f} MB".format(*map(statistics.median, zip(*each, strict=True))) for each in runs.values()]
    spread = f" ({min(costs):+.1f} to {max(costs):+.1f})" if rounds > 1 else ""
    row(f"{work}, {size}", peer, *cells, f"{statistics.median(costs):+.1f}%{spread}")


def training_steps():
    def bf16(make_callbacks=list, **options):
        return lambda: {"precision": "bf16-mixed", "callbacks": make_callbacks(), **options}

    clipped, peer = bf16(gradient_clip_val=1.0), "`gradient_clip_val`"
    # 100 steps hold one histogram step and two steps of statistics.
    compare("The pack", peer, "152M", clipped, bf16(pack), steps=100, rounds=2)
    compare("The pack", peer, "3M", clipped, bf16(pack), steps=100, rounds=5)
    bundle = bf16(lambda: [kit.GradKit()])
    compare("`GradKit()`", "stock", "152M", bf16(), bundle, steps=100, rounds=1)
    compare("`GradKit()`", "stock", "3M", bf16(), bundle, steps=100, rounds=3)
    clipping = bf16(lambda: [kit.GradientNormClipping(1.0)])
    compare("Norm clipping alone", peer, "3M", clipped, clipping, steps=60, rounds=3)
    guarded = bf16(lambda: [kit.GradientGuard(), kit.OOMSplit()])
    compare(
        "Guard and `OOMSplit` with a 200 MB buffer",
        "stock",
        "3M",
        bf16(),
        guarded,
        steps=60,
        rounds=3,
        buffer_values=50_000_000 if REAL else 50_000,
    )
    for precision, peer in [("16-mixed", "16-mixed"), ("bf16-true", "bf16-mixed")]:
        stock = partial(dict, precision=peer)
        ours = partial(lambda precision: {"plugins": kit.GradKitPrecision(precision, 1024)}, precision)
        compare(f"`GradKitPrecision({precision!r})`", f"stock {peer}", "152M", stock, ours, steps=20, rounds=1)


def one_look(size, variants, comparisons):
    times = gradients.measure(
        size if REAL else "tiny", variants, rounds=1, steps=4 if "add_histogram" in variants else 12
    )
    for name, peer_name, peer in comparisons:
        speed = f"{times[peer] / times[name]:.2f}x as fast"
        row(f"{name}, {size}", peer_name, f"{times[peer]:.2f} ms", f"{times[name]:.2f} ms", speed)


def looks_at_gradients():
    variants = {
        "add_histogram": lambda: gradients.add_histogram,
        "Histograms": lambda: [kit.GradientHistogramLogger(1, weights=False)],
    }
    one_look("29M", variants, [("Histograms", "`cat`, `add_histogram`", "add_histogram")])
    variants = {
        "stock": partial(gradients.stock_clipping, 1e-2),
        "Norm clipping and guard": partial(gradients.our_clipping, 1e-2),
        "`AdaGC`": lambda: [kit.AdaGC(warmup_steps=1)],
        "`AdaptiveGradientClipping`": lambda: [kit.AdaptiveGradientClipping()],
    }
    for size in ("291M", "2,000 tensors of 1,024"):
        one_look(size, variants, [(name, "`clip_grad_norm_`", "stock") for name in list(variants)[1:]])


if __name__ == "__main__":
    training_steps()
    looks_at_gradients()
