import base64
import io
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import ncd
from ncd.report import content, explorer, samples
from tests.report.reading import data, text, verdict

pytestmark = pytest.mark.usefixtures("undrawn")


def simulated(options=None, **simulation):
    made = ncd.testing.simulate(**{"samples": 400, "units": 24, "classes": 16} | simulation)
    return ncd.dissect(made.acts, made.concepts, **options or {})


def test_planted_detectors_beat_chance(write):
    found = simulated(layers=2, classes=40)
    opening = verdict(write(found))
    assert opening.startswith(
        "Neurons follow the concepts more closely than chance would give. Of 48 neurons in 2 layers"
    )
    assert f"get {found.summary()['chance'].sum():.1f} detectors" in opening


@pytest.mark.parametrize(
    ("p_values", "said"),
    [
        ([0.02, 0.5, 0.9], "No clear evidence.* in none. Without the correction, 1 would pass"),
        ([0.5, 0.01, 0.03], "would give, in 1 of 3 tests.* beat chance in layer layer1\\."),
    ],
)
def test_the_verdict_corrects_for_the_number_of_tests(write, p_values, said):
    found = simulated(layers=3)
    found.evidence["p_value"][:, 0] = p_values
    found.evidence["p_adjusted"][:, 0] = np.minimum(3 * np.array(p_values), 1)
    assert re.search(said, verdict(write(found)))


@pytest.mark.parametrize(
    ("options", "simulation", "said"),
    [
        ({"by": "group"}, {"classes": 3, "concepts": 1, "groups": 2}, "cannot tell.*too small"),
        ({"permutations": 9}, {"layers": 3}, "cannot tell.*again with permutations=999"),
        ({"permutations": 0}, {}, "not tested against chance"),
        ({"threshold": 1}, {}, "^Neurons beat chance, but none reaches the threshold"),
        (
            {"fdr": 0.01, "null": "classes"},
            {"classes": 4, "concepts": 1},
            "^No detectors were found",
        ),
    ],
)
def test_the_verdict_says_what_could_not_be_shown(write, options, simulation, said):
    opening = verdict(write(simulated(options, **simulation)))
    assert re.search(said, opening)
    assert "Neurons follow" not in opening


def test_each_concept_has_its_p(write):
    found = simulated(classes=40)
    page, row = write(found), found.summary("concept").iloc[1]
    numbers = f"{row['chance']:.1f} {row['p_value']:.3f} {row['p_adjusted']:.3f}"
    assert f"concept1 layer0 4 {numbers}" in text(page, "chance")


def test_methods_follow_the_settings(write):
    usual = text(write(simulated({"threshold": 0.3, "permutations": 99, "seed": 7})), "methods")
    for phrase in ("class medians", "exceeded 0.3.", "(99 random draws, seed 7)", "highest"):
        assert phrase in usual
    assert "corrected" not in usual
    options = {
        "fdr": 0.2,
        "method": "auroc",
        "scale": "quantile",
        "min_count": 6,
        "null": "classes",
    }
    other = simulated(options, classes=7, concepts=1, rare_classes=1, layers=2)
    said = text(write(other), "methods")
    for phrase in ("AUROC", "at most 20%", "1 class with fewer than 6", "Westfall"):
        assert phrase in said
    assert f"all {other.evidence['tables'].item()} distinct arrangements" in said
    assert "medians" not in said
    assert "0.25" not in said
    assert "quantile" not in said
    assert "0.999 quantiles" in text(write(simulated({"scale": "quantile"})), "methods")
    few = text(write(simulated(classes=3, concepts=1, signed=True)), "methods")
    for phrase in ("Pearson", "labels of each item out to another", "chosen by ncd by, method"):
        assert phrase in few


def test_what_was_left_out_is_named(write, found):
    said = text(write(found), "left-out")
    assert "fewer than 5 samples: 'rare'" in said
    assert "always 0: 2" in said
    assert "For size" not in said


def test_limits_keep_the_best_of_each_concept_and_are_admitted(write, found, acts, monkeypatch):
    monkeypatch.setattr(explorer, "MOST_ROWS", 20)
    monkeypatch.setattr(explorer, "MOST_MEDIANS", 50)
    monkeypatch.setattr(explorer, "MOST_SAMPLED", 7)
    monkeypatch.setattr(samples, "MOST_SHOWN", 8)
    calls = []
    page = write(found, acts=acts, show=lambda item, _: calls.append(item))
    said, held = text(page, "left-out"), data(page)
    assert f"lists 20 of {len(found.detectors)} detectors" in said
    for what, number in (("profiles", 5), ("Top samples", 7), ("texts", 1)):
        assert f"{what} are included for {number} of" in said
    assert (len(held["medians"]), len(held["top"]["neurons"]), len(calls)) == (5, 7, 8)
    best = found.detectors.groupby(["layer", "concept", "sign"])["score"].agg(
        lambda scores: max(scores, key=abs)
    )
    assert set(best.round(4)) <= set(held["columns"]["score"])


