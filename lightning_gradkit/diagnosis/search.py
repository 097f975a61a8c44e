"""Finding a batch's bad rows by halving."""

from collections.abc import Callable, Collection, Iterator, Sequence

# Gives what is wrong with a pass over some rows, or None.
Probe = Callable[[Sequence[int]], str | None]

MOST_TRIES = 8


def find_bad_rows(size: int, probe: Probe, suspects: Collection[int], most: int) -> dict[int, str] | None:
    """The bad rows of a batch that has failed whole, each with its fault. None if too many seem bad to tell.

    A row is tried beside good ones, since alone a good row may fail too: BatchNorm needs two, and a mean
    over no labels is NaN. If it fails, a copy of it joins them, since a loss may need two rows of each class.
    A row that the copy saves is bad only if the rest of the batch has no such second row.

    Args:
        size: The number of rows.
        probe: Runs some of them.
        suspects: Rows to try one by one, which spares the halving if they are the bad ones.
        most: The search ends once it has found more than this many.
    """
    others = [row for row in range(size) if row not in suspects]
    good = next((rows for rows in _candidates(others or range(size)) if not probe(rows)), None)
    if good is None:
        # Each row has then been tried, or is a suspect.
        return dict.fromkeys(range(size), probe(range(size)) or "") if len(others) <= MOST_TRIES else None
    bad: dict[int, str] = {}
    lonely = [good[0]] if len(set(good)) < len(good) else []
    waiting = [others, *([row] for row in suspects)] if 0 < len(suspects) <= size // 2 else [list(range(size))]
    while waiting:
        rows = [row for row in waiting.pop() if row not in good]
        fault = rows and probe(rows if len(rows) > 1 else sorted([*good, *rows]))
        if fault and len(rows) > 1:
            waiting += [rows[len(rows) // 2 :], rows[: len(rows) // 2]]
        elif fault and (rows[0] in suspects or probe(sorted([*good, *rows, *rows]))):
            bad[rows[0]] = fault
        elif fault:
            lonely += rows
        if len(bad) > most:
            return None
    bad |= _without_a_second([row for row in range(size) if row not in bad], lonely, probe)
    return dict(sorted(bad.items())) if len(bad) <= most else None


def _without_a_second(kept: list[int], lonely: list[int], probe: Probe) -> dict[int, str]:
    """The lonely rows that fail among all that are kept. Those that are not on trial get a copy, and so can't fail."""

    def fault_of(tried: list[int]) -> str | None:
        return probe(sorted([*kept, *set(lonely).difference(tried)]))

    bad: dict[int, str] = {}
    waiting = [lonely] if lonely and fault_of(lonely) and not fault_of([]) else []
    while waiting:
        rows = waiting.pop()
        if (fault := fault_of(rows)) and len(rows) > 1:
            waiting += [rows[len(rows) // 2 :], rows[: len(rows) // 2]]
        elif fault:
            bad[rows[0]] = fault
    return bad


def without_the_innocent(size: int, probe: Probe, bad: dict[int, str], suspects: Collection[int]) -> dict[int, str]:
    """Among few rows a good one may fail, as if a loss needs every task. So each is tried beside all good ones."""
    doubtful = [row for row in bad if row not in suspects]
    if len(bad) < 2 or not doubtful:
        return bad
    kept = [row for row in range(size) if row not in bad]
    if not kept or probe(kept):
        for blamed in ([], *([row] for row in doubtful[: 2 * MOST_TRIES])):
            fewer = {row: fault for row, fault in bad.items() if row in suspects or row in blamed}
            if 0 < len(fewer) < size - 1 and not probe([row for row in range(size) if row not in fewer]):
                return fewer
        return bad
    for tried, row in enumerate(doubtful):
        if tried == MOST_TRIES and len(kept) == size - len(bad):
            break
        if not probe(sorted([*kept, row])):
            kept.append(row)
    return {row: fault for row, fault in bad.items() if row not in kept}


def _candidates(rows: Sequence[int]) -> Iterator[Sequence[int]]:
    """Sets that are likely to be good if any are, from all over the batch."""
    starts = range(0, len(rows) - 1, max(2, len(rows) // MOST_TRIES))
    yield from (rows[start : start + 2] for start in starts[:MOST_TRIES])
    if len(rows) <= MOST_TRIES:
        yield from ([row, row] for row in rows)
    yield rows
    if len(rows) > MOST_TRIES:
        yield from ([row, row] for row in (rows[0], rows[-1]))
