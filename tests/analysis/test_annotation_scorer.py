import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import ncd
from ncd.analysis import annotation_scorer
from ncd.analysis.study import Study
from ncd.reduce.subsets import Picks, Weights
from ncd.stats.scores import Pearson
from tests.helpers import allocating_under


def by_hand(values, concept, levels, method):
    """One concept's scores on some rows, or NaN if it has too few on a side."""
    known = ~np.isnan(concept)
    values, concept, levels = values[known].astype(float), concept[known], levels[known]
    both = np.column_stack([concept, values])
    y, *x = (both - pd.DataFrame(both).groupby(levels).transform("mean").to_numpy()).T
    if np.allclose(y, 0):
        return np.full(values.shape[1], np.nan)
    if method == "auroc":
        return np.array([2 * roc_auc_score(concept, each) - 1 for each in values.T])
    return np.array([0 if abs(each).max() < 1e-9 else np.corrcoef(y, each)[0, 1] for each in x])


@given(
    seed=st.integers(0, 1000),
    within=st.sampled_from([None, "site"]),
    speakers=st.sampled_from([6, 700]),
    dtype=st.sampled_from(["f4", "f8"]),
)
def test_resampled_scores_equal_numpy(seed, within, speakers, dtype):
    random, size = np.random.default_rng(seed), 700
    speaker, site = random.permutation(size) % speakers, random.integers(3, size=size)
    site[speaker == 0] = 3  # a level that some resamples lack
    table = {"common": 1.0 * (random.random(size) < 0.9), "real": random.normal(1e3, 1, size)}
    table["real"][random.random(size) < 0.2] = np.nan
    values = np.maximum(random.normal(size=(size, 67)), 0)
    # Far from 0, dead, and constant wherever one speaker is left out.
    values[:, :3] = np.c_[values[:, 0] + 1e3, np.zeros(size), 0.1 + (speaker == 0)]
    acts = ncd.from_arrays({"x": values.astype(dtype)}, groups={"site": site, **table})
    found = ncd.dissect(acts, list(table), within=within, permutations=0, scale="max")
    draws = random.integers(3, size=(5, speakers)).astype(np.uint8)
    draws[:, 1], draws[0, 0] = 1, 0
    scores = rescored(found, acts, [Weights(speaker, own) for own in draws])["scores"]
    for times, own in zip(draws[:, speaker], scores, strict=True):
        rows = np.arange(size).repeat(times)
        for name, column in zip(found.scores["concept"].values, own.T, strict=True):
            levels = site[rows] * bool(within)
            expected = by_hand(values.astype(dtype)[rows], table[name][rows], levels, "pearson")
            np.testing.assert_allclose(column, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("place", [0, 150, 299])
def test_an_outlier_that_a_resample_lacks_leaves_no_trace(dtype, place):
    random, present = np.random.default_rng(0), np.arange(300) % 3 == 0
    values = (random.normal(size=(300, 5)) + present[:, None]).astype(dtype)
    values[place] = 1e12
    acts = ncd.from_arrays({"x": values}, groups={"t": present})
    found = ncd.dissect(acts, ["t"], scale="max", permutations=0)
    times = random.poisson(1, (3, 300)).astype(np.uint8)
    times[:, place] = 0
    scores = rescored(found, acts, [Weights(np.arange(300), own) for own in times])["scores"]
    for own, rows in zip(scores, (np.arange(300).repeat(each) for each in times), strict=True):
        expected = by_hand(values[rows], 1.0 * present[rows], 0 * rows, "pearson")
        np.testing.assert_allclose(own.ravel(), expected, atol=1e-6)


class Spearman(Pearson):
    reads = "ranks"


def speakers_with_concepts(random, size, units):
    speaker = np.sort(random.choice(45, size))
    table = {"site": random.integers(3, size=size), "speaker": speaker}
    table |= {"common": 1.0 * (random.random(size) < 0.8), "share": random.random(size).round(1)}
    table["kind"] = random.choice(list("abc"), size)
    values = random.normal(size=(size, units)) + table["common"][:, None] * random.random(units)
    values[:, ::2], values[:, ::3], values[:, 1] = values[:, ::2].clip(0), values[:, ::3].round(), 4
    table["share"][(random.random(size) < 0.2) | (speaker < 4)] = np.nan
    return ncd.from_arrays({"x": values.astype(random.choice(["f4", "f8"]))}, groups=table)


def rescored(found, acts, subsets, compares=False):
    """The `subset × neuron × concept` scores and contrasts of one pass."""
    scorer = Study.of_dissected(found, acts, None, compares=compares).scorer
    each = [piece.statistics for piece in scorer.rescore(subsets, 1)]
    scores, contrasts = zip(
        *((own.scores.mT, own.arrays["contrasts"]) for own in each), strict=True
    )
    return {"scores": np.hstack(scores), "contrasts": np.hstack(contrasts)}


@given(
    seed=st.integers(0, 1000),
    within=st.sampled_from([None, "site", "speaker"]),
    method=st.sampled_from(["auroc", Spearman(), "pearson", ncd.Iou(0.1)]),
    compares=st.booleans(),
)
def test_subsets_that_share_work_equal_those_scored_alone(seed, within, method, compares):
    random = np.random.default_rng(seed)
    acts, columns = speakers_with_concepts(random, 500, 7), ["common", "share", "kind"]
    found = ncd.dissect(acts, columns, method=method, within=within, permutations=0)
    speaker, sizes = acts.column("speaker"), np.c_[[0, 3, 40, 41, 400]]
    times = random.poisson(1, (4, 45)).astype(np.uint8)
    queues = np.arange(400), *(random.permutation(500)[:400] for _ in range(3))
    repeated, apart = [np.arange(500).repeat(t[speaker]) for t in times], np.split(queues[1], 2)
    for subsets, samples in (
        ([Weights(speaker, t) for t in times], repeated),
        ([Picks(own, np.c_[[len(own)]]) for own in repeated], repeated),
        ([Picks(own, sizes) for own in queues], [own[:n] for own in queues for (n,) in sizes]),
        ([Picks(own, sizes // 2) for own in apart], [a[:n] for a in apart for (n,) in sizes // 2]),
    ):
        shared = rescored(found, acts, subsets, compares)
        alone = [
            rescored(found, acts, [Picks(own, np.c_[[len(own)]])], compares) for own in samples
        ]
        for name, values in shared.items():
            np.testing.assert_allclose(values, np.vstack([own[name] for own in alone]), atol=2e-5)


@pytest.mark.filterwarnings("ignore::ncd.NcdWarning")
@pytest.mark.parametrize("method", ["pearson", "auroc"])
def test_a_band_is_the_same_in_any_passes_even_those_without_known_samples(method, monkeypatch):
    acts = speakers_with_concepts(np.random.default_rng(0), 3000, 20)
    found = ncd.dissect(acts, ["share"], method=method, threshold=0.01, permutations=0)
    whole = ncd.compare(found, acts, "speaker", reference=acts)
    monkeypatch.setattr(annotation_scorer, "_SCORES_PER_UNIT", 1)
    apart = ncd.compare(found, acts, "speaker", reference=acts)
    monkeypatch.undo()
    with ncd.memory_budget("8MB"), allocating_under(8e6):
        tight = ncd.compare(found, acts, "speaker", reference=acts)
    assert np.isfinite(whole["anps_healthy"]).any()
    for other in (apart, tight):
        xr.testing.assert_allclose(other, whole, atol=1e-4)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("method", ["pearson", "auroc"])
def test_stability_equals_resampling_by_hand(method, stored, tmp_path):
    random, size, resamples = np.random.default_rng(0), 300, 6
    present = random.random(size) < 0.4
    layers = {name: random.normal(size=(size, 150)).astype("f4") for name in "abc"}
    # Weak detectors, scattered over the tiles of the first and the last layer.
    for name in "ac":
        layers[name][:, random.random(150) < 0.7] += 0.62 * present[:, None]
    acts = ncd.from_arrays(layers, groups={"t": present})
    if stored:
        acts = ncd.write_arrays([(layers, {"t": present})], tmp_path / "acts")
    found = ncd.dissect(acts, ["t"], method=method, permutations=0)
    table = ncd.stability(found, acts, resamples=resamples, seed=3)
    assert set(table["layer"]) == {"a", "c"}
    assert table["layer"].value_counts().min() > 64

    values = np.column_stack([layers[row.layer][:, row.unit] for row in table.itertuples()])
    random, again = np.random.default_rng(3), []
    for _ in range(resamples):
        rows = random.integers(size, size=size)
        again.append(by_hand(values[rows], 1.0 * present[rows], 0 * rows, method) > 0.25)
    assert table["stability"].nunique() > 3
    np.testing.assert_allclose(table["stability"], np.mean(again, axis=0))


def test_stability_without_detectors_is_an_empty_table():
    random = np.random.default_rng(0)
    acts = ncd.from_arrays({"x": random.random((400, 5))}, groups={"t": np.arange(400) % 2 == 0})
    table = ncd.stability(ncd.dissect(acts, ["t"]), acts)
    assert table.empty
    assert "stability" in table
