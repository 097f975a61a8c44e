"""What one look at the gradients costs: histograms, statistics and clipping, beside their peers.

Each variant runs in a real Trainer, on gradients that are already in place. What is timed is the
call of `optimizer.step()` on an optimizer that does nothing, and for loggers the wait until the
event file is written.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

import lightning_gradkit as kit
from benchmarks.common import DEVICE, exact_memory, make_trainer, peak, reset_peak, row, start, table, wait_for_device
from lightning_gradkit.trainer.early_moves import TRIAL_STEPS


def transformer(width, layers, vocabulary):
    blocks = [nn.TransformerEncoderLayer(width, 8, 4 * width) for _ in range(layers)]
    return nn.ModuleDict({"embed": nn.Embedding(vocabulary, width), "layers": nn.ModuleList(blocks)})


MODELS = {
    "tiny": partial(transformer, 8, 1, 10),
    "29M": partial(transformer, 512, 6, 20_000),
    "291M": partial(transformer, 1280, 12, 43_000),
    "2,000 tensors of 1,024": lambda: nn.ParameterList(torch.ones(1024) for _ in range(2000)),
}


class Idle(torch.optim.Optimizer):
    def step(self, closure):
        closure()


class Probe(pl.LightningModule):
    def __init__(self, model, hook, flush):
        super().__init__()
        self.automatic_optimization = False
        self.model, self.hook, self.flush = model, hook, flush
        self.seconds, self.megabytes = [], []

    def configure_optimizers(self):
        return Idle(self.parameters(), {})

    def training_step(self, batch):
        for parameter in self.parameters():
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
            parameter.grad.copy_(parameter.kept)
        wait_for_device()
        before, began = reset_peak(), time.perf_counter()
        self.optimizers().step()
        wait_for_device()
        if self.flush:
            self.logger.experiment.flush()
        self.seconds.append(time.perf_counter() - began)
        self.megabytes.append(peak() - before)

    def on_before_optimizer_step(self, optimizer):
        if self.hook:
            self.hook(self)


def measure(size, variants, rounds, memory=False, steps=4, flush=False):
    """The median milliseconds of each variant, or with `memory` its largest extra megabytes."""
    if memory:
        exact_memory()
    with torch.device(DEVICE):
        model = MODELS[size]()
    for parameter in model.parameters():
        parameter.kept = torch.randn_like(parameter) * 10 ** (-2 - 2 * torch.rand(()))
    found = {name: [] for name in variants}
    for _ in range(rounds):
        for name, make in variants.items():
            what = make()
            probe = Probe(model, what if callable(what) else None, flush or "add_histogram" in variants)
            # The guard copies the weights in the first steps of an optimizer that is not torch's own, as `Idle` is not.
            guarded = not callable(what) and any(isinstance(each, kit.GradientGuard) for each in what)
            trial = TRIAL_STEPS * guarded
            batches = [0] * (trial + (2 if memory else steps))
            with tempfile.TemporaryDirectory() as folder:
                options = {"logger": TensorBoardLogger(folder), "log_every_n_steps": 1000}
                make_trainer([] if callable(what) else what, **options).fit(probe, batches)
            found[name] += probe.megabytes[trial:] if memory else probe.seconds[trial + 1 :]
    return {name: max(values) if memory else 1000 * statistics.median(values) for name, values in found.items()}


def add_histogram(probe):
    for name, block in [("embed", probe.model["embed"]), *probe.model["layers"].named_children()]:
        values = torch.cat([parameter.grad.flatten() for parameter in block.parameters()])
        probe.logger.experiment.add_histogram(name, values, probe.global_step)


def wandb_watch():
    """The binning that `wandb.watch` runs on each gradient, with its result thrown away."""
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb
    from wandb.integration.torch.wandb_torch import TorchHistory

    wandb.run = type("Sink", (), {"_log": staticmethod(lambda *_, **__: None)})
    history = TorchHistory()
    return lambda probe: [history.log_tensor_stats(p.grad, name) for name, p in probe.named_parameters()]


def sort_seconds(environment):
    code = "import numpy, time, timeit; x = numpy.random.randn(1 << 22).astype('f').astype('d'); "
    code += "sort = lambda: [numpy.sort(part) for part in x.reshape(64, -1)]; "
    code += "print(min(timeit.repeat(sort, timer=time.process_time, number=1, repeat=5)))"
    return float(subprocess.check_output([sys.executable, "-W", "ignore", "-c", code], env=environment))


def histograms():
    # The peer sorts, and on some CPUs NumPy's AVX-512 sort is its slower one. NumPy chooses as it is imported.
    without_avx512 = {**os.environ, "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR"}
    if "NPY_DISABLE_CPU_FEATURES" not in os.environ and sort_seconds(without_avx512) < sort_seconds(os.environ):
        subprocess.run([sys.executable, "-m", "benchmarks", "histograms"], env=without_avx512, check=True)
        return
    ours = {
        "gradients": lambda: [kit.GradientHistogramLogger(1, weights=False)],
        "weights too": lambda: [kit.GradientHistogramLogger(1)],
        "stats": lambda: [kit.GradientStatsLogger(1, update_ratio=False)],
        "ratio": lambda: [kit.GradientStatsLogger(1)],
    }
    variants = {"add_histogram": lambda: add_histogram, "wandb": wandb_watch, **ours}
    labels = {
        "add_histogram": "`torch.cat` and `add_histogram`",
        "wandb": "`wandb.watch`'s binning",
        "gradients": "`GradientHistogramLogger(weights=False)`",
        "weights too": "`GradientHistogramLogger()`, twice the values",
        "stats": "`GradientStatsLogger(update_ratio=False)`",
        "ratio": "`GradientStatsLogger()`",
    }
    table("A logging step", "Parameters", "Variant", "Time", "Speed against `add_histogram`", "Extra memory")
    for size, rounds in [("29M", 5), ("291M", 1)]:
        times = start(measure, size, variants, rounds)()
        for name, make in variants.items():
            megabytes = start(measure, size, {name: make}, 1, True)()[name]
            speed = "" if name in ("stats", "ratio") else f"{times['add_histogram'] / times[name]:.1f}x"
            row(size, labels[name], f"{times[name]:.0f} ms", speed, f"{megabytes:.0f} MB")


def stock_clipping(limit):
    return lambda probe: nn.utils.clip_grad_norm_(probe.parameters(), limit)


def our_clipping(limit, kit=kit):
    return [kit.GradientNormClipping(limit), kit.GradientGuard()]


def clipping():
    variants = {
        "read": lambda: lambda probe: [parameter.grad.sum() for parameter in probe.parameters()],
        ("stock", "no"): partial(stock_clipping, 1e9),
        ("ours", "no"): partial(our_clipping, 1e9),
        ("stock", "yes"): partial(stock_clipping, 1e-2),
        ("ours", "yes"): partial(our_clipping, 1e-2),
    }
    header = (
        "Parameters",
        "Clips",
        "`clip_grad_norm_`",
        "Clipping and guard",
        "Speed",
        "In plain reads",
        "Extra memory",
    )
    table("Norm clipping with the guard", *header)
    for size, rounds in [("29M", 4), ("291M", 1), ("2,000 tensors of 1,024", 4)]:
        # Steps 1, 2, 4, 8 and so on carry an extra check, so the median needs more than a few.
        times = start(measure, size, variants, rounds, False, 12)()
        for clips in ("no", "yes"):
            theirs, mine = times["stock", clips], times["ours", clips]
            megabytes = start(measure, size, {"ours": variants["ours", clips]}, 1, True)()["ours"]
            figures = f"{theirs / mine:.2f}x", f"{mine / times['read']:.1f}", f"{megabytes:.0f} MB"
            row(size, clips, f"{theirs:.1f} ms", f"{mine:.1f} ms", *figures)
