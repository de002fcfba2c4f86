"""The methods paragraph, the citations and the settings, from what was really run."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ncd._version import __version__
from ncd.analysis.dissection import Dissection
from ncd.concepts import Concepts
from ncd.core.display import counted, series
from ncd.plot.selection import is_annotated
from ncd.printing.words import design_sentences, how_drawn, own_parts, scale_of, within_words
from ncd.reduce.reducers import QuantileScale
from ncd.report import annotated, probes
from ncd.report.extras import Extras
from ncd.stats.constants import LEAST_LOSS
from ncd.stats.significance import LEVEL

_SCALES = {
    "max": "to the range from its lowest to its highest activation, zero included",
    "quantile": (
        f"to the range between its {1 - QuantileScale.quantile:g} and {QuantileScale.quantile:g} "
        "quantiles, zero included (or its whole range, where both were zero)"
    ),
}
_SCORES = {
    "median_contrast": (
        "the mean of its class medians over the classes that have the concept, minus that over "
        "the classes that lack it"
    ),
    "auroc": (
        "2·AUROC − 1 between the samples that have the concept and those that lack it, with "
        "classes weighted equally"
    ),
    "pearson": "its Pearson correlation with the concept, with classes weighted equally",
}
_CHECKED = {True: "yes", False: "no (check_rows=False)", None: "not known"}
_METHOD = (
    "Abderrazek, S., Fredouille, C., Ghio, A., Lalain, M., Meunier, C. and Woisard, V. (2022). "
    "Towards interpreting deep learning models to understand loss of speech intelligibility in "
    "speech disorders. Step 2: Contribution of the emergence of phonetic traits. ICASSP 2022, "
    "7387–7391. doi:10.1109/ICASSP43922.2022.9746198"
)
_ANPS = (
    "Abderrazek, S., Fredouille, C., Ghio, A., Lalain, M., Meunier, C., Balaguer, M. and Woisard, "
    "V. (2024). Interpretable assessment of speech intelligibility using deep learning: A case "
    "study on speech disorders due to head and neck cancers."
)
_IOU = (
    "Bau, D., Zhou, B., Khosla, A., Oliva, A. and Torralba, A. (2017). Network Dissection: "
    "Quantifying interpretability of deep visual representations. CVPR 2017."
)


def paragraph(found: Dissection, extras: Extras) -> str:
    """A paragraph for a paper."""
    detection = annotated.detection(found) if is_annotated(found) else _detection(found)
    parts = (
        _data(found),
        detection,
        _chance(found),
        _checks(found, extras),
        _groups(found, extras),
    )
    return " ".join(sentence for part in parts for sentence in part)


def citations(found: Dissection, extras: Extras) -> list[str]:
    """The works that the paragraph cites."""
    software = f"ncd, version {found.settings['ncd']} [computer software]."
    by_overlap = is_annotated(found) and annotated.top_share(found) is not None
    return [_METHOD, *[_IOU] * by_overlap, *[_ANPS] * (extras.comparison is not None), software]


def settings(found: Dissection) -> dict[str, str]:
    """The settings in force, and the versions."""
    made, used = found.provenance, found.settings
    names = ["fdr" if used["fdr"] else "threshold", "method", *["scale"] * used["uses_scale"]]
    rows = {
        name: used.get(name) for name in (*names, "null", "by", "min_count", "permutations", "seed")
    }
    automatic = used["automatic"]
    if is_annotated(found):
        rows = {"threshold": used["threshold"]} | rows | {"within": within_words(used, "{}")}
        rows["by"] = series(annotated.units(found.evidence["null"].to_series())) or used["by"]
        automatic = [name for name in automatic if name in ("by", "method")]
    rows["exempt"] = series(used["exempt"])
    rows["chosen by ncd"] = series(automatic)
    rows |= {
        "model": made.model,
        "weights' checksum": made.weights,
        "views": series(dict.fromkeys(map(str, made.views.values()))),
        "rows checked": _CHECKED[made.check_rows],
        "torch, recording": made.torch,
        "ncd, recording": made.ncd,
        "ncd, dissection": found.settings["ncd"],
        "ncd, report": __version__,
    }
    return {name: str(value) for name, value in rows.items() if value not in (None, "")}


def _scored_families(found: Dissection) -> pd.Index:
    """The family of each concept that has scores."""
    return pd.Index(found.scores["family"].values[~np.isnan(found.scores.values).all(axis=0)])


def _layers(found: Dissection) -> str:
    own, pattern = own_parts(found.layers)
    return f"{pattern}, for * = " * bool(pattern) + series(own.values(), 8)


def _data(found: Dissection) -> Iterator[str]:
    used, counts = found.settings, found.profile["counts"].values
    scored = _scored_families(found)
    families = len(set(scored))
    classes = f" of {counted((counts > 0).sum(), 'class', 'classes')}"
    if is_annotated(found):
        families, classes = families * (families < len(scored)), ""
    yield (
        f"We searched {counted(found.profile.sizes['neuron'], 'neuron')} in "
        f"{counted(len(found.layers), 'layer')} ({_layers(found)}) for detectors of "
        f"{counted(len(scored), 'concept')}{f' in {families} families' * (families > 1)}, with "
        f"ncd {used['ncd']}, which builds on the method of Abderrazek et al. (2022). The data "
        f"were {counted(counts.sum(), 'sample')}{classes}."
    )
    if found.provenance.check_rows is False:
        yield "The activations were recorded with ncd's checks of the rows turned off."
    if extreme := len(found.extreme_samples):
        yield f"We had left out {counted(extreme, 'sample')}, extreme for most neurons at once."


def _detection(found: Dissection) -> Iterator[str]:
    assert isinstance(found.concepts, Concepts)
    used, counts = found.settings, found.profile["counts"].values
    families = len(_scored_families(found).unique())
    if rare := ((counts > 0) & (counts < used["min_count"])).sum():
        yield (
            f"The scores leave out {counted(rare, 'class', 'classes')} with fewer than "
            f"{used['min_count']} samples."
        )
    if unlisted := len(set(found.profile["label"].values[counts > 0]) - {*found.concepts.classes}):
        yield f"The concept table does not cover {counted(unlisted, 'class', 'classes')}."
    scale = _SCALES.get(used["scale"], f"with the scale {used['scale']}")
    score = _SCORES.get(used["method"], f"computed by {used['method']}")
    if used["uses_scale"]:
        yield f"Each neuron was normalised {scale}."
    yield f"A neuron's score for a concept was {score}."
    rule = f"{used['threshold']:g}"
    if used["fdr"]:
        rule = (
            "a threshold chosen per layer and family: the lowest at which the false count "
            f"estimated from random concepts was at most {100 * used['fdr']:g}% of the count "
            f"found, where the corrected p was at most {used['fdr']:g}"
        )
    yield (
        f"A neuron counted as a detector of its top concept{' in each family' * (families > 1)} "
        f"if the absolute score exceeded {rule}."
    )


def _chance(found: Dissection) -> Iterator[str]:
    tested = found.evidence["p_value"].notnull()
    if not tested.any():
        yield "The counts were not tested against chance."
        return
    designs, used = found.evidence["design"].to_series(), found.settings
    if designs.any():
        yield (
            "Each neuron got a normal score for each concept, from what the fixed groups left of "
            "both. The statistic of a layer was the summed squared excess of those scores over the "
            "value that two of its neurons pass by chance. It was tested, one-sided, against "
            f"{counted(used['permutations'], 'random concept')} (seed {used['seed']}), made by "
            "permuting whole clusters, by moving a rare concept to random ones, or by flipping the "
            "signs of their contributions."
        )
        yield from design_sentences(designs, used["exempt"])
    if not is_annotated(found):
        yield from _dealing(found, tested)
    elif not designs.any():
        yield from annotated.chance(found)
    correction = "Westfall and Young's step-down method"
    if "tested" not in found.evidence:  # saved in format 1
        correction = "Holm's method"
    if (tests := int(tested.sum())) > 1:
        yield f"The {tests:,} p-values were corrected by {correction}, at a level of {LEVEL}."


def _dealing(found: Dissection, tested: xr.DataArray) -> Iterator[str]:
    evidence, used = found.evidence.isel(family=tested.any("layer").values), found.settings
    ways: dict[str, list[str]] = {}
    facts = evidence[["null", "tables", "exact"]].to_dataframe()
    for family, null, tables, exact in facts.itertuples():
        draws = f"{counted(tables - 1, 'random draw')}, seed {used['seed']}"
        draws = f"all {tables:,} distinct arrangements" if exact else draws
        ways.setdefault(f"{how_drawn([null], used['by'])} ({draws})", []).append(family)
    hows = (way + f" for {series(own)}" * (len(ways) > 1) for way, own in ways.items())
    how = "; and by ".join(hows)
    if evidence["design"].to_series().any():
        yield f"The counts expected by chance came from {how}."
        return
    yield f"Detectors were tested, one-sided, against random concepts made by {how}."
    if "tested" in evidence:
        level = "the threshold or the best score of a typical draw"
        yield (
            f"Concepts were ranked by the summed squared excess of the scores over {level}. The "
            f"independent unit was the {used['by']} ({used['units']:,} in all). Where classes or "
            "units differed in size, the test used subsets of like size; it ran on "
            f"{series(f'{size:,}' for size in evidence['test_samples'].values)} samples."
        )
    else:  # saved in format 1
        yield "Concepts were ranked by their number of detectors."


def _checks(found: Dissection, extras: Extras) -> Iterator[str]:
    if extras.probes is not None:
        yield from probes.methods(extras.probes)
    if (stability := extras.stability) is not None:
        yield (
            "Stability was the share of bootstrap resamples in which a detector was chosen again"
            f"{_given(stability, 'by', 'resamples', 'seed')}."
        )
    if extras.confirmation is not None:
        yield (
            "A detector was confirmed if it passed the same threshold, with the same sign, on "
            "held-out samples."
        )
    for table in extras.controls:
        name = table.attrs.get("control", "unnamed")
        yield f"Counts were set beside a control: {name}{_given(table, 'repeats', 'seed')}."
    if (ablation := extras.ablation) is not None:
        modes = " or ".join(ablation["mode"].replace("mean", "their mean").unique())
        damage = scale_of(ablation)[1]
        if ablation.attrs.get("target") == "prediction":
            damage += " against the intact model's predictions"
        if not is_annotated(found) and not ablation.attrs.get("shift"):
            damage += ", with every class weighing the same,"
        # The data may allow fewer random concepts than were asked for.
        fewest, most = ablation["draws"].min(), ablation["draws"].max()
        draws = f"{fewest:,} to " * bool(fewest < most) + counted(most, "random concept")
        yield (
            f"Detectors of a concept were set to {modes}, and the {damage} was measured on their "
            f"side of the concept. It was compared with that for the best units of {draws}, "
            f"as many per layer, on those concepts' own sides{_given(ablation, 'seed')}. "
            "These p-values were corrected by Westfall and Young's step-down method."
        )


def _groups(found: Dissection, extras: Extras) -> Iterator[str]:
    if (comparison := extras.comparison) is not None:
        by = f" (by {comparison.attrs['by']})" if comparison.attrs.get("by") else ""
        shared, size = "on the classes that both had", "class counts"
        response = (
            "a neuron's class medians on its side of the concept or, if it went below 0, its "
            "contrast between the sides"
        )
        if is_annotated(found):
            shared, size = "as if each concept were as common as in the reference", "size"
            response = "the slope of a neuron's normalised activation on its concept"
        yield (
            f"We compared {counted(comparison.sizes['group'], 'group')} of other inputs{by} with "
            f"this reference, on the reference's scale and {shared}, by the "
            "Dice overlap of their detectors and by ANPS (Abderrazek et al., 2024), computed as "
            "the ratio of the detectors' summed responses to the reference's, capped at 0 and 1. A "
            f"response was {response}."
        )
        if "anps_healthy_low" in comparison and comparison["anps_healthy_low"].notnull().any():
            yield (
                "The 95% healthy bands came from whole units of the reference, set aside and cut "
                f"to each group's {size}{_given(comparison, 'stand_ins', 'draws', 'seed')}."
            )
        if "contrast_p" in comparison:
            yield (
                "A group counted as having lost a concept whose detectors beat chance if their "
                "contrast between the concept's sides fell under a one-sided prediction limit for "
                f"healthy groups, and by at least {LEAST_LOSS:.0%} of the reference's. The "
                f"false-discovery rate was held at {LEVEL} over concepts and then over their "
                f"groups (Benjamini and Bogomolov). {comparison.attrs.get('limit', '')}"
            ).strip()
    if extras.correlations is not None:
        ratings = series(pd.unique(extras.correlations["rating"]))
        over = " over independent units" * ("units" in extras.correlations)
        yield (
            f"Group measures were correlated with {ratings} (Pearson and Spearman; intervals from "
            f"Fisher's z, widened by the jackknife{over}), and "
            "Pearson's p-values were corrected by Holm's method."
        )


def _given(result: Any, *names: str) -> str:
    """The settings that a result still carries, in brackets."""
    forms = {"by": "drawn by {}", "stand_ins": "drawn by {}", "seed": "seed {}"}
    known = [name for name in names if name in result.attrs]
    said = ", ".join(
        forms[name].format(value) if name in forms else counted(value, name.removesuffix("s"))
        for name, value in ((name, result.attrs[name]) for name in known)
    )
    return f" ({said})" if said else ""
