"""Draws random concepts for each family, and scores every neuron for them."""

import operator
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ncd.analysis.clusters import Units
from ncd.analysis.ranked import dealt, standings
from ncd.analysis.subsets import Piece, Subsets, stored_pieces
from ncd.core import plugins
from ncd.core.errors import NcdError
from ncd.core.progress import progress_bar
from ncd.core.specs import describe
from ncd.core.threads import in_threads, one_blas_thread
from ncd.stats.design import Design
from ncd.stats.detectors import top_scores
from ncd.stats.nulls import Draws, Null, default_null, signs
from ncd.stats.scoring import Scoring, Traits
from ncd.stats.stack import Arrays

_CELLS_PER_TASK = 10_000_000


@dataclass(frozen=True, eq=False)
class FamilyTest:
    """One family's random concepts, lined up with a profile.

    Attributes:
        family: Its number among the families.
        concepts: The concepts that are tested, as numbers among all concepts.
        classes: The classes that take part, as numbers in the profile.
        table: Those classes × those concepts.
        draws: Rows of `table`, for samples of the activations.
    """

    family: int
    concepts: np.ndarray
    classes: np.ndarray
    table: np.ndarray
    draws: Draws


class Tops(NamedTuple):
    """Some `draw × concept × neuron` scores, with each neuron's top concept and its size."""

    layer: int
    neurons: slice
    draws: slice
    scores: np.ndarray
    concepts: np.ndarray
    sizes: np.ndarray


def resolve_null(null: Any, families: int = 1) -> Null:
    """The null behind a name or an object; for None, the default."""
    default = partial(default_null, families=families)
    found: Null = default if null is None else plugins.resolve("nulls", null)
    if not callable(found):
        raise NcdError(f"A null is a name or a callable, not {null!r}.")
    return found


def family_tests(
    traits: Traits,
    usable: np.ndarray,
    codes: np.ndarray,
    units: Units,
    null: Any,
    draws: int,
    seed: int,
) -> Iterator[FamilyTest]:
    """Ask the null for the draws of each family that has a concept with two sides."""
    in_play = [traits.in_play(usable, run) for run in traits.families.runs.values()]
    call = resolve_null(null, sum(len(scored) > 0 for _, scored in in_play))
    for number, (family, run) in enumerate(traits.families.runs.items()):
        classes, scored = in_play[number]
        if not len(scored):
            continue
        scored = scored[_unhidden(traits.cells[np.ix_(classes, run.start + scored)])]
        rows = np.full(len(usable), -1, np.int16)
        rows[classes] = np.arange(len(classes))
        labels = rows[codes[units.samples]]
        own, table = labels >= 0, traits.cells[np.ix_(classes, run.start + scored)]
        names = tuple(traits.classes[index] for index in classes)
        design = Design(table, names, labels[own], units.numbers[own], units.name, seed)
        # A family's draws do not depend on which other families the table has.
        random = np.random.default_rng([seed, zlib.crc32(family.encode())])
        drawn = checked_draws(call(design, draws, random), design, null)
        taking_part = np.bincount(design.labels[drawn.samples], minlength=len(classes)) > 0
        dealt = drawn.rows if drawn.per_sample else drawn.rows[:, taking_part]
        dealt = (np.cumsum(taking_part, dtype=np.int16) - 1)[dealt]
        drawn = replace(drawn, samples=units.samples[own][drawn.samples], rows=dealt)
        yield FamilyTest(
            number, run.start + scored, classes[taking_part], table[taking_part], drawn
        )


def _unhidden(table: np.ndarray) -> np.ndarray:
    """The concepts without an earlier twin, which would take their neurons."""
    splits = signs(table).astype(np.int8)
    splits *= splits[np.abs(splits).argmax(axis=0), np.arange(splits.shape[1])]
    return np.sort(np.unique(splits, axis=1, return_index=True)[1])


def checked_draws(drawn: Draws, design: Design, null: Any) -> Draws:
    """Refuse draws that break the contract of the `ncd.nulls` seam."""

    def require(holds: Any, fault: str) -> None:
        if not holds:
            raise NcdError(f"The null {describe(null or default_null)} must {fault}.")

    require(isinstance(drawn, Draws), "return ncd.Draws")
    rows, labels = np.asarray(drawn.rows), design.labels[drawn.samples]
    real = labels if drawn.per_sample else np.arange(len(design.table))
    require(
        rows.ndim == 2 and np.array_equal(rows[0], real),
        "give the real rows as draw 0, the first of its `rows`",
    )
    taking_part = np.bincount(labels, minlength=len(design.table)) > 0
    dealt = rows if drawn.per_sample else rows[:, taking_part]
    require(
        0 <= dealt.min() <= dealt.max() < len(design.table),
        "deal rows of the table, as numbers from 0",
    )
    used = np.zeros((len(rows), len(design.table)), bool)
    np.put_along_axis(used, dealt, True, axis=1)
    require(not used[:, ~taking_part].any(), "deal only the rows of classes that have samples")
    require(not drawn.per_sample or used[:, taking_part].all(), "leave no class without samples")
    sides = np.hstack([design.table == 1, design.table == 0]).astype(np.float32)
    require((used @ sides).all(), "keep both sides of every concept in every draw")
    return replace(drawn, samples=np.asarray(drawn.samples), rows=rows)


