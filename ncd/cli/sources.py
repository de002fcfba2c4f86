"""The recordings and the concepts that a command is asked about."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ncd
from ncd.analysis.layers import matching_layers
from ncd.cli import inputs
from ncd.concepts.annotation_files import Request
from ncd.core.errors import NcdError
from ncd.core.names import grid_name
from ncd.store.joining import names_annotations, of_columns

RECORDED = "annotations"


class Question(NamedTuple):
    """One grid's recording, with the concepts and the layers that are asked about."""

    acts: "ncd.Activations"
    concepts: Any
    layers: list[str]


@dataclass(frozen=True)
class Sources:
    """A command's `SOURCE` and `CONCEPTS`, with the options that say how to read them."""

    source: str
    concepts: str
    labels: Path | None
    classes: str | None
    by: str | None
    layer: list[str] | None
    on: list[str] | None
    column: list[str] | None
    categorical: list[str] | None
    multi_label: list[str] | None
    missing: list[str] | None
    sheet: str | None
    absent: str | None
    encoding: str

    def read(self) -> list[Question]:
        """A question for each grid that has some of the layers."""
        table = self._table()
        columns = [] if table is not None else self.concepts.split(",")
        if inputs.is_array(self.source):
            classes, optional = inputs.class_list(self.classes), not isinstance(table, ncd.Concepts)
            arguments = self.source, self.labels, classes, self.encoding
            request = Request.of("item", columns, self.categorical or (), (), self.missing)
            recordings = [
                inputs.activations(*arguments, by=self.by, concepts=request if optional else None)
            ]
        elif self.labels or self.classes:
            raise NcdError(inputs.OWN_LABELS)
        else:
            recordings = ncd.open_by_grid(self.source)
        chosen = matching_layers([name for acts in recordings for name in acts.layers], self.layer)
        return [
            Question(acts, self._named(acts) if table is None else table, layers)
            for acts in recordings
            if (layers := [name for name in acts.layers if name in chosen])
        ]

    def _table(self) -> Any:
        """The file that `CONCEPTS` names, if it names one."""
        options: dict[str, Any] = {"sheet": self.sheet, "encoding": self.encoding}
        if self.on or Path(self.concepts).suffix.lower() == ".parquet":
            options |= {
                "categorical": self.categorical or (),
                "multi_label": self.multi_label or (),
            }
            options |= {"columns": self.column, "missing": self.missing}
            return ncd.Annotations.read(self.concepts, on=self.on or "item", **options)
        if not Path(self.concepts).is_file():
            return None
        if self.column or self.categorical or self.multi_label or self.missing:
            raise NcdError(
                f"To read {self.concepts} as annotations, name its key, as in --on item."
            )
        try:
            return ncd.Concepts.read(self.concepts, absent=self.absent, **options)
        except NcdError as error:
            hint = "If its rows are samples or speakers and not classes, name its key with --on."
            raise type(error)(f"{error} {hint}") from error

    def _named(self, acts: "ncd.Activations") -> Any:
        """Columns of the samples, recorded annotations, or else a plugin."""
        names = [name.strip() for name in self.concepts.split(",")]
        if all(names_annotations(name, acts) for name in names):
            return of_columns(acts, names, self.categorical or ())
        if self.concepts == RECORDED:
            if acts.annotations is None:
                raise NcdError(f"{self.source} has no annotations. Record with --annotation.")
            return acts.annotations[self.column] if self.column else acts.annotations
        is_plugin = self.concepts in ncd.plugins.available("concepts") or Path(self.concepts).suffix
        return self.concepts if is_plugin or not (acts.groups or acts.annotations) else names


def per_grid(path: Path | None, recordings: list["ncd.Activations"]) -> list[Path | None]:
    """A file for each recording. Several get their grids' names, as in `found-14x20.ncd`."""
    if path is None or len(recordings) == 1:
        return [path] * len(recordings)
    grids = (grid_name(acts.provenance.grid) for acts in recordings)
    return [path.with_stem(f"{path.stem}-{grid}") for grid in grids]
