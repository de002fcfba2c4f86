import numpy as np
import pytest

import ncd
from tests import oracle

HALVES = ncd.Concepts.from_sets({"t": [0, 1]}, range(4))


@pytest.fixture
def one_speaker_detector():
    """Unit 0 detects t for everyone. Unit 1 does so for speaker 0, who has most of the samples."""
    speaker = np.repeat(range(5), [200, 20, 20, 20, 20])
    labels = np.arange(280) % 4
    values = np.column_stack([labels < 2, (labels < 2) & (speaker == 0)]).astype(float)
    return ncd.from_arrays({"x": values}, labels, groups={"speaker": speaker})


def test_resampling_whole_groups_exposes_a_detector_that_one_group_makes(one_speaker_detector):
    found = ncd.dissect(one_speaker_detector, HALVES)
    by_speaker = ncd.stability(found, one_speaker_detector, "speaker", resamples=400)
    # Unit 1 is chosen whenever speaker 0 is among the five drawn.
    assert by_speaker["stability"].tolist() == pytest.approx([1, 1 - 0.8**5], abs=0.06)
    assert ncd.stability(found, one_speaker_detector, resamples=20)["stability"].tolist() == [1, 1]
    with ncd.memory_budget("8MB"):
        assert ncd.stability(found, one_speaker_detector, "speaker", resamples=400).equals(
            by_speaker
        )


def test_held_out_samples_confirm_only_the_real_detector(one_speaker_detector):
    acts = one_speaker_detector
    found = ncd.dissect(acts.select(acts.samples["speaker"] == 0), HALVES)
    result = ncd.confirm(found, acts.select(acts.samples["speaker"] > 0))
    assert result[["held_out_score", "confirmed"]].values.tolist() == [[1, True], [0, False]]


def test_shuffled_labels_equal_a_dissection_by_hand():
    random = np.random.default_rng(0)
    values, labels = random.random((24, 200)), np.arange(24) % 4
    acts = ncd.from_arrays({"x": values}, labels)
    result = ncd.shuffled_control(ncd.dissect(acts, HALVES), acts, repeats=200).iloc[0]
    counts = [
        len(
            oracle.detectors(
                oracle.contrast(
                    oracle.medians(oracle.normalise(values), random.permutation(labels), 4),
                    HALVES.matrix,
                )
            )
        )
        for _ in range(200)
    ]
    assert np.mean(counts) > 10
    assert result["control"] == pytest.approx(np.mean(counts), rel=0.05)
    assert result["p_value"] > 0.05


def test_shuffled_labels_clear_real_detectors(found, simulated):
    result = ncd.shuffled_control(found, simulated.acts)
    assert result[["control", "p_value"]].values.tolist() == [[0, 1 / 40]] * 2


@pytest.mark.parametrize("lowest", [False, True])
def test_top_samples_equal_a_sort(lowest):
    values = np.random.default_rng(0).integers(500, size=(20_000, 70))
    keep = np.arange(20_000) % 3 > 0
    acts = ncd.from_arrays({"x": values}, np.arange(20_000) % 7).select(keep)
    top = ncd.top_samples(acts, "x", [69, 2], 50, lowest=lowest)
    order = np.argsort(values[keep][:, [69, 2]] * (1 if lowest else -1), 0, kind="stable")[
        :50
    ].T.ravel()
    assert top["sample"].tolist() == order.tolist()
    assert top["item"].tolist() == np.flatnonzero(keep)[order].tolist()
    assert top["activation"].tolist() == values[top["item"], top["unit"]].tolist()
    assert top["label"].tolist() == (top["item"] % 7).astype(str).tolist()


def test_track_counts_and_overlaps_checkpoints():
    labels = np.arange(40) % 4
    on, off = labels < 2, labels >= 2
    stages = {"early": [on, on * 0, on * 0], "late": [off, on, on], "wider": [on] * 4}
    runs = {
        k: ncd.dissect(ncd.from_arrays({"x": np.column_stack(v)}, labels), HALVES)
        for k, v in stages.items()
    }
    result = ncd.track(runs).squeeze()
    assert result["detectors"].values.tolist() == [1, 3, 4]
    np.testing.assert_array_equal(result["dice"].sel(run="early"), [1, 0.5, np.nan])
    np.testing.assert_array_equal(result["concept_dice"].sel(run="early"), [1, 0, np.nan])
    assert result["dice_chance"].sel(run="early", other_run="late") == 0.5


def test_the_dissected_activations_are_told_from_others(simulated, tmp_path):
    acts = simulated.acts
    ncd.dissect(acts, simulated.concepts, scale=ncd.QuantileScale(0.99)).save(tmp_path / "f")
    found = ncd.load(tmp_path / "f")
    assert ncd.stability(found, acts, resamples=3)["stability"].median() == 1
    halved = ncd.from_arrays(
        {layer: acts[layer].values / 2 for layer in acts.layers}, acts.samples["label"]
    )
    with pytest.raises(ncd.NcdError, match="that were dissected"):
        ncd.stability(found, halved)
