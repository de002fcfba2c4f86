"""Tells a damaged file from one that could not be read just now."""

import numpy as np

from ncd.core.errors import StoreError
from ncd.store.folders import TRY_AGAIN, Folder, refusal


class DamageError(StoreError):
    """A file of a store is known not to be as it was written."""


def damaged(folder: Folder, key: str, fault: str) -> DamageError:
    """The error for a damaged file."""
    return DamageError(
        f"The store is damaged: {folder}/{key} {fault}. Restore that file from a copy, "
        "or record again with overwrite=True."
    )


def failed_read(folder: Folder, key: str, error: OSError) -> StoreError:
    """The error for a failed read, which shows damage only if the file is missing."""
    if isinstance(error, FileNotFoundError):
        return damaged(folder, key, "is missing")
    return refusal("read", f"{folder}/{key}", error, TRY_AGAIN)


def read_range(
    folder: Folder, key: str, offset: int, size: int, buffer: np.ndarray, *, last: bool
) -> np.ndarray:
    """Read `size` bytes. If they are a file's `last`, `buffer` needs room for one more."""
    try:
        found = folder.read_into(key, offset, buffer[: size + last])
    except OSError as error:
        raise failed_read(folder, key, error) from error
    if found != size:
        raise damaged(folder, key, "is truncated" if found < size else "is too long")
    return buffer[:size]
