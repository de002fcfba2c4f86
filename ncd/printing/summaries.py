"""What the results of the calls print: a heading, a table that a person can read, and remarks."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ncd.core.display import MOST_ROWS, Display, Table, counted
from ncd.printing.words import p_value, scale_of, short_layers, signed, within_words
from ncd.stats.settings import Settings
from ncd.stats.significance import LEVEL

_Row = dict[Hashable, Any]
_Columns = Mapping[str, Iterable[Any]]
_MOST_NESTED = 80
_NAME = "family / concept"
_NUMERIC = ["detectors", "presence", "absence", "chance", "p", "p adjusted", "threshold"]
_NUMERIC += ["best unit", "starred", "neurons", "enough"]
_STAR = f"A star marks a result that beats chance, with an adjusted p of {LEVEL} or less."


def of_dissection(
    profile: xr.Dataset, settings: Settings, families: pd.DataFrame, concepts: pd.DataFrame
) -> Display:
    """`families` and `concepts` are the dissection's two summaries."""
    short, shortened = short_layers(families["layer"])
    notes = families.attrs["notes"]
    families, concepts = (
        each.assign(layer=each["layer"].map(short)) for each in (families, concepts)
    )
    alone = concepts["concept"] == concepts["family"]
    detected = concepts[alone | _has_finding(concepts)]
    remarks = []
    if len(families) + (~alone).sum() <= _MOST_NESTED:
        tables = [_nested(families, concepts)]
    elif len(families) + len(detected) - alone.sum() <= _MOST_NESTED:
        tables = [_nested(families, detected)]
        remarks.append('Concepts without detectors in a layer are listed in summary("concept").')
    else:
        tables = [_nested(families, concepts[alone])] if len(families) <= _MOST_NESTED else []
        tables.append(_best_layers(concepts))
        remarks.append(_what_is_hidden(families, concepts))
    if settings["permutations"]:
        remarks.append(
            "chance: the mean number of detectors that random concepts get. p: the share of random "
            "concepts whose best neurons are as strong. p adjusted: p corrected for all families, "
            f"or all concepts, in all layers. {_STAR}"
        )
    else:
        remarks.append("The counts were not tested against chance, as `permutations` was 0.")
    return Display([*_heading(profile, settings, len(short)), *shortened], tables, remarks + notes)


def _has_finding(rows: pd.DataFrame) -> pd.Series:
    return (rows["detectors"] > 0) | (rows["p_adjusted"] <= LEVEL)


def _heading(profile: xr.Dataset, used: Settings, layers: int) -> list[str]:
    sizes, annotated = profile.sizes, "concept" in profile.dims
    data = counted(int(profile["counts"].sum()), "sample")
    data += "" if annotated else f" of {sizes['label']:,} classes"
    rules = [f"|score| > {used['threshold']:g}"] if annotated or not used["fdr"] else []
    rules += [f"FDR {used['fdr']:g}"] if used["fdr"] else []
    scale = f" on the {used['scale']} scale" if used["uses_scale"] else ""
    neurons = f"{counted(sizes['neuron'], 'neuron')} in {counted(layers, 'layer')}"
    return [
        f"Dissection of {neurons}, on {data}",
        f"Detectors by {used['method']}{scale}{within_words(used)}, {' and '.join(rules)}",
    ]


def _nested(families: pd.DataFrame, concepts: pd.DataFrame) -> Table:
    """Each family in each layer, with its concepts under it."""
    within: dict[tuple[str, str], list[_Row]] = {}
    for row in concepts.to_dict("records"):
        within.setdefault((row["layer"], row["family"]), []).append(row)
    rows = []
    for total in families.to_dict("records"):
        rows.append({"layer": total["layer"], _NAME: total["family"], **_cells(total)})
        for row in within.get((total["layer"], total["family"]), ()):
            if row["concept"] == row["family"]:  # a family of one needs no second line
                rows[-1] = _cells(row) | rows[-1]
            else:
                name = row["concept"].removeprefix(f"{row['family']}:")
                rows.append({_NAME: f"  {name}", **_cells(row)})
    return _rows_table(rows, ["layer", _NAME, *_NUMERIC])


