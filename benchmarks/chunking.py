"""`ChunkedForward` against the whole batch, for two encoders under a contrastive loss."""

import statistics
import time

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F

import lightning_gradkit as kit
from benchmarks.common import exact_memory, make_trainer, peak, reset_peak, row, start, table, wait_for_device


class Encoder(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.embed = nn.Embedding(256, width)
        layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(3))
        self.layers = nn.Sequential(*layers)

    def forward(self, tokens):
        return F.normalize(self.layers(self.embed(tokens)).mean(dim=1), dim=1)


class Contrastive(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.left, self.right = Encoder(), Encoder()
        self.seconds, self.megabytes = [], []

    def training_step(self, batch):
        scores = self.left(batch[0]) @ self.right(batch[1]).T
        return F.cross_entropy(20 * scores, torch.arange(len(scores), device=self.device))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)

    def on_train_batch_start(self, *_):
        wait_for_device()
        self.before, self.began = reset_peak(), time.perf_counter()

    def on_train_batch_end(self, *_):
        wait_for_device()
        self.seconds.append(time.perf_counter() - self.began)
        self.megabytes.append(peak() - self.before)


def measure(chunks, memory):
    if memory:
        exact_memory()
    model, batch = Contrastive(), torch.randint(256, (2, 128, 32))
    callbacks = [kit.ChunkedForward(["left", "right"], chunks)] if chunks else []
    make_trainer(callbacks).fit(model, torch.utils.data.DataLoader([batch] * (2 if memory else 6), batch_size=None))
    return model.megabytes[-1] if memory else statistics.median(model.seconds[1:])


def chunking(pairs=9):
    table("Chunked forward", "Chunks", "Peak memory of a step", "Less by", "Time against the whole batch")
    whole, chunked = (start(measure, chunks, True)() for chunks in (0, 4))
    # Two fresh runs of the same code can differ by a tenth, so one pair says little.
    ratios = [start(measure, 4, False)() / start(measure, 0, False)() for _ in range(pairs)]
    row("whole", f"{whole:.0f} MB", "1.0x", "1.00x")
    row(4, f"{chunked:.0f} MB", f"{whole / chunked:.1f}x", f"{statistics.median(ratios):.2f}x")
