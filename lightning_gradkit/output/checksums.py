"""A compiled checksum for TensorBoard's writer, whose own loop in Python is a third of a histogram step."""

import sys

import google_crc32c

PROBE = bytes(range(256))


def speed_up_tensorboard() -> None:
    """Swap the function, for this process, only if ours gives its result. The files stay the same."""
    module = sys.modules.get("tensorboard.summary.writer.record_writer")
    current = getattr(module, "masked_crc32c", _masked)
    if current is not _masked and current(PROBE) == _masked(PROBE):
        vars(module)["masked_crc32c"] = _masked


def _masked(data: bytes) -> int:
    crc: int = google_crc32c.value(bytes(data))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
