"""Runs that are damaged on purpose: stock Lightning, the guard alone and the whole pack, side by side.

Each run is a job of its own, on one CPU thread. All three setups clip the gradient's norm to 1.
"""

import functools
import itertools
import math
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_gradkit as kit
from benchmarks.common import CONTEXT, make_trainer, row, table
from benchmarks.steps import race, report
from examples import byte_lm, self_healing

SEEDS = range(3)
CLEAN, NAN_SAMPLES = "None", "4% of samples hold NaN"
MISLABELLED, BURST, WEIGHT = "40 mislabelled batches", "Learning rate x1000 for 4 steps", "One weight turns NaN"
NEW_TASK, HARD = "The labels change for good", "8 hard batches in every 100"
# What no repair can beat: a run that never sees those samples.
TAKEN_OUT = "Those 4% left out of their batches"
FAULTS, HARMLESS = (MISLABELLED, BURST, WEIGHT, NAN_SAMPLES), (NEW_TASK, HARD)

# Long enough for a new task to become the usual one.
NEW_TASK_STEP, HARMLESS_STEPS = 250, 600


def healers():
    return [kit.GradientGuard(drop_bad_samples=True), kit.DivergenceRollback()]


SETUPS = {
    "Stock": lambda: {"gradient_clip_val": 1.0},
    "Guard, `spike_sigmas=6`": lambda: {"callbacks": [kit.GradientGuard(spike_sigmas=6), kit.GradientNormClipping(1)]},
    "Whole pack": lambda: {"callbacks": [*healers(), kit.GradientNormClipping(1)]},
}
STOCK, _, PACK = SETUPS


class Classification:
    title, form, steps = "Classifier: held-out accuracy", ".1%", 600
    # Late, so that a run has little time to recover by itself, and not just after a snapshot.
    fault_step = 530

    def model(self):
        return self_healing.Classifier()

    def loader(self, seed, with_nan):
        size = self_healing.BATCH_SIZE
        return DataLoader(self_healing.samples(self.steps * size, seed, with_nan), size, shuffle=True)

    def mislabel(self, batch):
        batch[1].add_(1).remainder_(self_healing.CLASSES)

    def harden(self, batch, generator):
        batch[0].add_(2 * torch.randn(batch[0].shape, generator=generator))

    def take_out_nan(self, batch):
        batch[:] = [tensor[batch[0].isfinite().all(dim=1)] for tensor in batch]

    def metric(self, model):
        return model.accuracy()


class WithGain(byte_lm.ByteLM):
    """Tokens can't hold NaN, so each line comes with a factor on its logits, which is 1 or NaN."""

    def training_step(self, batch):
        logits = self(batch["tokens"]) * batch["gain"].view(-1, 1, 1)
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


@functools.cache
def text():
    return byte_lm.Text()


def collate(samples):
    lines, gains = zip(*samples, strict=True)
    return {**byte_lm.collate(lines), "gain": torch.tensor(gains)}


class LanguageModelling:
    title, form, steps = "Language model: held-out perplexity", ".2f", 1500
    fault_step = 1250

    def model(self):
        return WithGain()

    def loader(self, seed, with_nan):
        lines = text().training_lines
        is_bad = torch.rand(len(lines), generator=torch.Generator().manual_seed(seed)) < with_nan
        samples = list(zip(lines, torch.where(is_bad, math.nan, 1.0).tolist(), strict=True))
        return DataLoader(samples, text().batch_size, shuffle=True, collate_fn=collate)

    def mislabel(self, batch):
        labels = batch["labels"]
        labels.copy_(torch.where(labels == byte_lm.PADDING, labels, (labels + 1) % 256))

    def harden(self, batch, generator):
        """A third of the input is noise."""
        tokens = batch["tokens"]
        noise = torch.randint(32, 127, tokens.shape, generator=generator)
        tokens.copy_(torch.where(torch.rand(tokens.shape, generator=generator) < 1 / 3, noise, tokens))

    def take_out_nan(self, batch):
        batch.update({name: tensor[batch["gain"].isfinite()] for name, tensor in batch.items()})

    @torch.no_grad()
    def metric(self, model):
        batch = byte_lm.collate(text().validation_lines)
        return F.cross_entropy(model(batch["tokens"]).flatten(0, 1), batch["labels"].flatten()).exp().item()


TASKS = {"classifier": Classification(), "language model": LanguageModelling()}


