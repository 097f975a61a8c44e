"""A compiled checksum for TensorBoard's writer, whose own loop in Python is a third of a histogram step."""

import sys

import google_crc32c

from lightning_gradkit.host.patches import Patches

PROBE = bytes(range(256))


def speed_up_tensorboard(patches: Patches) -> None:
    """Swap the function until `patches` closes, and only if ours gives its result. The files stay the same."""
    module = sys.modules.get("tensorboard.summary.writer.record_writer")
    current = getattr(module, "masked_crc32c", _masked)
    if current is not _masked and current(PROBE) == _masked(PROBE):
        patches.set(module, "masked_crc32c", _masked)


def _masked(data: bytes) -> int:
    crc: int = google_crc32c.value(bytes(data))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
