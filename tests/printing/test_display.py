"""Results in a terminal, in a notebook, and under tab completion."""

import pickle
import re
from collections import OrderedDict

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import ncd
from ncd.core.display import Table
from ncd.printing.words import short_layers

LAYER = "wav2vec2.encoder.layers.{}.feed_forward.intermediate_act_fn"
AWKWARD = "<b>$x$\x1b[2J"


def public(thing):
    names = {*dir(thing), *dir(type(thing))}  # as completers gather them
    return {name for name in names if not name.startswith("_")}


def rows_of(result):
    return [line.split() for line in repr(result).splitlines()]


@pytest.fixture(scope="module")
def deep():
    made = ncd.testing.simulate(layers=24, units=8, classes=20, concepts=40, samples=200, planted=4)
    layers = {LAYER.format(i): made.acts[name].values for i, name in enumerate(made.acts.layers)}
    return ncd.from_arrays(layers, made.acts.column("label")), made.concepts


def test_a_deep_model_with_many_concepts_fits_a_terminal_and_names_what_was_found(deep):
    found = ncd.dissect(*deep, permutations=19)
    probes = ncd.probe(*deep, layers="*.2[23].*", sizes=[], folds=2)
    for result in (found, probes):
        lines = repr(result).splitlines()
        assert max(map(len, lines)) <= 100
        assert len(lines) < 80
        assert f"Layers are named by the * in {LAYER.format('*')}" in lines
    assert set(map(str, range(24))) <= {row[0] for row in rows_of(found) if row}
    assert set(deep[1].names) <= {row[0] for row in rows_of(probes) if row}
    summary = found.summary("concept").set_index(["concept", "layer"])
    shown = [row for row in rows_of(found) if row and re.fullmatch(r"concept\d+", row[0])]
    assert {row[0] for row in shown} == set(found.detectors["concept"])
    for concept, layer, detectors, *_, starred in shown:
        own = summary.loc[concept].query("detectors > 0")
        assert int(detectors) == own.loc[LAYER.format(layer), "detectors"]
        assert int(starred) == (own["p_adjusted"] <= 0.05).sum()


@pytest.fixture(scope="module")
def dissected(deep):
    return ncd.dissect(*deep, permutations=19)


def test_tables_of_a_deep_model_print_every_column_and_tell_the_layers_apart(deep, dissected):
    acts, concepts = deep
    for table in (
        dissected.detectors,
        dissected.summary("concept").sort_values("p_value").tail(40),
        ncd.detect(dissected.scores),
        ncd.stability(dissected, acts, resamples=1),
        ncd.shuffled_control(dissected, acts, repeats=1),
        ncd.probe(acts, concepts, layers="*.2[23].*", sizes=[], folds=2).summary(),
    ):
        text, page = repr(table), table._repr_html_()
        assert max(map(len, text.splitlines())) <= 96
        assert text.splitlines()[0] == f"Layers are named by the * in {LAYER.format('*')}"
        assert set(table) <= set(text.split())
        assert all(f"<th>{name}</th>" in page for name in table)
        assert text.count("wav2vec2") == page.count("wav2vec2") == 1
        assert table["layer"].isin(acts.layers).all()
    top = ncd.top_samples(acts, LAYER.format(3), 0)
    assert repr(top).startswith(f"The layer's full name is {LAYER.format(3)}\n")


def test_what_is_made_from_a_table_prints_as_pandas_does(found):
    table = found.detectors
    for made in (
        table.head(3),
        table.head(0),
        table.describe(),
        table.assign(layer=1),
        table[["layer", "layer"]],
        table.pivot_table("score", "layer", ["sign"], ["min", "max"]),
    ):
        assert repr(made) == repr(pd.DataFrame(made))


def test_every_layer_is_listed_by_its_whole_name():
    import torch

    names = [LAYER.format(index).replace(".", "_") for index in range(70)]
    model = torch.nn.Sequential(OrderedDict((name, torch.nn.ReLU()) for name in names))
    table = ncd.list_layers(model, torch.ones(2, 3))
    assert rows_of(table)[1:] == [[name, "ReLU", "(2,", "3)", "1", "False"] for name in names]
    assert all(f">{name}<" in table._repr_html_() for name in names)


