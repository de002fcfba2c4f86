"""The report's opening: what was found, and whether it beats chance."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ncd.analysis import words
from ncd.analysis.dissection import Dissection
from ncd.analysis.notes import has_enough_draws
from ncd.analysis.words import count, series
from ncd.method.significance import LEVEL
from ncd.plot.canvas import signed
from ncd.plot.selection import is_annotated
from ncd.report import annotated, probes
from ncd.report.extras import Extras

STABLE = 0.8
_UNCHECKED = (
    "The rows were not checked (check_rows=False): nothing tested that each sample's activations "
    "are its own, unchanged by padding or by the rest of its batch. Every number here assumes so."
)


class Verdict(NamedTuple):
    """The opening. `tests` is the summary, with its bands and a `result` in words."""

    tone: str
    headline: str
    sentences: list[str]
    tiles: list[tuple[str, str]]
    further: list[str]
    tests: pd.DataFrame


def verdict(found: Dissection, extras: Extras) -> Verdict:
    """Judge the counts, with one test per layer and family, corrected for their number."""
    tests, detectors = _tests(found), found.detectors
    tested, passed = tests["p_value"].count(), tests[tests["result"] == "beats chance"]
    neurons, active = found.profile.sizes["neuron"], len(detectors.groupby(["layer", "unit"]))
    by_sample, chance = is_annotated(found), tests["chance"].sum()
    sentences = [
        f"Of {count(neurons, 'neuron')} in {count(len(found.layers), 'layer')}, "
        f"{f'{active:,}' if active else 'none'} detect{'s' * (active <= 1)} a concept.",
        "A detector is a neuron that responds more to the classes on one side of a concept "
        "than to those on the other, by a set margin.",
    ]
    if by_sample:
        sentences[1] = annotated.definition(found)
        # A row that lists no detector counts chance at a threshold that was given up.
        chance = tests.loc[tests["detectors"] > 0, "chance"].sum()
    if len(detectors) > active:
        sentences.append(f"Counted once in each family, they make {len(detectors):,} detectors.")
    if detectors.empty:
        tone, headline = "no", "No detectors were found"
        if by_sample and tested:
            sentences[0] = sentences[0].replace("detects a concept", "is listed as a detector")
            sentences += [*annotated.beside_chance(tests), *_limits(found, tests)]
            if not tests["reachable"].any():
                tone, headline = "open", "This test cannot tell whether there are detectors"
    elif not tested:
        tone, headline = "open", "Detectors were found, but not tested against chance"
        sentences.append("Random concepts get detectors too, so the count alone shows nothing.")
    else:
        if by_sample:
            sentences += annotated.beside_chance(tests)
        else:
            how = words.how_drawn(tests["null"], found.settings["by"])
            sentences.append(
                f"Random concepts, made by {how}, get {chance:,.1f} detectors on average."
            )
        if len(passed):
            tone, headline = "yes", "More detectors than chance would give"
            if len(passed) < tested:
                headline += f", in {len(passed):,} of {tested:,} tests"
        elif not tests["reachable"].any():
            tone, headline = "open", "This test cannot tell the detectors from chance"
        else:
            tone, headline = "no", "No clear evidence of more detectors than chance would give"
        sentences += [_outcome(tests, passed), *_limits(found, tests)]

    tiles = [(f"{neurons:,}", "neurons"), (f"{len(detectors):,}", "detectors")]
    if tested:
        if len(detectors) or not by_sample:
            tiles.append((f"{chance:,.1f}", "expected by chance"))
        tiles.append((f"{len(passed):,} of {tested:,}", "tests beat chance"))
    unchecked = [_UNCHECKED] * (found.provenance.check_rows is False)
    return Verdict(tone, headline, sentences, tiles, [*unchecked, *_further(found, extras)], tests)


def _tests(found: Dissection) -> pd.DataFrame:
    keys = ["layer", "family"]
    facts = found.evidence[["chance_low", "chance_high", "threshold", "smallest_p"]]
    tests = found.summary()[[*keys, "detectors", "chance", "p_value", "p_adjusted", "null"]]
    tests = tests.join(facts.to_dataframe(keys), on=keys)
    tests["reachable"] = (tests["smallest_p"] <= _level(found)) & tests["p_value"].notna()
    empty, significant = tests["detectors"] == 0, tests["p_adjusted"] <= LEVEL
    results = {
        "no detectors": empty,
        "beats chance": significant,
        "cannot tell": ~tests["reachable"],
    }
    if is_annotated(found):
        # Here the test decides what is listed, so a count of 0 may mean several things.
        counted = found.evidence["candidates"].values.ravel()  # 0 without a test
        tests["candidates"] = np.maximum(counted, tests["detectors"])
        results = {
            "cannot tell": ~tests["reachable"],
            "no detectors": tests["candidates"] == 0,
            "rate not met": empty & significant,
            "beats chance": significant,
        }
    results = {"not tested": tests["p_value"].isna()} | results
    tests["result"] = np.select(list(results.values()), list(results), "not significant")
    return tests


def _level(found: Dissection) -> float:
    """The p that a test must be able to reach. Annotations list nothing above their rate."""
    return min(LEVEL, found.settings["fdr"] or LEVEL) if is_annotated(found) else LEVEL


def _outcome(tests: pd.DataFrame, passed: pd.DataFrame) -> str:
    tested = tests["p_value"].count()
    if tested == 1:
        side = "significantly" if len(passed) else "not significantly"
        return (
            f"The real detectors are {side} stronger (p = {words.p_value(tests['p_value'].min())})."
        )
    several = tests["family"].nunique() > 1
    opening = (
        f"Each layer{' and family' * several} is one test. After correcting for the {tested:,} "
        f"tests, at a level of {LEVEL:.0%}, the real detectors are significantly stronger in "
    )
    if len(passed) == tested:
        return opening + ("both." if tested == 2 else "all of them.")
    if len(passed):
        if passed["family"].nunique() > 5:
            return f"{opening}{len(passed):,} of them."
        names = passed["layer"] + (" (" + passed["family"] + ")" if several else "")
        return f"{opening}layer{'s' * (len(passed) > 1)} {series(names)}."
    alone = (tests["p_value"] <= LEVEL).sum()
    return opening + "none." + f" Without the correction, {alone:,} would pass." * int(alone > 0)


def _limits(found: Dissection, tests: pd.DataFrame) -> Iterator[str]:
    """Where no result could have been significant, say why."""
    blocked = tests.loc[tests["result"] == "cannot tell", "family"].unique()
    small = has_enough_draws(found.evidence.sel(family=list(blocked)))
    if small.any():
        which = f" in family {series(blocked[small])}" * (tests["family"].nunique() > 1)
        yield (
            f"The data are too small for significance{which}: they can be dealt out in so few "
            "ways that no result could pass. That is no evidence against the detectors."
        )
    if not small.all():
        yield (
            f"{count(found.settings['permutations'], 'random concept')} cannot give a p-value low "
            "enough. That is no evidence against the detectors: dissect again with "
            "permutations=999."
        )


def _further(found: Dissection, extras: Extras) -> Iterator[str]:
    """A line for each further result."""
    if extras.probes is not None:
        yield probes.line(extras.probes)
    if not (total := len(found.detectors)):
        return
    rows = found.summary("concept").query(f"p_adjusted <= {LEVEL} and detectors > 0")
    if len(tops := rows.groupby("concept")["detectors"].sum().nlargest(len(rows))):
        named = series(f"{name} ({number:,})" for name, number in tops.items())
        yield f"Single concepts that beat chance, with their detectors where they do: {named}."
    if extras.confirmation is not None:
        confirmed = extras.confirmation["confirmed"].sum()
        yield f"Held-out samples confirm {confirmed:,} of {count(total, 'detector')}."
    if extras.stability is not None:
        stable = (extras.stability["stability"] >= STABLE).sum()
        yield f"Chosen again in at least {STABLE:.0%} of resamples: {stable:,} of {total:,}."
    for table in extras.controls:
        yield (
            f"Control, {table.attrs.get('control', 'unnamed')}: {table['control'].sum():,.1f} "
            f"detectors on average, against {table['detectors'].sum():,}."
        )
    if extras.ablation is not None:
        yield from _ablation(extras.ablation)
    if extras.comparison is not None:
        overlap = extras.comparison["concept_dice"].mean(["layer", "family"]).to_series().dropna()
        if len(overlap):
            ends = f"is {overlap.min():.2f}"
            if overlap.nunique() > 1:
                by = extras.comparison.attrs.get("by") or "group"
                ends = (
                    f"runs from {overlap.min():.2f} ({by} {overlap.idxmin()}) to "
                    f"{overlap.max():.2f} ({by} {overlap.idxmax()})"
                )
            yield (
                f"On {count(len(overlap), 'group')} of other inputs, the overlap with these "
                f"detectors {ends}, as mean concept Dice, where 1 is identical."
            )


def _ablation(table: pd.DataFrame) -> Iterator[str]:
    """A sentence for each mode, since zero and the mean ask different questions."""
    names = pd.Series(list(map(signed, table["concept"], table["sign"])), table.index)
    can_tell = (table["draws"] + 1 >= 1 / LEVEL) & table["p_value"].notna()
    for mode, rows in table[can_tell].groupby("mode", sort=False):
        start = f"Setting detectors to {'their mean' if mode == 'mean' else 'zero'}"
        passed, alone = (rows.index[rows[name] <= LEVEL] for name in ("p_adjusted", "p_value"))
        among = count(len(rows), "signed concept")
        which = f"{series(names[passed])}, of {among}" if len(passed) else f"none of {among}"
        others = alone.difference(passed)
        rest = f" Without that correction, it does for {series(names[others])}." * bool(len(others))
        yield (
            f"{start} hurts more than doing so for random concepts for {which} "
            f"(corrected p ≤ {LEVEL}).{rest}"
        )
    if not can_tell.all():
        yield (
            f"The ablation cannot tell for {series(names[~can_tell].unique())}, for lack of random "
            "concepts or of samples."
        )
