"""One writer at a time: by the system's lock where there is one, and always by a mark."""

import errno
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from ncd.core.errors import StoreError
from ncd.store.folders import Folder, LocalFolder, reported

_NO_LOCKS = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP}


@contextmanager
def locked(store: Folder) -> Iterator[None]:
    """Refuse a second writer, if the file system has a lock that it frees when its holder dies."""
    with ExitStack() as stack:
        if isinstance(store, LocalFolder):
            with reported("write", store):
                path = store.sibling(".ncd-lock").path
                path.parent.mkdir(parents=True, exist_ok=True)
                if _has_locks(path.parent):
                    try:
                        stack.enter_context(FileLock(path, blocking=False))
                    except Timeout as error:
                        raise StoreError(
                            f"Another writer is recording to {store}. Wait for it, or name another "
                            "store. Under torchrun, use a DistributedSampler or distributed=True."
                        ) from error
            if sys.platform != "win32":
                stack.callback(path.unlink, missing_ok=True)
        yield


def _has_locks(directory: Path) -> bool:
    """Without `flock`, filelock falls back to a file, which outlives a job on another machine."""
    if sys.platform != "win32":
        import fcntl

        with tempfile.TemporaryFile(dir=directory) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in _NO_LOCKS:
                    return False
                raise
    return True


class WriterMark:
    """The latest writer leaves its mark in a folder, and an earlier one then stops.

    This guards URLs, disks without locks, and disks whose locks hold on one machine only.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, self._mark = folder, uuid.uuid4().hex.encode()
        folder.write("writer", self._mark)

    def check(self) -> None:
        """Stop if another writer has taken over."""
        found = np.zeros(len(self._mark), np.uint8)
        with suppress(FileNotFoundError):  # the other writer has finished, or started anew
            self._folder.read_into("writer", 0, found)
        if found.tobytes() != self._mark:
            raise StoreError(
                f"Another writer has taken over {self._folder}, so this recording stops. Two "
                "processes were recording to the same place: give each a store of its own."
            )
