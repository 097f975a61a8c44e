"""Which clipping rule copes best with corrupted batches, on the example model."""

import statistics
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch

import lightning_gradkit as kit
from benchmarks.common import make_trainer, row, start, table

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from byte_lm import ByteLM, Text

STEPS, SEEDS, CORRUPTED = 500, 3, 0.03

RULES = {
    "No clipping": list,
    "`GradientNormClipping(1.0)`": lambda: [kit.GradientNormClipping(1.0)],
    "`GradientValueClipping(0.02)`": lambda: [kit.GradientValueClipping(0.02)],
    "`AdaptiveGradientClipping()`": lambda: [kit.AdaptiveGradientClipping()],
    "`AutoClip()`": lambda: [kit.AutoClip()],
    "`ZClip()`": lambda: [kit.ZClip()],
    "`AdaGC()`": lambda: [kit.AdaGC()],
    "`GradientGuard(spike_sigmas=6)`, `GradientNormClipping(1.0)`": lambda: [
        kit.GradientGuard(spike_sigmas=6),
        kit.GradientNormClipping(1.0),
    ],
}


class Corrupting(Text):
    """Turns some training batches into runs of one rare byte, as a broken file would."""

    def __init__(self, share, seed):
        super().__init__()
        self.share, self.generator = share, torch.Generator().manual_seed(seed)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.training and torch.rand((), generator=self.generator) < self.share:
            byte = int(torch.randint(128, 256, (), generator=self.generator))
            return {key: torch.full_like(value, byte) for key, value in batch.items()}
        return batch


def _perplexity(make, share, seed):
    torch.set_num_threads(1)
    pl.seed_everything(seed, verbose=False)
    trainer = make_trainer(make(), limit_train_batches=STEPS)
    trainer.fit(ByteLM(), Corrupting(share, seed))
    return trainer.callback_metrics["val_perplexity"].item()


def rules():
    table(f"Validation perplexity after {STEPS} steps", "Rule", "Clean", f"{CORRUPTED:.0%} of batches corrupted")
    for name, make in RULES.items():
        pairs = [
            [run() for run in [start(_perplexity, make, share, seed) for share in (0, CORRUPTED)]]
            for seed in range(SEEDS)
        ]
        row(name, *(f"{statistics.mean(v):.2f} ± {statistics.stdev(v):.2f}" for v in zip(*pairs, strict=True)))
