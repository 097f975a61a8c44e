"""Builds and registers the device "sim", and keeps the record of what it is asked to do."""

import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
import types
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

_PLUMBING = ("simulated/device.py", "simulated/kernels.py", "simulated/autocast.py", "functools.py")
NO_LIMIT = 2**63 - 1
GENERATORS = [torch.Generator(), torch.Generator()]


def _generator(device):
    return GENERATORS[device if isinstance(device, int) else torch.device(device).index or 0]


def _build():
    source, home = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + str(home.resolve()).encode()).hexdigest()[:12]
    library = Path(tempfile.gettempdir(), f"libsim-{torch.__version__}-{key}.so")
    if not library.exists():
        flags = ["-std=c++20", "-O0", "-shared", "-fPIC", "-w", f"-I{home}/include", f"-L{home}/lib"]
        unfinished = f"{library}.{os.getpid()}"
        subprocess.run(["g++", source, "-o", unfinished, *flags, "-lc10", "-ltorch_cpu"], check=True)
        os.replace(unfinished, library)
    return library


def _register(library):
    torch.ops.load_library(library)
    native = ctypes.CDLL(library)
    for function in (native.sim_used, native.sim_peak, native.sim_capacity, native.sim_take_peak):
        function.restype = ctypes.c_int64
    native.sim_limit.argtypes = native.sim_sync.argtypes = [ctypes.c_int64]
    module = types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 2,
        current_device=lambda: 0,
        set_device=lambda _: None,
        manual_seed_all=lambda seed: [each.manual_seed(seed + 1 + index) for index, each in enumerate(GENERATORS)],
        get_rng_state=lambda device=0: _generator(device).get_state(),
        set_rng_state=lambda state, device=0: _generator(device).set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        mem_get_info=lambda _: (native.sim_capacity() - native.sim_used(), native.sim_capacity()),
        memory_stats_as_nested_dict=lambda _: {
            name: {"all": {"current": native.sim_used(), "peak": native.sim_peak()}}
            for name in ("allocated_bytes", "reserved_bytes")
        },
        empty_cache=lambda: native.sim_sync(-1),
        synchronize=lambda *_: (note("wait", "synchronize"), native.sim_sync(-1)),
    )
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", module)
    torch.utils.generate_methods_for_privateuse1_backend()
    return native


native = _register(_build())


class Event(NamedTuple):
    """A "launch", a "wait" of the host, a "transfer" that the host does not wait for, a "race", or an "assert"."""

    kind: str
    operator: str
    line: str  # the innermost line of the pack, or "" if the pack did not ask for it


log: list[Event] = []


def of_the_pack(kind, events=log):
    return [event for event in events if event.kind == kind and event.line]


def races():
    return [event for event in log if event.kind == "race"]


def _caller():
    """The line of the pack that is running, unless it has called back into Lightning, an optimizer or the model."""
    frame = sys._getframe(1)
    while frame:
        name = frame.f_code.co_filename
        if "/lightning_gradkit/" in name and "/tests/" not in name:
            return f"{name.rpartition('/lightning_gradkit/')[2]}:{frame.f_lineno}"
        plumbing = "/torch/" in name or name.endswith(_PLUMBING)
        if "/torch/optim/" in name or not plumbing:
            return ""
        frame = frame.f_back
    return ""


def note(kind, operator, times=1):
    log.extend([Event(kind, operator, _caller())] * times)
    if kind == "wait":
        native.sim_sync(native.sim_stream())


def touch(tensor, write, operator):
    if tensor.is_sim and torch.ops.sim.touch(tensor, write) >= 0:
        note("race", operator)


def on_host(tensor, write=True):
    """The same memory as a CPU tensor."""
    return torch.ops.sim.alias(tensor, write) if tensor.is_sim else tensor


@contextmanager
def stream(number):
    previous = native.sim_stream()
    native.sim_set_stream(number)
    try:
        yield
    finally:
        native.sim_set_stream(previous)


@contextmanager
def drawing_on(device):
    """The CPU's kernels take their random numbers from this device's generator."""
    own, hosts = _generator(device), torch.get_rng_state()
    torch.set_rng_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


@contextmanager
def memory_limit(more_bytes):
    """Allocations fail for real once this much more is in use than now."""
    native.sim_take_peak()
    native.sim_limit(native.sim_used() + more_bytes)
    try:
        yield
    finally:
        native.sim_limit(NO_LIMIT)


@contextmanager
def without_float64():
    """As on MPS."""
    native.sim_float64(0)
    try:
        yield
    finally:
        native.sim_float64(1)


def scratch_bytes(function):
    """How far the memory in use rises, during a call, above both its start and its end."""
    native.sim_take_peak()
    before = native.sim_used()
    function()
    return native.sim_take_peak() - max(before, native.sim_used())
