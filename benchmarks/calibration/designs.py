"""Designs drawn at random, their data, and an oracle that knows the design.

A neuron depends on the concept only through what was recorded or shows in the data. Its effects of
groups, classes, items and time are drawn without a look at the concept.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, optimize, signal, sparse, stats

import ncd

LEVEL, POWER = 0.05, 0.9
GROUPS = ("subject", "site", "stimulus")
_CURVES: dict[str, Any] = {"line": np.positive, "S": lambda x: np.tanh(2 * x), "U": np.cos}
# The 95th percentile leaves a sparse neuron active on one sample in twenty.
_BENDS: dict[str, Any] = {"relu": lambda x: x.clip(0), "sparse": lambda x: (x - 1.645).clip(0)}
_BENDS["lognormal"] = np.exp


class Design(NamedTuple):
    """The settings of a seed. Those that do not apply are None, or empty."""

    seed: int
    samples: int
    neurons: int
    activation: str
    shared: float  # of a neuron's variance, with other neurons
    given: str  # how the concept reaches ncd
    real: bool
    rate: float | None
    noisier: float | None  # the smaller side's spread
    classes: int | None
    class_effect: float | None  # effects are standard deviations, where the noise has 1
    levels: tuple[int, ...]
    shares: tuple[float, ...]  # of the concept's variance that earlier groups have left
    group_effects: tuple[float, ...]
    nested: bool | None
    unequal: bool  # sizes of levels, classes and items
    shuffled: bool
    strays: float | None  # the share of labels, and at least one
    covariate: str | None
    whole: bool | None  # the covariate is an age in whole years
    curve: str | None
    covariate_r: float | None
    covariate_effect: float | None
    dependence: str
    rows: float | None  # in an item or window, or per original
    alike: float | None  # the share of the noise that an item or the series holds
    memory: float | None  # in rows: 1 / (1 - autocorrelation)
    planted: int
    multiple: float  # of the effect at which the oracle has 90% power


def draw(seed: int) -> Design:
    """Most designs have one or two complications."""
    random = np.random.default_rng([seed, 0])
    even = random.uniform

    def log(low: float, high: float) -> float:
        return float(np.exp(even(np.log(low), np.log(high))))

    def pick(weights: dict[Any, float]) -> Any:
        return list(weights)[random.choice(len(weights), p=list(weights.values()))]

    samples, count = round(log(100, 5000)), pick({0: 0.3, 1: 0.4, 2: 0.2, 3: 0.1})
    activation = pick({"normal": 0.3, "relu": 0.3, "sparse": 0.15, "t3": 0.12, "lognormal": 0.13})
    given = pick({"column": 0.45, "table": 0.25, "trait": 0.3})
    given = "table with group" if given == "table" and count and even() < 0.5 else given
    real = given != "trait" and even() < 0.3
    classes = pick({2: 0.25, round(even(2.5, 40.5)): 0.75}) if given == "trait" else None
    dependence = pick(
        {"none": 0.64, "items": 0.14, "copies": 0.08, "series": 0.07, "windows": 0.07}
    )
    rows = {"items": log(2, min(20, samples / 20)), "copies": log(1.1, 4)}.get(dependence)
    most = min(200, samples / (rows or 1) / 2)
    covariate = pick({None: 0.8, "per sample": 0.12, "per level" if count else "": 0.08}) or None
    is_noisier = not real and activation not in _BENDS and even() < 0.25
    shares = [pick({0.0: 0.1, 1.0: 0.2, even(0.85, 0.95): 0.15, even(): 0.55}) for _ in GROUPS]
    return Design(
        seed=seed,
        samples=samples,
        neurons=round(log(16, 128)),
        activation=activation,
        shared=even(0, 0.5),
        given=given,
        real=real,
        rate=None if real else pick({even(0.3, 0.5): 0.5, log(0.01, 0.5): 0.5}),
        noisier=even(1.5, 4) if is_noisier else None,
        classes=classes,
        class_effect=log(0.2, 1.5) if (classes or 0) >= 10 else None,
        levels=tuple(round(log(2, most)) for _ in range(count)),
        shares=tuple(shares[:count]),
        group_effects=tuple(log(0.2, 2) for _ in range(count)),
        nested=even() < 0.5 if count > 1 else None,
        unequal=even() < 0.5,
        shuffled=even() < 0.5,
        strays=log(0.001, 0.05) if count and even() < (0.4 if shares[0] == 1 else 0.05) else None,
        covariate=covariate,
        whole=bool(seed % 2) if covariate else None,
        curve=random.choice(list(_CURVES)).item() if covariate else None,
        covariate_r=even(0.2, 0.9) if covariate else None,
        covariate_effect=log(0.3, 2) if covariate else None,
        dependence=dependence,
        rows=round(log(4, min(50, samples / 10))) if dependence == "windows" else rows,
        alike=None if dependence in ("none", "copies") else min(even(0.3, 1.1), 1),
        memory=log(2, min(50, samples / 10)) if dependence in ("series", "windows") else None,
        planted=int(random.integers(1, 5)),
        multiple=pick({1.0: 0.5, even(1, 2): 0.5}),
    )


class Study:
    """A design's samples: everything but the neurons, which can be drawn again and again."""

    def __init__(self, design: Design) -> None:
        self.design, random = design, np.random.default_rng([design.seed, 1])
        repeats = design.rows if design.dependence in ("items", "copies") else None
        units = round(design.samples / (repeats or 1))
        groups = self._groups(random, units)
        latent, left = np.zeros(units), 1.0
        for group, share in zip(groups, design.shares, strict=True):
            # A cut in the middle leaves this much of a normal variable's share to its two sides.
            share = share if design.real else np.sin(share * np.pi / 2)
            latent += (left * share) ** 0.5 * _standard(random.normal(size=units)[group])
            left *= 1 - share
        latent += left**0.5 * self._drift(random.normal(size=units))
        labels, self.trait = self._classes(random, latent)
        concept = latent if design.real else self.trait[labels]
        covariate = np.zeros(units)
        if r := design.covariate_r:
            level = groups[0] if design.covariate == "per level" else np.arange(units)
            mean = _standard((_means(level) @ latent)[level])
            covariate = r * mean + (1 - r**2) ** 0.5 * random.normal(size=units)[level]
            covariate = (12 * covariate).round() / 12 if design.whole else covariate
        if design.strays:
            before = concept.copy(), labels.copy()
            for row in random.choice(units, max(round(design.strays * units), 1), replace=False):
                other = random.choice(np.flatnonzero(before[0] != before[0][row]))
                concept[row], labels[row] = before[0][other], before[1][other]

        self.unit = unit = self._spread(random, units, design.samples, 0.5)
        if design.shuffled and not design.memory:
            random.shuffle(unit)
        self.groups = [group[unit] for group in groups]
        self.concept, self.labels, self.covariate = concept[unit], labels[unit], covariate[unit]
        self.curve = _standard(_CURVES[design.curve or "line"](self.covariate))
        # Ties can merge classes, and an effect of one of a few classes would be the trait's own.
        self.class_effect = (design.class_effect or 0) * (len(self.trait) >= 10)

    def _spread(self, random: np.random.Generator, kinds: int, count: int, sd: float) -> np.ndarray:
        """Sorted numbers below `kinds`, of which none is missing."""
        if not self.design.unequal:
            return np.arange(count) * kinds // count
        weights = random.lognormal(0, sd, kinds)
        sizes = 1 + random.multinomial(count - kinds, weights / weights.sum())
        return np.arange(kinds).repeat(sizes)

    def _groups(self, random: np.random.Generator, units: int) -> list[np.ndarray]:
        design, groups, finer = self.design, {}, np.arange(units)
        for index in np.argsort(design.levels)[::-1]:
            own = self._spread(random, design.levels[index], finer.max() + 1, 0.8)
            groups[index] = random.permutation(own)[finer]
            finer = groups[index] if design.nested else finer
        ordered = [groups[index] for index in sorted(groups)]
        order = np.lexsort(ordered[::-1]) if ordered and not design.shuffled else slice(None)
        return [group[order] for group in ordered]

    def _classes(self, random: np.random.Generator, latent: np.ndarray) -> tuple[Any, Any]:
        """Classes are ranges of the latent concept, and the top ones have the trait."""
        count, rate = self.design.classes or 2, max(self.design.rate or 0.5, 3 / len(latent))
        present = int(np.clip(round(rate * count), min(2, count // 2), count - 1))
        sizes = random.permutation(1 / np.arange(1, count + 1) ** self.design.unequal)
        sizes = np.array([1 - rate, rate]) if count == 2 else sizes / sizes.sum()
        edges = np.quantile(latent, sizes.cumsum()[:-1], method="higher")
        edges = edges.clip(np.unique(latent)[1])
        kept, labels = np.unique(np.searchsorted(edges, latent, "right"), return_inverse=True)
        return labels, kept >= count - present

    def _drift(self, noise: np.ndarray) -> np.ndarray:
        keep = 1 - 1 / (self.design.memory or 1)
        steps = np.concatenate([noise[:1], noise[1:] * (1 - keep**2) ** 0.5])
        return signal.lfilter([1], [1, -keep], steps, axis=0) if keep else noise

    def neurons(self, random: np.random.Generator, count: int, shared: float = 0) -> np.ndarray:
        """Neurons that do not respond to the concept."""
        design, units = self.design, self.unit.max() + 1
        loadings = random.normal(size=(4, count))
        loadings *= shared**0.5 / np.linalg.norm(loadings, axis=0)

        def normal(rows: int) -> np.ndarray:
            own = random.normal(0, (1 - shared) ** 0.5, (rows, count))
            return own + random.normal(size=(rows, 4)) @ loadings

        values = self._drift(normal(units))[self.unit]
        if design.alike:
            values = design.alike**0.5 * values + (1 - design.alike) ** 0.5 * normal(len(values))
        if design.activation == "t3":
            values /= np.sqrt(random.chisquare(3, (units, count)))[self.unit]
        if design.noisier:
            # Only the noise: a group's effect that grew with it would move the side's mean.
            values[self.concept == (self.concept.mean() <= 0.5)] *= design.noisier
        effects = [*design.group_effects, self.class_effect]
        for group, effect in zip([*self.groups, self.labels], effects, strict=True):
            values += effect * normal(group.max() + 1)[group]
        effects.append(design.covariate_effect or 0)
        values += effects[-1] * self.curve[:, None] * random.normal(size=count)
        return _BENDS.get(design.activation, np.positive)(values / np.linalg.norm([1, *effects]))

    def values(self, effect: float = 0, run: int = 0) -> np.ndarray:
        """The design's neurons, of which the first respond to the concept by `effect`."""
        design = self.design
        random = np.random.default_rng([design.seed, 2, run, int(effect > 0)])
        values = self.neurons(random, design.neurons, design.shared)
        values[:, : design.planted] += effect * self.concept[:, None]
        return values

    def inputs(self, effect: float = 0, run: int = 0) -> tuple[ncd.Activations, Any]:
        """What a lab would pass to `dissect`. The concept is named "concept"."""
        design, rows, where = self.design, np.arange(self.design.samples), dict[str, Any]()
        groups = dict(zip(GROUPS, self.groups, strict=False))
        if design.covariate:
            age = 50 + 12 * self.covariate
            groups["age"] = age.round().astype(int) if design.whole else age
        if design.dependence == "items":
            where = {"items": self.unit}
        elif design.dependence == "windows":
            where = {
                "items": rows // int(design.rows or 1),
                "positions": rows % int(design.rows or 1),
            }
        concepts: Any = ["concept"]
        if design.given == "column":
            groups["concept"] = self.concept
        elif design.given == "trait":
            concepts = ncd.Concepts(range(len(self.trait)), concepts, self.trait[:, None])
            where |= {"labels": self.labels, "classes": concepts.classes}
        else:
            keys = {"item": where.get("items", rows)}
            keys |= {"position": where["positions"]} if "positions" in where else {}
            table = pd.DataFrame(keys | {"concept": self.concept})
            if design.given == "table with group":
                table["subject"] = [f"s{each}" for each in groups.pop("subject")]
            concepts = ncd.Annotations(table.drop_duplicates(list(keys)), on=list(keys))
        return ncd.from_arrays({"l": self.values(effect, run)}, groups=groups, **where), concepts


class Oracle:
    """A t-test of each neuron on the means of independent units, with Bonferroni's correction.

    Its power is about true everywhere. Its level is too high where bent neurons meet a covariate or
    a few strong groups, which set each neuron's variance in their own way.

    Attributes:
        effect: The effect at which it finds a planted neuron in 90% of runs. It is infinite if
            there are under eight units, or they tell less than 2 against 18 would.
    """

    def __init__(self, study: Study, name: str, unit: np.ndarray, fixed: list[np.ndarray]) -> None:
        design, self.name, self.effect = study.design, name, np.inf
        self.means, self.is_welch = _means(unit), bool(design.noisier)
        # A bent neuron follows a bent copy of the covariate's curve.
        powers = range((4 if design.activation in _BENDS else 2) if design.covariate else 1)
        parts = [sparse.csr_array(study.curve[:, None] ** list(powers))]
        self.fixed = sparse.hstack(parts + [_means(group).T for group in fixed], format="csr")
        self.inverse, rank = _inverse(self.fixed.T @ self.fixed)
        self.x = self._left(study.concept.astype(float))
        if name != "rows":
            # Only what is constant within units takes degrees of freedom from their means.
            rank = max([1] + [group.max() + 1 for group in fixed if _fixes(unit, group)])
            rank += (len(powers) - 1) * _fixes(unit, study.curve)
        loose = [g.max() - 1 for g in study.groups if not any(g is each for each in fixed)]
        keep = (1 - 1 / (design.memory or 1)) ** 2
        count = min(len(self.x), design.samples * (1 - keep) / (1 + keep))
        self.freedom = min([len(self.x) - rank - 1, count - 2, *loose])
        if self.freedom < 6 or self.x @ self.x < (8 * study.concept.var() if design.real else 1.79):
            return
        if self.is_welch:
            self.freedom = min(self.freedom, (self.x @ self.x) ** 2 / (self.x**4).sum() - 1)

        # The textbook's error is scaled to the exact one, which is measured on many null neurons.
        random = np.random.default_rng([design.seed, 3])
        null = study.neurons(random, 500)
        slopes, errors = self._fit(null)
        exact = np.mean(slopes**2) ** 0.5
        self.scale = exact / np.mean(errors**2) ** 0.5
        self.critical = stats.t.isf(LEVEL / 2 / design.neurons, self.freedom)
        if design.activation != "normal" and not self.is_welch:
            # Student's tail is too thin for skewed neurons and a rare concept, so permute them.
            draws = random.permuted(np.tile(_standard(self.x), (200, 1)), axis=1)
            r = np.quantile(abs(draws @ _standard(self._left(null))), 1 - LEVEL / design.neurons)
            r = min(r / len(self.x), 0.999)
            self.critical = max(self.critical, r * ((len(self.x) - 2) / (1 - r**2)) ** 0.5)
        miss = (1 - POWER) ** (1 / design.planted)
        shift = optimize.brentq(
            lambda shift: 1 - miss - stats.nct.sf(self.critical, self.freedom, shift),
            0,
            3 * self.critical,
        )
        self.effect = shift * exact

    def _left(self, values: np.ndarray) -> np.ndarray:
        left = self.means @ (values - self.fixed @ (self.inverse @ (self.fixed.T @ values)))
        return left - left.mean(axis=0)

    def _fit(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        left = self._left(values)
        slopes = self.x @ left / (self.x @ self.x)
        weights = self.x**2 if self.is_welch else np.ones(len(left))
        return slopes, np.sqrt(weights @ (left - np.outer(self.x, slopes)) ** 2)

    def finds(self, values: np.ndarray) -> np.ndarray:
        """Whether each neuron is significant."""
        slopes, errors = self._fit(values)
        return abs(slopes) > self.critical * self.scale * errors + 1e-9


def oracle_of(study: Study) -> Oracle | None:
    """The most powerful of the valid tests, or None if no test can have power."""
    if study.class_effect:
        units, tests = {"classes": study.labels}, [Oracle(study, "classes", study.labels, [])]
    else:
        units = dict(zip(GROUPS, study.groups, strict=False))
        tests = [Oracle(study, "rows", study.unit, study.groups)]
    for name, unit in units.items():
        tests.append(Oracle(study, name, unit, [g for g in study.groups if not _fixes(g, unit)]))
    best = min(tests, key=lambda test: test.effect)
    return best if best.effect < np.inf else None


def rebuild(seed: int, planted: bool = False) -> tuple[ncd.Activations, Any]:
    """A seed's activations and concepts: those of its null run, or of its power run."""
    study = Study(draw(seed))
    oracle = oracle_of(study) if planted else None
    if planted and not oracle:
        raise ValueError(f"No test can have power in design {seed}, so it has no power run.")
    return study.inputs(oracle.effect * study.design.multiple if oracle else 0)


def share_of(study: Study, group: np.ndarray) -> float:
    """The share of the concept's variance that lies between a group's levels."""
    return round(float((_means(group) @ study.concept)[group].var() / study.concept.var()), 6)


def _means(group: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((1 / np.bincount(group)[group], (group, np.arange(len(group)))))


def _inverse(gram: sparse.csr_array) -> tuple[np.ndarray, int]:
    scale = np.outer(*[gram.diagonal().clip(1e-12) ** -0.5] * 2)
    inverse, rank = linalg.pinvh(gram.toarray() * scale, rtol=1e-10, return_rank=True)
    return inverse * scale, rank


def _fixes(group: np.ndarray, values: np.ndarray) -> bool:
    return np.allclose((_means(group) @ values)[group], values)


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-12)
