"""Output folders, written whole or not at all."""

from __future__ import annotations

import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ncd

# Lists what a command wrote, so that --overwrite removes that and nothing else.
CONTENTS = ".written"


@contextmanager
def new_folder(path: Path, overwrite: bool) -> Iterator[Path]:
    """A scratch folder whose files move to `path` if the block succeeds."""
    if path.exists() and not path.is_dir():
        raise ncd.NcdError(f"{path} is a file. Name a folder.")
    if path.exists() and any(path.iterdir()) and not overwrite:
        raise ncd.NcdError(f"{path} is not empty. Name another folder, or pass --overwrite.")
    path = path.resolve()
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    scratch.mkdir(parents=True)
    try:
        yield scratch
        written = _files(scratch)
        if (path / CONTENTS).exists():
            earlier = set((path / CONTENTS).read_text("utf-8").splitlines())
            for name in earlier.intersection(_files(path)):
                (path / name).unlink()
        (scratch / CONTENTS).write_text("\n".join(written), "utf-8")
        for name in [*written, CONTENTS]:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(scratch / name, path / name)
    finally:
        shutil.rmtree(scratch)


def safe_name(name: str) -> str:
    """A speaker's or a rating's name as a file name. Different names stay different."""
    return re.sub(r"^\.|[^\w .-]", lambda match: f"~{ord(match[0]):x}~", name)


def _files(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
