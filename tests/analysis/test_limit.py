"""The contrast that `compare` gives, its limit, and the verdict that rests on them."""

import numpy as np
import pytest
from scipy import stats

import ncd
from ncd.stats import constants
from ncd.stats.contrasts import CellContrasts, Nesting
from ncd.stats.prediction import Contrasts, Prediction
from ncd.stats.significance import benjamini_hochberg

pytestmark = pytest.mark.filterwarnings("ignore::ncd.NcdWarning")
rng = np.random.default_rng
PHONES = [f"c{index}" for index in range(12)]
MATRIX = ncd.testing.simulate(classes=12, concepts=3).concepts.matrix
TRAITS = ncd.Concepts(PHONES, ["voiced", "nasal", "round"], MATRIX)


def speakers(random, count, *, first=0, each=6, spread=0.1, ill=0, damage=None, **columns):
    """Neurons 0, 3, 6 and 9 detect voicing. Each column is a function of the speaker's number."""
    speaker, labels = np.arange(count).repeat(12 * each), np.tile(np.arange(12).repeat(each), count)
    signal = np.zeros((len(labels), 16))
    signal[:, :12] = MATRIX[labels][:, np.arange(12) % 3]
    if ill:
        signal[speaker < ill, 0:12:3] = damage(signal[speaker < ill, 0:12:3])
    gains = (1 + spread * random.normal(size=(count, 3)))[speaker][:, np.arange(16) % 3]
    values = (6 * signal * gains + random.normal(size=signal.shape)).clip(0)
    columns = {"speaker": lambda number: number + first} | columns
    groups = {name: of(speaker) for name, of in columns.items() if of}
    return ncd.from_arrays({"l": values}, labels, classes=PHONES, groups=groups)


def flagged(random, count, size, rate=0.5, *, gains=None, strength=3, width=4, frames=1):
    """Speakers with an annotation, whose items are runs of frames that share their noise."""
    speaker, items = np.arange(count).repeat(size * frames), np.arange(count * size).repeat(frames)
    flag = items % size < round(rate * size)
    gains = np.ones(count) if gains is None else gains
    values = random.normal(size=(count * size, width))[items]
    values += 0.2 * random.normal(size=values.shape) + (strength * gains[speaker] * flag)[:, None]
    where = {"items": items, "positions": np.arange(len(items)) % frames} if frames > 1 else {}
    return ncd.from_arrays({"l": values}, groups={"flag": flag, "speaker": speaker}, **where)


def judged(reference, acts, by="speaker", concepts=TRAITS, **options):
    found = ncd.dissect(reference, concepts, permutations=199)
    result = ncd.compare(found, acts, by, reference=reference, **{"draws": 0} | options)
    return ncd.answers(found, comparison=result), result, found


def half(signal):
    return signal / 2


def sex(speaker):
    return np.where(speaker % 2, "M", "F")


def test_the_contrast_of_a_trait_equals_plain_numpy_and_ignores_the_mix_of_classes():
    random = rng(0)
    reference, acts = speakers(random, 10), speakers(random, 3, first=100, ill=1, damage=half)
    acts = acts.select(random.random(len(acts)) < (1 + acts.codes) / 12)
    _, result, found = judged(reference, acts)
    units = found.detectors.query("concept == 'voiced' and sign == 1")["unit"].to_numpy()
    ours, theirs = (each["l"].values[:, units] for each in (reference, acts))
    ours, theirs = ((each / ours.max(axis=0)).mean(axis=1) for each in (ours, theirs))
    means = np.array([ours[reference.codes == each].mean() for each in range(12)])
    for group in range(100, 103):
        own = acts.column("speaker") == group
        weights = MATRIX[acts.codes[own], 0] - MATRIX[acts.codes[own], 0].mean()
        expected = weights @ theirs[own] / (weights @ means[acts.codes[own]])
        assert result["contrast"].sel(group=group, concept="voiced", sign=1) == pytest.approx(
            expected
        )


def test_the_contrast_of_an_annotation_is_a_ratio_of_slopes_within_levels():
    def made(random, slope):
        level, size = np.arange(600) % 2, random.normal(size=600)
        size += 3 * level + 1e4
        values = random.normal(size=(600, 1)) - (slope * (size - 1e4) + 9 * level)[:, None]
        size[:30] = np.nan
        return ncd.from_arrays({"l": values}, groups={"level": level, "size": size})

    def slope(acts):
        design = np.column_stack([acts.column("size"), acts.column("level"), np.ones(600)])
        return np.linalg.lstsq(design[30:], acts["l"].values[30:, 0])[0][0]

    reference, acts = made(rng(0), 2), made(rng(1), 1)
    found = ncd.dissect(reference, ["size"], within="level", permutations=19)
    result = ncd.compare(found, acts, reference=reference, draws=0)
    assert result["contrast"].sel(sign=-1).item() == pytest.approx(slope(acts) / slope(reference))


