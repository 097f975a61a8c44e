"""Where a snapshot's tensors are kept: in host memory, or in a file."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from lightning_gradkit.model.training_state import BUFFERS
from lightning_gradkit.ops.copies import Copier
from lightning_gradkit.utils.versions import with_version


class Store(Protocol):
    """One rank's snapshots, by step. `save` and `load` may fail with any error."""

    def save(self, step: int, tensors: Mapping[str, Tensor]) -> None: ...

    def load(self, step: int) -> Mapping[str, Tensor]:
        """Tensors on the host, which the caller must not write to."""

    def delete(self, step: int) -> None: ...

    def close(self) -> None: ...


class HostCopier:
    """Copies tensors to the host. A large buffer that is there already is copied only if something writes to it."""

    def __init__(self) -> None:
        self._buffers = Copier()

    def copies(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        near = [name for name, tensor in tensors.items() if name.startswith(BUFFERS) and tensor.is_cpu]
        found = dict(zip(near, self._buffers.copies([tensors[name] for name in near]), strict=True))
        for name, tensor in tensors.items():
            if name not in found:
                # On CUDA this goes through page-locked memory, which is several times as fast.
                queued = tensor.is_cuda and tensor.layout is torch.strided
                found[name] = tensor.to("cpu", copy=True, non_blocking=queued)
        for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        return found


class MemoryStore:
    def __init__(self) -> None:
        self._copier = HostCopier()
        self._kept: dict[int, dict[str, Tensor]] = {}

    def save(self, step: int, tensors: Mapping[str, Tensor]) -> None:
        self._kept[step] = self._copier.copies(tensors)

    def load(self, step: int) -> Mapping[str, Tensor]:
        return self._kept[step]

    def delete(self, step: int) -> None:
        self._kept.pop(step, None)

    def close(self) -> None:
        self._kept.clear()


class DiskStore:
    """Files in a new folder under `dirpath`, so that runs and ranks which share `dirpath` keep apart."""

    def __init__(self, dirpath: str, rank: int) -> None:
        self._parent, self._rank = Path(dirpath).expanduser().absolute(), rank
        self._folder: Path | None = None

    def save(self, step: int, tensors: Mapping[str, Tensor]) -> None:
        if self._folder is None or not self._folder.is_dir():
            self._parent.mkdir(parents=True, exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(prefix=f"rollback-rank{self._rank}-", dir=self._parent))
        # torch brings one tensor at a time to the host.
        with self._path(step).open("wb") as file:
            torch.save(with_version(kind="lightning_gradkit snapshot", step=step, tensors=dict(tensors)), file)

    def load(self, step: int) -> Mapping[str, Tensor]:
        content = torch.load(self._path(step), map_location="cpu", weights_only=True, mmap=True)
        return content["tensors"]  # type: ignore[no-any-return]

    def delete(self, step: int) -> None:
        if self._folder is not None:
            self._path(step).unlink(missing_ok=True)

    def close(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, step: int) -> Path:
        assert self._folder is not None
        return self._folder / f"step{step}.pt"
