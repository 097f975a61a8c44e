"""Following a batch through one forward pass, to find a statistic of its rows that the loss depends on."""

import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import convert_frame
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

from lightning_gradkit.ops.graph import nodes
from lightning_gradkit.ops.nodes import Value, ignores_batch
from lightning_gradkit.ops.provenance import Call, Role, role_of
from lightning_gradkit.ops.watching_mode import WatchingMode

_MARK = "lightning_gradkit.statistic"
_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


def has_compiled() -> bool:
    """Whether this process has. Under a torch function mode, that code would be compiled anew."""
    return bool(convert_frame.FRAME_COUNTER)


def statistic_in(loss: Tensor) -> str | None:
    """Where a statistic was taken that the loss depends on, if its pass ran under `FollowRows`."""
    for node in nodes(loss):
        # A learned temperature or multiplier is linear in the mean that it is trained on.
        if _MARK in node.metadata and not ignores_batch(Value(node, 0)):
            return str(node.metadata[_MARK])
    return None


class FollowRows(WatchingMode):
    """Marks the graph's nodes that a statistic reaches. It changes no value, reads none, and keeps no tensor alive."""

    def __init__(self, rows: Iterable[Tensor], samples: int) -> None:
        super().__init__()
        self._samples = samples
        self._known = WeakIdKeyDictionary(dict.fromkeys(rows, (Role.ROWS, "")))

    @override
    def call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        result = func(*args, **kwargs)
        with suppress(Exception):  # a tensor may have no plain shape, and that must not end the run
            name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__.strip("_")
            self._follow(name, args, kwargs, result)
        return result

    def _follow(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: object) -> None:
        results = [args[0]] if name == "setitem" else list(_tensors([result]))
        known = [each for each in _tensors((*args, *kwargs.values())) if each in self._known] if results else []
        if not known:
            return
        call = Call(name, args, kwargs, [(each, self._known[each][0]) for each in known])
        origins = sorted((self._known[each] for each in known), key=lambda each: each[0].value)
        # Only the node at which a statistic enters the graph is marked. One that is written in place gets a new one.
        earlier = call.having(Role.STATISTIC)
        is_marked = bool(earlier) and all(each.requires_grad and each is not result for each in earlier)
        for place, tensor in enumerate(results):
            role = role_of(tensor, call, self._samples)
            # The further results of an RNN have their layers first.
            if role is None or (role is Role.ROWS and place and not tensor._is_view()):
                continue
            origin = "" if role in (Role.ROWS, Role.COLUMNS) else origins[-1][1] or f"`{name}` at {_users_line()}"
            self._known[tensor] = role, origin
            if role is Role.STATISTIC and tensor.grad_fn is not None and not is_marked:
                tensor.grad_fn.metadata[_MARK] = origin  # type: ignore[index]


def _tensors(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        members = value if isinstance(value, (list, tuple)) else (value,)
        yield from (each for each in members if isinstance(each, Tensor))


def _users_line() -> str:
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    file, line = next(each for each in frames if not each[0].startswith(_NOT_THE_USERS))
    return f"{Path(file).name}:{line}"