def test_the_sampling_variance_of_two_sides_is_welchs():
    values, readout = 1.0 * (np.arange(30) < 8), rng(0).normal(size=30)
    nothing = np.zeros(30, int)
    cell = CellContrasts(Nesting.of(nothing, nothing, np.arange(30)), 1, values, readout, values)
    welch = readout[:8].var(ddof=1) / 8 + readout[8:].var(ddof=1) / 22
    for variance in (cell.sandwiches.max(), cell.implied(cell.noise()).item()):
        assert variance / cell.expected.item() ** 2 == pytest.approx(welch)


def test_with_normal_tails_and_no_sampling_error_it_is_crawford_and_howells_test(monkeypatch):
    monkeypatch.setattr(constants, "TAILS", ((1e9, 1),))
    healthy, patients = rng(0).normal(1, 0.1, 10), np.array([0.9, 0.7, 0.4])
    controls, groups = (Contrasts(a, 0 * a + 1e-10, 0 * a + 1) for a in (healthy, patients))
    t = (patients - healthy.mean()) / (healthy.std(ddof=1) * np.sqrt(1 + 1 / 10))
    found = Prediction.from_controls(controls).p_values(groups, 1, np.zeros(3), 1e9)
    np.testing.assert_allclose(found, stats.t.cdf(t, 9), rtol=0.01)


def test_controls_with_heavy_tails_widen_the_limit():
    places, patient = (np.arange(200) + 0.5) / 200, Contrasts(*np.array([[0.5], [1e-6], [1]]))
    light, heavy = (
        Prediction.from_controls(Contrasts(1 + 0.1 * a / a.std(), 0 * a + 1e-6, 0 * a + 1))
        for a in (stats.norm.ppf(places), stats.t.ppf(places, 3))
    )
    light, heavy = (each.p_values(patient, 1, np.zeros(1), 1e9).item() for each in (light, heavy))
    assert heavy > 5 * light


def test_the_false_discovery_rate_equals_scipys():
    p = rng(0).random(40) ** 3
    found = benjamini_hochberg(np.insert(p, 3, np.nan))
    np.testing.assert_allclose(found, np.insert(stats.false_discovery_control(p), 3, np.nan))


@pytest.mark.parametrize("controls", [10, 24])
@pytest.mark.parametrize("damage", [np.zeros_like, np.ones_like])
def test_total_loss_is_found_with_few_controls_also_if_detectors_fire_for_all(controls, damage):
    for random in map(rng, range(3)):
        reference = speakers(random, controls)
        table = judged(reference, speakers(random, 12, first=100, ill=3, damage=damage))[0]
        assert table["lost_groups"]["voiced"] == [100, 101, 102]
    assert f"reference's {controls} values of 'speaker'" in table["lost_answer"]["voiced"]


def test_most_patients_who_lose_half_the_response_are_found():
    named = []
    for random in map(rng, range(5)):
        reference = speakers(random, 40)
        table = judged(reference, speakers(random, 40, first=100, ill=10, damage=half))[0]
        named += table["lost_groups"]["voiced"]
    assert sum(each < 110 for each in named) >= 38
    assert sum(each >= 110 for each in named) <= 2


@pytest.mark.parametrize("frames", [1, 8])
def test_healthy_speakers_with_five_items_of_the_concept_are_not_named(frames):
    named = 0
    for random in map(rng, range(8)):
        reference = flagged(random, 20, 60, strength=1.5, frames=frames)
        acts = flagged(random, 30, 60, 5 / 60, strength=1.5, frames=frames)
        named += judged(reference, acts, concepts=["flag"])[0]["lost"].item() == "yes"
    assert named <= 1


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"speaker": None}, {}),
        ({"speaker": None}, {"stand_ins": "item"}),
        ({}, {"stand_ins": "item"}),
        ({"speaker": None, "site": lambda speaker: speaker % 6}, {}),
    ],
)
def test_healthy_speakers_are_not_named_whatever_the_reference_records(columns, options):
    for random in map(rng, range(3)):
        reference = speakers(random, 24, each=20, spread=0.15, **columns)
        patients = speakers(
            random, 12, first=100, each=20, spread=0.15, ill=2, damage=np.zeros_like
        )
        table, result, _ = judged(reference, patients, **options)
        assert table["lost_groups"].to_dict() == {"voiced": [100, 101], "nasal": [], "round": []}
    for said in (table["lost_answer"]["voiced"], " ".join(repr(result).split())):
        assert ("assumed spread" in said) == bool(columns)


def test_a_few_controls_whose_numbers_the_patients_share_are_no_population():
    for count in (3, 8):
        reference = speakers(rng(0), count, each=60, spread=0.2)
        table, result, _ = judged(reference, speakers(rng(1), 8, each=60, spread=0.2))
        assert "yes" not in set(table["lost"])
        assert ("assumed spread" in result.attrs["limit"]) == (count == 3)


