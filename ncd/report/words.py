"""Numbers and lists as a sentence or a table spells them."""

import math
from collections.abc import Iterable


def count(number: int, noun: str, plural: str = "") -> str:
    """A number with its noun, such as "1 layer" or "3,072 neurons"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def figure(value: float, form: str = ",.2f") -> str:
    """A number with a true minus sign, or a dash if there is none."""
    return format(value, "z" + form).replace("-", "−") if math.isfinite(value) else "–"


def p_value(value: float) -> str:
    """Three decimals, or two digits of a smaller value, down to where no test is that exact."""
    if value < 1e-6:
        return "< 1e-06"
    return f"{value:.2g}" if value < 0.001 else figure(value, ".3f")


def how_drawn(nulls: Iterable[str], unit: str) -> str:
    """How the random concepts were made, from the names in the column `null`."""
    known = {
        "classes": "dealing the concept table's rows out to other classes",
        unit: f"dealing the labels of each {unit} out to another",
    }
    ways = (known.get(name, f"the null {name}") for name in dict.fromkeys(nulls) if name)
    return ", or by ".join(ways)


def series(names: Iterable[object], most: int = 5) -> str:
    """Such as "a, b and c", or "a, b and 7 more"."""
    every = [str(name) for name in names]
    if len(every) > most:
        every = [*every[:most], f"{len(every) - most:,} more"]
    return " and ".join(filter(None, [", ".join(every[:-1]), *every[-1:]]))
