import numpy as np
import pandas as pd
import pytest
import xarray as xr

import ncd
from ncd.printing.words import own_parts

pytestmark = pytest.mark.filterwarnings("ignore::ncd.NcdWarning")
YES, NO, UNCLEAR, UNTESTED = "yes", "no evidence", "cannot tell", "not tested"
NAMES = ["<b>real", "spread", "nothing", "sex"]


def speakers(count, seed, weakened=None):
    """Speakers of 60 samples. Units 0 to 3 follow one concept, and all weakly another."""
    random, speaker = np.random.default_rng(seed), np.arange(60 * count) // 60
    groups = {name: random.random(len(speaker)) < 0.5 for name in NAMES[:3]}
    groups |= {"sex": np.where(speaker % 2, "F", "M"), "speaker": speaker}
    strength = random.normal(4, 0.2, count)
    for who, share in (weakened or {}).items():
        strength[who] *= share
    early, late = random.normal(size=(2, len(speaker), 24))
    late[:, :4] += (strength[speaker] * groups[NAMES[0]])[:, None]
    late[:, 4] += 4 * (speaker % 2)
    early += 0.3 * groups["spread"][:, None]
    layers = {f"encoder.layers.{k}.output": each for k, each in enumerate([early, late])}
    return ncd.from_arrays(layers, groups=groups)


@pytest.fixture(scope="module")
def healthy():
    return speakers(40, 0)


@pytest.fixture(scope="module")
def found(healthy):
    return ncd.dissect(healthy, NAMES, by="speaker", permutations=199)


@pytest.fixture(scope="module")
def compared(found, healthy):
    return ncd.compare(found, speakers(100, 1, {7: 0.2, 8: 0.75}), "speaker", reference=healthy)


def trials(found, *rows, **attrs):
    """An ablation of the first concept, from each row's mode, damage, p and corrected p."""
    table = pd.DataFrame(rows, columns=["mode", "damage_on", "p_value", "p_adjusted"])
    fixed = {"concept": NAMES[0], "sign": 1, "draws": 39, "accuracy": 0.9}
    table = table.assign(**fixed, chance_on=0.02, chance_on_high=0.1)
    table.attrs = {"dissection": found.fingerprint} | attrs
    return table


def test_each_question_finds_what_was_planted(found, healthy, compared):
    probes = ncd.probe(healthy, NAMES[:3], sizes=[1])
    table = ncd.answers(found, probes=probes, comparison=compared)
    verdicts = table.loc[[*NAMES[:3], "sex:F", "sex:M"], ["detected", "encoded", "used", "lost"]]
    assert verdicts.to_numpy().tolist() == [
        [YES, YES, UNTESTED, YES],
        [YES, YES, UNTESTED, UNTESTED],
        [NO, NO, UNTESTED, UNTESTED],
        [YES, UNTESTED, UNTESTED, UNCLEAR],
        [UNTESTED] * 4,
    ]
    assert table["detected_answer"][NAMES[0]].startswith("4 neurons. In layer 1. Random concepts")
    assert table["encoded_answer"]["spread"].startswith("Yes, in 1 layer. In layer 0: AUROC 0.8")
    assert "as sex:F does" in table["detected_answer"]["sex:M"]
    assert "encoder.layers.*.output" in repr(table)


def test_healthy_groups_under_the_band_are_not_named(found, compared):
    under = (compared["anps"] < compared["anps_healthy_low"]).sel(concept=NAMES[0], sign=1)
    assert under.sum() > 1
    assert ncd.answers(found, comparison=compared)["lost_groups"][NAMES[0]] == [7]
    assert ncd.answers(found, comparison=compared.drop_sel(group=[7, 8]))["lost"][NAMES[0]] == NO


def test_a_loss_that_could_not_be_shown_is_not_denied(found, compared):
    compared = compared.drop_sel(group=7)
    far_down = compared["contrast"].where(compared["group"] != 8, 0.3)
    for changed, said in (
        (compared.drop_vars(["contrast", "contrast_p"]), "`reference`"),
        (
            compared.assign(contrast_p=0.5 + 0 * far_down, contrast_least_p=0.01 + 0 * far_down),
            "even a total loss",
        ),
        (compared.assign(contrast=far_down, contrast_p=0.01 + (far_down - 0.3) / 2), "30% of"),
    ):
        row = ncd.answers(found, comparison=changed).loc[NAMES[0]]
        assert (row["lost"], row["lost_groups"]) == (UNCLEAR, [])
        assert said in row["lost_answer"]


