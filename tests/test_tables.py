import io
import os
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from ncd import tables
from ncd.core.errors import LimitError, NcdError
from ncd.tables import numbers, read_table, write_csv
from ncd.tables.reading import read_rows


@pytest.fixture
def saved(tmp_path):
    def saved(text):
        (path := tmp_path / "t.csv").write_bytes(text.encode())
        return path

    return saved


@pytest.fixture
def workbook(tmp_path):
    def workbook(rows, edit=lambda sheet: None, replace=()):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        edit(book.active)
        book.save(buffer := io.BytesIO())
        path = tmp_path / "t.xlsx"
        with zipfile.ZipFile(buffer) as old, zipfile.ZipFile(path, "w") as new:
            for name in old.namelist():
                part = old.read(name).replace(b"<v></v>", b"<v/>").replace(b" />", b"/>")
                new.writestr(name, part.replace(*replace) if replace else part)
        return path

    return workbook


def test_the_header_is_found_under_titles_and_rows_keep_their_numbers(saved):
    path = saved("Ratings, 2024\n\n Speaker ;SCORE;;Note\nZoe\u0301 ;1,5;;NA\n;;;\n007;2;;\n")
    table = read_table(path, columns=["speaker", "score"])
    assert table.to_dict("index") == {
        4: {"speaker": "Zoé", "score": "1,5", "Note": "NA"},
        6: {"speaker": "007", "score": "2", "Note": ""},
    }
    assert list(read_table(path)) == ["Speaker", "SCORE", "Note"]
    assert read_rows(path)[0] == (1, ["Ratings, 2024"])


def test_a_short_header_is_not_taken_for_a_title(saved):
    with pytest.raises(NcdError, match="past the header in row 1"):
        read_table(saved("name,score\na,1,5\nb,2,5\n"))


def test_one_column(saved):
    assert read_table(saved("name\na b\nc\n"))["name"].tolist() == ["a b", "c"]
    assert read_table(saved("Title\nName\nc\n"), columns=["name"])["name"].tolist() == ["c"]
    assert numbers(read_table(saved("x\n1,5\n2\n"))["x"]).tolist() == [1.5, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,c\n1,2\n", "no column 'b'. Row 1 has 'a', 'c'"),
        ("a,b,B\n1,2,3\n", "repeats 'b'"),
        ("a,b\n1,2,5\n", "Row 2 has '5' in column 3"),
        ('a,b\n1,"2\n3,4\n', "Row 2 opens a quote"),
        ("a\0,\0b\0", "NUL"),
    ],
)
def test_faulty_files_are_refused(saved, text, message):
    with pytest.raises(NcdError, match=message):
        read_table(saved(text), columns=["a", "b"])


def test_workbook_cells_read_as_they_are_shown(workbook):
    def edit(sheet):
        sheet["A2"].number_format = "000"
        sheet.merge_cells("B2:B3")

    rows = [["id", "group"], [7, "x"], [2.0], [2.5]]
    path = workbook(rows, edit, (b'dimension ref="A1:B4"', b'dimension ref="A1:A1"'))
    assert read_table(path).to_numpy().tolist() == [["007", "x"], ["2", "x"], ["2.5", ""]]


def test_a_formula_needs_its_stored_value(workbook):
    rows = [["a", "b"], [1, "=A2+1"]]
    assert read_table(workbook(rows, replace=(b"<v/>", b"<v>2</v>"))).loc[2, "b"] == "2"
    for placeholder in (b"<v/>", b"<v>0</v>"):
        with pytest.raises(NcdError, match="cell B2 has no stored value"):
            read_table(workbook(rows, replace=(b"<v/>", placeholder)))


@pytest.mark.parametrize(
    ("limit", "unit"),
    [
        ("MAX_BYTES", "bytes"),
        ("MAX_CELLS", "cells"),
        ("MAX_XLSX_BYTES", "bytes unpacked"),
        ("MAX_ROWS", "rows"),
    ],
)
def test_workbooks_past_a_limit_are_refused(workbook, monkeypatch, limit, unit):
    path = workbook([["a"]], lambda sheet: sheet.cell(500, 500, "far"))
    module = "reading" if limit == "MAX_BYTES" else "workbook"
    monkeypatch.setattr(f"ncd.tables.{module}.{limit}", 100)
    with pytest.raises(LimitError, match=rf"limit of 100 {unit}\."):
        read_rows(path)


