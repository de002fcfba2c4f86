"""Progress of long work: a bar for a person who watches, and a few lines for a log."""

import os
import sys
from contextlib import nullcontext
from time import monotonic
from typing import Any

# In seconds. The wait between lines doubles from the first to the longest.
_FIRST_WAIT, _LONGEST_WAIT = 60, 600


def progress_bar(description: str, total: int | None, unit: str) -> Any:
    """A context with `update`: a bar after a second in a terminal or a notebook, or else lines."""
    from tqdm import tqdm

    is_off = sys.stderr is None or bool(os.environ.get("TQDM_DISABLE"))
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    if is_off or is_terminal or "ipykernel" in sys.modules:
        return tqdm(
            desc=description, total=total, unit=f" {unit}", delay=1, leave=False, disable=is_off
        )
    return nullcontext(_Lines(description, total, unit))


class _Lines:
    """Says on standard error how far the work has come, once it has taken a while."""

    def __init__(self, description: str, total: int | None, unit: str) -> None:
        self._description, self._total, self._unit = description, total, unit
        self._start, self._due, self._done = monotonic(), float(_FIRST_WAIT), 0

    def update(self, steps: int = 1) -> None:
        self._done += steps
        if (elapsed := monotonic() - self._start) < self._due:
            return
        self._due = elapsed + min(elapsed, _LONGEST_WAIT)
        of, left = f" of {self._total:,}" if self._total else "", ""
        if self._total and 0 < self._done < self._total:
            left = f", about {max(elapsed * (self._total / self._done - 1) / 60, 1):,.0f} min left"
        done = f"{self._done:,}{of} {self._unit} in {elapsed / 60:,.0f} min"
        print(f"ncd: {self._description}: {done}{left}", file=sys.stderr, flush=True)