@pytest.mark.parametrize(
    ("rows", "changes", "said"),
    [
        (
            [("zero", 0.6, 0.025, 0.025), ("mean", 0.3, 0.025, 0.05)],
            {},
            "mean lowers accuracy by 30.0",
        ),
        ([("zero", 0.6, 0.025, 0.025), ("mean", 0, 1, 1)], {}, "mean does not beat"),
        ([("zero", 0.2, 0.05, 0.2)], {}, "Other neurons may carry it"),
        ([("zero", 0.01, 0.05, 0.05)], {}, "worse than chance"),
        ([("zero", 0.2, 0.025, 0.2)], {}, "too few for so many tests"),
        ([("zero", 0.6, 0.1, 0.1)], {"draws": 9}, "9 random concepts"),
        ([("zero", 0.9, 0.5, 0.5)], {"chance_on_high": 0.9}, "all the harm"),
        ([("zero", np.nan, np.nan, np.nan)], {}, "lack one of its sides"),
    ],
)
def test_an_ablation_is_reported_and_never_settles_use(found, rows, changes, said):
    table = ncd.answers(found, ablation=trials(found, *rows).assign(**changes))
    assert table["used"][NAMES[0]] == UNCLEAR
    assert said in table["used_answer"][NAMES[0]]
    assert table["used_answer"]["nothing"] == "Not tested. It has no detectors to remove."


def test_harm_is_said_of_its_own_side_and_target(found):
    ablation = trials(found, ("zero", 0.6, 0.025, 0.025))
    ablation.attrs |= {"metric": "probability", "target": "prediction"}
    said = ncd.answers(found, ablation=ablation)["used_answer"][NAMES[0]]
    assert "on the inputs that they detect" in said
    assert "the intact model's answer by 60.0 points" in said


def test_a_loss_names_its_side(found, compared):
    contrast = xr.ones_like(compared["contrast"])
    contrast.loc[7, NAMES[0], -1] = 0
    changed = compared.assign(
        contrast=contrast, contrast_healthy=1 + 0 * contrast, contrast_p=contrast / 2
    )
    said = ncd.answers(found, comparison=changed)["lost_answer"][NAMES[0]]
    assert "of its absence keep 0% of their contrast" in said
    assert "presence" not in said


def test_the_report_does_not_call_a_group_clear_that_was_not_judged(found, compared):
    from ncd.answering.losses import losses
    from ncd.report.sections import groups

    some = compared.sel(group=[0, 1, 7])
    unsure = some.assign(contrast_least_p=some["contrast_least_p"].where(some["group"] != 1, 0.5))
    said = groups(unsure, losses(unsure, NAMES[:1])).columns["Concepts lost (contrast kept)"]
    kept = some["contrast"].loc[7, NAMES[0], 1].item()
    assert said == [NO, UNCLEAR, f"+\xa0{NAMES[0]} ({kept:.2f})"]
    two = unsure.copy(deep=True)
    two["anps"].loc[:, NAMES[1], 1] = 1  # it has detectors, and no contrast
    said = groups(two, losses(two, NAMES[:2])).columns["Concepts lost (contrast kept)"]
    assert said[0] == f"no evidence; cannot tell for +\xa0{NAMES[1]}"


def test_a_detected_concept_without_detectors_points_to_its_probes(compared):
    from ncd.answering.losses import losses, lost

    said = dict(lost(compared, losses(compared, NAMES[:2]), NAMES[:2], NAMES[1:3], ()))
    assert "ncd.compare(probes" in said[NAMES[1]].detail
    assert said[NAMES[2]].detail == "It has no detectors to follow."


def test_a_probe_with_a_wide_interval_cannot_tell():
    random = np.random.default_rng(0)
    for size, verdict in ((16, UNCLEAR), (2000, NO)):
        acts = ncd.from_arrays(
            {"a": random.normal(size=(size, 2))}, groups={"c": np.arange(size) % 2 > 0}
        )
        probes = ncd.probe(acts, ["c"], folds=2)
        assert ncd.answers(ncd.dissect(acts, ["c"]), probes=probes)["encoded"].item() == verdict


def test_a_measurement_is_no_independent_unit():
    radius = np.random.default_rng(0).normal(size=400).round(3)
    acts = ncd.from_arrays({"a": radius[:, None]}, radius > 0, groups={"radius": radius})
    assert len(set(radius)) < len(radius)
    for concepts in (["label"], ncd.Concepts.from_sets({"large": ["1"]}, ["0", "1"])):
        found = ncd.dissect(acts, concepts, permutations=19)
        assert found.settings["by"] == "item"
    assert ncd.compare(found, acts, reference=acts, draws=39).attrs["stand_ins"] == "item"


