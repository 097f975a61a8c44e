"""Whether the chunks' tensors are parts of one longer tensor, and that tensor if they are."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from lightning_gradkit.batches.names import Names
from lightning_gradkit.batches.trees import tensors_in

IGNORED_LABEL = -100

_PER_CLASS = Names(
    r"\w*((per|by)_(class|label|expert|layer|head)|confusion|confmat|histogram)\w*"
    r"|class_(\w+_)?((count|sum|mean|total|iou|recall|precision|freq)s?|correct|acc|accuracy|dice|f1|ap)"
)
_OF_CLASSES = Names(r"class_\w+")
_CLASS_OF_A_ROW = Names(r"class_(\w*(logit|prob|pred|score|label|target|token|emb|mask|name)\w*|ids?|idx|ind(ex|ices))")
_MASKS = Names(r"\w*masks?")
_PER_ROW = Names(r"\w*(logits|preds|predictions?|labels|targets?|y|y_hat|ids|tokens|per_token\w*|token_loss\w*)")


class Guess(Enum):
    """What was done with a value that the chunks do not show how to rebuild, and what to do about it."""

    BY_ROWS = (
        "is the mean of the chunks' values by their rows. That is exact if it is a mean over rows that do not affect "
        "each other. If not, log a torchmetrics object in its place, or use smaller batches"
    )
    SHAPE = (
        "has the same shape in chunks of one size, which does not show whether and where it has rows. Check its shape, "
        "and give it one row for each sample along dimension 0"
    )
    PAIRS = "has a value for each pair of rows, and is 0 for rows of different chunks. Use smaller batches"
    PADDED = (
        "has another width in each chunk and is padded with 0, which need not be your padding token. Pad it to a "
        "fixed width, or decode it in the step"
    )
    STEPS = (
        "has another number of entries in each chunk, as the scores of `generate()` may, and they are put end to end. "
        "Stack and pad them to a fixed length in the step"
    )
    LAST = "differs between the chunks, and is only the last one's. Return tensors or lists with a row for each sample"


@dataclass(frozen=True)
class Evidence:
    """What is known about one output of a batch's chunks, apart from its values.

    Attributes:
        name: Its key.
        beside: The shapes of the last chunk's other outputs.
        tokens: The lengths that the last chunk's inputs have when flattened, if the inputs are known.
        is_prediction: Whether it is more likely to have rows than to describe its whole chunk.
        note: Is told of each guess, and of the name.
        on_ragged: Is called where parts are padded, are missing, or are lists that may not hold samples.
    """

    sizes: Sequence[int]
    weights: Sequence[float]
    name: str = ""
    beside: Sequence[torch.Size] = ()
    tokens: frozenset[int] | None = None
    is_prediction: bool = False
    note: Callable[[Guess, str], None] = lambda *_: None
    on_ragged: Callable[[], None] = lambda: None

    @property
    def is_per_class(self) -> bool:
        """Whether the name suggests it. Unless it says so outright, a length that is the rows' counts for more."""
        return self.is_surely_per_class or (self.name in _OF_CLASSES and self.name not in _CLASS_OF_A_ROW)

    @property
    def is_surely_per_class(self) -> bool:
        return self.name in _PER_CLASS

    def guess(self, kind: Guess) -> None:
        self.note(kind, self.name)

    def among(self, chunks: list[int]) -> "Evidence":
        return replace(self, sizes=[self.sizes[i] for i in chunks], weights=[self.weights[i] for i in chunks])


def token_counts(chunk: Any, size: int) -> frozenset[int]:
    """The last dimension of a float tensor holds features. A causal loss leaves out one position of each row."""
    counts, shifted, features = set[int](), set[int](), set[int]()
    for _, tensor in tensors_in(chunk):
        if not tensor.is_nested:
            dims = tensor.shape[:-1] if tensor.is_floating_point() and tensor.dim() > 1 else tensor.shape
            counts |= {math.prod(dims[:end]) for end in range(1, len(dims) + 1)}
            shifted |= {size * (width - 1) for width in dims[1:2]}
            features |= set(tensor.shape[len(dims) :])
    return frozenset(counts | (shifted - features))


def joined(values: list[Tensor], evidence: Evidence) -> Tensor | None:
    """The tensors end to end, or None if each describes its whole chunk. The first rule that applies decides.

    1. Lengths that differ between chunks are rows: of samples, or of tokens. They are joined, and padded to
       the greatest width with -100 if they hold that label, and otherwise with 0.
    2. A dimension 1 that follows uneven chunk sizes holds the samples, as in `(time, batch)`.
    3. One length is not rows under a name such as `per_class_f1`, except in `(chunk size, classes)`. Nor is it for
       chunks of different sizes, unless it is the weight of each. A later dimension may then be in proportion to them.
    4. For chunks of one size, that size is a row for each sample. Any other length is flattened tokens only
       with evidence: the weights, the name, the shapes of the inputs and of other outputs, or the values.
       Failing that, a dimension 1 of that size holds the samples, if dimension 0 is as long as the inputs' rows.
    5. A prediction is joined all the same, if its shape allows that.
    """
    sizes = list(evidence.sizes)
    dims = max(value.dim() for value in values)
    # `squeeze()` takes the batch dimension from a chunk of one sample.
    values = [v[None] if size == 1 and v.dim() == dims - 1 else v for v, size in zip(values, sizes, strict=True)]
    if evidence.is_prediction and ("loss" in evidence.name or _is_constant(values)):
        evidence = replace(evidence, is_prediction=False)
    if not dims and evidence.is_prediction and set(sizes) == {1}:
        dims, values = 1, [value[None] for value in values]
        evidence.guess(Guess.SHAPE)
    if not dims or any(value.dim() != dims for value in values):
        return None
    dim = _dimension_of_rows(values, evidence)
    return None if dim is None else _padded_cat(values, dim, evidence)


