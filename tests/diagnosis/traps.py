"""A model in which a fault can be planted."""

import math

import torch
from torch import nn

from lightning_gradkit import GradientGuard
from tests.helpers import Module, fit, pack_warnings, regression

FORWARD, BACKWARD = 101.0, 102.0


class Trap(nn.Module):
    """Harmless, unless the batch's first target is one of the two marks."""

    def forward(self, x, mark):
        if mark == FORWARD:
            return (-1 - x.abs()).log()
        return x + (x - x.detach()).abs().sqrt() if mark == BACKWARD else x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.trap = nn.Linear(4, 4), Trap()

    def forward(self, x, mark):
        return torch.tanh(self.trap(self.linear(x), mark))


class Trapped(Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(3)), nn.Linear(4, 2)

    def loss(self, batch):
        x, y = batch
        for index, block in enumerate(self.blocks):
            x = block(x, y[0, 0] if index == 1 else 0)
        return (self.head(x).float() - y.clamp(-3, 3)).square().mean()


def planted(phase, count=6, at=4):
    batches = regression(count)
    if phase == "input":
        batches[at][0][2, 1] = math.nan
    else:
        batches[at][1][0, 0] = {"forward": FORWARD, "backward": BACKWARD}[phase]
    return batches


WHERE = {
    "input": ("the fault is in the input: batch[0] holds NaN", "blocks.0.linear"),
    "forward": ("the fault arose in forward, in `blocks.1.trap`", "blocks.1.trap"),
    "backward": ("the fault arose in backward, in `blocks.1.trap`", "blocks.1.trap"),
}


def diagnosed(model, batches, **options):
    with pack_warnings() as texts:
        fit(model, batches, GradientGuard(**options))
    return texts[0]
