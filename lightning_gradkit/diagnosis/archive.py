"""Files that `torch.load` opens, and in which damage does not go unnoticed."""

import hashlib
import io
import zipfile

import torch

_DIGEST_SIZE = 64


def write_archive(content: object) -> bytes:
    """What `torch.save` writes, which is a zip file, with a digest of all before it as the zip's comment."""
    buffer = io.BytesIO()
    torch.save(content, buffer)
    # A zip file ends with the length of its comment.
    body = buffer.getvalue()[:-2] + _DIGEST_SIZE.to_bytes(2, "little")
    return body + _digest(body)


def read_archive(data: bytes) -> object:
    """Raises if the digest is wrong or, in a file that has none, an entry's checksum. torch checks neither."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        has_digest = archive.comment or not data.endswith(b"\0\0")
        if has_digest and data[-_DIGEST_SIZE:] != _digest(data[:-_DIGEST_SIZE]):
            raise ValueError("The digest does not match.")
        # torch takes an entry that is marked as a folder for an empty one.
        if archive.testzip() is not None or any(entry.external_attr & 0x10 for entry in archive.infolist()):
            raise ValueError("An entry is damaged.")
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
