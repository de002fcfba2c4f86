import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import ncd
from ncd import Annotations, LimitError, NcdError
from ncd.concepts.columns import with_unknowns
from tests.helpers import allocating_under

NAN = np.nan
MATRIX = np.array([[1, 0.5, 0], [0, -2, 0], [NAN, 0, 0], [1, 3, 0]])


def cells(annotations):
    assert annotations.values.indices.dtype == annotations.values.indptr.dtype == np.int32
    assert annotations.values.dtype == float
    assert annotations.values.data.all()
    return annotations.to_frame().to_numpy(float, na_value=NAN)


@pytest.mark.parametrize(
    "form",
    [
        np.array,
        np.asfortranarray,
        np.ndarray.tolist,
        np.float16,
        np.ma.masked_invalid,
        lambda m: np.ma.array(np.nan_to_num(m, nan=7), mask=np.isnan(m)),
        sparse.csr_matrix,
        sparse.coo_array,
        sparse.lil_array,
        lambda m: torch.tensor(m, requires_grad=True),
        lambda m: torch.tensor(m).bfloat16(),
        lambda m: torch.tensor(m).to_sparse(),
    ],
)
def test_matrices(form):
    made = Annotations(form(MATRIX), ["a", "b", "c"])
    np.testing.assert_array_equal(cells(made), MATRIX)
    assert [each.kind for each in made.concepts] == ["binary", "real", "binary"]
    assert made.keys.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("form", [np.array, np.asfortranarray, sparse.csc_array, pd.DataFrame])
def test_the_table_is_copied(form):
    table = form(np.arange(1.0, 7).reshape(3, 2))
    made = Annotations(table)
    table *= 2
    assert made.names == ("0", "1")
    assert cells(made).ravel().tolist() == [1, 2, 3, 4, 5, 6]


def test_a_large_sparse_table_stays_sparse():
    rng = np.random.default_rng(0)
    places = rng.integers(85_000, size=50_000), rng.integers(10_000, size=50_000)
    matrix = sparse.coo_array((np.ones(50_000, bool), places), (85_000, 10_000)).tocsc()
    frame = pd.DataFrame.sparse.from_spmatrix(matrix[:, :300])
    with allocating_under(15e6):
        made, of_frame = Annotations(matrix), Annotations(frame)
    assert (made.values != matrix).nnz == (of_frame.values != matrix[:, :300]).nnz == 0
    with pytest.raises(LimitError, match="select fewer columns"):
        made.to_frame()


@pytest.mark.parametrize(
    ("column", "names", "expected"),
    [
        ([True, False, True], ["x"], [[1, 0, 1]]),
        ([True, None, False], ["x"], [[1, NAN, 0]]),
        (pd.array([True, None, False], "boolean"), ["x"], [[1, NAN, 0]]),
        (pd.array([3, None, 0], "Int64"), ["x"], [[3, NAN, 0]]),
        (pd.array([3, None, 0], "float[pyarrow]"), ["x"], [[3, NAN, 0]]),
        ([Decimal("1.5"), "", 2], ["x"], [[1.5, NAN, 2]]),
        (pd.arrays.SparseArray([0, NAN, 2], fill_value=0), ["x"], [[0, NAN, 2]]),
        (pd.arrays.SparseArray([1, 0, 1], fill_value=1), ["x"], [[1, 0, 1]]),
        (torch.tensor([1.0, 2, 0]), ["x"], [[1, 2, 0]]),
        ([None] * 3, ["x"], [[NAN] * 3]),
        (["b10", " ", "b2 "], ["x:b2", "x:b10"], [[0, NAN, 1], [1, NAN, 0]]),
        (pd.array(["b", None, "a"], "string"), ["x:a", "x:b"], [[0, NAN, 1], [1, NAN, 0]]),
        (pd.Categorical([2, None, 1], [3, 2, 1]), ["x:1", "x:2"], [[0, NAN, 1], [1, NAN, 0]]),
        (["NA", "None", "NA"], ["x:NA", "x:None"], [[1, 0, 1], [0, 1, 0]]),
        ([["a", "b", "a"], None, []], ["x:a", "x:b"], [[1, NAN, 0], [1, NAN, 0]]),
        ([{"b"}, "", "a"], ["x:a", "x:b"], [[0, NAN, 1], [1, NAN, 0]]),
        ([np.array([0, 1]), (1,), ()], ["x:0", "x:1"], [[1, 0, 0], [1, 1, 0]]),
        ([[], None, []], ["x"], [[0, NAN, 0]]),
    ],
)
def test_kinds_of_column(column, names, expected):
    made = Annotations({"x": column})
    assert list(made.names) == names
    np.testing.assert_array_equal(cells(made).T, expected)


