import csv
import json
import unicodedata

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ncd.concepts import Concepts
from ncd.core.errors import LimitError, NcdError, NcdWarning
from ncd.core.names import class_name

FORMATS = [".csv", ".tsv", ".xlsx", ".json", ".yaml"]
AWKWARD = ["=1+1", "-", "+x", "@", "'=a", "NA", "007", "null", "no", "1", "#N/A", "a;b", 'q"', "~"]
AWKWARD += ["class", "classes", "concepts", "present", "notes", "a,b", "a\tb", "a\nb", "sep=;"]

CLEAN = "phone,v:nasal,stop\nõ,+,-\nNA,-,-\n007,,+\nno,,-\n"
EXPECTED = Concepts(
    ["õ", "NA", "007", "no"], ["v:nasal", "stop"], [[1, 0], [0, 0], [np.nan, 1], [np.nan, 0]]
)


@pytest.fixture
def read(tmp_path):
    def read(content, suffix=".csv", **options):
        path = tmp_path / f"table{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Concepts.read(path, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", " , ").replace(":", " : "),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        unicodedata.normalize("NFD", CLEAN),
        "Traits,,\nVersion,1\n\n" + CLEAN.replace("\n", "\n,,\n"),
        "Traits, by phone, second draft\n\n" + CLEAN,
        "Traits, by phone, second draft, not final\n\n" + CLEAN,
        "Title\n" + "".join(f",{line.replace(',', ',,')},\n" for line in CLEAN.split()),
        CLEAN.removeprefix("phone"),
        CLEAN.replace(",,", ",NA,").replace(",", " "),
        "My traits\n" + CLEAN.replace(",,", ",0,").replace(",", "   ").replace("\n", " \n  "),
        "My own traits\n" + CLEAN.replace(",", ", "),
        CLEAN.replace(",,", ',"+,-",'),
        CLEAN.replace(",,", ",?,").replace(",", " ").replace("?", "−,+,0"),
        CLEAN.replace("+", "YES").replace("-", "False"),
        CLEAN.replace("+", "1.0").replace("-", "0").replace(",,", ",na,"),
        CLEAN.replace(",", ";").replace("+", "1,0").replace("-", "0,0"),
        CLEAN.replace("-", "−").replace(",,", ",0,"),
        CLEAN.replace("-", "-1").replace("+", "1"),
        "Notes,stop,v:nasal,phone\nas in bon,-,+,õ\n,-,-,NA\n,+,,007\n,-,,no\n",
        "stop,phone,v:nasal,Notes\n-,õ,+,as in bon\n-,NA,-,\n+,007,,\n-,no,,\n",
    ],
)
def test_a_table_as_people_save_it_reads_the_same(read, content):
    assert read(content, ".CSV") == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\nc,x,y\na,+,-\nb,-,maybe\n", "'maybe' in row 5 .* column 3"),
        ("c,x\na,maybe\nb,+\nc,-\n", "'maybe' in row 2"),
        ("c,x\na,+\nb,-\n a,+\n", "'a' is repeated, in row 2 and row 4"),
        ("c,x,x\na,+,-\nb,-,+\n", "'x' is repeated, in column 2 and column 3"),
        ("c,x,y\na,+,1\nb,-,0\n", "'0' in row 3 .* column 3 .* '-' in row 3 .* column 2"),
        ("c,x,y\na,+\nb,-,+\n", "Row 2 has 2 cells"),
        ("c x y\na   + \nb - +\n", "Row 2 has 2 cells"),
        ("c x\nsea otter +\nb -\n", "Row 2 has '\\+' in column 3"),
        ("c,x,y\na,1,\nb,,1\n", "No concept has both"),
        ("c,x\na,+,-\nb,-\n", "Row 2 has '-' in column 3"),
        ("c,,y\na,+,-\nb,-,+\n", "column 2 has no name"),
        ("c,x\n,+\nb,-\n", "row 2 has no name"),
        ("a,+,-\nb,-,+\nc,+,+\n", "No header"),
        (",vowel,,stop\nc,x,y,z\na,+,-,+\nb,-,+,-\n", "both look like headers"),
        (CLEAN.encode("cp1252"), "Line 2 is not in the utf-8"),
        ("a,+,-\nb,-,maybe\nc,+,+\nd,-,-\n", "Row 1 has marks, but no header"),
        ("c,x\na,+\nb,-\nd,+\nc,y\n", "'y' in row 5"),
        ("", "empty"),
    ],
)
def test_a_faulty_table_is_refused_with_its_place(read, content, message):
    with pytest.raises(NcdError, match=f"table.csv: .*{message}"):
        read(content)


def test_another_encoding_can_be_named(read):
    assert read(CLEAN.encode("cp1252"), encoding="windows-1252") == EXPECTED


SIDES = {"present": ["õ"], "absent": ["NA"]}
CLASSES = list(EXPECTED.classes)
BY_CLASS = {
    "õ": {"v:nasal": True, "stop": 0},
    "NA": {"v:nasal": "no", "stop": False},
    "007": {"v:nasal": None, "stop": 1},
    "no": {"stop": 0.0},
}


@pytest.mark.parametrize("suffix", [".json", ".YML"])
@pytest.mark.parametrize(
    "document",
    [
        {"title": "Traits", "classes": CLASSES, "concepts": {"v:nasal": SIDES, "stop": ["007"]}},
        {"classes": CLASSES, "v": {"nasal": SIDES}, "stop": ["007"]},
        {"v:nasal": SIDES, "stop": {"present": ["007"], "absent": ["õ", "NA", "no"]}},
        BY_CLASS,
        [{"class": name, **row} for name, row in BY_CLASS.items()],
        [{**row, "phone": name} for name, row in BY_CLASS.items()],
    ],
)
def test_every_shape_of_document_reads_the_same(read, document, suffix):
    assert read(json.dumps(document), suffix) == EXPECTED


