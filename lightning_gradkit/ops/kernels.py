"""The global switches that choose torch's kernels, as `sdpa_kernel` and `cudnn.flags` set them for a block."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.backends import cuda, cudnn, mkldnn

_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    (torch._C._get_sdp_priority_order, torch._C._set_sdp_priority_order),
    *((partial(getattr, each, "enabled"), partial(setattr, each, "enabled")) for each in (cudnn, mkldnn)),
]


class KernelChoice:
    """The switches as they are now. Other kernels save other tensors for backward."""

    def __init__(self) -> None:
        self._values = [read() for read, _ in _SWITCHES]

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as undo:
            for (read, write), value in zip(_SWITCHES, self._values, strict=True):
                if (present := read()) != value:
                    write(value)
                    undo.callback(write, present)
            yield
