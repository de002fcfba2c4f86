import io

import numpy as np
import pandas as pd
import pytest

import ncd
from ncd import Annotations, LimitError, NcdError

NAN = np.nan
CLEAN = """\
item,negated,score,sex,has
7,1,0.5,f,a|b
8,0,1.25,m,none
9,,,f,b
10,1,-3,,
"""
FRAME = pd.DataFrame(
    {
        "item": [7, 8, 9, 10],
        "negated": [True, False, None, True],
        "score": [0.5, 1.25, NAN, -3],
        "sex": ["f", "m", "f", None],
        "has": [["a", "b"], [], ["b"], None],
    }
)
EXPECTED = Annotations(FRAME).to_frame()


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (path := tmp_path / "t.csv").write_text(text, "utf-8")
        return Annotations.read(path, **options)

    return read


def one_column(*cells):
    return "item\tx\n" + "".join(f"{row}\t{cell}\n" for row, cell in enumerate(cells))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t").replace("|", ", "),
        "Study 2, May\n\n" + CLEAN.replace("\n8", "\n,,,,\n8").replace("item", " ITEM"),
        "item;negated;score;sex;has\n7,0;VRAI;0,5;f;a,b\n8,0;FAUX;1,25;m;-\n9,0;#N/A;NA;F ;b\n"
        "10,0;vrai;−3;n/a;NA\n",
        CLEAN.replace(",1,", ",Yes,").replace(",0,", ",FALSE,"),
        CLEAN + "Total,2,-1.25,,\n",
        FRAME.to_csv(),
        pd.read_csv(io.StringIO(FRAME.to_csv())).to_csv(na_rep="NaN"),
    ],
)
def test_files_as_people_save_them(read, text):
    found = read(text, multi_label="has").to_frame()
    pd.testing.assert_frame_equal(found.rename(columns={"sex:F": "sex:f"}), EXPECTED)


def test_a_workbook(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        FRAME.to_excel(book, sheet_name="first", startrow=2)
        FRAME[:1].to_excel(book, sheet_name="second")
    found = Annotations.read(path, multi_label="has", sheet="first")
    pd.testing.assert_frame_equal(found.to_frame(), EXPECTED)


def test_parquet(tmp_path):
    path = tmp_path / "t.parquet"
    for frame, options in [
        (FRAME, {}),
        (FRAME.set_index("item").rename_axis("Item"), {"columns": list(FRAME)}),
        (FRAME.assign(has=["a;b", "-", "b", None]), {"multi_label": "has"}),
        (FRAME.fillna({"score": -999, "sex": "?"}), {"missing": ["?", -999]}),
        (FRAME.assign(day=pd.Timestamp(0)), {"columns": list(FRAME), "multi_label": "has"}),
    ]:
        frame.to_parquet(path)
        found = Annotations.read(path, **options).to_frame()
        pd.testing.assert_frame_equal(found, EXPECTED, check_index_type=False)
    with pytest.raises(NcdError, match="Did you mean 'score'"):
        Annotations.read(path, columns="scores")
    pd.DataFrame({"x": np.zeros(10**6)}).to_parquet(path)
    with ncd.memory_budget("8MB"), pytest.raises(LimitError, match="fewer `columns`"):
        Annotations.read(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(NcdError, match=r"t\.parquet: This is not a readable Parquet"):
        Annotations.read(path)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["T", "F", "NA"], {}, {"x": [1, 0, NAN]}),
        (["ja", "nein", ""], {}, {"x": [1, 0, NAN]}),
        (["ja", "no"], {}, {"x:ja": [1, 0], "x:no": [0, 1]}),
        (["f", "f"], {}, {"x:f": [1, 1]}),
        (["50%", "12.5 %", ""], {}, {"x": [0.5, 0.125, NAN]}),
        (["1,234.5", "1e-3"], {}, {"x": [1234.5, 0.001]}),
        (["3", "?", "-999.0", "NA"], {"missing": ["?", -999]}, {"x": [3, NAN, NAN, NAN]}),
        (["Male", "male ", "male"], {}, {"x:male": [1, 1, 1]}),
        (["None", "mild", "NA"], {}, {"x:None": [1, 0, NAN], "x:mild": [0, 1, NAN]}),
        (["EU", "NA"], {"missing": []}, {"x:EU": [1, 0], "x:NA": [0, 1]}),
        (["EU", "NA"], {"missing": "NA"}, {"x:EU": [1, NAN]}),
        (["E", "e"], {"categorical": "X"}, {"X:E": [1, 0], "X:e": [0, 1]}),
        (["1", "1.0", "01", "NA"], {"categorical": "x"}, {"x:1": [1, 1, 1, NAN]}),
        (["['a' 'b']", "[]"], {"multi_label": "x"}, {"x:a": [1, 0], "x:b": [1, 0]}),
        (
            ["Dog; cat", "cat,dog,", "dog"],
            {"multi_label": "x"},
            {"x:cat": [1, 1, 0], "x:dog": [1] * 3},
        ),
    ],
)
def test_cells(read, cells, options, expected):
    found = read(one_column(*cells), **options).to_frame()
    assert list(found) == list(expected)
    np.testing.assert_array_equal(found.to_numpy(float, na_value=NAN).T, list(expected.values()))


