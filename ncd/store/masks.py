"""A batch's annotations: which form they have, and the share of each cell that they cover."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ncd.concepts.columns import check_concept_count
from ncd.core.errors import NcdError, listing, unknown
from ncd.core.names import class_name
from ncd.store.columns import OWN_COLUMNS, as_array

Grid = tuple[int, ...]
# For each axis, the share of a mask that lies in the cells, from its start. By default, all.
Covered = tuple[Fraction, ...]
AnnotationNames = Mapping[str, Sequence[Any] | Mapping[int, Any]]

_NAMES_AT_ONCE = 64


class Mask(NamedTuple):
    """What one key of a batch holds.

    Attributes:
        values: `items × *positions` if it is `indexed`, and else `items × *positions × names`.
        names: How many names the key has.
    """

    values: np.ndarray
    names: int
    indexed: bool

    @property
    def grid(self) -> Grid:
        """The shape of an item's positions."""
        return self.values.shape[1:] if self.indexed else self.values.shape[1:-1]

    def fits(self, grid: Grid, *, resampled: bool) -> bool:
        """Whether it has values for whole items or for a grid, or can be `resampled` to that."""
        own, other = _long_axes(self.grid), _long_axes(grid)
        same_axes = len(self.grid) == len(grid) or len(own) == len(other)
        return not own or own == other or (resampled and same_axes)

    def on(self, grid: Grid, covered: Covered = ()) -> sparse.csr_array:
        """A row per cell of each item. A last column is 1 where no name at all is known."""
        own, cells = self.grid, math.prod(grid)
        if not _long_axes(own):
            return self._as_it_is()[np.arange(len(self.values)).repeat(cells)]
        if _long_axes(own) == _long_axes(grid):
            return self._as_it_is()
        sizes = (own, grid) if len(own) == len(grid) else (_long_axes(own), _long_axes(grid))
        shares = self._shares_of_indices if self.indexed else self._shares_of_channels
        overlaps = _overlaps(*sizes, covered or (Fraction(1),) * len(sizes[0]))
        return sparse.vstack([shares(item, overlaps) for item in self.values], "csr")

    def _as_it_is(self) -> sparse.csr_array:
        if self.indexed:
            return _one_hot(self.values, self.names)
        rows = sparse.csr_array(_with_nan(self.values.reshape(-1, self.names)), dtype=float)
        rows.resize(rows.shape[0], self.names + 1)
        return rows

    def _shares_of_indices(self, item: np.ndarray, overlaps: sparse.csr_array) -> sparse.csr_array:
        areas = overlaps @ _one_hot(item, self.names)
        cell = np.arange(areas.shape[0]).repeat(np.diff(areas.indptr))
        is_known = areas.indices < self.names
        known = np.bincount(cell, areas.data * is_known)[cell]
        areas.data = np.where(is_known, areas.data / known.clip(1), known == 0)
        areas.eliminate_zeros()
        return areas

    def _shares_of_channels(self, item: np.ndarray, overlaps: sparse.csr_array) -> sparse.csr_array:
        pixels, whole = item.reshape(-1, self.names), overlaps.data[: overlaps.indptr[1]].sum()
        blocks = []
        for start in range(0, self.names, _NAMES_AT_ONCE):
            block = _with_nan(pixels[:, start : start + _NAMES_AT_ONCE])
            known = whole
            if block.dtype.kind == "f" and (missing := np.isnan(block)).any():
                block, known = np.where(missing, 0, block), overlaps @ ~missing
            with np.errstate(invalid="ignore"):
                blocks.append(sparse.csr_array(overlaps @ block / known))
        return sparse.hstack([*blocks, sparse.csr_array((overlaps.shape[0], 1))], "csr")


