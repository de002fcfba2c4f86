"""What a reader of a dissection of annotations should be told, in sentences."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ncd.concepts import Annotations
from ncd.core.errors import first_few, listing
from ncd.stats.significance import LEVEL

_FEW_CODES, _FEW_UNITS = 12, 5


def on_the_concepts(
    profile: xr.Dataset, annotations: Annotations, settings: dict[str, Any]
) -> Iterator[str]:
    """Which concepts play no part, or only on some samples, and how columns were read."""
    names, known = profile["concept"].values, profile["concept_known"].values
    scored, total = profile["concept_variance"].values > 0, int(profile["counts"].sum())
    if not scored.all():
        place = f" within a level of {settings['within']!r}" if settings["within"] else ""
        yield (
            f"Concepts not scored, as they do not vary{place} or have fewer than "
            f"{settings['min_count']} samples on a side: {listing(names[~scored], 30)}."
        )
    family = dict(zip(annotations.names, annotations.families, strict=True))
    partly = scored & (known < total)
    if counts := {
        family[name]: int(n) for name, n in zip(names[partly], known[partly], strict=True)
    }:
        some = first_few([f"{name!r} on {count:,}" for name, count in counts.items()])
        yield f"Some concepts are scored only where they are known. Of {total:,} samples: {some}."
    table = pd.DataFrame({"name": names, "mean": profile["concept_mean"].values})[scored]
    levels = table.groupby(table["name"].map(family))
    opposed = (levels["name"].transform("size") == 2) & np.isclose(
        levels["mean"].transform("sum"), 1
    )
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
    found, values = [], annotations.values
    for each, start, stop in zip(
        annotations.concepts, values.indptr, values.indptr[1:], strict=False
    ):
        if each.kind == "real":
            some = values.data[start : stop : 1 + (stop - start) // 1000]
            zero = [0] * int(stop - start < len(annotations))
            some = np.unique(np.append(some[some == some], zero))
            if 2 < len(some) <= _FEW_CODES and (some == np.rint(some)).all():
                found.append(each.name)
    return found


def on_the_test(
    profile: xr.Dataset, evidence: xr.Dataset, settings: dict[str, Any]
) -> Iterator[str]:
    """Which units were moved, and what the test withheld or could not tell."""
    if not settings["permutations"]:
        return
    units = evidence["null"].to_series().loc[lambda each: each != ""]
    for unit, own in units[units != (settings["given_by"] or "item")].groupby(units):
        reason = (
            "the annotations are joined on it."
            if settings["given_by"]
            else "samples that share it tend to share the concept. Pass `by` to name another."
        )
        yield f"The independent unit of {listing(own.index)} is {unit!r}, because {reason}"
    groups = pd.Series(settings["passed_over"], dtype=object)
    for group, own in groups[groups.index.isin(units.index)].groupby(groups):
        yield (
            f"{group!r} sets much of {listing(own.index)}, but the test took "
            f"{units[own.index[0]]!r} as the independent unit. A detector may therefore only tell "
            f"apart the values of {group!r} that are in these data, and fail on new ones."
        )
    floors = evidence["smallest_p"].to_series()[units.index]
    for unit, own in floors[floors > LEVEL].groupby(units):
        yield (
            f"There are too few of {unit!r} on a side to test {listing(own.index)}: p cannot fall "
            f"below {own.min():.2g}, so no detector is listed. That does not show that there are "
            "none."
        )
    found = (evidence["concept_p_adjusted"] <= LEVEL).any("layer")
    listed = found & (profile["concept_units"] < _FEW_UNITS)
    if len(few := listed["concept"].values[listed.values]):
        yield (
            f"Fewer than {_FEW_UNITS} independent units have {listing(few)}, so their detectors "
            "may respond to anything else that sets those few apart."
        )
    if len(own := found["concept"].values[(found & (profile["concept_positional"] > 0)).values]):
        yield (
            f"The position largely fixes {listing(own)}, so a neuron that only follows the "
            "position can look like a detector. Pass within='position' to tell them apart."
        )
    withheld = evidence["candidates"].where(np.isinf(evidence["threshold"]), 0).sum("layer")
    if len(left := withheld.to_series()[units.index].loc[lambda n: (n > 0) & (floors <= LEVEL)]):
        yield (
            f"Neurons that pass the threshold for {listing(left.index)} and are not listed: "
            f"{left.sum():,}. Random concepts score as high too often to keep a false-discovery "
            f"rate of {settings['fdr']:g}. summary() counts them as `candidates`."
        )
