"""Output folders, written whole or not at all."""

from __future__ import annotations

import hashlib
import json
import re
import secrets
import shutil
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path

import ncd

# A digest of each file that a command wrote. --overwrite replaces those alone, and only unchanged.
CONTENTS = ".written"


@contextmanager
def new_folder(path: Path, overwrite: bool) -> Iterator[Path]:
    """A scratch folder whose files move to `path` if the block succeeds."""
    if path.exists() and not path.is_dir():
        raise ncd.NcdError(f"{path} is a file. Name a folder.")
    if path.exists() and any(path.iterdir()) and not overwrite:
        raise ncd.NcdError(f"{path} is not empty. Name another folder, or pass --overwrite.")
    path = path.resolve()
    earlier = json.loads((path / CONTENTS).read_bytes()) if (path / CONTENTS).exists() else {}
    _own_files(path, earlier, earlier)
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    scratch.mkdir(parents=True)
    try:
        yield scratch
        written = {name: _digest(scratch / name) for name in _files(scratch)}
        for name in _own_files(path, earlier, earlier | written):
            (path / name).unlink()
        (scratch / CONTENTS).write_text(json.dumps(written), "utf-8")
        for name in [*written, CONTENTS]:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(scratch / name, path / name)
    finally:
        shutil.rmtree(scratch)


def _own_files(path: Path, earlier: dict[str, str], names: Container[str]) -> list[str]:
    """The named files that are in the folder, all of which must be as they were written."""
    present = [name for name in _files(path) if name in names]
    if others := [name for name in present if earlier.get(name) != _digest(path / name)]:
        raise ncd.NcdError(
            f"{path} holds files that you made or edited ({', '.join(others[:5])}). "
            "Move them away, or name another folder."
        )
    return present


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def safe_name(name: str) -> str:
    """A speaker's or a rating's name as a file name. Different names stay different."""
    return re.sub(r"^\.|[^\w .-]", lambda match: f"~{ord(match[0]):x}~", name)


def _files(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
