"""Computes the features of some layers, and keeps them densely or sparsely."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from ncd.core import budget
from ncd.core.errors import LimitError, NcdError
from ncd.core.progress import progress_bar
from ncd.core.provenance import BasisSpec, Provenance
from ncd.store.activations import Activations
from ncd.store.bases import Basis, as_basis, dense
from ncd.store.memory_sink import keep
from ncd.store.sources import BAND_ROWS, MAX_NEURONS, Source, read_cells
from ncd.store.sparse_sources import SomeRows, SparseSource
from ncd.store.stream import Rows, Step, Stream

# So many samples, spread over the recording, show how many features there are and how sparse.
_TRIED_ROWS = 64
# Features are kept sparsely if at most this share is not 0.
_SPARSE = 0.25
# These do not follow the budget, which must not change a value. NMF solves its rows together.
_READ_VALUES, _ENCODED_VALUES = 2**22, 2**22


@dataclass(frozen=True)
class _Layer:
    """A layer to project, and what a few of its rows showed."""

    acts: Activations
    basis: Basis
    features: int
    density: float

    @classmethod
    def tried(cls, acts: Activations, basis: Basis, rows: np.ndarray) -> "_Layer":
        some = rows[:: -(-len(rows) // _TRIED_ROWS)]
        features = cls(acts, basis, 0, 1).encoded(some)
        found = dense(next(features))
        if not 0 < found.shape[1] <= MAX_NEURONS:
            raise LimitError(
                f"The basis for layer {basis.layer!r} gives {found.shape[1]:,} features. Pass one "
                f"that gives from 1 to {MAX_NEURONS:,}."
            )
        density = 1 if basis.kind == "matrix" else np.count_nonzero(found) / found.size
        return cls(acts, basis, found.shape[1], density)

    def encoded(self, rows: np.ndarray) -> Iterator[Any]:
        """The features of some stored rows, a few rows at a time."""
        name, units = self.basis.layer, self.basis.units
        for read in _cut(rows, _READ_VALUES // units):
            values = read_cells(self.acts.source(name), read, np.arange(units))
            self.acts.require_finite(name, values, read)
            for piece in _cut(values, _ENCODED_VALUES // max(self.features, 1)):
                yield self.basis.split(piece).features.astype(np.float32, copy=False)

    def spec(self) -> BasisSpec:
        basis = self.basis
        is_sparse = basis.kind == "autoencoder" or bool(self.density < 0.5)
        return BasisSpec(basis.kind, basis.fingerprint(), basis.units, is_sparse, basis.names)


def projected(acts: Activations, given: Mapping[str, Any]) -> Activations:
    """See `Activations.project`."""
    if not isinstance(given, Mapping) or not given:
        raise NcdError("Pass the bases as {layer name: basis}.")
    sources = {layer: acts.source(layer) for layer in given}
    bases = {k: as_basis(v, k, sources[k].units) for k, v in given.items() if v is not None}
    if twice := [layer for layer in bases if layer in acts.provenance.bases]:
        raise NcdError(
            f"Layer {twice[0]!r} is projected already. Project the recorded layer once, by a basis "
            "that does both steps."
        )
    rows = np.unique(acts.source_rows())
    with ExitStack() as stack:
        for basis in bases.values():
            stack.enter_context(basis.at_rest())
        layers = {name: _Layer.tried(acts, basis, rows) for name, basis in bases.items()}
        made, owner = _dense({k: v for k, v in layers.items() if v.density > _SPARSE}, rows)
        held = sum(each.nbytes for each in made.values())
        for name in (name for name in layers if name not in made):
            made[name] = kept = _sparse(layers[name], rows, held)
            held += kept.nbytes
    if rows[-1] >= len(rows):  # a selection keeps the numbers of its stored rows
        made = {name: SomeRows(source, rows) for name, source in made.items()}
    specs = {k: v for k, v in acts.provenance.bases.items() if k in given}
    specs |= {name: layer.spec() for name, layer in layers.items()}
    return replace(
        acts,
        _sources={name: (sources | made)[name] for name in acts.layers if name in given},
        provenance=replace(acts.provenance, bases=specs),
        _bases={k: v for k, v in acts._bases.items() if k in given} | bases,
        _owners=(*acts._owners, owner),
    )


def _dense(layers: dict[str, _Layer], rows: np.ndarray) -> tuple[dict[str, Source], object]:
    """Keep features as a recording is kept. Also returns what their temporary store lives by."""
    if not layers:
        return {}, None

    def compute(some: np.ndarray) -> Rows:
        values = {k: np.vstack(list(map(dense, v.encoded(some)))) for k, v in layers.items()}
        return Rows(values, dict.fromkeys(("label", "item", "position"), np.zeros(len(some), int)))

    width = sum(max(each.features, each.basis.units) for each in layers.values())
    pieces = _cut(rows, min(_ENCODED_VALUES // width, BAND_ROWS))
    steps = (Step(0, partial(compute, some)) for some in pieces)
    made = Provenance(batches=len(pieces))
    kept = keep(Stream(steps, made, length=len(rows) / len(pieces[0]), steady=lambda: True))
    return {name: kept.source(name) for name in layers}, kept


def _sparse(layer: _Layer, rows: np.ndarray, held: int) -> SparseSource:
    def require(size: float) -> None:
        # As for a recording, the other half of the budget is for working on them.
        work = f"Keeping the sparse features of layer {layer.basis.layer!r}"
        budget.require(2 * (held + size), work, "select fewer samples")

    require(8 * layer.density * layer.features * len(rows))
    bands: list[sparse.csc_array] = []
    with progress_bar("Projecting", len(rows), "samples") as bar:
        for some in _cut(rows, BAND_ROWS):
            band = sparse.vstack([_compressed(each) for each in layer.encoded(some)]).tocsc()
            band.eliminate_zeros()
            bands.append(band)
            require(SparseSource(tuple(bands)).nbytes)
            bar.update(len(some))
    return SparseSource(tuple(bands))


def _compressed(features: Any) -> sparse.csr_array:
    """As scipy's own conversion, in a fraction of its time, and with narrow indices."""
    if sparse.issparse(features):
        values, columns, starts = features.data, features.indices, features.indptr
    else:
        places = np.flatnonzero(features != 0)
        values, columns = features.ravel()[places], places % features.shape[1]
        starts = np.searchsorted(places, np.arange(len(features) + 1) * features.shape[1])
    entries = (values, columns.astype(np.int32), starts.astype(np.int32))
    return sparse.csr_array(entries, features.shape)


def _cut(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(rows, range(max(size, 1), len(rows), max(size, 1)))