def _best_layers(concepts: pd.DataFrame) -> Table:
    """A row per concept that has detectors, for results that have too many rows to print."""
    found = concepts[_has_finding(concepts)]
    found = found.assign(passes=found["p_adjusted"] <= LEVEL, size=found["best_score"].abs())
    ranked = found.sort_values(["passes", "detectors", "size"], ascending=False)
    starred = found.groupby("concept")["passes"].sum()
    rows = [
        {"concept": row["concept"], "layer": row["layer"], **_cells(row)}
        | ({} if np.isnan(row["p_adjusted"]) else {"starred": f"{starred[row['concept']]:,}"})
        for row in ranked.drop_duplicates("concept").head(MOST_ROWS).to_dict("records")
    ]
    caption = (
        "Each concept is shown in its best layer: the one with the most detectors, among those "
        "that beat chance if any do. starred: the number of layers in which it beats chance."
    )
    return _rows_table(rows, ["concept", "layer", *_NUMERIC])._replace(caption=caption)


def _what_is_hidden(families: pd.DataFrame, concepts: pd.DataFrame) -> str:
    """What `_best_layers` leaves out, and where it is."""
    names = concepts["concept"]
    detected = names[_has_finding(concepts)].nunique()
    text = f"Concepts that have detectors or beat chance: {detected:,} of {names.nunique():,}"
    text += f", of which the best {MOST_ROWS} are shown. " if detected > MOST_ROWS else ". "
    text += 'summary("concept") has every concept in every layer.'
    has_families = (names != concepts["family"]).any() and families["p_adjusted"].notna().any()
    if has_families and len(families) > _MOST_NESTED:
        starred = (families["p_adjusted"] <= LEVEL).sum()
        text += (
            f" summary() has a row for each layer and family, and {starred:,} of those "
            f"{len(families):,} beat chance."
        )
    return text


def _cells(row: _Row) -> dict[str, str]:
    counts = ["detectors", "presence", "absence"]
    cells = {name: f"{row[name]:,}" for name in counts if name in row}
    cells["chance"] = _number_text(row["chance"], ",.1f")
    cells["p"] = _p_text(row["p_value"])
    cells["p adjusted"] = _starred_p(row["p_adjusted"])
    if "threshold" in row:
        cells["threshold"] = f"{row['threshold']:.3g}" if np.isfinite(row["threshold"]) else "none"
    if np.isfinite(row.get("best_score", np.nan)):
        cells["best unit"] = f"{row['best_unit']} ({row['best_score']:+.2f})"
    return cells


def mean_dice(comparison: xr.Dataset) -> xr.Dataset:
    """Each group's Dice, averaged over the layers and families that have detectors to keep."""
    dice = comparison[["dice", "concept_dice", "dice_chance"]]
    return dice.where(comparison["reference_detectors"] > 0).mean(["layer", "family"])


def of_comparison(comparison: xr.Dataset) -> Display:
    """A row per group, with its means over the layers and families."""
    sizes, facts = comparison.sizes, comparison.attrs
    means = mean_dice(comparison).assign(
        anps=comparison["anps_global"].mean("family"), samples=comparison["samples"]
    )
    if has_band := "anps_healthy_low" in comparison:
        anps, low = comparison["anps"], comparison["anps_healthy_low"]
        means["under"] = (anps < low).sum(["concept", "sign"])
        means["banded"] = (anps + low).count(["concept", "sign"])
    if "contrast" in comparison:
        means["contrast"] = comparison["contrast"].reduce(np.fmin.reduce, ["concept", "sign"])
    rows = _first_rows(means.to_dataframe(), anps=True)
    titles = {"ANPS": "anps", "Dice": "dice", "chance Dice": "dice_chance"}
    titles["concept Dice"] = "concept_dice"
    numbers = {"samples": rows["samples"].map("{:,}".format)}
    numbers |= {title: rows[name].map(_number_text) for title, name in titles.items()}
    remarks = [
        "ANPS: the share of their response that the detectors keep. Dice: the overlap of the "
        "group's own detectors with the reference's. chance Dice: that of random neurons. concept "
        "Dice also asks that each neuron keeps its concept. Each is a mean over layers or families."
    ]
    if has_band:
        counts = rows["under"].astype(str) + " of " + rows["banded"].astype(str)
        numbers["under band"] = counts.where(rows["banded"] > 0, "-")
        remarks.append(
            "under band: the signed concepts whose ANPS is under the healthy band, as 1 in 40 is "
            "by chance."
        )
    elif "contrast" not in comparison:
        remarks.append("Pass `reference` to tell a damaged group from one that is only small.")
    if "contrast" in comparison:
        numbers["least contrast"] = rows["contrast"].map(_number_text)
        remarks.append(
            "least contrast: the smallest share of their contrast that any concept's detectors "
            f"keep. ncd.answers sets each against a healthy limit. {facts.get('limit', '')}".strip()
        )
    if len(rows) < sizes["group"]:
        remarks.insert(0, f"These are the {len(rows)} groups with the lowest ANPS.")
    remarks += filter(None, [facts.get("no_band")])
    if facts.get("allowed"):
        remarks.append(f"This difference was explicitly allowed: {facts['allowed']}.")
    title = (
        f"Comparison of {counted(sizes['group'], 'group')} with the reference, on "
        f"{counted(sizes['concept'], 'concept')} in {counted(sizes['layer'], 'layer')}"
    )
    table = columns_table({facts.get("by") or "group": rows.index}, numbers)
    return Display([title], [table], [*remarks, _about_dataset(comparison)])


