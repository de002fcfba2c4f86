"""A dissection's concepts on the samples of a recording."""

from typing import Any

import numpy as np

from ncd.analysis.compatibility import model_faults, relabelled_like
from ncd.analysis.dissection import Dissection
from ncd.analysis.inputs import values_on
from ncd.concepts import Annotations
from ncd.concepts.columns import with_unknowns
from ncd.core.errors import NcdError
from ncd.plot.selection import kinds_of
from ncd.store.activations import Activations
from ncd.store.joining import read_like


class ConceptValues:
    """Looks concepts up on `acts`, which must be a recording of the dissected model.

    Attributes:
        acts: The recording. For traits of classes, it has the dissection's merges.
        kinds: Each concept's kind.
    """

    def __init__(self, found: Dissection, acts: Activations, annotations: Any = None) -> None:
        for fault in model_faults(found.provenance, found.layers, acts).values():
            raise NcdError(f"{fault} Pass as `acts` a recording of the dissected model.")
        ours = found.concepts
        self._places = {name: place for place, name in enumerate(ours.names)}
        self.acts, self.kinds, self._table = acts, kinds_of(found), None
        if isinstance(ours, Annotations):
            given = read_like(ours, annotations, acts)
            self._values = values_on(ours, found.provenance, acts, given).tocsr()
            self._concepts = ours.concepts
        elif annotations is not None:
            raise NcdError("This dissection is of traits of classes, so leave `annotations` out.")
        else:
            self.acts = relabelled_like(found.provenance, acts)
            self._table = ours.to_frame().reindex(self.acts.classes).to_numpy(float)

    def of(self, concepts: list[str], samples: np.ndarray) -> np.ndarray:
        """`concept × sample`, with NaN where a concept is unknown or does not apply."""
        places = [self._places[name] for name in concepts]
        if self._table is not None:
            return self._table[np.ix_(self.acts.codes[samples], places)].T
        return with_unknowns(self._values[samples], self._concepts, places)
