"""Turns each test's numbers into an answer per concept.

A finding has a corrected p of at most 0.05, and lies above chance. There is "no evidence" only
where the test could have given a finding, and otherwise it "cannot tell".
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ncd.analysis.best_neurons import UNDESCRIBED
from ncd.analysis.dissection import Dissection
from ncd.concepts import Concepts
from ncd.core.display import counted, series
from ncd.printing.summaries import beats_chance, has_draws
from ncd.printing.words import figure, scale_of, within_words
from ncd.probing.result import METRICS, Probes
from ncd.stats.fixed import COPIED_ROWS, COPIES, RUNS, clusters_in_words
from ncd.stats.scores import THRESHOLD
from ncd.stats.significance import LEVEL

YES, NO, UNCLEAR, UNTESTED = "yes", "no evidence", "cannot tell", "not tested"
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
SIDES = {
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
    summary, tests = found.summary("concept"), _tests(found)
    summary.attrs = {}  # or pandas copies the notes for every concept
    for key, rows in summary.groupby("concept", sort=False):
        name, total = str(key), rows["detectors"].sum()
        test = tests[name]
        if len(passed := rows[rows["p_adjusted"] <= LEVEL]):
            own = strongest.get_group(name) if total else table[:0]
            best = own[own["layer"].isin(passed["layer"])].iloc[:1].to_dict("records")
            yield name, _finding(found, passed, best, test, layers)
        elif rows["best_score"].isna().all():
            yield name, Answer(UNTESTED, "It has too few samples on one side.")
        elif not total and (twin := _twin(found, name)):
            yield name, Answer(UNTESTED, f"It splits the data as {twin} does, so see that row.")
        elif rows["p_value"].isna().all():
            said = f"{_passing(total)}, but no random concepts were tried."
            yield name, Answer(UNTESTED, said)
        elif not smallest_adjusted[name] <= level:
            few = found.settings["permutations"] + 1 < 1 / level
            said = "Too few permutations were drawn for any result to beat chance."
            yield name, Answer(UNCLEAR, said if few else _too_few(test))
        elif (rows["p_value"] <= smallest_p[name]).any():
            yield name, Answer(UNCLEAR, _CROWDED_OUT)
        elif (passing := max(total, test["passing"])) and test["confound"]:
            yield name, Answer(UNCLEAR, f"{_passing(passing)}. {_confounded(test)}")
        elif passing:
            said = f"{_passing(passing)}, and chance gives {rows['chance'].sum():,.1f}."
            yield (
                name,
                Answer(NO, f"{said} That is not clearly stronger than chance{_given(test)}."),
            )
        else:
            yield name, Answer(NO, f"No neuron follows it more closely than chance{_given(test)}.")


def _tests(found: Dissection) -> dict[Any, dict[Any, Any]]:
    """By concept, what the evidence says of its test, and its neurons `passing` the threshold."""
    families = found.scores["family"].drop_vars("family")
    evidence = found.evidence[list(UNDESCRIBED)].sel(family=families)
    facts = evidence.to_dataframe().rename(columns=lambda name: name.removeprefix("concept_"))
    passing = (abs(found.scores.values) > found.settings["threshold"]).sum(axis=0)
    return facts.assign(passing=passing).to_dict("index")


def _given(test: Mapping[Any, Any]) -> str:
    """The end of a sentence, which names what a test that found nothing allowed for."""
    among = f", among {clusters_in_words(test['clusters'], test['cluster_count'])}"
    fixed = f", with {test['confound']!r} held fixed"
    return among * (test["clusters"] not in ("", "item")) + fixed * bool(test["confound"])


def _confounded(test: Mapping[Any, Any]) -> str:
    group = test["confound"]
    return (
        f"The concept goes with {group!r}, and cannot be told from it. If it causes {group!r}, "
        f"pass exempt={group!r}."
    )


def _too_few(test: Mapping[Any, Any]) -> str:
    """Why no result could have been significant."""
    said = f"The data have too few splits for any result to beat chance{_given(test)}."
    if test["clusters"] not in ("", "item", "label", COPIES, COPIED_ROWS, RUNS):
        group = test["clusters"]
        return (
            f"{said} It cannot be told from {group!r}. If that only restates the concept, pass "
            f"exempt={group!r}."
        )
    return f"{said} {_confounded(test)}" if test["confound"] else said


def _remarks(test: Mapping[Any, Any]) -> str:
    """What else may explain a finding: another concept, or a group with too few values to move."""
    rival, group = test.get("explained_by"), test.get("passed_over")
    said = f" It goes with {rival}, which can explain this." * bool(rival)
    values = {"label": "classes", "position": "positions"}.get(group or "", f"values of {group!r}")
    return said + f" Other splits of the {values} may do as well." * bool(group)


def _passing(neurons: int) -> str:
    return f"{counted(neurons, 'neuron')} {'passes' if neurons == 1 else 'pass'} the threshold"


def _finding(
    found: Dissection,
    passed: pd.DataFrame,
    best: list[dict[Any, Any]],
    test: Mapping[Any, Any],
    layers: Mapping[str, str],
) -> Answer:
    """A `yes`, from the rows that beat chance and the `best` detector there, if there is one."""
    if best:
        passed = passed[passed["detectors"] > 0]
        lead, place = counted(passed["detectors"].sum(), "neuron"), best[0]
        said = f"Random concepts get {passed['chance'].sum():,.1f}. The strongest is"
    else:
        lead, place = "Yes, below the threshold", {k: test[f"best_{k}"] for k in ("layer", "unit")}
        if not place["layer"]:  # under a plugin's null, or in an older format
            top = passed.iloc[int(passed["best_score"].abs().argmax())]
            place = {"layer": top["layer"], "unit": top["best_unit"]}
        own = found.settings["threshold"] == THRESHOLD and not test["passing"]
        said = "reaches the papers' threshold" if own else "is listed as a detector"
        said = f"No neuron {said}; the best is"
    said = f"In {_layers(passed['layer'], layers)}. {said} unit {place['unit']}"
    said += f" of layer {layers[place['layer']]}" * (len(passed) > 1)
    if np.isfinite(strength := test["best_strength"]):
        if (within := within_words(found.settings)) or passed["concept"].iloc[0] in quantities_of(
            found
        ):
            said += f", with an r of {figure(strength)}{within}"
        else:
            said += f", with an AUROC of {max(strength, 1 - strength):.2f}"
            said += " for its absence" * bool(strength < 0.5)
    said += "." + _remarks(test)
    if isinstance(found.concepts, Concepts) and passed["null"].iloc[0] == found.settings["by"]:
        said += " Other splits of the classes may do as well."
    return Answer(YES, said, lead)


def quantities_of(found: Dissection) -> set[str]:
    """The concepts that have real values."""
    kinds = () if isinstance(found.concepts, Concepts) else found.concepts.concepts
    return {each.name for each in kinds if each.kind == "real"}


def _layers(some: Collection[str], layers: Mapping[str, str]) -> str:
    """Such as "layer fc2" or "layers 0, 3 to 9 and 12", in the order of depth."""
    names, places = list(layers.values()), np.flatnonzero(pd.Index(layers).isin(some))
    if len(places) == len(names) > 2:
        return f"all {len(names):,} layers"
    parts: list[str] = []
    for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
        own = [names[place] for place in run]
        # What the list leaves out is counted, and so must be single layers.
        parts += [f"{own[0]} to {own[-1]}"] if len(own) > 2 and len(parts) < 8 else own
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


def encoded(probes: Probes, found: Dissection, layers: Mapping[str, str]) -> Answered:
    """Is it encoded, and where? `layers` has the name by which to call each layer.

    A held-out score pays for its folds with power. So a probe that is above chance also counts
    where the dissection, under the same design, has shown that some neurons follow the concept.
    """
    table, facts = probes.summary(), probes.concepts.set_index("concept")
    table, dissected = table[table["score"] > table["chance"]], _tests(found)
    passing = table[table["p_adjusted"] <= LEVEL]
    where, tests = passing.groupby("concept")["layer"].unique(), facts.to_dict("index")
    rows = found.summary("concept").query(f"p_adjusted <= {LEVEL}")[["layer", "concept"]]
    followed = table.merge(rows).sort_values("score").groupby("concept").last()
    is_alike = within_words(found.settings) == within_words(probes.settings)
    reachable = facts["least_p"] * facts["least_p"].count() <= LEVEL
    for best in probes.summary("concept").to_dict("records"):
        test = tests[name := best["concept"]]
        score, own = _score(best), dissected.get(name, {"design": ""})
        remarks = _remarks(own | test)
        if test["kind"] == "trait" and not best["held_out"].startswith("classes"):
            remarks += " No class could be held out, so any split of them may do as well."
        if name in where:
            several, enough = len(where[name]) > 1, best["enough"]
            detail = f"In {_layers(where[name], layers)}"
            top = layers[best["layer"]]
            detail += f", and best in {'layer ' * top[:1].isdigit()}{top}" * several
            detail += f": {score}. It can be read from {counted(enough, 'neuron')}."
            yield (
                name,
                Answer(YES, detail + remarks, f"Yes, in {counted(len(where[name]), 'layer')}"),
            )
        elif name in followed.index and is_alike and "" != own["design"] == test["design"]:
            row = followed.loc[name]
            said = (
                f"Neurons of layer {layers[row['layer']]} follow it beyond chance. The best probe"
            )
            said += f" there has {_score(row)}, which alone would be too little to say so."
            yield name, Answer(YES, said + remarks, "Yes, weakly")
        elif reachable[name] and best["high"] - best["chance"] > _STRONG * (1 - best["chance"]):
            said = f"The best probe has {score}, but its 95% interval is too wide to decide"
            interval = f"{figure(best['low'])} to {figure(best['high'])}"
            yield name, Answer(UNCLEAR, f"{said}{_given(test)}: {interval}.")
        elif reachable[name] and not np.isnan(best["score"]):
            yield (
                name,
                Answer(NO, f"No probe clearly beats chance{_given(test)}. The best has {score}."),
            )
        else:
            yield name, Answer(UNCLEAR, _too_few(test))


def _score(row: Any) -> str:
    return f"{METRICS[row['metric']]} {figure(row['score'])}, where chance is {row['chance']:g}"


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
            said = _harm(rows, harms[metric], scale_of(ablation)[0], SIDES[name in quantities])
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