def of_probed_groups(result: xr.Dataset) -> Display:
    """A row per group and concept, in the layer where that concept's probe was best."""
    table = result[["score", "low", "high", "metric", "best_layer"]].to_dataframe().reset_index()
    table = table[table["layer"] == table["best_layer"]]
    rows, (short, heading) = _first_rows(table, score=True), short_layers(result["layer"].values)
    score, low, high = (rows[name].map(_number_text) for name in ("score", "low", "high"))
    names = {result.attrs["by"] or "group": rows["group"], "concept": rows["concept"]}
    names |= {"layer": rows["layer"].map(short), "metric": rows["metric"]}
    numbers = {"score": score, "95% interval": (low + " to " + high).where(low != "-", "-")}
    remarks = [f"These are the {len(rows)} lowest scores."] * (len(rows) < len(table))
    remarks.append(
        "Each concept is shown in the layer where its probe did best on the probed data. Chance "
        f"is 0.5 for AUROC, and 0 for r. {result.attrs['intervals']} A group of one item has none. "
        "They are not corrected for their number. Samples that the probes were fitted on score "
        "too high."
    )
    if result.attrs["allowed"]:
        remarks.append(f"This difference was explicitly allowed: {result.attrs['allowed']}.")
    title = f"Frozen probes of {counted(result.sizes['concept'], 'concept')}, in "
    title += counted(result.sizes["group"], "group")
    tables = [columns_table(names, numbers)]
    return Display([title, *heading], tables, [*remarks, _about_dataset(result)])


def of_correlations(table: pd.DataFrame) -> Display:
    """A row per correlation, or the clearest of many."""
    rows = _first_rows(
        table.assign(size=table["pearson"].abs()), pearson_p_adjusted=True, size=False
    )
    places = rows.iloc[:, 1 : list(rows).index("rating")]  # the dimensions of the measures
    short, heading = short_layers(k for k in table.get("layer", ()) if isinstance(k, str))
    of = [_place(dict(row.dropna()), short) for _, row in places.astype(object).iterrows()]
    names: dict[str, Any] = {
        "measure": rows["measure"],
        **({"of": of} if any(of) else {}),
        "rating": rows["rating"],
    }
    r, low, high = (rows[f"pearson{end}"].map(_number_text) for end in ("", "_low", "_high"))
    numbers: dict[str, Any] = {
        **{name: rows[name].map("{:,}".format) for name in ("n", "units") if name in rows},
        "Pearson (interval)": [
            a if a == "-" else f"{a} ({b} to {c})" for a, b, c in zip(r, low, high, strict=True)
        ],
        "p adjusted": rows["pearson_p_adjusted"].map(_starred_p),
        "Spearman": rows["spearman"].map(_number_text),
    }
    passed = (table["pearson_p_adjusted"] <= LEVEL).sum()
    title = f"Correlations with ratings: {passed:,} of {len(table):,} beat chance"
    remarks = [f"These are the {len(rows)} with the lowest p."] * (len(rows) < len(table))
    remarks.append(
        f"n: the number of groups. p adjusted: Pearson's p, corrected for all rows. {_STAR}"
    )
    return Display(
        [title, *heading], [columns_table(names, numbers)], [*remarks, _about_frame(table)]
    )