class Fault(pl.Callback):
    def __init__(self, task, kind):
        self.task, self.kind, self.generator, self.rate = task, kind, torch.Generator().manual_seed(0), None

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        step, kind = trainer.global_step, self.kind
        since = step - self.task.fault_step
        if (kind == MISLABELLED and 0 <= since < 40) or (kind == NEW_TASK and step >= NEW_TASK_STEP):
            self.task.mislabel(batch)
        elif kind == HARD and 50 <= step % 100 < 58:
            self.task.harden(batch, self.generator)
        elif kind == TAKEN_OUT:
            self.task.take_out_nan(batch)
        elif kind == WEIGHT and since == 0:
            list(model.parameters())[-2].data[0, 0] = math.nan
        elif kind == BURST:
            group = trainer.optimizers[0].param_groups[0]
            self.rate = group["lr"] if since == 0 else self.rate
            if 0 <= since <= 4:
                group["lr"] = self.rate * (1000 if since < 4 else 1)

    def on_train_batch_end(self, trainer, model, *_):
        # Nothing brings stock Lightning back from NaN, so the rest of its run would only take time.
        if trainer.gradient_clip_val and list(model.parameters())[-1].isnan().all():
            trainer.should_stop = True


def run(task_name, kind, setup, seed):
    """The held-out metric, or None if the pack stopped the run, and the number of rollbacks."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    task, options = TASKS[task_name], SETUPS[setup]()
    model, loader = task.model(), task.loader(seed, 0.04 if kind in (NAN_SAMPLES, TAKEN_OUT) else 0.0)
    callbacks = [Fault(task, kind), *options.pop("callbacks", [])]
    steps = HARMLESS_STEPS if kind in HARMLESS else task.steps
    options.update(accelerator="cpu", max_epochs=-1, max_steps=steps)
    try:
        with tempfile.TemporaryDirectory() as folder:  # for the guard's files
            trainer = make_trainer(callbacks, default_root_dir=folder, **options)
            trainer.fit(model, loader)
    except RuntimeError as error:
        if "stops the run" not in str(error):
            raise
        return None, 0
    return task.metric(model), int(trainer.callback_metrics.get("grad/rollbacks", 0))


def mean_metric(results):
    metrics = [metric for metric, _ in results]
    return None if None in metrics else statistics.fmean(metrics)


def rollbacks(results):
    return ", ".join("stops" if metric is None else str(count) for metric, count in results)


def healing():
    cases = [*itertools.product((CLEAN, *FAULTS), SETUPS), (TAKEN_OUT, STOCK), *((kind, PACK) for kind in HARMLESS)]
    text()  # read once, before the workers are forked
    with ProcessPoolExecutor(os.cpu_count(), CONTEXT) as pool:
        # The long jobs go first.
        keys = [(name, *case) for name in reversed(TASKS) for case in cases]
        keys.sort(key=lambda key: key[1:] != (NAN_SAMPLES, PACK))
        jobs = {key: [pool.submit(run, *key, seed) for seed in SEEDS] for key in keys}
        results = {key: [job.result() for job in each] for key, each in jobs.items()}
    for name, task in TASKS.items():
        table(f"{task.title}, mean of {len(SEEDS)} seeds", "Fault", *SETUPS, "Pack against clean", "Rollbacks by seed")
        clean = mean_metric(results[name, CLEAN, STOCK])
        for kind in (CLEAN, *FAULTS):
            means = [mean_metric(results[name, kind, setup]) for setup in SETUPS]
            cells = ["stops" if mean is None else format(mean, task.form) for mean in means]
            gap = "stops" if means[-1] is None else f"{means[-1] / clean - 1:+.1%}"
            row(kind, *cells, gap, rollbacks(results[name, kind, PACK]))
        row(TAKEN_OUT, format(mean_metric(results[name, TAKEN_OUT, STOCK]), task.form), "", "", "", "")
    table("Rollbacks by seed where there should be none", "Data", *map(str.capitalize, TASKS))
    for kind in HARMLESS:
        row(kind, *(rollbacks(results[name, kind, PACK]) for name in TASKS))


def add_buffer(trainer, model, stage):
    model.register_buffer("constant", torch.ones(50_000_000))


def healing_cost():
    def guard():
        return {"callbacks": [kit.GradientGuard()]}

    def both():
        return {"callbacks": healers()}

    def splitting():
        return {"callbacks": [*healers(), kit.OOMSplit()]}

    def with_buffer():
        return {"callbacks": [*healers(), kit.OOMSplit(), LambdaCallback(setup=add_buffer)]}

    table("Cost of healing in a healthy run", "Case", "Step without", "Extra time")
    # 100 steps hold one snapshot.
    report("`drop_bad_samples` and `DivergenceRollback`, against the guard alone", race(guard, both, 4, turns=100))
    report("The guard with both, against stock", race(dict, both, 4, turns=100))
    report("A constant 200 MB buffer, with all those and `OOMSplit`", race(splitting, with_buffer, 4, turns=100))
