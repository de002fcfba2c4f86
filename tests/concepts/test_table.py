import copy
import warnings

import numpy as np
import pandas as pd
import pytest

import ncd
from ncd.concepts import Concepts, as_concepts
from ncd.core import plugins
from ncd.core.errors import LimitError, NcdError, NcdWarning

NAN = np.nan


@pytest.fixture
def table():
    sets = {"vowel:nasal": {"present": ["õ"], "absent": ["a"]}, "stop": ["p"]}
    return Concepts.from_sets(sets, ["p", "a", "õ"])


def test_sets_give_the_attributes_in_the_tables_order(table):
    assert table.classes == ("p", "a", "õ")
    assert table.names == ("vowel:nasal", "stop")
    assert table.families == ("vowel", "all")
    np.testing.assert_array_equal(table.matrix, [[NAN, 1], [0, 0], [1, 0]])


def test_without_classes_the_sets_name_them():
    table = Concepts.from_sets({"x": {10, 2}, "f:y": np.array([3]), "z": [2]})
    assert table.classes == ("2", "10", "3")
    assert table.matrix.tolist() == [[1, 0, 1], [1, 0, 0], [0, 1, 0]]


def test_a_table_cannot_be_changed(table):
    with pytest.raises(AttributeError, match="cannot assign"):
        table.names = ()
    for each in (table, copy.deepcopy(table)):
        with pytest.raises(ValueError, match="WRITEABLE"):
            each.matrix.flags.writeable = True
    frame = table.to_frame()
    frame.iloc[1, 1] = 1
    assert table.matrix[1, 1] == 0


def test_equality_ignores_order_but_not_marks(table):
    frame = table.to_frame()
    flipped = Concepts.from_frame(frame.iloc[::-1, ::-1])
    assert flipped == table
    assert hash(flipped) == hash(table)
    assert Concepts.from_frame(frame.fillna(0)) != table


def test_a_frames_classes_can_be_its_first_column_or_a_plain_index(table):
    assert Concepts.from_frame(table.to_frame().rename_axis("phone").reset_index()) == table
    digits = Concepts.from_frame(pd.DataFrame({"a": [True, False, True], "b": [1, 0, None]}))
    assert digits.classes == ("0", "1", "2")
    np.testing.assert_array_equal(digits.matrix, [[1, 1], [0, 0], [1, NAN]])


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ({"x": "ab"}, "needs a list"),
        ({"x": ["A"]}, "no class 'A'. Did you mean 'a'"),
        ({"x": []}, "No concept has both"),
        ({"x": ["a", "b"]}, "No concept has both"),
        ({"x": {"present": ["a"], "absent": ["a", "b"]}}, "both present and absent"),
        ({"x": {"present": ["a"], "absnet": ["b"]}}, "absnet"),
        ({"x": ["a"], "all: x": ["b"]}, "repeated"),
        ({"v:x": ["a"], "V:y": ["b"]}, "letter case"),
        ({"v:": ["a"]}, "colon"),
        ({}, "no concepts"),
    ],
)
def test_bad_sets_are_refused(sets, message):
    with pytest.raises(NcdError, match=message):
        Concepts.from_sets(sets, ["a", "b"])


@pytest.mark.parametrize("matrix", [[[1], [0.5]], [[1, 0]], [["x"], [0]], [[1], [-1]]])
def test_the_constructor_checks_the_matrix(matrix):
    with pytest.raises(NcdError, match="1, 0 or NaN"):
        Concepts("ab", ["x"], matrix)


def test_twins_are_pointed_out_within_a_family():
    sets = {"x": ["a"], "same": ["a"], "not": ["b", "c"], "other:x": ["a"]}
    sets["narrower"] = {"present": ["a"], "absent": ["b"]}
    with pytest.warns(NcdWarning, match="'x' and 'same' are identical; 'x' and 'not' are compl"):
        table = Concepts.from_sets(sets, ["a", "b", "c"])
    assert table.twins() == [("x", "same", "identical"), ("x", "not", "complementary")]
    with warnings.catch_warnings(action="error"):
        assert Concepts(table.classes, table.names, table.matrix) == table


def test_names_stay_text_when_shown():
    table = Concepts.from_sets({"<b>\x1b[2J": ["<script>"]}, ["<script>", "\x1b[H"])
    assert "\x1b" not in repr(table)
    assert "  '<script>'  " in repr(table)
    assert "&lt;script&gt;" in table._repr_html_()
    assert "<b>" not in table._repr_html_()


def test_too_large_a_table_is_refused():
    with pytest.raises(LimitError, match="10,000 concepts"):
        Concepts.from_sets({f"c{i}": [0] for i in range(5000)}, range(5000))


def test_as_concepts_takes_every_source(table, tmp_path, monkeypatch):
    monkeypatch.setitem(plugins._registered, "concepts", {})
    plugins.register("concepts", "lab.v1", table)
    plugins.register("concepts", "lazy", lambda: table)
    plugins.register("concepts", "wrong", lambda: 3)
    table.write(path := tmp_path / "t.csv")
    for source in (table, table.to_frame(), path, str(path), "lab.v1", "lazy"):
        assert as_concepts(source) == table
    for source, message in [
        ("wrong", "'wrong' gave an? int"),
        ("nope", "Installed: .*'digits'"),
        ("no.csv", "Check the path"),
        (3, "cannot be made from an? int"),
    ]:
        with pytest.raises(NcdError, match=message):
            as_concepts(source)


def test_the_digit_traits_are_distinct():
    digits = Concepts.named("digits")
    assert digits.classes == tuple("0123456789")
    assert digits.to_frame().query("loop == 1").index.tolist() == list("0689")
    assert not digits.twins()


def test_sets_that_leave_no_absent_class_need_the_list_of_classes():
    with pytest.raises(NcdError, match=r"'x' has no absent class\. Give `classes`"):
        Concepts.from_sets({"x": ["a", "b"], "y": ["a"]})


@pytest.fixture
def acts():
    labels = np.arange(80) % 8
    return ncd.from_arrays({"l": np.column_stack([labels < 4, labels % 2]) * 1.0}, labels)


def test_concepts_with_an_empty_side_change_no_result(acts):
    frame = pd.DataFrame({"x": [1] * 4 + [0] * 4})
    with pytest.warns(NcdWarning, match="not be scored: 'a', 'b', 'c', 'other:d'"):
        table = Concepts.from_frame(frame.assign(a=1, b=0, c=NAN, **{"other:d": 1}))
    assert table.twins() == []
    assert ["c", "none", "none"] in map(str.split, repr(table).splitlines())
    assert ">other:d</th>" in table._repr_html_()
    found, plain = ncd.dissect(acts, table), ncd.dissect(acts, frame)
    assert "no class left: 'a', 'b', 'c', 'other:d'" in " ".join(found.notes)
    assert found.detectors[["unit", "concept"]].to_numpy().tolist() == [[0, "x"]]
    pd.testing.assert_frame_equal(found.summary().query("family == 'all'"), plain.summary())


def test_the_twin_that_sorts_first_gets_the_detectors_as_the_warning_says(acts):
    with pytest.warns(NcdWarning, match="sorts first gets the detectors"):
        table = Concepts.from_sets({"z": range(4), "a": range(4)}, range(8))
    assert ncd.dissect(acts, table).detectors["concept"].tolist() == ["a"]


def test_an_empty_first_column_is_not_taken_for_the_classes():
    with pytest.warns(NcdWarning, match="not be scored: 'blank'"):
        table = Concepts.from_frame(pd.DataFrame({"blank": NAN, "x": [1, 0]}))
    assert table.classes == ("0", "1")
