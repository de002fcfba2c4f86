"""Labels and groups: from what users pass to plain columns and class codes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ncd.core.errors import NcdError, listing, unknown
from ncd.core.names import check_class_count, class_name, natural_order

OWN_COLUMNS = ("label", "item", "position")
# The one class of samples that have no labels.
ALL = "all"
# Among a batch's columns, the sparse rows of its annotations.
ANNOTATIONS = "ncd:annotations"
NO_LABELS = "There are `classes`, but no labels. Give labels, or leave `classes` out."
NO_SAMPLES = "There is no labelled sample: every label is negative or masked, or there are no rows."

# Arrays with a value per sample, and under `ANNOTATIONS` a sparse matrix with a row for each.
Columns = dict[str, Any]


def concatenated(pieces: list[Columns]) -> Columns:
    """Join the columns of several batches or shards."""
    return {name: stacked([piece[name] for piece in pieces]) for name in pieces[0]}


def stacked(parts: list[Any]) -> Any:
    """Join the parts of one column."""
    return sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.concatenate(parts)


def count_codes(codes: np.ndarray, size: int) -> np.ndarray:
    """How often each code below `size` occurs. In pieces, as bincount widens its input to int64."""
    counts = np.zeros(size, np.int64)
    for start in range(0, codes.size, 2**20):
        counts += np.bincount(codes[start : start + 2**20], minlength=size)
    return counts


def as_array(values: Any) -> np.ndarray:
    """Turn a list, a Series or any framework's tensor into NumPy, uncopied where it can be."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()  # NumPy has no bfloat16
        return np.asarray(values.numpy())
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise NcdError("Masked arrays are not supported. Leave out or fill the masked values.")
    if isinstance(values, list | tuple):
        # As objects, so that NumPy does not spell a NaN or -100 among names as text.
        if any(hasattr(kind, "detach") for kind in set(map(type, values))):
            values = [as_array(v) if hasattr(v, "detach") else v for v in values]
        return np.array(values, object)
    return np.asarray(values)


def plain_column(values: Any, what: str, *, unknowns: bool = False) -> np.ndarray:
    """Return int64, float64, bool or text. With `unknowns`, what is missing is NaN or empty."""
    if isinstance(values, list | tuple) and set(map(type, values)) == {str}:
        distinct = set(values)
        if all(class_name(each) == each for each in distinct):
            return np.array(values, f"U{max(map(len, distinct)) or 1}")
    array = as_array(values)
    if array.dtype.kind == "O":
        # Cells that are all of one type need no look at each.
        kinds = set(map(type, array.flat))
        if kinds == {str}:
            return _spelled(array)
        if kinds in ({float}, {bool}) or (kinds == {int} and max(map(abs, array.flat)) < 2**62):
            array = np.array(array.tolist())  # larger integers could lose digits here
    if array.dtype.kind == "u" and array.max(initial=0) >= 2**63:
        return array.astype(str)
    if array.dtype.kind in "iu":
        return array.astype(np.int64, copy=False)
    if (missing := np.asarray(pd.isna(array))).any():
        if not unknowns:
            raise NcdError(
                f"{what} is missing (None or NaN) at index {missing.argmax()}. Fill it in."
            )
        if array.dtype.kind != "f":
            known = plain_column(array[~missing], what)
            is_text = known.dtype.kind == "U"
            array = np.full(
                array.shape, "" if is_text else np.nan, known.dtype if is_text else float
            )
            array[~missing] = known
            return array
    if array.dtype.kind == "O":
        cells = [
            cell.item() if np.ndim(cell) == 0 and hasattr(cell, "item") else cell
            for cell in array.flat
        ]
        if any(isinstance(cell, list | tuple | dict | np.ndarray) for cell in cells):
            raise NcdError(f"{what} must be numbers or names, in rows of equal length.")
        if not all(map(_fits_a_number, cells)):
            cells = [class_name(cell) for cell in cells]
        return plain_column(np.array(cells).reshape(array.shape), what, unknowns=unknowns)
    if array.dtype.kind in "fb":
        return array.astype(float) if array.dtype.kind == "f" else array
    if array.dtype.kind == "c":
        raise NcdError(f"{what} must be numbers or names, not complex numbers.")
    if array.dtype.kind != "U":
        array = array.astype(object if array.dtype.kind in "ST" else str)
    return _spelled(array)


def _fits_a_number(cell: Any) -> bool:
    """Integers past 64 bits are identifiers, whose digits only text can keep."""
    return isinstance(cell, float) or (isinstance(cell, Real) and abs(float(cell)) < 2**63)


def _spelled(text: np.ndarray) -> np.ndarray:
    """Each text as `class_name` spells it. Most are so already, which is quick to see."""
    if text.dtype.kind == "U" and text.size and text.dtype.isnative:
        lengths = np.strings.str_len(text)
        # Unicode's normal form changes no text without letters from U+0300 up.
        is_normal = np.ascontiguousarray(text).view(np.uint32).max() < 0x300
        if is_normal and np.array_equal(np.strings.str_len(np.strings.strip(text)), lengths):
            return text.astype(f"U{lengths.max() or 1}")
    where, distinct = _factorized(text.ravel())
    return np.array(list(map(class_name, distinct)), str).take(where).reshape(text.shape)


