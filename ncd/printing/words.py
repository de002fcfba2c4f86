"""Numbers, lists and long names as a sentence or a table spells them."""

import math
import re
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any

import pandas as pd

from ncd.core.checks import as_list
from ncd.core.display import series
from ncd.core.errors import listing

_SHORT_NAME, _LONG_NAME, _MOST_DESIGNS = 12, 30, 4
# For each metric, the factor by which damage is shown, and what it then is.
_SCALES = {
    "accuracy": (100, "accuracy lost (percentage points)"),
    "probability": (100, "probability of the right class lost (percentage points)"),
    "loss": (1, "rise in the loss (nats)"),
    "metric": (1, "fall in the metric"),
}
_AGAINST_ITSELF = {
    "accuracy": "agreement with the intact model lost (percentage points)",
    "probability": "probability of the intact model's answer lost (percentage points)",
}


def figure(value: float, form: str = ",.2f") -> str:
    """A number with a true minus sign, or a dash if there is none."""
    return format(value, "z" + form).replace("-", "−") if math.isfinite(value) else "–"


def p_value(value: float) -> str:
    """Three decimals, or two digits of a smaller value, down to where no test is that exact."""
    if value < 1e-6:
        return "< 1e-06"
    return f"{value:.2g}" if value < 0.001 else figure(value, ".3f")


def signed(concept: object, sign: Any) -> str:
    """A concept with the side that is detected."""
    return f"{'+' if sign > 0 else '−'} {concept}"


def scale_of(table: pd.DataFrame) -> tuple[int, str]:
    """The factor by which an ablation's damage is shown, and what it then is."""
    factor, meaning = _SCALES[metric := table.attrs.get("metric", "accuracy")]
    by_itself = table.attrs.get("target") == "prediction"
    return factor, _AGAINST_ITSELF.get(metric, meaning) if by_itself else meaning


def how_drawn(nulls: Iterable[str], unit: str) -> str:
    """How the random concepts were made, from the names in the column `null`."""
    known = {
        "classes": "dealing the concept table's rows out to other classes",
        unit: f"dealing the labels of each {unit} out to another",
    }
    ways = (known.get(name, f"the null {name}") for name in dict.fromkeys(nulls) if name)
    return ", or by ".join(ways)


def within_words(settings: Mapping[str, Any], form: str = " within {}") -> str:
    """What the scores hold fixed, in this form, or nothing."""
    return form.format(series(names)) if (names := as_list(settings.get("within"))) else ""


def design_sentences(designs: pd.Series, exempt: Iterable[str] = ()) -> list[str]:
    """What the tests held fixed and counted, given that sentence for each concept or family."""
    designs = designs[designs != ""]
    alike = sorted(designs.groupby(designs, sort=False), key=lambda each: -len(each[1]))
    said = [f"For {listing(own.index)}, t{str(each)[1:]}" for each, own in alike[:_MOST_DESIGNS]]
    if len(alike) > _MOST_DESIGNS:
        said.append("The result's `design` says how each of the other concepts was tested.")
    ignored = [f"As asked, it ignored {listing(exempt)}."] * bool(exempt and alike)
    return (list(designs[:1]) if len(alike) == 1 else said) + ignored


def steps_of(name: str) -> list[str]:
    """A name's words at the even places, and the marks between them at the odd ones."""
    return re.split(r"([./:_ -]+)", name)


def own_parts(names: Iterable[str]) -> tuple[dict[str, str], str]:
    """Long names without the start and end that all share, and those as a pattern with a `*`."""
    paths = {name: steps_of(name) for name in names}
    if len(paths) > 1 and max(map(len, paths)) > _SHORT_NAME:
        start = _shared([path[:-1] for path in paths.values()])
        end = _shared([path[:start:-1] for path in paths.values()])
        own = {name: "".join(path[start : len(path) - end]) for name, path in paths.items()}
        if (start or end) and all(own.values()):
            first = next(iter(paths.values()))
            return own, "".join([*first[:start], "*", *first[len(first) - end :]])
    return {name: name for name in paths}, ""


def short_layers(names: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Each layer's name for a column, and any line that says how long ones were shortened."""
    layers = list(dict.fromkeys(names))
    if max(map(len, layers), default=0) <= _LONG_NAME:
        return {name: name for name in layers}, []
    if len(layers) == 1:
        return {layers[0]: layers[0].rpartition(".")[2]}, [f"The layer's full name is {layers[0]}"]
    short, pattern = own_parts(layers)
    return short, [f"Layers are named by the * in {pattern}"] * bool(pattern)


def _shared(paths: list[list[str]]) -> int:
    """How many steps all paths start with, in pairs of a word and its mark."""
    alike = takewhile(lambda steps: len(set(steps)) == 1, zip(*paths, strict=False))
    return len(list(alike)) // 2 * 2
