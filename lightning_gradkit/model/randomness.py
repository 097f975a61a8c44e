"""The random state that a model's passes draw from."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def accelerators_of(model: nn.Module, *inputs: Tensor) -> list[torch.device]:
    """The model's own `device`, and those of the inputs and of its parameters, which CPU offload leaves on none."""
    named = [getattr(model, "device", None), *(tensor.device for tensor in (*model.parameters(), *inputs))]
    devices = dict.fromkeys(each for each in named if isinstance(each, torch.device) and each.type != "cpu")
    return [device for device in devices if hasattr(getattr(torch, device.type, None), "get_rng_state")]


class RandomState:
    """The state of torch's, Python's and NumPy's global generators, and that of each of the accelerators."""

    def __init__(self, accelerators: Sequence[torch.device]) -> None:
        self._torch = torch.get_rng_state()
        self._accelerators = {device: getattr(torch, device.type).get_rng_state(device) for device in accelerators}
        self._python: Any = random.getstate()
        self._numpy: Any = np.random.get_state()  # noqa: NPY002

    def restore(self) -> None:
        torch.set_rng_state(self._torch)
        for device, state in self._accelerators.items():
            getattr(torch, device.type).set_rng_state(state, device)
        random.setstate(self._python)
        np.random.set_state(self._numpy)  # noqa: NPY002

    def as_plain(self) -> dict[str, Any]:
        """Of the accelerators, this keeps the first."""
        kind, keys, *rest = self._numpy
        return {
            "torch": self._torch,
            "accelerator": next(iter(self._accelerators.values()), None),
            "python": self._python,
            "numpy": (kind, keys.tolist(), *rest),
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any], accelerators: Sequence[torch.device]) -> "RandomState":
        state = cls(())
        state._torch, state._python, state._numpy = plain["torch"], plain["python"], plain["numpy"]
        if accelerators and plain["accelerator"] is not None:
            state._accelerators = {accelerators[0]: plain["accelerator"]}
        return state
