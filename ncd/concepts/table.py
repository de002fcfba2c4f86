"""The `Concepts` table."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ncd.concepts.grid import Grid, Places, checked, family_of, frame_grid, sets_grid, two_sided
from ncd.core import plugins
from ncd.core.display import MOST_ROWS, Display, Shown, Table, counted
from ncd.core.errors import NcdError, NcdWarning, first_few, listing, listing_within
from ncd.core.files import FilePath
from ncd.core.names import unmatched

Twin = tuple[str, str, Literal["identical", "complementary"]]

_COLUMN_WIDTH = 42


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Concepts(Shown):
    """A table with a row per class and a column per concept: present, absent or not applicable.

    Make one with `read`, `from_sets`, `from_frame` or `named`. Two tables are equal when they
    say the same of the same classes and concepts, in whatever order.

    Attributes:
        classes: The class names, in the table's order.
        names: The concepts' full names, such as "vowel:nasal" or "loop", in the table's order.
        families: The family of each name. A bare name is in "all".
        matrix: A read-only `class × concept` array: 1 present, 0 absent, NaN not applicable.

    Example:
        >>> table = ncd.Concepts.from_sets({"pet": ["cat", "dog"]}, ["cat", "dog", "fox"])
        >>> print(table)
        Concepts: 3 classes, 1 concept
        <BLANKLINE>
        concept  present       absent
        pet      'cat', 'dog'  'fox'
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

        Example:
            >>> sets = {"vowel:nasal": {"present": ["an"], "absent": ["a"]}}
            >>> ncd.Concepts.from_sets(sets, ["an", "a", "p"]).matrix.tolist()
            [[1.0], [0.0], [nan]]
        """
        return cls._announced(sets_grid(sets, classes))

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, *, absent: str | None = None) -> Self:
        """Build a table from a frame indexed by class, holding 1, 0, NaN or a file's spellings.

        `absent` settles an ambiguous frame, such as one of 1, 0 and -1, as it does in `read`.

        Example:
            >>> import pandas as pd
            >>> frame = pd.DataFrame({"pet": ["+", "+", "-"]}, ["cat", "dog", "fox"])
            >>> ncd.Concepts.from_frame(frame).matrix.tolist()
            [[1.0], [1.0], [0.0]]
        """
        return cls._announced(frame_grid(frame, absent))

    @classmethod
    def read(
        cls,
        path: FilePath,
        *,
        sheet: str | None = None,
        encoding: str = "utf-8",
        absent: str | None = None,
    ) -> Self:
        r"""Read a CSV, TSV, xlsx, JSON or YAML file.

        Args:
            path: The file. Its extension names the format.
            sheet: One of a workbook's sheets.
            encoding: That of a text file which has no byte-order mark.
            absent: Which cells mean absent, in a table that mixes 0, a minus and no: `"0"`,
                `"-"` (or `"-1"`), `"no"`, or several, as in `"0,-"`. A 0 or a minus that is not
                named means not applicable. `no` and `false` always mean absent.

        Example:
            >>> from pathlib import Path
            >>> _ = Path("animals.csv").write_text("class,pet\ncat,+\ndog,+\nfox,-\n")
            >>> ncd.Concepts.read("animals.csv").classes
            ('cat', 'dog', 'fox')
        """
        from ncd.concepts.table_files import read_grid

        return cls._announced(read_grid(Path(path).expanduser(), sheet, encoding, absent))

    @classmethod
    def named(cls, name: str) -> "Concepts":
        """Return the table that a plugin added to `ncd.concepts` under `name`.

        Example:
            >>> len(ncd.Concepts.named("digits").classes)
            10
        """
        plugin = plugins.resolve("concepts", name)
        table = plugin() if callable(plugin) else plugin
        if not isinstance(table, Concepts):
            raise NcdError(
                f"The plugin {name!r} gave a {type(table).__name__}. It must be a Concepts, or a "
                "function of no arguments that returns one."
            )
        return table

    def to_frame(self) -> pd.DataFrame:
        """Return a new frame indexed by class, with a column of 1, 0 and NaN per concept.

        Example:
            >>> table = ncd.Concepts.from_sets({"pet": ["cat", "dog"]}, ["cat", "dog", "fox"])
            >>> table.to_frame()["pet"].to_dict()
            {'cat': 1.0, 'dog': 1.0, 'fox': 0.0}
        """
        index = pd.Index(self.classes, name="class")
        return pd.DataFrame(self.matrix.copy(), index=index, columns=list(self.names))

    def _for_classes(self, classes: Sequence[str]) -> NDArray[np.float64]:
        """The row of each of the data's classes, which is all NaN if the table lacks it."""
        lacking, _ = unmatched(classes, self.classes, ("the data", "the concept table"))
        if len(lacking) == len(classes):
            raise NcdError(
                f"No class of the data ({listing(classes, 5)}) is in the concept table "
                f"({listing(self.classes, 5)}). If the labels are integers, pass their names "
                "as `classes` when you record, or rename them with `relabel`."
            )
        rows = pd.Index(self.classes).get_indexer(pd.Index(classes))
        return np.where(rows[:, None] >= 0, self.matrix[rows], np.nan)

    def write(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write the format that the extension names. A failure leaves an older file as it was.

        Example:
            >>> table = ncd.Concepts.from_sets({"pet": ["cat", "dog"]}, ["cat", "dog", "fox"])
            >>> table.write("pets.yaml")
            >>> ncd.Concepts.read("pets.yaml") == table
            True
        """
        from ncd.concepts.table_files import write_grid

        write_grid(Grid(self.classes, self.names, self.matrix), Path(path).expanduser(), overwrite)

    def twins(self) -> list[Twin]:
        """List the concepts that split the classes just as an earlier one of their family does.

        Each is paired with the first of its kind: `(first, later, "identical" | "complementary")`.
        A concept with an empty side is never scored, so it is nobody's twin.

        Example:
            >>> ncd.Concepts(["cat", "fox"], ["pet", "wild"], [[1, 0], [0, 1]]).twins()
            [('pet', 'wild', 'complementary')]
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
            pairs = first_few([f"{a!r} and {b!r} are {how}" for a, b, how in twins], "; ")
            warnings.warn(
                f"The concepts {pairs}. A neuron keeps one concept per family, so the "
                "name that sorts first gets the detectors of both, and the other's count of 0 "
                "means nothing. Remove one, or move it to another family. twins() lists the pairs.",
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

    def _display(self) -> Display:
        classes = np.array(self.classes, object)
        rows = [
            [name, *(listing_within(classes[column == k].tolist(), _COLUMN_WIDTH) for k in (1, 0))]
            for name, column in zip(self.names[:MOST_ROWS], self.matrix.T, strict=False)
        ]
        return self._with(Table(["concept", "present", "absent"], rows), len(self.classes))

    def _repr_html_(self) -> str:
        corner = self.matrix[:MOST_ROWS, :MOST_ROWS]
        marks = np.where(corner == 1, "+", np.where(corner == 0, "−", "")).tolist()
        rows = [[name, *row] for name, row in zip(self.classes, marks, strict=False)]
        return self._with(Table(["class", *self.names[:MOST_ROWS]], rows), len(rows)).as_html()

    def _with(self, table: Table, classes: int) -> Display:
        """A display of a table that covers so many classes."""
        concepts, families = len(self.names), len(set(self.families))
        title = f"Concepts: {len(self.classes):,} classes, {counted(concepts, 'concept')}"
        title += f" in {families:,} families" if families > 1 else ""
        is_part = concepts > MOST_ROWS or classes < len(self.classes)
        return Display([title], [table], ["This is a part. to_frame() has all."] * is_part)


def as_concepts(source: object) -> Concepts:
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
