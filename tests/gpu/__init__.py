"""Tests for a CUDA device. Without one, those that are not marked `gpu` are rehearsed on the CPU."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_DEVICE = {"accelerator": DEVICE, "devices": 1}