def test_yaml_names_stay_as_typed(read):
    table = read("classes: [no, null, 007, 1.10]\nx: &some [no, 007]\nf:y: *some\n", ".yaml")
    assert table.classes == ("no", "null", "007", "1.10")
    assert table.matrix.T.tolist() == [[1, 0, 1, 0]] * 2


@pytest.mark.parametrize(
    ("content", "suffix", "message"),
    [
        ('{"x": ["a"], "x": ["b"]}', ".json", "'x' is repeated"),
        ("x: [a]\ny: [b]\nx: [b]\n", ".yaml", "'x' is repeated"),
        ('{"x": [', ".json", "Line 1, column 8"),
        ("a:\n  x: -\n", ".yaml", "line 2.*needs quotes"),
        ("x: [a]\n---\ny: [b]\n", ".yaml", "several"),
        ("x: &a [*a]", ".yaml", "recursive"),
        ('{"v:x": {"a": 1, "b": 0}}', ".json", "look like concepts"),
        ('{"concepts": {"x": ["a"]}, "y": ["b"]}', ".json", "'y' is outside"),
        ('[{"class": "a", "x": 1}, {"x": 0}]', ".json", "Entry 2"),
        ('[["class", "x"], ["a", 1], ["b", 0]]', ".json", "must map concepts to marks"),
        ('{"classes": {"a": {"x": 1}, "b": {"x": 0}}}', ".json", "holds no concepts"),
        ("3", ".json", "no table"),
    ],
)
def test_a_faulty_document_is_refused(read, content, suffix, message):
    with pytest.raises(NcdError, match=message):
        read(content, suffix)


def test_documents_past_the_limits_are_refused(read):
    levels = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12)]
    with pytest.raises(LimitError, match="expands"):
        read("\n".join(["a0: &a0 [x]", *levels]), ".yaml")
    for suffix, depth in ((".yaml", 21), (".yaml", 500), (".json", 100_000)):
        with pytest.raises(LimitError, match="nested"):
            read("[" * depth + "]" * depth, suffix)


def test_a_workbooks_table_is_found_beside_its_notes(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me", "Fill in the next sheet"])
    book.active.append(["Class", "The digit"])
    sheet = book.create_sheet("traits")
    for row in (["Digits"], [], ["digit", "loop"], [0, True], [1.0, False], [8, 1]):
        sheet.append(row)
    sheet.merge_cells("A1:B1")
    book.save(path := tmp_path / "t.XLSX")
    assert Concepts.read(path) == Concepts("018", ["loop"], [[1], [0], [1]])
    book.copy_worksheet(sheet)["B6"] = "typo"
    book.save(path)
    with pytest.raises(NcdError, match="Several sheets"):
        Concepts.read(path)
    assert Concepts.read(path, sheet="traits").classes == ("0", "1", "8")


LETTERS = st.characters(exclude_categories=["Cs", "Cc", "Cn"], exclude_characters=":")
NAMES = (st.sampled_from(AWKWARD) | st.text(LETTERS, max_size=5)).map(class_name).filter(bool)


@st.composite
def concept_tables(draw):
    classes = draw(st.lists(NAMES, min_size=2, max_size=5, unique=True))
    names = draw(st.lists(NAMES, min_size=1, max_size=3, unique=True))
    rest = st.lists(st.sampled_from([0, 1, np.nan]), min_size=3, max_size=3)
    columns = [draw(st.permutations([0, 1, *draw(rest)][: len(classes)])) for _ in names]
    return Concepts(classes, names, np.transpose(columns))


@pytest.mark.filterwarnings("ignore::ncd.core.errors.NcdWarning")
@pytest.mark.parametrize("suffix", FORMATS)
@settings(max_examples=30)
@given(table=concept_tables())
def test_every_format_round_trips(tmp_path_factory, suffix, table):
    table.write(path := tmp_path_factory.getbasetemp() / f"trip{suffix}", overwrite=True)
    back = Concepts.read(path)
    assert (back.classes, back.names) == (table.classes, table.names)
    np.testing.assert_array_equal(back.matrix, table.matrix)


@pytest.mark.parametrize("suffix", FORMATS)
def test_awkward_names_round_trip_and_are_no_formulas(tmp_path, suffix):
    table = Concepts(AWKWARD, AWKWARD, np.eye(len(AWKWARD)))
    table.write(path := tmp_path / f"t{suffix}")
    assert Concepts.read(path) == table
    if suffix == ".xlsx":
        cells = [cell for row in openpyxl.load_workbook(path).active for cell in row]
        assert {cell.data_type for cell in cells} == {"s", "n"}
    if suffix == ".csv":
        cells = [cell for row in csv.reader(path.read_text().splitlines()) for cell in row]
        assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]


@pytest.mark.parametrize("suffix", FORMATS)
def test_write_replaces_nothing_unasked(tmp_path, suffix):
    (path := tmp_path / f"t{suffix}").write_text("mine")
    with pytest.raises(NcdError, match="overwrite=True"):
        EXPECTED.write(path)
    assert path.read_text() == "mine"
    EXPECTED.write(path, overwrite=True)
    assert Concepts.read(path) == EXPECTED
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", FORMATS)
def test_concepts_with_an_empty_side_round_trip(tmp_path, suffix):
    table = Concepts("ab", ["x", "all", "none", "blank"], [[1, 1, 0, np.nan], [0, 1, 0, np.nan]])
    table.write(path := tmp_path / f"t{suffix}")
    with pytest.warns(NcdWarning, match="not be scored: 'all', 'none', 'blank'"):
        assert Concepts.read(path) == table
