"""Which groups have lost a concept: from a comparison's numbers to an answer per concept."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np
import xarray as xr

from ncd.answering.verdicts import NO, SIDES, UNCLEAR, UNTESTED, YES, Answer, Answered
from ncd.core.display import counted, series
from ncd.printing.words import figure
from ncd.stats.constants import LEAST_CLEAR, LEAST_LOSS
from ncd.stats.significance import LEVEL, benjamini_hochberg

_MOST_GROUPS = 12


def losses(comparison: xr.Dataset, concepts: Collection[str]) -> xr.Dataset:
    """Judge the `contrast` of some concepts, each variable as `(group, concept, sign)`.

    Benjamini and Hochberg's rule chooses first the concepts and then their groups, so that many
    losses of one concept do not make a false one of another likely (Benjamini and Bogomolov). A
    value is `lost` or `clear`, or neither. A `low` one is far down, but not surely enough.
    """
    blank = comparison["anps"].transpose("group", "concept", "sign") * np.nan
    contrast, healthy, p, least_p = (
        comparison.get(f"contrast{end}", blank).transpose(*blank.dims)
        for end in ("", "_healthy", "_p", "_least_p")
    )
    joint = comparison.get("contrast_joint_p", blank[..., 0]).transpose("group", "concept")
    tests = np.dstack([p, joint])
    tests[:, ~p["concept"].isin(list(concepts))] = np.nan
    p, rates = p.copy(data=tests[..., :-1]), np.empty(tests.shape)
    for place in range(p.sizes["concept"]):
        rates[:, place] = benjamini_hochberg(tests[:, place].ravel()).reshape(len(p), -1)
    of_concepts = benjamini_hochberg(np.fmin.reduce(rates, axis=(0, 2), initial=np.nan))
    level = LEVEL * max((of_concepts <= LEVEL).sum(), 1) / max(np.isfinite(of_concepts).sum(), 1)
    # A loss of both signs together is named for each that is low by itself.
    passes = (rates[..., :-1] <= level) | (rates[..., -1:] <= level) & (p <= LEVEL)
    is_lost = passes & (contrast <= healthy - LEAST_LOSS)
    low = ~is_lost & (p <= LEVEL) & (contrast < LEAST_CLEAR * healthy)
    # A total loss would have been one more finding of its concept.
    findings, tried = ((rates <= each).sum(axis=(0, 2))[:, None] for each in (level, 1))
    reach = level * (findings + 1) / tried.clip(1)
    clear = p.notnull() & (least_p <= reach) & ~is_lost & ~low
    followed = comparison["anps"].notnull().any("group") | contrast.notnull().any("group")
    unjudged = ~is_lost & ~clear & followed & p["concept"].isin(list(concepts))
    marks = {"lost": is_lost, "clear": clear, "low": low, "unjudged": unjudged}
    return xr.Dataset({"contrast": contrast, **marks}).transpose(*blank.dims)


def lost(
    comparison: xr.Dataset,
    marks: xr.Dataset,
    real: Collection[str],
    bare: Collection[str],
    quantities: Collection[str],
) -> Answered:
    """Which groups have lost it? `marks` are the `losses` of the `real` concepts.

    The `bare` concepts have no detectors.
    """
    by, limit = comparison.attrs.get("by") or "group", comparison.attrs.get("limit", "")
    groups, contrast = marks.sizes["group"], marks["contrast"]
    losing, clear, low = (marks[k].any("sign").values.sum(axis=0) for k in ("lost", "clear", "low"))
    judged = (marks["lost"] | marks["clear"]).any("sign").values.sum(axis=0)
    for place, name in enumerate(marks["concept"].values):
        sides, unjudged = SIDES[name in quantities], int(groups - judged[place])
        others = [f"{counted(unjudged, 'group')} could not be judged."] * bool(unjudged)
        own = marks.isel(concept=place)
        if name in bare:
            hint = " ncd.compare(probes, acts, by=...) scores its probes in each group."
            yield name, Answer(UNTESTED, "It has no detectors to follow." + hint * (name in real))
        elif name not in real:
            said = "Its detectors are not known to beat chance, so their response says little"
            yield name, Answer(UNCLEAR, f"{said} about it.")
        elif "contrast_p" not in comparison:
            said = "There is no healthy limit. Run ncd.compare with the `reference`."
            yield name, Answer(UNCLEAR, said)
        elif losing[place]:
            said = " ".join([*_left(own["contrast"].where(own["lost"]), by, sides), *others, limit])
            yield (
                name,
                Answer(YES, said.strip(), f"{losing[place]:,} of {counted(groups, 'group')}"),
            )
        elif low[place]:
            said = " ".join(_left(own["contrast"].where(own["low"]), by, sides))
            said += f" With so many tests, a healthy group could be as low. {limit}"
            yield name, Answer(UNCLEAR, said.strip())
        elif clear[place]:
            said = " ".join(["No group is clearly lower than a healthy one.", *others, limit])
            yield name, Answer(NO, said.strip())
        elif contrast[:, place].isnull().all():
            yield name, Answer(UNCLEAR, "No group has both of its sides.")
        else:
            said = f"The data are too few or too varied to show even a total loss. {limit}"
            yield name, Answer(UNCLEAR, said.strip())


def _left(kept: xr.DataArray, by: str, sides: Mapping[int, str]) -> Iterator[str]:
    """A sentence for each side that has losses. `kept` is `group × sign`, and NaN if none."""
    for sign in kept["sign"].values.tolist():
        own = kept.sel(sign=sign).to_series().dropna().sort_values(kind="stable")
        if len(own):
            shares = [f"{figure(share, '.0%')} in {by} “{group}”" for group, share in own.items()]
            shares[0] = shares[0].replace(" ", " of their contrast ", 1)
            yield f"The detectors of its {sides[sign]} keep {series(shares, _MOST_GROUPS)}."
