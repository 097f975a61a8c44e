import pytest
import torch
from tensordict import TensorDict, tensorclass
from tensordict.nn import TensorDictModule
from torch import nn

from tests.ecosystem.harness import SAMPLES, Case, Wrapped, assert_exact, each_plan

STEPS = 6


@tensorclass
class Trajectories:
    observation: torch.Tensor
    next: TensorDict


def trajectory(index):
    generator = torch.Generator().manual_seed(index)
    outcome = {"reward": torch.randn(STEPS, 1, generator=generator), "valid": torch.arange(STEPS) <= index * 2 % STEPS}
    return TensorDict({"observation": torch.randn(STEPS, 4, generator=generator), "next": outcome}, batch_size=[STEPS])


def stacked(samples):
    batch = torch.stack(samples)
    return batch.apply(lambda value: value.to(torch.get_default_dtype()) if value.is_floating_point() else value)


def as_class(samples):
    batch = stacked(samples)
    return Trajectories(batch["observation"], batch["next"], batch_size=batch.batch_size)


def value_loss(critic, batch):
    """The critic writes its output into the batch."""
    batch = critic(batch)
    errors, valid = (batch["value"] - batch["next", "reward"]).squeeze(-1).pow(2), batch["next", "valid"]
    return (errors * valid).sum() / valid.sum()


def class_loss(critic, batch):
    return (critic(batch.observation) - batch.next["reward"])[batch.next["valid"]].pow(2).mean()


@each_plan
@pytest.mark.parametrize(("collate", "loss_of"), [(stacked, value_loss), (as_class, class_loss)])
def test_the_gradient_is_that_of_one_big_batch(collate, loss_of, plan):
    layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    critic = TensorDictModule(layers, in_keys=["observation"], out_keys=["value"])
    assert_exact(Case(Wrapped(critic, loss_of), [trajectory(index) for index in range(SAMPLES)], collate, len), plan)
