"""`python -m benchmarks [name ...]` prints the tables of docs/benchmarks.md."""

import sys

import lightning
import torch

from benchmarks import bundle, chunking, gradients, healing, memory, reports, rules, sharded, steps, weighting
from benchmarks.common import DEVICE, start

ALL = [
    gradients.histograms,
    gradients.clipping,
    steps.steps,
    steps.fixed_cost,
    sharded.sharded,
    bundle.bundle,
    weighting.weighting,
    chunking.chunking,
    reports.reports,
    healing.healing,
    healing.healing_cost,
    memory.modes,
    memory.long_run,
    rules.rules,
]
BY_NAME = {benchmark.__name__: benchmark for benchmark in ALL}

if unknown := set(sys.argv[1:]) - BY_NAME.keys():
    sys.exit(f"There is no benchmark {sorted(unknown)}. Choose from {list(BY_NAME)}.")
print(
    f"torch {torch.__version__}, Lightning {lightning.__version__}, {DEVICE}, {torch.get_num_threads()} threads",
    flush=True,
)
for name in sys.argv[1:] or BY_NAME:
    start(BY_NAME[name])()  # A process that has used torch's threads hangs its later forks.
