"""One long batch under a real memory limit: the run dies, unless it has a callback.

    python out_of_memory.py none     # dies at batch 5
    python out_of_memory.py skip     # drops that batch
    python out_of_memory.py split    # trains on all of it

The limit is on the GPU if there is one. On a CPU it needs Linux.
"""

import argparse
import ctypes
import re
import resource
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lightning_gradkit as kit

HEADROOM = 300 * 2**20


class Wide(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 2048), nn.Tanh(), nn.Linear(2048, 8))

    def training_step(self, batch: Tensor) -> Tensor:
        return (self.layers(batch) - batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


class MemoryLimit(pl.Callback):
    """Leaves only HEADROOM free, from the second batch on, when threads and libraries have taken their share."""

    def on_train_batch_start(self, trainer: pl.Trainer, module: Wide, batch: Tensor, batch_idx: int) -> None:
        if batch_idx != 1:
            return
        if module.device.type == "cuda":
            total = torch.cuda.get_device_properties(module.device).total_memory
            torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + HEADROOM) / total)
            return
        # Freed tensors must go straight back to the system, or the heap fragments up to the limit.
        libc = ctypes.CDLL(None)
        libc.mallopt(-3, 2**20)  # M_MMAP_THRESHOLD
        libc.mallopt(-1, 2**20)  # M_TRIM_THRESHOLD
        libc.malloc_trim(0)
        used = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        resource.setrlimit(resource.RLIMIT_DATA, (used + HEADROOM, resource.getrlimit(resource.RLIMIT_DATA)[1]))


def batches() -> list[Tensor]:
    return [torch.randn(16, 2000 if index == 5 else 50, 8) for index in range(10)]


if __name__ == "__main__":
    recoveries = {"none": [], "skip": [kit.OOMSkip()], "split": [kit.OOMSplit()]}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recovery", choices=recoveries)
    callbacks = [MemoryLimit(), *recoveries[parser.parse_args().recovery]]
    pl.seed_everything(0)
    accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    trainer = pl.Trainer(
        accelerator=accelerator, devices=1, max_epochs=1, callbacks=callbacks, logger=False, enable_checkpointing=False
    )
    trainer.fit(Wide(), DataLoader(batches(), batch_size=None))
    print(f"Finished, with {trainer.callback_metrics['grad/dropped_samples']:.0f} samples dropped.")
