"""What the report shows and says of probes."""

from collections.abc import Iterator, Mapping

import pandas as pd

from ncd.core.display import counted, series
from ncd.printing.words import design_sentences, figure, p_value
from ncd.probing.result import METRICS, Probes
from ncd.report.sections import MOST_ROWS, PageTable


def table(probes: Probes, layers: Mapping[str, str]) -> PageTable:
    """A row per concept, for its best probe."""
    rows = probes.summary("concept").head(MOST_ROWS)
    scored = rows["score"].notna()

    def cells(values: pd.Series) -> list[str]:
        return values.where(scored, "–").tolist()

    ends = (rows[end].map(figure) for end in ("low", "high"))
    columns = {
        "Concept": list(rows["concept"]),
        "Best layer": cells(rows["layer"].map(layers)),
        "Held out": cells(rows["held_out"]),
        "Neurons": cells(rows["size"].map("{:,}".format)),
        "Score": cells(rows["metric"].map(METRICS) + " " + rows["score"].map(figure)),
        "95% interval": cells(next(ends) + " to " + next(ends)),
        "Corrected p": [p_value(each) for each in rows["p_adjusted"]],
        "Enough neurons": ["–" if pd.isna(each) else f"{each:,}" for each in rows["enough"]],
    }
    return PageTable(columns, 3, len(probes.concepts))


def methods(probes: Probes) -> Iterator[str]:
    """The methods paragraph's sentences."""
    used, told = probes.settings, probes.concepts[probes.concepts["folds"] > 0]
    metrics = series(told["metric"].map(METRICS).unique())
    yield (
        f"Ridge probes were fitted on the best neurons and on all neurons of "
        f"{counted(len(probes.layers), 'layer')}, with neurons and penalties chosen inside the "
        f"training folds, and scored by {metrics} in up to {used['folds']} folds (seed "
        f"{used['seed']}). Held out were: {series(told['held_out'].unique())}."
    )
    yield from design_sentences(told.set_index("concept")["design"], used["exempt"])
    yield "The probes' tests counted held-out units, and were corrected by Holm's method."
