"""The data behind the page's table of detectors, within a size that a browser opens at once."""

from typing import Any

import numpy as np
import pandas as pd

from ncd.analysis.dissection import Dissection
from ncd.plot.selection import detectors_in, is_annotated, kinds_of, sides
from ncd.plot.values import ConceptValues
from ncd.report.content import Show
from ncd.report.extras import DETECTOR, Extras
from ncd.report.samples import TopSamples

MOST_ROWS = 100_000
MOST_MEDIANS = 600_000
MOST_SCORES = 120_000
MOST_SAMPLED = 4000
_SCORES_PER_NEURON = 8
_CHOICE = "the strongest of each layer and concept"


def explorer(
    found: Dissection, extras: Extras, on: ConceptValues | None, show: Show | None
) -> tuple[dict[str, Any], list[str]]:
    """What the page's script reads, and sentences on what was left out for size."""
    every = _by_priority(found, extras)
    table = every.head(MOST_ROWS)
    neurons = table.drop_duplicates("neuron")
    names = pd.Index(sorted(set(table["concept"])))
    table = table.assign(place=names.get_indexer(pd.Index(table["concept"])))
    columns = {
        "layer": pd.Index(list(found.layers)).get_indexer(pd.Index(table["layer"])).tolist(),
        "unit": table["unit"].tolist(),
        "concept": table["place"].tolist(),
        "sign": table["sign"].tolist(),
    }
    for name, digits in (("score", 4), ("stability", 3), ("held_out_score", 4)):
        if name in table:
            columns[name] = [None if np.isnan(v) else v for v in table[name].round(digits).tolist()]
    if "confirmed" in table:
        columns["confirmed"] = table["confirmed"].astype(int).tolist()
    data: dict[str, Any] = {
        "columns": columns,
        "layers": list(found.layers),
        "concepts": list(names),
        "families": found.scores["family"].to_series()[names].tolist(),
        "top": None,
    }
    cuts = []
    if len(table) < len(every):
        cuts.append(f"The table lists {len(table):,} of {len(every):,} detectors, {_CHOICE}.")
    # In the profiles and in "top", neurons come in the order of their first row.
    if is_annotated(found):
        data |= _scores(found, neurons["neuron"].to_numpy(), names, every)
        kept = {"Scores for other concepts": len(data["scores"])}
    else:
        data |= _medians(found, neurons["neuron"].to_numpy(), names)
        kept = {"Class profiles": len(data["medians"])}
    if on is not None and len(table):
        sampled = table[table["neuron"].isin(neurons["neuron"].head(MOST_SAMPLED))]
        top = data["top"] = TopSamples(found, sampled, on, show).data()
        kept["Top samples"] = len(top["neurons"])
        if show is not None and top["shown"] < len(top["neurons"]):
            kept["The samples' pictures, sounds or texts"] = top["shown"]
    cuts += [
        f"{what} are included for {number:,} of the table's {len(neurons):,} neurons, {_CHOICE}."
        for what, number in kept.items()
        if number < len(neurons)
    ]
    return data, cuts


def _medians(found: Dissection, neurons: np.ndarray, names: pd.Index) -> dict[str, Any]:
    """The `classes`; per concept, a character for each one's side; and medians in hundredths."""
    cells = sides(found)[names]
    profiled = neurons[: MOST_MEDIANS // len(cells)]
    medians = found.profile["medians"].values[np.ix_(profiled, cells.index.to_numpy())]
    return {
        "classes": found.profile["label"].values[cells.index].tolist(),
        "sides": ["".join(cells[name].map({1: "+", 0: "-"}).fillna(".")) for name in cells],
        "medians": np.rint(100 * medians).astype(int).tolist(),
    }


def _scores(
    found: Dissection, neurons: np.ndarray, names: pd.Index, detectors: pd.DataFrame
) -> dict[str, Any]:
    """Per neuron, its strongest concepts as `[place in scored, score, whether it detects it]`."""
    concepts, values = found.scores["concept"].values, found.scores.values
    detected = set(zip(detectors["neuron"], detectors["concept"], strict=True))
    most = min(_SCORES_PER_NEURON, len(concepts))
    places, scores = {name: place for place, name in enumerate(names)}, []
    for neuron in neurons[: MOST_SCORES // most]:
        best = np.argpartition(-np.abs(values[neuron]), most - 1)[:most]
        scores.append(
            [
                [places.setdefault(name, len(places)), score, int((neuron, name) in detected)]
                for name, score in zip(concepts[best], values[neuron, best].round(4), strict=True)
                if score == score
            ]
        )
    kinds = kinds_of(found)
    return {"scored": list(places), "scores": scores, "kinds": [kinds[name] for name in names]}


def _by_priority(found: Dissection, extras: Extras) -> pd.DataFrame:
    """Every layer's and signed concept's best detector, then their second best, and so on."""
    table = detectors_in(found, None, None)
    if extras.stability is not None:
        table = table.merge(extras.stability[[*DETECTOR, "stability"]], on=DETECTOR)
    if extras.confirmation is not None:
        own = extras.confirmation[[*DETECTOR, "held_out_score", "confirmed"]]
        table = table.merge(own, on=DETECTOR)
    table = table.sort_values("score", key=abs, ascending=False, kind="stable")
    rank = table.groupby(["layer", "concept", "sign"]).cumcount().to_numpy()
    return table.iloc[np.argsort(rank, kind="stable")]
