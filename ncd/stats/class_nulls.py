"""The nulls of class traits: ways of making random tables, against which the real one is tested."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ncd.core import budget, plugins
from ncd.core.errors import NcdError
from ncd.core.specs import describe
from ncd.stats import constants
from ncd.stats.design import Clusters, Design
from ncd.stats.significance import LEVEL, arrangements
from ncd.stats.targets import Traits


@dataclass(frozen=True)
class Draws:
    """Random concepts, each of which permutes the table's rows. Draw 0 is the real one.

    Attributes:
        name: What they are permuted among, for the column `null`.
        samples: The samples of the design on which all draws are scored.
        rows: `draw × class`: the row of the table that each class gets. Classes that have none of
            `samples` take no part. With `per_sample`, it is `draw × sample`, over `samples`.
        per_sample: Whether the rows are permuted among samples. That is slower.
        exact: Whether these are all possible draws, each once.
    """

    name: str
    samples: np.ndarray
    rows: np.ndarray
    per_sample: bool = False
    exact: bool = False

    def smallest_p(self, table: np.ndarray) -> tuple[float, np.ndarray]:
        """The share of draws that split the data as the real ones do: all concepts, and each."""
        weights = np.random.default_rng(0).integers(2**30, size=self.rows.shape[1]).astype(float)
        sums = np.array([np.bincount(rows, weights, len(table)) for rows in self.rows])
        # A split and its complement give sums of opposite sign, and the same detectors.
        splits = np.abs(sums @ signs(table))
        together = np.sort(splits, axis=1)
        whole = float((together == together[0]).all(axis=1).mean())
        return whole, (splits == splits[0]).mean(axis=0)


Null = Callable[[Design, int, np.random.Generator], Draws]


def permute_classes(design: Design, draws: int, random: np.random.Generator) -> Draws:
    """Permute the table's rows among the classes: would any split of the classes do as well?"""
    classes = _tested_classes(design)
    examples, kinds = _kinds(design.table[classes])
    if exact := arrangements(np.bincount(kinds)) <= draws + 1:
        others = [each for each in _orders(kinds.tolist()) if each != kinds.tolist()]
        orders = np.vstack([np.arange(len(kinds)), *examples[np.array(others, int)]])
    else:
        orders = np.tile(np.arange(len(kinds), dtype=np.int16), (draws + 1, 1))
        random.permuted(orders[1:], axis=1, out=orders[1:])
    rows = np.tile(np.arange(len(design.table), dtype=np.int16), (len(orders), 1))
    rows[:, classes] = classes[orders]
    return Draws("classes", design.equal_classes(classes), rows, exact=exact)


