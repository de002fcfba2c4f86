from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from examples.speech_phones.blocks import block_spans, stretches
from examples.speech_phones.evaluation import CrossValidation, table2
from examples.speech_phones.scorer import PENALTIES, fit_scorer
from examples.speech_phones.scoring import Scale, per_trait

NAMES = pd.Series(names := [f"s{index}" for index in range(30)], names)


def planted(width=40):
    """Speakers whose inputs follow their rating, under noise."""
    rng = np.random.default_rng(0)
    rating = pd.Series(rng.uniform(1, 9, 30), NAMES.index)
    return rng.standard_normal((30, width)) + rating.to_numpy()[:, None] / 4, rating


def test_the_scorer_is_ridge_regression_on_standardised_inputs():
    rows, rating = planted()
    scorer = fit_scorer({"a": rows}, rating, NAMES, seed=0)
    new = np.random.default_rng(1).standard_normal((5, 40))
    scale = (rows.std(axis=0) + 0.1 * rows.std(axis=0).mean()) * np.sqrt(40)
    fits = [Ridge(each).fit(rows / scale, rating).predict(new / scale) for each in PENALTIES]
    assert sum(np.allclose(each, scorer.raw({"a": new})) for each in fits) == 1


def test_speech_unlike_the_rated_speakers_is_noticed():
    rows, rating = planted()
    scorer = fit_scorer({"a": rows[:20]}, rating[:20], NAMES, seed=0)
    assert sum(scorer.is_unusual({"a": row[None]}) for row in rows[20:]) <= 2
    assert all(scorer.is_unusual({"a": row[None] + 3 * (-1) ** np.arange(40)}) for row in rows[20:])


def test_a_test_speakers_rating_has_no_say_in_its_score():
    rows, rating = planted()
    changed, top = rating.copy(), rating.idxmax()
    changed[top] = 10  # Its rank stays, and so do the folds.
    tests = [CrossValidation(each, NAMES, 0) for each in (rating, changed)]
    before, after = (each.predictions({"a": rows}) for each in tests)
    assert before[top] == after[top]
    assert (before != after).sum() > 20
    assert before.corr(rating) > 0.9
    blocks = dict(zip(names, rows[:, None].repeat(3, axis=1).astype(np.float32), strict=True))
    before, after = (each.papers_network(blocks, [8]).query("set == 'test'") for each in tests)
    own = before["speaker"] == top
    assert before["score"][own].tolist() == after["score"][own].tolist()
    assert before["score"].corr(before["rated"]) > 0.85
    assert table2(before)["mae_second"].item() == pytest.approx(before["miss"].abs().mean())


def test_visits_of_one_person_do_not_flatter_the_scorer():
    rng, persons = np.random.default_rng(0), pd.Series(np.arange(30) // 2, names)
    rows, rating = rng.standard_normal((15, 200))[persons], rng.uniform(1, 9, 15)[persons]
    rating = pd.Series(rating, names)
    assert CrossValidation(rating, persons, 0).predictions({"a": rows}).corr(rating) < 0.5
    assert fit_scorer({"a": rows}, rating, persons, 0).error > 0.8 * rating.std()


def test_shapley_against_its_definition():
    rows, rating = planted(3)
    scorer, new = fit_scorer({"a": rows}, rating, NAMES, seed=0), np.array([[3.0, -1, 2]])

    def worth(present):
        return scorer.raw({"a": np.where(np.isin(range(3), present), new, rows)}).mean()

    exact = np.zeros(3)
    for order in permutations(range(3)):
        for place, neuron in enumerate(order):
            exact[neuron] += (worth(order[: place + 1]) - worth(order[:place])) / 6
    np.testing.assert_allclose(scorer.shapley({"a": new})["a"][0], exact)
    assert scorer.base == pytest.approx(worth(()))


def test_a_neuron_with_two_traits_gives_half_to_each():
    detectors = pd.DataFrame(
        {"layer": ["FC3", "FC2", "FC2"], "unit": 7, "concept": ["a", "b", "a"], "sign": [1, -1, 1]}
    )
    values = pd.Series({("FC2", 7): 2.0, ("FC3", 7): 5.0})
    assert per_trait(values, detectors).to_dict() == {"[+a]": 6, "[−b]": 1}


def test_the_clear_end_of_a_scale_is_named_only_where_it_shows():
    rows, rating = planted()
    clarity = pd.Series(rows.mean(axis=1), names)
    unrelated = pd.Series(np.random.default_rng(1).random(30), names)
    ends = [Scale.of(each, clarity, NAMES).clear_end for each in (rating, 10 - rating, unrelated)]
    assert ends == ["higher", "lower", ""]


@pytest.mark.parametrize("step", [0.01, 0.02])
def test_blocks_keep_short_pauses_and_drop_breaks(step):
    times = (np.arange(round(15 / step)) + 0.5) * step
    spans = [(1, 2), (2.4, 4), (10, 10.4), (14, 14.02)]
    found = stretches(np.any([(a < times) & (times < b) for a, b in spans], axis=0), step)
    np.testing.assert_allclose(
        [(e.start * step, e.stop * step) for e in found], [(1, 4), (10, 10.4)]
    )
    blocks = block_spans(found[0], step)
    assert [len(each) * step for each in blocks] == pytest.approx([1, 1, 1])
    assert list(np.concatenate(blocks)) == list(found[0])
