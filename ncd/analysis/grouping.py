"""The rule for groups: what each concept's test holds fixed, and what it counts as independent."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse, special

from ncd.analysis.clusters import clusters_of, covariate, names_someone, numbered, whole_numbers
from ncd.analysis.dependence import Dependence
from ncd.core.checks import as_list
from ncd.core.errors import unknown
from ncd.core.names import class_name
from ncd.stats import constants
from ncd.stats.design import Clusters
from ncd.stats.fixed import (
    CELLS,
    COPIED_ROWS,
    COPIES,
    RUNS,
    FixedEffects,
    Grouping,
    fixes,
    indicators,
    joint,
    renumbered,
    spline_freedom,
)
from ncd.stats.sample_nulls import share_of_repeats
from ncd.stats.significance import LEVEL
from ncd.stats.targets import Annotated
from ncd.store.activations import Activations

# Some concepts of whole families, and how they are tested.
Grouped = tuple[np.ndarray, Grouping]
Names = str | Iterable[str] | None
Columns = dict[str, np.ndarray]
# What becomes of a group. One that is passed over fixes the concept, but may not be its cluster.
_FREE, _FIXED, _CLUSTER, _PASSED_OVER = range(4)


class Asked(NamedTuple):
    """The arguments of a call that say what to do with groups."""

    by: str | None = None
    within: tuple[str, ...] = ()
    exempt: tuple[str, ...] = ()

    @classmethod
    def of(cls, by: str | None, within: Names, exempt: Names) -> "Asked":
        """From a call's arguments."""
        return cls(by, tuple(as_list(within)), tuple(as_list(exempt)))

    @property
    def stored_within(self) -> str | list[str] | None:
        """`within` as a result's settings have it: nothing, one name, or a list."""
        return list(self.within) if len(self.within) > 1 else next(iter(self.within), None)

    def check(self, acts: Activations) -> None:
        """Refuse names that the samples lack."""
        for names, known in (
            ([self.by] * (self.by is not None), ("item", *acts.groups)),
            (self.within, ("label", *acts.groups, "item", "position")),
            (self.exempt, (*acts.groups, "position", "copies", "runs")),
        ):
            if strangers := [name for name in names if name not in known]:
                raise unknown("group", strangers[0], known)


def coarsest(acts: Activations, made: Iterable[Grouping], by: str | None) -> Clusters:
    """What controls and bands move: `by`, or else the coarsest column that any test moved."""
    names = [by] if by else sorted({each.by for each in made}) or ["item"]
    return min((clusters_of(acts, name) for name in names), key=lambda each: len(each.values))


def groupings(
    acts: Activations, targets: Annotated, asked: Asked, by_class: Mapping[int, bool] | None = None
) -> Iterator[Grouped]:
    """How each concept is tested that is known on any sample.

    `by_class` says for each family whether the classes are its clusters. By default they are if
    they fix it and have enough splits, unless `by` is given.
    """
    groups = _groups(acts, targets, asked)
    dependence = Dependence(acts, groups.levels["item"])
    copies = [] if "copies" in asked.exempt else dependence.copies()
    for concepts, known in targets.by_known_samples():
        if not len(samples := np.flatnonzero(known)):
            continue
        rule = _GroupRule(targets, concepts, samples, groups, asked, by_class)
        for state in rule.states():
            grouping = rule.grouping(state, [renumbered(each[samples]) for each in copies])
            own = concepts[state.columns]
            looked_at = grouping, rule.weights(state), targets.family_of[own]
            for families, runs, inflation in (
                () if "runs" in asked.exempt else dependence.runs(*looked_at)
            ):
                clusters = pruned([*grouping.clusters.items(), (RUNS, runs)])
                is_serial = np.isin(targets.family_of[own], families)
                yield own[is_serial], grouping._replace(clusters=clusters, inflation=inflation)
                own = own[~is_serial]
            if len(own):
                yield own, grouping


class _Groups(NamedTuple):
    """All that can be a group, by name.

    Attributes:
        levels: Each sample's, with -1 for unknown.
        covariates: The values of those that are measurements.
        numbers: The values of those that may be measurements or codes.
    """

    levels: Columns
    covariates: Columns
    numbers: Columns


