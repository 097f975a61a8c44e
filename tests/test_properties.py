"""Random runs against plain torch in float64: the pieces and their order, ranks, window, precision and faults.

`SOAK=n` in the environment runs n seeds. A test's id is its seed, and a failure prints what was drawn.
"""

import math
import os
import random
from collections import Counter
from dataclasses import dataclass

import lightning.pytorch as pl
import pytest
import torch

import lightning_gradkit as kit
from tests import reference
from tests.helpers import (
    Applied,
    MemoryLogger,
    Shortage,
    Tagger,
    fit,
    joined,
    pack_warnings,
    relative_error,
    sgd,
    stock_fp16,
    token_batches,
)
from tests.ranks import on_ranks, parallel

pytestmark = pytest.mark.usefixtures("no_charts")

QUICK_SEEDS = 80
SEEDS = int(os.environ.get("SOAK") or QUICK_SEEDS)
LR, WIDTH = 0.1, 6

# The Trainer's arguments, and the relative error that a gradient may have.
PRECISIONS = {
    "64": (lambda: {"precision": 64}, 1e-9),
    "32": (dict, 1e-4),
    "stock 16-mixed": (lambda: {"plugins": stock_fp16(1024.0)}, 1e-2),
    "stock bf16-mixed": (lambda: {"precision": "bf16-mixed"}, 8e-2),
    "16-mixed": (lambda: {"plugins": kit.GradKitPrecision("16-mixed", 1024, growth_interval=2, max_scale=2048)}, 1e-2),
    "16-true": (lambda: {"plugins": kit.GradKitPrecision("16-true", 1024, growth_interval=2, max_scale=2048)}, 1e-2),
    "bf16-true": (lambda: {"plugins": kit.GradKitPrecision("bf16-true")}, 8e-2),
}
SCALED = ("stock 16-mixed", "16-mixed", "16-true")


def halve(trainer, module, optimizer):
    for parameter in module.parameters():
        parameter.grad.mul_(0.5)


def both(callback, rule, **arguments):
    return lambda: callback(**arguments), lambda: rule(**arguments)


# What changes the gradient, as pairs of a callback and its reference. A run takes at most one from each
# tier, and the pack promises to run the tiers in this order, whatever their order in the Trainer's list.
TIERS = [
    {
        "value": both(kit.GradientValueClipping, reference.by_value, max_value=0.05),
        "unit": both(kit.AdaptiveGradientClipping, reference.by_unit, ratio=0.1),
        "adagc": both(kit.AdaGC, reference.adagc, beta=0.8, warmup_steps=2, max_norm=0.4),
    },
    {
        "norm": both(kit.GradientNormClipping, reference.by_norm, max_norm=0.3),
        "norm-inf": both(kit.GradientNormClipping, reference.by_norm, max_norm=0.04, norm_type=math.inf),
        "autoclip": both(kit.AutoClip, reference.autoclip, percentile=30, history_size=4),
        "zclip": both(kit.ZClip, reference.zclip, alpha=0.8, z_threshold=0.5, warmup_steps=2, max_norm=0.8),
    },
    {"hook": (lambda: kit.FinalGradientHook(halve), lambda: reference.multiply(0.5))},
]
RULES = {name: pair for tier in TIERS for name, pair in tier.items()}
DROPS = ["skipped_steps", "dropped_batches", "dropped_samples", "lost_batches"]
# The other pieces, each with the counters that it has to log.
OTHERS = {
    "histograms": (lambda run: kit.GradientHistogramLogger(2), []),
    "stats": (lambda run: kit.GradientStatsLogger(), ["skipped_steps"]),
    "report": (lambda run: kit.GradientReport(print_summary=False), []),
    "guard": (lambda run: kit.GradientGuard(), ["skipped_steps"]),
    "tokens": (lambda run: kit.GradientAccumulation(run.window, "tokens"), DROPS),
    "samples": (lambda run: kit.GradientAccumulation(run.window, "samples"), DROPS),
    "skip": (lambda run: kit.OOMSkip(), [*DROPS, "oom_events"]),
    "split": (lambda run: kit.OOMSplit(), [*DROPS, "oom_events", "split_batches"]),
}
CAUSES = ["skipped_overflow", "skipped_nonfinite", "skipped_spike", "skipped_out_of_memory", "skipped_empty"]


