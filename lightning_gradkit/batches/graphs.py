"""Batches of PyTorch Geometric, which are taken apart and collated again by their own methods."""

import copy
from collections.abc import Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from lightning_gradkit.batches.errors import UnknownLayoutError


class GraphBatch:
    def size(self, value: Any) -> int | None:
        if is_collated(value):
            return int(value.num_graphs)
        # A sampled neighbourhood notes how many seed nodes it has.
        return next((store["batch_size"] for store in value.stores if type(store.get("batch_size")) is int), None)

    def select(self, value: Any, rows: Sequence[int]) -> Any:
        if not is_collated(value):
            raise UnknownLayoutError("it is one graph, and not a `Batch` of graphs")
        graphs = _separated(value)
        chunk = _collated(value, [graphs[row] for row in rows])
        for store, target in zip(value.stores, chunk.stores, strict=True):
            for name in _added(store, target):
                target[name] = _rows_of_added(value, store, name, rows)
        return chunk


def is_collated(graph: Any) -> bool:
    return hasattr(type(graph), "from_data_list")


def joined_graphs(batches: Sequence[Any]) -> Any:
    whole = _collated(batches[0], [graph for batch in batches for graph in _separated(batch)])
    for target, *stores in zip(whole.stores, *(batch.stores for batch in batches), strict=True):
        for name in _added(stores[-1], target):
            values = [store[name] for store in stores]
            target[name] = torch.cat(values) if isinstance(values[-1], Tensor) and values[-1].dim() else values[-1]
    return whole


def _collated(model: Any, graphs: list[Any]) -> Any:
    followed = {name[:-4] for store in model.stores for name in store if name.endswith("_ptr")}
    # A batch's own class is made on the fly, from `Batch` and the class of its graphs.
    collator: Any = next((base for base in type(model).__bases__ if hasattr(base, "from_data_list")), type(model))
    return collator.from_data_list(graphs, follow_batch=list(followed))


def _added(store: Any, collated: Any) -> list[str]:
    """The attributes that were set after collation, which taking the batch apart leaves out in silence."""
    return [name for name in store if name not in collated]


def _slices(batch: Any, store: Any) -> dict[str, Any]:
    return batch._slice_dict if store._key is None else batch._slice_dict.get(store._key, {})  # type: ignore[no-any-return]


def _separated(batch: Any) -> list[Any]:
    """The graphs. A batch keeps their bounds from collation, so a later transform can leave those out of date."""
    for store in batch.stores:
        for name, bounds in _slices(batch, store).items():
            value = store.get(name)
            is_dense = isinstance(value, Tensor) and isinstance(bounds, Tensor) and value.layout is torch.strided
            if is_dense and value.size(batch.__cat_dim__(name, value, store) or 0) != bounds[-1]:
                raise UnknownLayoutError(f"its `{name}` was resized after the graphs were collated")
    # `to_data_list` fails on a type of node that has no features, for which collation notes no bounds.
    batch = copy.copy(batch)
    types: dict[Any, Any] = {store._key: {} for store in batch.stores if store._key is not None}
    batch._slice_dict, batch._inc_dict = types | batch._slice_dict, types | batch._inc_dict
    graphs: list[Any] = batch.to_data_list()
    edges = [store.get("edge_index") for graph in graphs for store in graph.stores]
    if any(isinstance(each, Tensor) and (each < 0).any() for each in edges):
        raise UnknownLayoutError("its `edge_index` was reordered after the graphs were collated")
    return graphs


def _rows_of_added(batch: Any, store: Any, name: str, rows: Sequence[int]) -> Any:
    value = store[name]
    if isinstance(value, (str, Number)) or (isinstance(value, Tensor) and not value.dim()):
        return value
    layouts: list[Any] = [torch.arange(batch.num_graphs + 1)]
    # Integers for each node or edge may be node numbers, which a cut would have to change.
    if isinstance(value, Tensor) and (value.is_floating_point() or value.dtype is torch.bool):
        layouts += [store.get("ptr"), _slices(batch, store).get("edge_index")]
    fitting = {
        tuple(b.tolist()) for b in layouts if isinstance(value, Tensor) and b is not None and b[-1] == len(value)
    }
    if len(fitting) != 1:
        raise UnknownLayoutError(f"its `{name}` was set after collation, and does not show which graph a row is from")
    (bounds,) = fitting
    return torch.cat([value[bounds[row] : bounds[row + 1]] for row in rows])
