"""Checks of the values that users pass as settings."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from ncd.core.errors import NcdError

MAX_DRAWS = 100_000


def whole_number(name: str, value: object, least: int, most: float = math.inf) -> int:
    """Return `value` as an int, or refuse it."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        bounds = f"of {least} or more" if most == math.inf else f"from {least} to {most:,}"
        raise NcdError(f"`{name}` must be a whole number {bounds}, not {value!r}.")
    return int(value)


def share(name: str, value: object, above: float = 0) -> float:
    """Return `value` as a float strictly between `above` and 1, or refuse it."""
    if not isinstance(value, Real) or not above < float(value) < 1:
        raise NcdError(f"`{name}` must lie between {above} and 1, not {value!r}.")
    return float(value)


def non_negative(name: str, value: object) -> float:
    """Return `value` as a finite float of 0 or more, or refuse it."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise NcdError(f"`{name}` must be a number of 0 or more, not {value!r}.")
    return float(value)


def as_list(value: Any) -> list[Any]:
    """Several values as a list, one as a list of one, and None as an empty list."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
