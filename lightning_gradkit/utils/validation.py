"""Validation of constructor arguments, as people type them in Python and in YAML."""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any


def _as_float(value: object) -> float:
    """The value as a float, or NaN if it is no number. YAML hands over `inf` as text."""
    if isinstance(value, bool):
        return math.nan
    try:
        return float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return math.nan


def _invalid(name: str, wanted: str, value: object) -> ValueError:
    found = "it is blank" if value is None else f"got {value!r}"
    return ValueError(f"`{name}` must be {wanted}, but {found}.")


def check_positive(name: str, value: object, *, allow_inf: bool = False) -> float:
    number = _as_float(value)
    if not number > 0 or (math.isinf(number) and not allow_inf):
        raise _invalid(name, "a number above 0, or inf" if allow_inf else "a finite number above 0", value)
    return number


def check_range(name: str, value: object, low: float, high: float, *, closed: bool = False) -> float:
    number = _as_float(value)
    if not (low <= number <= high if closed else low < number < high):
        wanted = f"a number from {low:g} to {high:g}" if closed else f"a number above {low:g} and below {high:g}"
        raise _invalid(name, wanted, value)
    return number


def as_list(value: object) -> list[object]:
    """One value or several. Hydra's lists are sequences of its own."""
    return list(value) if isinstance(value, Sequence) and not isinstance(value, (str, bytes)) else [value]


def check_int(name: str, value: object, least: int = 1) -> int:
    number = _as_float(value)
    if not (number >= least and number.is_integer()):
        raise _invalid(name, f"a whole number of at least {least}", value)
    return int(number)


def check_choice(name: str, value: object, options: Sequence[str]) -> str:
    text = str(value).strip().lower()
    if value is None or text not in options:
        raise _invalid(name, "one of " + ", ".join(map(repr, options)), value)
    return text


def check_callable(name: str, value: object, alternatives: str = "") -> Callable[..., Any]:
    """Accept a callable or its import path, such as `my_project.data.count_frames`."""
    wanted = f"{alternatives}a callable or its import path, such as 'my_module.my_function'"
    found = value
    if isinstance(value, str):
        module, _, attribute = value.strip().replace(":", ".").rpartition(".")
        if not module or module.startswith("."):
            raise _invalid(name, wanted, value)
        try:
            found = getattr(importlib.import_module(module), attribute)
        except (ImportError, AttributeError) as error:
            raise ValueError(f"`{name}` must be {wanted}, but {value!r} can't be imported: {error}.") from error
    if not callable(found):
        raise _invalid(name, wanted, value)
    return found