@pytest.fixture(scope="module")
def compared(deep, dissected):
    """100 groups. The last keeps a fifth of its response."""
    acts, group = deep[0], np.arange(100).repeat(200)
    factor = np.where(group == 99, 0.2, 1)[:, None]
    layers = {name: np.tile(acts[name].values, (100, 1)) * factor for name in acts.layers}
    others = ncd.from_arrays(layers, np.tile(acts.column("label"), 100), groups={"site": group})
    return ncd.compare(dissected, others, "site", reference=acts, draws=39)


def test_a_comparison_prints_the_weakest_groups(compared):
    rows, worst = rows_of(compared), compared.sel(group=99)
    assert rows[2][:4] == ["site", "samples", "ANPS", "Dice"]
    assert rows[3][:3] == ["99", "200", f"{worst['anps_global'].item():.2f}"]
    assert int(rows[3][-4]) == (worst["anps"] < worst["anps_healthy_low"]).sum() > 0
    assert rows[4][2:4] == ["1.00", "1.00"]
    assert "the 50 groups with the lowest ANPS" in repr(compared)
    assert max(map(len, repr(compared).splitlines())) <= 96
    assert compared._repr_html_().count("<tr>") == 51


def test_a_comparison_is_a_dataset_and_nothing_made_from_it_has_its_summary(compared, tmp_path):
    plain = xr.Dataset(compared.data_vars, compared.coords, compared.attrs)
    assert isinstance(compared, xr.Dataset)
    assert public(compared) == public(plain)
    for make in (
        lambda each: each.sel(group=[1, 2]),
        lambda each: each.isel(concept=0),
        lambda each: each[["dice"]],
        lambda each: 2 * each - each.mean("group"),
        lambda each: xr.concat([each, each], "model"),
    ):
        assert make(compared).identical(make(plain))
        assert repr(make(compared)).startswith("<xarray.Dataset>")
        assert "Comparison of" not in make(compared)._repr_html_()
    compared.to_netcdf(tmp_path / "compared.nc")
    assert xr.load_dataset(tmp_path / "compared.nc").equals(plain)
    again = pickle.loads(pickle.dumps(compared))
    assert again.identical(plain)
    assert repr(again) == repr(compared)
    again["samples"] = again["samples"] + 1
    assert rows_of(again)[3][1] == "201"
    del again["dice"]
    assert repr(again).startswith("<xarray.Dataset>")