def _groups(acts: Activations, targets: Annotated, asked: Asked) -> _Groups:
    needed, tested = {asked.by or "item", *asked.within}, _kinds_asked(targets)
    groups = _Groups({"label": numbered(acts.codes)}, {}, {})
    names = {*acts.groups, "position"} - {*asked.exempt} | needed | {"item"}
    for name in sorted(names - {"label"}):
        levels = numbered(column := acts.column(name))
        values = covariate(column, name in asked.within and name in acts.groups)
        is_concept = name in tested and (values is not None or levels.max() < 2)
        is_label = not names_someone(name) and _spells_the_label(acts, column, levels)
        if name not in needed and (is_concept or is_label):
            continue
        groups.levels[name] = levels
        may_measure = name in {*acts.groups} - needed - tested and not names_someone(name)
        if values is not None:
            groups.covariates[name] = values
        elif may_measure and (values := whole_numbers(column)) is not None:
            groups.numbers[name] = values
    return groups


def _kinds_asked(targets: Annotated) -> set[str]:
    """The columns that are concepts, apart from those that say who or where."""
    names = {each.column for each in targets.concepts} | {*targets.families.concepts}
    return {name for name in names if not names_someone(name)}


def _spells_the_label(acts: Activations, column: np.ndarray, numbers: np.ndarray) -> bool:
    """Whether a group is the label again, by its names or its numbers."""
    if not 0 < numbers.max() < len(acts.classes) or not fixes(acts.codes, numbers):
        return False
    codes, firsts = np.unique(acts.codes, return_index=True)
    values = column[firsts].astype(int) if column.dtype == bool else column[firsts]
    spelled = list(map(class_name, values.tolist()))
    return spelled in ([acts.classes[code] for code in codes], list(map(str, codes)))


class _State(NamedTuple):
    """Some concepts, of whole families, for which the rule has decided alike so far.

    Attributes:
        left: Each concept's sum of squares, with the `fixed` groups taken out.
        shares: By fixed group, the most that it explained of a family, beyond chance.
    """

    columns: np.ndarray
    left: np.ndarray
    fixed: Columns
    clusters: Columns
    shares: dict[str, float]
    passed_over: str = ""


