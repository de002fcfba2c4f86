"""The data behind the page's table of detectors, within a size that a browser opens at once."""

from typing import Any

import numpy as np
import pandas as pd

from ncd.analysis.dissection import Dissection
from ncd.plot.selection import detectors_in, sides
from ncd.report.extras import DETECTOR, Extras
from ncd.report.samples import Show, top_of
from ncd.store.activations import Activations

MOST_ROWS = 100_000
MOST_MEDIANS = 600_000
MOST_SAMPLED = 4000
_CHOICE = "the strongest of each layer and concept"


def explorer(
    found: Dissection, extras: Extras, acts: Activations | None, show: Show | None
) -> tuple[dict[str, Any], list[str]]:
    """What the page's script reads, and sentences on what was left out for size."""
    every = _by_priority(found, extras)
    table = every.head(MOST_ROWS)
    neurons = table.drop_duplicates("neuron")
    cells = sides(found)[sorted(set(table["concept"]))]
    profiled = neurons["neuron"].to_numpy()[: MOST_MEDIANS // len(cells)]
    medians = found.profile["medians"].values[np.ix_(profiled, cells.index.to_numpy())]
    columns = {
        "layer": pd.Index(list(found.layers)).get_indexer(pd.Index(table["layer"])).tolist(),
        "unit": table["unit"].tolist(),
        "concept": cells.columns.get_indexer(pd.Index(table["concept"])).tolist(),
        "sign": table["sign"].tolist(),
    }
    for name, digits in (("score", 4), ("stability", 3), ("held_out_score", 4)):
        if name in table:
            columns[name] = [None if np.isnan(v) else v for v in table[name].round(digits).tolist()]
    if "confirmed" in table:
        columns["confirmed"] = table["confirmed"].astype(int).tolist()
    data = {
        "columns": columns,
        "layers": list(found.layers),
        "concepts": list(cells.columns),
        "families": found.scores["family"].to_series()[cells.columns].tolist(),
        "classes": found.profile["label"].values[cells.index].tolist(),
        # Per concept, a character for each class.
        "sides": ["".join(cells[name].map({1: "+", 0: "-"}).fillna(".")) for name in cells],
        # In hundredths. As in "top", neurons come in the order of their first row.
        "medians": np.rint(100 * medians).astype(int).tolist(),
        "top": None,
    }
    cuts = []
    if len(table) < len(every):
        cuts.append(f"The table lists {len(table):,} of {len(every):,} detectors, {_CHOICE}.")
    kept = {"Class profiles": len(profiled)}
    if acts is not None:
        top = data["top"] = top_of(acts, neurons.head(MOST_SAMPLED), show)
        kept["Top samples"] = len(top["neurons"])
        if show is not None and top["shown"] < len(top["neurons"]):
            kept["The samples' pictures or texts"] = top["shown"]
    cuts += [
        f"{what} are included for {number:,} of the table's {len(neurons):,} neurons, {_CHOICE}."
        for what, number in kept.items()
        if number < len(neurons)
    ]
    return data, cuts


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
