"""What a recording shows of itself in a terminal and in a notebook. No stored value is read."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ncd.core.errors import listing
from ncd.core.names import grid_name, printable
from ncd.core.provenance import Provenance

_MOST_LAYERS, _MOST_NAMES, _NAMES_WIDTH = 32, 12, 76


@dataclass(frozen=True)
class Overview:
    """The facts about a recording. `widths` has each layer's number of units."""

    samples: int
    widths: Mapping[str, int]
    classes: Sequence[str]
    groups: Sequence[str]
    made: Provenance

    def as_text(self) -> str:
        """For a terminal."""
        layers = self._layers()
        left, right = (max(map(len, column)) for column in zip(*layers, strict=True))
        lines = [f"{name:<{left}}  {size:>{right}}".rstrip() for name, size in layers]
        return "\n  ".join([self._heading(), *lines, *self._facts()])

    def as_html(self) -> str:
        """For a notebook."""
        rows = "".join(
            f'<tr><td style="text-align: left"><code>{html.escape(name)}</code></td>'
            f"<td>{html.escape(size)}</td></tr>"
            for name, size in self._layers()
        )
        facts = "<br>".join(map(html.escape, self._facts()))
        # These classes keep a notebook's MathJax away from names with dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(self._heading())}</p>'
            f"<table><tbody>{rows}</tbody></table><p>{facts}</p></div>"
        )

    def _heading(self) -> str:
        layers, grid = _counted(len(self.widths), "layer"), self.made.grid
        heading = f"Activations of {_counted(self.samples, 'sample')} in {layers}"
        return heading + f", on a grid of {grid_name(grid)} positions" * bool(grid)

    def _layers(self) -> list[tuple[str, str]]:
        rows = [
            (printable(name), _counted(units, "feature" if name in self.made.bases else "unit"))
            for name, units in self.widths.items()
        ]
        if len(rows) > _MOST_LAYERS:
            shown = _MOST_LAYERS // 4
            rows[shown:-shown] = [(f"... {len(rows) - 2 * shown:,} more: see `layers`", "")]
        return rows

    def _facts(self) -> list[str]:
        annotations = [name for own in self.made.annotations.values() for name in own]
        kinds = {
            ("class", "classes"): self.classes if self.made.labelled else (),
            ("group", "groups"): self.groups,
            ("annotation", "annotations"): annotations,
        }
        return [
            f"{_counted(len(names), *nouns)}: {_first_names(names)}"
            for nouns, names in kinds.items()
            if names
        ]


def _counted(count: int, one: str, several: str = "") -> str:
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def _first_names(names: Sequence[str]) -> str:
    """As many as fit on a line, and at least one."""
    texts = (listing(names, most) for most in range(_MOST_NAMES, 1, -1))
    return next((text for text in texts if len(text) <= _NAMES_WIDTH), listing(names, 1))
