"""The best path through a transcript's graph, and a test that the transcript is the audio's.

Time and memory are linear in the length of the audio.
"""

from __future__ import annotations

from typing import NamedTuple

import numba
import numpy as np
from scipy.special import logsumexp

from .acoustics import FRAMES_PER_SECOND
from .graph import ANNOUNCED, JUNCTION, OTHER, Graph

# A block of frames is searched within this many states of the best so far: about 150 words.
BLOCK_FRAMES, REACH = 300, 4500
# Wrong words fit a little too. A path counts as ahead only if its phones earned more than this.
PHONE_WORTH = 15.0
# What other sound costs for each frame, against an even mixture of all speech sounds.
OTHER_FRAME_COST, ANNOUNCED_FRAME_COST = 2.5, 1.0
# A pause within other sound costs a little, so that one beside it stays a pause.
QUIET_FRAME_COST = 0.5
# The test shuffles bits of audio about as long as a phone, within pieces of 10 to 20 s.
PIECE_FRAMES, BIT_FRAMES, SHUFFLES = 1000, 12, 8
# It looks at no more of one pause, or of an interviewer's question, than this.
LONGEST_STAY_FRAMES = 150


class Piece(NamedTuple):
    """A stretch of a path, and how far the audio bears it out.

    `fit` is its words' log likelihood for each frame, against an even mixture of speech sounds.
    `order` is how much better they fit the audio than its shuffled bits, as a share of the
    contrast between speech sounds there: about 0.1 for wrong words, and 0.7 for clear, right ones.
    """

    frames: slice
    seconds: float
    fit: float
    order: float


