"""What the command line is pointed at: the user's code, arrays and label files."""

import os
import pkgutil
import re
import sys
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import ncd
from ncd.concepts.annotation_files import Request, typed_columns
from ncd.core.errors import NcdError, listing
from ncd.core.files import check_target
from ncd.store.columns import OWN_COLUMNS
from ncd.tables.reading import read_rows, table_of
from ncd.tables.rows import HEADER_ROWS, Row, about

OWN_LABELS = "--labels and --classes go with .npy or .npz files. A store has its own labels."
_LABEL_HEADERS = ("label", "labels", "class")
# As Python, pandas, numpy.savetxt and spreadsheets write integers. "007" and "1e5" are names.
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,14})([.,]0+)?|-?[0-9]([.,][0-9]+)?[eE]\+[0-9]{2}")
_ASCII_DIGITS = str.maketrans("−０１２３４５６７８９", "-0123456789")
_NO_VALUE = re.compile(r"na|n/a|nan|null|-?inf|#n/a|#.+[!?]", re.IGNORECASE)


def named(spec: str) -> Any:
    """The object that `module:name` or `path/file.py:name` stands for."""
    module, _, name = spec.rpartition(":")
    if not module or not name:
        raise NcdError(f"Name your code as module:function or file.py:function, not {spec!r}.")
    folder = Path(module).parent if module.endswith(".py") else Path()
    sys.path.insert(0, str(folder.resolve()))
    try:
        return pkgutil.resolve_name(
            f"{Path(module).stem}:{name}" if module.endswith(".py") else spec
        )
    except (ImportError, AttributeError) as error:
        raise NcdError(f"Cannot load {spec}: {error}.") from error


def built(spec: str) -> Any:
    """What a named function returns. A named model or loader stands for itself."""
    from torch import nn

    found = named(spec)
    return found() if callable(found) and not isinstance(found, nn.Module) else found


def check_outputs(
    outputs: Iterable[Path | None], overwrite: bool, inputs: Iterable[str | Path | None] = ()
) -> None:
    """Refuse, before the work, a file that could not be written after it."""
    used = {Path(each).resolve() for each in inputs if each and os.path.exists(each)}
    for path in filter(None, outputs):
        if path.resolve() in used:
            raise NcdError(f"{path} is named twice in this command. Name another file to write.")
        used.add(path.resolve())
        check_target(path, overwrite=overwrite)


def class_list(text: str | None) -> list[str] | None:
    """Class names from `a,b,c`, or from a file with one per line or all on one line."""
    if text is None:
        return None
    if "," in text:
        return text.split(",")
    rows = [list(filter(None, row.cells)) for row in read_rows(text)]
    if len(rows) > 1 and any(len(cells) > 1 for cells in rows):
        raise NcdError(f"{text} must list one class name per line, and nothing else.")
    names = [name for cells in rows for name in cells]
    if names[0].casefold() in (*_LABEL_HEADERS, "classes", "name", "names"):
        raise NcdError(
            f"{text} starts with {names[0]!r}, which looks like a header. List names only."
        )
    return names


def saved(path: str) -> "ncd.Dissection | ncd.Probes":
    """A saved result of either kind."""
    from ncd.probing.result import ARCHIVE

    return ncd.Probes.load(path) if ARCHIVE.is_at(path) else ncd.load(path)


def is_array(source: str) -> bool:
    """Whether a source is a file of arrays, and not a store."""
    return Path(source).suffix.lower() in (".npy", ".npz")


def activations(
    source: str,
    labels: Path | None,
    classes: list[str] | None,
    encoding: str,
    like: "ncd.Dissection | None" = None,
    by: str | None = None,
    needs_by: bool = True,
    concepts: Request | None = None,
) -> "ncd.Activations":
    """Open a store, or wrap `.npy` or `.npz` arrays. A lone array is the layer of `like`.

    Every column beside the labels is a group, since any may be the independent unit. With
    `concepts`, labels are optional, and the columns that it names are read as annotations are.
    """
    if like and isinstance(like.concepts, ncd.Annotations):
        kept = like.concepts.concepts if like.concepts.origin == "columns" else ()
        levels = [each.column for each in kept if each.kind == "level"]
        concepts = Request.of("item", [each.column for each in kept], levels, (), None)
    if not is_array(source):
        if labels or (classes and not like):
            raise NcdError(OWN_LABELS)
        return ncd.open(source)
    arrays = _arrays(Path(source))
    if Path(source).suffix.lower() == ".npy":
        name = next(iter(like.layers)) if like and len(like.layers) == 1 else Path(source).stem
        layers, columns = {name: arrays[""]}, {}
    else:
        columns = {
            key: array
            for key, array in arrays.items()
            if array.ndim < 2 or key.casefold() in _LABEL_HEADERS
        }
        layers = {key: array for key, array in arrays.items() if key not in columns}
    samples = next((len(array) for array in layers.values() if array.ndim), 0)
    if not samples:
        raise NcdError(f"{source} holds no array of samples × units.")
    own = [columns.pop(key) for key in list(columns) if key.casefold() in _LABEL_HEADERS]
    if labels:
        columns |= _label_table(labels, samples, encoding, concepts)
        own = [columns.pop("label")] if "label" in columns else []
    if len(own) > 1 or not (own or concepts):
        raise NcdError(f"Name the labels of {source} with --labels, or store them as 'labels'.")
    names = {
        name.casefold(): name for name in (*OWN_COLUMNS, by, like and like.settings["by"]) if name
    }
    groups = {name: columns.pop(name) for name in _concept_columns(concepts) if name in columns}
    for title, values in columns.items():
        name, column = (
            title if title == by else names.get(title.casefold(), title),
            np.asarray(values),
        )
        blank = column == "" if column.dtype.kind == "U" else pd.isna(column)
        if name.casefold() in names and blank.any():
            raise NcdError(f"Sample {blank.argmax()} has no {name!r}. Fill in every row.")
        if name != "position" and column.shape == (samples,):
            if blank.any():  # nothing ties such a sample to any other
                column = np.where(
                    blank, [f"(sample {i})" for i in range(samples)], column.astype(str)
                )
            groups[name] = column
    if by and needs_by and by not in (*OWN_COLUMNS, *groups):
        raise NcdError(f"The labels have no column {by!r}. They have: {listing(columns)}.")
    items = groups.pop("item", None)
    return ncd.from_arrays(layers, *own, classes=classes, groups=groups, items=items)