def test_correlations_print_the_clearest_first(compared):
    table = ncd.correlate(compared, {site: site // 90 for site in range(100)})
    rows, best = rows_of(table), table.loc[table["pearson_p_adjusted"].idxmin()]
    assert f"of {len(table)} beat chance" in repr(table)
    assert f"{best['pearson']:.2f}" in rows[4]
    assert max(map(len, repr(table).splitlines())) <= 96
    assert "beat chance" not in repr(table.head())
    assert set(table) <= set(repr(table.head()).split())
    assert pickle.loads(pickle.dumps(table)).equals(table)
    own = ncd.correlate(compared["anps"].sel(sign=1, concept=["concept0"]), {0: 1, 1: 2})
    assert rows_of(own)[3] == ["anps", "concept0", "rating", "2", "-", "-", "-"]


def test_a_series_prints_a_row_per_run_and_formulas_a_row_per_neuron(simulated, found):
    strict = ncd.dissect(simulated.acts, simulated.concepts, threshold=5, permutations=0)
    early, late = rows_of(ncd.track({"early": strict, "late": found}, allow="settings"))[3:5]
    assert early == ["early", "0", "-", "-", "-", "0.00"]
    assert [late[1], late[3], late[5]] == [str(len(found.detectors)), "2", "1.00"]
    table = ncd.explain(simulated.acts, simulated.concepts, top=0.3, length=1, permutations=0)
    best = table.loc[table["iou"].idxmax()]
    assert rows_of(table)[3][:3] == [best["layer"], str(best["unit"]), best["formula"]]


def test_many_answers_print_a_few_sentences_and_say_where_the_rest_is(dissected, compared):
    table = ncd.answers(dissected, comparison=compared)
    table["lost_answer"] = [f"Yes. Sentence {index}." for index in range(40)]
    assert repr(table).count("Sentence") == 3
    assert "`lost_answer` has the others" in repr(table)
    assert table._repr_html_().count(">Yes<") == 40
    assert "Sentence" not in table._repr_html_()


def test_a_note_is_said_once_for_all_layers_and_families():
    labels = np.arange(40) % 4
    noise = np.random.default_rng(0).random((12, 40, 3))
    acts = ncd.from_arrays({LAYER.format(i): each for i, each in enumerate(noise)}, labels)
    traits = ncd.Concepts.from_sets({f"f{i}:t": [0, 1] for i in range(6)}, range(4))
    notes = ncd.dissect(acts, traits, null="classes", fdr=0.05).notes
    assert sum("too small for significance" in note for note in notes) == 1
    (missed,) = (note for note in notes if "No threshold reaches" in note)
    assert "and 9 more" in missed


def test_names_stay_text_in_every_result():
    flag = np.arange(60) % 2 == 0
    acts = ncd.from_arrays({AWKWARD: 1.0 * flag[:, None]}, groups={AWKWARD: flag})
    found = ncd.dissect(acts, [AWKWARD], permutations=0)
    for result in (
        found,
        found.detectors,
        ncd.compare(found, acts, AWKWARD),
        ncd.correlate({"a": 1}, pd.Series({"a": 1}, name=AWKWARD)),
        ncd.track({AWKWARD: found}),
        ncd.explain(acts, [AWKWARD], permutations=0),
        ncd.probe(acts, [AWKWARD]),
        ncd.Annotations({AWKWARD: flag}),
        ncd.Concepts.from_sets({AWKWARD: [AWKWARD]}, [AWKWARD, "b"]),
        ncd.Provenance(model=AWKWARD, groups=(AWKWARD,), grid=(2, 3)),
    ):
        text, page = repr(result), result._repr_html_()
        assert "<b>$x$\\x1b[2J" in text
        assert "&lt;b&gt;$x$" in page
        assert "mathjax_ignore" in page
        assert "\x1b" not in text + page
        assert "<b>" not in page


def test_a_simulation_and_a_table_of_many_classes_print_briefly():
    made = ncd.testing.simulate(classes=1000, samples=5000, units=12)
    assert ["planted", "12", "detectors"] in rows_of(made)
    assert max(map(len, repr(made.concepts).splitlines())) <= 100
    assert made.concepts._repr_html_().count("<tr>") == 51


@pytest.mark.parametrize(
    ("names", "short"),
    [
        (["features.0.relu", "features.1.relu"], ["features.0.relu", "features.1.relu"]),
        ([LAYER.format(3)], ["intermediate_act_fn"]),
        ([LAYER.format(3), "head"], [LAYER.format(3), "head"]),
        ([LAYER.format(3), LAYER.format(13)], ["3", "13"]),
    ],
)
def test_layer_names_lose_only_what_all_share(names, short):
    assert list(short_layers(names)[0].values()) == short


def test_columns_line_up_under_accents_and_wide_letters():
    lines = Table(["a", "b"], [["ɑ̃", "1"], ["猫", "2"]]).as_text().splitlines()
    assert lines == ["a   b", "ɑ̃   1", "猫  2"]


def test_tab_completion_shows_only_public_names(found):
    annotations = ncd.Annotations({"a": [0, 1]})
    documented = {"concepts", "families", "keys", "names", "on", "read", "to_frame", "values"}
    assert public(annotations) == documented
    assert not public(found.provenance) & {"differences", "from_stored"}
    fields = "concepts evidence extreme_samples plugins profile provenance scores settings"
    members = "detectors embed fingerprint layers notes report representation_vectors save summary"
    assert public(found) == {*fields.split(), *members.split(), "threshold_curve"}
    for module in (ncd.tables, ncd.plugins, ncd.testing):
        assert public(module) == set(module.__all__)
