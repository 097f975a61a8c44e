"""The version that every stored state carries, and the check of a state before it is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

FORMAT_VERSION = 1
NUMBER = (int, float)


@dataclass(frozen=True)
class MapOf:
    """In a schema, a mapping with any keys of one type."""

    key: type
    value: object


@dataclass(frozen=True)
class OrNone:
    """In a schema, a value that may be None."""

    value: object


def with_version(**state: object) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **state}


def check_state(state: object, schema: Mapping[str, object], what: str) -> None:
    """Raise a ValueError that names the key at fault, unless this release can load the state."""
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if not isinstance(version, int):
        raise damaged(what, "it has no format version under 'format_version'")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{what} has format version {version}, but this release reads up to {FORMAT_VERSION}. "
            "Upgrade lightning-gradkit."
        )
    check_shape(state, schema, what)


def check_shape(value: object, schema: object, what: str, path: str = "") -> None:
    """Compare a value with a schema.

    A schema is a type or a tuple of types, `[schema]` for a list, `MapOf`, `OrNone`, or a dict with a
    schema for each key. A key that ends in "?" may be missing.
    """
    if isinstance(schema, OrNone):
        if value is not None:
            check_shape(value, schema.value, what, path)
    elif isinstance(schema, dict) and isinstance(value, Mapping):
        for entry, inner in schema.items():
            key = entry.removesuffix("?")
            if key in value:
                check_shape(value[key], inner, what, f"{path}[{key!r}]")
            elif key == entry:
                raise damaged(what, f"it lacks the key {path}[{key!r}]")
    elif isinstance(schema, MapOf) and isinstance(value, Mapping):
        for key, item in value.items():
            check_shape(key, schema.key, what, f"a key of {path}")
            check_shape(item, schema.value, what, f"{path}[{key!r}]")
    elif isinstance(schema, list) and isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            check_shape(item, schema[0], what, f"{path}[{index}]")
    elif not (isinstance(schema, (type, tuple)) and isinstance(value, schema)):
        raise damaged(what, f"{path or 'its content'} can't be a {type(value).__name__}")


def damaged(what: str, fault: str) -> ValueError:
    return ValueError(f"{what} is damaged: {fault}. Use another copy of the file, or an earlier one.")