@dataclass
class Run:
    """`faults` maps (rank, batch index) to a fault.

    In "forward" and "backward" memory runs out for more than two samples, and in "hopeless" for any forward pass.
    """

    seed: int
    pieces: list
    ranks: int
    window: int
    length: int
    precision: str
    manual: bool
    faults: dict

    def has(self, *names):
        return any(name in self.pieces for name in names)

    @property
    def accumulates(self):
        return self.has("tokens", "samples")

    def possible_faults(self):
        faults = ["nan"] if self.has("guard") or self.precision in SCALED else []
        if self.has("tokens"):
            faults.append("no labels")
        if self.accumulates and not self.manual:
            faults += ["returns None", "loader gives None"]
        if self.has("skip", "split") and not self.manual:
            faults += ["forward", "backward", "backward", "hopeless"]
        return faults

    def batch(self, rank, index):
        """Batches differ only in what the run weighs by, so a step's gradient is that of one big batch."""
        rng, fault = random.Random(f"{self.seed} {rank} {index}"), self.faults.get((rank, index))
        samples = rng.randint(3, 7) if self.accumulates else 5
        labels = rng.randint(1, samples * WIDTH) if self.has("tokens") else samples * WIDTH
        (batch,) = token_batches([0 if fault == "no labels" else labels], rng.getrandbits(32), samples, WIDTH)
        return {**batch, "factor": torch.full((samples,), math.nan if fault == "nan" else 1.0)}


def draw(seed):
    rng = random.Random(seed)
    ranks, manual = rng.randint(1, 3), rng.random() < 0.2
    recoveries = [None] if manual and ranks > 1 else [None, "skip", "split", "split"]
    pieces = [rng.choice([None, "tokens", "tokens", "samples"]), rng.choice(recoveries)]
    pieces += [name for name in ("histograms", "stats", "report", "guard") if rng.random() < 0.5]
    pieces += [rng.choice(list(tier)) for tier in TIERS if rng.random() < 0.4]
    pieces = [piece for piece in pieces if piece]
    rng.shuffle(pieces)
    precision = rng.choice(["64", "64", *PRECISIONS])
    run = Run(seed, pieces, ranks, rng.randint(1, 4), rng.randint(5, 9), precision, manual, {})
    if manual and not run.accumulates:
        run.window = 1
    rate, faults = rng.choice([0.1, 0.25, 0.6]), run.possible_faults()
    places = [(rank, index) for rank in range(ranks) for index in range(run.length)]
    run.faults = {place: rng.choice(faults) for place in places if faults and rng.random() < rate}
    return run


class Model(Tagger):
    def __init__(self, faults=None):
        super().__init__()
        self.faults = faults

    def loss(self, batch):
        return super().loss(batch) * batch["factor"].mean()

    def training_step(self, batch, batch_idx):
        self.faults.index = batch_idx
        loss = self.loss(batch)
        if self.automatic_optimization:
            return None if self.faults.now == "returns None" else loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        return None


class Faults(pl.Callback):
    """Plants one rank's faults, and notes which batches did run out of memory and which ran in chunks.

    Only that tells what to count, since OOMSplit may cut a batch without trying it whole. The guard's replays,
    which come after `on_before_optimizer_step`, meet the same faults but do not count.
    """

    def __init__(self, plan):
        self.plan, self.index, self.samples = plan, None, None
        self.failed, self.chunked = set(), set()

    @property
    def now(self):
        return self.plan.get(self.index)

    def phase(self, _, samples):
        phase = self.now if self.now in ("forward", "backward") and samples > 2 else None
        phase = "forward" if self.now == "hopeless" else phase
        if self.samples and phase:
            self.failed.add(self.index)
        elif self.samples and samples < self.samples:
            self.chunked.add(self.index)
        return phase

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.samples = batch and len(batch["tokens"])

    def on_before_optimizer_step(self, *_):
        self.samples = None


