"""What every table reader shares: rows, limits, and reading a file's bytes or text."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import webencodings

from ncd.core.errors import LimitError, NcdError
from ncd.core.files import FilePath

MAX_BYTES = 64 * 2**20
MAX_XLSX_BYTES = 128 * 2**20  # once unpacked
MAX_CELLS = 10_000_000
MAX_ROWS = 2**20
HEADER_ROWS = 100  # a header is sought among this many non-empty rows


class Row(NamedTuple):
    """A row's number in its file, counted from 1, and its cells from the first column on."""

    number: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """How many of the cells are not empty."""
        return sum(map(bool, self.cells))


def read_text(path: FilePath, *, encoding: str = "utf-8", limit: int = MAX_BYTES) -> str:
    """Read a text file of at most `limit` bytes. A byte-order mark overrides `encoding`.

    Example:
        >>> ncd.tables.write_file("words.txt", "café".encode("utf-16"))
        >>> ncd.tables.read_text("words.txt")
        'café'
    """
    mend = "Save it as UTF-8 (in Excel: CSV UTF-8, or xlsx)."
    try:
        text: str = webencodings.decode(read_bytes(Path(path), limit), encoding, "strict")[0]
    except LookupError:
        raise NcdError(f"The encoding {encoding!r} is unknown. Try 'windows-1252'.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise NcdError(f"Line {line} is not in the {error.encoding} encoding. {mend}") from None
    if "\0" in text:
        raise NcdError(f"The file holds NUL bytes, so it is not in the {encoding} encoding. {mend}")
    return text


def read_bytes(path: Path, limit: int) -> bytes:
    """Read a file of at most `limit` bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise NcdError(f"The file cannot be read: {error.strerror}. Check the path.") from error
    check_limit(len(data), limit, "bytes")
    return data


def check_limit(count: int, limit: int, what: str) -> None:
    """Refuse a file that is past a limit."""
    if count > limit:
        raise LimitError(f"The file is past the limit of {limit:,} {what}. Split or trim it.")


@contextmanager
def about(path: FilePath) -> Iterator[None]:
    """Put a file's path before the message of any `NcdError` raised inside.

    Example:
        >>> try:
        ...     with ncd.tables.about("ratings.csv"):
        ...         raise ncd.NcdError("Row 3 has no speaker.")
        ... except ncd.NcdError as error:
        ...     print(error)
        ratings.csv: Row 3 has no speaker.
    """
    try:
        yield
    except NcdError as error:
        error.args = (f"{path}: {error}",)
        raise
