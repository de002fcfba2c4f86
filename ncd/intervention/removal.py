"""Takes units out of a layer's tensor: neurons directly, and features through their basis."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from ncd.capture.hooks import Handler
from ncd.capture.outputs import Leaf
from ncd.capture.reading.layouts import Items, Layout
from ncd.capture.taps import Tap
from ncd.capture.views import Max, Mean, Positions
from ncd.core.budget import budget
from ncd.core.errors import NcdError
from ncd.core.provenance import ViewSpec
from ncd.store.bases import Autoencoder, Basis, Split, Transformer
from ncd.store.columns import as_array

Units = dict[str, np.ndarray]
_BUILT_IN_VIEWS = ("mean", "max", "first", "last", "positions", "pixels")
# So many rows are encoded at a time, as an autoencoder's features may be dense meanwhile.
_ROWS = 256


class Unchanged(BaseException):
    """Ends a pass in which all units already had the values that they were to be given."""


class BatchLayout(NamedTuple):
    """Where one batch's items, positions and units lie in its layers' tensors.

    Attributes:
        masks: Each layer's real positions, or None.
        kept: `items × *positions`: which are samples.
    """

    layers: dict[str, Layout]
    masks: dict[str, torch.Tensor | None]
    kept: np.ndarray


def is_built_in(view: ViewSpec) -> bool:
    """Whether a view is built in, and so known to keep each unit in its place."""
    return view.plugin.name in _BUILT_IN_VIEWS and view.plugin.fingerprint is None


def check_invertible(tap: Tap, basis: Basis | None) -> None:
    """Refuse a view or a basis from which there is no way back to the layer."""
    if not is_built_in(tap.view_spec):
        raise NcdError(
            f"The view {tap.view_spec} cannot be inverted, so it is not known which of the layer's "
            "neurons its units are. Pass a built-in `view`, such as 'mean'."
        )
    if basis and isinstance(tap.view, Max):
        raise NcdError(
            f"The features of layer {tap.name!r} are of each neuron's maximum, and that view "
            "cannot be inverted. Record it with view='mean' or view='positions'."
        )
    if isinstance(basis, Transformer) and not hasattr(basis.given, "inverse_transform"):
        raise NcdError(
            f"The transformer of layer {tap.name!r} has no `inverse_transform`, so its features "
            "cannot be taken out. Use one that has, or a matrix."
        )
    settings = getattr(basis.given, "cfg", None) if isinstance(basis, Autoencoder) else None
    if getattr(settings, "transcode", False) or hasattr(settings, "d_out"):
        raise NcdError(
            f"The basis of layer {tap.name!r} is a transcoder, which decodes to another layer, so "
            "its features cannot be taken out of this one. Use an autoencoder."
        )


class Remover:
    """Changes the layers of one batch."""

    def __init__(self, batch: BatchLayout, bases: Mapping[str, Basis]) -> None:
        self._batch, self._bases, self._items = batch, bases, len(batch.kept)
        # The features of the intact layers, which are the same for every set.
        self._splits: dict[str, list[Split]] = {}
        self._room = budget() // 8

    def handler(self, units: Units, values: Mapping[str, np.ndarray] | None) -> Handler:
        """What sets some units to their `values`, or to 0. It serves any number of passes."""
        # For each layer that this pass has met, whether it was changed.
        seen: dict[str, bool] = {}

        def handle(tap: Tap, value: Leaf) -> Leaf | None:
            if tap.name not in units:
                return None
            if tap.name in seen:
                seen.clear()
            chosen = units[tap.name]
            own = np.zeros(len(chosen)) if values is None else values[tap.name][chosen]
            result = self._changed(tap, value, chosen, own, is_intact=not any(seen.values()))
            seen[tap.name] = result is not None
            if len(seen) == len(units) and not any(seen.values()):
                raise Unchanged
            return result

        return handle

    def _changed(
        self, tap: Tap, value: Leaf, chosen: np.ndarray, values: np.ndarray, is_intact: bool
    ) -> Leaf | None:
        """A copy with the units set to those values, or None if they have them."""
        layout, basis = self._batch.layers[tap.name], self._bases.get(tap.name)
        tensor = value.data if isinstance(value, PackedSequence) else value
        lengths = [len(item) for item in tensor.unbind()] if tensor.is_nested else []
        result = torch.cat(tensor.unbind()) if lengths else tensor.clone()
        if layout.fold:
            view = layout.units_last(tap.name, result, self._items)
            sizes = view.shape[-max(len(layout.unit_axes), 1) :]
        else:  # a row for each position or node, all of whose values are units
            view = result if result.ndim > 1 else result[:, None]
            sizes = view.shape[1:]
        if basis is None:
            where: Any = (..., *map(torch.from_numpy, np.unravel_index(chosen, sizes)))
            new = torch.from_numpy(values).to(result)
            if (view[where] == new).all():
                return None
            view[where] = new
        else:
            rows, reach = self._rows(tap, basis, result, view, sizes)
            splits = self._split(tap.name, rows, is_intact)
            change = np.vstack([each.change(chosen, values) for each in splits])
            if not change.any():
                return None
            added = torch.from_numpy(change).to(result)
            if reach is None:
                view += added.reshape(view.shape)
            else:
                per_item = added.reshape(-1, *[1] * (reach.ndim - 1), *sizes)
                view += per_item * reach.reshape(*reach.shape, *[1] * len(sizes))
        if isinstance(value, PackedSequence):
            return value._replace(data=result)
        if lengths:
            return torch.nested.as_nested_tensor(list(result.split(lengths)), layout=value.layout)
        return result

    def _rows(
        self, tap: Tap, basis: Basis, tensor: torch.Tensor, view: torch.Tensor, sizes: torch.Size
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The rows to encode; and if there is one per item, the positions that get its change.

        Affine features are taken out of every position, as neurons are. Others mean something only
        for rows like those that the view gave.
        """
        layout, mask = self._batch.layers[tap.name], self._batch.masks[tap.name]
        grid = view.shape[1 : view.ndim - len(sizes)]
        if basis.is_affine or isinstance(tap.view, Positions) or (layout.fold and not grid):
            return view.reshape(-1, sizes.numel()), None
        if not layout.fold or (layout.cells and not isinstance(tap.view, Mean)):
            raise NcdError(
                f"The view {tap.view_spec} cannot be inverted for the features of layer "
                f"{tap.name!r}, whose items have rows of their own lengths. Use view='positions'."
            )
        values = layout.arranged(tap.name, tensor, Items(self._items, {})).values.float()
        mask = None if mask is None else mask.to(values.device)
        places = torch.arange(grid.numel(), device=values.device).reshape(grid)
        places = places.expand(self._items, *grid)
        reach = places >= 0
        if not isinstance(tap.view, Mean):
            reach = places == tap.view(places[..., None], mask).reshape(-1, *[1] * len(grid))
        return tap.view(values, mask), reach

    def _split(self, layer: str, rows: torch.Tensor, is_intact: bool) -> Iterable[Split]:
        """The features of some rows at a time. Those of an intact layer are kept if they fit."""
        if is_intact and layer in self._splits:
            return self._splits[layer]
        basis, chunks = self._bases[layer], rows.split(_ROWS)
        splits = (basis.split(np.nan_to_num(as_array(each))) for each in chunks)
        first = next(splits)
        every = chain([first], splits)
        size = 4 * len(chunks) * (first.features.size + chunks[0].numel())
        if not is_intact or size > self._room:
            return every
        self._room -= size
        return self._splits.setdefault(layer, list(every))
