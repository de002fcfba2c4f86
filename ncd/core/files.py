"""Writes files whole or not at all."""

import os
import secrets
import stat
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
    """Write a whole file or nothing. An existing one is replaced only with `overwrite`."""
    target = check_target(path, overwrite=overwrite)
    draft = target.parent / f".ncd-{secrets.token_hex(8)}.tmp"
    try:
        try:
            with draft.open("xb") as file:
                if target.exists():
                    draft.chmod(target.stat().st_mode)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise NcdError(f"{path} cannot be written: {error.strerror}.") from error
