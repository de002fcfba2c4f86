"""The `Concepts` table."""

import html
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ncd.concepts.grid import Grid, Places, checked, family_of, two_sided
from ncd.concepts.sources import frame_grid, sets_grid
from ncd.core import plugins
from ncd.core.errors import NcdError, NcdWarning, listing
from ncd.core.names import printable

Twin = tuple[str, str, Literal["identical", "complementary"]]

_SHOWN_CLASSES, _SHOWN_CONCEPTS = 60, 30


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Concepts:
    """A table with a row per class and a column per concept: present, absent or not applicable.

    Make one with `read`, `from_sets`, `from_frame` or `named`. Two tables are equal when they
    say the same of the same classes and concepts, in whatever order.

    Attributes:
        classes: the class names, in the table's order.
        names: the concepts' full names, such as "vowel:nasal" or "loop", in the table's order.
        families: the family of each name. A bare name is in "all".
        matrix: read-only, class × concept: 1 present, 0 absent, NaN not applicable.
    """

    classes: tuple[str, ...]
    names: tuple[str, ...]
    families: tuple[str, ...]
    matrix: NDArray[np.float64]

    def __init__(self, classes: Iterable[object], names: Iterable[object], matrix: ArrayLike):
        grid = checked(classes, names, matrix, Places())
        vars(self).update(grid._asdict(), families=tuple(map(family_of, grid.names)))

    @classmethod
    def from_sets(cls, sets: Mapping[str, Any], classes: Iterable[object] | None = None) -> Self:
        """Build a table from `{concept: its present classes}`; the rest of `classes` are absent.

        A concept can also be `{"present": [...], "absent": [...]}`, and then does not apply to
        the rest. Without `classes`, the table has the classes that the sets mention.
        """
        return cls._announced(sets_grid(sets, classes))

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, *, absent: str | None = None) -> Self:
        """Build a table from a frame indexed by class, holding 1, 0, NaN or a file's spellings.

        `absent` settles an ambiguous frame, such as one of 1, 0 and -1, as it does in `read`.
        """
        return cls._announced(frame_grid(frame, absent))

    @classmethod
    def read(
        cls,
        path: str | os.PathLike[str],
        *,
        sheet: str | None = None,
        encoding: str = "utf-8",
        absent: str | None = None,
    ) -> Self:
        """Read a CSV, TSV, xlsx, JSON or YAML file.

        Args:
            path: The file. Its extension names the format.
            sheet: One of a workbook's sheets.
            encoding: That of a text file which has no byte-order mark.
            absent: Which cells mean absent, in a table that mixes 0, a minus and no: `"0"`,
                `"-"` (or `"-1"`), `"no"`, or several, as in `"0,-"`. A 0 or a minus that is not
                named means not applicable. `no` and `false` always mean absent.
        """
        from ncd.concepts.files import read_grid

        return cls._announced(read_grid(Path(path).expanduser(), sheet, encoding, absent))

    @classmethod
    def named(cls, name: str) -> "Concepts":
        """Return the table that a plugin added to `ncd.concepts` under `name`."""
        plugin = plugins.resolve("concepts", name)
        table = plugin() if callable(plugin) else plugin
        if not isinstance(table, Concepts):
            raise NcdError(
                f"The plugin {name!r} gave a {type(table).__name__}. It must be a Concepts, or a "
                "function of no arguments that returns one."
            )
        return table

    def to_frame(self) -> pd.DataFrame:
        """Return a new frame indexed by class, with a column of 1, 0 and NaN per concept."""
        index = pd.Index(self.classes, name="class")
        return pd.DataFrame(self.matrix.copy(), index=index, columns=list(self.names))

    def write(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the format that the extension names. A failure leaves an older file as it was."""
        from ncd.concepts.files import write_grid

        write_grid(Grid(self.classes, self.names, self.matrix), Path(path).expanduser(), overwrite)

    def twins(self) -> list[Twin]:
        """List the concepts that split the classes just as an earlier one of their family does.

        Each is paired with the first of its kind: `(first, later, "identical" | "complementary")`.
        A concept with an empty side is never scored, so it is nobody's twin.
        """
        signs = np.nan_to_num(2 * self.matrix.T - 1).astype(np.int8)
        firsts: dict[tuple[str, bytes], tuple[str, int]] = {}
        found: list[Twin] = []
        for index in np.flatnonzero(two_sided(self.matrix)):
            name, family, column = self.names[index], self.families[index], signs[index]
            lead = int(column[np.flatnonzero(column)[0]])
            first, first_lead = firsts.setdefault((family, (column * lead).tobytes()), (name, lead))
            if first != name:
                found.append((first, name, "identical" if lead == first_lead else "complementary"))
        return found

    @classmethod
    def _announced(cls, grid: Grid) -> Self:
        table = cls(*grid)
        if lopsided := [table.names[i] for i in np.flatnonzero(~two_sided(table.matrix))]:
            warnings.warn(
                f"These concepts lack a present or an absent class, so they will not be scored: "
                f"{listing(lopsided)}. Mark a class on each side, or remove them.",
                NcdWarning,
                stacklevel=3,
            )
        if twins := table.twins():
            pairs = "; ".join(f"{a!r} and {b!r} are {how}" for a, b, how in twins[:8])
            more = f" (and {len(twins) - 8} more pairs: see twins())" if len(twins) > 8 else ""
            warnings.warn(
                f"The concepts {pairs}{more}. A neuron keeps one concept per family, so the "
                "name that sorts first gets the detectors of both, and the other's count of 0 "
                "means nothing. Remove one, or move it to another family.",
                NcdWarning,
                stacklevel=3,
            )
        return table

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Concepts):
            return NotImplemented
        return self._content() == other._content()

    def __hash__(self) -> int:
        return hash(self._content())

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self.classes, self.names, self.matrix)

    def _content(self) -> tuple[object, ...]:
        rows = sorted(range(len(self.classes)), key=self.classes.__getitem__)
        columns = sorted(range(len(self.names)), key=self.names.__getitem__)
        marks = np.nan_to_num(self.matrix, nan=-1).astype(np.int8)[np.ix_(rows, columns)]
        return frozenset(self.classes), frozenset(self.names), marks.tobytes()

    def __repr__(self) -> str:
        shown = self.names[:_SHOWN_CONCEPTS]
        width = max(len(printable(name)) for name in shown)
        lines = [self._title()]
        for name, column in zip(shown, self.matrix.T, strict=False):
            present, absent = (
                listing((self.classes[row] for row in np.flatnonzero(column == side)), 6)
                for side in (1, 0)
            )
            lines.append(f"  {printable(name):<{width}}  + {present}   - {absent}")
        if hidden := len(self.names) - len(shown):
            lines.append(f"  and {hidden:,} more: see to_frame()")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        corner = self.matrix[:_SHOWN_CLASSES, :_SHOWN_CONCEPTS]
        marks = np.where(corner == 1, "+", np.where(corner == 0, "−", ""))
        head = "".join(f"<th>{html.escape(name)}</th>" for name in self.names[:_SHOWN_CONCEPTS])
        body = "".join(
            f"<tr><th>{html.escape(name)}</th><td>{'</td><td>'.join(row)}</td></tr>"
            for name, row in zip(self.classes, marks, strict=False)
        )
        cut = "" if corner.shape == self.matrix.shape else " (part shown: see to_frame())"
        # These classes keep a notebook's MathJax away from names with dollar signs.
        return (
            f'<table class="tex2jax_ignore mathjax_ignore"><caption>{self._title()}{cut}</caption>'
            f"<thead><tr><th>class</th>{head}</tr></thead><tbody>{body}</tbody></table>"
        )

    def _title(self) -> str:
        concepts, families = len(self.names), len(set(self.families))
        return (
            f"Concepts: {len(self.classes):,} classes, {concepts:,} concept{'s' * (concepts > 1)}"
            + (f" in {families:,} families" if families > 1 else "")
        )


def as_concepts(source: Concepts | pd.DataFrame | str | os.PathLike[str]) -> Concepts:
    """Accept a `Concepts`, a DataFrame, the path of a file, or a plugin's name."""
    if isinstance(source, Concepts):
        return source
    if isinstance(source, pd.DataFrame):
        return Concepts.from_frame(source)
    if isinstance(source, str):
        is_name = source in plugins.available("concepts")
        if is_name or not (Path(source).suffix or os.sep in source or os.path.isfile(source)):
            return Concepts.named(source)
    if isinstance(source, str | os.PathLike):
        return Concepts.read(source)
    raise NcdError(
        f"Concepts cannot be made from a {type(source).__name__}. Pass a file's path, a "
        "DataFrame, a registered name, or Concepts.from_sets({concept: classes}, classes)."
    )