class MaskReader:
    """Takes some keys from each batch. The first batch settles the form of each.

    Attributes:
        names: For each key, the names of its concepts.
    """

    def __init__(self, annotations: AnnotationNames | None, groups: Iterable[str] = ()) -> None:
        if not isinstance(annotations, Mapping | None):
            raise NcdError(
                "`annotations` maps a key of the batches to the names of its concepts, as in "
                f"{{'masks': ['sky', 'tree']}}, and is not {annotations!r:.60}."
            )
        self.names = {key: _names(key, names) for key, names in (annotations or {}).items()}
        taken = {*groups, *OWN_COLUMNS, "labels"}
        if bad := [key for key in self.names if key in taken or not isinstance(key, str)]:
            raise NcdError(
                f"`annotations` cannot take the key {listing(bad)}. Use text that names neither "
                "the labels nor a group."
            )
        counts = Counter(name for names in self.names.values() for name in names)
        check_concept_count(len(counts))
        if repeated := [name for name, times in counts.items() if times > 1]:
            raise NcdError(f"`annotations` names {listing(repeated)} twice. Rename one of each.")
        # For each key: its number of axes, and that of its concepts if it has one.
        self._forms: dict[str, tuple[int, int | None]] = {}

    def read(self, given: Mapping[str, Any], has_grid: Callable[[Grid], bool]) -> dict[str, Mask]:
        """Each key's values. `has_grid` tells whether the batch's inputs have such positions."""
        masks = {key: self._read(key, given, has_grid) for key in self.names}
        for key, mask in masks.items():
            if len(mask.grid) == 2 and has_grid(mask.grid[::-1]) and not has_grid(mask.grid):
                raise NcdError(
                    f"The annotations {key!r} have the positions {mask.grid}, and the inputs have "
                    f"{mask.grid[::-1]}, so one of them is transposed. Give both the same order."
                )
        return masks

    def _read(self, key: str, given: Mapping[str, Any], has_grid: Callable[[Grid], bool]) -> Mask:
        if key not in given:
            raise unknown("key in the batch for the annotations", key, given)
        values, count = _numbers(key, given[key]), len(self.names[key])
        if not len(values):
            return Mask(np.zeros(0, int), count, indexed=True)
        if key not in self._forms:
            self._forms[key] = (values.ndim, _concept_axis(key, values, count, has_grid))
        rank, axis = self._forms[key]
        whole = values.dtype.kind in "iu"
        fits = (whole or count == 1) if axis is None else values.shape[axis:][:1] == (count,)
        if values.ndim != rank or not fits or not values.size:
            raise NcdError(
                f"The annotations {key!r} are {values.dtype} of the shape {values.shape}, which is "
                f"not the form that they had in the first batch, for {count:,} names. Give them in "
                "one form."
            )
        indexed = whole and axis is None
        if whole and (highest := values.max()) >= (count if indexed else 2):
            raise _past_names(key, highest, count, indexed)
        if axis is not None:
            return Mask(np.moveaxis(values, axis, -1), count, indexed)
        if rank > 2 and 1 in (values.shape[1], values.shape[-1]):  # a channel axis
            values = values.squeeze(1 if values.shape[1] == 1 else -1)
        return Mask(values if indexed else values[..., None], count, indexed)


def side_by_side(masks: Iterable[Mask], grid: Grid, covered: Covered = ()) -> sparse.csr_array:
    """The rows of all keys on one grid, as they are stored."""
    rows = sparse.hstack([mask.on(grid, covered) for mask in masks], "csr")
    rows.sort_indices()
    return rows


def _names(key: str, names: Any) -> tuple[str, ...]:
    if isinstance(names, Mapping) and set(names) == set(range(len(names))):  # as `id2label` is
        names = [names[index] for index in range(len(names))]
    is_list = isinstance(names, Iterable) and not isinstance(names, str | bytes | Mapping | set)
    found = tuple(map(class_name, names)) if is_list else ()
    if not found or "" in found:
        raise NcdError(
            f"The annotations {key!r} need a list with a name for each concept, not {names!r:.60}."
        )
    return found