def test_a_model_that_guesses_cannot_show_what_it_uses(tmp_path):
    import torch

    made = ncd.testing.simulate(samples=240, units=12, planted=4, concepts=1)
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(12, 12))
    torch.nn.init.zeros_(model[1].weight)
    torch.nn.init.zeros_(model[1].bias)
    batches = [(torch.tensor(made.acts["layer0"].values), torch.tensor(made.acts.codes).long())]
    found = ncd.dissect(ncd.record(model, batches, "0", classes=made.acts.classes), made.concepts)
    with pytest.warns(ncd.NcdWarning, match="where guessing would give"):
        ablation = ncd.ablate(model, batches, found, draws=19, modes="mean")
    ablation.to_csv(tmp_path / "ablation.csv")
    for each in (ablation, pd.read_csv(tmp_path / "ablation.csv")):
        assert "better than guessing" in ncd.answers(found, ablation=each)["used_answer"].item()


def test_a_note_does_not_decide_an_answer(found):
    ablation = trials(found, ("mean", 0, 1, 1), notes=["The concept 'guessing' is rare."])
    table = ncd.answers(found, ablation=ablation.assign(guessing=False))
    assert "not clearly worse than chance" in table["used_answer"][NAMES[0]]


@pytest.mark.parametrize(
    ("simulation", "options", "verdicts"),
    [
        ({"seed": 1}, {}, [YES, YES, NO]),
        ({}, {"permutations": 0}, [UNTESTED] * 3),
        ({}, {"permutations": 9}, [UNCLEAR] * 3),
        ({"classes": 6}, {"null": "classes"}, [UNCLEAR] * 3),
        ({"classes": 8, "concepts": 9}, {}, [UNCLEAR] * 9),
    ],
)
def test_no_evidence_needs_a_test_that_could_have_passed(simulation, options, verdicts):
    made = ncd.testing.simulate(**{"samples": 480, "classes": 24, "planted": 2} | simulation)
    table = ncd.answers(ncd.dissect(made.acts, made.concepts, **options))
    assert table["detected"].tolist() == verdicts


def test_a_dissection_backs_a_weak_probe_only_under_the_same_design():
    random = np.random.default_rng(3)
    flag, values = np.arange(200) % 2 == 0, random.normal(size=(200, 64))
    values[:, :4] += 0.4 * flag[:, None]
    acts = ncd.from_arrays(
        {"x": values}, groups={"flag": flag, "site": random.integers(3, size=200)}
    )
    found, probes = ncd.dissect(acts, ["flag"]), ncd.probe(acts, ["flag"])
    assert probes.summary()["p_adjusted"].min() > 0.05
    assert ncd.answers(found, probes=probes)["encoded_answer"].item().startswith("Yes, weakly.")
    other = ncd.probe(acts, ["flag"], within="site")
    assert ncd.answers(found, probes=other)["encoded"].item() != YES


def test_results_of_another_dissection_are_refused(found, healthy, compared):
    other = ncd.dissect(healthy, NAMES, threshold=0.5, permutations=0)
    for options, message in (
        ({"comparison": compared}, "`comparison` does not match"),
        ({"ablation": trials(found, ("zero", 0, 1, 1))}, "`ablation` does not match"),
        ({"ablation": found.detectors}, "ncd.ablate"),
        ({"probes": compared}, "Expected Probes"),
        ({"comparison": compared.sel(sign=1)}, "lacks the dimension 'sign'"),
    ):
        with pytest.raises(ncd.NcdError, match=message):
            ncd.answers(other, **options)


def test_it_prints_whole_and_names_stay_text(healthy):
    names = [f"<i>\x1b{index}" for index in range(70)]
    masks = np.random.default_rng(0).random((len(healthy), 70)) < 0.5
    table = ncd.answers(ncd.dissect(healthy, ncd.Annotations(masks, names), permutations=19))
    assert all(f"\n<i>\\x1b{index} " in str(table) for index in range(70))
    assert max(map(len, str(table).splitlines())) <= 96
    assert table._repr_html_().count("&lt;i&gt;") == 70
    assert type(table[table["detected"] == NO]) is pd.DataFrame


@pytest.mark.parametrize(
    ("names", "own", "pattern"),
    [
        (["relu1", "relu2"], ["relu1", "relu2"], ""),
        (["model.layers.1.mlp", "model.layers.11.mlp"], ["1", "11"], "model.layers.*.mlp"),
        (["encoder.block.0", "encoder.block.0.act"], ["0", "0.act"], "encoder.block.*"),
        (["hidden_state_0_mean", "hidden_state_1_mean"], ["0", "1"], "hidden_state_*_mean"),
    ],
)
def test_long_names_lose_what_they_share(names, own, pattern):
    assert own_parts(names) == (dict(zip(names, own, strict=True)), pattern)
