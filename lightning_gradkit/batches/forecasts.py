"""The batches of pytorch-forecasting, whose models take the padded width to be the longest length."""

from typing import Any

from torch import Tensor

_SIDES = ("encoder", "decoder")
_KEYS = frozenset(f"{side}_{name}" for side in _SIDES for name in ("cat", "cont", "lengths"))


def without_spare_padding(chunk: Any) -> Any:
    """Such a chunk as its own rows would have been collated, and any other chunk as it is.

    With spare padding, a model raises a shape error, or takes the padding for targets if all horizons are equal.
    """
    if (
        type(chunk) not in (tuple, list)
        or len(chunk) != 2
        or type(chunk[0]) is not dict
        or not chunk[0].keys() >= _KEYS
    ):
        return chunk
    inputs, targets = chunk
    for side in _SIDES:
        padded, longest = inputs[f"{side}_cont"].shape[1], int(inputs[f"{side}_lengths"].max())
        if longest == padded:
            continue
        inputs = {k: _trimmed(v, padded, longest) if str(k).startswith(side) else v for k, v in inputs.items()}
        if side == "decoder":
            targets = _trimmed(targets, padded, longest)
    return type(chunk)((inputs, targets))


def _trimmed(entry: Any, padded: int, longest: int) -> Any:
    if type(entry) in (tuple, list):
        return type(entry)(_trimmed(each, padded, longest) for each in entry)
    is_padded = isinstance(entry, Tensor) and entry.dim() > 1 and entry.shape[1] == padded
    return entry[:, :longest].contiguous() if is_padded else entry
