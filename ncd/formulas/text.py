"""Writes formulas over concepts as text that `DataFrame.eval` reads."""

import keyword
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Literal(NamedTuple):
    """A concept or its negation. With a `cut`, the concept is real and means "above the cut"."""

    name: str
    negated: bool = False
    cut: float | None = None

    def __str__(self) -> str:
        name = self.name if _is_bare(self.name) else f"`{self.name.replace('`', '``')}`"
        if self.cut is None:
            return "~" * self.negated + name
        return f"({name} {'<=' if self.negated else '>'} {repr(self.cut).removesuffix('.0')})"

    def __invert__(self) -> "Literal":
        return self._replace(negated=not self.negated)


def formula_text(literals: Sequence[Literal], operators: Sequence[str]) -> str:
    """Join literals from left to right, with `"&"` or `"|"` between each two."""
    text = str(literals[0])
    for index, (operator, literal) in enumerate(zip(operators, literals[1:], strict=True)):
        if index and operator != operators[index - 1]:
            text = f"({text})"
        text = f"{text} {operator} {literal}"
    return text


def unreadable(names: Sequence[str]) -> list[str]:
    """The names that `eval` cannot find among these columns, or takes for one another."""
    # pandas turns the spaces between backticks into underscores, and Python normalises names.
    quoted = Counter(name.replace(" ", "_") for name in names if not _is_bare(name))
    return [
        name
        for name in names
        if name in ("inf", "Inf")
        or any(unicodedata.category(char) == "Cc" for char in name)
        or len(name.splitlines()) > 1
        or (
            not unicodedata.is_normalized("NFKC", name)
            if _is_bare(name)
            else quoted[name.replace(" ", "_")] > 1
        )
    ]


def _is_bare(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)
