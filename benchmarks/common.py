"""What the benchmarks share: quiet Trainers, fresh processes, peak memory and tables."""

import ctypes
import logging
import multiprocessing
import os
import re
import warnings
from pathlib import Path

import lightning.pytorch as pl
import torch

CONTEXT = multiprocessing.get_context("fork")
DEVICE = os.environ.get("BENCHMARK_DEVICE", "cpu")


class StayOnDevice(pl.strategies.SingleDeviceStrategy):
    """Spares each run the seconds that Lightning takes to move a large model back to the host."""

    def teardown(self):
        self.precision_plugin.teardown()


def make_trainer(callbacks=(), **options):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    defaults = {
        "accelerator": DEVICE,
        "devices": 1,
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "use_distributed_sampler": False,
    }
    if DEVICE == "cuda":
        defaults["strategy"] = StayOnDevice("cuda:0")
    return pl.Trainer(callbacks=list(callbacks), **{**defaults, **options})


def wait_for_device():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def start(function, *arguments):
    """Run a function in a fresh process. Returns a function that waits for its result."""
    receiver, sender = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=lambda: sender.send(function(*arguments)))
    process.start()
    sender.close()

    def result():
        value = receiver.recv()
        process.join()
        return value

    return result


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def exact_memory():
    """Make freed tensors go straight back to the system, so that resident memory is live memory. Linux only."""
    ctypes.CDLL(None).mallopt(-3, 1 << 16)


def reset_peak():
    """Returns the megabytes in use now."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated() / 2**20
    Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS")


def peak():
    return torch.cuda.max_memory_allocated() / 2**20 if DEVICE == "cuda" else _status("VmHWM")


def table(title, *header):
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
