"""Telling a loss that loops over the rows of its batch from one that has several terms over all of them."""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import combinations, takewhile

from lightning_gradkit.ops.nodes import Node, Value, ignores_batch

# One node of these gives all the parts.
_PARTS = frozenset({"Unbind", "Split", "SplitWithSizes"})
_SELECTIONS = _PARTS | {"Select", "Slice", "Index", "IndexSelect", "MaskedSelect"}
# Which operand of these is the data, by convention. The others are weights, also if they have been computed.
_DATA_OPERAND = {"Mm": 0, "Mv": 0, "Addmm": 1, "Convolution": 0}
MOST_COMPARED = 8


class Looks(Enum):
    """What a loss's graph makes of its terms."""

    LOOP = auto()
    MAYBE_LOOP = auto()
    MAYBE_HEADS = auto()
    HEADS = auto()


def looks_of(terms: Sequence[Value], alike: Sequence[Value], samples: int) -> Looks:
    """`alike` are the terms of one kind that the loss divides by the number of rows."""
    picks = [pick for term in terms if (pick := _picked_row(term, samples)) is not None]
    # `sources, targets = pairs` picks rows too, but a loop leaves a term for each row of the same tensor.
    rows = {(pick.inputs[0].node, _row_index(pick)) for pick in picks}
    if len(rows) > len({source for source, _ in rows}):
        return Looks.LOOP
    if samples == 1 and any(alike or pick.op == "Unbind" for pick in picks):
        return Looks.LOOP
    # One row may have as many tokens as the batch has rows, and so seem to take them all.
    partial = [term for term in terms if not takes_all_rows(term, samples)]
    if picks or len(alike) != samples or not partial or not all(term in alike for term in partial):
        return Looks.HEADS
    return _compared(alike, samples)


def holds_one(value: Value) -> bool:
    """Whether it joins a list of one tensor."""
    return value.op in ("Stack", "Cat") and len(value.node.next_functions) == 1


def takes_all_rows(term: Value, samples: int) -> bool:
    shapes = [value.shape for value in term.chain() if value.op != "AccumulateGrad"]
    return _picked_row(term, samples) is None and any(len(shape) > 1 and shape[0] == samples for shape in shapes)


def ends_on_all_rows(term: Value, samples: int) -> bool:
    """Whether it has the batch's rows after its last selection, which one object of a row has not."""
    for value in term.chain():
        if value.op != "AccumulateGrad" and len(value.shape) > 1 and value.shape[0] == samples:
            return True
        if _selects_rows(value, samples):
            break
    return False


def are_heads(terms: Sequence[Value], samples: int) -> bool:
    return _compared(terms, samples) is not Looks.MAYBE_LOOP


def _compared(terms: Sequence[Value], samples: int) -> Looks:
    """A model may have as many heads as the batch has rows. Any two have weights of their own, or common data.

    Rows that each pick one of a few heads show the first sign too, but not in every pair. Rows that are masked out of
    one tensor show the second.
    """
    pairs = list(combinations([_unselected(term, samples) for term in terms[:MOST_COMPARED]], 2))
    unclear = [pair for pair in pairs if not _has_own_weights(*pair)]
    if pairs and not unclear:
        return Looks.HEADS
    return Looks.MAYBE_HEADS if pairs and all(_share_data(*pair, samples) for pair in unclear) else Looks.MAYBE_LOOP


def _has_own_weights(first: dict[Node, Value], second: dict[Node, Value]) -> bool:
    return any(v.op == "AccumulateGrad" and ignores_batch(v) for node, v in first.items() if node not in second)


def _share_data(first: dict[Node, Value], second: dict[Node, Value], samples: int) -> bool:
    pending, seen = [next(iter(first.values()))], set()
    while pending:
        value = pending.pop()
        if value.node in second:
            if not (value.op in _PARTS and _selects_rows(value, samples)) and not ignores_batch(value):
                return True
        elif value.node not in seen and not _selects_rows(value, samples):
            seen.add(value.node)
            pending += _data_inputs(value)
    return False


def _data_inputs(value: Value) -> list[Value]:
    if value.op not in _DATA_OPERAND:
        return value.inputs
    node, output = value.node.next_functions[_DATA_OPERAND[value.op]]
    return [] if node is None else [Value(node, output)]


def _unselected(term: Value, samples: int) -> dict[Node, Value]:
    """A term and all that it comes from, down to where it selects a part of some tensor that may be its row."""
    found, pending = {term.node: term}, [term]
    while pending:
        value = pending.pop()
        for each in () if _selects_rows(value, samples) else value.inputs:
            if each.node not in found:
                found[each.node] = each
                pending.append(each)
    return found


def _selects_rows(value: Value, samples: int) -> bool:
    """Along dimension 0, or where time comes first or the rows are packed, along dimension 1."""
    if value.op not in _SELECTIONS:
        return False
    if (dim := getattr(value.node, "_saved_dim", 0)) != 1:
        return bool(dim == 0)
    first, second = value.inputs[0].shape[:2]
    return first != samples and (second == samples or (first == 1 and value.op != "Select"))


def _picked_row(term: Value, samples: int) -> Value | None:
    """The step at which a term takes one row out of the batch, if it does so near its end."""
    apart = takewhile(lambda value: not holds_one(value), term.chain())  # a lone row that is joined again is its batch
    return next((value for value in apart if _is_pick(value, samples)), None)


def _is_pick(value: Value, samples: int) -> bool:
    if value.op not in ("Select", "Unbind", "Slice", "Split") or value.node._saved_dim != 0:
        return False
    source = value.inputs[0]
    return source.shape[0] == samples and value.size * samples == source.size


def _row_index(pick: Value) -> int:
    return int(getattr(pick.node, "_saved_index", None) or getattr(pick.node, "_saved_start", None) or pick.output)
