"""Turns each test's numbers into an answer per concept.

A finding has a corrected p of at most 0.05, and lies above chance. There is "no evidence" only
where the test could have given a finding, and otherwise it "cannot tell".
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ncd.analysis.dissection import Dissection
from ncd.concepts import Concepts
from ncd.core.display import counted
from ncd.printing.summaries import beats_chance, has_draws
from ncd.printing.words import figure, scale_of, series
from ncd.probing.result import METRICS, Probes
from ncd.stats.constants import HEAVY_TAILS, LEAST_LOSS, LIGHT_TAILS
from ncd.stats.significance import BAND, LEVEL

YES, NO, UNCLEAR, UNTESTED = "yes", "no evidence", "cannot tell", "not tested"
_MOST_GROUPS = 12
# An interval that reaches this share of the way from chance to 1 leaves a strong encoding open.
_STRONG = 0.6
_SETTINGS = {"mean": "their mean", "zero": "zero"}
_HARMS = {
    "accuracy": "lowers accuracy by {:.1f} points",
    "probability": "lowers the right class's probability by {:.1f} points",
    "loss": "raises the loss by {:.3g}",
    "metric": "lowers the metric by {:.3g}",
}
# Where the right answers are the intact model's own.
_DEPARTURES = {
    "accuracy": "lowers agreement with the intact model by {:.1f} points",
    "probability": "lowers the probability of the intact model's answer by {:.1f} points",
    "loss": "raises the loss on the intact model's answers by {:.3g}",
}
# The two sides of a concept, and those of one that is a quantity.
_SIDES = {
    False: {1: "presence", -1: "absence"},
    True: {1: "high values", -1: "low values"},
}
_CROWDED_OUT = "It beats every random concept, but they are too few for so many tests."


class Answer(NamedTuple):
    """A verdict, the sentences behind it, and for a finding the few words that sum it up."""

    verdict: str
    detail: str = ""
    lead: str = ""

    def __str__(self) -> str:
        return f"{self.lead or self.verdict.capitalize()}. {self.detail}".strip()


Answered = Iterator[tuple[str, Answer]]


def detected(found: Dissection, layers: Mapping[str, str]) -> Answered:
    """Which neurons detect it? `layers` has the name by which to call each layer."""
    smallest_p, smallest_adjusted = _smallest_p(found)
    table = found.detectors.sort_values("score", key=abs, ascending=False, kind="stable")
    strongest = table.drop_duplicates(["concept", "layer"]).groupby("concept")
    level = min(LEVEL, found.settings["fdr"] or LEVEL)  # nothing above the rate is listed
    summary = found.summary("concept")
    summary.attrs = {}  # or pandas copies the notes for every concept
    for key, rows in summary.groupby("concept", sort=False):
        name, total = str(key), rows["detectors"].sum()
        significant = rows["p_adjusted"] <= LEVEL
        passed = rows[significant & (rows["detectors"] > rows["chance"])]
        if len(passed):
            own = strongest.get_group(name)
            best = own[own["layer"].isin(passed["layer"])].iloc[:1].to_dict("records")[0]
            yield name, _detectors(found, passed, best, layers)
        elif rows["best_score"].isna().all():
            yield name, Answer(UNTESTED, "It has too few samples on one side.")
        elif not total and (twin := _twin(found, name)):
            yield name, Answer(UNTESTED, f"It splits the data as {twin} does, so see that row.")
        elif rows["p_value"].isna().all():
            said = f"{_passing(total)}, but no random concepts were tried."
            yield name, Answer(UNTESTED, said)
        elif not smallest_adjusted[name] <= level:
            few = found.settings["permutations"] + 1 < 1 / level
            cause = "Too few permutations were drawn" if few else "The data have too few splits"
            yield name, Answer(UNCLEAR, f"{cause} for any result to beat chance.")
        elif significant.any():
            said = "Neurons follow it more strongly than chance, but too few of them stand out."
            yield name, Answer(UNCLEAR, said)
        elif (rows["p_value"] <= smallest_p[name]).any():
            yield name, Answer(UNCLEAR, _CROWDED_OUT)
        elif total:
            said = f"{_passing(total)}, and chance gives {rows['chance'].sum():,.1f}."
            yield name, Answer(NO, f"{said} That is not clearly stronger than chance.")
        else:
            yield name, Answer(NO, "No neuron follows it closely enough.")


def _passing(neurons: int) -> str:
    return f"{counted(neurons, 'neuron')} {'passes' if neurons == 1 else 'pass'} the threshold"


def _detectors(
    found: Dissection, passed: pd.DataFrame, best: dict[Any, Any], layers: Mapping[str, str]
) -> Answer:
    detail = (
        f"In {_layers(passed['layer'], layers)}. "
        f"Random concepts get {passed['chance'].sum():,.1f}. The strongest is unit {best['unit']}"
    )
    detail += f" of layer {layers[best['layer']]}." if len(passed) > 1 else "."
    if isinstance(found.concepts, Concepts) and passed["null"].iloc[0] == found.settings["by"]:
        detail += " Other splits of the classes may do as well."
    return Answer(YES, detail, counted(passed["detectors"].sum(), "neuron"))


def _layers(some: Collection[str], layers: Mapping[str, str]) -> str:
    """Such as "layer fc2" or "layers 0, 3 to 9 and 12", in the order of depth."""
    names, places = list(layers.values()), np.flatnonzero(pd.Index(layers).isin(some))
    if len(places) == len(names) > 2:
        return f"all {len(names):,} layers"
    parts: list[str] = []
    for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
        own = [names[place] for place in run]
        parts += [f"{own[0]} to {own[-1]}"] if len(own) > 2 else own
    return f"layer{'s' * (len(places) > 1)} {series(parts, 8)}"


def _smallest_p(found: Dissection) -> tuple[pd.Series, pd.Series]:
    """Each concept's smallest possible p, alone and corrected."""
    evidence = found.evidence
    facts = evidence[["null", "tables", "exact", "smallest_p"]].to_dataframe()
    facts = facts.loc[found.scores["family"].values].set_axis(found.scores["concept"].values)
    if "concept_smallest_p" not in evidence:  # saved in format 1, and corrected by Holm's method
        tests = int(evidence["concept_p_value"].count())
        return facts["smallest_p"], facts["smallest_p"] * tests
    alone = evidence["concept_smallest_p"].to_series()
    if not isinstance(found.concepts, Concepts):
        return alone, alone
    # The draws for any trait with sides of the same sizes can hit this one's split, too.
    cells = found._traits.table[found.profile["counts"].values >= found.settings["min_count"]]
    sides = np.sort([(cells == 1).sum(axis=0), (cells == 0).sum(axis=0)], axis=0)
    hits = (alone - ~facts["exact"] / facts["tables"]).where(facts["null"] == "classes", 0)
    others = hits.groupby(list(sides)).transform("sum") - hits
    return alone, (alone + others * (facts["null"] == "classes")).round(9)