def _numbers(key: str, given: Any) -> np.ndarray:
    try:
        is_list = isinstance(given, list | tuple)
        parts = [as_array(v) if hasattr(v, "detach") else v for v in given] if is_list else []
        values = np.array(parts) if is_list else as_array(given)
    except (ValueError, RuntimeError) as error:
        raise NcdError(
            f"The annotations {key!r} differ in size within a batch. Pad them as the inputs are "
            "padded, with -1 or NaN."
        ) from error
    if values.dtype.kind not in "biuf" or not values.ndim:
        raise NcdError(
            f"The annotations {key!r} must be numbers with the items on their first axis, not "
            f"{values.dtype} of the shape {values.shape}. Record text as a group."
        )
    if values.dtype.kind == "f" and np.isinf(values).any():
        raise NcdError(f"The annotations {key!r} hold an infinity. Write NaN for what is unknown.")
    return values.astype(np.float32) if values.dtype == np.float16 else values


def _concept_axis(
    key: str, values: np.ndarray, count: int, has_grid: Callable[[Grid], bool]
) -> int | None:
    """The axis with an entry for each name. Indices have none, nor need a single name's mask."""
    shape, whole = values.shape, values.dtype.kind in "iu"
    axes = [axis for axis in {1, values.ndim - 1} if axis and shape[axis:][:1] == (count,)]
    about = f"The annotations {key!r} have the shape {shape}, for {count:,} names"
    if whole and (not axes or values.max(initial=0) > 1):
        return None
    if whole and (has_grid(shape[1:]) or (count > 1 and has_grid(_long_axes(shape[1:])))):
        raise NcdError(
            f"{about}, so they may index the names or have a 0 or 1 for each. Pass booleans with "
            "a last axis of names."
        )
    if len(axes) > 1 and count > 1:
        raise NcdError(
            f"{about}, so the names may be on their second axis or on their last. Divide the "
            "names between two keys."
        )
    if not axes and count > 1:
        raise NcdError(
            f"{about}, and hold {values.dtype}. Give them a last axis with an entry for each "
            "name, or pass integers that index the names."
        )
    return axes[0] if axes else None


def _past_names(key: str, value: int, count: int, indexed: bool) -> NcdError:
    if not indexed:
        return NcdError(
            f"The annotations {key!r} hold {value}, and the first batch had a 0 or 1 for each "
            "name. Pass real numbers as floats."
        )
    return NcdError(
        f"The annotations {key!r} hold {value}, and their {count:,} names are for 0 to "
        f"{count - 1:,}. If it marks what to ignore, as 255 often does, make it -1, in a signed "
        "type. If they do not index the names, pass booleans or floats."
    )


def _long_axes(grid: Grid) -> Grid:
    return tuple(size for size in grid if size > 1)


def _with_nan(values: np.ndarray) -> np.ndarray:
    has_unknown = values.dtype.kind == "i" and values.min() < 0
    return np.where(values < 0, np.nan, values) if has_unknown else values


def _one_hot(indices: np.ndarray, names: int) -> sparse.csr_array:
    """A row per index. Negative ones go to a further column."""
    columns = indices.clip(-1 if indices.dtype.kind == "i" else 0).astype(np.int32).ravel()
    columns[columns < 0] = names
    starts = np.arange(len(columns) + 1, dtype=np.int32)
    return sparse.csr_array((np.ones(len(columns)), columns, starts), (len(columns), names + 1))


@lru_cache(4)
def _overlaps(pixels: Grid, cells: Grid, covered: Covered) -> sparse.csr_array:
    """The area that each cell shares with each pixel, in whole numbers, so that sums are exact."""

    def along(length: int, size: int, share: Fraction) -> sparse.csr_array:
        cell, pixel = (length * share / size).as_integer_ratio()
        edges = np.union1d(np.arange(0, size * cell, pixel), np.arange(size + 1) * cell)
        places = tuple((edges[:-1] // width).astype(np.int32) for width in (cell, pixel))
        return sparse.csr_array((np.diff(edges).astype(float), places), (size, length))

    return reduce(lambda a, b: sparse.kron(a, b, "csr"), map(along, pixels, cells, covered))
