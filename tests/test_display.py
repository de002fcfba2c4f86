"""Results in a terminal, in a notebook, and under tab completion."""

import re

import numpy as np
import pytest

import ncd
from ncd.analysis.display import short_layers
from ncd.core.display import Table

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
    for result in (
        ncd.dissect(acts, [AWKWARD], permutations=0),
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
