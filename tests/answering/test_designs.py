"""A yes survives all that was recorded, and a plain effect gets no "No evidence"."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import ncd

pytestmark = pytest.mark.filterwarnings("ignore::ncd.NcdWarning")
RUNS, ALLOWED = 8, 2


def sites(random, count=6, lean=0.25):
    site = np.arange(600) % count
    concept = random.random(600) < 0.5 + lean * (-1) ** site
    noise = random.normal(size=(600, 24)) + random.normal(size=(count, 24))[site]
    return noise, concept, {"groups": {"site": site}}


def patients_in_hospitals(random):
    patient = np.arange(60).repeat(8)
    hospital = patient % 4
    concept = (random.random(60) < np.array([0.2, 0.4, 0.6, 0.8])[np.arange(60) % 4])[patient]
    noise = random.normal(size=(480, 24)) + random.normal(size=(60, 24))[patient]
    noise += random.normal(size=(4, 24))[hospital]
    return noise, concept, {"groups": {"patient": patient, "hospital": hospital}}


def stray_label(random):
    speaker = np.arange(16).repeat(30)
    concept = (speaker % 2 == 1) ^ (np.arange(480) == 0)
    noise = random.normal(size=(480, 24)) + random.normal(size=(16, 24))[speaker]
    return noise, concept, {"groups": {"speaker": speaker}}


def crossed(random):
    subject, stimulus = np.divmod(np.arange(600), 30)
    noise = random.normal(size=(600, 24)) + random.normal(size=(20, 24))[subject]
    noise += random.normal(size=(30, 24))[stimulus]
    return noise, stimulus % 2 == 0, {"groups": {"subject": subject, "stimulus": stimulus}}


def bit_per_word(random):
    shares = 1 / np.arange(1, 501)
    word, (items, positions) = (
        random.choice(500, 800, p=shares / shares.sum()),
        np.divmod(np.arange(800), 8),
    )
    where = {"groups": {"word": word}, "items": items, "positions": positions}
    return random.normal(size=(500, 24))[word], (random.random(500) < 0.5)[word], where


def series(random):
    drift = lfilter([0.3], [1, -0.95], random.normal(size=(1700, 25)), axis=0)[200:]
    return drift[:, 1:], drift[:, 0] > 0, {}


def copies(random, width=24, least=-np.inf):
    source = random.permutation(np.arange(120).repeat(3))
    noise = random.normal(size=(120, width))
    return (noise * (noise > least))[source], (random.random(120) < 0.5)[source], {}


def age(random):
    years = random.uniform(20, 80, 400)
    noise = random.normal(size=(400, 24)) + 3 * np.tanh((years[:, None] - 50) / 15)
    return noise, years + random.normal(0, 12, 400) > 50, {"groups": {"age": years}}


def ages_of_patients(random, spelled=np.asarray):
    years, patient = random.integers(18, 90, 60), np.arange(60).repeat(6)
    noise = random.normal(size=(60, 24)) + (years[:, None] - 50) / 8 * (np.arange(24) > 12)
    concept = years + random.normal(0, 15, 60) > 50
    groups = {"patient": patient, "when": spelled(years)[patient]}
    return noise[patient] + random.normal(size=(360, 24)), concept[patient], {"groups": groups}


def mice_numbered_by_condition(random):
    mouse = np.arange(20).repeat(15)
    noise = random.normal(size=(300, 24)) + random.normal(size=(20, 24))[mouse]
    return noise, mouse >= 10, {"groups": {"mouse": mouse + np.where(mouse < 10, 101, 191)}}


def noisier_side(random):
    concept = random.permutation(np.arange(600) < 30)
    return random.normal(size=(600, 100)) * np.where(concept, 4, 1)[:, None], concept, {}


def shorter_items(random):
    items = np.arange(24).repeat(np.repeat([3, 40], 12))
    return random.normal(size=(len(items), 200)), items < 12, {"items": items}


KINDS = {each.__name__: each for each in (sites, patients_in_hospitals, stray_label, crossed)}
KINDS |= {each.__name__: each for each in (bit_per_word, series, copies, age)}
KINDS |= {each.__name__: each for each in (noisier_side, shorter_items)}
KINDS |= {each.__name__: each for each in (ages_of_patients, mice_numbered_by_condition)}
KINDS["dates"] = lambda random: ages_of_patients(random, lambda days: days.astype("datetime64[D]"))
KINDS["many sites"] = lambda random: sites(random, 20, 0.15)
KINDS["sparse copies"] = lambda random: copies(random, 300, 2.1)


def recorded(values, concept, where):
    return ncd.from_arrays(
        {"x": values}, **where | {"groups": where.get("groups", {}) | {"c": concept}}
    )


def verdicts(kind, seed, effect):
    values, concept, where = KINDS[kind](np.random.default_rng(seed))
    values[:, 0] += effect * concept
    acts = recorded(values, concept, where)
    found, probes = ncd.dissect(acts, ["c"], permutations=199), ncd.probe(acts, ["c"], sizes=[1])
    return ncd.answers(found, probes=probes).loc["c", ["detected", "encoded"]] == "yes"


@pytest.mark.parametrize("kind", KINDS)
def test_noise_is_no_finding_and_an_effect_is_one(kind):
    assert sum(verdicts(kind, seed, 0) for seed in range(RUNS)).max() <= ALLOWED
    assert verdicts(kind, 0, 6).all()


def detected(values, concept, **options):
    found = ncd.dissect(recorded(values, concept, {}), ["c"], **options)
    return ncd.answers(found)["detected_answer"].item()


def test_a_rare_concept_is_found_below_the_threshold():
    random = np.random.default_rng(0)
    values, rare = random.normal(size=(10_000, 16)), np.arange(10_000) % 200 == 0
    values[:, 7] += 3 * rare
    auroc = (values[rare, 7, None] > values[~rare, 7]).mean()
    said = (
        f"No neuron reaches the papers' threshold; the best is unit 7, with an AUROC of {auroc:.2f}"
    )
    assert said in detected(values, rare)


def test_under_within_the_best_neuron_is_given_by_its_partial_correlation():
    random = np.random.default_rng(0)
    labels, noise = random.integers(2, size=2000), random.normal(size=(2000, 9))
    concept = noise[:, 8] + 3 * labels
    values = noise[:, :8] + np.outer(0.2 * concept + 3 * labels, np.arange(8) == 2)
    acts = ncd.from_arrays({"x": values}, labels, groups={"c": concept})
    both = pd.DataFrame({"neuron": values[:, 2], "c": concept})
    r = (both - both.groupby(labels).transform("mean")).corr().iloc[0, 1]
    said = ncd.answers(ncd.dissect(acts, ["c"], within="label"))["detected_answer"].item()
    assert f"unit 2, with an r of {r:.2f} within label" in said


@pytest.mark.parametrize("outliers", [1, 40])
def test_a_neurons_outliers_do_not_hide_what_it_follows(outliers):
    random = np.random.default_rng(0)
    values, concept = random.normal(size=(2000, 16)), random.random(2000) < 0.5
    values[:, 3] += 3 * concept
    values[:outliers, 3] = 1e4
    assert "the best is unit 3" in detected(values, concept)


@pytest.mark.parametrize("samples", [400, 40_000])
@pytest.mark.parametrize(
    "respond", [lambda a, b: (a + 1.2 * b).clip(0), lambda a, b: b * (a > 0.5)]
)
def test_traits_are_found_whatever_the_medians_and_the_number_of_samples(samples, respond):
    trait, labels = ncd.Concepts.from_sets({"t": range(10)}, range(20)), np.arange(samples) % 20
    values = np.random.default_rng(0).normal(size=(samples, 16))
    values[:, :4] = respond(values[:, :4], (labels < 10)[:, None])
    found = ncd.dissect(ncd.from_arrays({"x": values.clip(0)}, labels), trait)
    assert ncd.answers(found)["detected"].item() == "yes"


def test_detectors_need_not_respond_alike_to_all_classes_of_their_trait():
    labels, has = np.arange(2400) % 12, np.arange(12) < 3
    trait, found = ncd.Concepts(range(12), ["c"], has[:, None]), 0
    for random in map(np.random.default_rng, range(RUNS)):
        means = random.normal(-1, 1.5, (12, 64))
        means[:, :8] += 3 * has[:, None]
        values = (means[labels] + random.normal(size=(2400, 64))).clip(0)
        summary = ncd.dissect(ncd.from_arrays({"x": values}, labels), trait).summary()
        found += summary["p_value"].item() <= 0.05
    assert found == RUNS


@pytest.mark.parametrize(("name", "verdict"), [("site", "cannot tell"), ("diagnosis", "yes")])
def test_a_site_for_each_class_is_not_the_label_again(name, verdict):
    labels, trait = np.arange(200) % 2, ncd.Concepts(range(2), ["ill"], [[0], [1]])
    values = np.random.default_rng(0).normal(size=(200, 8)) + 2 * labels[:, None]
    found = ncd.dissect(ncd.from_arrays({"x": values}, labels, groups={name: labels}), trait)
    assert ncd.answers(found)["detected"].item() == verdict


def test_sparse_neurons_that_fire_on_some_of_ten_samples_are_found():
    rare, values = np.arange(2000) % 200 == 0, np.random.default_rng(0).normal(size=(2000, 128))
    values[:, :5] += 2.5 * rare[:, None]
    found = ncd.dissect(recorded((values - 2.5).clip(0), rare, {}), ["c"])
    assert found.summary()["p_value"].item() <= 0.01


def test_sparse_neurons_of_single_speakers_are_not_listed_beside_true_detectors():
    speaker, false = np.arange(30).repeat(50), 0
    for random in map(np.random.default_rng, range(4)):
        values = (random.normal(size=(1500, 128)) + random.normal(size=(30, 128))[speaker]) / 2**0.5
        values[:, :5] += 6 * (speaker % 2)[:, None]
        acts = recorded((values - 2).clip(0), speaker % 2 == 1, {"groups": {"speaker": speaker}})
        units = set(ncd.dissect(acts, ["c"], threshold=0).detectors["unit"])
        assert units >= set(range(5))
        false += len(units) - 5
    assert false <= 3


def test_a_concept_that_only_goes_with_another_says_so():
    random = np.random.default_rng(0)
    real = random.random(1000) < 0.5
    groups = {"real": real, "echo": real ^ (random.random(1000) < 0.25)}
    values = random.normal(size=(1000, 16)) + 3 * real[:, None] * (np.arange(16) < 4)
    found = ncd.dissect(ncd.from_arrays({"x": values}, groups=groups), list(groups))
    said = ncd.answers(found)["detected_answer"]
    assert "goes with real" in said["echo"]
    assert "goes with" not in said["real"]


def test_an_exempt_group_is_ignored_and_the_result_keeps_that(tmp_path):
    acts = recorded(*sites(np.random.default_rng(0)))
    assert ncd.dissect(acts, ["c"]).detectors.empty
    ncd.dissect(acts, ["c"], exempt="site").save(tmp_path / "found")
    found = ncd.load(tmp_path / "found")
    assert len(found.detectors)
    assert found.settings["exempt"] == ["site"]
    assert "As asked, it ignored 'site'." in repr(ncd.answers(found))
    with pytest.raises(ncd.NcdError, match="Did you mean 'site'"):
        ncd.dissect(acts, ["c"], exempt="sight")


def test_answers_say_if_only_one_result_held_the_label_fixed():
    values, concept, _ = sites(np.random.default_rng(0))
    acts = ncd.from_arrays({"x": values}, np.arange(600) % 2, groups={"c": concept})
    table = ncd.answers(ncd.dissect(acts, ["c"], within="label"), probes=ncd.probe(acts, ["c"]))
    assert "They answer different questions." in " ".join(table.attrs["notes"])


def test_explain_does_not_certify_meaningless_traits():
    made = ncd.testing.simulate(samples=1600, classes=20, planted=0, class_effect=1, units=60)
    p_values = pd.Series(ncd.explain(made.acts, made.concepts, top=0.1)["p_value"])
    assert (p_values <= 0.05).mean() < 0.15
