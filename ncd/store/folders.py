"""A folder of files, on a local disk or at an fsspec URL. Files appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ncd.core.errors import StoreError

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class LocalFolder:
    """A directory. It need not exist yet."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def child(self, name: str) -> "LocalFolder":
        """The folder of that name inside this one."""
        return LocalFolder(self.path / name)

    def sibling(self, suffix: str) -> "LocalFolder":
        """The folder beside this one whose name has `suffix` added."""
        return LocalFolder(self.path.with_name(self.path.name + suffix))

    def names(self) -> list[str]:
        """What the folder holds at its top level."""
        if self.path.is_file():
            raise StoreError(f"{self} is a file, and a store is a folder. Name another path.")
        return sorted(os.listdir(self.path)) if self.path.exists() else []

    def keys(self) -> list[str]:
        """Every file below the folder."""
        files = (each for each in self.path.rglob("*") if each.is_symlink() or not each.is_dir())
        return [each.relative_to(self.path).as_posix() for each in files]

    def read(self, key: str) -> bytes:
        """A whole file."""
        return (self.path / key).read_bytes()

    def read_into(self, key: str, offset: int, buffer: np.ndarray) -> int:
        """Fill `buffer` from `offset` on, and return how many bytes there were."""
        with open(os.path.join(self.path, key), "rb") as file:
            file.seek(offset)
            return file.readinto(buffer.data)

    def write(self, key: str, data: bytes | memoryview) -> None:
        """Write a whole file."""
        target = self.path / key
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(target.name + ".tmp")
        try:
            with draft.open("wb") as file:
                if len(data) > 2**20 and hasattr(os, "posix_fallocate"):
                    # Reserving the space makes the write faster. Any real fault shows below.
                    with suppress(OSError):
                        os.posix_fallocate(file.fileno(), 0, len(data))
                file.write(data)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def remove(self) -> None:
        """Delete the folder, or the file at its path."""
        if self.path.is_dir():
            shutil.rmtree(self.path)
        self.path.unlink(missing_ok=True)

    def free_bytes(self) -> float:
        """The room left on the folder's disk."""
        return shutil.disk_usage(
            next(p for p in (self.path, *self.path.parents) if p.exists())
        ).free


@dataclass(frozen=True)
class RemoteFolder:
    """A prefix on an fsspec file system, such as S3."""

    fs: Any
    path: str

    def __str__(self) -> str:
        return str(self.fs.unstrip_protocol(self.path))

    def child(self, name: str) -> "RemoteFolder":
        """See `LocalFolder`."""
        return replace(self, path=f"{self.path}/{name}")

    def sibling(self, suffix: str) -> "RemoteFolder":
        """See `LocalFolder`."""
        return replace(self, path=self.path + suffix)

    def names(self) -> list[str]:
        """See `LocalFolder`."""
        self.fs.invalidate_cache()
        if self.fs.isfile(self.path):
            raise StoreError(f"{self} is a file, and a store is a folder. Name another path.")
        paths = self.fs.ls(self.path, detail=False) if self.fs.exists(self.path) else []
        return sorted(
            {path.rstrip("/").removeprefix(self.path).lstrip("/") for path in paths} - {""}
        )

    def keys(self) -> list[str]:
        """See `LocalFolder`."""
        self.fs.invalidate_cache()
        return [path.removeprefix(f"{self.path}/") for path in self.fs.find(self.path)]

    def read(self, key: str) -> bytes:
        """See `LocalFolder`."""
        return bytes(self.fs.cat_file(f"{self.path}/{key}"))

    def read_into(self, key: str, offset: int, buffer: np.ndarray) -> int:
        """See `LocalFolder`."""
        data = self.fs.cat_file(f"{self.path}/{key}", start=offset, end=offset + buffer.size)
        buffer[: len(data)] = np.frombuffer(data, np.uint8)
        return len(data)

    def write(self, key: str, data: bytes | memoryview) -> None:
        """See `LocalFolder`."""
        target = f"{self.path}/{key}"
        if "s3" not in self.fs.protocol:  # S3 has no folders, and s3fs would create a bucket
            self.fs.makedirs(target.rpartition("/")[0], exist_ok=True)
        self.fs.pipe_file(target, bytes(data))

    def remove(self) -> None:
        """See `LocalFolder`."""
        self.fs.invalidate_cache()
        if self.fs.exists(self.path):
            self.fs.rm(self.path, recursive=True)

    def free_bytes(self) -> float:
        """An object store does not say."""
        return float("inf")


Folder = LocalFolder | RemoteFolder


def folder_at(location: Location, storage_options: Mapping[str, Any] | None = None) -> Folder:
    """The folder at a path or URL."""
    if not isinstance(location, str | os.PathLike):
        raise StoreError(f"A store is named by a path or a URL, not by {location!r}.")
    text = os.fspath(location)
    if not text.strip():
        raise StoreError("The store's path is empty. Name a folder, such as 'run.zarr'.")
    if "://" not in text or text.startswith("file://"):
        return LocalFolder(Path(text.removeprefix("file://")).expanduser().resolve())
    import fsspec

    if set(text) & set("*?["):
        raise StoreError("A store's URL cannot hold *, ? or [, which fsspec takes for a pattern.")
    try:
        fs, path = fsspec.url_to_fs(text, **(storage_options or {}))
    except (ImportError, ValueError) as error:
        scheme = text.partition("://")[0]
        raise StoreError(f"Cannot use {scheme}:// (ncd's extra `s3` adds S3): {error}") from error
    return RemoteFolder(fs, path.rstrip("/"))


@contextmanager
def reported(action: str, place: object, mend: str = "") -> Iterator[None]:
    """Turn the system's refusal, such as a full disk, into an error that names the place."""
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"Cannot {action} {place}: {error.strerror or error}. {mend}".strip()
        ) from error
