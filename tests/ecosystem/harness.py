"""Trains another project's model with nothing configured, and compares with plain torch on one big batch."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

import lightning_gradkit as kit
from tests.helpers import Applied, Module, fit, flat, out_of_memory, pack_warnings, relative_error
from tests.ranks import on_ranks, parallel

# The sizes of each rank's micro-batches, and the most samples that fit.
PLANS = {
    "accumulated": ([[5, 2, 4]], None),
    "split": ([[11]], 3),
    "split to single rows": ([[5]], 1),
    "accumulated and split": ([[7, 4]], 3),
    "accumulated on 2 ranks": ([[4, 1], [2, 4]], None),
    "accumulated and split on 2 ranks": ([[5, 1], [2, 3]], 2),
}
SAMPLES = 11
each_plan = pytest.mark.parametrize("plan", PLANS)


@dataclass
class Case:
    """`collate` makes a batch from a list of samples, and `size` counts one."""

    model: Module
    samples: list
    collate: Callable
    size: Callable


class Wrapped(Module):
    def __init__(self, network, loss_of):
        super().__init__()
        self.network, self._loss_of = network, loss_of

    def loss_of(self, batch):
        return self._loss_of(self.network, batch)

    loss = loss_of


def big_batch_gradient(case, samples, dtype=torch.float64):
    model, default = copy.deepcopy(case.model).to(dtype).train(), torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        model.loss_of(case.collate(samples)).backward()
    finally:
        torch.set_default_dtype(default)
    return flat(torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())


def train(case, plan, **options):
    """Each rank's applied gradient and warnings, and the samples that they stand for."""
    sizes, fits = PLANS[plan]
    remaining = iter(case.samples)
    batches = [[case.collate([next(remaining) for _ in range(size)]) for size in own] for own in sizes]

    def run(rank):
        model, applied = copy.deepcopy(case.model).train(), Applied()
        step, fitted = model.training_step, []

        def training_step(batch, batch_idx):
            if fits and case.size(batch) > fits:
                raise out_of_memory()
            fitted.append(case.size(batch))
            return step(batch, batch_idx)

        model.training_step = training_step
        callbacks = [kit.OOMSplit()] if fits else []
        if len(sizes[0]) > 1:
            callbacks.append(kit.GradientAccumulation(len(sizes[0])))
        ranks = parallel("ddp", find_unused_parameters=True) if len(sizes) > 1 else {}
        with pack_warnings() as said:
            fit(model, batches[rank], applied, *callbacks, **ranks, **options)
        assert len(applied.gradients) == 1, said
        (gradient,) = applied.gradients
        return gradient, [text for text in said if not text.startswith("Out of memory")]

    results = on_ranks(len(sizes), run) if len(sizes) > 1 else [run(0)]
    return results, case.samples[: sum(map(sum, sizes))]


def assert_exact(case, plan):
    results, samples = train(case, plan)
    wanted = big_batch_gradient(case, samples)
    for gradient, said in results:
        assert relative_error(gradient, wanted) < 1e-5, said
        assert not said
