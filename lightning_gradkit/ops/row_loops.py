"""Telling a loss that loops over the rows of its batch from one that has several terms over all of them."""

from collections.abc import Sequence
from itertools import combinations, starmap

from lightning_gradkit.ops.nodes import Node, Value, ignores_batch

# One node of these gives all the parts.
_PARTS = frozenset({"Unbind", "Split", "SplitWithSizes"})
_SELECTIONS = _PARTS | {"Select", "Slice", "Index", "IndexSelect", "MaskedSelect"}
MOST_COMPARED = 8


def is_loop_over_rows(terms: Sequence[Value], alike: Sequence[Value], samples: int) -> bool:
    """`alike` are the terms of one kind that the loss divides by the number of rows."""
    picks = [pick for term in terms if (pick := _picked_row(term, samples)) is not None]
    if samples == 1:
        return any(pick.op == "Unbind" for pick in picks)
    # `sources, targets = pairs` picks rows too, but a loop leaves a term for each row of the same tensor.
    rows = {(pick.inputs[0].node, _row_index(pick)) for pick in picks}
    if len(rows) > len({source for source, _ in rows}):
        return True
    if picks or not len(alike) == samples == sum(not takes_all_rows(term, samples) for term in terms):
        return False
    return not are_heads(alike)


def takes_all_rows(term: Value, samples: int) -> bool:
    shapes = [value.shape for value in term.chain() if value.op != "AccumulateGrad"]
    return _picked_row(term, samples) is None and any(len(shape) > 1 and shape[0] == samples for shape in shapes)


def ends_on_all_rows(term: Value, samples: int) -> bool:
    """Whether it has the batch's rows after its last selection, which one object of a row has not."""
    for value in term.chain():
        if value.op != "AccumulateGrad" and len(value.shape) > 1 and value.shape[0] == samples:
            return True
        if _selects_rows(value):
            break
    return False


def are_heads(terms: Sequence[Value]) -> bool:
    """A model may have as many heads as the batch has rows. Any two have weights of their own, or a common input.

    Rows that each pick one of a few heads show the first sign too, but not in every pair.
    """
    sources = [_unselected(term) for term in terms[:MOST_COMPARED]]
    return len(sources) > 1 and all(starmap(_are_two_heads, combinations(sources, 2)))


def _are_two_heads(first: dict[Node, Value], second: dict[Node, Value]) -> bool:
    own = [value for node, value in first.items() if node not in second and not _selects_rows(value)]
    if any(value.op == "AccumulateGrad" and ignores_batch(value) for value in own):
        return True
    shared = (each for value in own for each in value.inputs if each.node in second)
    return any(not (each.op in _PARTS and _selects_rows(each)) and not ignores_batch(each) for each in shared)


def _unselected(term: Value) -> dict[Node, Value]:
    """All that a term comes from, down to where it selects a part of some tensor that may be its row."""
    found, pending = {term.node: term}, [term]
    while pending:
        value = pending.pop()
        for each in () if _selects_rows(value) else value.inputs:
            if each.node not in found:
                found[each.node] = each
                pending.append(each)
    return found


def _selects_rows(value: Value) -> bool:
    return value.op in _SELECTIONS and getattr(value.node, "_saved_dim", 0) == 0


def _picked_row(term: Value, samples: int) -> Value | None:
    """The step at which a term takes one row out of the batch, if it does so near its end."""
    return next((value for value in term.chain() if _is_pick(value, samples)), None)


def _is_pick(value: Value, samples: int) -> bool:
    if value.op not in ("Select", "Unbind", "Slice", "Split") or value.node._saved_dim != 0:
        return False
    source = value.inputs[0]
    return source.shape[0] == samples and value.size * samples == source.size


def _row_index(pick: Value) -> int:
    return int(getattr(pick.node, "_saved_index", None) or getattr(pick.node, "_saved_start", None) or pick.output)
