"""Concept tables in JSON and YAML.

Numbers, and every YAML scalar, are kept as the text that was typed: `no`, `007` and `1.10` are
class names, and only a cell's place in the table makes it a mark.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ncd import tables
from ncd.concepts.grid import (
    CLASS_HEADERS,
    Grid,
    Places,
    check_size,
    concept_name,
    from_cells,
    holds_classes,
)
from ncd.concepts.sources import sets_grid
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


class _TextLoader(getattr(yaml, "CBaseLoader", yaml.BaseLoader)):  # type: ignore[misc]
    """Keeps every scalar as text, as a base loader does, and refuses a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[str, Any]:
        """Build one mapping of the file."""
        return _mapping(self.construct_pairs(node, deep), f" from line {node.start_mark.line + 1}")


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
    try:
        depth = 0
        for event in yaml.parse(text, _TextLoader):  # the loader recurses in C, with no limit
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise _too_deep()
        found = list(filter(None, yaml.load_all(text, _TextLoader)))
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        hint = ' A lone "-" needs quotes.' if "sequence entries" in cause else ""
        raise NcdError(f"This is not valid YAML: {cause}.{hint}") from None
    if len(found) > 1:
        raise NcdError("The file holds several YAML documents. Keep one.")
    _check_values(_expanded_size(found, {}))
    return found[0] if found else None


def _expanded_size(value: Any, sizes: dict[int, int]) -> int:
    """Count the values, an alias for all that it stands for, and a long text by its length."""
    if isinstance(value, str):
        return 1 + len(value) // 100
    if id(value) not in sizes:
        parts = chain(value, value.values()) if isinstance(value, dict) else value
        sizes[id(value)] = 1 + sum(_expanded_size(part, sizes) for part in parts)
    return sizes[id(value)]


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
    if not document or not isinstance(document, list | dict):
        raise NcdError(f"The file holds no table. {_SHAPES}")
    if isinstance(document, list):
        return _marks_grid(*_split_records(document), absent)
    rows: list[Any] = [{} if row == "" else row for row in document.values()]  # empty in YAML
    if all(map(_is_row, rows)):
        if all(":" in name for name in document) and not any(":" in key for key in chain(*rows)):
            raise NcdError(f"The outer keys look like concepts, not classes. {_SHAPES}")
        return _marks_grid(list(document), rows, absent)
    keys = {key.casefold(): key for key in document}
    classes = document.pop(keys.get("classes"), None)
    if isinstance(document.get(key := keys.get("concepts", keys.get("sets"))), dict):
        concepts = document.pop(key)
        # Text beside the concepts is a title or a note. Anything more may be a misplaced concept.
        if stray := [key for key, value in document.items() if isinstance(value, list | dict)]:
            raise NcdError(f"{listing(stray)} is outside 'concepts' and 'classes'. {_SHAPES}")
        document = concepts
    if not document:
        raise NcdError(f"The file holds no concepts. {_SHAPES}")
    return sets_grid(_mapping(_full_names(document)), classes)


def _is_row(row: Any) -> bool:
    return isinstance(row, dict) and not any(isinstance(cell, list | dict) for cell in row.values())


def _full_names(sets: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Flatten `{family: {concept: ...}}`."""
    for name, value in sets.items():
        keys = {key.casefold() for key in value} if isinstance(value, dict) else set()
        if keys and not keys & {"present", "absent"} and ":" not in name:
            yield from ((f"{name}:{concept}", sides) for concept, sides in value.items())
        else:
            yield name, value


def _split_records(records: list[Any]) -> tuple[list[str], list[dict[str, Any]]]:
    """Part each record's class from its marks."""
    if not all(map(_is_row, records)):
        raise NcdError(f"Each entry of the list must map concepts to marks. {_SHAPES}")
    check_size(len(records), len(records[0]) - 1)
    named = (key for key in records[0] if key.casefold() in CLASS_HEADERS)
    likely = (key for key in records[0] if holds_classes([row.get(key) for row in records]))
    key = next(chain(named, likely), "class")
    classes = [row.get(key) for row in records]
    if nameless := [index for index, name in enumerate(classes, 1) if not isinstance(name, str)]:
        raise NcdError(f"Entry {nameless[0]} needs its class's name, as text, under {key!r}.")
    return classes, [{k: v for k, v in row.items() if k != key} for row in records]


def _marks_grid(classes: list[str], rows: list[dict[str, Any]], absent: str | None) -> Grid:
    rows = [_mapping((concept_name(key), cell) for key, cell in row.items()) for row in rows]
    names = list(dict.fromkeys(chain(*rows)))
    check_size(len(rows), len(names))
    cells = [[row.get(name) for name in names] for row in rows]
    return from_cells(classes, names, cells, Places(), absent)