def _place(keys: dict[Any, Any], layers: dict[str, str]) -> str:
    """What a measure is of, such as "layer 3, all" or "+ nasal"."""
    if "layer" in keys:
        keys["layer"] = f"layer {layers.get(keys['layer'], keys['layer'])}"
    if {"concept", "sign"} <= keys.keys():
        keys["concept"] = signed(keys["concept"], keys.pop("sign"))
    return ", ".join(map(str, keys.values()))


def of_formulas(table: pd.DataFrame) -> Display:
    """A row per neuron, or the best explained of many."""
    short, heading = short_layers(table["layer"].unique())
    rows = _first_rows(table, iou=False)
    names = {"layer": rows["layer"].map(short), "unit": rows["unit"]}
    names |= {"formula": rows["formula"].fillna("-"), "best concept": rows["concept"].fillna("-")}
    numbers = {"IoU": rows["iou"].map(_number_text), "p": rows["p_value"].map(_p_text)}
    numbers["concept's IoU"] = rows["concept_iou"].map(_number_text)
    remarks = [f"These are the {len(rows)} with the highest IoU."] * (len(rows) < len(table))
    remarks.append(
        "IoU: the overlap of a neuron's top samples with its formula, on held-out data. p is not "
        "corrected for the number of neurons."
    )
    remarks += [*table.attrs.get("notes", ()), _about_frame(table)]
    title = f"Formulas for {counted(len(table), 'neuron')} in {counted(len(short), 'layer')}"
    return Display([title, *heading], [columns_table(names, numbers)], remarks)


def of_series(series: xr.Dataset) -> Display:
    """A row per run, with its totals over the layers and families."""
    cells, sizes = ["layer", "family"], series.sizes
    totals = series[["detectors", "chance"]].sum(cells, min_count=1)
    for prefix, dim, other in (("", "layer", "family"), ("concept_", "concept", "layer")):
        p = series[f"{prefix}p_adjusted"]
        passed = (p <= LEVEL).any(other).sum(dim)
        totals[f"{dim}s"] = passed.where(p.count([dim, other]) > 0)
    totals["Dice"] = series["dice"].isel(other_run=-1, drop=True).mean(cells)
    rows = totals.to_dataframe()
    forms = {"detectors": ",.0f", "chance": ",.1f", "layers": ",.0f", "concepts": ",.0f"}
    forms["Dice"] = ".2f"
    numbers = {name: [_number_text(v, form) for v in rows[name]] for name, form in forms.items()}
    title = (
        f"Detectors in {counted(sizes['run'], 'run')}, for {counted(sizes['concept'], 'concept')} "
        f"in {counted(sizes['layer'], 'layer')}"
    )
    remark = (
        "chance: the mean number of detectors that random concepts get. layers, concepts: how many "
        "beat chance. Dice: the mean overlap with the last run's detectors."
    )
    table = columns_table({"run": rows.index}, numbers)
    return Display([title], [table], [remark, _about_dataset(series)])


def has_draws(ablation: pd.DataFrame) -> pd.Series:
    """Which rows have enough random concepts for a p of 0.05."""
    return (ablation["draws"] + 1 >= 1 / LEVEL) & ablation["p_value"].notna()


def beats_chance(ablation: pd.DataFrame) -> pd.Series:
    """Which rows are findings."""
    above = ablation["damage_on"] > ablation["chance_on"].clip(lower=0)
    return has_draws(ablation) & above & (ablation["p_adjusted"] <= LEVEL)