def _factorized(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`pd.factorize`, which by itself would make a Python string of each of NumPy's."""
    if values.dtype.kind == "U" and values.size:
        letters = np.ascontiguousarray(values).view(np.uint32).reshape(len(values), -1)
        # A hash of the letters, whose groups are used only if they prove to be equal texts.
        weights = np.arange(1, letters.shape[1] + 1, dtype=np.uint64) ** np.uint64(19)
        where, keys = pd.factorize(np.einsum("ij,j->i", letters, weights | np.uint64(1)))
        some = np.empty(len(keys), int)
        some[where] = np.arange(len(where))
        if np.array_equal(letters[some].take(where, axis=0), letters):
            return where, values[some]
    return pd.factorize(values)


def label_column(values: Any) -> np.ndarray:
    """Return labels as int64, or as class names."""
    array = plain_column(values, "A label")
    if (
        array.dtype.kind == "f"
        and not (whole := (abs(array) < 2**63) & (array == np.rint(array))).all()
    ):
        raise NcdError(
            f"Labels are class names or integers, and {array[~whole][0]} is neither. "
            "For soft labels, pass their argmax. For a regression, pass the targets as a group, as "
            "in (inputs, {'y': targets})."
        )
    return array if array.dtype.kind == "U" else array.astype(np.int64, copy=False)


def group_column(name: str, given: Mapping[str, Any]) -> np.ndarray:
    """One of a batch's groups."""
    if name not in given:
        raise unknown("group in the batch named", name, given)
    return plain_column(given[name], f"Group {name!r}", unknowns=name not in OWN_COLUMNS)


def shared_shape(labels: np.ndarray, groups: Mapping[str, np.ndarray]) -> tuple[int, ...]:
    """The shape of those of a batch's labels and groups that are per position; else the labels'."""
    shape, items = labels.shape, len(labels)
    for name, values in groups.items():
        if values.shape in (shape, (items,), (items, 1), ()):
            continue
        if len(values) != items or math.prod(shape) > items or not values.size:
            raise NcdError(
                f"Group {name!r} has the shape {values.shape}, and the batch's samples {shape}. "
                "Give one value per item, or one per position, with the items on the first axis."
            )
        shape = values.shape
    return shape


def count_items(groups: Iterable[np.ndarray], *lengths: Iterable[int]) -> int:
    """The items of a batch without labels: by its groups, or the first `lengths` that agree."""
    for own in ([len(each) for each in groups if each.ndim == 1][:1], *lengths):
        found = set(own)
        if len(found := found - {1} or found) == 1:  # all items may share an input
            return found.pop()
    raise NcdError(
        "The batch has no labels, and its inputs do not show how many items it has. Add a group "
        "with one value per item, such as its name."
    )


def check_labelled_alike(first: bool, later: bool) -> None:
    """Refuse a mix of batches with labels and without."""
    if first != later:
        raise NcdError(
            f"The first batch has {'labels' if first else 'no labels'}, and a later one has "
            f"{'some' if later else 'none'}. Give labels in every batch, or in none."
        )


def labelled(labels: np.ndarray) -> np.ndarray:
    """Which labels are not marked to be dropped: by a negative integer, "" or "-100"."""
    return (labels != "") & (labels != "-100") if labels.dtype.kind == "U" else labels >= 0


def check_no_class_is_dropped(labels: np.ndarray, classes: Sequence[str] | None) -> None:
    """Refuse a negative label that is also a class's name, as -1 is beside 1."""
    if classes and labels.dtype.kind == "i" and labels.min(initial=0) < 0:
        for label in np.unique(labels[labels < 0]):
            if str(label) in classes:
                raise NcdError(
                    f"`classes` names {label}, but integer labels count through `classes` from 0, "
                    "and negative ones are dropped. Pass the labels as text, or as those indices."
                )


def found_classes(labels: Iterable[Any]) -> tuple[str, ...]:
    """Name the classes after their distinct labels, in natural order."""
    names = {str(label) for label in labels}
    check_class_count(len(names))
    return tuple(sorted(names, key=natural_order))


def class_codes(labels: np.ndarray, classes: Sequence[str], *, indexed: bool) -> np.ndarray:
    """Give each label's index in `classes`. Integers are `indexed` into it, or are names."""
    if indexed and labels.dtype.kind != "U":
        if labels.size and (highest := labels.max()) >= len(classes):
            raise NcdError(
                f"A label is {highest}, but `classes` has {len(classes)} names, "
                f"for the labels 0 to {len(classes) - 1}."
            )
        return labels.astype(np.int16)
    where, distinct = _factorized(labels)
    index = {name: code for code, name in enumerate(classes)}
    for label in distinct:
        if str(label) not in index:
            raise unknown("name in `classes` for the label", str(label), classes)
    return np.array([index[str(label)] for label in distinct], np.int16)[where]


def classes_and_codes(
    labels: np.ndarray, given: tuple[str, ...] | None
) -> tuple[tuple[str, ...], np.ndarray]:
    """The `given` classes, or else those that the labels name, and each label's index in them."""
    if given is not None:
        return given, class_codes(labels, given, indexed=True)
    where, distinct = _factorized(labels)
    classes = found_classes(distinct)
    return classes, class_codes(distinct, classes, indexed=False)[where]


def check_group_names(names: Iterable[Any]) -> None:
    """Refuse a group that would hide one of the table's own columns."""
    taken = (*OWN_COLUMNS, ANNOTATIONS)
    if bad := [name for name in names if name in taken or not isinstance(name, str)]:
        raise NcdError(
            f"A group cannot be named {listing(bad)}. Use text other than {listing(OWN_COLUMNS)}."
        )
