"""`Activations`: labelled rows of units, read on demand."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from ncd.concepts import Annotations
from ncd.core.budget import budget
from ncd.core.checks import as_list
from ncd.core.display import Display, Shown
from ncd.core.errors import NcdError, unknown
from ncd.core.names import class_name, class_names
from ncd.core.provenance import Provenance
from ncd.store import columns
from ncd.store.bases import Basis
from ncd.store.display import overview
from ncd.store.sources import ArraySource, Source, read_cells


@dataclass(frozen=True, eq=False, repr=False)
class Activations(Shown):
    """The activations of some layers on labelled samples.

    They come from `ncd.record`, `ncd.open`, `ncd.from_arrays` or `ncd.write_arrays`.
    `acts[layer]` is a lazy DataArray, `sample × unit`, and `len(acts)` is the number of samples.

    Attributes:
        codes: Each sample's class, as an index into `classes`.
        classes: The class names.
        groups: The names of the groups, such as `"speaker"`.
        provenance: How the activations were made.

    Example:
        >>> values = [[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]]
        >>> acts = ncd.from_arrays({"fc": values}, ["cat", "dog", "cat"])
        >>> acts
        Activations of 3 samples in 1 layer
          fc  2 units
          2 classes: 'cat', 'dog'
        >>> acts["fc"][:, 1].values
        array([1., 3., 5.])
    """

    _sources: Mapping[str, Source]
    codes: np.ndarray
    classes: tuple[str, ...]
    groups: tuple[str, ...]
    _read_column: Callable[[str], np.ndarray]
    # The stored row of each sample; None if the samples are all rows, in order.
    _rows: np.ndarray | None
    provenance: Provenance
    # The names of what was recorded beside the activations, and its `stored row × name` values.
    _read_annotations: Callable[[], tuple[tuple[str, ...], Any]] | None = None
    _bases: Mapping[str, Basis] = field(default_factory=dict)
    # Temporary stores of features last as long as these.
    _owners: tuple[object, ...] = ()
    # The memory of layers that were left out of these, and that the caller still holds.
    _other_bytes: int = 0

    # These are for ncd's other modules.
    _INTERNAL = (
        *("class_counts", "describe_row", "nbytes", "require_finite"),
        *("rows_of_samples", "source", "source_rows", "stored_column"),
    )

    @property
    def layers(self) -> list[str]:
        """The layers' names, in order.

        Example:
            >>> ncd.from_arrays({"fc1": [[0.5]], "fc2": [[1.5]]}).layers
            ['fc1', 'fc2']
        """
        return list(self._sources)

    @cached_property
    def samples(self) -> pd.DataFrame:
        """A row per sample: its `label`, its groups, and the `item` and `position` it came from.

        `position` counts along the item's flattened positions, and is -1 for a whole item.

        Example:
            >>> acts = ncd.from_arrays({"fc": [[0], [1]]}, ["a", "i"], groups={"age": [31, 64]})
            >>> acts.samples
              label  age  item  position
            0     a   31     0        -1
            1     i   64     1        -1
        """
        return pd.DataFrame({name: self.column(name) for name in self._columns()})

    @cached_property
    def annotations(self) -> Annotations | None:
        """What `record(annotations=)` kept beside the activations, such as masks; else None.

        Example:
            >>> import torch
            >>> batches = [(torch.eye(3), {"scene": torch.tensor([0, 1, 1])})]
            >>> model, names = torch.nn.Sequential(torch.nn.ReLU()), {"scene": ["sea", "town"]}
            >>> acts = ncd.record(model, batches, "0", annotations=names)
            >>> acts.annotations.to_frame()["town"].tolist()
            [False, True, True]
        """
        if self._read_annotations is None:
            return None
        names, values = self._read_annotations()
        values = values if self._rows is None else values.tocsr()[self._rows]
        return Annotations.recorded(names, values, self.source_rows(), self.provenance.recording)

    def column(self, name: str) -> np.ndarray:
        """One column of `samples`, without reading the others.

        Example:
            >>> acts = ncd.from_arrays({"fc": [[0], [1]]}, groups={"age": [31, 64]})
            >>> acts.column("age")
            array([31, 64])
        """
        if name not in self._columns():
            raise unknown("group", name, self.groups)
        if name == "label":
            return np.array(self.classes, object)[self.codes]
        values = self._read_column(name)
        return values.copy() if self._rows is None else values[self._rows]

    def select(self, mask: Any) -> "Activations":
        """Keep the samples where `mask`, one boolean per sample, is true. Nothing is copied.

        Example:
            >>> acts = ncd.from_arrays({"fc": [[0], [1], [2]]}, groups={"age": [31, 64, 70]})
            >>> acts.select(acts.samples["age"] > 60).column("item")
            array([1, 2])
        """
        if isinstance(mask, pd.Series) and len(mask) == len(self):
            # A mask made from a sorted copy of `samples` still means the rows that it names.
            named = mask.index.sort_values().equals(pd.RangeIndex(len(self)))
            mask = mask.sort_index() if named else mask
        keep = columns.plain_column(mask, "The mask")
        if keep.dtype != bool or keep.shape != (len(self),):
            raise NcdError(
                f"`select` takes one boolean for each of the {len(self):,} samples, "
                f"not {keep.dtype} of shape {keep.shape}."
            )
        if not keep.any():
            raise NcdError("The selection leaves no sample.")
        return replace(self, codes=self.codes[keep], _rows=self.source_rows()[keep])

    def without(self, samples: Iterable[int]) -> "Activations":
        """Leave out some samples, given by the numbers of their rows in `samples`.

        Example:
            >>> ncd.from_arrays({"fc": [[0], [1], [2]]}).without([1]).column("item")
            array([0, 2])
        """
        rows, size = columns.plain_column(as_list(samples), "A row to leave out"), len(self)
        if rows.size and (rows.dtype.kind != "i" or rows.min() < -size or rows.max() >= size):
            raise NcdError(
                f"`without` takes the numbers of rows of `samples`, from 0 to {size - 1:,}, not "
                f"{rows.tolist()!r:.60}. To keep samples by a mask of booleans, use `select`."
            )
        keep = np.ones(size, bool)
        keep[rows.astype(int)] = False
        return self if keep.all() else self.select(keep)

    def relabel(
        self, merge: Mapping[Any, Any] | None = None, *, drop: Iterable[Any] = ()
    ) -> "Activations":
        """Rename, merge or drop classes, without running the model again.

        A class that `merge` maps to None or NaN is dropped, as are those in `drop`.

        Example:
            >>> acts = ncd.from_arrays({"fc": [[0], [1], [2], [3]]}, ["a", "e", "ɛ", "sil"])
            >>> acts.relabel({"e": "E", "ɛ": "E"}, drop=["sil"]).column("label").tolist()
            ['a', 'E', 'E']
        """
        if not isinstance(merge, Mapping | pd.Series | None):
            raise NcdError(
                f"`merge` maps old classes to new ones, such as {{'e': 'E'}}, and is not "
                f"{merge!r:.60}. To leave classes out, pass them as `drop`."
            )
        changes = {} if merge is None else {class_name(old): new for old, new in merge.items()}
        changes |= dict.fromkeys(map(class_name, as_list(drop)))
        for old, new in changes.items():
            if old not in self.classes:
                raise unknown("class", old, self.classes)
            if pd.api.types.is_list_like(new):
                raise NcdError(f"`merge` maps each old class to one new name, not to {new!r}.")
        renamed = {old: changes.get(old, old) for old in self.classes}
        renamed = {old: None if pd.isna(new) else class_name(new) for old, new in renamed.items()}
        names = class_names([new for new in dict.fromkeys(renamed.values()) if new is not None])
        index = {name: code for code, name in enumerate(names)}
        codes = np.array([index.get(new, -1) for new in renamed.values()], np.int16)[self.codes]
        earlier = self.provenance.relabelled or {name: name for name in self.classes}
        history = {first: last and renamed.get(last) for first, last in earlier.items()}
        provenance = replace(self.provenance, relabelled=history)
        result = replace(self, codes=codes, classes=names, provenance=provenance)
        return result.select(codes >= 0) if None in renamed.values() else result

    def project(self, bases: Mapping[str, Any]) -> "Activations":
        """The same samples, with directions or features in the place of some layers' neurons.

        The features are computed now. Sparse ones are kept sparsely, in memory. Dense ones go to
        a temporary folder if they outgrow half of the memory budget.

        Args:
            bases: For each layer to keep, its basis: a `units × features` matrix, whose columns
                may be named as a DataFrame's; a fitted scikit-learn transformer; an autoencoder
                with `encode` and `decode`; or None, for the layer as it is.

        Example:
            >>> acts = ncd.from_arrays({"fc": [[1.0, 2.0], [5.0, 3.0]]})
            >>> acts.project({"fc": [[1.0], [-1.0]]})["fc"].values.tolist()
            [[-1.0], [2.0]]
        """
        # Looked up here, since that module builds on this one.
        result: Activations = import_module("ncd.store.projection").projected(self, bases)
        return result

    def __getitem__(self, layer: str) -> xr.DataArray:
        source = self.source(layer)
        if (
            isinstance(source, ArraySource)
            and not source.owned
            and self._rows is None
            and isinstance(source.array, np.ndarray)
        ):
            data: Any = source.array
        else:
            data = indexing.LazilyIndexedArray(_LazyLayer(self, source))
        variable = xr.Variable(("sample", "unit"), data)
        coordinates: dict[str, Any] = {"unit": np.arange(source.units)}
        if (basis := self.provenance.bases.get(layer)) and basis.names:
            coordinates["feature"] = ("unit", np.array(basis.names, object))
        return xr.DataArray(variable, coordinates, name=layer)

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self.codes)

    def __repr__(self) -> str:
        # As one indented block, so that several in a list stay apart.
        return "\n  ".join(filter(None, super().__repr__().splitlines()))

    def _ipython_key_completions_(self) -> list[str]:
        return self.layers

    def source(self, layer: str) -> Source:
        """The reader of a layer's stored rows."""
        if layer not in self._sources:
            raise unknown("recorded layer", layer, self._sources)
        return self._sources[layer]

    def source_rows(self, samples: np.ndarray | None = None) -> np.ndarray:
        """The stored rows of `samples`, or of all samples."""
        if self._rows is not None:
            return self._rows if samples is None else self._rows[samples]
        return np.arange(len(self), dtype=np.int32) if samples is None else samples.astype(np.int32)

    def stored_column(self, name: str) -> np.ndarray:
        """A column for all stored rows, selected or not. It must not be changed."""
        return self._read_column(name)

    def describe_row(self, row: int) -> str:
        """Name the sample in a stored row, for a message."""
        sample = row if self._rows is None else int(np.argmax(self._rows == row))
        item, position = (self._read_column(name)[row] for name in ("item", "position"))
        place = f"item {item}" + (f", position {position}" if position >= 0 else "")
        label = f", class {self.classes[self.codes[sample]]!r}" * self.provenance.labelled
        return f"sample {sample} ({place}{label})"

    def require_finite(self, layer: str, values: np.ndarray, rows: np.ndarray) -> None:
        """Refuse `rows × units` values of a layer, read from those stored rows, unless finite."""
        if not (finite := np.isfinite(values).all(axis=1)).all():
            sample = self.describe_row(rows[finite.argmin()])
            raise NcdError(f"Layer {layer!r} is NaN or infinite at {sample}.")

    def rows_of_samples(self, samples: Any) -> pd.DataFrame:
        """Some rows of `samples`, after a column `sample` that has their numbers."""
        table = pd.DataFrame({"sample": np.asarray(samples, int)})
        for name in self._columns():
            values = self.column(name)[table["sample"]] if len(table) else np.zeros(0, int)
            table[f"group_{name}" if name == "sample" else name] = values
        return table

    def class_counts(self) -> np.ndarray:
        """The number of samples in each of `classes`."""
        return columns.count_codes(self.codes, len(self.classes))

    @property
    def nbytes(self) -> int:
        """The memory that counts against the budget: labels, selection, and recorded values."""
        # A budget that was lowered after recording must still leave room to work.
        values = self._other_bytes + sum(each.nbytes for each in self._sources.values())
        values = min(values, budget() // 2)
        return values + self.codes.nbytes + (0 if self._rows is None else self._rows.nbytes)

    def _columns(self) -> tuple[str, ...]:
        return ("label", *self.groups, "item", "position")

    def _display(self) -> Display:
        widths = {name: source.units for name, source in self._sources.items()}
        return overview(len(self), widths, self.classes, self.groups, self.provenance)


class Recordings(list[Activations]):
    """A list with a recording for each grid, which prints them one below another."""

    def __repr__(self) -> str:
        return "\n".join(f"[{index}] {acts!r}" for index, acts in enumerate(self)) or "[]"

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{acts._repr_html_()}</li>" for acts in self)
        return f'<ol start="0">{items}</ol>'


def require_activations(acts: object) -> None:
    """Refuse anything but `Activations`."""
    if not isinstance(acts, Activations):
        raise NcdError(
            f"Expected Activations, not {type(acts).__name__}. "
            "Get them from ncd.record, ncd.open or ncd.from_arrays."
        )


class _LazyLayer(BackendArray):
    def __init__(self, acts: Activations, source: Source) -> None:
        self.acts, self.source = acts, source
        self.shape = (len(acts), source.units)
        self.dtype = np.dtype(f"f{source.itemsize}")

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, key: tuple[Any, Any]) -> np.ndarray:
        samples, units = (
            np.arange(*part.indices(size)) if isinstance(part, slice) else np.asarray(part)
            for part, size in zip(key, self.shape, strict=True)
        )
        rows = self.acts.source_rows(samples.ravel())
        return read_cells(self.source, rows, units.ravel()).reshape(samples.shape + units.shape)