def permute_units(design: Design, draws: int, random: np.random.Generator) -> Draws:
    """Permute the labels among the independent units: would sampling noise do as well?

    A unit's samples of one class stay together. Units that have as many classes exchange them,
    in a random order. Rare classes stay rare.
    """
    cells = design.cells
    per_draw = max(constants.PERMUTED_SAMPLES // (draws + 1), constants.FEWEST_PERMUTED)
    quota = max(per_draw // len(design.table), constants.FEWEST_PER_CLASS)
    order, ranks = cells.by_class(cells.shared_first(random))
    chosen = np.sort(order[ranks < quota])
    _, firsts, cluster, classes = np.unique(
        cells.clusters[chosen], return_index=True, return_inverse=True, return_counts=True
    )
    # Short cells are noisier, so no class may have mostly shorter ones than another. The cells of
    # one cluster must be equal, or its offset would count for more on one side.
    shortest = np.minimum.reduceat(cells.sizes[chosen], firsts)
    lengths = np.minimum(shortest[cluster], cells.common_size())
    most = max(quota // (ranks.max() + 1), 1)
    samples = cells.sample_runs(chosen, lengths, random, most)
    budget.require(
        24 * draws * len(samples), f"Permuting labels {draws:,} times", "use fewer draws"
    )

    rows = np.tile(cells.labels[chosen].astype(np.int16), (draws + 1, 1))
    for count in np.unique(classes):
        own = np.flatnonzero(classes[cluster] == count)
        labels = rows[0, own].reshape(-1, count)
        donors = random.permuted(np.tile(np.arange(len(labels)), (draws, 1)), axis=1)
        permuted = labels[donors] if count == 1 else random.permuted(labels[donors], axis=2)
        rows[1:, own] = permuted.reshape(draws, -1)
    return Draws(design.unit, samples, rows.repeat(np.minimum(lengths, most), 1), per_sample=True)


def _has_enough_splits(table: np.ndarray, families: int) -> bool:
    """Whether permuting a table's rows could reach p ≤ 0.05 among so many families."""
    every = np.arange(len(table))
    design = Design(table, tuple(map(str, every)), every, every, "item")
    tried = permute_classes(design, constants.ENOUGH_TABLES - 1, np.random.default_rng(0))
    repeats = tried.smallest_p(table)[0] - (0 if tried.exact else 1 / len(tried.rows))
    return repeats * families <= LEVEL


def tested_tables(traits: Traits, usable: np.ndarray) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """For each family that has a concept with two sides, the classes and concepts of its test."""
    found = {}
    for number, run in enumerate(traits.families.runs.values()):
        classes, scored = traits.in_play(usable, run)
        if len(scored := run.start + scored):
            found[number] = classes, scored[_distinct_splits(traits.table[np.ix_(classes, scored)])]
    return found


def have_enough_splits(traits: Traits, usable: np.ndarray) -> dict[int, bool]:
    """By family, whether a test against other splits of its classes could be significant."""
    tables = {k: traits.table[np.ix_(*own)] for k, own in tested_tables(traits, usable).items()}
    return {family: _has_enough_splits(own, len(tables)) for family, own in tables.items()}


class FamilyDraws(NamedTuple):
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


def resolve_null(null: object) -> Null:
    """The null behind a name or an object."""
    found: Null = plugins.resolve("nulls", null)
    if not callable(found):
        raise NcdError(f"A null is a name or a callable, not {null!r}.")
    return found


def family_draws(
    traits: Traits,
    usable: np.ndarray,
    codes: np.ndarray,
    clusters: Clusters,
    null: object,
    draws: int,
    seed: int,
) -> Iterator[FamilyDraws]:
    """Ask the null, or a dict's null for each family, for the draws of those that are tested."""
    for number, (classes, scored) in tested_tables(traits, usable).items():
        family, asked = (
            list(traits.families.runs)[number],
            null[number] if isinstance(null, dict) else null,
        )
        rows = np.full(len(usable), -1, np.int16)
        rows[classes] = np.arange(len(classes))
        labels = rows[codes[clusters.samples]]
        own, table = labels >= 0, traits.table[np.ix_(classes, scored)]
        names = tuple(traits.classes[index] for index in classes)
        design = Design(table, names, labels[own], clusters.numbers[own], clusters.name, seed)
        # A family's draws do not depend on which other families the table has.
        random = np.random.default_rng([seed, zlib.crc32(family.encode())])
        drawn = checked_draws(resolve_null(asked)(design, draws, random), design, asked)
        taking_part = np.bincount(design.labels[drawn.samples], minlength=len(classes)) > 0
        permuted = drawn.rows if drawn.per_sample else drawn.rows[:, taking_part]
        permuted = (np.cumsum(taking_part, dtype=np.int16) - 1)[permuted]
        drawn = replace(drawn, samples=clusters.samples[own][drawn.samples], rows=permuted)
        yield FamilyDraws(number, scored, classes[taking_part], table[taking_part], drawn)


def checked_draws(drawn: Draws, design: Design, null: object) -> Draws:
    """Refuse draws that break the contract of the `ncd.nulls` seam."""

    def require(holds: Any, fault: str) -> None:
        if not holds:
            raise NcdError(f"The null {describe(null)} must {fault}.")

    require(isinstance(drawn, Draws), "return ncd.Draws")
    rows, labels = np.asarray(drawn.rows), design.labels[drawn.samples]
    real = labels if drawn.per_sample else np.arange(len(design.table))
    require(
        rows.ndim == 2 and np.array_equal(rows[0], real),
        "give the real rows as draw 0, the first of its `rows`",
    )
    taking_part = np.bincount(labels, minlength=len(design.table)) > 0
    permuted = rows if drawn.per_sample else rows[:, taking_part]
    require(
        0 <= permuted.min() <= permuted.max() < len(design.table),
        "give rows of the table, as numbers from 0",
    )
    used = np.zeros((len(rows), len(design.table)), bool)
    np.put_along_axis(used, permuted, True, axis=1)
    require(not used[:, ~taking_part].any(), "give only the rows of classes that have samples")
    require(not drawn.per_sample or used[:, taking_part].all(), "leave no class without samples")
    sides = np.hstack([design.table == 1, design.table == 0]).astype(np.float32)
    require((used @ sides).all(), "keep both sides of every concept in every draw")
    return replace(drawn, samples=np.asarray(drawn.samples), rows=rows)


def _distinct_splits(table: np.ndarray) -> np.ndarray:
    """The concepts without an earlier twin, which would take their neurons."""
    splits = signs(table).astype(np.int8)
    splits *= splits[np.abs(splits).argmax(axis=0), np.arange(splits.shape[1])]
    return np.sort(np.unique(splits, axis=1, return_index=True)[1])


def signs(table: np.ndarray) -> np.ndarray:
    """A table as 1 for present, -1 for absent and 0 for not applicable."""
    return np.nan_to_num(2 * table - 1)


def _tested_classes(design: Design) -> np.ndarray:
    """All classes, less a few rare ones that would make the others be cut down far more."""
    sizes = np.bincount(design.cells.labels)
    order = np.argsort(sizes, kind="stable")
    sides = np.hstack([design.table == 1, design.table == 0])[order]
    within_a_third = (3 * np.cumsum(sides, axis=0) <= sides.sum(axis=0)).all(axis=1)
    most = min(int(within_a_third.sum()), len(order) // 4)
    _, kinds = _kinds(design.table[order])
    splits = arrangements(np.bincount(kinds))
    fewest = np.clip(splits / 5, constants.FEWEST_TABLES, constants.ENOUGH_TABLES)
    while most and arrangements(np.bincount(kinds[most:])) < fewest:
        most -= 1
    return np.flatnonzero(sizes >= min(constants.LARGE_CLASS, sizes[order[most]] / 2))


def _kinds(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One row of each kind, and each row's kind."""
    _, examples, kinds = np.unique(signs(table), axis=0, return_index=True, return_inverse=True)
    return examples, kinds.ravel()


def _orders(kinds: list[int]) -> Iterator[list[int]]:
    """Every distinct order of a list with repeats, by the next-permutation rule."""
    order = sorted(kinds)
    while True:
        yield list(order)
        rise = next((i for i in range(len(order) - 2, -1, -1) if order[i] < order[i + 1]), None)
        if rise is None:
            return
        swap = max(i for i in range(rise + 1, len(order)) if order[i] > order[rise])
        order[rise], order[swap] = order[swap], order[rise]
        order[rise + 1 :] = reversed(order[rise + 1 :])
