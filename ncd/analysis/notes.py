"""What a reader of a dissection should be told, in sentences."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pandas as pd
import xarray as xr

from ncd.concepts import Annotations, Concepts
from ncd.core.display import counted
from ncd.core.errors import first_few, listing
from ncd.core.provenance import Provenance
from ncd.printing.words import design_sentences, within_words
from ncd.reduce.profile import usable_classes
from ncd.stats.settings import Settings
from ncd.stats.significance import LEVEL
from ncd.stats.targets import Traits

_FEW_PER_CLASS = 20
_FEW_CODES = 12
_FEW_CLUSTERS = 5


def notes_on(
    concepts: Concepts | Annotations,
    profile: xr.Dataset,
    evidence: xr.Dataset,
    settings: Settings,
    made: Provenance,
    extreme: pd.DataFrame,
) -> Iterator[str]:
    """The notes of a dissection that has these fields."""
    if isinstance(concepts, Annotations):
        yield from _on_the_concepts(profile, concepts, settings)
        yield from _unused(profile, extreme)
        yield from _on_the_design(evidence, settings)
        yield from _on_the_test_of_annotations(evidence, settings)
    else:
        traits = Traits.of(concepts, profile["label"].values)
        yield from _left_out(profile, traits, concepts)
        yield from _unused(profile, extreme)
        yield from _choices(profile, settings, made)
        yield from _on_the_design(evidence, settings)
        yield from _on_the_test_of_traits(profile, traits, evidence, settings)


def _left_out(profile: xr.Dataset, traits: Traits, concepts: Concepts) -> Iterator[str]:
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
    table = Concepts(counts.index[classes], names[scored], traits.table[np.ix_(classes, scored)])
    if twins := [f"{first!r} and {second!r} are {kind}" for first, second, kind in table.twins()]:
        yield (
            f"On the classes that were scored, {first_few(twins, '; ')}. The detectors of such a "
            "pair are all listed and tested under its first name."
        )


def _unused(profile: xr.Dataset, extreme: pd.DataFrame) -> Iterator[str]:
    """The neurons and samples that play no part."""
    if dead := int(profile["dead"].sum()):
        yield f"Dead neurons, which are always 0: {dead:,}."
    if len(extreme):
        yield (
            f"Samples left out for being extreme for most neurons at once: {len(extreme):,}, from "
            f"the items {listing(extreme['item'].unique())}. `extreme_samples` lists them, and "
            'scale="max" keeps them.'
        )


def _choices(profile: xr.Dataset, settings: Settings, made: Provenance) -> Iterator[str]:
    """What ncd chose where the call left it open."""
    automatic = settings["automatic"]
    sparse = [layer for layer, basis in made.bases.items() if basis.sparse]
    blind = f"medians are blind to sparse features ({listing(sparse, 3)})"
    if sparse and settings["method"] == "median_contrast":
        yield f"This score misses detectors, because {blind}. Leave `method` out."
    if "method" in automatic and settings["method"] == "pearson":
        signed = pd.unique(profile["layer"].values[profile["low"].values < 0])
        if sparse:
            cause = blind
        elif len(signed):
            cause = f"some layers go below 0 ({listing(signed, 3)})"
        else:
            cause = "the classes have too few samples for medians"
        yield f"The score is Pearson's correlation, and not the paper's, because {cause}."
    flagged = int(profile["outlier_scaled"].sum())
    if flagged and settings["uses_scale"] and settings["scale"] == "max":
        yield (
            f"In {counted(flagged, 'neuron')}, a few samples set a maximum far above the rest. "
            'Activations are divided by it, so their scores are small. profile["outlier_scaled"] '
            'marks them, and scale="quantile" or method="auroc" avoids this.'
        )


def _on_the_design(evidence: xr.Dataset, settings: Settings) -> Iterator[str]:
    """What the test held fixed and counted, and what else a finding may be."""
    if not settings["permutations"]:
        return
    yield from design_sentences(designs := evidence["design"].to_series(), settings["exempt"])
    if not designs.any() and "tested" in evidence:
        nulls = listing(evidence["null"].to_series().loc[lambda each: each != ""].unique())
        yield (
            f"The random concepts were drawn by {nulls}, with {settings['by']!r} as the "
            "independent unit. Unlike the present default, this test held no recorded group fixed."
        )
    found = (evidence["concept_p_adjusted"] <= LEVEL).any("layer").to_series()
    families = (evidence["p_adjusted"] <= LEVEL).any("layer").to_series()
    groups = evidence["passed_over"].to_series()[families].loc[lambda each: each != ""]
    for group, own in groups.groupby(groups):
        yield (
            f"{group!r} largely fixes {listing(own.index)}, and the test could neither hold it "
            f"fixed nor move it. A neuron may therefore only tell apart the values of {group!r} "
            "that are in these data, and fail on new ones."
        )
    if len(few := found.index[found & (evidence["concept_carriers"].values < _FEW_CLUSTERS)]):
        yield (
            f"Fewer than {_FEW_CLUSTERS} independent units carry {listing(few)}, so their neurons "
            "may respond to anything else that sets those few apart."
        )
    rivals = evidence["concept_explained_by"].to_series().loc[lambda each: each != ""]
    if pairs := [f"{name!r} with {rival!r}" for name, rival in rivals.items()]:
        yield (
            "Some concepts go with another that can explain their neurons: "
            f"{first_few(pairs, '; ')}. Pass that one as `within` to see what is left."
        )


def _on_the_test_of_traits(
    profile: xr.Dataset, traits: Traits, evidence: xr.Dataset, settings: Settings
) -> Iterator[str]:
    """What the test against chance was run on, and where it cannot tell."""
    if not settings["permutations"]:
        return
    if "tested" not in evidence:
        yield (
            f"ncd {settings['ncd']} made this dissection. Its p-values compare the numbers of "
            "detectors, and do not allow for classes of unequal size. Dissect again for the "
            "present test."
        )
    families = evidence.drop_dims(["layer", "concept"]).to_dataframe().query("null != ''")
    by_cluster = families.index[families["null"] == settings["by"]]
    if len(by_cluster) and "null" in settings["automatic"]:
        yield (
            f"The classes allow no fair test of {_named(by_cluster)} against other splits of the "
            "classes, so it was tested against sampling noise. A small p then shows only that a "
            "concept's two sides differ, and not that the concept matters more than other splits."
        )
    if settings["permutations"] < 1 / LEVEL - 1 and not families["exact"].all():
        yield (
            f"{settings['permutations']} permutations are too few for significance. Pass "
            f"permutations={round(1 / LEVEL) - 1} or more."
        )
    telling = families[has_enough_draws(families)]
    small = telling["smallest_p"][telling["smallest_p"] > LEVEL]
    if len(small):
        yield (
            f"The data are too small for significance in {_named(small.index)}. They allow so few "
            "random concepts that many are the real ones again, and p cannot fall below "
            f"{small.min():.2g}. Add classes or independent units."
        )
    if "tested" in evidence:
        yield from _limits_of_power(profile, traits, evidence, settings)
    if settings["fdr"]:
        yield from _missed_rates(evidence, settings["fdr"])


def has_enough_draws(facts: xr.Dataset | pd.DataFrame) -> np.ndarray:
    """Per family, whether `smallest_p` is the data's own. A few draws may hit the real split."""
    return np.asarray(facts["exact"]) | (np.asarray(facts["tables"]) >= 1 / LEVEL)


