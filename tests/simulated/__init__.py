"""Tests on a simulated GPU: two devices named "sim", backed by host memory, with real numbers.

The simulation refuses mixed devices as CUDA does, and counts launches, host waits, peak memory and accesses
that no event orders between streams. It does not model speed, CUDA's own kernels, sparse tensors,
convolutions, FSDP or timing events.

The device must be registered before a process's first backward pass, and a process that has it can't fork
ranks. So these tests run only when asked for by name: `pytest tests/simulated`.
"""