def _dimension_of_rows(values: list[Tensor], evidence: Evidence) -> int | None:
    sizes, dims = list(evidence.sizes), values[0].dim()
    lengths, even = [len(value) for value in values], len(set(sizes)) == 1
    second_follows = dims > 1 and [value.size(1) for value in values] == sizes
    if second_follows and not even:
        if lengths == sizes:
            evidence.guess(Guess.PAIRS)
        return 0 if lengths == sizes else 1
    if len(set(lengths)) > 1:
        return 0
    if evidence.is_per_class:
        return 0 if lengths == sizes and _has_rows_of_classes(values[-1], evidence) else None
    if not even:
        later = (dim for dim in range(1, dims) if _is_in_proportion([value.size(dim) for value in values], sizes))
        return 0 if lengths == list(evidence.weights) else next(later, None)
    if lengths == sizes:
        if second_follows and sizes[0] > 2 and evidence.name not in _PER_ROW:
            evidence.guess(Guess.SHAPE)
        return 0
    if second_follows and dims > 2:
        return 1
    if evidence.name not in _PER_ROW:
        evidence.guess(Guess.SHAPE)
    if _are_tokens(values, evidence):
        return 0
    is_time = lengths[0] > 1 and lengths[0] * sizes[0] in (evidence.tokens or ())
    if second_follows and (is_time or evidence.is_prediction):
        return 1
    fewer, more = sorted([max(lengths[0], 1), sizes[0]])
    return 0 if evidence.is_prediction and not more % fewer else None


def _has_rows_of_classes(value: Tensor, evidence: Evidence) -> bool:
    """For a value of each class that is as long as its chunk."""
    evidence.guess(Guess.SHAPE)
    return not evidence.is_surely_per_class or (value.dim() > 1 and value.size(1) != len(value))


def _is_constant(values: list[Tensor]) -> bool:
    return values[0].is_floating_point() and all(value.equal(values[0]) for value in values[1:])


def _is_in_proportion(lengths: list[int], sizes: list[int]) -> bool:
    return all(length * sizes[0] == lengths[0] * size > 0 for length, size in zip(lengths, sizes, strict=True))


def _are_tokens(values: list[Tensor], evidence: Evidence) -> bool:
    """Whether one length, from chunks of one size, is that of their flattened tokens and not of the classes."""
    last, size = values[-1], evidence.sizes[-1]
    length = len(last)
    if all(weight == length for weight in evidence.weights) or evidence.name in _PER_ROW:
        return True
    is_square = last.dim() == 2 and last.size(1) == length
    if is_square or any(len(shape) > 1 and shape[-1] == length != shape[0] for shape in evidence.beside):
        return False  # a confusion matrix, or as long as the logits are wide
    is_whole = not (last.is_floating_point() or last.is_complex() or last.dtype is torch.bool)
    if is_whole and last.dim() == 1 and [int(value.sum()) for value in values] == list(evidence.weights):
        return False  # a count for each class
    if evidence.tokens is not None:
        return length in evidence.tokens
    if length % size:
        return False
    if last.dim() > 1 or any(len(shape) > 1 and shape[0] == length != shape[1] for shape in evidence.beside):
        return True
    if last.is_floating_point() or last.is_complex():
        return False
    # Counts for each class add up to no more than was counted.
    most = max(size, *evidence.weights)
    return last.dtype is torch.bool or any(bool(value.min() < 0 or value.sum() > most) for value in values if length)


def _padded_cat(values: list[Tensor], dim: int, evidence: Evidence) -> Tensor:
    widest = [max(widths) for widths in zip(*(value.shape for value in values), strict=True)]
    shapes = [torch.Size([*widest[:dim], value.size(dim), *widest[dim + 1 :]]) for value in values]
    if shapes == [value.shape for value in values]:
        return torch.cat(values, dim)
    evidence.on_ragged()
    are_labels = values[-1].dtype is torch.int64 and any((value == IGNORED_LABEL).any() for value in values)
    if values[-1].dtype in (torch.int32, torch.int64) and not are_labels and evidence.name not in _MASKS:
        evidence.guess(Guess.PADDED)
    padded = [value.new_full(shape, IGNORED_LABEL * are_labels) for value, shape in zip(values, shapes, strict=True)]
    for target, value in zip(padded, values, strict=True):
        target[tuple(map(slice, value.shape))] = value
    return torch.cat(padded, dim)
