"""What the report shows and says of probes."""

from collections.abc import Iterator

import pandas as pd

from ncd.analysis.probing.result import METRICS, Probes
from ncd.analysis.words import count, figure, p_value, series
from ncd.method.significance import LEVEL
from ncd.report.sections import MOST_ROWS, Table


def _judged(probes: Probes) -> pd.DataFrame:
    """Each concept's best probe, with a `result` in words."""
    best = probes.summary("concept")
    least = probes.concepts["least_p"] * probes.concepts["least_p"].count()
    result = pd.Series("not significant", best.index).mask(~(least <= LEVEL), "cannot tell")
    return best.assign(result=result.mask(best["p_adjusted"] <= LEVEL, "encoded"))


def table(probes: Probes) -> Table:
    """A row per concept, for its best probe."""
    rows = _judged(probes).head(MOST_ROWS)
    scored = rows["score"].notna()

    def cells(values: pd.Series) -> list[str]:
        return values.where(scored, "–").tolist()

    ends = (rows[end].map(figure) for end in ("low", "high"))
    columns = {
        "Concept": list(rows["concept"]),
        "Result": list(rows["result"]),
        "Best layer": cells(rows["layer"]),
        "Held out": cells(rows["held_out"]),
        "Neurons": cells(rows["size"].map("{:,}".format)),
        "Score": cells(rows["metric"].map(METRICS) + " " + rows["score"].map(figure)),
        "95% interval": cells(next(ends) + " to " + next(ends)),
        "Corrected p": [p_value(each) for each in rows["p_adjusted"]],
        "Enough neurons": ["–" if pd.isna(each) else f"{each:,}" for each in rows["enough"]],
    }
    return Table(columns, 4, len(probes.concepts))


def line(probes: Probes) -> str:
    """The verdict's line."""
    rows, within = _judged(probes), probes.settings["within"]
    opening = "Linear probes" + (f", within each {within}," if within else "")
    encoded, untold = (rows.loc[rows["result"] == k, "concept"] for k in ("encoded", "cannot tell"))
    text = f"{opening} read {len(encoded):,} of {count(len(rows), 'concept')} better than chance"
    text += f": {series(encoded)}." if len(encoded) else "."
    return text + f" They cannot tell for {series(untold)}." * (len(untold) > 0)


def methods(probes: Probes) -> Iterator[str]:
    """The methods paragraph's sentences."""
    used, told = probes.settings, probes.concepts[probes.concepts["folds"] > 0]
    metrics = series(told["metric"].map(METRICS).unique())
    yield (
        f"Ridge probes were fitted on the best neurons and on all neurons of "
        f"{count(len(probes.layers), 'layer')}, with neurons and penalties chosen inside the "
        f"training folds, and scored by {metrics} in up to {used['folds']} folds (seed "
        f"{used['seed']}). Held out were: {series(told['held_out'].unique())}."
    )
    if used["within"]:
        yield f"For the probes, the mean of each level of {used['within']} was first removed."
    yield "Their tests rest on those units, and were corrected by Holm's method."
