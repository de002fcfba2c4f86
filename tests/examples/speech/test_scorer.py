from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import torch

from examples.speech_phones.blocks import block_frames, stretches
from examples.speech_phones.evaluation import CrossValidation
from examples.speech_phones.scorer import fit_line
from examples.speech_phones.scoring import per_trait
from examples.speech_phones.shallow import Design, Shallow
from examples.speech_phones.traits import healthy_range

AVERAGE, ATTENTIVE = Design("average", "second", 64), Design("attentive", "speaker", 64)


def planted():
    """Speakers whose first neuron follows their rating, under much noise."""
    rng = np.random.default_rng(0)
    rating = pd.Series(rng.uniform(1, 9, 30), [f"s{index}" for index in range(30)])
    blocks = {
        name: torch.from_numpy(rng.standard_normal((60, 2, 3), np.float32)) for name in rating.index
    }
    for name, own in blocks.items():
        own[..., 0] += rating[name] / 4
    return blocks, rating


def validate(blocks, rating, design=AVERAGE):
    return CrossValidation.run(blocks, rating, rating.index.to_series(), [design], [40], seed=0)


def test_calibration_cures_the_pull_toward_the_mean():
    blocks, rating = planted()
    tested = validate(blocks, rating)
    assert np.polyfit(rating, tested.predictions(calibrated=False)[rating.index], 1)[0] < 0.6
    assert np.polyfit(rating, tested.predictions()[rating.index], 1)[0] == pytest.approx(1, abs=0.1)


def test_a_test_speakers_rating_has_no_say_in_its_score():
    blocks, rating = planted()
    changed, top = rating.copy(), rating.idxmax()
    changed[top] = 10  # Its rank stays, and so do the folds.
    before, after = (validate(blocks, each).predictions() for each in (rating, changed))
    assert before[top] == after[top]
    assert (before != after).sum() > 20


def test_a_scorer_without_signal_gives_the_mean():
    slope, intercept, _ = fit_line(np.array([3.0, 2, 1]), np.array([1.0, 5, 9]))
    assert (slope, intercept) == (0, 5)


@pytest.mark.parametrize("design", [AVERAGE, ATTENTIVE])
def test_shapley_against_its_definition(design):
    torch.manual_seed(0)
    model, blocks = Shallow(3, design).eval(), 3 * torch.randn(2, 4, 3)
    pooled = model.pool(blocks)

    def worth(present):
        mask = torch.tensor([index % 3 in present for index in range(pooled.shape[1])])
        return model.score(model.hidden(pooled * mask)).mean().item()

    exact = np.zeros(3)
    for order in permutations(range(3)):
        for place, neuron in enumerate(order):
            exact[neuron] += (worth(order[: place + 1]) - worth(order[:place])) / 6
    base, values = model.shapley(blocks, orders=400)
    np.testing.assert_allclose(values, exact, atol=0.01)
    assert base + values.sum() == pytest.approx(model(blocks).mean().item(), abs=1e-3)


def test_a_neuron_with_two_traits_gives_half_to_each():
    detectors = pd.DataFrame(
        {"layer": ["FC2", "FC2", "FC3"], "unit": [7, 7, 7], "concept": ["a", "b", "a"]}
    )
    assert per_trait(np.array([2.0, 5.0]), detectors).to_dict() == {"a": 6, "b": 1}


def test_blocks_keep_short_pauses_and_drop_breaks():
    speech = np.zeros(1500, bool)
    speech[100:200] = speech[240:400] = speech[1000:1040] = speech[1400:1402] = True
    assert stretches(speech) == [range(100, 400), range(1000, 1040)]
    np.testing.assert_array_equal(block_frames(range(100, 400)).ravel(), np.arange(100, 400))
    assert set(block_frames(range(1000, 1040)).ravel()) == set(range(1000, 1040))


def test_one_healthy_speaker_in_forty_falls_under_the_range():
    anps = pd.DataFrame(np.random.default_rng(0).normal(0.8, 0.05, (6, 8000)))
    assert (anps.iloc[5] < healthy_range(anps[:5])["lowest"]).mean() == pytest.approx(0.025, 0.2)
    assert healthy_range(anps[:2])["lowest"].isna().all()
