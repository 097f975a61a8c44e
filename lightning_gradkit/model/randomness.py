"""The random state that a model's passes draw from."""

import ctypes
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator
from torch import Tensor, nn

from lightning_gradkit.model.buffers import all_modules


class _Kind(NamedTuple):
    """How to work one class of generator."""

    state: Callable[[Any], Any]
    restore: Callable[[Any, Any], object]
    draw: Callable[[Any], object]


_KINDS: dict[type, _Kind] = {
    torch.Generator: _Kind(
        torch.Generator.get_state, torch.Generator.set_state, lambda g: torch.rand(64, generator=g, device=g.device)
    ),
    random.Random: _Kind(random.Random.getstate, random.Random.setstate, lambda g: g.getrandbits(4096)),
    np.random.RandomState: _Kind(
        lambda g: g.get_state(legacy=False), np.random.RandomState.set_state, lambda g: g.bytes(512)
    ),
    np.random.Generator: _Kind(
        lambda g: g.bit_generator.state,
        lambda g, state: setattr(g.bit_generator, "state", state),
        lambda g: g.bytes(512),
    ),
}


# The Mersenne twister's words, and its place in them.
_TWISTER = ctypes.c_char * (4 * 625)


class _NumpyState:
    """NumPy takes longer to copy its global generator's state than all the others together, and most runs never use it.

    So the first copy is handed out again for as long as the generator's memory has stayed the same.
    """

    def __init__(self) -> None:
        self._first = cast("Any", np.random.get_state())  # noqa: NPY002
        self._generator: Any = get_bit_generator()
        self._memory = None
        # A normal value that waits to be drawn is kept elsewhere.
        if type(self._generator) is np.random.MT19937 and not self._first[3]:
            self._memory = _TWISTER.from_address(self._generator.ctypes.state_address)
            self._first_bytes = self._memory.raw

    def get(self) -> Any:
        is_same = self._memory is not None and self._memory.raw == self._first_bytes
        if is_same and get_bit_generator() is self._generator:
            return self._first
        self._memory = None
        return np.random.get_state()  # noqa: NPY002


class Randomness:
    """The global generators, those of a model's accelerators, and those that its modules have as attributes.

    Attributes:
        accelerators: The model's `device`, and those of the inputs and its parameters, which offload leaves on none.
    """

    def __init__(self, model: nn.Module, *inputs: Tensor) -> None:
        self._model = model
        named = [getattr(model, "device", None), *(tensor.device for tensor in (*model.parameters(), *inputs))]
        devices = dict.fromkeys(each for each in named if isinstance(each, torch.device) and each.type != "cpu")
        self.accelerators = [each for each in devices if hasattr(getattr(torch, each.type, None), "get_rng_state")]
        self._own: list[object] = []
        self._states, self._numpy = 0, _NumpyState()

    def state(self) -> "RandomState":
        """Modules may make their generators late, so the 1st, 2nd, 4th call and so on look for them anew."""
        self._states += 1
        if self._states.bit_count() == 1:
            self._own = _generators_in(self._model)
        return RandomState(self.accelerators, self._own, self._numpy.get())

    def move_on(self) -> None:
        """Draw from each generator. A new seed would also reach devices whose state is not restored."""
        for device in (torch.device("cpu"), *self.accelerators):
            torch.rand(64, device=device)
        random.getrandbits(4096), np.random.bytes(512)  # noqa: NPY002
        for generator in _generators_in(self._model):
            _KINDS[type(generator)].draw(generator)


def _generators_in(model: nn.Module) -> list[object]:
    values = (value for module in all_modules(model) for value in vars(module).values())
    return list({id(value): value for value in values if type(value) in _KINDS}.values())


class RandomState:
    """The state of torch's, Python's and NumPy's global generators, of the accelerators', and of some others."""

    def __init__(
        self, accelerators: Sequence[torch.device], generators: Sequence[object] = (), numpy: Any = None
    ) -> None:
        self._torch = torch.get_rng_state()
        self._accelerators = {device: getattr(torch, device.type).get_rng_state(device) for device in accelerators}
        self._python: Any = random.getstate()
        self._numpy: Any = numpy or np.random.get_state()  # noqa: NPY002
        self._others = [(each, _KINDS[type(each)].state(each)) for each in generators]

    def restore(self) -> None:
        torch.set_rng_state(self._torch)
        for device, state in self._accelerators.items():
            getattr(torch, device.type).set_rng_state(state, device)
        random.setstate(self._python)
        np.random.set_state(self._numpy)  # noqa: NPY002
        for generator, state in self._others:
            _KINDS[type(generator)].restore(generator, state)

    def as_plain(self) -> dict[str, Any]:
        """This keeps the global generators, and the first accelerator's."""
        kind, keys, *rest = self._numpy
        return {
            "torch": self._torch,
            "accelerator": next(iter(self._accelerators.values()), None),
            "python": self._python,
            "numpy": (kind, keys.tolist(), *rest),
        }

    def by_name(self) -> dict[str, Any]:
        """As `as_plain`, with the other generators too."""
        return self.as_plain() | {f"other {index}": state for index, (_, state) in enumerate(self._others)}

    def changed(self, states: dict[str, Any]) -> "RandomState":
        """A copy that has these in place of its own."""
        states = self.by_name() | states
        state = self.from_plain(states, list(self._accelerators))
        state._others = [(each, states[f"other {index}"]) for index, (each, _) in enumerate(self._others)]
        return state

    @classmethod
    def from_plain(cls, plain: dict[str, Any], accelerators: Sequence[torch.device]) -> "RandomState":
        state = cls(())
        state._torch, state._python, state._numpy = plain["torch"], plain["python"], plain["numpy"]
        if accelerators and plain["accelerator"] is not None:
            state._accelerators = {accelerators[0]: plain["accelerator"]}
        return state
