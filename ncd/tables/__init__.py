"""Read tables as people save them (CSV, TSV, xlsx), and write CSV that holds no formula."""

from ncd.core.files import write_file
from ncd.tables.numeric import numbers
from ncd.tables.reading import read_rows, read_table
from ncd.tables.rows import about, read_text
from ncd.tables.writing import write_csv

__all__ = ["about", "numbers", "read_rows", "read_table", "read_text", "write_csv", "write_file"]


def __dir__() -> list[str]:
    return __all__
