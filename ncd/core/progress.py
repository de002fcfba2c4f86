"""Progress bars for long work."""

import sys
from typing import Any


def progress_bar(description: str, total: int | None, unit: str) -> Any:
    """A bar that appears after a second, in a terminal or a notebook, and never in a pipe."""
    from tqdm import tqdm

    in_notebook = "ipykernel" in sys.modules
    return tqdm(
        desc=description,
        total=total,
        unit=f" {unit}",
        delay=1,
        leave=False,
        disable=False if in_notebook else None,
    )
