"""What the verdict and the methods paragraph say of annotations, where traits of classes differ."""

from collections.abc import Iterator

import pandas as pd

from ncd.analysis.dissection import Dissection
from ncd.core.display import counted, series
from ncd.plot.selection import is_signed
from ncd.printing.words import within_words
from ncd.stats.scores import Iou

_SCORES = {
    "pearson": "the Pearson correlation of its activation with the concept",
    "auroc": "2·AUROC − 1 between the samples that have the concept and those that lack it",
}
_WITHIN = {
    "auroc": "Only pairs of samples within a level of {} were compared.",
    "iou": "What {} explains was first removed from the activations.",
    "pearson": "What {} explains was first removed from activations and concepts.",
}


def top_share(found: Dissection) -> float | None:
    """The share of the samples that are a neuron's top ones, if the score is ncd's own IoU."""
    return found.plugins["method"].parameters.get("top", Iou.top) if _own(found) == "iou" else None


def score(found: Dissection) -> str:
    """What a neuron's score for a concept is."""
    if top := top_share(found):
        return (
            f"the intersection over union (IoU) of its top {100 * top:g}% of the samples with the "
            "concept"
        )
    return _SCORES.get(_own(found), f"computed by {found.settings['method']}")


def definition(found: Dissection) -> str:
    """The verdict's sentence on what a detector is."""
    used = found.settings
    follows = "activation rises or falls" if is_signed(found) else "top samples overlap"
    within = within_words(used, " within each {}")
    rate = f", at a false-discovery rate of {100 * used['fdr']:g}%" if used["fdr"] else ""
    return (
        f"A detector is a neuron whose {follows} with a concept{within}, for a score above "
        f"{used['threshold']:g}{' in size' * is_signed(found)}{rate}."
    )


def beside_chance(tests: pd.DataFrame) -> Iterator[str]:
    """The verdict's sentences on random concepts, and on the neurons that the test withheld."""
    listed = tests[tests["detectors"] > 0]
    if len(listed):
        yield (
            f"Where detectors are listed, random concepts get {listed['chance'].sum():,.1f} on "
            f"average, with the {' or '.join(units(listed['null']))} as the independent unit."
        )
    if left := (tests["candidates"] - tests["detectors"]).sum():
        yield (
            f"{counted(left, 'further candidate' if len(listed) else 'candidate')} passed the "
            "lowest threshold, but not the test against random concepts."
        )


def units(nulls: pd.Series) -> list[str]:
    """The independent units of the families that were tested."""
    return [name for name in nulls.unique() if name]


def detection(found: Dissection) -> Iterator[str]:
    """The methods paragraph's sentences on the score and the rule."""
    used, several = found.settings, found.evidence.sizes["family"] > 1
    cited = " (Bau et al., 2017)" * bool(top_share(found))
    yield (
        f"A neuron's score for a concept was {score(found)}{cited}, on the samples where the "
        "concept was known, all weighing the same."
    )
    if used["within"]:
        yield within_words(
            used, _WITHIN.get(_own(found), "Scores were computed within levels of {}.")
        )
    if unscored := int((~(found.profile["concept_variance"] > 0)).sum()):
        yield (
            f"We left out {counted(unscored, 'concept')} that did not vary, or had fewer than "
            f"{used['min_count']} samples on a side."
        )
    rivals = found.evidence.sizes["family"] < found.evidence.sizes["concept"]
    if rivals and several:
        yield "The levels of a categorical variable were one family, and any other concept its own."
    elif several:
        yield "Each concept was a family of its own."
    which = f"its top concept{' in each family' * several}" if rivals else "a concept"
    yield (
        f"A neuron counted as a detector of {which} if the {'absolute ' * is_signed(found)}score "
        f"exceeded {used['threshold']:g}."
    )
    if used["fdr"]:
        yield (
            "That threshold was raised, per layer and family, until the false-discovery rate "
            f"estimated from random concepts was at most {100 * used['fdr']:g}%, and detectors "
            f"were kept only where the corrected p was at most {used['fdr']:g}."
        )


def chance(found: Dissection) -> Iterator[str]:
    """The methods paragraph's sentences on the test of version 0.2.0."""
    used = found.settings
    yield (
        f"Detectors were tested, one-sided, against {counted(used['permutations'], 'draw')} of "
        f"random concepts (seed {used['seed']}), which moved whole independent units "
        f"({series(units(found.evidence['null'].to_series()))})"
        f"{within_words(used, ', keeping to the levels of {}')}. Draws were ranked by the summed "
        "squared excess of the scores over the threshold, or over the best score of a typical draw "
        "if that was higher."
    )


def _own(found: Dissection) -> str:
    """The name of the score, unless it is a user's own, which may have any name."""
    spec = found.plugins["method"]
    return "" if spec.fingerprint else spec.name
