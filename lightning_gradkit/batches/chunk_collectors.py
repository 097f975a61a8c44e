"""Context variables, whose lists are where Hugging Face's hooks collect hidden states, attentions and router logits."""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from copy import copy
from typing import Any

from lightning_gradkit.batches.trees import tensors_in


class CallContext:
    """The context variables as a call found them. Backward runs later, and on an accelerator in another thread."""

    def __init__(self) -> None:
        self._values = {variable: _with_own_lists(value) for variable, value in copy_context().items()}

    def run(self, work: Callable[[], None]) -> None:
        """What `work` collects is thrown away."""
        context = copy_context()
        for variable, value in self._values.items():
            context.run(variable.set, _with_own_lists(value))
        context.run(work)


def _with_own_lists(value: object) -> object:
    if isinstance(value, dict) and (lists := {key: list(each) for key, each in value.items() if type(each) is list}):
        value = copy(value)
        value.update(lists)
    return list(value) if type(value) is list else value


class Collectors:
    """Lets each chunk find the lists as the call found them, and joins what the chunks add, entry by entry."""

    def __init__(self) -> None:
        values = copy_context().values()
        found = (each for value in values for each in (value.values() if isinstance(value, dict) else [value]))
        self._lists = list({id(each): (each, len(each)) for each in found if type(each) is list}.values())
        self._added: list[list[list[object]]] = [[] for _ in self._lists]

    def new_entries(self) -> list[object]:
        return [each for entries, length in self._lists for each in entries[length:]]

    def restore(self) -> None:
        for entries, length in self._lists:
            del entries[length:]

    def end_chunk(self) -> None:
        for (entries, length), added in zip(self._lists, self._added, strict=True):
            if all(each is None or any(tensors_in(each)) for each in entries[length:]):
                added.append(entries[length:])
                del entries[length:]

    @property
    def is_ragged(self) -> bool:
        return any(len(set(map(len, added))) > 1 for added in self._added)

    def joined(self, merge: Callable[[Sequence[Any]], object]) -> list[tuple[list[object], list[object]]]:
        """Each list, and what the whole batch would add to it. Entries that don't pair up stay as they are."""
        found = []
        for (entries, _), added in zip(self._lists, self._added, strict=True):
            if len(set(map(len, added))) > 1:
                found.append((entries, [each for chunk in added for each in chunk]))
            elif whole := [merge(same) for same in zip(*added, strict=True)]:
                found.append((entries, whole))
        return found
