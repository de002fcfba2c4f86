import base64
import dataclasses
import io
import re
import wave

import numpy as np
import pytest

import ncd
from ncd.report import Audio
from ncd.report.content import content_of
from tests.report.reading import data, text, verdict

pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.fixture(scope="module")
def speech():
    """Unit 0 follows `neg`, 1 `sex` and 2 `site`, which has too few rooms to be tested."""
    random, speaker = np.random.default_rng(0), np.arange(960) // 40
    groups = {"speaker": speaker, "sex": speaker % 2, "room": speaker // 6, "site": speaker // 12}
    groups["neg"] = np.where(random.random(960) < 0.1, np.nan, random.random(960) < 0.3)
    values = random.normal(size=(960, 8))
    values[:, :3] += 4 * np.c_[groups["neg"] != 0, groups["sex"], groups["site"]]
    items = [f"<i>{index // 10}" for index in range(960)]
    return ncd.from_arrays({"x": values}, groups=groups, items=items, positions=np.arange(960) % 10)


def test_the_page_describes_the_test_of_annotations(write, speech):
    found = ncd.dissect(speech, ["neg", "sex", "site"], permutations=199, seed=3)
    page = write(found, comparison=ncd.compare(found, speech, "room"))
    for phrase in ("in 2 of 3 tests", "rate of 5%", "1 further candidate", "small for signif"):
        assert phrase in verdict(page)
    for row in (
        "x neg item beats chance 1 1",
        "x sex speaker beats",
        "x site room cannot tell 1 0",
    ):
        assert row in text(page, "chance")
    known = np.isfinite(speech.column("neg"))
    for phrase in (
        "Pearson correlation",
        "exceeded 0.25.",
        "199 random concepts (seed 3)",
        "values of 'speaker' as independent",
        "slope",
        f"neg true or false {known.sum()} {speech.column('neg')[known].mean():.4g} 1",
    ):
        assert phrase in text(page, "methods")
    sections = ("answers", "detectors", "chance", "groups", "left-out", "methods")
    assert not re.search("class|median|Bau", " ".join(text(page, name) for name in sections))


def test_an_empty_list_can_mean_that_the_test_cannot_tell(write, speech):
    opening = verdict(write(ncd.dissect(speech, ["site"], permutations=99), acts=speech))
    assert re.search("^This test cannot tell.*none is listed.*1 candidate.*too small", opening)
    few = ncd.dissect(speech, ["neg"], permutations=9, fdr=0.2)
    assert re.search("cannot tell.*again with permutations=999", verdict(write(few)))


def test_methods_without_a_test_claim_no_rate(write, speech):
    found = ncd.dissect(speech, ["neg"], method=ncd.Iou(0.2), within="sex", permutations=0)
    page = write(found)
    for phrase in (
        "top 20% of",
        "Bau, D.",
        "What sex explains",
        "the score exceeded 0.04",
        "not tested",
    ):
        assert phrase in text(page, "methods")
    assert "false-discovery" not in page
    assert "absence" not in text(page, "detectors")


def test_tokens_are_shaded_and_carry_the_concepts_value(write, speech):
    found = ncd.dissect(speech, ["neg"], permutations=0)
    top = data(write(found, acts=speech, show=lambda item, _: [item] * 10))["top"]
    raw = speech["x"].values[:, 0]
    unknown = np.isnan(speech.column("neg"))
    best = np.argsort(np.where(unknown, np.inf, -raw))[:8]
    around = raw.reshape(-1, 10)[best // 10]
    levels = (around - np.median(around)) / (around.max() - np.median(around))
    assert unknown[np.argsort(-raw)[:8]].any()
    for sample, level, (place, _, shades) in zip(best, levels, top["neurons"][0], strict=True):
        own = top["samples"][place]
        assert (own["item"], own["position"]) == (f"<i>{sample // 10}", sample % 10)
        assert own["values"] == {"0": 1}
        assert "label" not in own
        assert top["contents"][own["content"]]["tokens"] == [own["item"]] * 10
        assert list(map(int, shades)) == np.rint(9 * level.clip(0, 1)).tolist()


def test_long_texts_are_cut_around_the_mark():
    held = content_of(lambda *_: list(map(str, range(500))), 0, 200)
    assert (held["tokens"][200 - held["first"]], len(held["tokens"]), held["more"]) == (
        "200",
        33,
        1,
    )
    with pytest.raises(ncd.NcdError, match="2 tokens, so none is at that position"):
        content_of(lambda *_: ["a", "b"], 0, 2)


@pytest.mark.parametrize("by_class", [False, True])
def test_images_have_their_maps_and_masks(write, scenes, by_class):
    acts = scenes.select(scenes.column("position") != 3)
    concepts = ncd.Concepts.from_sets({"sky": ["sky"]}, acts.classes) if by_class else ["sky"]
    found = ncd.dissect(acts, concepts, method=None if by_class else ncd.Iou(0.1), permutations=0)
    top = data(write(found, acts=acts, show=lambda item, _: np.eye(8) * item / 30))["top"]
    raw, sky = scenes["x"].values[:, 0].reshape(30, 12), scenes.column("sky").reshape(30, 12)
    others = np.delete(raw, 3, axis=1)
    assert top["grid"] == [3, 4]
    assert len(top["contents"]) == len({each["item"] for each in top["samples"]})
    for item, (place, _, lit) in zip(
        np.argsort(-others.max(1))[:8], top["neurons"][0], strict=True
    ):
        own = top["samples"][place]
        assert own["item"] == str(item)
        mask = top["contents"][own["content"]]["masks"]["0"]
        assert mask == "".join("." if i == 3 else "09"[int(v)] for i, v in enumerate(sky[item]))
        if not by_class:
            above = raw[item] > np.quantile(others, 0.9)
            assert lit == "".join("." if i == 3 else "09"[int(v)] for i, v in enumerate(above))


def test_no_map_lies_over_a_crop(write, scenes):
    found = ncd.dissect(scenes, ["sky"], permutations=0)
    top = data(write(found, acts=scenes, show=lambda _, position: np.eye(8) * position / 12))["top"]
    assert {len(entry) for entry in top["neurons"][0]} == {2}
    assert {key for each in top["contents"] for key in each} == {"image"}


def test_another_recording_needs_its_own_annotations(write, scenes):
    table = ncd.Annotations({"first": np.arange(30) < 15})
    found = ncd.dissect(scenes, table, threshold=0.001, permutations=0)
    provenance = dataclasses.replace(scenes.provenance, recording="other")
    other = dataclasses.replace(scenes, provenance=provenance)
    with pytest.raises(ncd.NcdError, match="Pass its own as `annotations`"):
        write(found, acts=other)
    theirs = ncd.Annotations({"first": np.arange(30) >= 15})
    samples = data(write(found, acts=other, annotations=theirs))["top"]["samples"]
    assert samples
    for own in samples:
        assert bool(own["values"]) == (int(own["item"]) >= 15)


@pytest.mark.parametrize("rate", [16_000, 48_000])
def test_audio_is_cut_around_its_span(rate):
    def tone(seconds):
        return np.sin(900 * seconds) * seconds / 10

    clip = Audio(np.tile(tone(np.arange(10 * rate) / rate), (2, 1)), rate, (4, 4.25))
    held = content_of(lambda *_: clip, 0, 0)
    with wave.open(io.BytesIO(base64.b64decode(held["audio"].split(",")[1]))) as sound:
        assert sound.getparams()[:4] == (1, 2, 16_000, 20_000)
        heard = np.frombuffer(sound.readframes(20_000), np.int16) / 32_768
    expected = tone(3.5 + np.arange(20_000) / 16_000)
    np.testing.assert_allclose(heard[20:-20], expected[20:-20], atol=1e-3)
    assert held["seconds"] == [3.5, 4.75]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((np.zeros((80, 300)), 16_000), "waveform"),
        (("clip.wav", 16_000), "waveform"),
        ((np.zeros(800), 8000, (160, 320)), "in seconds"),
    ],
)
def test_what_is_no_clip_is_refused(arguments, said):
    with pytest.raises(ncd.NcdError, match=said):
        Audio(*arguments)


@pytest.mark.parametrize("lowest", [False, True])
def test_one_top_sample_per_item_equals_a_sort(lowest):
    random = np.random.default_rng(0)
    values, items = random.integers(900, size=(20_000, 2)), random.integers(40, size=20_000)
    acts = ncd.from_arrays({"x": values}, items=items.astype(str))
    order = np.argsort(values[:, 1] * (1 if lowest else -1), kind="stable")
    expected = acts.samples.iloc[order].drop_duplicates("item").index.tolist()
    for n in (5, 100):
        top = ncd.top_samples(acts, "x", 1, n, lowest=lowest, one_per_item=True)
        assert top["sample"].tolist() == expected[:n]