def _twin(found: Dissection, name: str) -> str | None:
    """An earlier concept of the family that has the same scores, and so takes all its neurons."""
    families, scores = found._families, found.scores.values
    place = families.concepts.index(name)
    first, own = families.runs[families.of_concepts[place]].start, np.abs(scores[:, place])
    best = np.nanargmax(own)
    for other in first + np.flatnonzero(np.isclose(np.abs(scores[best, first:place]), own[best])):
        if own[best] and np.allclose(np.abs(scores[:, other]), own, atol=1e-6, equal_nan=True):
            return str(families.concepts[other])
    return None


def encoded(probes: Probes, layers: Mapping[str, str]) -> Answered:
    """Is it encoded, and where?"""
    table, facts = probes.summary(), probes.concepts.set_index("concept")
    passing = table[(table["p_adjusted"] <= LEVEL) & (table["score"] > table["chance"])]
    where = passing.groupby("concept")["layer"].unique()
    reachable = facts["least_p"] * facts["least_p"].count() <= LEVEL
    for best in probes.summary("concept").to_dict("records"):
        name = best["concept"]
        score = (
            f"{METRICS[best['metric']]} {figure(best['score'])}, where chance is {best['chance']:g}"
        )
        if name in where:
            several, enough = len(where[name]) > 1, best["enough"]
            detail = f"In {_layers(where[name], layers)}"
            top = layers[best["layer"]]
            detail += f", and best in {'layer ' * top[:1].isdigit()}{top}" * several
            detail += f": {score}. It can be read from {counted(enough, 'neuron')}."
            if facts["kind"][name] == "trait" and not best["held_out"].startswith("classes"):
                detail += " No class could be held out, so any split of them may do as well."
            yield name, Answer(YES, detail, f"Yes, in {counted(len(where[name]), 'layer')}")
        elif reachable[name] and best["high"] - best["chance"] > _STRONG * (1 - best["chance"]):
            said = f"The best probe has {score}, but its 95% interval is too wide to decide"
            interval = f"{figure(best['low'])} to {figure(best['high'])}"
            yield name, Answer(UNCLEAR, f"{said}: {interval}.")
        elif reachable[name] and not np.isnan(best["score"]):
            yield name, Answer(NO, f"No probe clearly beats chance. The best has {score}.")
        else:
            units = "classes" if best["held_out"].startswith("classes") else "independent units"
            yield name, Answer(UNCLEAR, f"There are too few {units} for a probe to beat chance.")