@pytest.mark.filterwarnings("ignore::ncd.NcdWarning")
def test_further_results(write):
    import torch

    made = ncd.testing.simulate(samples=240, units=12, planted=6, groups=5)
    inputs, labels = torch.tensor(made.acts["layer0"].values), torch.tensor(made.acts.codes).long()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(12, 12))
    batches = [(inputs, labels, {"who": made.acts.column("group")})]
    acts = ncd.record(model, batches, "0", classes=made.acts.classes, groups=["who"])
    found = ncd.dissect(acts, made.concepts, min_count=2)
    compared = ncd.compare(found, acts, by="who")
    ablation = ncd.ablate(model, batches, found, draws=3, modes="mean")
    related = ncd.correlate(compared, dict(enumerate([1, 4, 2, 8, 5])))
    page = write(
        found,
        comparison=compared,
        order=[4, 3, 2, 1, 0],
        ablation=ablation,
        correlations=related,
        confirmation=ncd.confirm(found, acts, allow="overlap").iloc[::-1],
        controls=ncd.shuffled_control(found, acts, repeats=4),
    )
    assert "confirm 6 of 6 detectors" in verdict(page)
    assert data(page)["columns"]["held_out_score"] == data(page)["columns"]["score"]
    last = compared.sel(group=4).squeeze()
    row = f"{last['samples']:d} 1.00 1.00 {last['anps_global']:.2f} 3 "
    assert row in text(page, "groups")
    worst = ablation.loc[ablation["damage_on"].idxmax()]
    row = f"{worst['concept']} mean {worst['detectors']} {100 * worst['damage_on']:.1f}"
    assert row in text(page, "ablation")
    assert "cannot tell" in text(page, "ablation")
    assert "Cannot tell The test had 3 random concepts" in text(page, "answers")
    assert f"{related['pearson'].abs().max():.2f}" in text(page, "ratings")
    drawn = "of 3 random concepts, as many per layer, on those concepts' own sides (seed 0)"
    for phrase in ("set to their mean,", drawn, "(4 repeats", "5 groups", "(2024)"):
        assert phrase in text(page, "methods")
    fewer = ablation.assign(draws=[2] + [3] * (len(ablation) - 1))
    assert "of 2 to 3 random concepts," in text(write(found, ablation=fewer), "methods")
    assert "healthy" not in text(page, "methods")
    assert "explicitly allowed: overlap" in text(page, "left-out")


@pytest.mark.filterwarnings("ignore::ncd.NcdWarning")
def test_mistakes_are_refused_before_the_work(tmp_path, found, acts):
    def never(*_):
        raise AssertionError("the work began")

    path = tmp_path / "mine.html"
    path.write_text("mine")
    other = ncd.dissect(acts, found.concepts, threshold=0.6, permutations=0)
    compared, rated = ncd.compare(other, acts, "speaker"), {f"<s>{i}": i for i in range(5)}
    for target, options, message in [
        (path, {}, "exists"),
        (tmp_path / "no" / "r.html", {}, "there is no folder"),
        (tmp_path / "r.html", {"acts": None}, "needs `acts`"),
        (tmp_path / "r.html", {"ablation": found.detectors}, "ncd.ablate"),
        (tmp_path / "r.html", {"stability": ncd.stability(other, acts)}, "does not match"),
        (tmp_path / "r.html", {"comparison": compared}, "does not match"),
        (tmp_path / "r.html", {"correlations": ncd.correlate(compared, rated)}, "does not match"),
        (tmp_path / "r.html", {"controls": ncd.shuffled_control(other, acts)}, "does not match"),
    ]:
        with pytest.raises(ncd.NcdError, match=message):
            found.report(target, **{"acts": acts, "show": never} | options)
    with pytest.raises(ncd.NcdError, match=r"gave a ndarray of shape \(64,\)"):
        found.report(path, overwrite=True, acts=acts, show=lambda *_: np.zeros(64))
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "mine"


@pytest.mark.parametrize("form", ["bytes", "floats", "standardised", "tensor", "pil", "grey"])
def test_images_in_every_form_give_the_same_pixels(form):
    import torch

    pixels = np.random.default_rng(0).integers(256, size=(6, 4, 3), dtype=np.uint8)
    pixels[0, :2] = [[0], [255]]
    if form == "grey":
        pixels[:] = pixels[..., :1]
    given = {
        "bytes": pixels,
        "floats": pixels / 255,
        "standardised": (pixels - 100.0) / 30,
        "tensor": torch.tensor(pixels / 255, requires_grad=True).permute(2, 0, 1),
        "pil": Image.fromarray(pixels),
        "grey": pixels[..., 0].astype(int),
    }[form]
    source = content.content_of(lambda *_: given, 0, -1)["image"]
    image = Image.open(io.BytesIO(base64.b64decode(source.split(",")[1])))
    np.testing.assert_array_equal(image.convert("RGB"), pixels)


def test_a_report_needs_no_backend_and_no_torch(tmp_path):
    script = """
import sys, ncd
made = ncd.testing.simulate(samples=100, units=12)
found = ncd.dissect(made.acts, made.concepts, permutations=9)
assert "matplotlib" not in sys.modules
import matplotlib
matplotlib.rcParams.update({"backend": "module://absent", "text.usetex": True})
before = dict(matplotlib.rcParams)
found.report(sys.argv[1], acts=made.acts)
assert dict(matplotlib.rcParams) == before
assert not {"torch", "matplotlib.pyplot"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "r.html"], check=True)
    assert (tmp_path / "r.html").read_text(encoding="utf-8").count("data:image/svg+xml") == 3


@pytest.mark.parametrize("checked", [False, True])
def test_the_page_says_when_rows_were_not_checked(write, tmp_path, checked):
    import torch

    made = ncd.testing.simulate(layers=1, samples=400, units=24, classes=16)
    batch = made.acts[made.acts.layers[0]].values, made.acts.column("label")
    acts = ncd.record(torch.nn.Sequential(torch.nn.Identity()), [batch], "0", check_rows=checked)
    ncd.dissect(acts, made.concepts).save(tmp_path / "found.ncd")
    found = ncd.load(tmp_path / "found.ncd")
    assert found.provenance.check_rows is checked
    page = write(found)
    assert ("The rows were not checked" in text(page, "answers")) != checked
    assert ("checks of the rows turned off" in text(page, "methods")) != checked
    assert f"rows checked {'yes' if checked else 'no'}" in text(page, "methods")
