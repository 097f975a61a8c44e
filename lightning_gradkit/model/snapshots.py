"""Copies of the state that a forward pass or an optimizer changes, so that it can be undone."""

import copy
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gradkit.model.bindings import Bindings
from lightning_gradkit.model.buffers import BufferSnapshot as BufferSnapshot
from lightning_gradkit.model.metric_search import Metrics
from lightning_gradkit.model.metric_states import ListCopies, MetricSnapshot
from lightning_gradkit.model.tree import ModuleTree
from lightning_gradkit.ops.copies import Copier
from lightning_gradkit.ops.foreach import clone_all, copy_all_, is_plain
from lightning_gradkit.ops.room import Kept, Room
from lightning_gradkit.ops.tensors import local


class ModuleState:
    """Takes snapshots of a model's buffers and metrics, including those that are added in mid-run.

    Without the run's `room`, large copies go to the host.
    """

    def __init__(self, model: nn.Module, room: Room | None = None) -> None:
        self._tree = ModuleTree(model)
        self._room = room or Room()
        self._copier = Copier(self._room)
        self._modules: list[nn.Module] = []
        self._metrics = Metrics([], [], [])
        self._lists = ListCopies()
        self._empty: Snapshot | None = None

    def bindings(self) -> Bindings:
        """Of the modules that the latest snapshot found."""
        return Bindings(self._modules)

    def snapshot(self) -> "Snapshot":
        self._follow_changes()
        if self._metrics.single or any(map(attrgetter("_buffers"), self._modules)):
            return self._snapshot()
        self._empty = self._empty or self._snapshot()
        return self._empty

    def metric_snapshot(self) -> MetricSnapshot:
        """Of the metrics that the latest snapshot found."""
        return MetricSnapshot(self._metrics, self._copy_states, self._lists)

    def _snapshot(self) -> "Snapshot":
        return Snapshot(BufferSnapshot(self._modules, self._copier), self.metric_snapshot())

    def _copy_states(self, values: list[Tensor]) -> list[Tensor]:
        if self._room.grants(self, Kept.STATE, values):
            return clone_all(values)
        return [value.detach().to("cpu" if is_plain(value) else value.device, copy=True) for value in values]

    def _follow_changes(self) -> None:
        if (modules := self._tree.modules()) is not self._modules:
            self._modules, self._metrics = modules, Metrics.of(modules)
        elif self._metrics.loose and self._metrics.are_replaced(modules[0]):
            self._metrics = Metrics.of(modules)


class Snapshot(NamedTuple):
    """Buffers and torchmetrics state."""

    buffers: BufferSnapshot
    metrics: MetricSnapshot

    def restore(self) -> None:
        self.buffers.restore()
        self.metrics.restore(set(map(id, self.metrics.metrics)))


class OptimizerSnapshot:
    """Weights and state from before a step, for optimizers that move the weights between closure calls."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._weights = clone_all([local(parameter) for parameter in self._parameters])
        # Some keep a counter beside the parameters' dicts.
        states = {key: own if isinstance(own, dict) else {None: own} for key, own in optimizer.state.items()}
        copies = iter(clone_all([v for state in states.values() for v in state.values() if isinstance(v, Tensor)]))
        # LBFGS replaces the entries of its history lists and never writes into them.
        copied = {
            key: {name: next(copies) if isinstance(v, Tensor) else copy.copy(v) for name, v in state.items()}
            for key, state in states.items()
        }
        self._state = {key: state.get(None, state) for key, state in copied.items()}

    @torch.no_grad()
    def restore(self) -> None:
        copy_all_([local(parameter) for parameter in self._parameters], self._weights)
        self._optimizer.state.clear()
        self._optimizer.state.update(self._state)
