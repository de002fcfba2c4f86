"""Concept tables in JSON and YAML.

Numbers, and every YAML scalar, are kept as the text that was typed: `no`, `007` and `1.10` are
class names, and only a cell's place in the table makes it a mark.
"""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ncd import tables
from ncd.concepts.grid import UNKNOWN, Grid, Places, check_size, concept_name, from_cells, mark_of
from ncd.concepts.sources import CLASS_HEADERS, sets_grid
from ncd.core.errors import LimitError, NcdError, listing
from ncd.core.names import class_name
from ncd.tables.rows import MAX_BYTES

MAX_YAML_BYTES = 16 * 2**20
MAX_VALUES = 10_000_000
MAX_DEPTH = 20

_SHAPES = (
    'Write {"classes": [...], "concepts": {concept: [its classes]}}, '
    'or a row per class: {class: {concept: "+"}}.'
)


def read_document(path: Path, encoding: str, absent: str | None) -> Grid:
    """Read a JSON or YAML file that holds sets of classes, or a row per class."""
    if path.suffix.lower() == ".json":
        return _grid(_json(tables.read_text(path, encoding=encoding)), absent)
    return _grid(_yaml(tables.read_text(path, encoding=encoding, limit=MAX_YAML_BYTES)), absent)


def document_bytes(grid: Grid, suffix: str) -> bytes:
    """Spell a table as JSON or YAML: every class, then each concept's two sides."""
    classes = np.array(grid.classes, dtype=object)
    concepts = {
        name: {"present": classes[column == 1].tolist(), "absent": classes[column == 0].tolist()}
        for name, column in zip(grid.names, grid.matrix.T, strict=True)
    }
    document = {"classes": list(grid.classes), "concepts": concepts}
    if suffix == ".json":
        text, limit = json.dumps(document, ensure_ascii=False, indent=1) + "\n", MAX_BYTES
    else:
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        text = yaml.dump(
            document, Dumper=dumper, allow_unicode=True, sort_keys=False, default_flow_style=None
        )
        limit = MAX_YAML_BYTES
    if len(data := text.encode()) > limit:
        raise LimitError(f"As {suffix}, the table is past the limit of {limit:,} bytes. Write CSV.")
    return data


def _json(text: str) -> Any:
    _check_values(sum(map(text.count, ",[{")))
    try:
        return json.loads(
            text, object_pairs_hook=_mapping, parse_int=str, parse_float=str, parse_constant=str
        )
    except json.JSONDecodeError as error:
        raise NcdError(
            f"Line {error.lineno}, column {error.colno} is not valid JSON: {error.msg}."
        ) from None
    except RecursionError:
        raise _too_deep() from None


def _yaml(text: str) -> Any:
    """Build the value from parser events, which bounds depth and what aliases expand to."""
    anchors: dict[str, tuple[Any, int]] = {}
    count = 0

    def build(event: Any, events: Iterator[Any], depth: int) -> Any:
        nonlocal count
        before, line = count, event.start_mark.line + 1
        if depth > MAX_DEPTH:
            raise _too_deep()
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise NcdError(f"Line {line} uses *{event.anchor} before it is defined.")
            value, size = anchors[event.anchor]
            _check_values(count := count + size)
            return value
        count += 1
        if isinstance(event, yaml.ScalarEvent):
            value = event.value
            count += len(value) // 100  # an alias of a long text costs its length
        else:
            value = []
            while not isinstance(child := next(events), yaml.CollectionEndEvent):
                value.append(build(child, events, depth + 1))
            if isinstance(event, yaml.MappingStartEvent):
                value = _mapping(zip(value[::2], value[1::2], strict=True), f" from line {line}")
        if event.anchor:
            anchors[event.anchor] = value, count - before
        return value

    try:
        events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        found = [build(each, events, 0) for each in events if isinstance(each, yaml.NodeEvent)]
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        hint = ' A lone "-" needs quotes.' if "sequence entries" in cause else ""
        raise NcdError(f"This is not valid YAML: {cause}.{hint}") from None
    if len(found := [document for document in found if document]) > 1:
        raise NcdError("The file holds several YAML documents. Keep one.")
    return found[0] if found else None


def _too_deep() -> LimitError:
    return LimitError(f"The file is nested past the limit of {MAX_DEPTH} levels. {_SHAPES}")


def _check_values(count: int) -> None:
    if count > MAX_VALUES:
        raise LimitError(f"The file expands past the limit of {MAX_VALUES:,} values. Split it.")