def _arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise NcdError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise NcdError(
            f"{path} is damaged, or holds Python objects, which are never loaded. Save plain "
            "numbers, and text as array.astype(str)."
        ) from error


def _concept_columns(concepts: Request | None) -> list[str]:
    return [name for name in (concepts and concepts.columns) or () if name not in OWN_COLUMNS]


def _label_table(
    path: Path, samples: int, encoding: str, concepts: Request | None
) -> dict[str, Any]:
    """The column `label`, and any others."""
    if path.suffix.lower() == ".npy":
        return {"label": _arrays(path)[""]}
    sought = {*_LABEL_HEADERS, *map(str.casefold, _concept_columns(concepts))}

    def first_words(rows: list[Row]) -> set[str]:
        return {cell.casefold() for row in rows[:HEADER_ROWS] for cell in row.cells}

    rows = read_rows(path, encoding=encoding, is_table=lambda own: bool(sought & first_words(own)))
    words = first_words(rows)
    header = next((name for name in _LABEL_HEADERS if name in words), None)
    wanted = [name for name in _concept_columns(concepts) if name.casefold() in words]
    if header is None and not (concepts and (wanted or rows[0].filled > 1)):
        return {"label": _label_lines(path, rows, samples)}
    table = table_of(rows, path, list(filter(None, [header, *wanted])))
    del rows
    if len(table) != samples:
        raise NcdError(f"{path} has {len(table)} rows under its header, for {samples} samples.")
    columns: dict[str, Any] = {str(name): column.tolist() for name, column in table.items()}
    if concepts and wanted:
        with about(path):
            for name, column in typed_columns(table[wanted], concepts).items():
                is_real = column.dtype.kind == "f"
                columns[str(name)] = column if is_real else column.astype(object).fillna("")
    if header is None:
        return columns
    if (blank := table[header] == "").any():
        raise NcdError(f"{path}: row {blank.idxmax()} has no label. Write -100 to leave it out.")
    labels = _integers_if_all(path, columns.pop(header))
    return columns | {"label": labels}


def _label_lines(path: Path, rows: list[Row], samples: int) -> list[Any]:
    """The labels of a file that has one per line, and no header."""
    names = [cell for row in rows for cell in row.cells if cell]
    if not len(names) == len(rows) == samples:
        single = len(names) == len(rows)
        found = f"{len(rows)} lines" if single else f"the columns {listing(rows[0].cells)}"
        raise NcdError(
            f"{path} has {found}, for {samples} samples. Give one label per line, or a table "
            "with a column named 'label'."
        )
    # A header in place of a missing label would shift every row.
    if samples > 2 and not _INTEGER.fullmatch(names[0]) and all(map(_INTEGER.fullmatch, names[1:])):
        raise NcdError(
            f"{path} has {samples - 1} labels under {names[0]!r}, for {samples} samples."
        )
    return _integers_if_all(path, names)


def _integers_if_all(path: Path, names: list[str]) -> list[Any]:
    plain = {name: name.translate(_ASCII_DIGITS) for name in dict.fromkeys(names)}
    words = [name for name, text in plain.items() if not _INTEGER.fullmatch(text)]
    if not words:
        numbers = {name: float(text.replace(",", ".")) for name, text in plain.items()}
        return [numbers[name] for name in names]
    # One missing value would turn every integer into a name, and be a class itself.
    if len(words) < len(plain) and all(map(_NO_VALUE.fullmatch, words)):
        raise NcdError(
            f"{path}: label {names.index(words[0]) + 1} is {words[0]!r}, among integers. "
            "Give it a class, or write -100 to leave it out."
        )
    return names
