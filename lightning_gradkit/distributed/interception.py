"""Seeing each collective that a pass makes, from Python, C++ or compiled code, before it is issued."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any, Protocol

import torch
from torch._C import DispatchKey, DispatchKeySet

from lightning_gradkit.distributed.collectives import Call, Operator, operators


class Listener(Protocol):
    def __call__(self, call: Call, issue: Callable[[], Any], /) -> Any:
        """Return `issue()`, or raise to keep the collective from being issued."""


class _Interceptor:
    """A kernel on each of torch.distributed's operators, for as long as anything holds it."""

    def __init__(self) -> None:
        self._holders = 0
        self._library: torch.library.Library | None = None
        self._listener: Listener | None = None
        self._only_if: Callable[[], bool] | None = None
        self._thread = 0
        self._signals = signal.valid_signals()
        self._handlers: dict[int, CodeType] | None = None
        self._below = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)

    @contextmanager
    def installed(self) -> Iterator[None]:
        if not self._holders:
            self._library = torch.library.Library("c10d", "IMPL")
            for operator in operators():
                self._library.impl(operator.name, partial(self._kernel, operator), "BackendSelect", with_keyset=True)
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1
            if not self._holders and self._library is not None:
                self._library._destroy()

    @contextmanager
    def listening(self, listener: Listener | None, only_if: Callable[[], bool] | None = None) -> Iterator[None]:
        """The listener hears this thread and autograd's workers: no other thread, signal handler or tracer."""
        previous = self._listener, self._only_if, self._thread
        self._listener, self._only_if, self._thread, self._handlers = listener, only_if, threading.get_ident(), None
        try:
            yield
        finally:
            self._listener, self._only_if, self._thread = previous

    def _kernel(self, operator: Operator, keys: DispatchKeySet, *arguments: Any) -> Any:
        issue = partial(operator.overload.redispatch, keys & self._below, *arguments)
        listener, only_if = self._listener, self._only_if
        if listener is None or (only_if is not None and not only_if()) or not self._belongs_to_pass(keys):
            return issue()
        return listener(Call(operator, arguments), issue)

    def _belongs_to_pass(self, keys: DispatchKeySet) -> bool:
        if keys.has(DispatchKey.Meta):
            return False
        if threading.get_ident() != self._thread:
            return torch._C._current_graph_task_id() != -1
        return not self._in_signal_handler()

    def _in_signal_handler(self) -> bool:
        if self._handlers is None:
            handlers = filter(callable, map(signal.getsignal, self._signals))
            # By identity, since hashing a code object takes as long as reading it.
            self._handlers = {id(code): code for handler in handlers if (code := _code_of(handler))}
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if id(frame.f_code) in self._handlers and _was_given_its_caller(frame):
                return True
            frame = frame.f_back
        return False


# The dispatcher has room for one kernel in a process.
interceptor = _Interceptor()


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(handler.__call__, "__code__", None)


def _was_given_its_caller(frame: FrameType) -> bool:
    """A handler gets the frame that it interrupts. That tells it from other uses of one decorator's code."""
    values = list(frame.f_locals.values())
    values += [item for value in values if isinstance(value, tuple) for item in value]
    return any(value is frame.f_back for value in values)
