"""A recording's annotations, as they are stored: sparse rows, beside the columns of the samples.

Each key has a column per name, and then one that is 1 where none of its names is known. So an
unknown cell takes one entry, however many names there are.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import sparse

from ncd.concepts.matrices import ENTRY_BYTES
from ncd.core import budget

# The arrays of a sparse matrix: each row's number of entries, and each entry's column and value.
PARTS = {"counts": np.dtype(np.int32), "columns": np.dtype(np.int32), "values": np.dtype(float)}

Names = Mapping[str, Sequence[str]]


def taken_apart(rows: sparse.csr_array) -> list[np.ndarray]:
    """The `PARTS` of some rows."""
    return [np.diff(rows.indptr), rows.indices, rows.data]


def put_together(parts: Sequence[np.ndarray], names: Names) -> sparse.csr_array:
    """The rows that have these `PARTS`."""
    counts, columns, values = parts
    starts = np.zeros(len(counts) + 1, np.int32 if len(values) < 2**31 else np.int64)
    np.cumsum(counts, out=starts[1:])
    width = sum(len(own) + 1 for own in names.values())
    return sparse.csr_array((values, columns, starts), (len(counts), width))


def by_name(rows: sparse.csr_array, names: Names) -> tuple[tuple[str, ...], sparse.csr_array]:
    """All names, and the stored rows with a column for each, in which NaN is unknown."""
    sizes = np.array([len(own) for own in names.values()])
    flags = np.cumsum(sizes + 1) - 1
    entries = rows.nnz + np.bincount(rows.indices, minlength=rows.shape[1])[flags] @ sizes
    budget.require(2 * ENTRY_BYTES * entries, "Reading these annotations", "record fewer names")
    own = np.arange(sizes.sum(), dtype=np.int32)
    key = np.arange(len(sizes), dtype=np.int32).repeat(sizes)
    places = (np.r_[own + key, flags[key]].astype(np.int32), np.r_[own, own])
    spread = sparse.csr_array((np.repeat([1, np.nan], len(own)), places))
    return tuple(name for each in names.values() for name in each), rows @ spread
