"""`HealthyLimit`: the contrast that each group keeps, and how rarely a healthy one is so low."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from ncd.analysis.annotation_scorer import AnnotationScorer
from ncd.analysis.individuals import Individuals, numbered
from ncd.analysis.readouts import add_readouts, readout_runs
from ncd.analysis.study import Study
from ncd.core import budget
from ncd.core.display import series
from ncd.core.errors import listing
from ncd.core.progress import progress_bar
from ncd.reduce.block import span_of
from ncd.reduce.subsets import Weights
from ncd.stats import constants
from ncd.stats.contrasts import CellContrasts, Nesting, less_means
from ncd.stats.fixed import joint
from ncd.stats.overlap import ratio
from ncd.stats.prediction import Contrasts, Prediction

VARIABLES = ("contrast", "contrast_healthy", "contrast_p", "contrast_least_p")
# Inputs without noise must not turn rounding into a finding.
_LEAST_VARIANCE = 1e-8


class HealthyLimit:
    """Sets the `groups` of a `study` against the `individuals` of the `healthy` one.

    `groups` has each sample's group from 0 to `count`, and `left_out` marks those not to use.
    """

    def __init__(
        self,
        healthy: Study,
        study: Study,
        groups: np.ndarray,
        left_out: np.ndarray,
        individuals: Individuals,
        seed: int,
    ) -> None:
        self._healthy, self._study, self._individuals = healthy, study, individuals
        self._groups, self._count, self._left_out = groups, int(groups.max()) + 1, left_out
        self._random = np.random.default_rng(seed)
        self._nestings = cache(partial(_nestings, healthy, study, groups, individuals))
        # The concepts whose limit rests on the controls, and on the assumed spread.
        self._controlled, self._assumed = set[int](), set[int]()

    def run(self) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
        """The variables that `compare` gives."""
        _, _, concepts, sides = self._study.detectors.members()
        followed = np.unique(concepts)
        # The third side stands for the detectors of both together.
        found = np.full((len(VARIABLES), self._count, self._study.scorer.concepts, 3), np.nan)
        kept = 1 - self._optimism().reshape(-1, 2) if len(followed) else np.zeros(0)
        samples = len(self._healthy.acts) + len(self._study.acts)
        with progress_bar("Judging losses", len(followed), "concepts") as bar:
            for run in readout_runs(len(followed), samples, 2):
                readouts = (_readouts(each, followed[run]) for each in (self._healthy, self._study))
                for concept, ours, theirs in zip(followed[run], *readouts, strict=True):
                    own = np.unique(sides[concepts == concept]).tolist()
                    parts = {side: [side] for side in own} | ({2: own} if len(own) > 1 else {})
                    for side, part in parts.items():
                        found[:, :, concept, side] = self._judged(
                            concept,
                            ours[part].sum(0),
                            theirs[part].sum(0),
                            kept[concept, part].min(),
                        )
                    bar.update(1)
        dims: tuple[str, ...] = ("group", "concept", "sign")
        variables = {k: (dims, each[..., :2]) for k, each in zip(VARIABLES, found, strict=True)}
        return variables | {"contrast_joint_p": (dims[:2], found[2, ..., 2])}

    def sentence(self) -> str:
        """What the limit rests on and what was counted as independent, once it has `run`."""
        columns, population, _ = self._individuals
        said = ["takes the groups as the whole population"] * population
        if self._controlled:
            sizes = (f"{each.max() + 1:,} values of {name!r}" for name, each in columns.items())
            said.append(f"rests on the spread among the reference's {series(sizes)}")
        if self._assumed:
            names = [self._study.rule.families.concepts[each] for each in sorted(self._assumed)]
            some = f" for {listing(names, 3)}" * bool(self._controlled - self._assumed)
            said.append(
                f"uses an assumed spread{some}, as the reference does not show how healthy groups "
                f"differ (about {constants.ASSUMED_SPREAD[0]:.0%}, updated by any groups that lie "
                "above the reference)"
            )
        units = series(map(repr, dict.fromkeys([*columns, "item"])))
        return f"The limit {series([*said, f'counts {units} as independent'])}."

    def _judged(
        self, concept: int, ours: np.ndarray, theirs: np.ndarray, kept: float
    ) -> np.ndarray:
        """`variable × group`, from the read-outs of the reference and of the groups.

        Where several columns could name the individuals, the least favourable counts.
        """
        values = [_values(each, concept) for each in (self._healthy, self._study)]
        values[1][self._left_out] = np.nan
        found = np.array(
            [
                each
                for column in self._individuals.columns or [""]
                for each in self._by_column(column, concept, values, ours, theirs, kept)
            ]
        )
        if not len(found):
            return np.full((len(VARIABLES), self._count), np.nan)
        worst = np.take_along_axis(found, np.nan_to_num(found[:, 2:3], nan=-1).argmax(0)[None], 0)[
            0
        ]
        worst[3] = np.fmax.reduce(found[:, 3])
        return np.asarray(worst)

    def _by_column(
        self,
        column: str,
        concept: int,
        values: list[np.ndarray],
        ours: np.ndarray,
        theirs: np.ndarray,
        kept: float,
    ) -> Iterator[np.ndarray]:
        """`variable × group`, by each prediction that applies if this column names individuals."""
        (_, population, shown), known = self._individuals, ~np.isnan(values[0])
        inside, overall = (
            less_means(values[0][known], self._nestings(column, each)[0].strata[known])
            for each in (True, False)
        )
        # An attribute of individuals has no contrast inside one, so they are its sampling units.
        split = bool(column) and bool(
            inside @ inside >= constants.VARIES_INSIDE * overall @ overall
        )
        our_cells, their_cells, owners = self._nestings(column, split)
        expected = self._expected(known, inside if split else overall, values, ours)
        reference = CellContrasts(
            our_cells, our_cells.cells.max() + 1, values[0], ours, expected[0]
        )
        compared = CellContrasts(their_cells, len(owners), values[1], theirs, expected[1])
        noise, whole = reference.noise(), reference.expected.sum()
        if not (whole > 0 and (compared.expected > 0).any()):
            return

        def total(per_cell: np.ndarray) -> np.ndarray:
            return np.bincount(owners, per_cell, self._count)

        sizes, implied = total(compared.expected), reference.implied(noise)
        variances = np.max([*map(total, [*compared.sandwiches, compared.implied(noise)])], axis=0)
        has = sizes > 0
        shares = (total(compared.expected**2)[has] / sizes[has] ** 2).clip(max=1)
        groups = _contrasts(total(compared.observed), variances, sizes)._replace(shares=shares)
        controls = _contrasts(reference.observed, implied, reference.expected)
        centre, doubt = reference.observed.sum() / whole, implied.sum() / whole**2

        predictions, count = [], len(controls.values)
        if split and count >= constants.FEWEST_CONTROLS:
            predictions.append((Prediction.from_controls(controls), groups))
            self._controlled.add(concept)
        elif population and not split:
            predictions.append((Prediction.without_spread(centre, doubt), groups))
        if not (predictions and shown):
            # Each group then departs as a whole, however many individuals it has.
            each_one = groups._replace(shares=np.ones_like(shares))
            count = min(count, constants.FEWEST_CONTROLS) if split else constants.FEWEST_CONTROLS
            predictions.append((Prediction.assumed(each_one, centre, doubt, count), each_one))
            self._assumed.add(concept)

        doubts = self._class_doubts(values[1], compared, noise.sides)[has] / sizes[has] ** 2
        sure = kept * (1 - constants.LEAST_LOSS * population)
        for prediction, own in predictions:
            found = np.full((len(VARIABLES), self._count), np.nan)
            found[0, has], found[1, has] = own.values, kept * prediction.centre
            for row, each in ((2, own), (3, own._replace(values=0 * own.values))):
                found[row, has] = prediction.p_values(each, sure, doubts, noise.freedom)
            yield found

    def _expected(
        self, known: np.ndarray, weights: np.ndarray, values: list[np.ndarray], ours: np.ndarray
    ) -> list[np.ndarray]:
        """The read-out that the reference expects of its own samples, and of the groups'."""
        if isinstance(self._healthy.scorer, AnnotationScorer):
            slope = ratio(weights @ ours[known], weights @ weights)
            return [slope * each for each in values]
        codes, classes = self._healthy.scorer.codes, len(self._healthy.scorer.usable)
        means = ratio(np.bincount(codes, ours, classes), np.bincount(codes, minlength=classes))
        return [means[each.scorer.codes] for each in (self._healthy, self._study)]

    def _class_doubts(
        self, values: np.ndarray, compared: CellContrasts, sides: np.ndarray
    ) -> np.ndarray:
        """Per group, the variance of its expected sum, as the means of small classes are noisy."""
        if isinstance(self._healthy.scorer, AnnotationScorer):
            return np.zeros(self._count)
        counts, known = self._healthy.found.profile["counts"].values, ~np.isnan(values)
        cells = self._groups[known] * len(counts) + self._study.scorer.codes[known]
        sums = np.bincount(cells, compared.weights, self._count * len(counts))
        sums = sums.reshape(self._count, -1)
        return np.asarray((sums**2 * sides[1 * (sums > 0)] / counts.clip(1)).sum(axis=1))

    def _optimism(self) -> np.ndarray:
        """Per signed concept, the share of the detectors' scores that may be the reference's luck.

        Detectors are chosen again on halves of the reference, and score less on the whole.
        """
        study, scorer = self._healthy, self._healthy.scorer
        kinds = [*self._individuals.columns.values(), numbered(study.acts, "item")]
        clusters = next(
            (each for each in kinds if each.max() + 1 >= constants.FEWEST_STAND_INS),
            np.arange(len(study.acts)),
        )
        firsts = (
            self._random.permutation(clusters.max() + 1) % 2 for _ in range(constants.HALVINGS)
        )
        halves = (Weights(clusters, (2 * a).astype(np.uint8)) for b in firsts for a in (b, 1 - b))
        pieces = (
            p for some in budget.batched(halves, scorer.load) for p in scorer.rescore(some, 1)
        )
        whole, sums = study.found.scores.values, np.zeros((2, 2 * scorer.concepts))
        for piece in study.watched("Choosing again", pieces, 2 * constants.HALVINGS):
            for _, scores in scorer.in_runs(piece):
                choices = study.rule.detect(scores, piece.layer).choices
                half, _, neuron = places = np.nonzero(choices >= 0)
                concept = (chosen := choices[places]) // 2
                both = scores[half, concept, neuron], whole[piece.neurons][neuron, concept]
                for total, each in zip(sums, both, strict=True):
                    total += np.bincount(
                        chosen, np.nan_to_num(each) * (1 - chosen % 2 * 2), len(total)
                    )
        optimism = np.nan_to_num(1 - ratio(sums[1], sums[0]))
        return np.asarray((constants.LUCK_FACTOR * optimism).clip(0, 1))