def sweep(
    tests: Sequence[FamilyTest],
    scoring: Scoring,
    profile: xr.Dataset,
    subsets: Subsets | None,
    visit: Callable[[FamilyTest, Tops], None],
) -> None:
    """Score every neuron for every draw of some tests. `visit` is called by one thread at a time.

    Without `subsets`, the profile's own statistics serve for every test.
    """
    turn, stop = threading.Lock(), threading.Event()
    total = profile.sizes["neuron"] * sum(len(test.draws.rows) for test in tests)

    def show(test: FamilyTest, piece: Piece, first: int, scores: np.ndarray) -> None:
        draws = slice(first, first + len(scores))
        tops = Tops(piece.layer, piece.neurons, draws, scores, *top_scores(scores))
        with turn:
            visit(test, tops)
            bar.update(tops.sizes.size)

    def score_tables(test: FamilyTest, piece: Piece, scored: Any, own: slice) -> None:
        for first, scores in scored(test.draws.rows[own]):
            if stop.is_set():
                return
            show(test, piece, own.start + first, scores)

    def tasks() -> Iterator[Callable[[], None]]:
        by_class = [test for test in tests if not test.draws.per_sample]
        for test, piece, statistics in _class_statistics(by_class, scoring, profile, subsets):
            scored = scoring.of_random_tables(statistics, test.classes, test.table)
            # A large table's draws are shared out, or a few wide pieces would leave cores idle.
            step = max(1, _CELLS_PER_TASK // test.table.size)
            for first in range(0, len(test.draws.rows), step):
                yield partial(score_tables, test, piece, scored, slice(first, first + step))

    with one_blas_thread(), progress_bar("Testing against chance", total, "scores") as bar:
        try:
            list(in_threads(operator.call, tasks()))
        finally:
            stop.set()  # or the threads would work on after Ctrl-C
        for test in tests:
            if test.draws.per_sample and subsets:
                for piece, scores in _dealt_scores(test, scoring, subsets):
                    show(test, piece, piece.draws.start, scores)


def _dealt_scores(
    test: FamilyTest, scoring: Scoring, subsets: Subsets
) -> Iterator[tuple[Piece, np.ndarray]]:
    """Score the samples again under each draw's labels."""
    samples, rows, concepts = test.draws.samples, test.draws.rows, test.table.shape[1]
    if scoring.shares_sorts:
        for whole in dealt(subsets, test.table, samples, rows):
            yield from ((each, each.statistics.take("scores")) for each in whole.in_runs(concepts))
        return
    for whole in subsets.deal(samples, test.classes.astype(np.int16)[rows]):
        for piece in whole.in_runs(concepts):
            yield piece, scoring.of_table(piece.statistics, test.classes, test.table)


def _class_statistics(
    tests: list[FamilyTest], scoring: Scoring, profile: xr.Dataset, subsets: Subsets | None
) -> Iterator[tuple[FamilyTest, Piece, Arrays]]:
    """Each test's statistics: the profile's if it uses all samples, and else new ones."""
    counts, fresh = profile["counts"].values, []
    for test in tests:
        whole = len(test.draws.samples) == counts[test.classes].sum()
        if subsets is None or (whole and subsets.is_stored):
            yield from ((test, piece, piece.statistics[0]) for piece in stored_pieces(profile))
        elif scoring.shares_sorts and scoring.sums_over(test.table):
            pieces = standings(subsets, test.draws.samples, test.classes)
            yield from ((test, piece, piece.statistics[0]) for piece in pieces)
        else:
            fresh.append(test)
    if fresh and subsets:
        keys = [test.draws.samples.tobytes() for test in fresh]
        distinct = dict(zip(keys, fresh, strict=True))
        places = [list(distinct).index(key) for key in keys]
        for piece in subsets.reduce([[subsets.of(t.draws.samples) for t in distinct.values()]]):
            for test, place in zip(fresh, places, strict=True):
                yield test, piece, piece.statistics[place]
