"""Probes as a table that a person can read."""

from typing import Any

import pandas as pd

from ncd.analysis.display import STAR, short_layers, starred_p, table_of
from ncd.core.display import MOST_ROWS, Display, counted


def of_probes(
    best: pd.DataFrame, layers: list[str], settings: dict[str, Any], notes: list[str]
) -> Display:
    """`best` is the probes' summary per concept, with each `metric` as it is printed."""
    short, shortened = short_layers(layers)
    title = (
        f"Probes of {counted(len(best), 'concept')} in {counted(len(layers), 'layer')}, on "
        f"{counted(settings['samples'], 'sample')}"
    )
    title += "" if settings["within"] is None else f", within {settings['within']!r}"
    shown = best.sort_values(["p_adjusted", "score"], ascending=[True, False]).head(MOST_ROWS)
    rows, score = [], "score (95% interval)"
    for row in shown.sort_index().to_dict("records"):
        if pd.isna(row["score"]):
            rows.append({"concept": row["concept"], score: "cannot tell"})
            continue
        interval = f"({row['low']:.2f} to {row['high']:.2f})"
        rows.append(
            {
                "concept": row["concept"],
                "layer": short[row["layer"]],
                "neurons": f"{row['size']:,}",
                score: f"{row['metric']} {row['score']:.2f} {interval}",
                "p adjusted": starred_p(row["p_adjusted"]),
                "enough": "" if pd.isna(row["enough"]) else f"{row['enough']:,}",
                "held out": row["held_out"],
            }
        )
    remarks = [
        "Each row is the concept's best probe, scored on held-out data. Chance is 0.5 for AUROC, "
        f"and 0 for r. {STAR} enough: the fewest neurons that give 95% of the probe's lead over "
        "chance."
    ]
    if hidden := len(best) - len(shown):
        remarks.append(f'summary("concept") has {hidden:,} more, with weaker evidence or none.')
    columns = ["concept", "layer", "neurons", score, "p adjusted", "enough", "held out"]
    return Display([title, *shortened], [table_of(rows, columns)], remarks + notes)
