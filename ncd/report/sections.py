"""The report's fixed tables, as text."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ncd.analysis.dissection import Dissection
from ncd.answering.verdicts import NO, UNCLEAR
from ncd.core.display import series
from ncd.plot.selection import is_annotated, kinds_of, largest, sides
from ncd.printing.summaries import has_draws, mean_dice
from ncd.printing.words import figure, p_value, scale_of, signed

MOST_ROWS = 500
_MOST_FAMILIES = 4
_KINDS = {
    "binary": "true or false",
    "real": "real",
    "share": "share of a cell",
    "level": "level of a category",
    "tag": "one of several labels",
}


class PageTable(NamedTuple):
    """Cells by column. The first `names` columns are words, and the rest are numbers."""

    columns: dict[str, list[str]]
    names: int
    total: int
    caption: str = ""

    @property
    def rows(self) -> list[tuple[str, ...]]:
        """The cells by row."""
        return list(zip(*self.columns.values(), strict=True))


def tests(table: pd.DataFrame, layers: Mapping[str, str]) -> PageTable:
    """Each layer and family beside chance. For annotations, those with most detectors lead."""
    rows, by_sample = table, "candidates" in table
    if by_sample:
        rows = rows.sort_values(["detectors", "candidates"], ascending=False, kind="stable")
    rows = rows.head(MOST_ROWS)
    columns = {
        "Layer": list(rows["layer"].map(layers)),
        "Family": list(rows["family"]),
        **({"Independent unit": [name or "–" for name in rows["null"]]} if by_sample else {}),
        "Result": list(rows["result"]),
        **({"Candidates": _figures(rows["candidates"], ",.0f")} if by_sample else {}),
        "Detectors": _figures(rows["detectors"], ",.0f"),
        "Chance": _figures(rows["chance"], ",.1f"),
        "95% band": _bands(rows, "chance", ",.0f"),
        "p": _each(p_value, rows["p_value"]),
        "Corrected p": _each(p_value, rows["p_adjusted"]),
        "Threshold": ["none" if np.isinf(t) else f"{t:.3g}" for t in rows["threshold"]],
    }
    return PageTable(columns, 3 + by_sample, len(table))


def concept_tests(found: Dissection, layers: Mapping[str, str]) -> PageTable:
    """Each concept beside chance, in the layer where it does best. The clearest come first."""
    table = found.summary("concept").sort_values(
        ["p_adjusted", "p_value", "detectors"], ascending=[True, True, False], kind="stable"
    )
    rows = table.drop_duplicates("concept").head(MOST_ROWS)
    columns = {
        "Concept": list(rows["concept"]),
        "Best layer": list(rows["layer"].map(layers).where(rows["detectors"] > 0, "–")),
        "Detectors there": _figures(rows["detectors"], ",.0f"),
        "Chance": _figures(rows["chance"], ",.1f"),
        "p": _each(p_value, rows["p_value"]),
        "Corrected p": _each(p_value, rows["p_adjusted"]),
    }
    return PageTable(columns, 2, len(found.concepts.names))


def control(table: pd.DataFrame, layers: Mapping[str, str]) -> PageTable:
    """A control's counts. One with too few repeats for a p-value has a range, not a band."""
    rows, tested = table.iloc[largest(table["detectors"].to_numpy(), MOST_ROWS)], "p_value" in table
    columns = {
        "Layer": list(rows["layer"].map(layers)),
        "Family": list(rows["family"]),
        "Detectors": _figures(rows["detectors"], ",.0f"),
        "Control": _figures(rows["control"], ",.1f"),
        "95% band" if tested else "Range": _bands(rows, "control", ",.0f"),
    }
    if tested:
        columns["p"] = _each(p_value, rows["p_value"])
        columns["Corrected p"] = _each(p_value, rows["p_adjusted"])
    return PageTable(columns, 2, len(table), f"Control: {table.attrs.get('control', 'unnamed')}")


def groups(comparison: xr.Dataset, marks: xr.Dataset) -> PageTable:
    """A row per group, with all that it has lost. `marks` is the result of `losses`."""
    marks = marks.sel(group=comparison["group"]).stack(side=("concept", "sign"))
    shown = largest(marks["lost"].sum("side").values, MOST_ROWS)
    rows, marks = comparison.isel(group=shown), marks.isel(group=shown)
    names, lost = [_signed(*side) for side in marks["side"].values], []
    facts = (marks[name].values for name in ("contrast", "lost", "clear", "unjudged"))
    for kept, own, clear, unjudged in zip(*facts, strict=True):
        said = [", ".join(f"{names[k]} ({figure(kept[k])})" for k in np.argsort(kept) if own[k])]
        if not own.any():
            said = [NO if clear.any() else UNCLEAR]
        if unjudged.any() and (own | clear).any():
            said.append(f"{UNCLEAR} for {series(names[k] for k in np.flatnonzero(unjudged))}")
        lost.append("; ".join(said))
    dice = mean_dice(rows)
    columns = {
        "Group": _each(str, rows["group"].values),
        "Concepts lost (contrast kept)": lost,
        "Samples": _figures(rows["samples"].values, ",.0f"),
        "Mean Dice": _figures(dice["dice"].values),
        "Mean concept Dice": _figures(dice["concept_dice"].values),
    }
    if rows.sizes["family"] > _MOST_FAMILIES:
        columns["Mean global ANPS"] = _figures(rows["anps_global"].mean("family").values)
    else:
        for family in rows["anps_global"].dropna("family", how="all")["family"].values:
            name = "Global ANPS" + f", {family}" * (rows.sizes["family"] > 1)
            columns[name] = _figures(rows["anps_global"].sel(family=family).values)
    return PageTable(columns, 2, comparison.sizes["group"])


