"""Where a concept is: its values on the batches' samples, and the side of each output."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ncd.analysis.annotation_scorer import sample_scores
from ncd.analysis.inputs import annotated, values_on
from ncd.analysis.study import as_dissected, is_numbered_alike
from ncd.concepts import Annotations
from ncd.core.errors import NcdError, unknown
from ncd.intervention.removal import Units
from ncd.intervention.subject import Subject
from ncd.reduce.engine import neuron_runs
from ncd.stats.class_nulls import signs
from ncd.stats.overlap import ratio
from ncd.stats.targets import Annotated
from ncd.store.activations import Activations
from ncd.store.joining import as_annotations, joined, read_like

PRESENT, ABSENT, UNKNOWN = 1, -1, 0


class Outputs(NamedTuple):
    """The outputs of a batch that count. In each array, -1 stands for none.

    Attributes:
        items: Each one's item. None if the items are not known to be those of the first pass.
        samples: Each one's sample, if the outputs lie on the samples' positions.
        classes: Each one's class in the dissection, if each has a label.
    """

    items: np.ndarray | None
    samples: np.ndarray | None
    classes: np.ndarray | None


class SampleSides:
    """The sides of a concept that has a value for each sample, with NaN for unknown.

    An item has the concept if any of its samples has. A quantity is split at its median, and so is
    the share of a concept that every item has.
    """

    def __init__(self, values: np.ndarray, item_of: np.ndarray, is_quantity: bool) -> None:
        known = ~np.isnan(values)
        sums = (np.bincount(item_of, each) for each in (np.where(known, values, 0), known))
        self._of_sample = _sides(values, is_quantity)
        self._of_item = _sides(ratio(*sums), is_quantity)

    def at(self, outputs: Outputs) -> np.ndarray:
        """The side of each output."""
        if outputs.samples is not None:
            return self._of_sample[outputs.samples]
        if outputs.items is None:
            raise NcdError(
                "The batches are read twice, and other ones came the second time, so their items "
                "cannot be matched to the concepts' sides. Pass list(batches)."
            )
        return self._of_item[outputs.items]


class ClassSides:
    """The sides of a trait that is 1, 0 or NaN for each class. `codes` are the samples' classes."""

    def __init__(self, values: np.ndarray, codes: np.ndarray, item_of: np.ndarray) -> None:
        self._values, self._codes, self._item_of = np.append(values, np.nan), codes, item_of

    def at(self, outputs: Outputs) -> np.ndarray:
        """See `SampleSides`."""
        if outputs.classes is None:
            return self._by_sample.at(outputs)
        return signs(self._values)[outputs.classes]

    @cached_property
    def _by_sample(self) -> SampleSides:
        return SampleSides(self._values[self._codes], self._item_of, is_quantity=False)


Sides = SampleSides | ClassSides


class UnitSet(NamedTuple):
    """Some units to remove, and the side of a concept on which their damage counts."""

    units: Units
    sides: Sides | None
    sign: int

    def on_and_off(self, outputs: Outputs, count: int) -> np.ndarray:
        """Which outputs are on that side, and which on the other. Without `sides`, all are on."""
        if self.sides is None:
            return np.array([np.ones(count), np.zeros(count)])
        own = self.sides.at(outputs)
        return np.array([own == self.sign, own == -self.sign])


def annotations_of(subject: Subject, acts: Activations, given: object) -> Annotated | None:
    """Those that are `given`, or else from where the dissected ones came, if there are any."""
    if subject.has_traits:
        if given is not None:
            raise NcdError("This dissection is of traits of classes: leave `annotations` out.")
        return None
    if isinstance(given, Mapping):  # it names keys of the batches, which have been recorded
        if acts.annotations is None:
            raise NcdError("The batches lack a key that `annotations` names. Add it to each.")
        given = acts.annotations
    if (found := subject.found) is None:
        if given is None:
            names = {each.name for each in subject.concepts}
            columns = names | {name.partition(":")[0] for name in names}
            if not (given := [group for group in acts.groups if group in columns]):
                return None
        annotations = as_annotations(given, acts)
        return annotated(acts, annotations, joined(annotations, acts), None)
    ours = found.concepts
    assert isinstance(ours, Annotations)
    lacking = {each.column for each in ours.concepts} - {"label", "item", "position", *acts.groups}
    if given is None and ours.origin == "columns" and lacking:
        raise NcdError(
            f"The batches lack the group {min(lacking)!r}, which says where the concept is. Add it "
            "to them, as when they were recorded, or pass `annotations`."
        )
    same = given is None and is_numbered_alike(found, as_dissected(found, acts))
    values = values_on(ours, found.provenance, acts, read_like(ours, given, acts), same)
    return annotated(acts, ours, values, found.settings["within"])


def values_of(targets: Annotated, name: str) -> tuple[np.ndarray, bool]:
    """One concept's values, with NaN for unknown, and whether it is a quantity."""
    if name not in (names := targets.families.concepts):
        raise unknown("concept in the annotations", name, names)
    return targets.values_of(place := names.index(name)), targets.concepts[place].kind == "real"


def scores_of(
    acts: Activations, values: np.ndarray, method: object, levels: np.ndarray
) -> dict[str, np.ndarray]:
    """Per layer, the `draw × unit` scores of some `draw × sample` values of a concept."""
    scores = sample_scores(acts, Annotated.of_draws(values, levels), method)
    return {layer: scores[:, run] for layer, run in neuron_runs(acts).items()}


def _sides(values: np.ndarray, is_quantity: bool) -> np.ndarray:
    """With one more at the end, which -1 indexes."""
    sides, known = np.full(len(values) + 1, UNKNOWN, np.int8), np.flatnonzero(~np.isnan(values))
    if len(own := values[known]):
        present = own > 0
        if is_quantity or present.all():
            present = own > (middle := np.median(own))
            present = present if present.any() else own >= middle
        sides[known] = np.where(present, PRESENT, ABSENT)
    return sides
