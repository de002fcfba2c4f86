"""All the ways in which a transcript may have been said, as a graph of states.

Between any two words there may be a pause, or sound that the transcript lacks, and any word may
be left out. Costs are in nats. They are high enough that a badly pronounced word keeps its place.
"""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

import numpy as np

from .acoustics import SILENT_PHONE, AcousticModel
from .lexicon import Word

PAUSE_COST = 20.0
# To begin a stretch of other sound. That is likelier at either end of a recording.
OTHER_COST, OTHER_AT_EDGE_COST = 60.0, 25.0
# To begin leaving words out, and for each phone of those words.
SKIP_COST, SKIPPED_PHONE_COST = 40.0, 8.0
# To start or end within a word.
CUT_COST = 10.0

# States that are not the model's: one that takes no time, any sound, and any sound where the
# transcript announces one.
JUNCTION, OTHER, ANNOUNCED = -1, -2, -3


class State(NamedTuple):
    """`word` counts the words with a pronunciation. A state without `phone` comes before it.

    `progress` is the share of the word that is said by the middle of the phone.
    """

    sound: int
    word: int
    phone: str = ""
    progress: float = 0.0


class _Edge(NamedTuple):
    """The first or last state of a word, where it is said between or before certain phones."""

    state: int
    left: str
    right: str


class Graph:
    """States in the order of the transcript, each with the states that lead to it, at a cost.

    `trust` in the transcript multiplies the cost to begin leaving it.
    """

    def __init__(self, transcript: list[Word], model: AcousticModel, trust: float = 1) -> None:
        self.model, self.trust = model, trust
        self.states: list[State] = []
        self.sources: list[list[tuple[int, float]]] = []
        self.words = [word for word in transcript if word.plain]
        counted = np.cumsum([bool(word.plain) for word in transcript])
        self.announced = {
            int(at) for at, word in zip(counted, transcript, strict=True) if not word.plain
        }
        skipping = [SKIPPED_PHONE_COST * len(word.plain[0]) for word in self.words]
        ends: list[_Edge] = []
        skips: list[tuple[int, float]] = []
        for index in range(len(self.words) + 1):
            skipped = self._add(State(JUNCTION, index), skips)
            after_gap = self._gap(index, ends, skipped)
            if index < len(self.words):
                skips = [
                    (skipped, skipping[index]),
                    (after_gap, skipping[index] + trust * SKIP_COST),
                ]
                ends = self._word(index, ends, after_gap)

        self.sounds = np.array([state.sound for state in self.states])
        progress = np.array([state.word + state.progress for state in self.states])
        lengths = np.cumsum([0, *(len(word.plain[0]) for word in self.words)])
        self.phones_before = before = np.interp(progress, range(len(lengths)), lengths)
        self.start_costs = self._end_costs(progress, before)
        self.start_costs += trust * OTHER_AT_EDGE_COST * (self.sounds == OTHER)
        self.end_costs = self._end_costs(len(self.words) - progress, lengths[-1] - before)

    def _end_costs(self, words: np.ndarray, phones: np.ndarray) -> np.ndarray:
        """The cost for each state to be the first, or the last, and so leave out this much."""
        in_word = np.array([bool(state.phone) for state in self.states])
        # Only the outermost word can be cut. A sliver of it costs as much as leaving it out.
        cut = CUT_COST * (phones > 1) + self.trust * SKIP_COST * words**3
        whole = self.trust * SKIP_COST * (words > 0)
        costs = np.where(in_word, cut, whole) + SKIPPED_PHONE_COST * phones
        return np.where((self.sounds == JUNCTION) | (in_word & (words > 1)), np.inf, costs)

    def _add(self, state: State, sources: list[tuple[int, float]]) -> int:
        stay = [] if state.sound == JUNCTION else [(len(self.states), 0.0)]
        self.states.append(state)
        self.sources.append(stay + sources)
        return len(self.states) - 1

    def _chain(self, states: list[State], sources: list[tuple[int, float]]) -> int:
        """Add states that follow each other, and give the last."""
        for state in states:
            sources = [(self._add(state, sources), 0.0)]
        return sources[0][0]

    def _gap(self, index: int, ends: list[_Edge], skipped: int) -> int:
        """Add what may lie before a word, and give the state that leads out of it."""
        entries = [end.state for end in ends if end.right == SILENT_PHONE] + [skipped]
        at_edge = index in (0, len(self.words))
        sound, cost = OTHER, OTHER_AT_EDGE_COST if at_edge else OTHER_COST
        if index in self.announced:
            sound, cost = ANNOUNCED, 0.0
        pause = len(self.states) + len(self.model.silence) - 1
        other = (
            self._chain(
                [State(each, index) for each in self.model.silence],
                [(each, 0.0 if at_edge else PAUSE_COST) for each in entries]
                + [(pause, PAUSE_COST), (pause + 1, 0.0)],
            )
            + 1
        )
        self._add(State(sound, index), [(each, self.trust * cost) for each in (*entries, pause)])
        return self._add(State(JUNCTION, index), [(each, 0.0) for each in (pause, other, skipped)])

    def _word(self, index: int, ends: list[_Edge], after_gap: int) -> list[_Edge]:
        """Add each pronunciation. Its outer phones come once for each neighbour they may have."""
        word = self.words[index]
        following = [each for word in self.words[index + 1 : index + 2] for each in word.plain]
        onsets = sorted({phones[0] for phones in following})
        new_ends = []
        for phones in word.plain + word.linked:
            entries = {SILENT_PHONE: [after_gap]}
            for end in ends:
                if end.right == phones[0]:
                    entries.setdefault(end.left, []).append(end.state)
            for position, phone in enumerate(phones):
                first, last = position == 0, position == len(phones) - 1
                # A liaison cannot come before a pause.
                rights = onsets + [SILENT_PHONE] * (phones in word.plain)
                exits, progress = [], (position + 0.5) / len(phones)
                for left, right in product(entries, rights if last else [phones[position + 1]]):
                    sounds = self.model.states_of(phone, left, right, "ibes"[first + 2 * last])
                    state = self._chain(
                        [State(sound, index, phone, progress) for sound in sounds],
                        [(each, 0.0) for each in entries[left]],
                    )
                    exits.append(_Edge(state, phone, right))
                entries = {phone: [each.state for each in exits]}
            new_ends += exits
        return new_ends
