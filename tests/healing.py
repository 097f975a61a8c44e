"""A classifier that learns in a few dozen steps, and ways to damage its run."""

import math

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F

from lightning_gradkit.ops.tensors import local
from tests.helpers import Module, adamw

CLASSES = 4
CENTRES = torch.randn(CLASSES, 8, generator=torch.Generator().manual_seed(0))


class Classifier(Module):
    def __init__(self, norm=False, dropout=0.0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.first, self.last = nn.Linear(8, 16), nn.Linear(16, CLASSES)
        self.norm, self.dropout = nn.BatchNorm1d(16) if norm else nn.Identity(), nn.Dropout(dropout)
        self.using(adamw(0.03))

    def forward(self, x):
        return self.last(self.dropout(F.relu(self.norm(self.first(x)))))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]).float(), batch[1])


def blobs(count, seed=0, size=32, noise=0.8):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count, size), generator=generator)
    return list(zip(CENTRES[labels] + noise * torch.randn(count, size, 8, generator=generator), labels, strict=True))


def changed(batches, indices, change):
    return [change(*batch) if index in indices else batch for index, batch in enumerate(batches)]


def shifted(x, y):
    return x, (y + 1) % CLASSES


def accuracy(model, change=lambda x, y: (x, y)):
    x, y = change(*blobs(1, seed=99, size=1000)[0])
    with torch.no_grad():
        return float((model.eval()(x.to(model.device, model.first.weight.dtype)).argmax(1).cpu() == y).float().mean())


class Damage(pl.Callback):
    """Before the given batches, makes one weight NaN, or with `finite` scrambles a layer."""

    def __init__(self, *indices, finite=False, rank=None):
        self.indices, self.finite, self.rank = indices, finite, rank

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if batch_idx in self.indices and self.rank in (None, trainer.global_rank):
            weight = local(model.last.weight.data)
            weight.mul_(-3) if self.finite else weight[0, 0].fill_(math.nan)


class States(pl.Callback):
    """A copy of all that a rollback restores, after each batch, by `global_step`."""

    def __init__(self):
        self.at = {}

    def on_train_start(self, trainer, model):
        self._keep(trainer, model)

    def on_train_batch_end(self, trainer, model, *_):
        if not trainer.fit_loop._should_accumulate():
            self._keep(trainer, model)

    def _keep(self, trainer, model):
        optimizer = getattr(trainer.optimizers[0], "optim", trainer.optimizers[0])
        tensors = dict(model.state_dict())
        for name, parameter in model.named_parameters():
            tensors.update({f"{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()})
        plugin = trainer.precision_plugin.state_dict()
        tensors.update({f"{name}/master": master for name, master in plugin.get("masters", {}).items()})
        if "scale" in (scaler := plugin.get("scaler", plugin)):
            tensors["scale"] = torch.tensor([scaler["scale"], scaler["_growth_tracker"]])
        self.at[trainer.global_step] = {name: local(tensor).clone() for name, tensor in tensors.items()}

    def assert_restored(self, event):
        torch.testing.assert_close(self.at[event["step"]], self.at[event["restored_step"]], rtol=0, atol=0)
