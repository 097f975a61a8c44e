"""A WGAN with a gradient penalty, in manual optimisation and real fp16: `python gan.py [batches]`.

It learns a ring of points, and prints how far its samples lie from the ring before and after.
"""

import math
import sys

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lightning_gradkit as kit

RADIUS, CRITIC_STEPS, BATCH_SIZE = 2.0, 3, 128


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


class RingGAN(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = mlp(4, 2), mlp(2, 1)

    def forward(self, count: int) -> Tensor:
        return self.generator(torch.randn(count, 4, device=self.device)).float()

    def penalty(self, real: Tensor, fake: Tensor) -> Tensor:
        between = torch.lerp(real, fake, torch.rand_like(real[:, :1])).requires_grad_()
        # A plain autograd.grad would underflow in fp16. The mean keeps the scaled gradient in range.
        (slope,) = kit.unscaled_grad(self, self.critic(between).float().mean(), between, create_graph=True)
        return ((len(real) * slope).norm(dim=1) - 1).square().mean()

    def training_step(self, real: Tensor, batch_idx: int) -> None:
        critic_optimizer, generator_optimizer = self.optimizers()
        fake = self(len(real)).detach()
        distance = self.critic(real).float().mean() - self.critic(fake).float().mean()
        critic_optimizer.zero_grad()
        self.manual_backward(0.1 * self.penalty(real, fake) - distance)
        critic_optimizer.step()
        self.log("distance", distance, prog_bar=True)

        if batch_idx % CRITIC_STEPS == 0:
            generator_optimizer.zero_grad()
            self.manual_backward(-self.critic(self(len(real))).float().mean())
            generator_optimizer.step()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(part.parameters(), 1e-3, betas=(0.5, 0.9)) for part in (self.critic, self.generator)]

    @torch.no_grad()
    def distance_from_ring(self) -> float:
        return (self(2000).norm(dim=1) - RADIUS).abs().mean().item()


if __name__ == "__main__":
    pl.seed_everything(0)
    angles = 2 * math.pi * torch.rand(BATCH_SIZE * (int(sys.argv[1]) if len(sys.argv) > 1 else 1500))
    ring = DataLoader(RADIUS * torch.stack([angles.cos(), angles.sin()], dim=1), BATCH_SIZE)
    model = RingGAN()
    before = model.distance_from_ring()
    callbacks = [kit.GradientGuard(), kit.GradientStatsLogger()]
    pl.Trainer(max_epochs=1, plugins=[kit.GradKitPrecision("16-mixed")], callbacks=callbacks).fit(model, ring)
    print(f"Mean distance from the ring: {before:.2f} before, {model.distance_from_ring():.2f} after")
