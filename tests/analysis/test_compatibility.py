"""Results and recordings that do not belong together are refused, unless that is allowed."""

import numpy as np
import pytest
import torch
from torch import nn

import ncd

HALF = ncd.Concepts.from_sets({"c": range(6)}, range(12))


def batches(seed, size=600):
    labels = torch.arange(600) % 12
    noise = torch.randn(600, 3, 8, generator=torch.Generator().manual_seed(seed))
    inputs = noise + 4 * (labels < 6)[:, None, None]
    return list(zip(inputs.split(size), labels.split(size), strict=True))


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 40), nn.ReLU(), nn.Flatten(), nn.Linear(120, 12))


def assert_confirmed(table):
    assert len(table)
    assert table["confirmed"].all()


@pytest.fixture(scope="module")
def acts():
    return ncd.record(network(), batches(0), "1")


@pytest.fixture(scope="module")
def found(acts, tmp_path_factory):
    ncd.dissect(acts, HALF).save(path := tmp_path_factory.mktemp("saved") / "f")
    return ncd.load(path)


@pytest.mark.parametrize(
    ("kind", "seed", "view"),
    [("weights", 1, None), ("views", 0, "max"), ("views", 0, lambda v, m: v[:, 0])],
)
def test_other_weights_or_views_need_leave(found, kind, seed, view, tmp_path):
    other = ncd.record(network(seed), batches(1), "1", view=view)
    for call in (ncd.compare, ncd.confirm, ncd.Dissection.embed):
        with pytest.raises(ncd.NcdError, match=f"other {kind}.*allow='{kind}'"):
            call(found, other)
        assert call(found, other, allow=kind).attrs["allowed"] == kind
    with pytest.raises(ncd.NcdError, match=f"other {kind}"):
        found.report(tmp_path / "r.html", acts=other)


def test_ablation_refuses_other_weights(found):
    with pytest.raises(ncd.NcdError, match="other weights"):
        ncd.ablate(network(1), batches(1), found)


def test_views_of_your_own_are_told_apart_by_their_code():
    views = (lambda values, mask: values[:, 0], lambda values, mask: values[:, 1])
    first, second = (ncd.record(network(), batches(0), "1", view=view) for view in views)
    found = ncd.dissect(first, HALF)
    assert ncd.compare(found, ncd.record(network(), batches(0), "1", view=views[0]))["dice"] == 1
    with pytest.raises(ncd.NcdError, match="other views"):
        ncd.compare(found, second)


def test_held_out_data_that_overlap_are_refused(found, acts):
    fresh = ncd.record(network(), batches(1), "1")
    assert ncd.confirm(found, fresh)["confirmed"].mean() > 0.8
    mixed = ncd.record(network(), [*batches(1), *batches(0, 7)[:9]], "1")
    copied = ncd.from_arrays({"1": acts["1"].values[::-2]}, acts.samples["label"][::-2])
    for overlapping in (acts, acts.select(np.arange(600) > 590), mixed, copied):
        with pytest.raises(ncd.NcdError, match="allow='overlap'"):
            ncd.confirm(found, overlapping)
    assert_confirmed(ncd.confirm(found, acts, allow="overlap"))


@pytest.mark.parametrize("by", ["item", "speaker"])
def test_held_out_data_must_have_other_units(by):
    labels, owner = np.arange(2400) % 12, np.arange(2400) // 120
    values = np.random.default_rng(0).normal(size=(2400, 9)) + 3 * (labels < 6)[:, None]
    acts = ncd.from_arrays({"x": values}, labels, items=owner, groups={"speaker": owner // 2})
    found = ncd.dissect(acts.select(np.arange(2400) < 1260), HALF, by=by)
    with pytest.raises(ncd.NcdError, match=f"share the {by}"):
        ncd.confirm(found, acts.select(np.arange(2400) >= 1260))
    assert_confirmed(ncd.confirm(found, acts.select(owner >= 12)))


def test_rows_that_repeat_by_nature_are_no_overlap():
    random = np.random.default_rng(0)
    vocabulary = random.normal(size=(3000, 16)) + 3 * (np.arange(3000) % 12 < 6)[:, None]
    first, second = (random.zipf(1.2, 2000) % 3000 for _ in range(2))
    found = ncd.dissect(ncd.from_arrays({"x": vocabulary[first]}, first % 12), HALF)
    assert_confirmed(ncd.confirm(found, ncd.from_arrays({"x": vocabulary[second]}, second % 12)))


@pytest.mark.parametrize(
    "options", [{"threshold": 0.4}, {"method": "pearson"}, {"scale": "quantile"}, {"fdr": 0.2}]
)
def test_track_refuses_other_settings(found, acts, options):
    runs = [found, ncd.dissect(acts, HALF, **options)]
    with pytest.raises(ncd.NcdError, match=f"has {next(iter(options))}="):
        ncd.track(runs)
    assert ncd.track(runs, allow="settings").attrs["allowed"] == "settings"


def test_track_takes_other_weights_and_seeds(found):
    later = ncd.dissect(ncd.record(network(1), batches(0), "1"), HALF, seed=3)
    assert ncd.track([found, later])["detectors"][1] == len(later.detectors)


@pytest.mark.parametrize(
    "merge", [{0: "E", 1: "E", 2: "O", 11: None}, {0: 11, 11: 0}, {0: 1, 1: 6, 6: "x"}], ids=str
)
def test_new_recordings_get_the_dissections_relabel_once(acts, merge):
    merged, fresh = acts.relabel(merge), ncd.record(network(), batches(1), "1")
    present = {str(merge.get(label, label)) for label in range(6)}
    found = ncd.dissect(merged, ncd.Concepts.from_sets({"c": present}, merged.classes))
    assert len(found.detectors)
    by_hand = ncd.compare(found, fresh.relabel(merge), reference=merged, draws=39)
    assert ncd.compare(found, fresh, reference=acts, draws=39).identical(by_hand)
    assert (by_hand["counts"][0] == found.profile["counts"]).all()
    assert ncd.confirm(found, fresh).equals(ncd.confirm(found, fresh.relabel(merge)))


def test_a_chain_of_merges_that_is_half_done_is_finished(acts):
    half = dict.fromkeys(range(3), "E") | dict.fromkeys(range(3, 6), "O")
    merged = acts.relabel(half).relabel({"E": "V", "O": "V"})
    found = ncd.dissect(merged, ncd.Concepts.from_sets({"c": ["V"]}, merged.classes))
    fresh = ncd.record(network(), batches(1), "1")
    assert len(found.detectors)
    assert ncd.confirm(found, fresh.relabel(half)).equals(ncd.confirm(found, fresh))


def test_sparse_and_dead_units_do_not_blur_which_data_were_dissected():
    labels = np.arange(2400) % 12

    def counts(seed):
        values = np.random.default_rng(seed).poisson(0.1 + 3 * (labels < 6)[:, None], (2400, 60))
        return values * (np.arange(60) >= 32)

    def wrapped(values):
        return ncd.from_arrays({"x": values}, labels[: len(values)])

    found = ncd.dissect(wrapped(counts(0)), HALF, method="pearson", permutations=0)
    assert_confirmed(ncd.confirm(found, wrapped(counts(1))))
    assert ncd.stability(found, wrapped(counts(0)), resamples=2)["stability"].min(skipna=False) == 1
    with pytest.raises(ncd.NcdError, match="that were dissected"):
        ncd.stability(found, wrapped(counts(1)))
    with pytest.raises(ncd.NcdError, match="overlap"):
        ncd.confirm(found, wrapped(counts(0)[:1200]))