def test_keys_stay_as_they_are_spelled(read):
    assert read("id,x\n007,1\nNA,2\nNone,3\n", on="id").keys.tolist() == ["007", "NA", "None"]
    pairs = read("Position,item,x\n0,a,1\n1,a,2\n", on=["item", "position"])
    assert pairs.keys.tolist() == [("a", 0), ("a", 1)]


def test_other_columns_show_the_decimal_mark(read):
    assert read("item;x;y\n0;1,234;0,5\n").values.toarray().tolist() == [[1.234, 0.5]]
    with pytest.raises(NcdError, match=r"'1\.234' in row 2, column 'x' is ambiguous"):
        read("item;x;y\n0;1.234;0,5\n1;950;1\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (one_column(1, 2.5, "high"), "'high' in row 4, column 'x' is not a number.*categorical"),
        (one_column(31, 45, *["not given"] * 5), "'not given' in row 4"),
        (one_column("5%", 0.5), "'5%' in row 2"),
        (one_column("yes", "no", "noo"), "'noo' in row 4.* neither true nor false"),
        (one_column("EU", "NA"), r"'NA' in row 3.*missing='NA'.*missing=\[\]"),
        (one_column("Cl", "Na"), "'Na' in row 3"),
        (one_column("AA", "Aa"), "'Aa' in row 3.* differs from 'AA' only in letter case"),
        (one_column("cat", "cat;dog"), "'cat;dog' in row 3.*multi_label='x'"),
        (one_column(*(f"{i}.png" for i in range(60))), "identifiers.*`columns=`"),
        ("item,x\n1,1\n2,1\n\n1.0,0\n", "t.csv: .*'1' is in the rows 2, 5"),
        ("item,x\n1,1\n,1\n", "Row 3 .* has no item"),
        ("item,x\n1,1\n#N/A,1\n", "Row 3 .* has no item"),
        ("item,x\n", "no row"),
        ("item\n1\n", "no concept"),
        (",x\n0,1\n", "no column 'item'.*after a column without a name"),
        ("item,,x\n1,a,1\n", "'a' in row 2 is in a column that has no name"),
    ],
)
def test_unclear_files_are_refused(read, text, message):
    with pytest.raises(NcdError, match=message):
        read(text)


def test_columns_leave_the_others_unread(read):
    text = "item,file,Age,site\n" + "".join(f"{i},{i}.png,{i},{i % 2}\n" for i in range(60))
    assert read(text, columns="age", categorical="site").names == ("age", "site:0", "site:1")
    with pytest.raises(NcdError, match="no column 'sex'"):
        read(text, columns="sex")
