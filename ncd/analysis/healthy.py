"""The band of Dice and ANPS that undamaged stand-ins for a group get.

A real group is independent of the reference, and the detectors were chosen for scoring high in
the reference. To mimic both facts, each draw sets whole units of the reference aside, takes the
stand-ins from those, and chooses the detectors again on the rest.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ncd.analysis.independence import check_unit, groups_of
from ncd.analysis.kept import DIMS, Kept
from ncd.analysis.reference import Reference
from ncd.analysis.subsets import Subset
from ncd.method.bands import FEWEST, healthy_range
from ncd.method.cells import Cells, ranks_within
from ncd.store.activations import Activations

_MEASURES = ("dice", "concept_dice", "anps", "anps_global")
# Groups that need about the same share set aside use the same rest, which saves most of the work.
_SHARES = np.array([1 / 10, 1 / 4, 1 / 2])
# If the rest has this many times the reference's detectors, noise makes most of them.
_NOISE_MADE = 1.25


class HealthyBand:
    """Draws stand-ins for the `groups` of `acts`, each of which has some `usable` classes."""

    def __init__(
        self,
        reference: Reference,
        acts: Activations,
        groups: Sequence[Subset],
        usable: np.ndarray,
        centre: str,
    ) -> None:
        self._reference, self._acts, self._groups = reference, acts, groups
        self._usable, self._centre = usable, centre
        self._labels = reference.subsets.codes

    def draw(
        self, by: str | None, column: str | None, draws: int, seed: int
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The band's variables, and facts about it. Stand-ins are units of `column`."""
        reference, settings = self._reference.acts, self._reference.found.settings
        if column is None:
            column = by if by in ("item", *reference.groups) else settings["by"]
        check_unit(reference, column)
        units, names = groups_of(reference, column)
        facts = {"stand_ins": column, "draws": draws, "seed": seed, "no_band": ""}
        if len(names) < FEWEST:
            facts["no_band"] = (
                f"There is no healthy band: it needs at least {FEWEST} of {column!r} in the "
                f"reference, which has {len(names)}. Add more. If they do not differ from each "
                "other, `stand_ins` can name a finer unit."
            )
            empty = Kept(self._reference, self._usable, self._centre).measures()
            return _variables({k: np.full((3, *empty[k].shape), np.nan) for k in _MEASURES}), facts

        random = np.random.default_rng(seed)
        # A group that is one unit, or is not known to be more, has one unit stand in for it.
        known = column in ("item", *self._acts.groups)
        own = groups_of(self._acts, column)[0] if known else np.zeros(len(self._acts), int)
        single = all(len(np.unique(own[group.samples])) <= 1 for group in self._groups)
        inner, own = (
            (groups_of(a, "item")[0] for a in (reference, self._acts)) if single else (units, own)
        )
        sizes, owner = np.unique(self._sizes(own), axis=0, return_inverse=True)
        if single:
            facts["draws"] = draws = min(draws, len(names))
            tiers = np.zeros(len(sizes), int)
        else:
            needed = sizes[:, 0] / np.maximum(
                np.bincount(self._labels, minlength=sizes.shape[2]), 1
            )
            tiers = np.minimum(np.searchsorted(_SHARES, needed.max(axis=1)), len(_SHARES) - 1)

        levels: dict[str, list[np.ndarray]] = {name: [] for name in _MEASURES}
        reasons: set[str] = set()
        for tier in np.unique(tiers):
            if single:
                asides = (units == unit for unit in random.permutation(len(names))[:draws])
            else:
                asides = self._set_aside(units, _SHARES[tier], draws, random)
            wanted = sizes[tiers == tier]
            drawn = (self._stand_ins(aside, inner, wanted, single, random) for aside in asides)
            least = settings["min_count"] if single else 1
            for name, band in self._bands(drawn, draws, wanted[:, 0], least, reasons).items():
                levels[name].append(band)
        place = np.argsort(np.argsort(tiers, kind="stable"))[owner.ravel()]
        facts["no_band"] = " ".join(sorted(reasons))
        return _variables({k: np.hstack(each)[:, place] for k, each in levels.items()}), facts

    def _sizes(self, units: np.ndarray) -> np.ndarray:
        """`group × (samples, units) × class`, on each group's usable classes."""
        sizes = np.zeros((len(self._groups), 2, self._usable.shape[1]), int)
        for size, (samples, labels) in zip(sizes, self._groups, strict=True):
            if len(samples):
                for row, each in zip(
                    size, (labels, Cells.of(labels, units[samples]).labels), strict=True
                ):
                    row += np.bincount(each, minlength=len(row))
        return sizes * self._usable[:, None]

    def _set_aside(
        self, units: np.ndarray, share: float, draws: int, random: np.random.Generator
    ) -> Iterator[np.ndarray]:
        """Masks of the samples in a random share of the units, spread evenly over the classes."""
        kinds = np.zeros(units.max() + 1, np.int16)
        kinds[units] = self._labels
        for _ in range(draws):
            order = random.permutation(len(kinds))
            order = order[np.argsort(kinds[order], kind="stable")]
            aside = np.zeros(len(kinds), bool)
            aside[order] = (np.arange(len(kinds)) * share + random.random()) % 1 < share
            yield aside[units]

    def _stand_ins(
        self,
        aside: np.ndarray,
        units: np.ndarray,
        wanted: np.ndarray,
        in_order: bool,
        random: np.random.Generator,
    ) -> list[Subset]:
        """The rest, and then for each group as many samples and units per class, or fewer."""
        samples = np.flatnonzero(aside)
        _, own = np.unique(units[samples], return_inverse=True)
        cells, count = Cells.of(self._labels[samples], own), own.max() + 1
        # One speaker's items are taken as they come, as a shorter recording would have them.
        turned = (np.arange(count) + random.integers(count)) % count
        order, _ = cells.by_class(turned if in_order else random.permutation(count))
        sizes = cells.sizes[order]
        queue = samples[cells.samples[cells.starts[order].repeat(sizes) + ranks_within(sizes)]]
        ends, available = (
            np.append(0, np.cumsum(sizes)),
            np.bincount(cells.labels, minlength=wanted.shape[2]),
        )
        firsts = np.cumsum(available) - available
        lengths = np.minimum(
            ends[firsts + np.minimum(wanted[:, 1], available)] - ends[firsts], wanted[:, 0]
        )
        taken = (queue[ends[firsts].repeat(each) + ranks_within(each)] for each in lengths)
        return [self._reference.subsets.of(each) for each in (np.flatnonzero(~aside), *taken)]

    def _bands(
        self,
        drawn: Iterator[list[Subset]],
        draws: int,
        wanted: np.ndarray,
        least: int,
        reasons: set[str],
    ) -> dict[str, np.ndarray]:
        """Each measure's median, low and high over the draws, for groups of some class counts."""
        reference, found = self._reference, self._reference.found
        measured: list[dict[str, np.ndarray]] = []
        running: dict[int, Kept] = {}
        chosen = np.zeros(reference.rule.thresholds.shape)
        reached = np.zeros(len(wanted))
        for piece in reference.pieces("Drawing healthy stand-ins", drawn, draws):
            rest, *own = piece.statistics
            classes = reference.usable & (rest["counts"] > 0)
            if piece.neurons.start == 0:
                counts = np.array([each["counts"] for each in own])
                reached += counts.sum(axis=1) / draws
                running[piece.draw] = Kept(reference, (counts >= least) & classes, self._centre)
            whole = reference.detect([rest], classes, piece.layer)[0]
            chosen[piece.layer] += whole.families.totals(whole.counts()) / draws
            running[piece.draw].add(piece._replace(statistics=own), rest, whole, classes)
            if piece.neurons.stop == found.profile.sizes["neuron"]:
                measures = running.pop(piece.draw).measures()
                measured.append({name: measures[name] for name in _MEASURES})
        bands = {
            name: healthy_range(np.array([each[name] for each in measured])) for name in _MEASURES
        }

        # Where noise lifts neurons over the threshold, smaller samples have more detectors, and so
        # share more of them. The rest is smaller than the reference, which makes Dice too high.
        real = found.summary()["detectors"].to_numpy().reshape(chosen.shape)
        inflation = np.maximum(chosen / np.maximum(real, 1), 1)
        larger = wanted.sum(axis=1) > _NOISE_MADE * reached
        unknown = larger[:, None, None] & (inflation > _NOISE_MADE) & (real > 0)
        for name in ("dice", "concept_dice"):
            bands[name][1] /= inflation
            bands[name][:, unknown] = np.nan
        if unknown.any():
            reasons.add(
                "Some groups have no healthy band for Dice: they are larger than their stand-ins, "
                "and sampling noise makes many of the detectors. Raise the threshold, use `fdr`, "
                "or dissect more data."
            )
        return bands


def _variables(bands: dict[str, np.ndarray]) -> dict[str, Any]:
    return {
        f"{name}_healthy{suffix}": (DIMS[name], values)
        for name, band in bands.items()
        for suffix, values in zip(("", "_low", "_high"), band, strict=True)
    }
