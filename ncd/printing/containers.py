"""The DataFrame and the Dataset that calls return. They differ from plain ones only in print.

A call may attach a summary to its result. It is computed from the values whenever it is printed,
and nothing that is derived from the result inherits it.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import pandas as pd
import xarray as xr

from ncd.core.display import WIDTH, Display
from ncd.core.names import printable
from ncd.printing.words import short_layers

_MOST_COLUMNS = 40


class Frame(pd.DataFrame):
    """Without a summary, it prints as pandas does, but with every column and short layer names."""

    @property
    def _constructor(self) -> type["Frame"]:
        return Frame

    def __repr__(self) -> str:
        if summary := _summary_of(self):
            return summary.as_text()
        heading, text = _by_pandas(self, repr)
        return "\n".join([*map(printable, heading), text])

    def _repr_html_(self) -> str:
        if summary := _summary_of(self):
            return summary.as_html()
        heading, page = _by_pandas(self, lambda table: table._repr_html_() or "")
        return page and (Display(heading, ()).as_html() if heading else "") + page


class Dataset(xr.Dataset):
    """Without a summary, it prints as xarray does."""

    __slots__ = ("_summary",)

    def __repr__(self) -> str:
        summary = _summary_of(self)
        return summary.as_text() if summary else super().__repr__()

    def _repr_html_(self) -> str:
        summary = _summary_of(self)
        return summary.as_html() if summary else super()._repr_html_()


_Result = TypeVar("_Result", Frame, Dataset)


def summarised(result: _Result, summary: Callable[[_Result], Display]) -> _Result:
    """Have this very object print as its `summary`."""
    object.__setattr__(result, "_summary", summary)
    return result


def _summary_of(result: Frame | Dataset) -> Display | None:
    # A result that was changed in place may no longer have what its summary reads.
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        summary: Display = object.__getattribute__(result, "_summary")(result)
        return summary
    return None


def _by_pandas(frame: Frame, render: Callable[[Any], str]) -> tuple[list[str], str]:
    """Any line on how the layers were shortened, and the table."""
    table, heading = pd.DataFrame(frame), list[str]()
    if list(table).count("layer") == 1 and pd.api.types.is_string_dtype(table["layer"].dropna()):
        short, heading = short_layers(table["layer"].dropna().unique())
        table = table.assign(layer=table["layer"].map(short)) if heading else table
    least = {"max_columns": _MOST_COLUMNS, "max_colwidth": WIDTH, "width": WIDTH}
    options: list[Any] = ["display.html.use_mathjax", False]
    for name, value in least.items():
        if (own := pd.get_option(f"display.{name}")) is not None:  # None is no limit
            options += [f"display.{name}", max(own, value)]
    with pd.option_context(*options):
        return heading, "\n".join(map(printable, render(table).split("\n")))
