"""The band of Dice and ANPS that undamaged stand-ins for a group get.

A real group is independent of the reference, and the detectors were chosen for scoring high in
the reference. To mimic both facts, each draw sets whole units of the reference aside, takes the
stand-ins from those, and chooses the detectors again on the rest.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ncd.analysis.clusters import Units, check_unit, coarser_groups, groups_of
from ncd.analysis.kept import MAIN, Counted, Kept, count_kept
from ncd.analysis.reference import Reference
from ncd.analysis.stand_ins import Reduced, StandIns, reduced
from ncd.analysis.subsets import Subset
from ncd.core.errors import NcdWarning, listing
from ncd.core.threads import in_threads
from ncd.stats.bands import FEWEST, healthy_range
from ncd.stats.cells import Cells, ranks_within
from ncd.stats.overlap import Overlap
from ncd.stats.stack import Stack
from ncd.store.activations import Activations

# Groups that need about the same share set aside use the same rest, which saves most of the work.
_SHARES = np.array([1 / 10, 1 / 4, 1 / 2])
# If the rest has this many times the reference's detectors, noise makes most of them.
_NOISE_MADE = 1.25
# So it does if stand-ins get less than this share of the way from chance to a Dice of 1.
_BEYOND_CHANCE = 0.15


class HealthyBand:
    """Draws stand-ins for the `groups` of `acts`, each of which has some `usable` classes."""

    def __init__(
        self,
        reference: Reference,
        acts: Activations,
        groups: Sequence[Subset],
        usable: np.ndarray,
    ) -> None:
        self._reference, self._acts, self._groups = reference, acts, groups
        self._usable = usable
        self._labels = reference.subsets.codes
        self._reasons: set[str] = set()
        # By dimension, where too few stand-ins gave a value.
        self._sparse: dict[str, dict[str, None]] = defaultdict(dict)

    def draw(
        self, by: str | None, column: str | None, draws: int, seed: int
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The band's variables, and facts about it. Stand-ins are units of `column`."""
        reference = self._reference.acts
        column = self._column(by) if column is None else column
        check_unit(reference, column)
        units, names = groups_of(reference, column)
        random, known = np.random.default_rng(seed), column in ("item", *self._acts.groups)
        own = groups_of(self._acts, column)[0] if known else np.zeros(len(self._acts), int)
        if len(names) < FEWEST:
            self._reasons.add(
                f"There is no healthy band: it needs at least {FEWEST} of {column!r} in the "
                f"reference, which has {len(names)}. Add more. If their samples do not differ "
                "systematically, `stand_ins` can name a finer unit, such as 'item'."
            )
            empty = Kept(self._reference, len(self._usable)).measures()
            bands = {name: np.full((3, *empty[name].shape), np.nan) for name in MAIN}
        elif self._are_single(own):
            draws = min(draws, len(names))
            bands = self._one_unit_each(units, random.permutation(len(names))[:draws], random)
        else:
            bands = self._several_units_each(units, own, draws, random)
        variables = {
            f"{name}_healthy{suffix}": (MAIN[name], values)
            for name, band in bands.items()
            for suffix, values in zip(("", "_low", "_high"), band, strict=True)
        }
        places = [f"{listing(names, 4)} (by {dim})" for dim, names in self._sparse.items() if names]
        if places:
            self._reasons.add(
                f"Some values for {' and '.join(places)} have no healthy band, as fewer than "
                f"{FEWEST} stand-ins (parts of the reference that are scored as if they were a "
                "group) had the classes and detectors that those values need."
            )
        reasons = " ".join(sorted(self._reasons))
        return variables, {"stand_ins": column, "draws": draws, "seed": seed, "no_band": reasons}

    def _column(self, by: str | None) -> str:
        """What stand-ins are made of: groups like those compared, or else independent units."""
        reference, unit = self._reference.acts, self._reference.found.settings["by"]
        if by and by in ("item", *reference.groups):
            return by
        if unit != "item":
            return unit
        coarser = coarser_groups(reference, Units.of(reference, "item"))
        sizes = {name: numbers.max() + 1 for name, numbers in coarser}
        shared = [name for name in sizes if name in self._acts.groups]
        like = [name for name in shared if self._are_single(groups_of(self._acts, name)[0])]
        if like:
            return max(like, key=sizes.__getitem__)
        if enough := [name for name, size in sizes.items() if size >= FEWEST]:
            return min(enough, key=sizes.__getitem__)
        if unknown := sizes.keys() - shared:
            warnings.warn(
                "The healthy band is made of single items, so it can be too narrow. If each group "
                f"that you compare is like one of the reference's {listing(sorted(unknown))}, "
                "name that as `stand_ins`.",
                NcdWarning,
                stacklevel=4,
            )
        return "item"

    def _are_single(self, units: np.ndarray) -> bool:
        return all(len(np.unique(units[group.samples])) <= 1 for group in self._groups)

    def _one_unit_each(
        self, units: np.ndarray, left_out: np.ndarray, random: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """For groups that are one unit, or are not known to be more: leave each out in turn."""
        items, own = (groups_of(each, "item")[0] for each in (self._reference.acts, self._acts))
        sizes, owner = np.unique(self._sizes(own), axis=0, return_inverse=True)
        drawn = (self._stand_ins(units == unit, items, sizes, True, random) for unit in left_out)
        least = self._reference.found.settings["min_count"]
        bands = self._bands(drawn, len(left_out), sizes[:, 0], least)
        return {name: band[:, owner.ravel()] for name, band in bands.items()}

    def _several_units_each(
        self, units: np.ndarray, own: np.ndarray, draws: int, random: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Set a random share of the units aside, as large as a group needs, up to a half."""
        sizes, owner = np.unique(self._sizes(own), axis=0, return_inverse=True)
        available = np.maximum(self._reference.found.profile["counts"].values, 1)
        # A stand-in shares the reference's own luck, which a real group does not. At this size, it
        # differs from the reference by as much as the group would.
        smaller = np.ceil(sizes / (1 + 2 * sizes[:, :1] / available)).astype(int)
        needed = (smaller[:, 0] / available).max(axis=1)
        tiers, parts = np.minimum(np.searchsorted(_SHARES, needed), len(_SHARES) - 1), []
        for tier in np.unique(tiers):
            wanted = smaller[tiers == tier]
            asides = self._set_aside(units, _SHARES[tier], draws, random)
            drawn = (self._stand_ins(aside, units, wanted, False, random) for aside in asides)
            parts.append(self._bands(drawn, draws, sizes[tiers == tier, 0], 1))
        place = np.argsort(np.argsort(tiers, kind="stable"))[owner.ravel()]
        return {name: np.hstack([each[name] for each in parts])[:, place] for name in MAIN}

    def _sizes(self, units: np.ndarray) -> np.ndarray:
        """`group × (samples, units) × class`, on each group's usable classes."""
        sizes = np.zeros((len(self._groups), 2, self._usable.shape[1]), int)
        for size, (samples, labels) in zip(sizes, self._groups, strict=True):
            if len(samples):
                counted = labels, Cells.of(labels, units[samples]).labels
                size[:] = [np.bincount(each, minlength=size.shape[1]) for each in counted]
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
    ) -> StandIns:
        """For each group as many samples and units per class, or fewer."""
        samples = np.flatnonzero(aside)
        _, own = np.unique(units[samples], return_inverse=True)
        cells, count = Cells.of(self._labels[samples], own), own.max() + 1
        # One speaker's items are taken as they come, as a shorter recording would have them.
        turned = (np.arange(count) + random.integers(count)) % count
        order, _ = cells.by_class(turned if in_order else random.permutation(count))
        sizes = cells.sizes[order]
        queue = samples[cells.samples[cells.starts[order].repeat(sizes) + ranks_within(sizes)]]
        ends = np.append(0, np.cumsum(sizes))
        available = np.bincount(cells.labels, minlength=wanted.shape[2])
        firsts = np.cumsum(available) - available
        lengths = np.minimum(
            ends[firsts + np.minimum(wanted[:, 1], available)] - ends[firsts], wanted[:, 0]
        )
        return StandIns.of(self._reference.subsets, aside, queue, ends[firsts], lengths)

    def _bands(
        self,
        drawn: Iterator[StandIns],
        draws: int,
        wanted: np.ndarray,
        least: int,
    ) -> dict[str, np.ndarray]:
        """Each measure's median, low and high over the draws, for groups of `wanted` class counts.

        A stand-in is scored on the classes of which it has at `least` so many samples.
        """
        reference, found = self._reference, self._reference.found
        measured: list[dict[str, np.ndarray]] = []
        running: dict[int, Kept] = {}
        again = Overlap.zeros((len(found.layers),), reference.rule.families)
        reached = np.zeros(len(wanted))

        def count(drawn: Reduced) -> tuple[Reduced, Overlap, Counted]:
            piece, counts, rest, detected = drawn
            classes = reference.usable & (rest["counts"] > 0)
            usable, kept = (counts >= least) & classes, None
            if detected:
                chosen, kept = detected.of_piece(piece)
            else:
                chosen = reference.detect(Stack.single(rest), classes, piece.layer)[0]
            overlap = Overlap.of(chosen, reference.detectors.of_neurons(piece.neurons))
            return drawn, overlap, count_kept(reference, piece, usable, rest, chosen, classes, kept)

        for (piece, counts, *_), overlap, counted in in_threads(
            count, reduced(reference, drawn, draws, least)
        ):
            draw = piece.draws.start
            if piece.neurons.start == 0:
                reached += counts.sum(axis=1) / draws
                running[draw] = Kept(reference, len(counts))
            again.add(piece.layer, overlap)
            running[draw].add(counted)
            if piece.neurons.stop == found.profile.sizes["neuron"]:
                measures = running.pop(draw).measures()
                measured.append({name: measures[name] for name in (*MAIN, "dice_chance")})
        bands = {k: healthy_range(np.array([each[k] for each in measured])) for k in measured[0]}
        rest_and_whole = again.measures(reference.rule.families, 1)
        for name, (_, *dims) in MAIN.items():
            known = np.isfinite([each[name] for each in measured]).sum(axis=0)
            if dims[0] == "layer":  # where the reference has no detectors, no band is missed
                known *= rest_and_whole["reference_detectors"] > 0
            rare = ((known > 0) & (known < FEWEST)).any(axis=0).reshape(known.shape[1], -1)
            places = found.evidence[dims[0]].values[rare.any(axis=1)]
            self._sparse[dims[0]] |= dict.fromkeys(places)
        self._allow_for_noise(bands, rest_and_whole, wanted.sum(axis=1) > 2 * reached)
        return {name: bands[name] for name in MAIN}

    def _allow_for_noise(
        self, bands: dict[str, np.ndarray], again: dict[str, np.ndarray], larger: np.ndarray
    ) -> None:
        """Lower the bands of Dice, or withhold them, as far as noise makes the detectors.

        Stand-ins share the luck that lifted the reference's neurons over the threshold, and the
        smaller rest has more such neurons. `again` compares the rests with the whole reference,
        and `larger` marks the groups that are far larger than their stand-ins.
        """
        real = again["reference_detectors"]
        inflation = np.maximum(again["detectors"] / np.maximum(real, 1), 1)
        dice, chance = bands["dice"][0], bands["dice_chance"][0]
        at_chance = (dice < 1 / 2) & (dice - chance < _BEYOND_CHANCE * (1 - chance))
        unknown = (at_chance | (larger[:, None, None] & (inflation > _NOISE_MADE))) & (real > 0)
        for name in ("dice", "concept_dice"):
            bands[name][1] *= np.nan_to_num(again[name]) / inflation
            bands[name][:, unknown] = np.nan
        if unknown.any():
            self._reasons.add(
                "Some groups have no healthy band for Dice, as sampling noise makes many of the "
                "detectors. Raise the threshold, use `fdr`, or record more data."
            )
