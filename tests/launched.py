"""A script for the real launchers: `python -m tests.launched STRATEGY` saves each rank's weights."""

import sys

import torch

import lightning_gradkit as kit
from tests.helpers import MemoryLogger, Tagger, loader, make_trainer, short_at, token_batches, weights


def data(rank):
    return token_batches([5, 19, 2, 30] if rank else [11, 3, 24, 8], seed=rank, width=9)


class Launched(Tagger):
    def train_dataloader(self):
        return loader(data(self.global_rank))

    def on_train_start(self):
        if self.global_rank:
            short_at(self, {1: "backward", 2: "forward"}, fits=2)

    def on_train_end(self):
        torch.save(weights(self), f"rank{self.global_rank}.pt")


if __name__ == "__main__":
    callbacks = [
        kit.GradientHistogramLogger(),
        kit.GradientStatsLogger(),
        kit.GradientReport(dirpath="."),
        kit.GradientGuard(),
        kit.GradientNormClipping(0.2),
        kit.OOMSplit(),
        kit.GradientAccumulation(2, "tokens"),
    ]
    plugin = kit.GradKitPrecision(init_scale=256)
    make_trainer(*callbacks, strategy=sys.argv[1], devices=2, plugins=plugin, logger=MemoryLogger()).fit(Launched())
