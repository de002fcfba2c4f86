"""An ablation as a table that a person can read."""

import pandas as pd

from ncd.analysis.display import (
    STAR,
    about_frame,
    columns_table,
    first_rows,
    number_text,
    p_text,
    starred_p,
)
from ncd.analysis.verdicts import beats_chance
from ncd.analysis.words import scale_of, signed
from ncd.core.display import Display, counted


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
