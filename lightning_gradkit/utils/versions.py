"""The version that every stored state carries."""

from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 1


def with_version(**state: Any) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **state}


def check_version(state: Mapping[str, Any], what: str) -> None:
    version = state.get("format_version")
    if not isinstance(version, int):
        raise ValueError(f"{what} has no format version: it is damaged, or lightning_gradkit did not write it.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{what} has format version {version}, but this release reads up to {FORMAT_VERSION}. "
            "Upgrade lightning-gradkit."
        )