class _GroupRule:
    """Takes the groups from the coarsest to the finest, for concepts that share their samples.

    A group is held fixed if what is left of a concept varies inside its levels, and else it is a
    cluster. The test is valid either way, so the choice only decides its power.
    """

    def __init__(
        self,
        targets: Annotated,
        concepts: np.ndarray,
        samples: np.ndarray,
        groups: _Groups,
        asked: Asked,
        by_class: Mapping[int, bool] | None,
    ) -> None:
        self._samples, self._asked, self._by_class = samples, asked, by_class
        self._weights = targets.weights(concepts, samples, 4)
        self._families, self._tests = targets.family_of[concepts], len(targets.families.runs)
        self._columns = np.array([targets.concepts[each].column for each in concepts], object)
        self._tested = _kinds_asked(targets)
        levels, covariates, numbers = groups
        self._covariates = {name: own[samples] for name, own in covariates.items()}
        self._numbers = {name: own[samples] for name, own in numbers.items()}
        self._gaps = {name: 1 * (own[samples] < 0) for name, own in levels.items() if own.min() < 0}
        # Where a group is unknown, it has a level of its own.
        self._levels = {name: renumbered(own[samples] + 1) for name, own in levels.items()}
        self._whole = FixedEffects(len(samples), []).left(self._weights)

    def weights(self, state: _State) -> sparse.csc_array:
        """`sample × concept`."""
        is_all = len(state.columns) == self._weights.shape[1]
        return self._weights if is_all else self._weights[:, state.columns]

    def states(self) -> list[_State]:
        """What is decided for all concepts."""
        within, levels, covariates = self._asked.within, self._levels, self._covariates
        state = _State(np.arange(len(self._whole)), self._whole, {}, {}, {})
        for name in dict.fromkeys([*within, *covariates]):
            values = covariates.get(name, levels[name])
            (state,) = self._decided(state, name, values, self._left(state, values), _FIXED)
        states, names = [state], levels.keys() - {"item", "position", *within}
        for name in self._numbers:
            states = [each for state in states for each in self._trend(state, name)]
        for name in sorted(names, key=lambda name: (levels[name].max(), name in covariates, name)):
            # A covariate that repeats, such as a speaker's age, marks a group as well.
            if 0 < levels[name].max() < (len(self._samples) - 1) / (1 + (name in covariates)):
                states = [each for state in states for each in self._group(state, name)]
        for step in (self._cells, self._items, self._positions):
            states = [each for state in states for each in step(state)]
        return states

    def grouping(self, state: _State, copies: list[np.ndarray]) -> Grouping:
        """The result, with any ways to number the `copies` among the samples."""
        finest = {"item"} if "item" in state.fixed and state.clusters else set()
        given = [name for name in (self._asked.by or "item", "item") if name not in finest]
        ways = [*((name, self._levels[name]) for name in given), *state.clusters.items()]
        named = (self._owner(name) for name, _ in ways if name in self._levels.keys() - {"label"})
        columns = pruned([(name, self._levels[name]) for name in named])
        clusters = pruned([*ways, *zip((COPIES, COPIED_ROWS), copies, strict=False)])
        if "label" in clusters and next(iter(clusters)) in state.fixed:
            clusters = {"label": clusters["label"]} | clusters  # speakers who say every class
        shares = {"": constants.CONFOUNDING} | state.shares | dict.fromkeys(self._asked.within, 0)
        by, confound = next(iter(columns), "item"), max(shares, key=shares.__getitem__)
        return Grouping(self._samples, state.fixed, clusters, by, 1, confound, state.passed_over)

    def _owner(self, name: str) -> str:
        """A column; or for a measurement such as age, the people who have it."""
        is_measured = name in self._covariates | self._numbers and name != self._asked.by
        people = filter(names_someone, self._levels if is_measured else ())
        owners = [each for each in people if fixes(self._levels[each], self._levels[name])]
        return min(owners, key=lambda each: self._levels[each].max(), default=name)

    def _trend(self, state: _State, name: str) -> Iterator[_State]:
        """Whole numbers are a covariate too for a concept that goes with their size.

        Their levels are then no random sample, as a neuron may go with their size as well. But a
        concept that takes up one range of consecutive numbers shows how a lab counts its subjects.
        """
        values, levels = self._numbers[name], self._levels[name]
        left, between = self._left(state, values), state.left - self._left(state, levels)
        count, terms = levels.max() + 1, spline_freedom(levels.max() + 1)
        share = ((state.left - left) / np.where(between > 0, between, np.inf)).clip(0, 1)
        trends = special.betaincc(terms / 2, (count - 1 - terms) / 2, share) <= constants.TREND
        if (np.diff(np.unique(values)) == 1).sum() >= constants.CONSECUTIVE * count:
            ordered = self.weights(state)[:, trends].tocsr()[np.argsort(values, kind="stable")]
            trends[trends] = (ordered[1:] != ordered[:-1]).sum(axis=0) > 2
        choices = _FIXED * (self._share(state, state.left * trends) > 0)
        return self._decided(state, name, values, left, choices)

    def _group(self, state: _State, name: str) -> Iterator[_State]:
        levels, count = self._levels[name], self._levels[name].max() + 1
        if name == "label" and (self._by_class is not None or self._asked.by):
            moved = [(self._by_class or {}).get(each) for each in self._families[state.columns]]
            return self._decided(state, name, levels, state.left, _CLUSTER * np.array(moved, bool))
        if any(fixes(levels, own) for own in state.clusters.values()):
            return iter([state])
        inside = self._share(state, left := self._left(state, levels))
        hardly = inside < constants.HARDLY_VARIES
        # What varies inside the levels must rest on more clusters than what varies between them.
        varies = inside * self._finest(state, levels, inside) > count * (1 - inside)
        varies &= ~hardly | (count < constants.FEW_LEVELS)
        choices = np.where(varies, _FIXED, _CLUSTER)
        if name == "label":  # detectors of what the label implies are real
            choices = np.where(hardly, _CLUSTER, _FREE)
        if name == "label" or name in self._tested:
            # The few kinds that a lab asks about, such as dog and cat, are no sample of many.
            choices[self._lacks_splits(state, levels, choices == _CLUSTER)] = _PASSED_OVER
        is_free = (self._columns[state.columns] == name) | (self._share(state, state.left) == 0)
        if name in self._gaps:  # a tumour's grade does not fix who has a tumour
            is_free |= self._share(state, self._left(state, self._gaps[name])) == 0
        return self._decided(state, name, levels, left, choices * ~is_free)

    def _cells(self, state: _State) -> Iterator[_State]:
        """Crossed groups can act together, so their cells are a group too."""
        factors = {name: own for name, own in state.fixed.items() if own.dtype.kind != "f"}
        cells = joint([np.zeros(len(self._samples), np.int32), *factors.values()])
        if not max(map(np.max, factors.values()), default=0) < cells.max() < len(cells) - 1:
            return iter([state])
        inside = self._share(state, left := self._left(state, cells))
        varies = inside > constants.CHEAP_CELLS * (cells.max() >= constants.FEW_CELLS)
        varies |= factors.keys() <= {*self._asked.within}
        choices = np.where(varies, _FIXED, _CLUSTER)
        return self._decided(state, CELLS.join(factors), cells, left, choices)

    def _items(self, state: _State) -> Iterator[_State]:
        """Clusters such as words cut through the items, which are then a group like any other."""
        is_cut = any(not fixes(self._levels["item"], own) for own in state.clusters.values())
        return self._group(state, "item") if is_cut and "item" not in state.fixed else iter([state])

    def _positions(self, state: _State) -> Iterator[_State]:
        """Hair is near the top of most photographs, and overlaps any neuron that fires there."""
        levels = self._levels.get("position", np.zeros(1, int))
        count, size = levels.max(), len(levels)
        if "position" in state.fixed or not 0 < count < size / constants.FEWEST_PER_POSITION:
            return iter([state])
        inside = self._share(state, left := self._left(state, levels))
        leans = inside < 1 - (count + 3 * np.sqrt(2 * count)) / size
        # A concept that the position largely fixes is about the position.
        choices = np.where(inside > 1 - constants.FIXED_BY_POSITION, _FIXED, _PASSED_OVER)
        choices *= leans & (self._share(state, state.left) > 0)
        return self._decided(state, "position", levels, left, choices)

    def _decided(
        self, state: _State, name: str, values: np.ndarray, left: np.ndarray, choices: ArrayLike
    ) -> Iterator[_State]:
        """A state for each choice that is made of a group. Held fixed, it would leave `left`."""
        choices = np.broadcast_to(choices, left.shape)
        explained = 1 - self._share(state, left) - (self._share(state, state.left) == 0)
        by_chance = 0 if values.dtype.kind == "f" else values.max() / len(values)
        for choice in np.unique(choices):
            own = choices == choice
            made = state._replace(columns=state.columns[own], left=state.left[own])
            if choice == _FIXED:
                share = {name: float(explained[own].max() - by_chance)}
                fixed = state.fixed | {name: values}
                made = made._replace(left=left[own], fixed=fixed, shares=state.shares | share)
            elif choice == _CLUSTER:
                made = made._replace(clusters=state.clusters | {name: values})
            elif choice == _PASSED_OVER:
                made = made._replace(passed_over=state.passed_over or name)
            yield made

    def _left(self, state: _State, group: np.ndarray) -> np.ndarray:
        """The concepts' sums of squares, if one more group were held fixed."""
        fixed = FixedEffects(len(group), [*state.fixed.values(), group])
        return fixed.left(self.weights(state))

    def _share(self, state: _State, left: np.ndarray) -> np.ndarray:
        """Per concept, the mean share that is `left` of its family, as it was. 0 if nothing was."""
        families = renumbered(self._families[state.columns])
        shares = np.bincount(families, left / np.where(state.left > 0, state.left, np.inf))
        return np.asarray((shares / np.maximum(np.bincount(families, state.left > 0), 1))[families])

    def _finest(self, state: _State, outer: np.ndarray, inside: np.ndarray) -> np.ndarray:
        """Per concept, the size of a group in `outer` that nearly fixes it, or the samples'."""
        found, count = np.full(len(inside), len(self._samples)), outer.max() + 1
        whole = state._replace(left=self._whole[state.columns], fixed={})
        for name, levels in self._levels.items():
            size = levels.max() + 1
            matters = (
                count < size and ((inside > 0) & (inside * size <= count * (1 - inside))).any()
            )
            if matters and fixes(levels, outer):
                hardly = self._share(whole, self._left(whole, levels)) < constants.HARDLY_VARIES
                hardly &= self._columns[state.columns] != name
                found[hardly] = np.minimum(found[hardly], size)
        return found

    def _lacks_splits(self, state: _State, levels: np.ndarray, asked: np.ndarray) -> np.ndarray:
        """Of the concepts that are `asked` about, those whose family could not be significant."""
        sums = (indicators(levels).T @ self.weights(state)[:, asked]).toarray()
        splits, has_enough = (sums.T / np.bincount(levels)).round(1), np.zeros(len(asked))
        smallest_p = np.array([share_of_repeats(own, np.zeros(len(own), int)) for own in splits])
        has_enough[asked] = smallest_p * self._tests <= LEVEL
        return np.asarray(asked & (self._share(state, has_enough) == 0))


def pruned(ways: Collection[tuple[str, np.ndarray]]) -> Columns:
    """Some ways to cluster from the coarsest on, less those that lie inside another."""
    kept = Columns()
    for name, numbers in sorted(ways, key=lambda way: -(np.bincount(way[1]) ** 2.0).sum()):
        if not any(fixes(numbers, own) for own in kept.values()):
            kept[name] = numbers
    return kept
