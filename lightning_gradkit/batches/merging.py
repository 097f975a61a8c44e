"""One result from the results of a split batch's chunks."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from lightning_gradkit.batches.columns import nested_like, packed_like
from lightning_gradkit.batches.containers import DICT, GRAPH, TENSOR_DICT, Attribute, container_of
from lightning_gradkit.batches.errors import UnknownLayoutError
from lightning_gradkit.batches.graphs import is_collated, joined_graphs
from lightning_gradkit.batches.joining import Evidence, Guess, joined, token_counts
from lightning_gradkit.batches.lists import is_list, is_scalar, look_alike
from lightning_gradkit.batches.names import Names
from lightning_gradkit.batches.records import are_parts
from lightning_gradkit.batches.trees import DEEPEST
from lightning_gradkit.ops.tensors import on_one_device

_LARGEST, _SMALLEST = Names(r"max(_\w+)?|\w+_max"), Names(r"min(_\w+)?|\w+_min")
_SUMS = Names(r"(sum|count)(_\w+)?|\w+_(sum|counts?)|counts|(n|num)_correct")
_HITS = Names(r"(\w+_)?correct")
_SHARES = Names(r"(\w+_)?(share|pct|percent\w*|frac\w*|ratio|mean|avg|average|prop\w*|prob\w*|p|rate)_\w+")
_PLACES = Names(r"(\w+_)?(id|idx|index|epoch|step|class|cls|label|layer|fold|rank)")


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """Values of no weight are left out, since the mean over no tokens is NaN."""
    total = sum(weights)
    if not total:
        return values[0]
    return sum(value * (weight / total) for value, weight in zip(values, weights, strict=True) if weight)


class Clues(NamedTuple):
    """What a caller knows of the chunks' outputs beyond their values, and wants to be told.

    Attributes:
        rebuilt: From the chunks' values of a scalar, that of the whole batch; None if it is not known.
        weights: From the same, their own weights; None to take those of the chunks.
        note: See `Evidence`.
        is_prediction: See `Evidence`.
    """

    rebuilt: Callable[[Sequence[Any]], Any] = lambda _: None
    weights: Callable[[Sequence[Any]], Sequence[float] | None] = lambda _: None
    note: Callable[[Guess, str], None] = lambda *_: None
    is_prediction: bool = False


_NO_CLUES = Clues()


def merged(
    values: Sequence[Any],
    sizes: Sequence[int],
    weights: Sequence[float],
    chunks: Sequence[Any] = (),
    clues: Clues = _NO_CLUES,
    on_ragged: Callable[[], None] = lambda: None,
) -> Any:
    """The output that the whole batch would have given, as far as the outputs of its chunks show it.

    Containers are merged entry by entry. What has rows for each sample or token is joined, by the rule
    in `joining.joined`. What has the same shape whatever the chunk, as a scalar or a value for each
    class does, is reduced: floats are averaged by weight, and integers, which count something, are
    added. A name such as `max_logit`, `min_length` or `loss_sum` chooses that reduction instead.

    A Python int that is the same in all chunks is taken for a constant, such as a batch index, unless it
    is their size or weight. Like text, flags and anything else, it comes from the last chunk.

    Args:
        values: The output of each chunk.
        sizes: The samples in each chunk.
        weights: What each chunk's means are over, such as its samples or its tokens.
        chunks: The chunks themselves. Their shapes tell flattened tokens from a value for each class.
        clues: What else is known.
        on_ragged: See `Evidence`.

    Example:
        >>> outputs = [{"rows": torch.ones(2), "per_class": torch.ones(10)} for _ in range(2)]
        >>> {name: len(value) for name, value in merged(outputs, [2, 2], [2, 2]).items()}
        {'rows': 4, 'per_class': 10}
    """
    tokens = token_counts(chunks[-1], sizes[-1]) if chunks else None
    evidence = Evidence(
        sizes, weights, tokens=tokens, is_prediction=clues.is_prediction, note=clues.note, on_ragged=on_ragged
    )
    return _Merge(evidence, clues).of(values)


@dataclass
class _Merge:
    evidence: Evidence
    clues: Clues
    depth: int = 0
    done: dict[tuple[int, ...], Any] = field(default_factory=dict)

    def of(self, values: Sequence[Any]) -> Any:
        present = [index for index, value in enumerate(values) if value is not None]
        if 0 < len(present) < len(values):
            self.evidence.on_ragged()
        if len(present) < 2:
            return values[present[0] if present else -1]
        if len(present) < len(values):
            among = replace(self, evidence=self.evidence.among(present), clues=_NO_CLUES)
            return among.of([values[index] for index in present])
        last = values[-1]
        if (whole := self.clues.rebuilt(values)) is not None:
            return whole
        if all(type(value) in (int, float) for value in values):
            return self._numbers(values)
        if any(isinstance(value, Tensor) for value in values):
            return self._tensors(values)
        if any(type(value) is not type(last) for value in values):
            return self._last(values)
        if (pandas := sys.modules.get("pandas")) and isinstance(last, (pandas.DataFrame, pandas.Series)):
            is_counted = all(each.index.equals(pandas.RangeIndex(len(each))) for each in values)
            return pandas.concat(values, ignore_index=is_counted)
        if isinstance(last, (np.ndarray, np.generic)):
            return self._arrays(values)
        if isinstance(last, torch.Size):
            return self._shape(values)
        if isinstance(last, PackedSequence):
            return packed_like(last, [sample for value in values for sample in unpack_sequence(value)])
        if is_list(last) and self._hold_samples(values):
            items = [item for value in values for item in value]
            return items if isinstance(last, list) else tuple(items)
        return self._containers(values)

    def _numbers(self, values: Sequence[Any]) -> Any:
        evidence = self.evidence
        counts = list(values) in (list(evidence.sizes), list(evidence.weights)) and type(values[-1]) is int
        counts &= evidence.name not in _PLACES
        if len(set(values)) == 1 and not counts and not self._are_sums(values):
            return values[-1]
        dtype = torch.int64 if all(type(value) is int for value in values) else torch.float64
        return self._reduced([torch.tensor(value, dtype=dtype) for value in values]).item()

    def _are_sums(self, values: Sequence[Any]) -> bool:
        """A number of hits is whole also as a float, and their share seldom is."""
        name = self.evidence.name
        is_of_hits = name in _HITS and name not in _SHARES
        return name in _SUMS or (is_of_hits and not any(torch.as_tensor(value % 1).any() for value in values))

    def _tensors(self, values: Sequence[Any]) -> Any:
        model = next(value for value in values if isinstance(value, Tensor))
        if not all(isinstance(value, (Tensor, int, float)) for value in values):
            return self._last(values)
        tensors = [value if isinstance(value, Tensor) else model.new_tensor(value) for value in values]
        tensors = on_one_device(tensors)
        if model.is_nested:
            return nested_like(model, [sample for tensor in tensors for sample in tensor.unbind()])
        if model.dim() and all(tensor is model for tensor in tensors) and set(self.evidence.sizes) != {len(model)}:
            return model
        whole = joined(tensors, self.evidence)
        if whole is None and len({tensor.shape for tensor in tensors}) == 1 and model.dtype is not torch.bool:
            return self._reduced(tensors)
        return self._last(tensors) if whole is None else whole

    def _shape(self, values: Sequence[torch.Size]) -> Any:
        """Chunks of one size do not show whether a shape counts them, unless it is a distribution's."""
        sizes, name = tuple(self.evidence.sizes), self.evidence.name
        columns = list(zip(*values, strict=False))
        is_clear = len(set(sizes)) > 1 or name == "_batch_shape"
        if not (is_clear and sizes in columns and len(set(map(len, values))) == 1):
            return self._last(values)
        rows = columns.index(sizes)
        return torch.Size([sum(each) if dim == rows else max(each) for dim, each in enumerate(columns)])

    def _arrays(self, values: Sequence[Any]) -> Any:
        if values[-1].dtype.kind in "bifc" or values[-1].dtype == np.uint8:
            whole = self._tensors([torch.from_numpy(np.array(value)) for value in values]).numpy()
            return whole if isinstance(values[-1], np.ndarray) else whole[()]
        per_sample = [value.shape[:1] for value in values] == [(size,) for size in self.evidence.sizes]
        return np.concatenate(values) if per_sample else self._last(values)

    def _reduced(self, values: list[Tensor]) -> Tensor:
        name, weights = self.evidence.name, self.clues.weights(values) or self.evidence.weights
        if name in _LARGEST or name in _SMALLEST:
            return torch.stack(values).amax(0) if name in _LARGEST else torch.stack(values).amin(0)
        is_mean = (values[-1].is_floating_point() or values[-1].is_complex()) and not self._are_sums(values)
        if is_mean and not (values[-1].dim() or self.evidence.is_per_class) and self._differ(values):
            self.evidence.guess(Guess.BY_ROWS)
        return weighted_mean(values, weights) if is_mean else sum(values[1:], values[0])

    def _hold_samples(self, lists: Sequence[Sequence[Any]]) -> bool:
        lengths, sizes = [len(items) for items in lists], list(self.evidence.sizes)
        if len(set(lengths)) > 1:
            if lengths != sizes or not isinstance(lists[0], list):
                self.evidence.on_ragged()
            if lengths != sizes and all(map(_holds_steps, lists, sizes)):
                self.evidence.guess(Guess.STEPS)
            return True
        is_text = all(type(item) is str for each in lists for item in each) and any(each != lists[0] for each in lists)
        if is_text and len(set(sizes)) == 1 and not lengths[0] % sizes[0] and isinstance(lists[0], list):
            return True
        if lengths != sizes and are_parts(lists, self.evidence):
            return True
        if lengths != sizes or not all(map(look_alike, lists)):
            return False
        items = [item for each in lists for item in each]
        if self.evidence.is_per_class and all(type(item) in (int, float) for item in items):
            self.evidence.guess(Guess.SHAPE)
            return not self.evidence.is_surely_per_class
        # `(predictions, targets)` from chunks of two samples is as long as they are.
        if all(isinstance(item, Tensor) and not item.is_nested for item in items):
            have_rows = all(item.dim() and len(item) == sizes[0] for item in items)
            return not have_rows and (isinstance(lists[0], list) or items[0].dim() > 0)
        return isinstance(lists[0], list) or all(map(is_scalar, items))

    def _containers(self, values: Sequence[Any]) -> Any:
        last, kind, key = values[-1], container_of(values[-1]), tuple(map(id, values))
        if kind is None or self.depth >= DEEPEST or key in self.done or len(set(key)) == 1:
            return self._last(values) if kind is None else self.done.get(key, last)
        if kind is GRAPH:
            try:
                return joined_graphs(values) if is_collated(last) else last
            except UnknownLayoutError:
                return last
        if kind is TENSOR_DICT and last.batch_dims:
            return torch.cat(list(values))
        blank = kind.blank(last)
        self.done[key] = last if blank is None else blank
        entries = [kind.entries(value) for value in values]
        keys = {key: None for each in entries for key in each} if kind is DICT else entries[-1]
        beside = [value for value in entries[-1].values() if isinstance(value, Tensor) and not value.is_nested]
        whole = {name: self._below(name, beside).of([each.get(name) for each in entries]) for name in keys}
        self.done[key] = kind.filled(last, blank, whole)
        return self.done[key]

    def _last(self, values: Sequence[Any]) -> Any:
        if self._differ(values):
            self.evidence.guess(Guess.LAST)
        return values[-1]

    def _differ(self, values: Sequence[Any]) -> bool:
        """Only for a caller who is told of guesses, since this waits for the device."""
        return self.clues is not _NO_CLUES and not all(_is_same(value, values[-1]) for value in values)

    def _below(self, key: Any, beside: list[Tensor]) -> "_Merge":
        name = key.name if type(key) is Attribute else key if isinstance(key, str) else self.evidence.name
        evidence = replace(self.evidence, name=name.rpartition("/")[2], beside=[tensor.shape for tensor in beside])
        return _Merge(evidence, self.clues, self.depth + 1, self.done)


def _holds_steps(items: Sequence[Any], size: int) -> bool:
    """Whether it is a tuple of tensors that each have all rows, or several for each, as beams are."""
    return type(items) is tuple and all(
        isinstance(each, Tensor) and each.dim() and not len(each) % size for each in items
    )


def _is_same(value: Any, other: Any) -> bool:
    """Another library's `==` may raise or give an array, so its objects are taken to differ."""
    if isinstance(value, Tensor) and isinstance(other, Tensor):
        return value.equal(other)
    return value is other or (
        type(value) is type(other) and type(value) in (str, bytes, bool, torch.device) and value == other
    )