def train(run, rank):
    faults = Faults({index: fault for (where, index), fault in run.faults.items() if where == rank})
    model, applied, logger = Model(faults).using(sgd(LR)), Applied(), MemoryLogger()
    model.automatic_optimization = not run.manual
    # The layers above this one have their gradients by the time that backward fails.
    Shortage(model, model.layers[0], faults.phase)
    options = PRECISIONS[run.precision][0]()
    if run.ranks > 1:
        options.update(parallel("ddp", size=run.ranks, gradient_as_bucket_view=run.seed % 2 == 0))
    if not run.accumulates:
        options.update(accumulate_grad_batches=run.window)
    pieces = [RULES[name][0]() if name in RULES else OTHERS[name][0](run) for name in run.pieces]
    batches = [run.batch(rank, index) for index in range(run.length)]
    batches = [None if faults.plan.get(index) == "loader gives None" else batch for index, batch in enumerate(batches)]
    with pack_warnings():
        trainer = fit(model, batches, *pieces, faults, applied, logger=logger, **options)
    return {
        "gradients": applied.gradients,
        "metrics": {tag.removeprefix("grad/"): float(value) for tag, value in trainer.callback_metrics.items()},
        "norms": [norm for norm in logger.values("grad/norm") if math.isfinite(norm)],
        "oom_events": len(faults.failed),
        "split_batches": len(faults.chunked),
    }


def survivors(run, indices):
    """The (rank, index) of a window's batches that reach its step, and whether memory cost it any."""
    kept, short = [], False
    for index in indices:
        spoiled = False
        for rank in range(run.ranks):
            fault = run.faults.get((rank, index))
            if fault == "hopeless" or (fault in ("forward", "backward") and run.has("skip")):
                short = True
                if fault == "backward":
                    kept = [place for place in kept if place[0] != rank]
                    spoiled |= index == indices[-1]
            elif fault not in ("no labels", "returns None", "loader gives None"):
                kept.append((rank, index))
        if spoiled:  # in the pass that DDP reduces
            kept = []
    return kept, short


def expected(run):
    rules = [rule() for name, (_, rule) in RULES.items() if run.has(name)]
    training, counts = reference.Training(Model(), LR, rules), Counter()
    for start in range(0, run.length, run.window):
        indices = range(start, min(start + run.window, run.length))
        kept, short = survivors(run, indices)
        for place in {(rank, index) for rank in range(run.ranks) for index in indices} - set(kept):
            samples = 0 if run.faults.get(place) == "loader gives None" else len(run.batch(*place)["tokens"])
            counts.update(dropped_batches=1, dropped_samples=samples)
        # Lightning's own accumulation divides a short last window by the full size.
        share = 1 if run.accumulates or run.has("skip", "split") else len(indices) / run.window
        if not kept:
            counts.update(["skipped_steps", "skipped_out_of_memory" if short else "skipped_empty"])
        elif not training.step(joined([run.batch(*place) for place in kept]), share):
            counts.update(["skipped_steps", "skipped_nonfinite" if run.has("guard") else "skipped_overflow"])
    return training.steps, counts


@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_applied_gradient_and_counter_is_that_of_plain_torch(seed):
    run = draw(seed)
    print(run)
    by_rank = on_ranks(run.ranks, lambda rank: train(run, rank)) if run.ranks > 1 else [train(run, 0)]
    steps, counts = expected(run)
    tolerance = PRECISIONS[run.precision][1]
    counts.update({name: sum(found[name] for found in by_rank) for name in ("oom_events", "split_batches")})
    counters = {counter for name in run.pieces if name in OTHERS for counter in OTHERS[name][1]}

    for found in by_rank:
        assert len(found["gradients"]) == len(steps)
        for index, (gradient, step) in enumerate(zip(found["gradients"], steps, strict=True)):
            assert relative_error(gradient, step.applied) < tolerance, f"applied step {index}"
            assert torch.equal(gradient, by_rank[0]["gradients"][index])
        assert {name: found["metrics"][name] for name in counters} == {name: counts[name] for name in counters}
        if counters:
            assert {name: found["metrics"].get(name, 0) for name in CAUSES} == {name: counts[name] for name in CAUSES}
    if run.has("stats"):
        assert by_rank[0]["norms"] == pytest.approx([step.norm() for step in steps], rel=tolerance)


def test_the_quick_seeds_draw_every_piece_and_meet_every_fault_and_precision_on_any_number_of_ranks():
    runs = [draw(seed) for seed in range(QUICK_SEEDS)]
    assert {piece for run in runs for piece in run.pieces} == {*RULES, *OTHERS}
    everything = {
        *PRECISIONS,
        "nan",
        "no labels",
        "returns None",
        "loader gives None",
        "forward",
        "backward",
        "hopeless",
    }
    for ranks in (1, 2, 3):
        assert {x for run in runs if run.ranks == ranks for x in (run.precision, *run.faults.values())} >= everything
