"""`explain` against plain pandas: every reported figure is recomputed from the formula's text."""

import itertools
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from tokenize import TokenError

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

import ncd
from ncd.formulas.literals import round_cuts
from ncd.formulas.text import Literal, formula_text, unreadable
from tests.helpers import allocating_under
from tests.reduce.cluster import Cluster

FIGURES = ["formula", "iou", "p_value", "concept", "concept_iou", "chosen_iou"]


def flags(samples, names, share=0.1, seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame(random.random((samples, len(names))) < share, columns=list(names))


def neurons(frame, formulas, noise=0.2):
    signals = np.column_stack([frame.eval(each).fillna(False).to_numpy(float) for each in formulas])
    return signals + noise * np.random.default_rng(1).normal(size=signals.shape)


def iou(frame, formula, top, rows):
    holds = frame.eval(formula).fillna(False).to_numpy(bool)
    return (holds & top)[rows].sum() / (holds | top)[rows].sum()


def tops_and_half(table, acts, values):
    tops = values > np.quantile(values, 1 - table.attrs["top"], axis=0)
    return tops.T, acts.samples[table.attrs["by"]].isin(table.attrs["held_out"]).to_numpy()


def assert_recomputed(table, acts, values, frame):
    tops, held_out = tops_and_half(table, acts, values)
    assert table["formula"].notna().all()
    for row, top in zip(table.itertuples(), tops, strict=True):
        assert row.iou == iou(frame, row.formula, top, held_out)
        assert row.chosen_iou == iou(frame, row.formula, top, ~held_out)
        assert row.concept_iou == iou(frame, row.concept, top, held_out)


@pytest.fixture(scope="module")
def mixed():
    """Every kind of column, with unknown cells, in items that are unequal and interleaved."""
    random, frame = np.random.default_rng(2), flags(1501, "abc", 0.3).astype("boolean")
    frame["pos"] = random.choice(["NOUN", "VERB", "X"], len(frame))
    frame["length"] = random.poisson(12, len(frame)).astype(float)
    frame["shift"] = random.normal(-1, 1, len(frame)) * (random.random(len(frame)) < 0.5)
    for column in ("b", "pos", "length", "shift"):
        frame[column] = frame[column].mask(random.random(len(frame)) < 0.1)
    annotations = ncd.Annotations(frame, on="sample")
    planted = ["(a | b) & ~c", "~b", "a & ~`pos:X`", "length > 14", "shift <= -1", "~b | ~a"]
    values = neurons(annotations.to_frame(), [*planted, "(shift > -0.5) & c", "a & ~a"] * 9)
    items = random.integers(60, size=len(frame)) ** 2 // 40
    return ncd.from_arrays({"layer": values}, items=items), annotations, values, frame


@pytest.mark.parametrize("options", [{}, {"shorten": False, "length": 5}])
def test_the_text_of_a_formula_gives_its_figures(mixed, options):
    acts, annotations, values, _ = mixed
    table = ncd.explain(acts, annotations, top=0.3, units=range(16), **options)
    assert list(table) == ["layer", "unit", *FIGURES]
    assert all(table["formula"].str.contains(each).any() for each in ("~b", "<=", ">", "`pos:"))
    assert_recomputed(table, acts, values[:, :16], annotations.to_frame())


@pytest.mark.parametrize("seed", range(3))
def test_short_formulas_are_the_best_of_all(seed):
    frame = flags(640 + seed, "abcd", 0.3, seed)
    values = neurons(frame, ["a | b", "~a & ~b", "c | ~d", "a & ~a"], noise=0.7)
    acts = ncd.from_arrays({"layer": values})
    table = ncd.explain(acts, ncd.Annotations(frame), top=0.4, length=2, shorten=False, seed=seed)
    tops, held_out = tops_and_half(table, acts, values)
    literals = [*frame.to_numpy()[~held_out].T, *~frame.to_numpy()[~held_out].T]
    pairs = [f for a, b in itertools.product(literals, repeat=2) for f in (a & b, a | b)]
    pairs = [each for each in pairs if not each.all()]
    best = [max((f & top).sum() / (f | top).sum() for f in pairs) for top in tops[:, ~held_out]]
    assert table["chosen_iou"].tolist() == best


def test_a_formula_is_as_long_as_pays():
    frame = flags(8000, "abcdefghij").assign(c=flags(8000, "c", 0.4, 5)["c"])
    values = neurons(frame, ["(a | b) & ~c", "d", *["a & ~a"] * 20], noise=0.3)
    arguments = ncd.from_arrays({"layer": values}), ncd.Annotations(frame)
    table = ncd.explain(*arguments, top=0.1)
    assert frame.eval(table["formula"][0]).equals(frame.eval("(a | b) & ~c"))
    assert table["formula"][1] == "d"
    assert table["p_value"][:2].tolist() == [0.001, 0.001]
    assert (table["formula"] != table["concept"])[2:].sum() <= 1
    longest = ncd.explain(*arguments, top=0.1, shorten=False)
    assert (longest["formula"] != longest["concept"])[2:].all()


def test_the_held_out_half_has_no_say():
    frame = flags(2000, "ab")
    acts = ncd.from_arrays({"layer": neurons(frame, ["a"])})
    held_out = frame.index.isin(ncd.explain(acts, ncd.Annotations(frame)).attrs["held_out"])
    frame.loc[held_out, ["a", "b"]] = frame.loc[held_out, ["b", "a"]].to_numpy()
    row = ncd.explain(acts, ncd.Annotations(frame), top=0.1).iloc[0]
    assert (held_out.sum(), row["formula"]) == (1000, "a")
    assert row["iou"] < 0.1 < 0.9 < row["chosen_iou"]


def test_p_values_of_single_samples_are_binomial():
    frame = flags(4000, "a", 0.3)
    values = 0.1 * neurons(frame, ["a"] * 12, noise=10)
    acts = ncd.from_arrays({"layer": values})
    table = ncd.explain(acts, ncd.Annotations(frame), top=0.05, permutations=20_000)
    tops, held_out = tops_and_half(table, acts, values)
    holds = np.array([frame.eval(each) for each in table["formula"]])[:, held_out]
    tops = tops[:, held_out]
    exact = stats.binom.sf((holds & tops).sum(axis=1) - 1, tops.sum(axis=1), holds.mean(axis=1))
    assert np.abs(np.log(table["p_value"].to_numpy() / exact)).max() < 0.7


def test_an_attribute_of_speakers_is_tested_on_speakers():
    random, speaker = np.random.default_rng(0), np.arange(3000) // 100
    values = random.normal(size=(30, 200))[speaker] + random.normal(size=(3000, 200))
    groups = {"speaker": speaker, "smokes": speaker % 3 == 0}
    acts = ncd.from_arrays({"layer": values}, groups=groups)
    table, naive = (ncd.explain(acts, ["smokes"], top=0.05, by=by) for by in (None, "item"))
    assert (table.attrs["by"], len(table.attrs["held_out"])) == ("speaker", 15)
    assert (table["p_value"] > 0.05).mean() > 0.92
    assert (naive["p_value"] <= 0.05).mean() > 0.3
    few = ncd.explain(acts.select(speaker < 8), ["smokes"], top=0.2, units=0)
    assert "too few to show" in " ".join(few.attrs["notes"])


def test_no_formula_without_top_samples_in_both_halves():
    frame = flags(1000, "ab").assign(never=False)
    values = np.column_stack([np.zeros(1000), np.arange(1000) == 3, frame["a"]])
    table = ncd.explain(ncd.from_arrays({"layer": values}), ncd.Annotations(frame))
    assert table[FIGURES][:2].isna().all(axis=None)
    assert table.loc[2, ["formula", "iou"]].tolist() == ["a", 1]
    assert "2 of 3 neurons" in table.attrs["notes"][0]
    assert "never" in table.attrs["notes"][1]


def test_traits_of_classes():
    traits = pd.DataFrame({"pet": [1, 1, 0, 0], "big": [0, 1, 0, 1]}, ["cat", "dog", "rat", "elk"])
    labels = np.array([*traits.index, "yak"]).repeat(100)
    acts = ncd.from_arrays({"layer": 1.0 * (labels[:, None] == ["cat", "elk"])}, labels)
    table = ncd.explain(acts, traits)
    assert [sorted(each.split(" & ")) for each in table["formula"]] == [
        ["pet", "~big"],
        ["big", "~pet"],
    ]
    assert table["iou"].tolist() == [1, 1]


def test_a_mask_is_present_from_half_of_a_cell():
    shares = np.random.default_rng(0).integers(5, size=(900, 2)) / 4
    values = neurons(pd.DataFrame(shares >= 0.5, columns=["a", "b"]), ["a & ~b"])
    acts = ncd.from_arrays({"layer": values})
    masks = ncd.Annotations.recorded("ab", shares, np.arange(900), acts.provenance.recording)
    table = ncd.explain(acts, masks, top=0.24)
    assert table["iou"][0] > 0.9
    assert_recomputed(table, acts, values, masks.to_frame() >= 0.5)


def test_nothing_depends_on_budget_executor_columns_or_selection(mixed):
    acts, annotations, _, frame = mixed
    table = ncd.explain(acts, annotations, top=0.2)
    backwards = ncd.Annotations(frame.iloc[:, ::-1], on="sample")
    with ThreadPoolExecutor(3) as pool, ncd.memory_budget("8MB"):
        assert table.equals(ncd.explain(acts, backwards, top=0.2, executor=pool))
    some = ncd.explain(acts, annotations, top=0.2, units=table.iloc[[70, 3, 3]])
    assert some.equals(table.iloc[[3, 70]].reset_index(drop=True))
    assert table.attrs["held_out"] != ncd.explain(acts, annotations, seed=1).attrs["held_out"]
    assert pickle.loads(pickle.dumps(table)).attrs == table.attrs == pd.concat([table] * 2).attrs
    assert json.loads(json.dumps(table.attrs))["top"] == 0.2


def test_tasks_that_are_pickled_give_the_same(mixed):
    assert ncd.explain(*mixed[:2], executor=Cluster()).equals(ncd.explain(*mixed[:2]))


def test_many_sparse_concepts_keep_to_the_budget(mixed):
    ncd.explain(*mixed[:2], units=0)  # compiling takes memory too
    random = np.random.default_rng(0)
    places = random.integers(100_000, size=60_000), np.arange(1000).repeat(60)
    matrix = sparse.csc_array((np.ones(60_000), places)).minimum(1)
    acts = ncd.from_arrays({"layer": matrix[:, [7]].toarray() + matrix[:, [900]].toarray()})
    annotations = ncd.Annotations(matrix)
    with ncd.memory_budget("16MB"), allocating_under(16e6):
        table = ncd.explain(acts, annotations)
    assert sorted(table["formula"][0].split(" | ")) == ["`7`", "`900`"]


@pytest.mark.skipif(pd.__version__ < "3", reason="older versions read fewer names")
def test_pandas_reads_any_name_unless_it_is_noted():
    names = ["a b", "pos:NOUN", "class", "True", "it's", 'a "b"', "été", "é t", "a`b", "`", "#1"]
    names += ["7", "list", "index", "sin", "a & b", "@x", "a\\b", "猫", "🙂", "a.b", "ə:"]
    bad = ["inf", "\N{MICRO SIGN}m", "a\nb", "a\tb", "x y:z", "x_y:z"]
    frame = flags(200, names + bad, 0.5).astype("boolean")

    def reads(name):
        text = formula_text([Literal(name), ~Literal("a b"), Literal(name)], "|&")
        try:
            return frame.eval(text).equals(frame[name])
        except (SyntaxError, NameError, ValueError, NotImplementedError, TokenError):
            return False

    assert unreadable(names + bad) == bad
    assert [name for name in names + bad if not reads(name)] == bad[:-1]


@settings(max_examples=60)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=20), st.integers(0, 50))
def test_cuts_part_the_values_and_survive_as_text(entries, zeros):
    values = np.array(entries + [0.0] * zeros)
    cuts = round_cuts(np.array(entries), zeros, 0.005)
    assert bool(cuts) == (len(set(values)) > 1)
    for cut in cuts:
        assert values.min() <= cut < values.max()
        assert float(str(Literal("x", cut=cut))[5:-1]) == cut


