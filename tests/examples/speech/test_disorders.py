import numpy as np
import pytest

from examples.speech_phones.alignments import to_segments
from examples.speech_phones.disorders import DISORDERS


@pytest.mark.parametrize("name", DISORDERS)
def test_only_the_damaged_phones_change_and_more_with_strength(name, french):
    disorder = DISORDERS[name]
    segments = to_segments([(0, 0.4, "a"), (0.4, 0.6, disorder.phones[0]), (0.6, 1, "a")], french)
    times = np.arange(16_000) / 16_000
    voice = sum(np.sin(2 * np.pi * 150 * k * times) / k for k in range(1, 20)).astype(np.float32)
    changes = [
        disorder.apply(voice, segments, french.classes, strength, np.random.default_rng(0)) - voice
        for strength in (0, 0.3, 1)
    ]
    assert np.abs(changes[0]).max() < 1e-4
    assert np.abs(changes[2][(times < 0.38) | (times > 0.62)]).max() < 1e-4
    assert 1e-3 < changes[1].std() < changes[2].std()