def test_numbers_as_codes():
    made = Annotations(pd.Series([2, NAN, 10], name=5), categorical=5)
    assert (made.names, made.families) == (("5:2", "5:10"), ("5", "5"))


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"x": [1, "high"]}, {}, "mixes numbers with text, such as 'high'"),
        ({"x": [*map(str, range(30)), "n.d."] * 2}, {}, "numbers as text, beside 'n.d.'"),
        ({"x": [f"{i}.png" for i in range(60)]}, {}, "identifiers or free text.*`columns=`"),
        ({"x": [f"note {i}" for i in range(60)] + ["ok"] * 900}, {}, "free text"),
        ({"x": [1, np.inf]}, {}, "infinite"),
        ({"x": [1j]}, {}, "type complex"),
        ({"x": pd.to_datetime(["2024-01-01"])}, {}, "type Timestamp"),
        ({"x": [{"a": 1}]}, {}, "type dict"),
        ({"x": [[0, 1, 0], [1, 0, 0]]}, {}, "vectors"),
        ({"x": [np.array([0.5, 0.2])]}, {}, "vectors"),
        ({"x": pd.arrays.SparseArray([1, NAN])}, {}, r"fillna\(0\)"),
        ({"x": [1], "y": [1, 2]}, {}, "of one length"),
        ({"x": []}, {}, "no row"),
        ({"item": [1]}, {}, "no concept"),
        ({"x": ["a"], "x:a": [1]}, {}, "named twice: 'x:a'"),
        ({"x": [1], "x ": [1]}, {}, "repeat the columns 'x'"),
        ({"": [1]}, {}, "no name"),
        ({"site": [1]}, {"categorical": "sites"}, "Did you mean 'site'"),
        ({"x": [1]}, {"names": ["x"]}, "go with a matrix"),
        ({"x": [1]}, {"on": ["a", "a"]}, "`on` names"),
        ({"Item": [1], "x": [1]}, {}, "need the key 'item'"),
        (pd.DataFrame({"x": [1, 2]}, [2, 0]), {"on": "speaker"}, "need the key 'speaker'"),
        ({"item": [1, None], "x": [1, 2]}, {}, "Row 1 .* has no item"),
        ({"item": ["a", " "], "x": [1, 2]}, {}, "Row 1 .* has no item"),
        ({"item": [5, 6, 5], "x": [1, 2, 3]}, {}, "'5' is in the rows 0, 2"),
        (
            {"a": [1, 1, 1], "b": [2, 3, 3], "x": [1, 2, 3]},
            {"on": ["a", "b"]},
            r"'\(1, 3\)' is in the rows 1, 2",
        ),
        (
            pd.DataFrame({"position": [0], "clip": [1], "x": [1]}).set_index(["position", "clip"]),
            {"on": ["item", "position"]},
            "need the key",
        ),
        (pd.Series([1]), {}, "no name"),
        (MATRIX, {"names": ["a"]}, "3 columns, for 1 names"),
        (MATRIX, {"names": {"a", "b", "c"}}, "in the order"),
        (MATRIX, {"on": ["item", "position"]}, "only row numbers"),
        (MATRIX, {"categorical": "0"}, "goes with a DataFrame"),
        (np.ones((2, 2, 2)), {}, "rows × concepts"),
        (np.ones((2, 0)), {}, "no concept"),
        ([[1], [1, 2]], {}, "differ in length"),
        ("people.csv", {}, "Annotations.read"),
        (sparse.csc_array((2, 30_001)), {}, "limit is 30,000"),
    ],
)
def test_faulty_tables_are_refused(table, options, message):
    with pytest.raises(NcdError, match=message):
        Annotations(table, **options)


def test_many_levels_are_not_taken_for_free_text():
    rng = np.random.default_rng(0)
    for codes in (rng.integers(1000, size=50_000), rng.zipf(2, 20_000), np.arange(6)):
        assert len(Annotations({"x": [f"w{i}" for i in codes]}).names) == len(set(codes))
    files = [f"{i}.png" for i in range(60)]
    assert len(Annotations({"x": files}, categorical="x").names) == 60


def test_unknown_rows_of_many_labels_fit_the_budget():
    with ncd.memory_budget("8MB"), pytest.raises(LimitError, match="empty list"):
        Annotations({"x": [list(range(500))] + [None] * 1000})


@pytest.fixture
def people():
    table = {"who": ["a", "b"], "sex": ["f", "m"], "age": [31, 58], "has": [["x"], ["y", "z"]]}
    return Annotations(table, on="who")


def test_choosing_columns(people):
    assert people["sex"].names == ("sex:f", "sex:m")
    assert cells(people[["has:z", "age"]]).tolist() == [[31, 0], [58, 1]]
    with pytest.raises(NcdError, match="Did you mean 'age'"):
        people["Age"]
    with pytest.raises(NcdError, match="levels stay together"):
        people["sex:f"]


def test_the_frame_and_pickling(people):
    frame = pickle.loads(pickle.dumps(people)).to_frame()
    assert frame.index.name == "who"
    assert frame.dtypes.tolist() == ["boolean", "boolean", float, "boolean", "boolean", "boolean"]
    assert frame.eval("`sex:m` & ~`has:x`").to_dict() == {"a": False, "b": True}


def test_repr(people):
    assert repr(people).splitlines() == [
        "Annotations: 6 concepts, in 2 rows by who",
        "",
        "column  values",
        "sex     one of 'f', 'm'",
        "age     real",
        "has     any of 'x', 'y', 'z'",
    ]
    shown = repr(Annotations({"k\a": [1], "a\x1b[2J\nb": ["c\x1b"]}, on="k\a"))
    assert shown.count("\n") == 3
    assert shown.replace("\n", "").isprintable()
    assert "10 more columns" in repr(Annotations(np.ones((1, 60))))


def test_an_unknown_level_is_unknown_for_its_family_alone():
    made = Annotations({"sex": ["f", None, "m"], "site": ["a", "b", None], "age": [NAN, 2, 3]})
    expected = [[1, 0, 1, 0, NAN], [NAN, NAN, 0, 1, 2], [0, 1, NAN, NAN, 3]]
    np.testing.assert_array_equal(cells(made), expected)
    some = with_unknowns(made.values.tocsr(), made.concepts, [3, 1, 3])
    np.testing.assert_array_equal(some.T, np.array(expected)[:, [3, 1, 3]])
