"""Train a byte-level transformer from YAML: `python train.py fit --config config.yaml`."""

import warnings

from byte_lm import ByteLM, Text
from lightning.pytorch.cli import LightningCLI

if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*does not have many workers")  # the text is in memory
    LightningCLI(ByteLM, Text)
