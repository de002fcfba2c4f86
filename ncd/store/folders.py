"""A folder of files, on a local disk or at an fsspec URL. Files appear whole or not at all.

Only `FileNotFoundError` means that something is absent. Any other fault is another `OSError`,
which says nothing about the files. So nothing here decides by `exists`, `isfile` or `walk`, which
take a fault for absence.
"""

import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ncd.core.errors import StoreError
from ncd.core.files import write_atomically

Location = str | os.PathLike[str]
TRY_AGAIN = "Check the disk or the connection, and your access to it. Then try again."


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
        return LocalFolder(Path(f"{self.path}{suffix}"))

    def names(self) -> dict[str, bool]:
        """What the folder holds at its top level, and whether each is a folder."""
        try:
            with os.scandir(self.path) as found:
                return {each.name: each.is_dir(follow_symlinks=False) for each in found}
        except FileNotFoundError:
            return {}
        except NotADirectoryError as error:
            raise _not_a_folder(self) from error

    def keys(self) -> list[str]:
        """Every file below the folder."""
        return list(_walk(self))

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
        write_atomically(target, data)

    def remove(self) -> None:
        """Delete the folder, or the file at its path."""
        try:
            mode = self.path.lstat().st_mode
        except FileNotFoundError:
            return
        if stat.S_ISDIR(mode):
            shutil.rmtree(self.path)
        else:
            self.path.unlink()

    def free_bytes(self) -> float:
        """The room left on the folder's disk."""
        with reported("read", self, TRY_AGAIN):
            nearest = next(each for each in (self.path, *self.path.parents) if each.exists())
            return shutil.disk_usage(nearest).free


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

    @property
    def is_bucket(self) -> bool:
        """Whether this is the root of a bucket, whose sibling would be another bucket."""
        return "/" not in self.path

    @property
    def is_web(self) -> bool:
        """Whether a web server holds it, which serves files but cannot list or write them."""
        return "http" in self.fs.protocol

    def names(self) -> dict[str, bool]:
        """See `LocalFolder`."""
        names = {}
        for each in self._list():
            if each["name"].strip("/") != self.path.strip("/"):
                names[each["name"].rstrip("/").rpartition("/")[2]] = each["type"] == "directory"
            elif each["type"] != "directory" and not each["name"].endswith("/"):
                raise _not_a_folder(self)
        return names

    def keys(self) -> list[str]:
        """See `LocalFolder`."""
        if "s3" not in self.fs.protocol:  # fsspec's own `find` skips what it fails to list
            return list(_walk(self))
        paths = self._call("find", self.path) if self.names() else []
        # S3's console marks a folder with an empty object whose name ends in a slash.
        return [path.removeprefix(f"{self.path}/") for path in paths if not path.endswith("/")]

    def read(self, key: str) -> bytes:
        """See `LocalFolder`."""
        return bytes(self._call("cat_file", f"{self.path}/{key}"))

    def read_into(self, key: str, offset: int, buffer: np.ndarray) -> int:
        """See `LocalFolder`."""
        path = f"{self.path}/{key}"
        try:
            data = self._call("cat_file", path, start=offset, end=offset + buffer.size)
        except OSError:
            with suppress(OSError):  # servers refuse a range that starts past the end
                if (size := self._call("size", path)) is not None and size <= offset:
                    return 0
            raise
        if len(data) > buffer.size:  # a simple web server ignores the range, and sends it all
            data = data[offset : offset + buffer.size]
        buffer[: len(data)] = np.frombuffer(data, np.uint8)
        return len(data)

    def write(self, key: str, data: bytes | memoryview) -> None:
        """See `LocalFolder`."""
        target = f"{self.path}/{key}"
        if "s3" not in self.fs.protocol:  # S3 has no folders, and s3fs would create a bucket
            self._call("makedirs", target.rpartition("/")[0], exist_ok=True)
        self._call("pipe_file", target, bytes(data))

    def remove(self) -> None:
        """See `LocalFolder`."""
        with suppress(FileNotFoundError):
            self._call("rm", self.path, recursive=True)
        if self._list():  # s3fs does not report the objects that it was not allowed to delete
            raise OSError(f"{self} could not be deleted")

    def free_bytes(self) -> float:
        """An object store does not say."""
        return float("inf")

    def _list(self) -> list[dict[str, Any]]:
        try:
            return [] if self.is_web else list(self._call("ls", self.path, detail=True))
        except FileNotFoundError:
            return []

    def _call(self, method: str, *args: Any, **options: Any) -> Any:
        try:
            self.fs.invalidate_cache()  # a cached listing would make a newer file look absent
            return getattr(self.fs, method)(*args, **options)
        except OSError:
            raise
        except Exception as error:  # botocore, aiohttp and others have errors of their own
            raise OSError(f"{type(error).__name__}: {error}") from error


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
        raise StoreError(
            f"Cannot use {scheme}:// as a store ({error}). For S3, install ncd's extra `s3`."
        ) from error
    except Exception as error:  # some file systems connect at once
        raise StoreError(f"Cannot reach the store: {error!r}. Check `storage_options`.") from error
    return RemoteFolder(fs, path.rstrip("/"))


@contextmanager
def reported(action: str, place: object, mend: str = "") -> Iterator[None]:
    """Turn the system's refusal, such as a full disk, into an error that names the place."""
    try:
        yield
    except OSError as error:
        raise refusal(action, place, error, mend) from error


def refusal(action: str, place: object, error: OSError, mend: str) -> StoreError:
    """The error that `reported` raises."""
    cause = (error.strerror or str(error) or type(error).__name__).rstrip(".")
    return StoreError(f"Cannot {action} {place}: {cause}. {mend}".strip())


def _walk(folder: Folder) -> Iterator[str]:
    for name, is_folder in folder.names().items():
        if is_folder:
            yield from (f"{name}/{key}" for key in _walk(folder.child(name)))
        else:
            yield name


def _not_a_folder(folder: Folder) -> StoreError:
    return StoreError(f"{folder} is a file, and a store is a folder. Name another path.")
