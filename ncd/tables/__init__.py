"""Read tables as people save them (CSV, TSV, xlsx), and write CSV that holds no formula.

table = ncd.tables.read_table("ratings.xlsx", columns=["speaker", "severity"])
severity = ncd.tables.numbers(table["severity"])
"""

from ncd.core.files import check_target, write_file
from ncd.tables.numeric import numbers
from ncd.tables.reading import read_rows, read_table, used_columns
from ncd.tables.rows import Row, about, read_text
from ncd.tables.writing import write_csv

__all__ = [
    "Row",
    "about",
    "check_target",
    "numbers",
    "read_rows",
    "read_table",
    "read_text",
    "used_columns",
    "write_csv",
    "write_file",
]