def used(ablation: pd.DataFrame, quantities: Collection[str]) -> Answered:
    """Does the model use it? An ablation cannot tell, so the answer is what it did show.

    The detectors of a concept that only goes with the label carry the label too, and other neurons
    may carry a concept whose detectors are removed.
    """
    metric = ablation.attrs.get("metric", "accuracy")
    harms = _HARMS | (_DEPARTURES if ablation.attrs.get("target") == "prediction" else {})
    table = ablation.assign(passes=beats_chance(ablation))
    for key, rows in table.groupby("concept", sort=False):
        name, at_floor = str(key), np.isclose(rows["p_value"] * (rows["draws"] + 1), 1)
        if rows["passes"].any():
            said = _harm(rows, harms[metric], scale_of(ablation)[0], _SIDES[name in quantities])
            said += " The model needs those neurons, but perhaps for something that goes with it."
        elif rows["damage_on"].isna().any():
            said = "The ablated batches lack one of its sides."
        elif not has_draws(rows).all():
            drawn, needed = counted(rows["draws"].min(), "random concept"), round(1 / LEVEL) - 1
            said = f"The test had {drawn}, and needs at least {needed}."
        elif "guessing" in rows and rows["guessing"].any():
            said = "The intact model does little better than guessing."
        elif (
            metric in ("accuracy", "probability") and (rows["chance_on_high"] >= rows[metric]).all()
        ):
            said = "Removing the neurons of random concepts can already do all the harm there is."
        elif (at_floor & (rows["damage_on"] > 0)).any():
            said = _CROWDED_OUT
        else:
            said = (
                "Removing its neurons is not clearly worse than chance. Other neurons may carry it."
            )
        yield name, Answer(UNCLEAR, said)


def _harm(rows: pd.DataFrame, harm: str, factor: int, sides: Mapping[int, str]) -> str:
    """The trial that passed: that of the mean if it did, as it is the harder one."""
    passed = rows[rows["passes"]].sort_values(["mode", "damage_on"], ascending=[True, False])
    best = passed.to_dict("records")[0]
    real, chance = factor * best["damage_on"], factor * best["chance_on"]
    said = (
        f"Setting the detectors of its {sides[best['sign']]} to {_SETTINGS[best['mode']]} "
        f"{harm.format(real)} on the inputs that they detect, where chance gives "
        f"{figure(chance, '.1f' if factor > 1 else '.3g')}."
    )
    for mode in sorted(set(rows["mode"]) - {best["mode"]}):
        outcome = "also beats" if mode in set(passed["mode"]) else "does not beat"
        said += f" Setting them to {_SETTINGS[mode]} {outcome} chance."
    return said