def ablation(table: pd.DataFrame) -> PageTable:
    """Damage, the largest first."""
    factor, meaning = scale_of(table)
    form = ".1f" if factor > 1 else ".3f"
    rows = table.sort_values("damage_on", ascending=False, kind="stable").head(MOST_ROWS)
    points = factor * rows.filter(regex="^(damage|chance|random)_")
    can_tell = has_draws(rows)
    columns = {
        "Concept": _each(_signed, rows["concept"], rows["sign"]),
        "Set to": list(rows["mode"]),
        "Neurons": _figures(rows["detectors"], ",.0f"),
        "Damage, own side": _figures(points["damage_on"], form),
        "Damage, other side": _figures(points["damage_off"], form),
        "Random concepts": _bands(points, "chance_on", form),
        "Random neurons": _figures(points["random_on"], form),
    }
    tests = {"p": "p_value", "Corrected p": "p_adjusted", "Selective p": "p_selective"}
    for title, name in tests.items():
        columns[title] = np.where(can_tell, _each(p_value, rows[name]), UNCLEAR).tolist()
    return PageTable(columns, 2, len(table), f"Damage is the {meaning}.")


def correlations(table: pd.DataFrame, layers: Mapping[str, str]) -> PageTable:
    """The strongest first, with p corrected for all of them."""
    rows = table.sort_values("pearson", key=abs, ascending=False, kind="stable").head(MOST_ROWS)
    columns = {
        "Measure": _each(str, rows["measure"]),
        "Of": [_cell(row, layers) for row in rows.to_dict("records")],
        "Rating": _each(str, rows["rating"]),
        "Groups": _figures(rows["n"], ",.0f"),
        "Pearson": _figures(rows["pearson"]),
        "Interval": _bands(rows, "pearson", ".2f"),
        "Corrected p": _each(p_value, rows["pearson_p_adjusted"]),
        "Spearman": _figures(rows["spearman"]),
    }
    return PageTable(columns, 3, len(table))


def concepts(found: Dissection) -> PageTable:
    """Each concept's two sides, on the classes that were scored; or the annotations."""
    if is_annotated(found):
        return _annotations(found)
    cells, labels = sides(found).iloc[:, :MOST_ROWS], found.profile["label"].values
    columns = {"Concept": list(cells.columns)}
    for name, side in (("Present in", 1), ("Absent in", 0)):
        columns[name] = [series(labels[cells.index[cells[c] == side]], 30) or "–" for c in cells]
    return PageTable(columns, 3, len(found.concepts.names))


def _annotations(found: Dissection) -> PageTable:
    """Each concept's kind and frequency. Those with the most detectors come first."""
    table = found.profile[["concept_known", "concept_mean"]].to_dataframe()
    table["detectors"] = (
        found.detectors["concept"].value_counts().reindex(table.index, fill_value=0)
    )
    rows = table.sort_values("detectors", ascending=False, kind="stable").head(MOST_ROWS)
    kinds = kinds_of(found)
    columns = {
        "Concept": list(rows.index),
        "Kind": [_KINDS[kinds[name]] for name in rows.index],
        "Samples where known": _figures(rows["concept_known"], ",.0f"),
        "Mean, or share present": _figures(
            rows["concept_mean"].where(rows["concept_known"] > 0), ".4g"
        ),
        "Detectors": _figures(rows["detectors"], ",.0f"),
    }
    return PageTable(columns, 2, len(table))


def _cell(row: dict[Any, Any], layers: Mapping[str, str]) -> str:
    known = {key: row[key] for key in ("layer", "family", "concept") if pd.notna(row.get(key))}
    if "layer" in known:
        known["layer"] = layers.get(row["layer"], row["layer"])
    if "concept" in known and pd.notna(row.get("sign")):
        known["concept"] = _signed(row["concept"], row["sign"])
    return " · ".join(map(str, known.values()))


def _signed(concept: object, sign: Any) -> str:
    """A signed concept, in which no line breaks after the sign."""
    return signed(concept, sign).replace(" ", "\N{NO-BREAK SPACE}", 1)


def _each(spell: Callable[..., str], *columns: Iterable[Any]) -> list[str]:
    return list(map(spell, *columns))


def _figures(values: Iterable[Any], form: str = ".2f") -> list[str]:
    return [figure(float(value), form) for value in values]


def _bands(rows: pd.DataFrame, name: str, form: str) -> list[str]:
    lows, highs = (_figures(rows[name + end], form) for end in ("_low", "_high"))
    return [
        low if low == "–" else f"{low} to {high}" for low, high in zip(lows, highs, strict=True)
    ]
