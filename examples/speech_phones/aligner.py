"""Places a transcript's words in its audio, and marks what it cannot place."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby

import numpy as np

import ncd

from .acoustics import FRAMES_PER_SECOND, load_model
from .decoding import RATE
from .graph import Graph
from .language import Language
from .lexicon import Lexicon, Word
from .recording import Recording
from .search import Piece, Search
from .textgrids import Interval

# The search keeps up to 55 MB for each minute.
LONGEST_MINUTES = 60
# As the Montreal Forced Aligner writes them. Every language must skip that phone.
UNPLACED_WORD, UNPLACED_PHONE = "<unk>", "spn"
# Speech that fits worse is searched again with more trust in the transcript, or else its worst
# sounds would pass for something that the transcript lacks.
CLEAR_FIT, TRUST = 2.0, 2.0
# Bounds on `Piece.order`. Between them lie both wrong words and very unclear speech.
WRONG_ORDER, DOUBTFUL_ORDER = 0.17, 0.2
# Little speech proves little: the lower bound falls by this over the root of the seconds.
ORDER_MARGIN = 0.08


@dataclass(frozen=True)
class Placement:
    """The tiers `words` and `phones`, the transcript's number of words, and those left out."""

    tiers: dict[str, list[Interval]]
    words: int
    unplaced: list[str]
    doubtful: bool


class Aligner:
    """Finds the words and phones of a transcript in its audio."""

    def __init__(self, language: Language) -> None:
        self.lexicon = Lexicon(language)
        self.model = load_model(self.lexicon.folder)

    def place(self, recording: Recording) -> Placement:
        """Align a recording. A transcript that seems to be of other speech is refused."""
        if recording.seconds > 60 * LONGEST_MINUTES:
            raise ncd.NcdError(f"longer than {LONGEST_MINUTES} minutes; cut it into passages")
        words = self.lexicon.words(recording.words())
        if not words:
            raise ncd.NcdError(
                "no transcript; put one in a .txt file of the same name, or in the corpus's `text`"
            )
        if not any(word.plain for word in words):
            raise ncd.NcdError("the transcript has no word that can be pronounced")
        samples = recording.samples()
        if not samples.any():
            raise ncd.NcdError("the audio is silent")
        graph, path, pieces = self._search(words, self.model.features(samples))
        if not pieces or _wrong(pieces):
            raise ncd.NcdError("the transcript does not fit the audio; check that it is its own")
        refuted = np.zeros(len(path), bool)
        for piece in pieces:
            refuted[piece.frames] = _wrong([piece])
        tiers, placed = self._tiers(graph, path, refuted, recording.seconds or len(samples) / RATE)
        if not placed:
            raise ncd.NcdError("no word of the transcript was found in the audio")
        found = {id(graph.words[index]) for index in placed}
        real = [word for word in words if not word.is_mark]
        unplaced = [word.text for word in real if id(word) not in found]
        doubtful = any(each.order < DOUBTFUL_ORDER and not _wrong([each]) for each in pieces)
        return Placement(tiers, len(real), unplaced, doubtful)

    def _search(
        self, words: list[Word], features: np.ndarray
    ) -> tuple[Graph, np.ndarray, list[Piece]]:
        search = Search(Graph(words, self.model), features)
        path = search.best_path()
        pieces = search.pieces(path)
        if pieces and not _wrong(pieces) and np.median([each.fit for each in pieces]) < CLEAR_FIT:
            search = Search(Graph(words, self.model, TRUST), features)
            path = search.best_path()
        return search.graph, path, pieces

    def _tiers(
        self, graph: Graph, path: np.ndarray, refuted: np.ndarray, seconds: float
    ) -> tuple[dict[str, list[Interval]], set[int]]:
        """The tiers, and the indices of the words in them."""
        states = [graph.states[index] for index in path]
        heard = {state.word for state in states if state.phone}
        placed = heard - {states[at].word for at in np.flatnonzero(refuted) if states[at].phone}
        # Where a word is missing, what sounds like a pause may be that word, said faintly.
        unsure = set(graph.announced)
        for index in set(range(len(graph.words))) - placed:
            unsure |= {index, index + 1}
        # Each frame's word and phone, with their places, which tell equal neighbours apart.
        labels: dict[str, list[tuple]] = {"words": [], "phones": []}
        for state, wrong in zip(states, refuted, strict=True):
            word: tuple = ("",)
            phone: tuple = ("",)
            if state.phone and state.word in placed:
                word = (graph.words[state.word].text, state.word)
                phone = (
                    self.lexicon.written.get(state.phone, state.phone),
                    state.word,
                    state.progress,
                )
            elif wrong or state.phone or state.sound < 0 or state.word in unsure:
                word, phone = (UNPLACED_WORD,), (UNPLACED_PHONE,)
            labels["words"].append(word)
            labels["phones"].append(phone)
        return {name: _intervals(each, seconds) for name, each in labels.items()}, placed


def _wrong(pieces: list[Piece]) -> bool:
    seconds = [piece.seconds for piece in pieces]
    order = np.average([piece.order for piece in pieces], weights=seconds)
    return bool(order < WRONG_ORDER - ORDER_MARGIN / sum(seconds) ** 0.5)


def _intervals(labels: list[tuple], seconds: float) -> list[Interval]:
    """Runs of frames with one label. Pauses are left out."""
    intervals, frame = [], 0
    for (text, *_), run in groupby(labels):
        start = frame / FRAMES_PER_SECOND
        frame += len(list(run))
        if text and start < seconds:
            intervals.append((start, min(frame / FRAMES_PER_SECOND, seconds), text))
    return intervals
