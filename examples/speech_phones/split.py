"""Who trains, who validates, who tests, and which segments are set aside for dissection."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain, zip_longest

import numpy as np

import ncd

from .corpus import Recording, by_speaker, in_portions
from .language import SILENCE, Language

# BREF-Int, the papers' reference set, has 85,000 frames of 31 phones.
MOST_SECONDS_PER_PHONE = 27.0
SHARE_OF_SPEECH = 0.1
MOST_OF_A_PHONE = 0.25
HELD_OUT_SECONDS, LEAST_SHARE_SECONDS = 600, 30


def split_speakers(
    speakers: Sequence[str], validation: Sequence[str], test: Sequence[str]
) -> dict[str, str]:
    """Give each speaker a role, by names or glob patterns.

    A role without patterns gets a tenth of the speakers, the same for every training seed. In a
    small corpus it gets up to a fifth, since the healthy range rests on both roles.
    """
    roles = dict.fromkeys(sorted(speakers), "train")
    named = {"test": test, "validation": validation}
    for role, patterns in named.items():
        for pattern in patterns:
            matches = matching(list(roles), pattern)
            if both := [name for name in matches if roles[name] not in ("train", role)]:
                raise ncd.NcdError(f"{both[0]!r} is named for both validation and test.")
            roles |= dict.fromkeys(matches, role)
    free = [name for name, role in roles.items() if role == "train"]
    np.random.default_rng(0).shuffle(free)
    share = max(1, len(roles) // 10, min(5, len(roles) // 5))
    for role in (role for role, patterns in named.items() if not patterns):
        roles |= dict.fromkeys(free[:share], role)
        free = free[share:]
    if not free:
        raise ncd.NcdError(
            f"None of the {len(roles)} speaker(s) is left to train on: "
            "training, validation and test each need a speaker of their own."
        )
    return roles


def matching(speakers: Sequence[str], pattern: str) -> list[str]:
    """The speaker of this name, or those that fit it as a glob pattern."""
    if pattern in speakers:
        return [pattern]
    if found := [name for name in speakers if fnmatchcase(name, pattern)]:
        return found
    raise ncd.NcdError(f"No speaker matches {pattern!r}. There are: {', '.join(speakers[:10])}…")


def worth_encoding(
    recordings: Sequence[Recording], roles: dict[str, str], minutes: float
) -> list[Recording]:
    """The recordings that a run with an encoder uses, since encoding is most of its work.

    The training speakers take turns, up to `minutes` in all. A held-out speaker gives ten minutes.
    A recording that is longer than its speaker's share is cut short.
    """
    kept, queues = [], []
    share = max(60 * minutes / list(roles.values()).count("train"), LEAST_SHARE_SECONDS)
    for name, own in by_speaker(recordings).items():
        if roles[name] == "train":
            order = np.random.default_rng(0).permutation(len(own))
            queues.append([own[index].head(share) for index in order])
        else:
            kept += next(in_portions((e.head(HELD_OUT_SECONDS) for e in own), HELD_OUT_SECONDS))
    turns = [list(filter(None, turn)) for turn in zip_longest(*queues)]
    # If not all get a turn, names must not decide who does: they often begin with the sex.
    np.random.default_rng(0).shuffle(turns[0])  # type: ignore[arg-type]
    kept += next(in_portions(chain.from_iterable(turns), 60 * minutes))
    return sorted(kept, key=lambda each: each.name)


def reference_segments(
    recordings: Sequence[Recording], language: Language, seed: int, spare_for_training: bool = True
) -> dict[str, list[int]]:
    """Whole segments, as indices per recording: equal time per phone, taken from speakers in turn.

    A rare phone falls short, so that most of it is left for training.
    """
    rng = np.random.default_rng(seed)
    rows = language.trait_rows
    pools: dict[str, dict[str, list]] = defaultdict(lambda: defaultdict(list))
    totals: dict[str, float] = defaultdict(float)
    for speaker, own in by_speaker(recordings).items():
        for recording in own:
            segments = recording.segments
            assert segments is not None
            for index in np.flatnonzero(segments.classes > SILENCE).tolist():
                phone = rows[segments.classes[index]]
                seconds = segments.ends[index] - segments.starts[index]
                pools[phone][speaker].append((recording.name, index, seconds))
                totals[phone] += seconds
    if not totals:
        raise ncd.NcdError("The training speakers' alignments hold silence alone.")
    share, most = (SHARE_OF_SPEECH, MOST_OF_A_PHONE) if spare_for_training else (1, 1)
    quota = min(MOST_SECONDS_PER_PHONE, share * sum(totals.values()) / len(totals))
    chosen = defaultdict(list)
    for phone in sorted(pools):
        queues = list(pools[phone].values())
        for queue in (queues, *queues):
            rng.shuffle(queue)
        left = min(quota, most * totals[phone])
        for name, index, seconds in filter(None, chain.from_iterable(zip_longest(*queues))):
            if left <= 0:
                break
            chosen[name].append(index)
            left -= seconds
    return {name: sorted(indices) for name, indices in sorted(chosen.items())}


def masked(recording: Recording, indices: Sequence[int], *, keep: bool) -> Recording:
    """A recording with labels on these segments alone (`keep`), or on all but these."""
    assert recording.segments is not None
    listed = np.isin(np.arange(len(recording.segments.classes)), indices)
    return replace(recording, segments=recording.segments.keeping(listed == keep))
