"""Tells a damaged file from one that could not be read just now."""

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