@pytest.mark.parametrize("speaker", [{}, {"speaker": None, "spread": 0}])
def test_one_of_two_sexes_is_named_for_a_material_loss_alone(speaker):
    def women_keep(share):
        acts = speakers(rng(1), 40, first=100, each=12, sex=sex, **speaker)
        values = acts["l"].values.copy()
        values[acts.column("sex") == "F", 0:12:3] *= share
        groups = {name: acts.column(name) for name in acts.groups}
        return ncd.from_arrays({"l": values}, acts.codes, classes=PHONES, groups=groups)

    reference = speakers(rng(0), 40, each=12, sex=sex, **speaker)
    table, result, _ = judged(reference, women_keep(0.75), "sex", draws=39)
    assert table["lost_groups"].to_dict() == {"voiced": ["F"], "nasal": [], "round": []}
    assert "whole population" in table["lost_answer"]["voiced"]
    assert (result.attrs["stand_ins"], result.attrs["no_band"]) == (
        "item" if speaker else "speaker",
        "",
    )
    assert set(judged(reference, women_keep(0.97), "sex")[0]["lost"]) == {"no evidence"}


def test_a_group_of_several_speakers_gets_a_narrower_limit_but_not_that_of_their_samples():
    reference = speakers(rng(0), 40, spread=0.15)
    found = ncd.dissect(reference, TRAITS, permutations=0)
    acts = speakers(rng(1), 17, first=100, spread=0, ill=17, damage=lambda signal: 0.8 * signal)
    one, many = (
        ncd.compare(found, acts.select(own), reference=reference, draws=0)["contrast_p"]
        .sel(concept="voiced", sign=1)
        .item()
        for own in (acts.column("speaker") == 100, acts.column("speaker") > 100)
    )
    assert one > 0.05 > 0.01 > many > 1e-6


def test_an_attribute_of_speakers_counts_speakers():
    def made(random, count, kept=1):
        speaker = np.arange(count).repeat(50)
        values = random.normal(size=(count, 1))[speaker] + 0.1 * random.normal(size=(50 * count, 3))
        values += 4 * kept * (speaker % 2)[:, None]
        return ncd.from_arrays({"l": values}, groups={"speaker": speaker, "old": speaker % 2 == 1})

    reference = made(rng(0), 60)
    found = ncd.dissect(reference, ["old"], by="speaker", permutations=99)

    def verdict(acts, by=None):
        result = ncd.compare(found, acts, by, reference=reference, draws=0)
        return ncd.answers(found, comparison=result)["lost_answer"].item()

    assert sum(verdict(made(rng(seed), 6)).startswith("1 of") for seed in range(1, 11)) <= 1
    assert verdict(made(rng(1), 30, 0.3)).startswith("1 of 1 group")
    assert verdict(made(rng(1), 6), "speaker") == "Cannot tell. No group has both of its sides."


def test_the_luck_that_lifted_weak_detectors_over_the_threshold_is_no_loss():
    for random in map(rng, range(4)):
        reference, large = (
            flagged(random, 1, size, strength=0.4, width=200) for size in (200, 8000)
        )
        table, result, _ = judged(reference, large, None, ["flag"])
        assert table["detected"].item() == "yes"
        assert result["contrast"].sel(sign=1).item() < 0.8
        assert table["lost"].item() != "yes"


def test_a_loss_that_neither_sign_shows_alone_is_found_in_both_together():
    def made(random, size, gains):
        acts = flagged(random, len(gains), size, gains=np.array(gains), width=2)
        groups = {name: acts.column(name) for name in acts.groups}
        return ncd.from_arrays({"l": acts["l"].values * [1, -1]}, groups=groups)

    reference = made(rng(0), 100, [1] * 60)
    acts = made(rng(1), 40, [0.75] * 40 + [1] * 60)
    table, result, found = judged(reference, acts, concepts=["flag"])
    together = set(table["lost_groups"].item())
    alone = ncd.answers(found, comparison=result.drop_vars("contrast_joint_p"))[
        "lost_groups"
    ].item()
    assert len(together & set(range(40))) > len(alone)
    assert len(together - set(range(40))) <= 4


def test_a_tight_budget_and_the_order_of_samples_change_nothing():
    reference, acts = speakers(rng(0), 10), speakers(rng(1), 3, first=100)
    _, first, found = judged(reference, acts)
    order = rng(2).permutation(len(acts))
    groups = {"speaker": acts.column("speaker")[order]}
    mixed = ncd.from_arrays(
        {"l": acts["l"].values[order]}, acts.codes[order], classes=PHONES, groups=groups
    )
    with ncd.memory_budget("20MB"):
        second = ncd.compare(found, mixed, "speaker", reference=reference, draws=0)
    np.testing.assert_allclose(first["contrast_p"], second["contrast_p"], rtol=1e-6)
    assert first["contrast_p"].notnull().sum() >= 9
