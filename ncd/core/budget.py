"""The memory budget: one setting that every step plans within."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cache
from typing import TypeVar

from ncd.core.errors import LimitError, NcdError

SMALLEST = 8_000_000
# The rest is for the model and its batches. Results have the same form from this size up.
_DEFAULT_SHARE, _LEAST_DEFAULT = 1 / 4, 512_000_000
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}

_Item = TypeVar("_Item")
_chosen: list[int | None] = [None]


def memory_budget(size: int | str) -> ExitStack:
    """Set the memory that ncd may use for its buffers and results, in bytes or as "4GB".

    The default is the environment variable `NCD_MEMORY`, or else a quarter of the memory that the
    process may use, and at least 512 MB. The setting holds from this call on; in a `with`
    statement it holds for the block. It never changes a computed value.

    Example:
        >>> simulation = ncd.testing.simulate()
        >>> with ncd.memory_budget("200MB"):
        ...     found = ncd.dissect(simulation.acts, simulation.concepts)
    """
    restore = ExitStack()
    restore.callback(_chosen.__setitem__, 0, _chosen[0])
    _chosen[0] = _parse(size)
    return restore


def budget() -> int:
    """The budget in force, in bytes."""
    return _chosen[0] or _parse(os.environ.get("NCD_MEMORY") or _default())


@cache
def _default() -> int:
    from ncd.core.machine import memory_limit

    return max(int(_DEFAULT_SHARE * memory_limit()), _LEAST_DEFAULT)


def require(needed: float, work: str, mend: str = "") -> None:
    """Refuse `work` if it needs more bytes than the budget."""
    if needed > budget():
        raise LimitError(
            f"{work} needs {size_text(needed)} of memory, and the budget is {size_text(budget())}. "
            f'Raise it with ncd.memory_budget("{size_text(needed * 1.25)}") or NCD_MEMORY'
            + (f", or {mend}." if mend else ".")
        )


def batched(items: Iterable[_Item], share: Callable[[_Item], float]) -> Iterator[list[_Item]]:
    """Runs of items whose shares of some room add up to 1 at most, or else of one item."""
    batch: list[_Item] = []
    used = 0.0
    for item in items:
        if (used := used + (own := share(item))) > 1 + 1e-9 and batch:
            yield batch
            batch, used = [], own
        batch.append(item)
    if batch:
        yield batch


def size_text(size: float) -> str:
    """Write a number of bytes for a person."""
    for unit in ("TB", "GB", "MB"):
        if size >= _UNITS[unit[0].lower()]:
            return f"{size / _UNITS[unit[0].lower()]:.1f} {unit}"
    return f"{size / 1000:.1f} kB"


def _parse(size: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *((?:[kmgt]i?)?)b?", str(size).strip().lower())
    total = int(float(match[1]) * _UNITS[match[2]]) if match else 0
    if total < SMALLEST:
        raise NcdError(
            f'The memory budget must be a size of 8 MB or more, like "2GB", not {size!r}.'
        )
    return total
