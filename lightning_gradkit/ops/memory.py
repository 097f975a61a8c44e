"""Recognising an allocation failure, and letting go of what the failed attempt held."""

import gc
import re
import traceback

import torch

from lightning_gradkit.ops.copies import mend_failed_copy

_MESSAGES = re.compile(
    r"(HIP|XPU|MPS backend|HIP error:) out of memory|(?s:CUDA.*out of memory|out of memory.*CUDA)"
    r"|(cuda|hip)Error(MemoryAllocation|OutOfMemory)"
    r"|CUDNN_STATUS_(ALLOC_FAILED|INTERNAL_ERROR_(DEVICE|HOST)_ALLOCATION_FAILED)"
    r"|(CU|HIP)(BLAS|SOLVER|SPARSE)_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED|miopenStatusAllocFailed"
    r"|(UR|PI|ZE)_(RESULT_)?ERROR_OUT_OF_(DEVICE|HOST)_MEMORY"
    r"|DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
)
# cuDNN says these when it has no room for a workspace, but also when it does not support an operation.
_AMBIGUOUS = re.compile(r"unable to find an engine|Unable to find a valid cuDNN algorithm|CUDNN_STATUS_NOT_SUPPORTED\b")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a smaller batch may help."""
    return _is_certain(error) or may_be_another_fault(error)


def may_be_another_fault(error: BaseException) -> bool:
    """Whether the error has other causes too, so that it is raised as it was if the smallest chunk has it."""
    return isinstance(error, RuntimeError) and not _is_certain(error) and _AMBIGUOUS.search(str(error)) is not None


def _is_certain(error: BaseException) -> bool:
    if isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)):
        return True
    return isinstance(error, RuntimeError) and _MESSAGES.search(str(error)) is not None


def emptied(error: BaseException) -> BaseException:
    """The error with its traceback still printable, but without the local variables that hold activations.

    Whoever survives a lack of memory has to call this first.
    """
    link: BaseException | None = error
    seen = set()
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        mend_failed_copy(link)
        text = "".join(traceback.format_tb(link.__traceback__)[-6:])
        traceback.clear_frames(link.__traceback__)
        link.__traceback__ = None
        if text and hasattr(link, "add_note") and not getattr(link, "__notes__", None):
            link.add_note(f"Raised at:\n{text}")
        link = link.__cause__ or link.__context__
    return error


def release_memory(device: torch.device, *, thorough: bool) -> None:
    """Free reference cycles, and cached blocks, which cuDNN and cuBLAS can't reach.

    A full collection takes tenths of a second, so it is kept for when the quick one has not helped.
    """
    gc.collect(2 if thorough else 1)
    empty_cache = getattr(getattr(torch, device.type, None), "empty_cache", None)
    if empty_cache is not None:
        empty_cache()


def synchronize(device: torch.device) -> None:
    """Wait for the kernels of all the device's streams."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
