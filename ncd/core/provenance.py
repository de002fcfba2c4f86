"""`Provenance`: how some activations were made."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from ncd.core.display import Display, Shown, Table, counted
from ncd.core.errors import listing
from ncd.core.specs import Spec


@dataclass(frozen=True)
class ViewSpec:
    """The view that turned a layer's output into samples, and the layout if one was named."""

    plugin: Spec
    layout: str | None = None

    def __str__(self) -> str:
        return f"{self.plugin}:{self.layout}" if self.layout else str(self.plugin)


@dataclass(frozen=True)
class BasisSpec:
    """The basis that turned a layer's neurons into features. Two are equal by their fingerprints.

    Attributes:
        kind: `"matrix"`, `"transformer"` or `"autoencoder"`.
        fingerprint: A checksum of what it has learnt.
        units: How many neurons it takes.
        sparse: Whether it is an autoencoder, or a transformer whose features are mostly 0.
        names: The features' names, if they have any.
    """

    kind: str
    fingerprint: str
    units: int
    sparse: bool = field(default=False, compare=False)
    names: tuple[str, ...] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, repr=False)
class Provenance(Shown, Mapping[str, Any]):
    """How some activations were made. What is not known is None or empty.

    Read as a mapping, it has the plain form in which it is stored.

    Attributes:
        created: When the recording began.
        ncd: The version of ncd that recorded.
        torch: The version of torch.
        model: The model's class.
        weights: A checksum of its weights.
        views: Each layer's view.
        classes: The names that the integer labels indexed.
        groups: The groups that the batches had.
        labelled: Whether they had labels. Without, all samples are of one class, `"all"`.
        annotations: For each key of the batches that was kept as annotations, its names.
        grid: The axes of an item's positions, such as `(14, 20)`, through which `position` counts
            row by row. It is `()` if samples are whole items, and None if it is not known or
            differs between batches.
        batches: How many batches there were.
        check_rows: Whether `ncd.record` checked the rows against the model's behaviour. It is
            None for arrays, and for stores that do not say.
        recording: A random name, which selections of one recording share.
        relabelled: For each recorded class, its name after `relabel`, or None if it was dropped.
        bases: The basis of each layer that was projected.

    Example:
        >>> acts = ncd.testing.simulate().acts.relabel({"class1": "class0"})
        >>> acts.provenance.relabelled["class1"]
        'class0'
    """

    created: str | None = None
    ncd: str | None = None
    torch: str | None = None
    model: str | None = None
    weights: str | None = None
    views: Mapping[str, ViewSpec] = field(default_factory=dict)
    classes: tuple[str, ...] | None = None
    groups: tuple[str, ...] = ()
    labelled: bool = True
    annotations: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    grid: tuple[int, ...] | None = None
    batches: int | None = None
    check_rows: bool | None = None
    recording: str | None = None
    relabelled: Mapping[str, str | None] = field(default_factory=dict)
    bases: Mapping[str, BasisSpec] = field(default_factory=dict)
    _INTERNAL = ("differences", "from_stored")

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Read the stored form."""
        known = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        specs = stored.get("view_specs", {})
        known["views"] = {
            layer: _view(text, specs.get(layer)) for layer, text in known.get("views", {}).items()
        }
        known["annotations"] = {k: tuple(v) for k, v in known.get("annotations", {}).items()}
        known["bases"] = {
            layer: BasisSpec(**(spec | {"names": spec["names"] and tuple(spec["names"])}))
            for layer, spec in known.get("bases", {}).items()
        }
        known |= {key: tuple(value) for key, value in known.items() if isinstance(value, list)}
        return cls(**known)

    def differences(self, other: "Provenance", layers: Collection[str]) -> list[str]:
        """Which of `"weights"`, `"views"` and `"bases"` are known to differ, on some layers."""
        both = [layer for layer in layers if layer in self.views and layer in other.views]
        differs = {
            "weights": self.weights and other.weights and self.weights != other.weights,
            "views": not all(self.views[k].plugin.agrees_with(other.views[k].plugin) for k in both),
            "bases": any(self.bases.get(layer) != other.bases.get(layer) for layer in layers),
        }
        return [name for name, found in differs.items() if found]

    def _stored(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        values = {k: list(v) if isinstance(v, tuple) else v for k, v in values.items()}
        values["views"] = {layer: str(view) for layer, view in self.views.items()}
        values["annotations"] = {key: list(names) for key, names in self.annotations.items()}
        if values.pop("bases"):
            values["bases"] = {layer: asdict(basis) for layer, basis in self.bases.items()}
        values["view_specs"] = {
            layer: asdict(view.plugin)
            for layer, view in self.views.items()
            if view.plugin != Spec(view.plugin.name)
        }
        return values

    def _display(self) -> Display:
        changes = {old: new for old, new in self.relabelled.items() if new != old}
        facts = {
            "views": _tallied(map(str, self.views.values())),
            "bases": _tallied(basis.kind for basis in self.bases.values()),
            "classes": listing(self.classes, 6) if self.classes else "",
            "groups": listing(self.groups) if self.groups else "",
            "annotations": listing(self.annotations) if self.annotations else "",
            "grid": "whole items" if self.grid == () else " × ".join(map(str, self.grid or ())),
            "relabelled": listing(changes, 6) if changes else "",
            "labelled": "" if self.labelled else False,
        }
        values = {each.name: getattr(self, each.name) for each in fields(self)} | facts
        rows = [[name, str(value)] for name, value in values.items() if value not in (None, "")]
        return Display(["Provenance" if rows else "Provenance: not known"], [Table((), rows)])

    def __getitem__(self, key: str) -> Any:
        return self._stored()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored())

    def __len__(self) -> int:
        return len(self._stored())


def _tallied(kinds: Iterable[str]) -> str:
    """As in "mean (24 layers)"."""
    return ", ".join(f"{kind} ({counted(n, 'layer')})" for kind, n in Counter(kinds).items())


def _view(text: str, spec: Mapping[str, Any] | None) -> ViewSpec:
    """Read `"max"` or `"max:channels_last"`, with the spec where the name does not say all."""
    name, _, layout = text.rpartition(":")
    if not (name and layout.isidentifier()):
        name, layout = text, ""
    return ViewSpec(Spec(**spec) if spec else Spec(name), layout or None)
