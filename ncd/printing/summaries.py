"""What the results of the calls print, apart from a dissection."""

from typing import Any

import pandas as pd
import xarray as xr

from ncd.core.display import MOST_ROWS, Display, counted
from ncd.printing.tables import (
    STAR,
    about_dataset,
    about_frame,
    columns_table,
    first_rows,
    number_text,
    p_text,
    short_layers,
    starred_p,
    table_of,
)
from ncd.printing.words import scale_of, signed
from ncd.stats.significance import LEVEL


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
    rows = first_rows(means.to_dataframe(), anps=True)
    titles = {"ANPS": "anps", "Dice": "dice", "chance Dice": "dice_chance"}
    titles["concept Dice"] = "concept_dice"
    numbers = {"samples": rows["samples"].map("{:,}".format)}
    numbers |= {title: rows[name].map(number_text) for title, name in titles.items()}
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
            "by chance. ncd.answers allows for that, and says which concepts each group has lost."
        )
    else:
        remarks.append("Pass `reference` to tell a damaged group from one that is only small.")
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
    return Display([title], [table], [*remarks, about_dataset(comparison)])


def of_correlations(table: pd.DataFrame) -> Display:
    """A row per correlation, or the clearest of many."""
    rows = first_rows(
        table.assign(size=table["pearson"].abs()), pearson_p_adjusted=True, size=False
    )
    places = rows.iloc[:, 1 : list(rows).index("rating")]  # the dimensions of the measures
    short, heading = short_layers(
        [k for k in dict.fromkeys(table.get("layer", ())) if isinstance(k, str)]
    )
    of = [_place(dict(row.dropna()), short) for _, row in places.astype(object).iterrows()]
    names: dict[str, Any] = {
        "measure": rows["measure"],
        **({"of": of} if any(of) else {}),
        "rating": rows["rating"],
    }
    r, low, high = (rows[f"pearson{end}"].map(number_text) for end in ("", "_low", "_high"))
    numbers: dict[str, Any] = {
        **{name: rows[name].map("{:,}".format) for name in ("n", "units") if name in rows},
        "Pearson (interval)": [
            a if a == "-" else f"{a} ({b} to {c})" for a, b, c in zip(r, low, high, strict=True)
        ],
        "p adjusted": rows["pearson_p_adjusted"].map(starred_p),
        "Spearman": rows["spearman"].map(number_text),
    }
    passed = (table["pearson_p_adjusted"] <= LEVEL).sum()
    title = f"Correlations with ratings: {passed:,} of {len(table):,} beat chance"
    remarks = [f"These are the {len(rows)} with the lowest p."] * (len(rows) < len(table))
    remarks.append(
        f"n: the number of groups. p adjusted: Pearson's p, corrected for all rows. {STAR}"
    )
    return Display(
        [title, *heading], [columns_table(names, numbers)], [*remarks, about_frame(table)]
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
    short, heading = short_layers(table["layer"].unique().tolist())
    rows = first_rows(table, iou=False)
    names = {"layer": rows["layer"].map(short), "unit": rows["unit"]}
    names |= {"formula": rows["formula"].fillna("-"), "best concept": rows["concept"].fillna("-")}
    numbers = {"IoU": rows["iou"].map(number_text), "p": rows["p_value"].map(p_text)}
    numbers["concept's IoU"] = rows["concept_iou"].map(number_text)
    remarks = [f"These are the {len(rows)} with the highest IoU."] * (len(rows) < len(table))
    remarks.append(
        "IoU: the overlap of a neuron's top samples with its formula, on held-out data. p is not "
        "corrected for the number of neurons."
    )
    remarks += [*table.attrs.get("notes", ()), about_frame(table)]
    title = f"Formulas for {counted(len(table), 'neuron')} in {counted(len(short), 'layer')}"
    return Display([title, *heading], [columns_table(names, numbers)], remarks)


def of_series(series: xr.Dataset) -> Display:
    """A row per run, with its totals over the layers and families."""
    cells, sizes = ["layer", "family"], series.sizes
    totals = series[["detectors", "chance"]].sum(cells, min_count=1)
    for prefix, dim, other in (("", "layer", "family"), ("concept_", "concept", "layer")):
        p, real, chance = (series[prefix + name] for name in ("p_adjusted", "detectors", "chance"))
        passed = ((p <= LEVEL) & (real > chance)).any(other).sum(dim)
        totals[f"{dim}s"] = passed.where(p.count([dim, other]) > 0)
    totals["Dice"] = series["dice"].isel(other_run=-1, drop=True).mean(cells)
    rows = totals.to_dataframe()
    forms = {"detectors": ",.0f", "chance": ",.1f", "layers": ",.0f", "concepts": ",.0f"}
    numbers = {k: [number_text(v, forms.get(k, ".2f")) for v in rows[k]] for k in [*forms, "Dice"]}
    title = (
        f"Detectors in {counted(sizes['run'], 'run')}, for {counted(sizes['concept'], 'concept')} "
        f"in {counted(sizes['layer'], 'layer')}"
    )
    remark = (
        "chance: the mean number of detectors that random concepts get. layers, concepts: how many "
        "beat chance. Dice: the mean overlap with the last run's detectors."
    )
    table = columns_table({"run": rows.index}, numbers)
    return Display([title], [table], [remark, about_dataset(series)])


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
    rows = first_rows(table, p_adjusted=True, damage_on=False)
    damages = {"damage": "damage_on", "other side": "damage_off", "chance": "chance_on"}
    damages["random units"] = "random_on"
    numbers = {"removed": [f"{count:,}" for count in rows["detectors"]]}
    for title, name in damages.items():
        numbers[title] = [
            number_text(factor * v, ".1f" if factor > 1 else ".3g") for v in rows[name]
        ]
    numbers["p"] = list(map(p_text, rows["p_value"]))
    numbers["p adjusted"] = list(map(starred_p, rows["p_adjusted"], beats_chance(rows)))
    names = {
        "concept": list(map(signed, rows["concept"], rows["sign"])),
        "set to": list(rows["mode"]),
    }
    heading = [
        f"Ablation of {counted(table['concept'].nunique(), 'concept')}",
        f"Damage is the {meaning}",
    ]
    remarks = [f"These are the {len(rows)} rows with the lowest p."] * (len(rows) < len(table))
    remarks.append(
        "damage: on the inputs that have the concept (+) or lack it (−). chance: what removing "
        "the best units of random concepts does. p: the share of those that do as much. "
        f"p adjusted: p corrected for all rows. {STAR}"
    )
    remarks += [*table.attrs.get("notes", ()), about_frame(table)]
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
