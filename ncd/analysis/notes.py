"""What a reader of a dissection should be told, in sentences."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ncd.analysis.steps import usable_classes
from ncd.concepts import Concepts
from ncd.core.errors import listing
from ncd.core.provenance import Provenance
from ncd.method.scoring import Traits
from ncd.method.significance import LEVEL

_MOST_OF_A_KIND = 12
_FEW_PER_CLASS = 20


def left_out(profile: xr.Dataset, traits: Traits, concepts: Concepts) -> Iterator[str]:
    """The classes and concepts that play no part."""
    counts, least = profile["counts"].to_series(), profile.attrs["min_count"]
    usable, names = usable_classes(profile), np.array(traits.families.concepts, object)
    classes, scored = traits.in_play(usable)
    seen = counts.index[counts > 0]
    lists = {
        f"Classes left out for having fewer than {least} samples": seen[counts[seen] < least],
        "Classes in the concept table but not in the data": sorted({*concepts.classes} - {*seen}),
        "Classes in the data but not in the concept table": seen[~seen.isin(concepts.classes)],
        "Concepts not scored, as one side has no class left": np.delete(names, scored),
    }
    yield from (f"{title}: {listing(each, 30)}." for title, each in lists.items() if len(each))
    # Concepts can also become twins through the classes that the data lack.
    table = Concepts(counts.index[classes], names[scored], traits.cells[np.ix_(classes, scored)])
    for first, second, kind in islice(table.twins(), _MOST_OF_A_KIND):
        yield (
            f"{first!r} and {second!r} are {kind} on these classes, so the detectors of both are "
            "listed and tested under the first."
        )


def unused(profile: xr.Dataset, extreme: pd.DataFrame) -> Iterator[str]:
    """The neurons and samples that play no part."""
    if dead := int(profile["dead"].sum()):
        yield f"Dead neurons, which are always 0: {dead:,}."
    if len(extreme):
        yield (
            f"Samples left out for being extreme for most neurons at once: {len(extreme):,}, of "
            f"the items {listing(extreme['item'].unique())}. `extreme_samples` lists them, and "
            'scale="max" keeps them.'
        )


def choices(profile: xr.Dataset, settings: dict[str, Any], made: Provenance) -> Iterator[str]:
    """What ncd chose where the call left it open."""
    automatic = settings["automatic"]
    sparse = [layer for layer, basis in made.bases.items() if basis.sparse]
    blind = f"medians are blind to sparse features ({listing(sparse, 3)})"
    if sparse and settings["method"] == "median_contrast":
        yield f"This score misses detectors, because {blind}. Leave `method` out."
    if "method" in automatic and settings["method"] == "pearson":
        signed = pd.unique(profile["layer"].values[profile["low"].values < 0])
        cause = f"some layers go below 0 ({listing(signed, 3)})"
        cause = cause if len(signed) else "the classes have too few samples for medians"
        cause = blind if sparse else cause
        yield f"The score is Pearson's correlation, and not the paper's, because {cause}."
    if "by" in automatic and settings["by"] != "item":
        yield (
            f"The independent unit is {settings['by']!r} ({settings['units']:,} of them), because "
            "each keeps to one side of a concept. Pass `by` to name another."
        )
    flagged = int(profile["outlier_scaled"].sum())
    if flagged and settings["uses_scale"] and settings["scale"] == "max":
        yield (
            f"Neurons whose maximum a few samples set, which makes their scores small: {flagged:,} "
            '(profile["outlier_scaled"]). scale="quantile" and method="auroc" do not depend on it.'
        )


def on_the_test(
    profile: xr.Dataset, traits: Traits, evidence: xr.Dataset, settings: dict[str, Any]
) -> Iterator[str]:
    """What the test against chance was run on, and where it cannot tell."""
    if not settings["permutations"]:
        return
    if "tested" not in evidence:
        yield (
            f"ncd {settings['ncd']} made this dissection. Its p-values rank counts, and take no "
            "account of unequal classes. Dissect again for today's test."
        )
    families = evidence.drop_dims(["layer", "concept"]).to_dataframe().query("null != ''")
    by_unit = families.index[families["null"] == settings["by"]]
    if len(by_unit) and "null" in settings["automatic"]:
        yield (
            f"Other splits of the classes give no fair test of {_named(by_unit)}, so the labels "
            f"were dealt out to other units ({settings['by']!r}). That shows only that the sides "
            "differ by more than sampling noise."
        )
    if settings["permutations"] < 1 / LEVEL - 1 and not families["exact"].all():
        yield f"{settings['permutations']} permutations are too few for significance."
    telling = families[has_enough_draws(families)]
    small = telling["smallest_p"][telling["smallest_p"] > LEVEL]
    for family, least in small.head(_MOST_OF_A_KIND).items():
        yield (
            f"The data are too small for significance in family {family!r}: {least:.0%} of the "
            f"random concepts are the real ones again, so p cannot fall below {least:.2g}."
        )
    if "tested" in evidence:
        yield from _limits_of_power(profile, traits, evidence, settings)
    if settings["fdr"]:
        yield from _missed_rates(evidence, settings["fdr"])


def has_enough_draws(facts: xr.Dataset | pd.DataFrame) -> np.ndarray:
    """Per family, whether `smallest_p` is the data's own. A few draws may hit the real split."""
    return np.asarray(facts["exact"]) | (np.asarray(facts["tables"]) >= 1 / LEVEL)


def _limits_of_power(
    profile: xr.Dataset, traits: Traits, evidence: xr.Dataset, settings: dict[str, Any]
) -> Iterator[str]:
    floors = evidence["concept_smallest_p"].to_series()
    reachable = (evidence["smallest_p"] <= LEVEL).to_series()[traits.families.of_concepts]
    if len(stuck := floors.index[(floors > LEVEL) & reachable.to_numpy()]):
        yield (
            f"Concepts with too few classes on a side to be significant alone: {listing(stuck)}. "
            "In a family of their own, they would be tested against sampling noise."
        )
    counts, usable, cut = profile["counts"].values, usable_classes(profile), []
    facts = (evidence[name].values for name in ("test_samples", "test_classes"))
    for (family, run), used, classes in zip(traits.families.runs.items(), *facts, strict=True):
        total = counts[traits.in_play(usable, run)[0]].sum()
        # With a rate, the threshold can come down to the noise of any subset.
        if 0 < 4 * used < total and (used < _FEW_PER_CLASS * classes or settings["fdr"]):
            cut.append(f"{used:,} of {total:,} in {family!r}")
    if cut:
        yield (
            f"The test used few of the samples ({'; '.join(cut[:4])}), so it can miss weak "
            "detectors and overstate chance. A higher `min_count` leaves out the rare classes that "
            "limit it. Where labels are dealt to units, fewer `permutations` get more samples each."
        )


def _named(families: pd.Index) -> str:
    return f"the {'family' if len(families) == 1 else 'families'} {listing(families)}"


def _missed_rates(evidence: xr.Dataset, fdr: float) -> Iterator[str]:
    cells = evidence[["threshold", "best_fdr"]].to_dataframe(["layer", "family"])
    missed = cells[np.isinf(cells["threshold"])]
    causes = {
        f"No threshold reaches FDR {fdr:g}": ~(missed["best_fdr"] <= fdr),
        f"The corrected p is above {fdr:g}, so no detector is listed,": missed["best_fdr"] <= fdr,
    }
    for cause, rows in causes.items():
        if rows.any():
            places = listing(f"{layer} / {family}" for layer, family in missed.index[rows])
            yield f"{cause} in {places}. In summary(), `best_fdr` is the lowest rate in reach."
