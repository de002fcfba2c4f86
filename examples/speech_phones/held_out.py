"""Measures the held-out healthy speakers, as recorded and under poor conditions.

Dice rises with the length of the speech, so they are measured on portions of several lengths.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

import ncd

from . import traits
from .activations import record_frames
from .conditions import CONDITIONS, heard_under
from .corpus import Recording, by_speaker
from .run import Run

AS_RECORDED = "as recorded"
# Seconds of phones. Poor conditions are tried on fewer speakers and lengths, to save time.
LENGTHS, POOR_LENGTHS = (5, 10, 20, 40, 80, 160), (5, 10, 20, 40)
SPEAKERS, POOR_SPEAKERS = 40, 8
PORTIONS, POOR_PORTIONS = 3, 1


def measure_healthy(run: Run, found: ncd.Dissection) -> pd.DataFrame:
    """A row per portion of a held-out speaker: `condition`, `speaker`, `length`, Dice and ANPS."""
    held_out = by_speaker(run.recordings("validation", "test"))
    longest = sorted(held_out, key=lambda name: -traits.aligned_seconds(held_out[name]))
    comparisons, keys = [], []
    for place, name in enumerate(longest[:SPEAKERS]):
        for condition in (AS_RECORDED, *(CONDITIONS if place < POOR_SPEAKERS else ())):
            for length, acts in _portions(run, held_out[name], condition):
                comparisons.append(ncd.compare(found, acts))
                keys.append((condition, name, length))
    table = pd.DataFrame(keys, columns=["condition", "speaker", "length"])
    if not comparisons:
        return table
    whole = traits.joined(comparisons)
    measures = [traits.dice_table(whole), traits.anps_table(whole, "anps_uncapped")]
    return pd.concat([table, *(each.reset_index(drop=True) for each in measures)], axis=1)


def _portions(
    run: Run, recordings: Sequence[Recording], condition: str
) -> Iterator[tuple[int, ncd.Activations]]:
    poor = condition != AS_RECORDED
    lengths, most = (POOR_LENGTHS, POOR_PORTIONS) if poor else (LENGTHS, PORTIONS)
    so_far = np.cumsum([traits.aligned_seconds([each]) for each in recordings])
    if so_far[-1] < lengths[0]:
        return
    needed = recordings[: int(np.searchsorted(so_far, lengths[-1] + 1)) + 1]
    audio = heard_under(condition) if poor else Recording.samples
    acts = record_frames(run, run.front_end.utterances(needed, audio))
    for length in lengths:
        frames = round(length / run.front_end.frame_seconds)
        for number in range(min(most, len(acts) // frames)):
            yield length, acts.select(np.arange(len(acts)) // frames == number)
