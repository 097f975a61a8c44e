"""Writing files wherever Lightning can, object stores included."""

import posixpath
import uuid

from lightning.fabric.utilities.cloud_io import get_filesystem


def write_atomically(folder: str, name: str, content: bytes) -> str:
    """Write under a passing name and rename, so that a crash never leaves half a file. Returns the path."""
    files = get_filesystem(folder)
    path = posixpath.join(folder, name)
    partial = posixpath.join(folder, f".{uuid.uuid4().hex}.part")
    files.makedirs(folder, exist_ok=True)
    try:
        files.pipe_file(partial, content)
        files.mv(partial, path)
    finally:
        if files.exists(partial):
            files.rm(partial)
    return path


def read_bytes(path: str) -> bytes:
    return get_filesystem(path).cat_file(path)  # type: ignore[no-any-return]
