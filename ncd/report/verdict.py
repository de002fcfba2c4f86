"""Whether the layers' detectors beat chance, with all the concepts of a family taken together."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ncd.analysis.dissection import Dissection
from ncd.analysis.notes import has_enough_draws
from ncd.core.display import counted, series
from ncd.plot.selection import is_annotated
from ncd.printing import words
from ncd.printing.words import design_sentences
from ncd.report import annotated
from ncd.report.extras import Extras
from ncd.stats.significance import LEVEL

_STABLE = 0.8


class Verdict(NamedTuple):
    """The verdict in words. `tests` is the summary, with its bands and a `result` in words."""

    tone: str
    headline: str
    sentences: list[str]
    further: list[str]
    tests: pd.DataFrame


def verdict(found: Dissection, extras: Extras, layers: dict[str, str]) -> Verdict:
    """Judge the counts, with one test per layer and family. `layers` says what to call each."""
    tests, detectors = _tests(found), found.detectors
    tested, passed = tests["p_value"].count(), tests[tests["result"] == "beats chance"]
    neurons, active = found.profile.sizes["neuron"], len(detectors.groupby(["layer", "unit"]))
    by_sample, chance = is_annotated(found), tests["chance"].sum()
    sentences = [
        f"Of {counted(neurons, 'neuron')} in {counted(len(found.layers), 'layer')}, "
        f"{f'{active:,}' if active else 'none'} {'are' if active > 1 else 'is'} listed as "
        f"{'detectors' if active > 1 else 'a detector'}.",
        "A detector responds more to the classes on one side of a concept than to those on the "
        "other, by a set margin.",
    ]
    if by_sample:
        sentences[1] = annotated.definition(found)
    if len(detectors) > active:
        sentences.append(f"Counted once in each family, they make {len(detectors):,} detectors.")
    if detectors.empty and len(passed):
        tone, headline = "yes", "Neurons beat chance, but none reaches the threshold of a detector"
        sentences.append(_outcome(tests, passed, layers))
    elif detectors.empty:
        tone, headline = "no", "No detectors were found"
        if by_sample and tested:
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
            tone, headline = (
                "yes",
                "Neurons follow the concepts more closely than chance would give",
            )
            if len(passed) < tested:
                headline += f", in {len(passed):,} of {tested:,} tests"
        elif not tests["reachable"].any():
            tone, headline = "open", "This test cannot tell the detectors from chance"
        else:
            tone, headline = "no", "No clear evidence that the detectors are more than chance"
        sentences += [_outcome(tests, passed, layers), *_limits(found, tests)]
    sentences += design_sentences(found.evidence["design"].to_series(), found.settings["exempt"])
    return Verdict(tone, headline, sentences, list(_further(found, extras)), tests)


def _tests(found: Dissection) -> pd.DataFrame:
    keys = ["layer", "family"]
    facts = found.evidence[["chance_low", "chance_high", "threshold", "smallest_p"]]
    tests = found.summary()[[*keys, "detectors", "chance", "p_value", "p_adjusted", "null"]]
    tests = tests.join(facts.to_dataframe(keys), on=keys)
    tests["reachable"] = (tests["smallest_p"] <= _level(found)) & tests["p_value"].notna()
    empty = tests["detectors"] == 0
    if is_annotated(found):
        # Here the test decides what is listed, so a count of 0 may mean several things.
        counted = found.evidence["candidates"].values.ravel()  # 0 without a test
        tests["candidates"] = np.maximum(counted, tests["detectors"])
        empty = tests["candidates"] == 0
    results = {
        "not tested": tests["p_value"].isna(),
        "beats chance": tests["p_adjusted"] <= LEVEL,
        "cannot tell": ~tests["reachable"],
        "no detectors": empty,
    }
    tests["result"] = np.select(list(results.values()), list(results), "not significant")
    return tests


def _level(found: Dissection) -> float:
    """The p that a test must be able to reach. Annotations list nothing above their rate."""
    return min(LEVEL, found.settings["fdr"] or LEVEL) if is_annotated(found) else LEVEL


def _outcome(tests: pd.DataFrame, passed: pd.DataFrame, layers: dict[str, str]) -> str:
    tested = tests["p_value"].count()
    if tested == 1:
        side = "beat" if len(passed) else "do not beat"
        return f"The best neurons {side} chance (p = {words.p_value(tests['p_value'].min())})."
    several = tests["family"].nunique() > 1
    opening = (
        f"Each layer{' and family' * several} is one test. After correcting for the {tested:,} "
        f"tests, at a level of {LEVEL:.0%}, the best neurons beat chance in "
    )
    if len(passed) == tested:
        return opening + ("both." if tested == 2 else "all of them.")
    if len(passed):
        if passed["family"].nunique() > 5:
            return f"{opening}{len(passed):,} of them."
        names = passed["layer"].map(layers) + (" (" + passed["family"] + ")" if several else "")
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
            f"The data are too small for significance{which}: there are so few possible "
            "random concepts that no result could pass. That is no evidence against the detectors."
        )
    if not small.all():
        yield (
            f"{counted(found.settings['permutations'], 'random concept')} cannot give a p-value "
            "low enough. That is no evidence against the detectors: dissect again with "
            "permutations=999."
        )


def _further(found: Dissection, extras: Extras) -> Iterator[str]:
    """A line for each further check of the detectors."""
    if not (total := len(found.detectors)):
        return
    if extras.confirmation is not None:
        confirmed = extras.confirmation["confirmed"].sum()
        yield f"Held-out samples confirm {confirmed:,} of {counted(total, 'detector')}."
    if extras.stability is not None:
        stable = (extras.stability["stability"] >= _STABLE).sum()
        yield (
            f"When the samples are drawn anew, {stable:,} of {counted(total, 'detector')} are "
            f"chosen again at least {_STABLE:.0%} of the time."
        )
    for table in extras.controls:
        name, mean = table.attrs.get("control", "unnamed"), table["control"].sum()
        yield (
            f"The control “{name}” gets {mean:,.1f} detectors on average, against the real "
            f"{table['detectors'].sum():,}."
        )