def _limits_of_power(
    profile: xr.Dataset, traits: Traits, evidence: xr.Dataset, settings: Settings
) -> Iterator[str]:
    floors = evidence["concept_smallest_p"].to_series()
    reachable = (evidence["smallest_p"] <= LEVEL).to_series()[traits.families.of_concepts]
    if len(stuck := floors.index[(floors > LEVEL) & reachable.to_numpy()]):
        yield (
            f"Concepts with too few classes on a side to be significant alone: {listing(stuck)}. "
            "To test one against sampling noise instead, give it a family of its own, as in "
            "'family:concept'."
        )
    counts, usable = profile["counts"].values, usable_classes(profile)
    cut = []
    facts = (evidence[name].values for name in ("test_samples", "test_classes"))
    for (family, run), used, classes in zip(traits.families.runs.items(), *facts, strict=True):
        total = counts[traits.in_play(usable, run)[0]].sum()
        # With a rate, the threshold can come down to the noise of any subset.
        if 0 < 4 * used < total and (used < _FEW_PER_CLASS * classes or settings["fdr"]):
            cut.append(f"{used:,} of {total:,} in {family!r}")
    if cut:
        yield (
            f"The random concepts were counted on few of the samples ({first_few(cut, '; ', 4)}), "
            "so `chance` can be overstated. Rare classes limit how many can be used, and a higher "
            "`min_count` leaves those out. Where labels are shuffled among independent units, "
            "fewer `permutations` get more samples each."
        )


def _named(families: pd.Index) -> str:
    return f"the {'family' if len(families) == 1 else 'families'} {listing(families)}"


