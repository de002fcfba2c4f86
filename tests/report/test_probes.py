import re

import numpy as np
import pytest

import ncd
from tests.report.reading import text


@pytest.fixture(scope="module")
def spread():
    """A concept that 60 neurons share, without any detector; and one of two speakers."""
    random = np.random.default_rng(0)
    groups = {"<b>spread": random.random(900) < 0.5, "speaker": np.arange(900) // 450}
    groups |= {"nothing": random.random(900) < 0.5, "loud": np.arange(900) // 90 == 3}
    values = random.normal(size=(900, 60)) + 0.25 * groups["<b>spread"][:, None]
    return ncd.from_arrays({"x": values}, groups=groups, items=np.arange(900) // 90)


def test_the_report_tells_an_encoded_concept_without_detectors(spread, tmp_path):
    names = ["<b>spread", "nothing", "loud"]
    found, probes = ncd.dissect(spread, names), ncd.probe(spread, names)
    found.report(tmp_path / "r.html", probes=probes)
    page = (tmp_path / "r.html").read_text()
    assert "<b>spread" not in page
    for row in (
        "<b>spread Yes, below the threshold .* Yes, in 1 layer",
        "loud .* Cannot tell The data have too few",
    ):
        assert re.search(row, text(page, "answers"))
    assert f"AUROC {probes.summary('concept')['score'][0]:.2f}" in text(page, "probes")
    assert page.count('id="figure-probe_') == 2
    assert "Ridge probes" in text(page, "methods")


def test_probes_of_other_concepts_or_features_are_refused(spread, tmp_path):
    found = ncd.dissect(spread, ["nothing"])
    for acts, names, cause in (
        (spread, ["<b>spread"], "which this dissection lacks"),
        (spread.project({"x": np.eye(60)[:, :2]}), ["nothing"], "other bases"),
    ):
        with pytest.raises(ncd.NcdError, match=cause):
            found.report(tmp_path / "r.html", probes=ncd.probe(acts, names, sizes=[]))


def test_the_verdict_calls_layers_as_the_rest_of_the_page_does(write, undrawn):
    flag, noise = np.arange(200) % 2 == 0, np.random.default_rng(0).normal(size=(3, 200, 4))
    noise[0] += 4 * flag[:, None]
    layers = ["model.encoder.0.mlp", "model.encoder.1.mlp", "model.decoder.0.mlp"]
    acts = ncd.from_arrays(dict(zip(layers, noise, strict=True)), groups={"flag": flag})
    found = ncd.dissect(acts, ["flag"], layers="*.encoder.*", permutations=99)
    page = write(found, probes=ncd.probe(acts, ["flag"], sizes=[]))
    assert "In layer encoder.0." in text(page, "answers")
    assert "beat chance in layer encoder.0." in page
