import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ncd
from ncd import Annotations, LimitError, NcdError
from ncd.store.joining import as_annotations, joined, of_columns

TOKENS = {"items": [0, 0, 1, 1, 2, 2], "positions": [0, 1, 0, 1, 0, 1]}


def recording(count=6, labels=None, **columns):
    labels = np.arange(count) % 2 if labels is None else labels
    return ncd.from_arrays({"layer": np.zeros((count, 1), np.float32)}, labels, **columns)


def column(annotations, acts):
    return joined(as_annotations(annotations, acts), acts).toarray()[:, 0].tolist()


@given(
    seed=st.integers(0, 999),
    on=st.sampled_from([["item"], ["speaker"], ["label"], ["item", "position"]]),
    as_index=st.booleans(),
    count=st.sampled_from([30, 2500]),
    kept=st.sampled_from([["full"], ["full", "gaps"], ["full", "gaps", "rare", "kind"]]),
)
def test_a_join_equals_a_merge(seed, on, as_index, count, kept):
    rng = np.random.default_rng(seed)
    acts = recording(
        count,
        rng.choice(["cat", "dog", "fox"], count),
        groups={"speaker": rng.choice(["a", "A", "07", "7"], count)},
        items=rng.integers(20, size=count),
        positions=rng.integers(5, size=count),
    )
    table = acts.samples[on].drop_duplicates().sample(frac=1, random_state=seed)
    table["full"] = rng.normal(size=len(table))
    table["gaps"] = rng.choice([0, 1, 2.5, np.nan], len(table))
    table["rare"] = rng.random(len(table)) < 0.1
    table["kind"] = rng.choice(["u", "v"], len(table))
    table = table[on + kept]
    acts = acts.select(rng.random(count) < 0.7)
    values = joined(Annotations(table.set_index(on) if as_index else table, on=on), acts)
    numbers = pd.get_dummies(table[kept]).astype(float).join(table[on])
    expected = acts.samples[on].merge(numbers, "left", on).drop(columns=on)
    np.testing.assert_array_equal(values.toarray(), expected)
    assert (values.format, values.indices.dtype) == ("csc", np.int32)
    assert values.data.all()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ([7, 8], ["008", "007"]),
        (["007", "008"], [8, 7]),
        (["7", "8"], [8.0, 7.0]),
        ([7, 8], pd.array([8, 7], "Int64")),
        ([7, 8], pd.Categorical([8, 7])),
        (["S01", "Zoé"], ["zoe\u0301 ", "s1"]),
        (["NA", "None"], ["None", "NA"]),
        ([True, False], ["FALSE", "TRUE"]),
    ],
)
def test_keys_match_as_spreadsheets_change_them(theirs, ours):
    acts = recording(2, groups={"speaker": theirs})
    assert column(Annotations({"speaker": ours, "x": [5, 6]}, on="speaker"), acts) == [6, 5]


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        (["a", "A"], ["a", "b"], "several ways"),
        (["7", "8"], ["07", "007"], "several ways"),
        (["a", "b"], ["a", "c"], "no row for the speaker 'b'"),
    ],
)
def test_unclear_and_missing_keys(theirs, ours, message):
    acts = recording(2, groups={"speaker": theirs})
    with pytest.raises(NcdError, match=message):
        joined(Annotations({"speaker": ours, "x": [5, 6]}, on="speaker"), acts)


def test_keys_of_two_columns():
    acts = recording(**TOKENS)
    table = acts.samples.assign(x=range(6)).set_index(["position", "item"])[["x"]][::-1]
    assert column(Annotations(table, on=["item", "position"]), acts) == list(range(6))
    with pytest.raises(NcdError, match="no row for the item and position '2, 1'"):
        joined(Annotations(table[1:], on=["item", "position"]), acts)


def test_by_sample():
    acts = recording(**TOKENS)
    table = Annotations(pd.Series(range(6), name="x")[::-1], on="sample")
    later = acts.select(acts.samples["item"] > 0)
    assert joined(table, acts).toarray().ravel().tolist() == list(range(6))
    assert column(as_annotations(table, acts), later) == [2, 3, 4, 5]
    with pytest.raises(NcdError, match="6 rows by sample, and there are 4"):
        column(table, later)
    with pytest.raises(NcdError, match="another recording"):
        joined(as_annotations(table, acts).changed(recording="other"), acts)


def test_a_group_may_be_named_sample():
    acts = recording(3, groups={"sample": [2, 0, 1]})
    assert column(Annotations({"sample": [0, 1, 2], "x": [5, 6, 7]}, on="sample"), acts) == [
        7,
        5,
        6,
    ]
    assert column("sample", acts) == [2, 0, 1]


def test_joins_that_would_be_right_only_by_accident():
    tokens = recording(**TOKENS, groups={"speaker": [2, 2, 1, 1, 0, 0]})
    speakers = pd.DataFrame({"speaker": [0, 1, 2], "age": [30, 40, 50]})
    for table, acts, mend in [
        (np.arange(6), tokens, "on='sample'"),
        (pd.Series(range(6), name="x")[::-1], tokens, "on='sample'"),
        (np.arange(6), tokens.without([0]), "on='sample'"),
        (np.arange(3), recording(3, items=[2, 0, 1]), "on='sample'"),
        (speakers, tokens, "on='speaker'"),
        (speakers.astype({"speaker": str}), tokens, "on='speaker'"),
        (speakers.set_index("speaker"), tokens, "on='speaker'"),
    ]:
        with pytest.raises(NcdError, match=mend):
            joined(Annotations(table), acts)
    assert column(Annotations(speakers.rename_axis("item")), tokens) == [0, 0, 1, 1, 2, 2]
    assert column(Annotations(speakers.assign(speaker=[2, 1, 0])), tokens) == [2, 2, 1, 1, 0, 0]
    assert column(Annotations([5, 6, 7]), tokens.without([1, 3, 5])) == [5, 6, 7]


def test_a_join_past_the_budget_is_refused():
    acts = recording(5000, groups={"speaker": np.arange(5000) % 2})
    for second in (1.0, 0.0):
        table = Annotations(np.full((2, 1000), [[2.0], [second]]), on="speaker")
        with ncd.memory_budget("8MB"), pytest.raises(LimitError, match="1,000 concepts to 5,000"):
            joined(table, acts)


def test_columns_of_the_samples():
    groups = {"site": np.arange(120) % 2 + 1, "file": [f"{i}.wav" for i in range(120)]}
    acts = recording(120, np.arange(120) % 40, groups=groups)
    made = as_annotations(["site", "label"], acts)
    assert (made.origin, len(made.names)) == ("columns", 41)
    assert column(made, acts.without(range(117))) == [2, 1, 2]
    assert of_columns(acts, ["site"], "site").names == ("site:1", "site:2")
    with pytest.raises(NcdError, match="Did you mean 'site'"):
        as_annotations("sites", acts)
    with pytest.raises(NcdError, match="identifiers"):
        as_annotations("file", acts)
    with pytest.raises(NcdError, match=r"Wrap a table"):
        as_annotations(acts.samples, acts)


def test_traits_of_classes():
    traits = ncd.Concepts.from_sets({"pet": ["cat"]}, classes=["owl", "cat", "fox"])
    found = column(traits, recording(3, ["fox", "eel", "cat"]))
    np.testing.assert_array_equal(found, [0, np.nan, 1])
    for labels, message in [(["Cat", "fox"], "letter case"), (["a", "b"], "No class")]:
        with pytest.raises(NcdError, match=message):
            as_annotations(traits, recording(2, labels))