def test_text_past_a_limit_is_refused(saved):
    with pytest.raises(LimitError, match="cells"):
        read_rows(saved("," * (tables.rows.MAX_CELLS + 1)))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,5", "−2", "", "NA", "1e-3", ",5"], [1.5, -2, np.nan, np.nan, 0.001, 0.5]),
        (["1,234", "2,5"], [1.234, 2.5]),
        (["1.234", "3"], [1.234, 3]),
        (["0,125"], [0.125]),
        (["1,234.5", "1.234,5", "1\u202f234,5", "1,000,000"], [1234.5, 1234.5, 1234.5, 1e6]),
    ],
)
def test_numbers(cells, expected):
    np.testing.assert_array_equal(numbers(pd.Series(cells)), expected)


@pytest.mark.parametrize(
    ("other", "cell", "cause"),
    [("3", "1,234", "ambiguous"), ("2.5", "1,234", "ambiguous"), ("2,5", "1.234", "ambiguous")]
    + [("3", cell, "not a number") for cell in ("-", "inf", "1e999", "1_0", "1 2", "e5", "5%")],
)
def test_doubtful_numbers_are_refused_with_their_row(other, cell, cause):
    with pytest.raises(NcdError, match=f"row 9, column 'x' is {cause}"):
        numbers(pd.Series([other, cell], [4, 9], name="x"))


def test_written_text_is_no_formula_and_numbers_stay_numbers(tmp_path):
    frame = pd.DataFrame(
        {"=h": ["=1+1", " @x"], "n": np.float32([-0.1, np.nan]), "mixed": [-3, "a;=b"]},
        pd.Index(["-", "é"], name="id"),
    )
    write_csv(frame, file := io.StringIO())
    assert file.getvalue() == "id,'=h,n,mixed\n'-,'=1+1,-0.1,-3\né,' @x,,\"a;=b\"\n"
    write_csv(frame, path := tmp_path / "t.csv")
    assert read_table(path)["=h"].tolist() == ["=1+1", "@x"]


def test_a_failed_write_keeps_the_old_file(saved, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = saved("mine")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(NcdError, match="No space"):
        write_csv(pd.DataFrame({"a": [1]}), path, overwrite=True)
    assert [file.read_text() for file in path.parent.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("\x1b[2Ja", "<U+001B>[2Ja"),
        ("a\rb\bc\0\x7f\x9b", "a<U+000D>b<U+0008>c<U+0000><U+007F><U+009B>"),
        ("=\u202e1", "'=<U+202E>1"),
        ("<U+001B>", "<U+003C>U+001B>"),
        ("<U+003C>U+001B>", "<U+003C>U+003C>U+001B>"),
        ("a\tb\r\nc", '"a\tb\r\nc"'),
        ("a\u200cb C:\\x1b", "a\u200cb C:\\x1b"),
    ],
)
def test_control_characters_are_spelled_out_and_read_back(tmp_path, text, written):
    frame = pd.DataFrame({text: [text]})
    write_csv(frame, file := io.StringIO())
    assert file.getvalue() == f"{written}\n{written}\n"
    write_csv(frame, path := tmp_path / "t.csv")
    assert read_table(path).to_dict("list") == {text: [text]}


def test_only_what_write_csv_escapes_is_unescaped(saved):
    assert read_table(saved("x\n<U+0251>\n"))["x"].tolist() == ["<U+0251>"]


def test_a_computed_zero_and_an_empty_text_are_stored_values(workbook):
    def computed(sheet):
        sheet.parent.calculation.fullCalcOnLoad = None

    rows = [["a", "b"], [1, "=A2-1"]]
    assert read_table(workbook(rows, computed, (b"<v/>", b"<v>0</v>"))).loc[2, "b"] == "0"
    assert read_table(workbook(rows, computed, (b'r="B2"', b'r="B2" t="str"'))).loc[2, "b"] == ""


def test_a_vast_merged_range_is_refused(workbook):
    rows = [list("abcdefghijkl")] * 2
    path = workbook(rows, lambda sheet: sheet.merge_cells("A2:B2"), (b"A2:B2", b"A2:L1048576"))
    with pytest.raises(LimitError, match="cells"):
        read_rows(path)


def test_hidden_sheets_are_read_only_by_name(workbook):
    def edit(sheet):
        hidden = sheet.parent.create_sheet("old", 0)
        hidden.append(["b"])
        hidden.sheet_state = "hidden"
        sheet.parent.active = 1

    path = workbook([["a"]], edit)
    assert read_rows(path) == [(1, ["a"])]
    assert read_rows(path, sheet="old") == [(1, ["b"])]