def test_cuts_are_round():
    assert round_cuts(np.linspace(0.01, 99.99, 9999), 0, 0.005)[2:7] == [10, 30, 50, 80, 90]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"length": 0}, ncd.NcdError, "`length`"),
        ({"length": 11}, ncd.LimitError, "limit is 10"),
        ({"top": 5}, ncd.NcdError, "`top`"),
        ({"shorten": "no"}, ncd.NcdError, "`shorten`"),
        ({"by": "speaker"}, ncd.NcdError, "speaker"),
        ({"by": "site"}, ncd.NcdError, "same 'site'"),
        ({"layers": "lyer"}, ncd.NcdError, "lyer"),
        ({"units": [2]}, ncd.NcdError, "from 0 to 1"),
        ({"units": []}, ncd.NcdError, "no neuron"),
        ({"units": pd.DataFrame({"unit": [0]})}, ncd.NcdError, "`layer`"),
        ({"concepts": ["site"]}, ncd.NcdError, "varies"),
    ],
)
def test_bad_input_is_named(options, error, words):
    groups = {"site": np.ones(50), "odd": np.arange(50) % 2}
    acts = ncd.from_arrays({"layer": np.eye(50)[:, :2]}, groups=groups)
    with pytest.raises(error, match=words):
        ncd.explain(acts, **{"concepts": ["odd"]} | options)
