"""Writes files whole or not at all."""

import os
import re
import secrets
import stat
from contextlib import suppress
from pathlib import Path

from ncd.core.errors import NcdError

FilePath = str | os.PathLike[str]


def check_target(path: FilePath, *, overwrite: bool = False) -> Path:
    """Refuse, before any long work, a path that `write_file` would refuse after it."""
    target = Path(os.path.realpath(Path(path).expanduser()))
    try:
        mode = target.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:  # the file may well be there
        raise NcdError(f"{path} cannot be written: {error.strerror}.") from error
    else:
        if not stat.S_ISREG(mode):
            raise NcdError(f"{path} is not a plain file. Choose another path.")
        if not overwrite:
            raise NcdError(f"{path} exists. Choose another path, or pass overwrite=True.")
    if not os.path.isdir(target.parent):
        raise NcdError(f"{path} cannot be written: there is no folder {target.parent}.")
    return target


def write_file(path: FilePath, data: bytes, *, overwrite: bool = False) -> None:
    """Write a whole file or nothing. An existing one is replaced only with `overwrite`.

    Example:
        >>> ncd.tables.write_file("note.txt", b"first")
        >>> ncd.tables.write_file("note.txt", b"second", overwrite=True)
        >>> ncd.tables.read_text("note.txt")
        'second'
    """
    target = check_target(path, overwrite=overwrite)
    try:
        write_atomically(target, data, durable=True)
    except OSError as error:
        raise NcdError(f"{path} cannot be written: {error.strerror}.") from error


def write_atomically(target: Path, data: bytes | memoryview, *, durable: bool = False) -> None:
    """Write a draft, and rename it to `target`. A file that it replaces passes on its mode.

    Only a `durable` write waits for the disk, and so outlasts a power cut.
    """
    draft = target.parent / f".ncd-{secrets.token_hex(8)}.tmp"
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                mode = target.stat().st_mode
                if mode != os.fstat(file.fileno()).st_mode:  # some file systems have no chmod
                    draft.chmod(mode)
            if len(data) > 2**20 and hasattr(os, "posix_fallocate"):
                # Reserving the space makes the write faster. Any real fault shows below.
                with suppress(OSError):
                    os.posix_fallocate(file.fileno(), 0, len(data))
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def is_draft(name: str) -> bool:
    """Whether a file's name is that of a draft, which a killed process leaves behind."""
    return bool(re.fullmatch(r"\.ncd-[0-9a-f]{16}\.tmp", name))