class Search:
    """Viterbi search of one recording's features."""

    def __init__(self, graph: Graph, features: np.ndarray) -> None:
        self.graph, self.features = graph, features
        self.timed = graph.sounds != JUNCTION
        self.offsets = np.cumsum([0, *map(len, graph.sources)])
        self.sources = np.array([source for row in graph.sources for source, _ in row])
        self.costs = np.array([cost for row in graph.sources for _, cost in row])

    def best_path(self) -> np.ndarray:
        """The graph's state at each frame."""
        totals = -self.graph.start_costs
        blocks = []
        for start in range(0, len(self.features), BLOCK_FRAMES):
            best = int((totals - PHONE_WORTH * self.graph.phones_before).argmax())
            band = slice(max(best - REACH, 0), best + REACH)
            totals[: band.start] = totals[band.stop :] = -np.inf
            scores, columns, _ = self._scores(slice(start, start + BLOCK_FRAMES), band)
            blocks.append((band.start, self._advance(totals, band, scores, columns)))
        state = int((totals - self.graph.end_costs).argmax())
        path = []
        for low, choices in reversed(blocks):
            for row in choices[::-1]:
                while not self.timed[state]:
                    state = self.sources[self.offsets[state] + row[state - low]]
                path.append(state)
                state = self.sources[self.offsets[state] + row[state - low]]
        return np.array(path[::-1])

    def pieces(self, path: np.ndarray) -> list[Piece]:
        """Test a path piece by piece: shuffled audio spoils the fit of right words most."""
        sounds = self.graph.sounds[path]
        spoken = ~np.isin(sounds, [*self.graph.model.silence, ANNOUNCED])
        times = np.arange(len(path))
        arrived = np.maximum.accumulate(times * (path != np.roll(path, 1)))
        kept = times - arrived < LONGEST_STAY_FRAMES
        counted = np.flatnonzero(kept & spoken)
        groups = np.array_split(counted, max(len(counted) // PIECE_FRAMES, 1))
        cuts = [0, *(group[0] for group in groups[1:]), len(path)]
        return [
            self._piece(path, slice(start, stop), kept, spoken)
            for start, stop, group in zip(cuts, cuts[1:], groups, strict=False)
            if len(group)
        ]

    def _piece(self, path: np.ndarray, span: slice, kept: np.ndarray, spoken: np.ndarray) -> Piece:
        frames = span.start + np.flatnonzero(kept[span])
        states, moved = path[frames], np.flatnonzero(spoken[frames])
        # Within a recording, a piece starts and ends where the path does.
        starts, ends = np.full((2, len(self.timed)), -np.inf)
        starts[states[0]] = ends[states[-1]] = 0
        low, high = states.min(), states.max() + 1
        if span.start == 0:
            starts, low = -self.graph.start_costs, max(low - REACH, 0)
        if span.stop == len(path):
            ends, high = -self.graph.end_costs, high + REACH
        band = slice(low, high)
        scores, columns, contrast = self._scores(frames, band)

        def total(scores: np.ndarray) -> float:
            totals = np.full(len(starts), -np.inf)
            totals[band] = starts[band]
            self._advance(totals, band, scores, columns)
            return (totals + ends).max()

        rng = np.random.default_rng(0)
        bits = np.array_split(moved, max(len(moved) // BIT_FRAMES, 4))
        shuffled, chance = scores.copy(), []
        for _ in range(SHUFFLES):
            shuffled[moved] = scores[np.concatenate([bits[i] for i in rng.permutation(len(bits))])]
            chance.append(total(shuffled))
        in_words = moved[self.graph.sounds[states[moved]] >= 0]
        return Piece(
            span,
            len(moved) / FRAMES_PER_SECOND,
            scores[in_words, columns[states[in_words] - low]].sum() / max(len(in_words), 1),
            (total(scores) - np.mean(chance)) / contrast[moved].sum(),
        )

    def _scores(self, frames: slice | np.ndarray, band: slice) -> tuple[np.ndarray, ...]:
        """Log likelihoods against the mixture, each state's column, and each frame's contrast."""
        model = self.graph.model
        sounds, columns = np.unique(self.graph.sounds[band], return_inverse=True)
        wanted = np.concatenate([sounds.clip(0), model.silence, model.speech])
        scores = model.scores(self.features[frames], wanted)
        mixture = logsumexp(scores[:, -len(model.speech) :], 1, 1 / len(model.speech), True)
        scores, quiet, speech = np.split(scores - mixture, [len(sounds), -len(model.speech)], 1)
        quiet = quiet.max(1, keepdims=True) - QUIET_FRAME_COST
        scores[:, sounds == OTHER] = np.maximum(quiet, -OTHER_FRAME_COST)
        scores[:, sounds == ANNOUNCED] = np.maximum(quiet, -ANNOUNCED_FRAME_COST)
        return np.ascontiguousarray(scores, np.float32), columns, -speech.mean(1)

    def _advance(
        self, totals: np.ndarray, band: slice, scores: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        edges = self.timed, self.offsets, self.sources, self.costs
        return _viterbi(totals, band.start, scores, columns, *edges)


@numba.njit(cache=True)
def _viterbi(
    totals: np.ndarray,
    low: int,
    scores: np.ndarray,
    columns: np.ndarray,
    timed: np.ndarray,
    offsets: np.ndarray,
    sources: np.ndarray,
    costs: np.ndarray,
) -> np.ndarray:
    """Move `totals` on, in place, and give the source that each state chose at each frame."""
    choices = np.zeros((len(scores), len(columns)), np.uint8)
    high = low + len(columns)
    earlier = totals.copy()
    for frame in range(len(scores)):
        for state in range(low, high):
            earlier[state] = totals[state]
        for state in range(low, high):
            # A junction takes no time, so it follows the states before it within the frame.
            best, choice, is_timed = -np.inf, 0, timed[state]
            for edge in range(offsets[state], offsets[state + 1]):
                source = sources[edge]
                total = (earlier[source] if is_timed else totals[source]) - costs[edge]
                if total > best:
                    best, choice = total, edge - offsets[state]
            choices[frame, state - low] = choice
            totals[state] = best + scores[frame, columns[state - low]] if is_timed else best
    return choices
