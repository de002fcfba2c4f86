"""What a recording shows of itself in a terminal and in a notebook. No stored value is read."""

from collections.abc import Mapping, Sequence

from ncd.core.display import Display, Table, counted
from ncd.core.errors import listing_within
from ncd.core.names import grid_name
from ncd.core.provenance import Provenance

_MOST_LAYERS, _MOST_NAMES, _NAMES_WIDTH = 32, 12, 76


def overview(
    samples: int,
    widths: Mapping[str, int],
    classes: Sequence[str],
    groups: Sequence[str],
    made: Provenance,
) -> Display:
    """The facts about a recording. `widths` has each layer's number of units."""
    heading = f"Activations of {counted(samples, 'sample')} in {counted(len(widths), 'layer')}"
    heading += f", on a grid of {grid_name(made.grid)} positions" if made.grid else ""
    # Names are shown whole, since they are what `acts[layer]` takes.
    rows = [
        (name, counted(units, "feature" if name in made.bases else "unit"))
        for name, units in widths.items()
    ]
    if len(rows) > _MOST_LAYERS:
        shown = _MOST_LAYERS // 4
        rows[shown:-shown] = [(f"... {len(rows) - 2 * shown:,} more: see `layers`", "")]
    kinds = {
        ("class", "classes"): classes if made.labelled else (),
        ("group", "groups"): groups,
        ("annotation", "annotations"): [name for own in made.annotations.values() for name in own],
    }
    remarks = [
        f"{counted(len(names), *nouns)}: {listing_within(names, _NAMES_WIDTH, _MOST_NAMES)}"
        for nouns, names in kinds.items()
        if names
    ]
    return Display([heading], [Table((), rows)], remarks)
