"""A model with a choice of losses, and the big batch's gradient for each."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

from tests.helpers import Applied, MemoryLogger, Module, fit, flat, joined, out_of_memory, pack_warnings, relative_error

WIDTH, CLASSES = 24, 6


class Net(Module):
    """Its loss is `loss_of(outputs, labels)`. It runs out of memory above `fits` rows."""

    def __init__(self, loss_of, fits=None, middle=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 8), middle or nn.Tanh(), nn.Linear(8, CLASSES))
        self.loss_of, self.fits = loss_of, fits
        self.calls = Calls()

    def loss(self, batch):
        return self.loss_of(self.layers(batch["x"].to(self.dtype)), batch["labels"])

    def training_step(self, batch, batch_idx):
        self.calls.sizes += (len(batch["x"]),)
        if self.fits and len(batch["x"]) > self.fits:
            raise out_of_memory()
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss


class Calls:
    """Out of reach of the snapshots that undo a pass."""

    sizes = ()


def batch_of(*counts, seed=0):
    """A row for each count, whose last `count` places have a label."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(len(counts), WIDTH, 3, generator=generator)
    labels = torch.randint(CLASSES, (len(counts), WIDTH), generator=generator)
    return {"x": x, "labels": labels.masked_fill(torch.arange(WIDTH) < WIDTH - torch.tensor(counts)[:, None], -100)}


def tokens(out, labels, **options):
    return F.cross_entropy(out.flatten(0, 1), labels.flatten(), **options)


def errors(out, labels):
    return (out[..., 0] - labels.clamp(min=0)).pow(2)


def root(out, labels):
    return errors(out, labels).mean().sqrt()


def big_batch(model, batches):
    """The gradient and the loss of all rows at once, in float64."""
    model = copy.deepcopy(model).double()
    loss = model.loss(joined(batches))
    return flat(torch.autograd.grad(loss, list(model.parameters()))), loss.item()


def run(model, batches, *callbacks, **options):
    """The applied gradients, the logger, and what the run said other than that memory was short."""
    applied, logger = Applied(), MemoryLogger()
    with pack_warnings() as said:
        fit(copy.deepcopy(model), batches, applied, *callbacks, logger=logger, **options)
    return applied.gradients, logger, [text for text in said if not text.startswith("Out of memory")]


def assert_exact(model, batches, *callbacks, **options):
    (gradient,), logger, said = run(model, batches, *callbacks, **options)
    assert relative_error(gradient, big_batch(model, batches)[0]) < 1e-5
    assert not said
    return logger
