"""Chooses some of a recording's layers."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from ncd.core.checks import as_list
from ncd.core.errors import NcdError, listing, unknown
from ncd.store.activations import Activations

Layers = str | Sequence[str] | None


def matching_layers(recorded: list[str], layers: Layers) -> list[str]:
    """The recorded layers that some names or globs match, in their own order. None is for all."""
    if layers is None:
        return recorded
    matched = set()
    for text in as_list(layers):
        if text in recorded:
            matched.add(text)
        elif isinstance(text, str) and (found := {n for n in recorded if fnmatchcase(n, text)}):
            matched |= found
        else:
            raise unknown("recorded layer", text, recorded)
    if not matched:
        raise NcdError(f"The list of layers is empty. Choose from: {listing(recorded, 12)}.")
    return [name for name in recorded if name in matched]


def only_layers(acts: Activations, names: Collection[str]) -> Activations:
    """The activations as if just these layers had been recorded, in this order."""
    if list(names) == acts.layers:
        return acts
    made = acts.provenance
    views = {name: made.views[name] for name in names if name in made.views}
    bases = {name: made.bases[name] for name in names if name in made.bases}
    left_out = sum(acts.source(name).nbytes for name in acts.layers if name not in names)
    return replace(
        acts,
        _sources={name: acts.source(name) for name in names},
        provenance=replace(made, views=views, bases=bases),
        _bases={name: acts._bases[name] for name in names if name in acts._bases},
        _other_bytes=acts._other_bytes + left_out,
    )
