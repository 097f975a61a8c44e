"""Reading a `torch.save` file without importing or calling anything that it names.

`torch.load(weights_only=True)` refuses a whole checkpoint for one foreign object, such as a path among the
hyperparameters, and reads all the weights. Here such an object becomes a placeholder, and a tensor is read
only on request.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any
from zipfile import ZipFile

import torch
from torch import Tensor

_DTYPES = {"DoubleStorage": torch.float64, "FloatStorage": torch.float32}


class Placeholder:
    """Stands for any class, function or object of the file. It accepts all that pickle does to one, and keeps none."""

    def __init__(self, *args: object, **kwargs: object) -> None: ...

    def __call__(self, *args: object, **kwargs: object) -> "Placeholder":
        return self

    def _ignore(self, *args: object) -> None: ...

    __setstate__ = __setitem__ = append = extend = add = _ignore


class StoredTensor:
    """Where a tensor lies in the file. The arguments are those of torch's own function for rebuilding one."""

    def __init__(self, storage: tuple[Any, ...], offset: int, shape: list[int], strides: list[int], *_: object) -> None:
        self._storage, self._view = storage, (shape, strides, offset)

    def read(self, record: Callable[[str], bytes]) -> Tensor:
        _, dtype, key, *_ = self._storage
        content = bytearray(record(f"data/{key}"))
        values = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
        return values.as_strided(*self._view)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        if name == "getattr":  # as which a nested class is stored
            return lambda *_: Placeholder
        known = {("collections", "OrderedDict"): OrderedDict, ("torch._utils", "_rebuild_tensor_v2"): StoredTensor}
        return known.get((module, name), Placeholder)

    def persistent_load(self, storage: object) -> object:
        return storage


class SavedFile:
    """An open file of `torch.save`.

    Attributes:
        content: What was saved, with a `StoredTensor` for each tensor and a `Placeholder` for each other object.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._archive = ZipFile(file)
        self._folder = self._archive.namelist()[0].partition("/")[0]
        with self._archive.open(f"{self._folder}/data.pkl") as pickled:
            self.content: object = _Unpickler(pickled).load()

    def with_tensors(self, part: Any) -> Any:
        """A part of `content`, with the float tensors in its nested dicts read from the file."""
        if isinstance(part, dict):
            return {key: self.with_tensors(value) for key, value in part.items()}
        return part.read(self._record) if isinstance(part, StoredTensor) else part

    def _record(self, name: str) -> bytes:
        return self._archive.read(f"{self._folder}/{name}")
