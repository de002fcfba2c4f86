"""Builds the sparse `row × concept` values of annotations: floats, int32 indices, no zeros."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

from ncd.core import budget
from ncd.core.errors import NcdError

# A column's rows that are not 0, and its values there.
Entries = tuple[np.ndarray, np.ndarray]
ENTRY_BYTES = 12
_BLOCK = 2**16


def from_matrix(table: Any) -> sparse.csc_array:
    """A copy of any framework's dense or sparse matrix. One dimension is one column."""
    if hasattr(table, "detach"):
        table = _untorched(table.detach().cpu())
    elif isinstance(table, np.ma.MaskedArray) and table.dtype.kind in "biuf":
        table = np.ma.filled(table.astype(float), np.nan)
    try:
        matrix = table if sparse.issparse(table) else np.asarray(table)
    except ValueError as error:
        raise NcdError("The rows of the annotations differ in length. Make them equal.") from error
    matrix = matrix.reshape(-1, 1) if matrix.ndim == 1 else matrix
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise NcdError(
            f"A matrix of annotations is rows × concepts of numbers, not {matrix.dtype} of the "
            f"shape {matrix.shape}. Put text in a DataFrame."
        )
    if not sparse.issparse(matrix):
        return _from_dense(matrix)
    values = sparse.csc_array(matrix, copy=True)
    values.sum_duplicates()
    values.eliminate_zeros()
    return compact(values.astype(float, copy=False))


def from_entries(columns: Iterable[Entries], rows: int) -> sparse.csc_array:
    """Put at least one column side by side."""
    places, values = zip(*columns, strict=True)
    bounds = np.cumsum([0, *map(len, places)])
    parts = np.concatenate(values, dtype=float), np.concatenate(places, dtype=np.int32)
    return _assembled(*parts, bounds, rows)


def entries(column: np.ndarray) -> Entries:
    """The entries of a dense column. NaN is one."""
    rows = np.flatnonzero(column if column.dtype == bool else column != 0)
    return rows.astype(np.int32), column[rows]


def compact(values: Any) -> sparse.csc_array:
    """The same values by column, with indices of 32 bits."""
    values = sparse.csc_array(values)
    return _assembled(values.data, values.indices, values.indptr, values.shape[0])


def gathered(values: sparse.csc_array, rows: np.ndarray) -> sparse.csc_array:
    """The `rows` of `values`, which may repeat, if they fit the memory budget."""
    height, width = values.shape
    if len(rows) == height and (rows == np.arange(height)).all():
        return values
    is_full = values.nnz == height * width
    count = len(rows) * width if is_full else int(_row_sizes(values)[rows].sum())
    budget.require(
        count * ENTRY_BYTES * (1 if is_full else 2),
        f"Joining {width:,} concepts to {len(rows):,} samples",
        "use fewer columns at a time, as in annotations[names]",
    )
    if is_full and values.has_sorted_indices:
        return _full(values.data.reshape(width, height).take(rows, axis=1))
    if 3 * count > len(rows) * width and len(rows) > 1000:
        return from_entries(_dense_gathers(values, rows), len(rows))
    return compact(values.tocsr()[rows])


def _row_sizes(values: sparse.csc_array) -> np.ndarray:
    sizes = np.zeros(values.shape[0], np.int64)
    np.add.at(sizes, values.indices, 1)  # bincount would copy the indices as int64
    return sizes


def _dense_gathers(values: sparse.csc_array, rows: np.ndarray) -> Iterator[Entries]:
    """For columns with few zeros, this is several times as fast as going through CSR."""
    for start, stop in zip(values.indptr, values.indptr[1:], strict=False):
        column = np.zeros(values.shape[0], values.dtype)
        column[values.indices[start:stop].astype(np.intp)] = values.data[start:stop]
        yield entries(column[rows])


def _from_dense(matrix: np.ndarray) -> sparse.csc_array:
    height, width = matrix.shape
    is_full = bool(matrix.all())
    columns = np.empty((width, height), float if is_full else matrix.dtype)
    # In blocks that fit the processor's cache.
    for start in range(0, height, step := max(_BLOCK // max(width, 1), 64)):
        columns[:, start : start + step] = matrix[start : start + step].T
    return _full(columns) if is_full else from_entries(map(entries, columns), height)


def _full(columns: np.ndarray) -> sparse.csc_array:
    width, height = columns.shape
    places = np.tile(np.arange(height, dtype=np.int32), width)
    return _assembled(columns.ravel(), places, np.arange(width + 1) * height, height)


def _assembled(
    data: np.ndarray, places: np.ndarray, bounds: np.ndarray, rows: int
) -> sparse.csc_array:
    index = np.int32 if bounds[-1] < 2**31 else np.int64
    parts = data, places.astype(index, copy=False), bounds.astype(index, copy=False)
    return sparse.csc_array(parts, shape=(rows, len(bounds) - 1))


def _untorched(tensor: Any) -> Any:
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()  # NumPy has no bfloat16
    if "sparse" not in str(tensor.layout):
        return tensor.numpy()
    tensor = tensor.to_sparse_coo().coalesce()
    return sparse.coo_array((tensor.values().numpy(), tensor.indices().numpy()), tensor.shape)
