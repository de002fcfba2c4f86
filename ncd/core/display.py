"""Shows a result as text in a terminal, and as HTML in a notebook. Names stay text in both."""

import html
import textwrap
import unicodedata
from abc import ABCMeta
from collections.abc import Collection, Iterable, Sequence
from typing import ClassVar, NamedTuple

from ncd.core.names import printable

MOST_ROWS = 50
WIDTH = 96


class Table(NamedTuple):
    """Rows of text under a `header`, which may be empty. `numeric` columns are set to the right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Collection[str] = ()
    caption: str = ""

    def as_text(self) -> str:
        """With aligned columns."""
        rows = [list(map(printable, row)) for row in (self.header, *self.rows) if row]
        widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
        lines = [_wrapped(self.caption)] if self.caption else []
        for row in rows:
            gaps = (" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True))
            cells = (
                gap + cell if self._is_numeric(column) else cell + gap
                for column, (cell, gap) in enumerate(zip(row, gaps, strict=True))
            )
            lines.append("  ".join(cells).rstrip())
        return "\n".join(lines)

    def as_html(self) -> str:
        """As a `table` element."""

        def line(tag: str, row: Sequence[str]) -> str:
            cells = (
                f'<{tag} style="text-align: {"right" if self._is_numeric(column) else "left"}; '
                f'white-space: pre-wrap">{_escaped(cell)}</{tag}>'
                for column, cell in enumerate(row)
            )
            return f"<tr>{''.join(cells)}</tr>"

        caption = f"<p>{_escaped(self.caption)}</p>" if self.caption else ""
        head = f"<thead>{line('th', self.header)}</thead>" if self.header else ""
        body = "".join(line("td", row) for row in self.rows)
        return f"{caption}<table>{head}<tbody>{body}</tbody></table>"

    def _is_numeric(self, column: int) -> bool:
        return bool(self.header) and self.header[column] in self.numeric


class Display(NamedTuple):
    """Some lines of `heading`, some `tables`, and `remarks` under them."""

    heading: Sequence[str]
    tables: Sequence[Table]
    remarks: Sequence[str] = ()

    def as_text(self) -> str:
        """For a terminal."""
        heading, remarks = ("\n".join(map(_wrapped, each)) for each in (self.heading, self.remarks))
        tables = (table.as_text() for table in self.tables if table.rows)
        return "\n\n".join(filter(None, [heading, *tables, remarks]))

    def as_html(self) -> str:
        """For a notebook."""
        heading = "<br>".join(map(_escaped, self.heading))
        tables = "".join(table.as_html() for table in self.tables if table.rows)
        remarks = "".join(f"<li>{_escaped(remark)}</li>" for remark in self.remarks)
        # These classes keep a notebook's MathJax away from names with dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p>{heading}</p>{tables}<ul>{remarks}</ul></div>"
        )


class _HidesInternals(ABCMeta):
    """Python's and IPython's completers add the `dir` of an object's class to its own."""

    _INTERNAL: tuple[str, ...]

    def __dir__(cls) -> list[str]:
        return [name for name in super().__dir__() if name not in cls._INTERNAL]


class Shown(metaclass=_HidesInternals):
    """A result that prints as its `_display`, and hides its `_INTERNAL` from tab completion."""

    _INTERNAL: ClassVar[tuple[str, ...]] = ()

    def _display(self) -> Display:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._display().as_text()

    def _repr_html_(self) -> str:
        return self._display().as_html()

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in self._INTERNAL]


def counted(number: int, noun: str, plural: str = "") -> str:
    """As in "1 layer" and "1,000 classes"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _wrapped(text: str) -> str:
    return textwrap.fill(
        printable(text),
        WIDTH,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _width(text: str) -> int:
    """The columns that text takes in a terminal, where ɑ̃ takes one and 猫 takes two."""
    spacing = (char for char in text if unicodedata.category(char) != "Mn")
    return sum(1 + (unicodedata.east_asian_width(char) in ("W", "F")) for char in spacing)


def series(names: Iterable[object], most: int = 5) -> str:
    """Such as "a, b and c", or "a, b and 7 more"."""
    every = [str(name) for name in names]
    if len(every) > most:
        every = [*every[:most], f"{len(every) - most:,} more"]
    return " and ".join(filter(None, [", ".join(every[:-1]), *every[-1:]]))
