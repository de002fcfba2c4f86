"""The report's opening: what was found, and whether it beats chance."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ncd.analysis.dissect import MAX_PERMUTATIONS
from ncd.analysis.dissection import Dissection
from ncd.analysis.notes import LEVEL
from ncd.report import words
from ncd.report.extras import Extras
from ncd.report.words import count, series

STABLE = 0.8


class Verdict(NamedTuple):
    """The opening. `tests` is the summary, with its bands, `p_holm` and a `result` in words."""

    tone: str
    headline: str
    sentences: list[str]
    tiles: list[tuple[str, str]]
    further: list[str]
    tests: pd.DataFrame


def holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's adjusted p-values, which hold however the tests depend on each other. NaN stays."""
    tested = np.flatnonzero(np.isfinite(p_values))
    order = tested[np.argsort(p_values[tested])]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    # Rounded, so that 50 × 0.001 is not above 0.05.
    return np.minimum(adjusted, 1).round(12)


def verdict(found: Dissection, extras: Extras) -> Verdict:
    """Judge the counts, with one test per layer and family, corrected for their number."""
    tests, detectors = _tests(found), found.detectors
    tested, passed = tests["p_value"].count(), tests[tests["p_holm"] <= LEVEL]
    neurons, active = found.profile.sizes["neuron"], len(detectors.groupby(["layer", "unit"]))
    sentences = [
        f"Of {count(neurons, 'neuron')} in {count(len(found.layers), 'layer')}, "
        f"{f'{active:,}' if active else 'none'} detect{'s' * (active <= 1)} a concept.",
        "A detector is a neuron that responds more to the classes on one side of a concept "
        "than to those on the other, by a set margin.",
    ]
    if len(detectors) > active:
        sentences.append(f"Counted once in each family, they make {len(detectors):,} detectors.")
    if detectors.empty:
        tone, headline = "no", "No detectors were found"
    elif not tested:
        tone, headline = "open", "Detectors were found, but not tested against chance"
        sentences.append("Random concepts get detectors too, so the count alone shows nothing.")
    else:
        sentences.append(
            f"Random concepts, made by dealing the concept table's rows out to other classes, get "
            f"{tests['chance'].sum():,.1f} detectors on average."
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
        tiles.append((f"{tests['chance'].sum():,.1f}", "expected by chance"))
        tiles.append((f"{len(passed):,} of {tested:,}", "tests beat chance"))
    return Verdict(tone, headline, sentences, tiles, list(_further(found, extras)), tests)


def _tests(found: Dissection) -> pd.DataFrame:
    bands = found.evidence[["chance_low", "chance_high", "threshold"]].to_dataframe()
    keys = ["layer", "family"]
    tests = found.summary()[[*keys, "detectors", "chance", "p_value"]].join(bands, on=keys)
    tests["p_holm"] = holm(tests["p_value"].to_numpy())
    floor = tests["family"].map(found.evidence["smallest_p"].to_series())
    # Holm's method multiplies the next p-value by the number of tests that have not passed.
    rivals = (tests["p_holm"] > LEVEL).sum()
    tests["reachable"] = ((floor * rivals).round(12) <= LEVEL) & tests["p_value"].notna()
    tests["result"] = np.select(
        [
            tests["p_value"].isna(),
            tests["p_holm"] <= LEVEL,
            tests["detectors"] == 0,
            ~tests["reachable"],
        ],
        ["not tested", "beats chance", "no detectors", "cannot tell"],
        "not significant",
    )
    return tests


def _outcome(tests: pd.DataFrame, passed: pd.DataFrame) -> str:
    tested = tests["p_value"].count()
    if tested == 1:
        side = "significantly" if len(passed) else "not significantly"
        return f"The real count is {side} higher (p = {words.p_value(tests['p_value'].min())})."
    several = tests["family"].nunique() > 1
    opening = (
        f"Each layer{' and family' * several} is one test. After correcting for the {tested:,} "
        f"tests (Holm's method, at {LEVEL:.0%}), the real count is significantly higher in "
    )
    if len(passed) == tested:
        return opening + ("both." if tested == 2 else "all of them.")
    if len(passed):
        names = passed["layer"] + (" (" + passed["family"] + ")" if several else "")
        return f"{opening}layer{'s' * (len(passed) > 1)} {series(names)}."
    alone = (tests["p_value"] <= LEVEL).sum()
    return opening + "none." + f" Without the correction, {alone:,} would pass." * int(alone > 0)


def _limits(found: Dissection, tests: pd.DataFrame) -> Iterator[str]:
    """Where no result could have been significant, say why."""
    blocked = tests.loc[tests["result"] == "cannot tell", "family"].unique()
    evidence = found.evidence.sel(family=list(blocked))
    repeats = evidence["smallest_p"] * evidence["tables"] > 1.5
    # A few draws may hit the real split by luck, so they do not prove the table small.
    small = (evidence["exact"] | (repeats & (evidence["tables"] > 1 / LEVEL))).values
    tested = int(tests["p_value"].count())
    if small.any():
        which = f" in family {series(blocked[small])}" * (tests["family"].nunique() > 1)
        yield (
            f"The concept table is too small for significance{which}: its classes can be dealt "
            f"out in so few ways that no count could pass{' the corrected test' * (tested > 1)}. "
            "That is no evidence against the detectors."
        )
    if not small.all():
        yield (
            f"{count(found.settings['permutations'], 'random table')} cannot give a p-value low "
            f"enough for {count(tested, 'test')}. That is no evidence against the detectors: "
            f"dissect again with permutations={min(100 * tested, MAX_PERMUTATIONS)}."
        )


def _further(found: Dissection, extras: Extras) -> Iterator[str]:
    """A line for each further result. These describe; they claim no significance."""
    if not (total := len(found.detectors)):
        return
    tops = found.detectors["concept"].value_counts().head(3)
    yield f"The most detected: {series(f'{name} ({n:,})' for name, n in tops.items())}."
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
    if (ablation := extras.ablation) is not None:
        passed = (ablation["p_value"] <= LEVEL).sum()
        yield (
            f"Removing a concept's detectors hurts more than removing random neurons in {passed:,} "
            f"of {count(ablation['p_value'].count(), 'trial')} (p ≤ {LEVEL}, uncorrected: chance "
            "alone passes up to 1 in 20)."
        )
    if extras.comparison is not None:
        overlap = extras.comparison["concept_dice"].mean(["layer", "family"]).to_series().dropna()
        if len(overlap):
            ends = f"is {overlap.min():.2f}"
            if len(overlap) > 1:
                by = extras.comparison.attrs.get("by") or "group"
                ends = (
                    f"runs from {overlap.min():.2f} ({by} {overlap.idxmin()}) to "
                    f"{overlap.max():.2f} ({by} {overlap.idxmax()})"
                )
            yield (
                f"On {count(len(overlap), 'group')} of other inputs, the overlap with these "
                f"detectors {ends}, as mean concept Dice, where 1 is identical."
            )
