"""Breaks its own training in four ways, with and without the pack: `python examples/self_healing.py`.

One sample in 500 holds a NaN, a weight turns NaN, the learning rate bursts, and 40 batches have wrong labels.
"""

import math

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_gradkit as kit

FEATURES, CLASSES, BATCH_SIZE, STEPS = 32, 10, 64, 600


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CLASSES)
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = F.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3)

    @torch.no_grad()
    def accuracy(self) -> float:
        """On held-out samples."""
        x, y = samples(5000, seed=1000).tensors
        return (self.layers(x).argmax(dim=1) == y).float().mean().item()


def samples(count: int, seed: int, with_nan: float = 0.0) -> TensorDataset:
    """Noisy points around one centre for each class. The share `with_nan` of them has a NaN."""
    centres = 0.6 * torch.randn(CLASSES, FEATURES, generator=torch.Generator().manual_seed(12345))
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(CLASSES, (count,), generator=generator)
    x = centres[y] + torch.randn(count, FEATURES, generator=generator)
    x[torch.rand(count, generator=generator) < with_nan, 0] = math.nan
    return TensorDataset(x, y)


class Sabotage(pl.Callback):
    def on_train_batch_start(self, trainer: pl.Trainer, model: Classifier, batch: list[Tensor], step: int) -> None:
        if step == 150:
            model.layers[2].weight.data[0, 0] = math.nan
        trainer.optimizers[0].param_groups[0]["lr"] = 3.0 if 300 <= step < 304 else 3e-3
        if 530 <= step < 570:
            batch[1].add_(1).remainder_(CLASSES)


def train(callbacks: list[pl.Callback], *, broken: bool, logs: bool = False) -> float:
    pl.seed_everything(0, verbose=False)
    model = Classifier()
    data = samples(STEPS * BATCH_SIZE, seed=0, with_nan=0.002 if broken else 0.0)
    trainer = pl.Trainer(
        callbacks=[*callbacks, Sabotage()] if broken else callbacks,
        accelerator="cpu",
        max_epochs=1,
        logger=logs,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(data, BATCH_SIZE, shuffle=True))
    return model.accuracy()


if __name__ == "__main__":
    clean, stock = train([], broken=False), train([], broken=True)
    report = kit.GradientReport()
    healed = train([kit.GradientGuard(drop_bad_samples=True), kit.DivergenceRollback(), report], broken=True, logs=True)
    print(f"Held-out accuracy: {clean:.1%} clean, {stock:.1%} broken, {healed:.1%} broken and healed")
    print(f"The rollbacks and the dropped samples are in {report.path}")
