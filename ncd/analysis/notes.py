"""What a reader of a dissection should be told, in sentences."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from ncd.concepts import Concepts
from ncd.core.errors import listing

if TYPE_CHECKING:
    from ncd.analysis.dissection import Dissection

LEVEL = 0.05
_MOST_OF_A_KIND = 12


def notes(found: "Dissection") -> list[str]:
    """What was left out, and what limits the evidence."""
    profile, settings, evidence = found.profile, found.settings, found.evidence
    counts = dict(zip(profile["label"].values, profile["counts"].values, strict=True))
    table = set(found.concepts.classes)
    lists = {
        f"Classes left out for having fewer than {settings['min_count']} samples": [
            name for name, count in counts.items() if 0 < count < settings["min_count"]
        ],
        "Classes in the concept table but not in the data": sorted(
            name for name in table if not counts.get(name)
        ),
        "Classes in the data but not in the concept table": [
            name for name, count in counts.items() if count and name not in table
        ],
        "Concepts not scored, as one side has no class left": list(
            found.scores["concept"].values[np.isnan(found.scores.values).all(axis=0)]
        ),
    }
    said = [f"{title}: {listing(names, 30)}." for title, names in lists.items() if names]
    said += islice(
        _twins(found, {k for k, n in counts.items() if n >= settings["min_count"]}), _MOST_OF_A_KIND
    )
    if dead := int(profile["dead"].sum()):
        said.append(f"Dead neurons, which are always 0: {dead:,}.")
    flagged = int(profile["outlier_scaled"].sum())
    if flagged and (settings["method"], settings["scale"]) == ("median_contrast", "max"):
        said.append(
            f"Neurons whose scale a few outliers set, which shrinks their scores: {flagged:,} "
            '(profile["outlier_scaled"]). scale="quantile" and method="auroc" resist that.'
        )
    if 0 < settings["permutations"] < 1 / LEVEL - 1 and not evidence["exact"].all():
        said.append(f"{settings['permutations']} permutations are too few for significance.")
    # A few draws may hit the real split by luck, so they do not show a table to be small.
    telling = evidence["exact"] | (evidence["tables"] >= 1 / LEVEL)
    for family, least in evidence["smallest_p"][telling].to_series().items():
        if least > LEVEL and settings["permutations"]:
            said.append(
                f"Family {family!r} is too small for significance: {least:.0%} of the tables "
                f"split its classes as the real one does, so p cannot fall below {least:.2g}."
            )
    return [*said, *_missed_rates(found)] if settings["fdr"] else said


def _missed_rates(found: "Dissection") -> Iterator[str]:
    cells = found.evidence[["threshold", "best_fdr", "best_threshold"]]
    missed = cells.to_dataframe(["layer", "family"]).query("threshold == inf")
    for (layer, family), _, rate, threshold in missed.head(_MOST_OF_A_KIND).itertuples():
        best = f" The best is {rate:.2g}, at {threshold:.3g}." if np.isfinite(rate) else ""
        place = f"layer {layer!r}, family {family!r}"
        yield f"No threshold reaches FDR {found.settings['fdr']:g} in {place}.{best}"
    if len(missed) > _MOST_OF_A_KIND:
        yield f"Nor does one in {len(missed) - _MOST_OF_A_KIND} more: summary() lists them."


def _twins(found: "Dissection", usable: set[str]) -> Iterator[str]:
    """Concepts can also become twins through the classes that the data lack."""
    table = found.concepts.to_frame().sort_index(axis=1)
    table = table[table.index.isin(usable)]
    table = table.loc[:, (table == 1).any() & (table == 0).any()]
    for first, second, kind in Concepts(table.index, table.columns, table).twins():
        yield f"{first!r} and {second!r} are {kind} on these classes: the first hides the second."
