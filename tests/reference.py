"""What each piece should do, in plain torch and float64, from the formulas in docs/. It never imports the pack.

A rule is called with a model's parameters, and changes their `.grad` in place.
"""

import copy
import math
import statistics
from dataclasses import dataclass

import numpy as np
import torch

from tests.helpers import flat

EPS = 1e-6


def total_norm(parameters, p=2):
    return float(flat(parameter.grad for parameter in parameters).norm(p))


def clip_to(parameters, limit, p=2):
    factor = min(1.0, limit / (total_norm(parameters, p) + EPS))
    for parameter in parameters:
        parameter.grad *= factor


def multiply(factor):
    def rule(parameters):
        for parameter in parameters:
            parameter.grad *= factor

    return rule


def by_norm(max_norm, norm_type=2):
    return lambda parameters: clip_to(parameters, max_norm, norm_type)


def by_value(max_value):
    def rule(parameters):
        for parameter in parameters:
            parameter.grad.clamp_(-max_value, max_value)

    return rule


def by_unit(ratio, eps=1e-3):
    def rule(parameters):
        for parameter in parameters:
            for weight, gradient in zip(*torch.atleast_2d(parameter.data, parameter.grad), strict=True):
                limit, norm = ratio * max(float(weight.norm()), eps), float(gradient.norm())
                if norm > limit:
                    gradient *= limit / max(norm, EPS)

    return rule


def autoclip(percentile=10.0, history_size=10_000):
    history = []

    def rule(parameters):
        history.append(total_norm(parameters))
        clip_to(parameters, np.percentile(history[-history_size:], percentile))

    return rule


def zclip(alpha=0.97, z_threshold=2.5, warmup_steps=25, max_norm=1.0):
    first_norms, mean, variance = [], 0.0, 0.0

    def rule(parameters):
        nonlocal mean, variance
        norm, limit = total_norm(parameters), math.inf
        if len(first_norms) < warmup_steps:
            first_norms.append(norm)
            mean, variance = statistics.fmean(first_norms), statistics.pvariance(first_norms)
        else:
            score = (norm - mean) / (math.sqrt(variance) + EPS)
            if score > z_threshold:
                norm = limit = mean + z_threshold**2 * math.sqrt(variance) / score
            mean = alpha * mean + (1 - alpha) * norm
            variance = alpha * variance + (1 - alpha) * (norm - mean) ** 2
        clip_to(parameters, min(limit, max_norm))

    return rule


def adagc(ratio=1.04, beta=0.99, warmup_steps=100, max_norm=1.0):
    gamma, steps = {}, 0

    def rule(parameters):
        nonlocal steps
        steps += 1
        if steps <= warmup_steps:
            clip_to(parameters, max_norm)
        for index, parameter in enumerate(parameters):
            norm = float(parameter.grad.norm())
            if steps <= warmup_steps:
                gamma[index] = min(gamma.get(index, math.inf), norm)
            else:
                factor = min(1.0, ratio * gamma[index] / norm)
                parameter.grad *= factor
                gamma[index] = beta * gamma[index] + (1 - beta) * factor * norm

    return rule


@dataclass
class Step:
    """One applied step. `weights` and `raw`, the gradient before any rule, map names to tensors."""

    weights: dict
    raw: dict
    applied: torch.Tensor
    loss: float

    def norm(self, group=""):
        return float(of_group(self.raw, group).norm())


def of_group(tensors, group):
    return flat(tensor for name, tensor in tensors.items() if name.startswith(group))


class Training:
    """SGD on a float64 copy of an untrained model, which has a `loss(batch)` method."""

    def __init__(self, model, lr, rules=()):
        self.model, self.lr, self.rules = copy.deepcopy(model).double(), lr, rules
        self.steps = []

    def step(self, batch, share=1.0):
        """Step on `share` times the loss of one big batch. Returns False, and does nothing, if that is not finite."""
        named = dict(self.model.named_parameters())
        parameters = list(named.values())
        self.model.zero_grad()
        loss = self.model.loss(batch)
        (share * loss).backward()
        if not math.isfinite(total_norm(parameters)):
            return False
        weights = {name: parameter.detach().clone() for name, parameter in named.items()}
        raw = {name: parameter.grad.clone() for name, parameter in named.items()}
        for rule in self.rules:
            rule(parameters)
        self.steps.append(Step(weights, raw, flat(parameter.grad for parameter in parameters), loss.item()))
        for parameter in parameters:
            parameter.data -= self.lr * parameter.grad
        return True