def of_ablation(table: pd.DataFrame) -> Display:
    """A row per signed concept and mode, or the clearest of many."""
    factor, meaning = scale_of(table)
    rows = _first_rows(table, p_adjusted=True, damage_on=False)
    damages = {"damage": "damage_on", "other side": "damage_off", "chance": "chance_on"}
    damages["random units"] = "random_on"
    numbers = {"removed": [f"{count:,}" for count in rows["detectors"]]}
    form = ".1f" if factor > 1 else ".3g"
    for title, name in damages.items():
        numbers[title] = [_number_text(factor * value, form) for value in rows[name]]
    numbers["p"] = list(map(_p_text, rows["p_value"]))
    numbers["p adjusted"] = list(map(_starred_p, rows["p_adjusted"], beats_chance(rows)))
    names = {"concept": map(signed, rows["concept"], rows["sign"]), "set to": rows["mode"]}
    heading = [
        f"Ablation of {counted(table['concept'].nunique(), 'concept')}",
        f"Damage is the {meaning}",
    ]
    remarks = [f"These are the {len(rows)} rows with the lowest p."] * (len(rows) < len(table))
    remarks.append(
        "damage: on the inputs that have the concept (+) or lack it (−). chance: what removing "
        "the best units of random concepts does. p: the share of those that do as much. "
        f"p adjusted: p corrected for all rows. {_STAR}"
    )
    remarks += [*table.attrs.get("notes", ()), _about_frame(table)]
    return Display(heading, [columns_table(names, numbers)], remarks)


def of_probes(
    best: pd.DataFrame, layers: list[str], settings: dict[str, Any], notes: list[str]
) -> Display:
    """`best` is the probes' summary per concept, with each `metric` as it is printed."""
    short, shortened = short_layers(layers)
    title = (
        f"Probes of {counted(len(best), 'concept')} in {counted(len(layers), 'layer')}, on "
        f"{counted(settings['samples'], 'sample')}"
    )
    title += within_words(settings, ", within {}")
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
                "p adjusted": _starred_p(row["p_adjusted"]),
                "enough": "" if pd.isna(row["enough"]) else f"{row['enough']:,}",
                "held out": row["held_out"],
            }
        )
    remarks = [
        "Each row is the concept's best probe, scored on held-out data. Chance is 0.5 for AUROC, "
        f"and 0 for r. {_STAR} enough: the fewest neurons that give 95% of the probe's lead over "
        "chance."
    ]
    if hidden := len(best) - len(shown):
        remarks.append(f'summary("concept") has {hidden:,} more, with weaker evidence or none.')
    columns = ["concept", "layer", "neurons", score, "p adjusted", "enough", "held out"]
    return Display([title, *shortened], [_rows_table(rows, columns)], remarks + notes)


def _rows_table(rows: list[dict[str, str]], columns: list[str]) -> Table:
    """A table of those `columns` that any row has."""
    header = [name for name in columns if any(name in row for row in rows)]
    return Table(header, [[row.get(name, "") for name in header] for row in rows], _NUMERIC)


def _p_text(p: float) -> str:
    """A p-value for a table."""
    return "-" if np.isnan(p) else p_value(p)


def _starred_p(p: float, above_chance: bool = True) -> str:
    """An adjusted p-value for a table, with a star if it marks a finding."""
    return _p_text(p) + ("*" if p <= LEVEL and above_chance else " ")


def _number_text(value: float, form: str = ".2f") -> str:
    """A number for a table."""
    return "-" if pd.isna(value) else format(value, "z" + form)


def columns_table(names: _Columns, numbers: _Columns) -> Table:
    """A table from its columns. The `numbers` follow the `names`, and are set to the right."""
    rows = zip(*names.values(), *numbers.values(), strict=True)
    return Table([*names, *numbers], [list(map(str, row)) for row in rows], list(numbers))


def _first_rows(table: pd.DataFrame, **ascending: bool) -> pd.DataFrame:
    """A table that is short enough to print, or else its first rows when sorted by some columns."""
    if len(table) <= MOST_ROWS:
        return table
    ranked = table.sort_values(list(ascending), ascending=list(ascending.values()), kind="stable")
    return ranked.head(MOST_ROWS)


def _about_frame(table: pd.DataFrame) -> str:
    """The remark under a summary that says what the table itself holds."""
    return (
        f"This is a DataFrame of {counted(len(table), 'row')}, and any selection from it prints as "
        f"one. Its columns are {', '.join(map(str, table))}."
    )


def _about_dataset(arrays: xr.Dataset) -> str:
    """The remark under a summary that says what the Dataset itself holds."""
    sizes = ", ".join(f"{dim} ({size:,})" for dim, size in arrays.sizes.items())
    return (
        f"This is an xarray Dataset over {sizes}. Its variables are {', '.join(map(str, arrays))}."
    )