def _readouts(study: Study, concepts: np.ndarray) -> np.ndarray:
    """`concept × side × sample`: the detectors' summed normalised activations, times their sign."""
    neurons, _, owners, sides = study.detectors.members()
    layers, units, low, high = (
        study.found.profile[name].values[neurons] for name in ("layer", "unit", "low", "high")
    )
    wanted, weights = np.isin(owners, concepts), (1 - 2 * sides) / span_of(low, high)
    rows = 2 * np.searchsorted(concepts, owners) + sides
    totals = np.zeros((2 * len(concepts), len(study.acts)))
    for layer in dict.fromkeys(layers[wanted]):
        own = wanted & (layers == layer)
        matrix = (rows[own] == np.arange(len(totals))[:, None]) * weights[own]
        add_readouts(totals, study.acts, layer, units[own], matrix)
    return totals.reshape(len(concepts), 2, -1)


def _nestings(
    healthy: Study,
    study: Study,
    groups: np.ndarray,
    individuals: Individuals,
    column: str,
    split: bool,
) -> tuple[Nesting, Nesting, np.ndarray]:
    """The cells of the reference and of the groups, and the group of each of the latter.

    With `split`, each individual has a cell of its own. Otherwise individuals are clusters.
    """
    nestings = []
    for each, cells in ((healthy, np.zeros(len(healthy.acts), np.int32)), (study, groups)):
        scorer, clusters = each.scorer, [numbered(each.acts, "item")]
        levels = scorer.targets.levels if isinstance(scorer, AnnotationScorer) else 0 * cells
        if split:
            cells = joint([cells, numbered(each.acts, column)])
        elif column:
            clusters.append(numbered(each.acts, column))
        nestings.append(Nesting.of(cells, levels, *clusters))
    owners = np.zeros(cells.max() + 1, int)
    owners[cells] = groups
    return nestings[0], nestings[1], owners


def _values(study: Study, concept: int) -> np.ndarray:
    """A concept on each sample. It is NaN where unknown, or where the reference lacks the class."""
    if not isinstance(scorer := study.scorer, AnnotationScorer):
        table = np.where(scorer.usable, study.found._traits.table[:, concept], np.nan)
        return np.append(table, np.nan)[scorer.codes]
    return scorer.targets.values_of(concept)


def _contrasts(observed: np.ndarray, variances: np.ndarray, expected: np.ndarray) -> Contrasts:
    """Those of the cells of which the reference expects any."""
    has = expected > 0
    variances = variances[has] / expected[has] ** 2 + _LEAST_VARIANCE
    return Contrasts(observed[has] / expected[has], variances, np.ones(has.sum()))
