import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

from examples.speech_phones import healthy
from examples.speech_phones.healthy import HealthyRange, in_words, prediction_range


class Found:
    detectors = pd.DataFrame(
        {"layer": "L", "family": "c", "concept": ["c:nasal", "c:voiced"], "sign": 1}
    )


def speakers(dice, nasal, voiced=0.9, seconds=20):
    anps = [[[each, np.nan], [voiced, np.nan]] for each in nasal]
    return xr.Dataset(
        {
            "dice": (("group", "layer", "family"), np.reshape(dice, (-1, 1, 1))),
            "anps_uncapped": (("group", "concept", "sign"), anps),
            "seconds": ("group", np.broadcast_to(seconds, len(dice))),
            "held_out_as": ("group", [""] * len(dice)),
        },
        {
            "group": [f"p{index}" for index in range(len(dice))],
            "layer": ["L"],
            "family": ["c"],
            "concept": ["c:nasal", "c:voiced"],
            "sign": [1, -1],
        },
    )


def portions(count=8):
    """Healthy speakers get 0.7 on 5 s and 0.9 on 20 s, and 0.2 less by telephone."""
    rows = [
        (condition, f"h{index}", length, *[mean - loss + 0.01 * (-1) ** index] * 3, np.nan, np.nan)
        for condition, loss in ((healthy.AS_RECORDED, 0), ("telephone", 0.2))
        for length, mean in ((5, 0.7), (20, 0.9))
        for index in range(count)
    ]
    measures = ["dice L c", "c [+nasal]", "c [+voiced]", "c [−nasal]", "c [−voiced]"]
    return pd.DataFrame(rows, columns=["condition", "speaker", "length", *measures])


def test_verdicts_allow_for_length_and_for_recording_conditions():
    dice = [0.9, 0.72, 0.72, 0.5, 0.8]
    some = speakers(dice, [0.9, 0.9, 0.3, np.nan, 0.9], seconds=[20, 5, 60, 20, 10])
    judged = HealthyRange(portions()).judge(some, Found)
    verdicts = judged["verdict"].unstack()
    within, excused, low = healthy.WITHIN, healthy.CONDITIONS_SUFFICE, healthy.LOW
    assert list(verdicts["dice L c"]) == [within, within, excused, low, within]
    assert list(verdicts["c [+nasal]"]) == [within, within, low, healthy.NO_PHONES, within]
    assert set(verdicts["c [−nasal]"]) == {healthy.NO_DETECTORS}
    assert judged.loc[("p4", "dice L c"), "typical"] == pytest.approx(0.8)
    text = in_words(judged, "dice L c")
    assert "2 of 5 speakers are under" in text
    assert "For 1 of them, recording conditions alone" in text


def test_too_few_healthy_speakers_give_no_verdict():
    for table in (portions(2), portions(0)):
        judged = HealthyRange(table).judge(speakers([0.1], [0.1]), Found)
        assert (
            judged.loc["p0"].loc[["dice L c", "c [+nasal]"], "verdict"].eq(healthy.NO_RANGE).all()
        )
        assert "cannot tell" in in_words(judged, "dice L c")


def test_a_healthy_speaker_has_no_say_in_their_own_range():
    table = portions()
    table.loc[table["speaker"] == "h0", ["speaker", "dice L c"]] = "p1", 0.1
    some = speakers([0.5, 0.5], [0.9, 0.9]).assign(held_out_as=("group", ["p1", ""]))
    judged = HealthyRange(table).judge(some, Found)
    assert list(judged["verdict"].unstack()["dice L c"]) == [healthy.LOW, healthy.WITHIN]


def test_one_healthy_speaker_in_forty_falls_under_the_range():
    values = pd.DataFrame(np.random.default_rng(0).normal(0.8, 0.05, (6, 3000)))
    table = values[:5].assign(length=10, speaker=list("abcde"))
    low = prediction_range(table, pd.Series(0.025, values.columns), 10)["low"]
    expected = values[:5].mean() - stats.t.ppf(0.975, 4) * np.sqrt(1.2) * values[:5].std()
    np.testing.assert_allclose(low, expected)
    assert (values.iloc[5] < low).mean() == pytest.approx(0.025, abs=0.008)


def test_false_alarms_are_counted_on_speakers_left_out():
    table = portions()
    table.loc[(table["speaker"] == "h0") & (table["length"] == 5), ["dice L c", "c [+nasal]"]] = 0.1
    alarms = HealthyRange(table).false_alarms()
    assert alarms.to_numpy().tolist() == [[8, 1 / 8, 1 / 8], [8, 0, 0]]