def _missed_rates(evidence: xr.Dataset, fdr: float) -> Iterator[str]:
    missed, in_reach = evidence["threshold"] == np.inf, evidence["best_fdr"] <= fdr
    if (cells := missed & ~in_reach).any():
        yield (
            f"No threshold reaches FDR {fdr:g} {_where(cells)}, so no detector is listed there. In "
            "summary(), `best_fdr` is the lowest false-discovery rate that any threshold reaches."
        )
    if (cells := missed & in_reach).any():
        yield (
            f"The adjusted p is above {fdr:g} {_where(cells)}, so no detector is listed there. A "
            "threshold keeps the false-discovery rate, but among this many layers and families "
            "that can happen by chance."
        )


def _where(cells: xr.DataArray) -> str:
    """Name the places that a `layer × family` array marks."""
    layers = cells.indexes["layer"][cells.values.any(axis=1)]
    families = cells.indexes["family"][cells.values.any(axis=0)]
    some = "some of " if int(cells.sum()) < len(layers) * len(families) else ""
    place = f"the layer{'s' * (len(layers) > 1)} {listing(layers, 3)}"
    return f"for {_named(families)} in {some}{place}"


def _on_the_concepts(
    profile: xr.Dataset, annotations: Annotations, settings: Settings
) -> Iterator[str]:
    """Which concepts play no part, or only on some samples, and how columns were read."""
    names, known = profile["concept"].values, profile["concept_known"].values
    scored, total = profile["concept_variance"].values > 0, int(profile["counts"].sum())
    if not scored.all():
        place = within_words(settings)
        yield (
            f"Concepts not scored, as they do not vary{place} or have fewer than "
            f"{settings['min_count']} samples on a side: {listing(names[~scored], 30)}."
        )
    family = dict(zip(annotations.names, annotations.families, strict=True))
    partly = scored & (known < total)
    if counts := dict(zip(map(family.get, names[partly]), known[partly].astype(int), strict=True)):
        some = first_few([f"{name!r} on {count:,}" for name, count in counts.items()])
        yield f"Some concepts are scored only where they are known. Of {total:,} samples: {some}."
    table = pd.DataFrame({"name": names, "mean": profile["concept_mean"].values})[scored]
    levels = table.groupby(table["name"].map(family))
    is_exhaustive = np.isclose(levels["mean"].transform("sum"), 1)
    opposed = (levels["name"].transform("size") == 2) & is_exhaustive
    if "cutoffs" not in profile and len(pairs := table["name"][opposed].tolist()):
        yield (
            "In a column with two levels, each is the other's opposite. The neurons for "
            f"{listing(pairs[1::2])} are therefore listed as detectors of the absence of "
            f"{listing(pairs[::2])}."
        )
    if codes := settings["whole_numbers"]:
        yield (
            f"These columns of a few whole numbers were taken as quantities: {listing(codes)}. If "
            "they are codes, make them text, or pass them as `categorical` to ncd.Annotations."
        )


def possible_codes(annotations: Annotations) -> list[str]:
    """The real columns that hold only a few whole numbers, as the codes of sites would."""
    values = annotations.values
    found = []
    for each, (start, stop) in zip(annotations.concepts, pairwise(values.indptr), strict=True):
        if each.kind == "real":
            some = values.data[start : stop : 1 + (stop - start) // 1000]
            zero = [0] * int(stop - start < len(annotations))
            some = np.unique(np.append(some[~np.isnan(some)], zero))
            if 2 < len(some) <= _FEW_CODES and (some == np.rint(some)).all():
                found.append(each.name)
    return found


def _on_the_test_of_annotations(evidence: xr.Dataset, settings: Settings) -> Iterator[str]:
    """What the test withheld or could not tell."""
    if not settings["permutations"]:
        return
    clusters = evidence["null"].to_series().loc[lambda each: each != ""]
    floors = evidence["smallest_p"].to_series()[clusters.index]
    for by, own in floors[floors > LEVEL].groupby(clusters):
        yield (
            f"There are too few of {by!r} on a side to test {listing(own.index)}: p cannot fall "
            f"below {own.min():.2g}, so no detector is listed. That does not show that there are "
            "none."
        )
    withheld = evidence["candidates"].where(np.isinf(evidence["threshold"]), 0).sum("layer")
    counts = withheld.to_series()[clusters.index]
    if len(left := counts[(counts > 0) & (floors <= LEVEL)]):
        yield (
            f"Neurons that pass the threshold for {listing(left.index)} and are not listed: "
            f"{left.sum():,}. Random concepts score as high too often to keep a false-discovery "
            f"rate of {settings['fdr']:g}. summary() counts them as `candidates`."
        )