def _mapping(pairs: Iterable[tuple[Any, Any]], where: str = "") -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise NcdError(f"A key in the mapping{where} is not a name. {_SHAPES}")
        if (name := class_name(key)) in mapping:
            raise NcdError(f"The key {name!r} is repeated in a mapping{where}. Keep one.")
        mapping[name] = value
    return mapping


def _grid(document: Any, absent: str | None) -> Grid:
    if document and isinstance(document, list):
        return _records_grid(document, absent)
    if not document or not isinstance(document, dict):
        raise NcdError(f"The file holds no table. {_SHAPES}")
    if all(isinstance(row, dict) and _is_flat(row) for row in document.values() if row != ""):
        return _by_class_grid(document, absent)
    rest = dict(document)
    classes = _take(rest, ("classes",))
    concepts = _take(rest, ("concepts", "sets"), dict)
    if classes and not rest and concepts is None:
        return _grid(classes, absent)
    if concepts is not None:
        # Text beside the concepts is a title or a note. Anything more may be a misplaced concept.
        if stray := [key for key, value in rest.items() if isinstance(value, list | dict)]:
            raise NcdError(f"{listing(stray)} is outside 'concepts' and 'classes'. {_SHAPES}")
        rest = concepts
    return sets_grid(_mapping(_full_names(rest)), classes)


def _take(mapping: dict[str, Any], keys: tuple[str, ...], kind: type = object) -> Any:
    for key, value in mapping.items():
        if key.casefold() in keys and isinstance(value, kind):
            return mapping.pop(key)
    return None


def _is_flat(row: dict[str, Any]) -> bool:
    return not any(isinstance(cell, list | dict) for cell in row.values())


def _full_names(sets: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Flatten `{family: {concept: ...}}`."""
    for name, value in sets.items():
        keys = {key.casefold() for key in value} if isinstance(value, dict) else set()
        if keys and not keys & {"present", "absent"} and ":" not in name:
            yield from ((f"{name}:{concept}", sides) for concept, sides in value.items())
        else:
            yield name, value


def _by_class_grid(document: dict[str, Any], absent: str | None) -> Grid:
    if all(re.fullmatch(r"[^:]+:.+", name) for name in document) and not any(
        ":" in name for row in document.values() for name in row
    ):
        raise NcdError(f"The outer keys look like concepts, not classes. {_SHAPES}")
    return _marks_grid(list(document), [row or {} for row in document.values()], absent)


def _records_grid(records: list[Any], absent: str | None) -> Grid:
    if all(isinstance(row, list) for row in records):
        header, *body = records
        if ragged := [index for index, row in enumerate(records, 1) if len(row) != len(header)]:
            raise NcdError(f"Row {ragged[0]} must have {len(header)} cells, as the header has.")
        if not all(isinstance(name, str) for name in header[1:]):
            raise NcdError(f"The first row must name the concepts. {_SHAPES}")
        header = [header[0] or "class", *header[1:]] if header else []
        records = [_mapping(zip(header, row, strict=True)) for row in body]
    if not records or not all(isinstance(row, dict) and row for row in records):
        raise NcdError(f"Each entry of the list must be a class's row. {_SHAPES}")
    key = _class_key(records)
    classes = [row.get(key) for row in records]
    if nameless := [index for index, name in enumerate(classes, 1) if not isinstance(name, str)]:
        raise NcdError(f"Entry {nameless[0]} needs its class's name, as text, under {key!r}.")
    return _marks_grid(
        classes, [{k: v for k, v in row.items() if k != key} for row in records], absent
    )


def _class_key(records: list[dict[str, Any]]) -> str:
    """Pick the key that names the class: "class", or the one whose values are not marks."""
    names = dict.fromkeys(records[0], 0)
    for row in records:
        for key in row.keys() & names.keys():
            names[key] += isinstance(row[key], str) and mark_of(row[key]) == UNKNOWN
    return max(names, key=lambda key: (key.casefold() in CLASS_HEADERS, names[key]))


def _marks_grid(classes: list[Any], rows: list[dict[str, Any]], absent: str | None) -> Grid:
    rows = [_mapping((concept_name(key), cell) for key, cell in row.items()) for row in rows]
    names = list(dict.fromkeys(name for row in rows for name in row))
    check_size(len(rows), len(names))
    if nested := [name for name, row in zip(classes, rows, strict=True) if not _is_flat(row)]:
        raise NcdError(f"The class {nested[0]!r} has a list or mapping for a mark. {_SHAPES}")
    cells = [[row.get(name) for name in names] for row in rows]
    return from_cells(classes, names, cells, Places(), absent)
