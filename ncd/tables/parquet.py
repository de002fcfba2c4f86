"""Parquet files, whose columns have types of their own."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from ncd.core import budget
from ncd.core.errors import NcdError, unknown
from ncd.core.names import class_name


def read_parquet(
    path: Path, columns: Sequence[str], keys: Sequence[str], *, only: bool
) -> pd.DataFrame:
    """Read a file with its pandas index: all of it, or `only` the `columns` and `keys`.

    Names match as those of `read_table` do. `keys` may be absent, as an index can stand for them.
    """
    wanted = {*columns, *keys}
    spelling = {name.casefold(): name for name in wanted}

    def spelled(name: object) -> object:
        return name if name is None else spelling.get(class_name(name).casefold(), name)

    try:
        with path.open("rb") as stream:
            file = ParquetFile(stream)
            names = file.schema_arrow.names
            if strangers := sorted(set(columns) - set(map(spelled, names))):
                raise unknown("column", strangers[0], names)
            names = [name for name in names if not only or spelled(name) in wanted]
            budget.require(2 * _unpacked_bytes(file, names), "Reading", "name fewer `columns`")
            frame = file.read(names, use_pandas_metadata=True).to_pandas()
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or error
        raise NcdError(
            f"This is not a readable Parquet file ({cause}). Check the path, or save it again."
        ) from error
    return frame.rename(columns=spelled).rename_axis(list(map(spelled, frame.index.names)))


def _unpacked_bytes(file: ParquetFile, names: list[str]) -> int:
    """A few bytes on disk can stand for millions of equal values."""
    wanted, total = set(names), 0
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            if wanted & {chunk.path_in_schema, chunk.path_in_schema.partition(".")[0]}:
                width = 1 if chunk.physical_type == "BOOLEAN" else 8
                total += max(chunk.total_uncompressed_size, width * chunk.num_values)
    return total