def losses(comparison: xr.Dataset, concepts: Collection[str]) -> xr.Dataset:
    """Judge the ANPS of some concepts, each variable as `(group, concept, sign)`.

    One healthy value in 40 lies `under` its band. So the band's reach below the healthy median is
    stretched, by Student's t and Bonferroni's correction, until any healthy value at all passes it
    in 5% of comparisons. A value past that is `lost`. It is `judged` if it could have been lost,
    and `doubtful` if it would be lost were healthy values about normally distributed.
    """
    from scipy.special import stdtrit

    anps = comparison["anps"].transpose("group", "concept", "sign")
    typical, low = (comparison.get(f"anps_healthy{end}", anps * np.nan) for end in ("", "_low"))
    banded = anps.notnull() & (low > 0) & anps["concept"].isin(list(concepts))
    risk = min(LEVEL / max(int(banded.sum()), 1), BAND[0])

    def limit(freedom: int) -> xr.DataArray:
        stretch = float(stdtrit(freedom, risk) / stdtrit(freedom, BAND[0]))
        return typical - (stretch * (typical - low)).clip(LEAST_LOSS)

    limits = {"under": low, "doubtful": limit(LIGHT_TAILS), "lost": limit(HEAVY_TAILS)}
    marks = {name: banded & (anps < each) for name, each in limits.items()}
    judged = banded & (limits["lost"] > 0)
    return xr.Dataset({"anps": anps, "banded": banded, "judged": judged, **marks})


def lost(
    comparison: xr.Dataset, marks: xr.Dataset, real: Collection[str], quantities: Collection[str]
) -> Answered:
    """Which groups have lost it? `marks` are the `losses` of the `real` concepts."""
    from scipy.special import bdtrc

    by, healthy = comparison.attrs.get("by") or "group", comparison.get("anps_healthy")
    groups, kept = marks.sizes["group"], marks["anps"].where(marks["lost"])
    losing, judged, under = (
        marks[name].any("sign").values.sum(axis=0) for name in ("lost", "judged", "under")
    )
    cells, low = (marks[name].sum(["group", "sign"]).values for name in ("banded", "under"))
    # Groups that are each a little low may be too many for chance, though none can be named.
    widespread = bdtrc(low - 1, cells, BAND[0]) * np.count_nonzero(cells) <= LEVEL
    doubtful = marks["doubtful"].any(["group", "sign"]).values
    has_band, out_of = healthy is not None and healthy.notnull().any(), counted(groups, "group")
    for place, name in enumerate(marks["concept"].values):
        unjudged = int(groups - judged[place])
        others = f" {counted(unjudged, 'group')} could not be judged." if unjudged else ""
        if name not in real:
            said = "Its detectors are not known to beat chance, so their response says little"
            yield name, Answer(UNCLEAR, f"{said} about it.")
        elif healthy is None:
            said = "There is no healthy band, as ncd.compare was not given the `reference`."
            yield name, Answer(UNCLEAR, said)
        elif not has_band:
            said = "The reference has too few independent units for a healthy band."
            yield name, Answer(UNCLEAR, said)
        elif losing[place]:
            said = " ".join(_left(kept.isel(concept=place), by, _SIDES[name in quantities]))
            yield name, Answer(YES, said + others, f"{losing[place]:,} of {out_of}")
        elif not judged[place]:
            said = "No group has a healthy band that is narrow enough to show a loss."
            yield name, Answer(UNCLEAR, said)
        elif low[place] and (widespread[place] or doubtful[place]):
            some = f"{under[place]:,} of {out_of}"
            said = f"It is under the healthy band in {some}, but in none by enough to name it."
            yield name, Answer(UNCLEAR, said)
        else:
            yield name, Answer(NO, f"No group is clearly under its healthy band.{others}")


def _left(kept: xr.DataArray, by: str, sides: Mapping[int, str]) -> Iterator[str]:
    """A sentence for each side that has losses. `kept` is `group × sign`, and NaN if none."""
    for sign in kept["sign"].values.tolist():
        own = kept.sel(sign=sign).to_series().dropna().sort_values(kind="stable")
        if len(own):
            shares = [f"{share:.0%} in {by} “{group}”" for group, share in own.items()]
            shares[0] = shares[0].replace(" ", " of their response ", 1)
            yield f"The detectors of its {sides[sign]} keep {series(shares, _MOST_GROUPS)}."
